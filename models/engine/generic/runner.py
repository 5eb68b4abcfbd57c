"""Runs stock `generate` on a model that lies across the cards, and lets the engine choose each token."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ...conversation import Message
from ...errors import UserError, gist
from ...families.base import Batch
from ...families.generic import TRIAL_SIDE, TRIAL_TEXT, Clip, Generic
from ...notes import Text
from .. import memory
from ..loading.loader import Loaded
from ..transfer import activate, put
from .device_guard import DeviceGuard

SUPPRESSED = -1e30  # in place of the minus infinity by which a generation config bans a token
# Whatever the checkpoint asks for, `generate` takes the one token that is left to it, and compiles nothing.
PLAIN = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1.0}
PLAIN |= {"return_dict_in_generate": False, "disable_compile": True}
log = logging.getLogger(__name__)


class GenericRunner:
    def __init__(self, loaded: Loaded, family: Generic) -> None:
        self.loaded, self.family, self.model, self.plan = loaded, family, loaded.model, loaded.plan
        self.entry = self.model.get_input_embeddings().weight.device
        self.plan.attention = family.text_attention
        self.model.generation_config.cache_implementation = None  # the plan counts a cache that grows
        self.on_block: Callable[[], None] = lambda: None  # before each block of the tower or the language model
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
    def generate(self, inputs: Batch, tokens: int, choose: Callable[[Tensor], int]) -> list[int]:
        """`choose` is given each token's logits, [1, vocabulary]. It may end the answer by raising."""

        def leave_one(_: Tensor, scores: Tensor) -> Tensor:
            token = choose(scores.masked_fill(scores == -torch.inf, SUPPRESSED))
            only = torch.full_like(scores, -torch.inf)
            only[:, token] = 0
            return only

        activate(self.entry)
        placed = {name: self._place(value) for name, value in inputs.items()}
        processors = transformers.LogitsProcessorList([leave_one])
        with self.guard:
            output = self.model.generate(**placed, **PLAIN, max_new_tokens=tokens, logits_processor=processors)
        return output[0].tolist()

    def _place(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return put(value.to(getattr(torch, self.plan.dtype)) if value.is_floating_point() else value, self.entry)
        return [self._place(item) for item in value] if isinstance(value, list) else value

    def prove(self) -> None:
        """Refuses a model that fails on its processor's inputs. If it fails only on video, it gets that as pictures."""
        family = self.family
        if family.sees == "nothing":
            self._try([Message("user", (TRIAL_TEXT,))])
            return
        self._try(family.blank("image", TRIAL_SIDE, TRIAL_SIDE, 1))
        if family.takes_video:
            try:
                self._try(family.blank("video", TRIAL_SIDE, TRIAL_SIDE, 2 * family.frame_group))
            except UserError as error:
                log.warning("Videos will be shown as pictures: %s", error)
                family.takes_video = False

    def _try(self, question: list[Message[Clip]]) -> None:
        family, chosen = self.family.untiled() or self.family, []

        def choose(scores: Tensor) -> int:
            chosen.append(int(scores.argmax()))
            return chosen[-1]

        inputs, _ = family.inputs(question)
        if inputs["input_ids"].shape[1] + 2 > self.plan.shape.context:  # the plan has no room for it
            return
        try:
            output = self.generate(inputs, 2, choose)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) or memory.is_fault(error):
                raise
            raise family.cannot_run(gist(error)) from error
        if not chosen or output[-len(chosen) :] != chosen:
            raise family.cannot_run(Text("it does not write one token after another"))
