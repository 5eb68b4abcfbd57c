"""Attention within the windows or frames of a vision tower: one call for all the windows of one size."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .transfer import put

_indices: Any = WeakIdKeyDictionary()  # by the windows' bounds, which every block of one pass shares


def attend_in_windows(
    attend: Callable[..., Any], module: Any, *inputs: Tensor, cu_seq_lens_q: Tensor, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """[1, heads, tokens, size] in, and [tokens, heads, size] out. The bounds are on the host."""
    tensors = [tensor[0].transpose(0, 1) for tensor in inputs]  # the query, the keys and the values

    def in_windows(length: int, parts: list[Tensor]) -> Tensor:
        windows = (part.unflatten(0, (-1, length)).transpose(1, 2) for part in parts)
        return attend(module, *windows, scaling=scaling, is_causal=False)[0].flatten(0, 1)

    lengths = cu_seq_lens_q.diff().unique().tolist()
    if len(lengths) == 1:
        return in_windows(lengths[0], tensors), None
    output = tensors[0].new_empty(tensors[0].shape)
    for length in lengths:  # a picture has at most four: whole windows, and those at its right, bottom and corner
        index = _tokens_in_windows(cu_seq_lens_q, length, output.device)
        output.index_copy_(0, index, in_windows(length, [tensor.index_select(0, index) for tensor in tensors]))
    return output, None


def _tokens_in_windows(bounds: Tensor, length: int, device: torch.device) -> Tensor:
    known = _indices.setdefault(bounds, {})
    if (length, device) not in known:
        starts = bounds[:-1][bounds.diff() == length].long()
        known[length, device] = put((starts[:, None] + torch.arange(length)).flatten(), device)
    return known[length, device]
