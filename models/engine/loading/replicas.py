"""Copies modules to another card, with the state that quantized weights keep outside their parameters."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..packed import Matrix
from ..transfer import CPU, Transfers


def replicate(modules: dict[str, Any], device: torch.device, transfers: Transfers) -> dict[str, Any]:
    tensors = [tensor for tensor in _tensors_in(modules, set()) if tensor.device != CPU]
    memo: dict[int, Any] = {}
    for tensor in tensors:
        arrived = transfers.start(tensor.data, device).await_on(device)
        memo[id(tensor)] = Tensor._make_subclass(type(tensor), arrived) if isinstance(tensor, nn.Parameter) else arrived
    replica = copy.deepcopy(modules, memo)
    for tensor in tensors:
        if isinstance(tensor, nn.Parameter) and type(tensor) is not nn.Parameter:
            vars(memo[id(tensor)]).update(copy.deepcopy(vars(tensor), memo))
    return replica


def _tensors_in(value: Any, seen: set[int]) -> Iterator[Tensor]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield value
    if isinstance(value, nn.Module | nn.Parameter | Matrix) or type(value).__module__.startswith("bitsandbytes"):
        value = getattr(value, "__dict__", {})
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item, seen)
