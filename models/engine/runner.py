"""Gives the cards their work. Nothing here waits for a card: each step returns the function that does."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..families.base import ModelInput
from ..families.experts import MixtureOfExperts
from ..families.recurrent import Recurrent
from . import attention, experts
from .decode import BatchStates, DecodeBatch, StepHooks
from .drafts.head import HeadRunner
from .encoder import VisionEncoder
from .graphs import DecodeGraphs
from .kv_cache import KVCache, Layout, Row
from .loading.loader import Loaded, cards_in_use
from .output.logprobs import Sampled, choose
from .output.sampler import SamplingState
from .sequence import Sequence
from .shared_prefill import SharedPrefill
from .transfer import CPU, Pending, activate, mark, put

if TYPE_CHECKING:
    from .kernels.attention import BatchedAttention


class ModelRunner:
    def __init__(self, loaded: Loaded) -> None:
        self.loaded, self.transfers = loaded, loaded.transfers
        self.family, self.model, self.plan = loaded.family, loaded.model, loaded.plan
        layers = [part for part in self.plan.footprint.parts if part.role == "layer"]
        devices = [loaded.device_of(part.name) for part in layers]
        cached = dict(enumerate(devices[n] for n, part in enumerate(layers) if part.kv_per_token or part.state))
        recurrent = {n: cached.pop(n) for n, part in enumerate(layers) if part.state}
        embedding = self.model.get_input_embeddings().weight
        self.entry, self.head = embedding.device, loaded.device_of(self.family.head)
        self.layout = Layout(cached, self.family.kv_heads, self.family.head_size, embedding.dtype)
        self._recurrent_modules: list[torch.nn.Module] = []
        if isinstance(self.family, Recurrent):
            self._recurrent_modules = self.family.recurrent_modules(self.model)
            self.layout = replace(self.layout, recurrent=recurrent, state_shapes=self.family.state_shapes)
        self.draft_head = HeadRunner(loaded) if loaded.draft_head else None
        if self.draft_head:
            self.layout = replace(self.layout, draft_head=(self.draft_head.device, self.plan.footprint.width))
        if isinstance(self.family, MixtureOfExperts):
            for module in filter(None, (self.model, loaded.draft_head)):
                experts.install(self.family, module, embedding.dtype)
        self.stages = len(set(devices))
        # A tied head is back on the first card. Given to it at once, it would sit at the front of that card's
        # queue until the last card is done, and hold up every prompt behind it.
        self.head_is_late = self.head != devices[-1] and self.head in devices
        self.encoder = VisionEncoder(self.family, loaded.towers, self.plan.dtype)
        # By how many cards the last that has a tower comes after the first that has layers.
        order = list(dict.fromkeys(devices))
        self.tower_lead = max((order.index(one.device) for one in loaded.towers if one.device in order), default=0)
        # The recurrent states after each drafted token. The one that is accepted changes places with the sequence's.
        self.draft_states = [
            {layer: self.layout.new_state(device) for layer, device in recurrent.items()}
            for _ in range(self.plan.shape.drafts)
        ]
        self.graphs: DecodeGraphs | None = None
        self.batched: BatchedAttention | None = None

    @property
    def can_batch_attention(self) -> bool:
        """The kernels know neither cross-attention nor a bias, and cannot reach a cache on the host."""
        return self.family.causal and CPU not in (self.layout.devices | self.layout.recurrent).values()

    @property
    def is_fused(self) -> bool:
        """Whether the kernels do all that touches the caches, so that a step is one graph for each card."""
        return bool(self.batched and self.family.layer_style)

    def new_cache(self) -> KVCache:
        return KVCache(self.layout)

    def prefill(self, chunks: dict[Sequence, int]) -> Callable[[], Any]:
        """Runs each sequence's tokens up to the given end. If they have no more, the result is their next tokens."""
        activate(self.entry)
        caches, spans = (
            [one.cache for one in chunks],
            [(one, one.num_computed_tokens, end) for one, end in chunks.items()],
        )
        lengths, (embeds, deep) = [end - start for _, start, end in spans], self._embed(spans)
        positions = put(torch.cat([one.positions(start, end) for one, start, end in spans], -1), self.entry)
        last_tokens = tuple(total - 1 for total in itertools.accumulate(lengths))
        normed: list[Tensor] = []  # every token's last hidden state
        with contextlib.ExitStack() as stack:
            if self.draft_head:
                norm = self.model.get_submodule(self.family.decoder).norm
                stack.enter_context(norm.register_forward_hook(lambda _, __, output: normed.append(output)))
            cache: Any = caches[0]
            if len(chunks) > 1:
                cache = SharedPrefill(caches, lengths)
                stack.enter_context(cache.installed(self._recurrent_modules))
            chunk = ModelInput(embeds, positions, cache, deep, self.transfers.bring, last_tokens)
            hidden = self.family.prefill(self.model, chunk)
        result: Callable[[], Any] = Pending(torch.empty(0), mark(hidden.device)).on_host
        if all(end == sequence.num_tokens for sequence, end in chunks.items()):
            result = self.sample(hidden, [sequence.sampling for sequence in chunks])
        if self.draft_head:  # after the sampler, so that the first token does not wait for it
            for own in zip(chunks, embeds.split(lengths, 1), normed[0].split(lengths, 1), strict=True):
                self.draft_head.read_chunk(*own)
        for sequence, end in chunks.items():
            if end == sequence.snapshot_at:
                sequence.cache.take_snapshot(end)
        for sequence, end in chunks.items():
            sequence.cache.length = end
        return result

    def decode(self, sequences: list[Sequence]) -> Tensor:
        """Runs one token of each sequence. The hidden states must go to `sample` before the next step is issued."""
        rows = []
        for sequence in sequences:
            index, start = sequence.num_computed_tokens, 0 if self.family.causal else len(sequence.prompt.ids)
            rows.append(Row(sequence.token_ids[index], sequence.position(index), sequence.cache, index, start))
        batch = self.batch(rows)
        hidden = self.graphs.replay(batch) if self.graphs else self.run_eagerly(batch)
        if self.draft_head:
            self.draft_head.keep(sequences, hidden)
        for row in rows:
            row.cache.length += 1
        return hidden

    def verify(self, sequence: Sequence, draft: list[int]) -> Tensor:
        """Runs a sequence's latest token and a draft of those after it. Its cache gains the latest alone."""
        index = sequence.num_computed_tokens
        rows = self.verifying_rows(sequence.cache, [sequence.token_ids[index], *draft], index, sequence.position(index))
        with attention.verifying():
            batch = self.batch(rows)
            hidden = self.graphs.replay(batch) if self.graphs else self.run_eagerly(batch)
        if self.draft_head:
            self.draft_head.keep([sequence], hidden)
        sequence.cache.length += 1
        return hidden

    def verifying_rows(self, cache: KVCache, tokens: list[int], index: int, position: int) -> list[Row]:
        caches = [cache, *map(cache.with_states, self.draft_states)]
        return [Row(token, position + n, caches[n], index + n) for n, token in enumerate(tokens)]

    def accept(self, sequence: Sequence, number: int) -> None:
        """Adds the drafted token of this number, from 0, to the cache. Nothing is copied."""
        cache = sequence.cache
        cache.states, self.draft_states[number] = self.draft_states[number], cache.states
        cache.length += 1

    def batch(self, rows: list[Row]) -> DecodeBatch:
        for row in rows:
            row.bias = self.family.position_bias(self.model, row.index + 1 - row.start)
        return DecodeBatch(rows, self.transfers.send, self.batched)

    def run_eagerly(self, batch: DecodeBatch) -> Tensor:
        activate(self.entry)
        return self.forward(put(batch.begin(), self.entry), batch)

    def forward(self, inputs: Tensor, hooks: StepHooks) -> Tensor:
        """The model's part of a decode step: tokens and positions in, and [rows, 1, width] out."""
        states = BatchStates(hooks) if self.layout.recurrent else None
        with contextlib.ExitStack() as stack:
            stack.enter_context(attention.decoding(hooks.attention))
            for module in self._recurrent_modules if attention.is_verifying() else ():
                stack.callback(setattr, module, "forward", module.forward)
                module.forward = functools.partial(self._advance_in_turn, module, hooks)
            return self.family.decode(self.model, self.family.embed(self.model, inputs[:, :1]), inputs[:, 1:], states)

    def _advance_in_turn(self, module: Any, hooks: StepHooks, hidden_states: Tensor, **_: Any) -> Tensor:
        assert isinstance(self.family, Recurrent)
        inputs, state = hooks.load_state(module.layer_idx)
        output, states = self.family.advance_in_turn(module, hidden_states, inputs[:1], state[:1])
        hooks.store_state(module.layer_idx, states)
        return output

    def logits(self, hidden: Tensor) -> Callable[[], Tensor]:
        """Sends the hidden states to the head. The function that it returns runs the head: [rows, vocabulary]."""
        at_head = self.transfers.start_from_buffer(hidden, self.head)

        def run_head() -> Tensor:
            activate(self.head)
            return self.family.logits(self.model, at_head.await_on(self.head))[:, 0]

        return run_head

    def sample(self, hidden: Tensor, states: list[SamplingState]) -> Callable[[], list[Sampled]]:
        run_head = self.logits(hidden)
        return (lambda: choose(run_head(), states)()) if self.head_is_late else choose(run_head(), states)

    def synchronize(self) -> None:
        for device in cards_in_use(self.plan, self.loaded.devices):
            torch.cuda.synchronize(device)

    def _embed(self, spans: list[tuple[Sequence, int, int]]) -> tuple[Tensor, Tensor | None]:
        """The tokens of each sequence from a start to an end, with the features of pictures in their places."""
        ids = [token for sequence, start, end in spans for token in sequence.token_ids[start:end]]
        embeds = self.family.embed(self.model, put(torch.tensor([ids]), self.entry))
        depth, width, deep, offset = self.family.feature_depth, embeds.shape[-1], None, 0
        for sequence, start, end in spans:
            for piece, places in sequence.features_between(start, end):
                rows = put(piece.await_on(self.entry), self.entry).to(embeds.dtype).unflatten(1, (depth, width))
                targets = put(torch.from_numpy(places - start + offset), self.entry)
                embeds[0].index_copy_(0, targets, rows[:, 0])
                if depth > 1:
                    deep = embeds.new_zeros(depth - 1, len(ids), width) if deep is None else deep
                    deep.index_copy_(1, targets, rows[:, 1:].transpose(0, 1))
            offset += end - start
        return embeds, deep
