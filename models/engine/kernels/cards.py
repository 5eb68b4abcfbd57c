"""The Triton kernels under the names by which the fused layer asks for them."""

from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from ..offloading import OffloadedExperts
from . import chunked_delta, delta, experts, sums
from .projections import Projection


class CardKernels:
    def projection(self, layers: list[Any], room: int, joins_4_bits: bool = False) -> Projection:
        return Projection(layers, room, joins_4_bits)

    def add_and_normalize(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        return sums.add_and_normalize(*arguments)

    def add(self, hidden: Tensor, update: Tensor, gated: Tensor | None = None, gates: Tensor | None = None) -> Tensor:
        return sums.add(hidden, update, hidden.dtype, gated, gates)

    def advance(self, *arguments: Any) -> Tensor:
        return delta.advance(*arguments)

    def advance_by_chunks(self, *arguments: Any) -> Tensor:
        return chunked_delta.forward(*arguments)

    def route(self, gate: Any, normed: Tensor) -> tuple[Tensor, Tensor]:
        return experts.route(linear(normed, gate.weight), gate.top_k)

    def run_experts(self, module: Any, normed: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        if isinstance(module, OffloadedExperts):
            return module(normed, chosen, weights)[:, None]
        return experts.decode(module, normed, chosen, weights)
