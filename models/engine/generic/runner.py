"""Runs stock `generate` on a model that lies across the cards, and lets the engine choose each token."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations import moe

from ...families.base import Batch
from ...families.generic import Generic
from ...families.generic_anatomy import SLICE_PATCHES
from ..loading.loader import Loaded
from ..transfer import activate, put
from .chunks import ChunkedPrefill
from .device_guard import DeviceGuard
from .features import Features, in_slices, is_pixels
from .reuse import Kept, Prepared

SUPPRESSED = -1e30  # in place of the minus infinity by which a generation config bans a token
# Whatever the checkpoint asks for, `generate` takes the one token that is left to it, and compiles nothing.
PLAIN = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1.0}
PLAIN |= {"return_dict_in_generate": False, "disable_compile": True}


class GenericRunner:
    def __init__(self, loaded: Loaded, family: Generic) -> None:
        self.loaded, self.family, self.model, self.plan = loaded, family, loaded.model, loaded.plan
        self.entry = self.model.get_input_embeddings().weight.device
        self.plan.attention = family.text_attention
        self.model.generation_config.cache_implementation = None  # the plan counts a cache that grows
        self.on_block: Callable[[], None] = lambda: None  # before each block of the tower or the language model
        layers = [part.name for part in self.plan.footprint.parts if part.role == "layer"]
        self.last_card = loaded.device_of(layers[-1])
        self.kept: Kept | None = None
        places = set(self.plan.assignment.values())
        self.guard = DeviceGuard(loaded.transfers, "cpu" in places) if len(places) > 1 else contextlib.nullcontext()
        for blocks in (module for module in self.model.modules() if isinstance(module, nn.ModuleList)):
            for block in blocks.children():
                block.register_forward_pre_hook(lambda *_: self.on_block())
        for index, layer in enumerate(self.model.get_submodule(family.stacks[0])):
            layer.register_forward_hook(functools.partial(self._trim_window, index), with_kwargs=True)

    def _trim_window(self, index: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], __: Any) -> None:
        """A sliding window is a view of the whole prompt's keys, and would keep them all until the next token."""
        for cache in (value for value in (*args, *kwargs.values()) if isinstance(value, transformers.Cache)):
            for layer in getattr(cache, "layers", [])[index : index + 1]:
                whole = getattr(getattr(layer, "keys", None), "_base", None)
                if getattr(layer, "is_sliding", False) and whole is not None and whole.shape[-2] > layer.sliding_window:
                    layer.keys, layer.values = layer.keys.clone(), layer.values.clone()

    @torch.no_grad()
    def with_features(self, prompt: Prepared, slice_patches: int = SLICE_PATCHES) -> Prepared:
        """Runs the tower, unless the prompt has its features already."""
        if prompt.features or not any(map(is_pixels, prompt.inputs)):
            return prompt
        activate(self.entry)
        with self.guard, in_slices(self.family.tower_blocks(self.model), slice_patches):
            features = Features.make(self.model, self._placed(prompt.inputs))
        inputs = {name: value for name, value in prompt.inputs.items() if not is_pixels(name)}
        return replace(prompt, inputs=inputs, features=features)

    def prefill_for(
        self, prompt: Prepared, size: int, report: Callable[[int], None] = lambda _: None
    ) -> ChunkedPrefill:
        """Takes over as much of the kept cache as a prompt can use. `report` gets the tokens that have been read."""
        kept, self.kept = self.kept, None
        feature_ids = self.family.feature_ids
        whole = feature_ids if self.family.keeps_pictures_whole else set()
        prefill = ChunkedPrefill(self.model, prompt, size, whole, self.last_card, report)
        if kept and (length := kept.usable_for(prompt, feature_ids)):
            prefill.start, prefill.cache = length, kept.rewind(length)
        return prefill

    def generate_in_chunks(self, prefill: ChunkedPrefill, tokens: int, choose: Callable[[Tensor], int]) -> list[int]:
        """The cache is kept however the answer ends, if the prompt was read to its end."""
        self.model._prefill = prefill
        try:
            return self.generate(prefill.prompt.inputs, tokens, choose)
        finally:
            del self.model._prefill
            self.kept, prefill.kept, prefill.cache = prefill.kept, None, None

    @torch.no_grad()
    def generate(self, inputs: Batch, tokens: int, choose: Callable[[Tensor], int]) -> list[int]:
        """`choose` is given each token's logits, [1, vocabulary]. It may end the answer by raising."""

        def leave_one(_: Tensor, scores: Tensor) -> Tensor:
            token = choose(scores.masked_fill(scores == -torch.inf, SUPPRESSED))
            only = torch.full_like(scores, -torch.inf)
            only[:, token] = 0
            return only

        activate(self.entry)
        placed = self._placed(inputs)
        processors = transformers.LogitsProcessorList([leave_one])
        with self.guard, _without_copies_of_experts():
            output = self.model.generate(**placed, **PLAIN, max_new_tokens=tokens, logits_processor=processors)
        return output[0].tolist()

    def _placed(self, inputs: Batch) -> Batch:
        return {name: self._place(value) for name, value in inputs.items()}

    def _place(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return put(value.to(getattr(torch, self.plan.dtype)) if value.is_floating_point() else value, self.entry)
        return [self._place(item) for item in value] if isinstance(value, list) else value


@contextlib.contextmanager
def _without_copies_of_experts() -> Iterator[None]:
    """For a short prompt, transformers would copy an expert for each token. The plan has room for one token's."""

    def run(experts: nn.Module, hidden: Tensor, *routes: Any, **named: Any) -> Tensor:
        forward = moe.auto_experts_forward if len(hidden) == 1 else moe.grouped_mm_experts_forward
        return forward(experts, hidden, *routes, **named)

    moe.ALL_EXPERTS_FUNCTIONS["auto"] = run
    try:
        yield
    finally:
        del moe.ALL_EXPERTS_FUNCTIONS["auto"]
