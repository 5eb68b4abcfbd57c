"""Drafts with the checkpoint's own head.

Entry `n` of the head's cache comes from token `n` and the model's hidden state before it, and has that state's
position. So it depends on no later token, and is shared and cut as the model's own entries are. There is no entry 0.

A prompt only leaves its keys and values there. A decode step only leaves its hidden states, which are read together
when the head next drafts, or when there is no room for more. Neither makes the host wait.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...families.draft_head import BACKLOG
from ...placement import speed
from ...placement.plan import Plan
from .. import attention
from ..attention import Rotation
from ..decode import DecodeBatch
from ..kv_cache import HeadCache, Row
from ..loading.loader import Loaded
from ..transfer import activate, fetch, put
from .base import Draft, Drafter

if TYPE_CHECKING:
    from ..sequence import Sequence

PRIOR = 0.8  # Qwen3.8-27B's is published as 0.92 for a draft's first token, and less for later ones
HIGHEST_COST = 0.3  # of a step. Published heads are under it, and for smaller models the estimate is no guide


class HeadRunner:
    """Runs the draft head, and keeps each sequence's `HeadCache` in step with its `KVCache`."""

    def __init__(self, loaded: Loaded) -> None:
        assert loaded.draft_head
        self.loaded = loaded
        self.module = loaded.draft_head
        self.device = self.module.fc.weight.device
        self.entry = loaded.model.get_input_embeddings().weight.device
        self.cost = min(_cost(loaded.plan), HIGHEST_COST)

    def read_chunk(self, sequence: "Sequence", embeds: Tensor, hidden: Tensor) -> None:
        """Takes a chunk that the sequence's cache is about to gain: [1, tokens, width], into and out of the model."""
        cache = self._caught_up(sequence)
        start, count = cache.keys.length, hidden.shape[1]
        embeds = self.loaded.transfers.bring(embeds, self.device)
        if start:
            self._store(sequence, start, embeds, torch.cat([cache.hidden[None, :1], hidden[:, :-1]], 1))
        elif count > 1:
            self._store(sequence, 1, embeds[:, 1:], hidden[:, :-1])
        cache.hidden[0].copy_(hidden[0, -1])
        cache.keys.length = start + count

    def keep(self, sequences: list["Sequence"], hidden: Tensor) -> None:
        """Takes a decode step's [rows, 1, width], of which each sequence has as many, before their caches grow."""
        count, targets = len(hidden) // len(sequences), []
        for sequence in sequences:
            cache = sequence.cache.head
            assert cache
            if sequence.cache.length - cache.keys.length + count >= BACKLOG:
                self._caught_up(sequence)
            targets.append(cache.hidden.narrow(0, 1 + sequence.cache.length - cache.keys.length, count))
        torch._foreach_copy_(targets, hidden[:, 0].split(count))

    def draft(self, sequence: "Sequence", count: int) -> list[int]:
        """Each token goes on to the next on the cards, so the host waits only for the last."""
        family, model, transfers = self.loaded.family, self.loaded.model, self.loaded.transfers
        cache, start = self._caught_up(sequence), sequence.cache.length
        tokens = [put(torch.tensor([[sequence.token_ids[start]]]), self.entry)]
        hidden = cache.hidden[None, :1]
        cos, sin = self._rotation(sequence, start, count)
        for n in range(count):
            embeds = self._embed(tokens[-1])
            step = DecodeBatch([Row(0, 0, cache.keys, start + n, start=1)], transfers.send)
            with attention.decoding(step.attention):
                hidden = self.module(embeds, hidden, (cos[:, n : n + 1], sin[:, n : n + 1]))
            logits = family.logits(model, transfers.bring(hidden, self.loaded.device_of(family.head)))
            tokens.append(logits.argmax(-1))
        return fetch(torch.cat(tokens[1:]).flatten()).on_host().tolist()

    def _caught_up(self, sequence: "Sequence") -> HeadCache:
        """Gives the sequence's `HeadCache`, once that has entries for all the tokens that the model has read."""
        cache, end = sequence.cache.head, sequence.cache.length
        assert cache
        if count := end - cache.keys.length:
            embeds = self._embed(put(torch.tensor([sequence.token_ids[end - count : end]]), self.entry))
            self._store(sequence, end - count, embeds, cache.hidden[None, :count])
            cache.hidden[0].copy_(cache.hidden[count])
            cache.keys.length = end
        return cache

    def _store(self, sequence: "Sequence", start: int, embeds: Tensor, hidden: Tensor) -> None:
        cache, count = sequence.cache.head, hidden.shape[1]
        assert cache
        entries = self.module.keys_and_values(embeds, hidden, self._rotation(sequence, start, count))
        for target, entry in zip(cache.keys.span(0, start, start + count), entries, strict=True):
            target.copy_(entry)

    def _embed(self, ids: Tensor) -> Tensor:
        bring = self.loaded.transfers.bring
        return bring(self.loaded.family.embed(self.loaded.model, bring(ids, self.entry)), self.device)

    def _rotation(self, sequence: "Sequence", start: int, count: int) -> Rotation:
        activate(self.device)
        positions = put(sequence.positions(start - 1, start - 1 + count).contiguous(), self.device)
        return self.module.rotary_emb(self.module.fc.weight, positions)


class HeadDrafter(Drafter):
    def __init__(self, runner: HeadRunner, sequence: "Sequence") -> None:
        self.runner = runner
        self.sequence = sequence
        self.cost = runner.cost

    def propose(self, tokens: list[int], most: int) -> Draft:
        return Draft(self.runner.draft(self.sequence, most), "head", PRIOR)


def _cost(plan: Plan) -> float:
    """Estimates a drafted token's time as a share of a step's. No graph holds the head, so launches may decide."""
    parts, head = plan.footprint.parts, plan.footprint.draft_head
    assert head
    drafting = [head, *(part for part in parts if part.role == "head")]
    if plan.on_cpu:
        return sum(part.token.bytes for part in drafting) / sum(part.token.bytes for part in parts)
    cards = {share.card.gpu: share.card for share in plan.shares}
    reading = sum(speed.seconds(part.token, cards[plan.assignment[part.tied_to or part.name]]) for part in drafting)
    launching = 0 if plan.graphs else speed.LAUNCH_SECONDS * sum(part.token.kernels for part in parts)
    step = max(sum(speed.seconds_by_card(plan).values()), launching)
    return max(reading, speed.LAUNCH_SECONDS * head.token.kernels) / step
