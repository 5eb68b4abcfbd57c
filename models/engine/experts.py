"""The plain path through a mixture of experts: which way of running them each step takes."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import batched_mm_experts_forward, grouped_mm_experts_forward

from ..families.experts import MixtureOfExperts
from .attention import is_decoding
from .offloading import OffloadedExperts
from .packed import PackedExperts


def experts_in(model: Any) -> list[Any]:
    """Lists the modules of experts that lie where their layers do."""
    found = (module for name, module in model.named_modules() if name.endswith(".experts"))
    return [module for module in found if not isinstance(module, OffloadedExperts)]


def install(family: MixtureOfExperts, model: Any, dtype: torch.dtype) -> None:
    """Left to itself, transformers would copy the experts of a whole batch at once: gigabytes, which graphs keep."""
    for experts in experts_in(model):
        experts.forward = functools.partial(_forward, family.tokens_at_once(dtype.itemsize), experts)


def _forward(at_once: int, experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """A grouped product reads each expert once. But it makes the host wait, so no graph can hold it, on most cards."""
    grouped, by_copying = grouped_mm_experts_forward, batched_mm_experts_forward
    if isinstance(experts, PackedExperts):
        grouped, by_copying = PackedExperts.forward, PackedExperts.forward_by_copying
    if not hidden.is_cuda or not is_decoding() or groups_without_waiting(experts, hidden):
        return grouped(experts, hidden, chosen, weights)
    parts = zip(hidden.split(at_once), chosen.split(at_once), weights.split(at_once), strict=True)
    return torch.cat([by_copying(experts, *part) for part in parts])


def groups_without_waiting(experts: Any, hidden: Tensor) -> bool:
    has_kernel = hidden.dtype == torch.bfloat16 and torch.cuda.get_device_capability(hidden.device)[0] in (9, 10)
    return has_kernel and not isinstance(experts, PackedExperts)
