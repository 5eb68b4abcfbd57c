"""Describes a layer's matrix to the CPU's kernels, which read it where it lies."""

import platform
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...packed import Matrix, PackedLinear
from .language import SIZES

STRIDE = 32  # columns in one turn of a product's innermost loop. A matrix's rows and groups must be whole turns
# The table of a bitsandbytes matrix begins with its 16 levels. Where its scales are quantized too, these follow.
OFFSET, SCALE_LEVELS, FIRST_BLOCK_SCALE = 16, 17, 273


class Encoding(NamedTuple):
    """What a product is compiled for."""

    values: str  # a type of floats, a packed format's kind, or "nf4"
    scales: str = ""  # a type of floats, or "nested"
    has_zeros: bool = False
    has_groups: bool = False
    has_small_groups: bool = False  # of one turn each

    @property
    def has_nibbles(self) -> bool:
        return self.values in ("int4", "nf4")

    @property
    def stride_bytes(self) -> int:
        return STRIDE // 2 if self.has_nibbles else STRIDE * SIZES.get(self.values, 1)

    @property
    def is_scaled_last(self) -> bool:
        """Whether one scale, or none, serves a whole sum."""
        return not (self.has_zeros or self.has_groups or self.has_nibbles)

    @property
    def chains(self) -> int:
        """How many sums an output has. Scales leave registers for few lines, where one sum would wait on itself."""
        return 1 if self.is_scaled_last else 2


class Operand(NamedTuple):
    encoding: Encoding
    rows: int
    columns: int
    values: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None  # or bitsandbytes' table
    group: int = 0
    block_rows: int = 1
    order: Tensor | None = None

    @classmethod
    def of_layer(cls, layer: Any) -> "Operand | None":
        """Gives None if no kernel can read the layer's matrix."""
        if isinstance(layer, PackedLinear):
            return cls.of(layer.matrix)
        if type(layer) is nn.Linear and layer.weight.is_floating_point() and not layer.weight.is_mkldnn:
            return cls.of(Matrix.plain(layer.weight))
        return cls._of_4_bits(layer) if type(layer).__name__ == "Linear4bit" else None

    @classmethod
    def of(cls, matrix: Matrix) -> "Operand | None":
        format = matrix.format
        if (
            matrix.columns % STRIDE
            or format.group % STRIDE
            or not all(map(Tensor.is_contiguous, matrix.tensors.values()))
        ):
            return None
        if matrix.scales is None:
            encoding = Encoding(_name(matrix.values.dtype))
        else:
            groups = bool(format.group), format.group == STRIDE
            encoding = Encoding(format.kind, _name(matrix.scales.dtype), matrix.zeros is not None, *groups)
        fields: dict[str, Any] = {"group": format.group, "block_rows": format.block_rows, **matrix.tensors}
        return cls(encoding, matrix.rows, matrix.columns, **fields)

    @classmethod
    def _of_4_bits(cls, layer: Any) -> "Operand | None":
        """Reads a 4-bit layer, unless bitsandbytes has laid its weights out for an AVX-512 kernel of its own."""
        state = layer.weight.quant_state
        if getattr(state, "packing_format_for_cpu", False) or platform.machine() != "x86_64":
            return None
        if (
            layer.in_features % state.blocksize
            or state.blocksize % STRIDE
            or (state.nested and state.state2.blocksize != 256)
        ):
            return None
        nested = [state.offset, state.state2.code, state.state2.absmax] if state.nested else []
        table = torch.cat([part.float().flatten() for part in (state.code, *nested)])
        encoding = Encoding("nf4", "nested" if state.nested else _name(state.absmax.dtype), has_groups=True)
        return cls(
            encoding, layer.out_features, layer.in_features, layer.weight.data, state.absmax, table, state.blocksize
        )


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
