"""Reads the quantized matrices in compressed-tensors, FP8, GPTQ and AWQ files.

What a matrix needs is told from its own tensors, since a config's lists of layers may use older names, or mix several
schemes. Tensors that do not fit together are refused, and never guessed at.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError
from .formats import COMPRESSED_METHODS, INTEGER_KINDS, Format, Kind, gptq_format, method_of, weight_schemes

COMPANIONS = ("_packed", "_scale", "_scale_inv", "_zero_point", "_shape", "_g_idx")  # suffixes to a weight's name
AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of eight neighbours lies in a word
GPTQ_FORMATS = {"gptq": 1, "gptq_v2": 0}  # what each takes from a zero point before storing it
ONE_IN_EACH = {4: 0x11111111, 8: 0x01010101}  # by the width of a word's fields
SAMPLED_MATRICES, SAMPLED_ROWS = 8, 512
CLEAR_OFFSET = 0.3  # of one step: so near must the mean weight be to 0 or 1 for the tensors to overrule the config
CPU = torch.device("cpu")
Block = tuple[int | None, int | None]


@dataclass(frozen=True)
class StoredMatrix:
    """A matrix, or a stack of experts' matrices, as it lies in a file.

    `values` holds bytes, or 32-bit words that run along its last axis. `zeros` may be in words too.
    """

    name: str
    values: Tensor
    scales: Tensor  # one for each block
    zeros: Tensor | None
    groups: Tensor | None  # each column's group, where the columns may have been quantized out of order
    stored_shape: tuple[int, ...]
    bits: int
    named_blocks: tuple[Block, ...]  # the rows and columns that share a scale, in each of the config's schemes
    method: str
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored_shape[::-1] if self.is_transposed else self.stored_shape

    @property
    def T(self) -> "StoredMatrix":
        return replace(self, is_transposed=not self.is_transposed)

    def unbind(self) -> list["StoredMatrix"]:
        """The matrices of a stack."""
        count, shape = self.stored_shape[0], self.stored_shape[1:]
        scales = self.scales.expand(count, -1, -1)
        zeros = [None] * count if self.zeros is None else self.zeros.expand(count, -1, -1)
        return [
            replace(self, stored_shape=shape, values=self.values[index], scales=scales[index], zeros=zeros[index])
            for index in range(count)
        ]

    def __getitem__(self, index: Any) -> Tensor:
        """The plain weights. transformers reads a weight by indexing it, as it does a slice of a safetensors file."""
        matrix = self.numbers(CPU).float()
        if (zeros := self.zero_points()) is not None:
            matrix -= self._spread(zeros)
        return matrix.mul_(self._spread(self.scale_grid()))[index]

    def numbers(self, device: torch.device) -> Tensor:
        """Each weight's signed integer, or its FP8 number."""
        values = self.values.to(device)
        return self._oriented(self._fields(values, self.stored_shape[-1]) if values.dtype == torch.int32 else values)

    def scale_grid(self) -> Tensor:
        is_exponents = self.scales.dtype == torch.uint8
        return self._oriented((self.scales.float() - 127).exp2() if is_exponents else self.scales)

    def zero_points(self) -> Tensor | None:
        if self.zeros is None or self.zeros.dtype != torch.int32:
            return None if self.zeros is None else self._oriented(self.zeros.float())
        if self.method == "awq":
            return self._oriented(self._fields(self.zeros, self.scales.shape[-1]))
        words = self.zeros + ONE_IN_EACH[self.bits] if self.method == "gptq" else self.zeros  # it stores each less one
        return self._oriented(self._fields(words.mT, self.scales.shape[-2]).mT)

    @functools.cached_property
    def block(self) -> tuple[int, int]:
        """The rows and the columns that share a scale. The last block may be cut short."""
        rows, columns = self._block_along(-2), self._block_along(-1)
        return (columns, rows) if self.is_transposed else (rows, columns)

    @functools.cached_property
    def order(self) -> Tensor | None:
        """The columns sorted by their groups, or None if they are in that order already."""
        if self.groups is None or torch.equal(self.groups.long(), self._groups_in_order):
            return None
        return self.groups.argsort(stable=True).int()

    @functools.cached_property
    def format(self) -> Format | None:
        """How it would be kept packed, or None if no kernel could read it."""
        (rows, columns), (block_rows, group) = self.shape, self.block
        is_fp8 = self.values.dtype == torch.float8_e4m3fn and self.zeros is None
        is_integer = self.values.dtype in (torch.int8, torch.int32)
        kind: Kind | None = "fp8" if is_fp8 else INTEGER_KINDS.get(self.bits) if is_integer else None
        if not kind or (self.zeros is not None and self.zeros.dtype not in (torch.int8, torch.int32)):
            return None
        if self.groups is not None and not torch.equal(self.groups.sort().values.long(), self._groups_in_order):
            return None
        scale_dtype = str(self.scales.dtype).removeprefix("torch.") if self.scales.itemsize == 2 else "float32"
        found = Format(
            kind, group * (group < columns), block_rows, scale_dtype, self.zeros is not None, self.order is not None
        )
        return found.for_rows(rows) if found.has_kernel else None

    @property
    def _groups_in_order(self) -> Tensor:
        return torch.arange(self.shape[-1]) // self.block[1]

    def _oriented(self, tensor: Tensor) -> Tensor:
        return tensor.mT if self.is_transposed else tensor

    def _fields(self, words: Tensor, count: int) -> Tensor:
        """The first so many fields along the last axis. Each is stored with half of its range added."""
        if self.bits not in INTEGER_KINDS:
            from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

            return unpack_from_int32(words, self.bits, torch.Size([*words.shape[:-1], count]))
        fields = words.contiguous().flatten().view(torch.int8).view(*words.shape[:-1], -1)
        if self.bits == 8:
            return (fields ^ -128)[..., :count]
        fields = torch.stack([fields, fields >> 4], -1).flatten(-2).bitwise_and_(15).sub_(8)
        if self.method == "awq":
            fields = torch.stack([fields[..., place::8] for place in AWQ_PLACES], -1).flatten(-2)
        return fields[..., :count]

    def _spread(self, grid: Tensor) -> Tensor:
        """Repeats each block's value for each of its weights."""
        rows = torch.arange(self.shape[-2]) // self.block[0]
        columns = self._groups_in_order if self.groups is None else self.groups.long()
        return grid.float().index_select(-2, rows).index_select(-1, columns)

    def _block_along(self, axis: int) -> int:
        size, count = self.stored_shape[axis], self.scales.shape[axis]
        if count in (1, size):
            return size // count
        named = [block for one in self.named_blocks if (block := one[axis]) and math.ceil(size / block) == count]
        if not named and size % count:
            raise _misfit(self.name)
        return min(named, default=size // count)


def _misfit(name: str) -> UserError:
    return UserError(
        "The tensors of the quantized weight {name} do not fit each other or the config. Download the model again[, or"
        " use {@backend:vllm}].",
        name=name,
    )


def with_matrices(tensors: dict[str, Tensor], config: dict[str, Any]) -> dict[str, Any]:
    """A state dict in which one `StoredMatrix`, under the weight's name, replaces the tensors of each quantized one."""
    found: dict[str, Any] = dict(tensors)
    for key, tensor in tensors.items():
        name = key.removesuffix("_packed")
        is_bytes = tensor.itemsize == 1 and tensor.dim() > 1 and tensor.dtype != torch.bool
        if key.endswith(".qweight") and method_of(config) not in COMPRESSED_METHODS:
            layer = key.removesuffix("qweight")
            parts = {own: found.pop(layer + own, None) for own in ("qweight", "scales", "qzeros", "g_idx")}
            found[f"{layer}weight"] = _gptq_or_awq(f"{layer}weight", config, **parts)
        elif (name != key or is_bytes) and not name.endswith(COMPANIONS):
            parts = {suffix: found.pop(name + suffix) for suffix in COMPANIONS if name + suffix in found}
            found[name] = _compressed(name, config, tensor, parts)
    return found


def stored_gptq_format(tensors: dict[str, Tensor], config: dict[str, Any]) -> str:
    """Tells from the tensors whether zero points are stored less one ("gptq") or as they are ("gptq_v2").

    Tools label either as the other. Where some matrices from all over the model do not agree, the label holds.
    """
    if (label := gptq_format(config)) not in GPTQ_FORMATS:
        return label
    layers = [key.removesuffix("qzeros") for key in tensors if key.endswith(".qzeros")]
    sampled = layers[:: max(1, len(layers) // SAMPLED_MATRICES)]
    offsets = [_zero_offset(layer, tensors, config) for layer in sampled]
    for stored, offset in GPTQ_FORMATS.items():
        if offsets and all(abs(found - offset) < CLEAR_OFFSET for found in offsets):
            return stored
    return label


def _zero_offset(layer: str, tensors: dict[str, Tensor], config: dict[str, Any]) -> float:
    """Measures by how many steps a layer's stored zero points lie below its true ones, or gives NaN."""
    values, scales, zeros = (tensors.get(layer + own) for own in ("qweight", "scales", "qzeros"))
    if values is None or scales is None or zeros is None or zeros.dtype != torch.int32:
        return math.nan
    bits = round(32 * zeros.shape[-1] / scales.shape[-1])
    if (zeros == zeros[:1]).all() and len(zeros.unique()) <= 3:  # symmetric. Three-bit fields repeat in three words
        return 2 ** (bits - 1) - (int(zeros[0, 0]) & (2**bits - 1))
    if bits not in INTEGER_KINDS:
        return math.nan
    as_stored = config | {"checkpoint_format": "gptq_v2"}
    some = values[:, :SAMPLED_ROWS], scales[:, :SAMPLED_ROWS], zeros[:, : SAMPLED_ROWS * bits // 32]
    matrix = _gptq_or_awq(f"{layer}weight", as_stored, *some, tensors.get(f"{layer}g_idx"))
    return float(replace(matrix, scales=torch.ones_like(matrix.scales))[...].mean())  # weights are centred on zero


def _no_scale(name: str) -> UserError:
    return UserError("The quantized weight {name} has no scale. Download the model again.", name=name)


def _named_blocks(config: dict[str, Any]) -> tuple[Block, ...]:
    blocks = (one.get("block_structure") or (None, one.get("group_size")) for one in weight_schemes(config))
    return tuple((rows, columns) for rows, columns in blocks)


def _compressed(name: str, config: dict[str, Any], values: Tensor, parts: dict[str, Tensor]) -> StoredMatrix:
    scales, zeros, groups = parts.get("_scale", parts.get("_scale_inv")), parts.get("_zero_point"), parts.get("_g_idx")
    if scales is None:
        raise _no_scale(name)
    shape, bits = tuple(values.shape), 8
    if "_packed" in parts:
        shape = tuple(parts["_shape"].tolist()) if "_shape" in parts else (0,)
        widths = {math.ceil(shape[-1] * one["num_bits"] / 32): one["num_bits"] for one in weight_schemes(config)}
        if values.dtype != torch.int32 or shape[:-1] != values.shape[:-1] or values.shape[-1] not in widths:
            raise _misfit(name)
        bits = widths[values.shape[-1]]

    def as_grid(tensor: Tensor) -> Tensor:
        """A single number, or one for each row or for each expert, may be stored without the other axes."""
        if tensor.dim() != len(shape) and tensor.numel() not in (1, shape[0]):
            raise _misfit(name)
        return tensor if tensor.dim() == len(shape) else tensor.reshape(-1, *[1] * (len(shape) - 1))

    zeros = None if zeros is None or (zeros.dtype != torch.int32 and not zeros.float().any()) else as_grid(zeros)
    groups = None if groups is None or groups.min() < 0 else groups  # it is filled with -1 where it is not used
    return StoredMatrix(name, values, as_grid(scales), zeros, groups, shape, bits, _named_blocks(config), "compressed")


def _gptq_or_awq(
    name: str, config: dict[str, Any], qweight: Tensor, scales: Any, qzeros: Any, g_idx: Tensor | None
) -> StoredMatrix:
    """GPTQ and AWQ both store the transpose. GPTQ's words run along the inputs, and AWQ's along the outputs."""
    if scales is None or qzeros is None:
        raise _no_scale(name)
    outputs, blocks, is_awq = scales.shape[-1], _named_blocks(config), method_of(config) == "awq"
    bits = round(32 * qzeros.shape[-1] / outputs)
    if bits not in INTEGER_KINDS or {qweight.dtype, qzeros.dtype} != {torch.int32} or len(qzeros) != len(scales):
        raise _misfit(name)
    if qweight.shape[-1] != (outputs // 8 if is_awq else outputs):
        raise _misfit(name)
    if is_awq:
        blocks = tuple(block[::-1] for block in blocks)
        return StoredMatrix(name, qweight, scales, qzeros, None, (len(qweight), outputs), bits, blocks, "awq", True)
    shape = (outputs, len(qweight) * 32 // bits)
    return StoredMatrix(name, qweight.T, scales.T, qzeros.T, g_idx, shape, bits, blocks, gptq_format(config))
