"""Linear layers that read the same input, run as one product that leaves partial sums."""

from typing import Any

from torch import Tensor

from ..joining import add_product, is_bare, join
from ..packed import PackedLinear
from . import products, sums


class Projection:
    def __init__(self, layers: list[Any], room: int, joins_4_bits: bool = False) -> None:
        self.whole = join(layers, room, joins_4_bits)
        self.joined = self.whole.products
        self.widths = [[layer.out_features for layer in run] for run in self.whole.runs]

    def __call__(self, inputs: Tensor) -> list[Tensor]:
        """Each layer's partial sums."""
        pairs = zip(self.joined, self.widths, strict=True)
        return [own for layer, widths in pairs for own in _partial_sums(layer, inputs).split(widths, 2)]

    def gated(self, inputs: Tensor) -> Tensor:
        """Multiplies SiLU of the gate projection by the up projection."""
        if len(self.joined) == 1 and isinstance(layer := self.joined[0], PackedLinear):
            return products.multiply(inputs, layer.matrix, layer.bias, gated=True)[:, 0]
        gate, up = self(inputs)
        return sums.activate(gate, up, inputs.dtype)

    def add_to(self, hidden: Tensor, inputs: Tensor) -> Tensor:
        """Adds a single layer's output to the residual, which may be overwritten."""
        [layer] = self.joined
        if not isinstance(layer, PackedLinear):
            return add_product(hidden, layer, inputs)
        return sums.add(hidden, _partial_sums(layer, inputs), hidden.dtype)


def _partial_sums(layer: Any, inputs: Tensor) -> Tensor:
    if isinstance(layer, PackedLinear) and is_bare(layer):
        return products.multiply(inputs, layer.matrix, layer.bias)
    return layer(inputs)[:, None]
