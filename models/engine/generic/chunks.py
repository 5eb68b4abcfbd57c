"""Reads a prompt in chunks, in the place of `generate`'s own first step.

Each chunk is one call of the model, with transformers' own masks and cache. The host does not wait for it, so the first
card takes up the next chunk while the others work on this one.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ...families.generic_anatomy import CHUNKS_UNDER_WAY
from ..transfer import activate, mark
from .reuse import Kept, Prepared, can_be_cut

BY_TOKEN = ("attention_mask", "token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")


def chunk_ends(ids: list[int], start: int, size: int, whole: set[int], stop: int = 0) -> Iterator[int]:
    """Cuts a prompt into chunks of up to `size` tokens, one of which ends at `stop`.

    No run of the tokens in `whole` is cut. One that is longer than a chunk is a chunk of its own.
    """

    def is_within_a_run(place: int) -> bool:
        return place < len(ids) and ids[place - 1] in whole and ids[place] in whole

    while start < len(ids):
        most = min(start + size, stop if start < stop else len(ids))
        earlier = (place for place in range(most, start, -1) if not is_within_a_run(place))
        later = (place for place in range(most, len(ids) + 1) if not is_within_a_run(place))
        start = next(earlier, 0) or next(later)
        yield start


class _BeforeTheHeadError(Exception):
    """Leaves the model's forward once its layers have run. A tied head would make the first card wait for the last."""


@dataclass
class ChunkedPrefill:
    """Is called as `generate` calls its `_prefill`. Afterwards `kept` has the cache."""

    model: Any
    prompt: Prepared
    size: int
    whole: set[int]  # the tokens of pictures whose tokens see each other
    last_card: torch.device
    report: Callable[[int], None]
    start: int = 0  # the tokens that `cache` has already
    cache: Any = None
    kept: Kept | None = None

    def __call__(self, input_ids: Tensor, _: Any, arguments: dict[str, Any], **__: Any) -> Any:
        if self.cache is not None:
            arguments["cache"] = self.cache
        ids, start = self.prompt.ids, self.start
        kept = Kept(self.prompt, arguments["cache"])
        snapshot_at = 0 if can_be_cut(kept.cache) else max(start, len(ids) - self.prompt.opening)
        under_way = deque[Any]()
        for end in chunk_ends(ids, start, self.size, self.whole, snapshot_at):
            self.report(start)
            if snapshot_at and start == snapshot_at:
                kept.take_snapshot(start)
            activate(input_ids.device)
            inputs = self._inputs(input_ids, arguments, start, end)
            if end == len(ids):
                break
            self._fill_cache(inputs)
            under_way.append(mark(self.last_card))
            if len(under_way) >= CHUNKS_UNDER_WAY and (oldest := under_way.popleft()):
                oldest.synchronize()
            start = end
        with _without_copies_of_keys():
            outputs = self.model(**inputs, return_dict=True)
        self.kept = kept
        return outputs

    def _inputs(self, input_ids: Tensor, arguments: dict[str, Any], start: int, end: int) -> dict[str, Any]:
        own = arguments | {name: arguments[name][..., :end] for name in BY_TOKEN if arguments.get(name) is not None}
        if arguments.get("position_ids") is not None:
            own["position_ids"] = arguments["position_ids"][..., start:end]
        own.pop("mm_encoder_outputs", None)
        inputs = self.model.prepare_inputs_for_generation(input_ids[:, start:end], is_first_iteration=True, **own)
        features = self.prompt.features
        if features and (found := features.between(start, end, input_ids.device)):
            inputs["mm_encoder_outputs"] = found
        return dict(inputs)

    def _fill_cache(self, inputs: dict[str, Any]) -> None:
        def leave(*_: Any) -> None:
            raise _BeforeTheHeadError

        hook = self.model.get_output_embeddings().register_forward_pre_hook(leave, prepend=True)
        with hook, _without_copies_of_keys(), contextlib.suppress(_BeforeTheHeadError):
            self.model(**inputs, return_dict=True)


@contextlib.contextmanager
def _without_copies_of_keys() -> Iterator[None]:
    ALL_ATTENTION_FUNCTIONS["sdpa"] = _attend
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *more: Any, **options: Any
) -> Any:
    """With a mask, transformers copies the keys for every head. With the KV heads as a batch, the copies are views."""
    is_grouped = getattr(module, "num_key_value_groups", 1) > 1 and len(query) == 1 and query.shape[2] > 1
    has_one_mask = attention_mask is not None and attention_mask.shape[1] == 1 and options.get("position_bias") is None
    if not (is_grouped and has_one_mask):
        return sdpa_attention_forward(module, query, key, value, attention_mask, *more, **options)
    grouped = query[0].unflatten(0, (key.shape[1], -1)), key.transpose(0, 1), value.transpose(0, 1)
    attended, _ = sdpa_attention_forward(module, *grouped, attention_mask, *more, **options)
    return attended.transpose(0, 1).flatten(1, 2)[None], None
