"""Products with packed matrices. A kernel reads each weight once where it lies, and unpacks it in registers.

The weights are the first operand of each `tl.dot`, so that the tensor cores' short side goes to the few rows of inputs.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import linear

from ...placement.footprint import most_splits
from ..attention import is_decoding
from ..packed import Matrix, PackedLinear
from ..transfer import activate
from . import sums
from .tiles import Tile, rows_at_once, tile_for

UNPACKED_ROWS, UNPACKED_COLUMNS = 32, 256  # for one program
SHORT_CHUNK = 64  # tokens. Up to here, a product takes about as long as reading its matrix


def as_argument(matrix: Matrix) -> tuple[Any, ...]:
    """Gives a matrix as a kernel takes it: values, scales and zeros, and then its kind and sizes as constants."""
    format = matrix.format
    constants = (format.kind, matrix.columns, format.group, format.block_rows)
    return matrix.values, matrix.scales, matrix.zeros, *map(tl.constexpr, constants)


def launch_options(tile: Tile, rows: int) -> dict[str, int]:
    blocks = {"BLOCK_M": rows, "BLOCK_N": tile.outputs, "BLOCK_K": tile.columns}
    return blocks | {"num_warps": tile.warps, "num_stages": tile.stages}


@triton.jit
def _first_tile(matrix: tl.tuple, lines: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """The addresses of the first tile of some rows, and each one's place in its row."""
    PER_BYTE: tl.constexpr = 2 if matrix[3] == "int4" else 1
    within = tl.arange(0, BLOCK_K // PER_BYTE)[None, :]
    return matrix[0] + lines[:, None] * ((matrix[4] + PER_BYTE - 1) // PER_BYTE) + within, within


@triton.jit
def _blocks(matrix: tl.tuple, lines: tl.tensor, first: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """The places of a tile's scales and zero points: [rows, groups]. A tile past the end gets the last group's."""
    GROUP: tl.constexpr = matrix[5]
    blocks = (lines // matrix[6])[:, None]
    if GROUP > 0:
        GROUPS: tl.constexpr = (matrix[4] + GROUP - 1) // GROUP
        groups = first // GROUP
        if GROUP < BLOCK_K:
            groups += tl.arange(0, BLOCK_K // GROUP)[None, :]
        blocks = blocks * GROUPS + tl.minimum(groups, GROUPS - 1)
    return blocks


@triton.jit
def _zero_points(
    matrix: tl.tuple, lines: tl.tensor, first: tl.tensor, is_wanted: tl.tensor, other: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Loads the zero points of the tile that begins at column `first` if they are wanted, and else gives `other`."""
    return 0 if matrix[2] is None else tl.load(matrix[2] + _blocks(matrix, lines, first, BLOCK_K), is_wanted, other)


@triton.jit
def _halves(words: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Reads each 32-bit word of a tile as two neighbouring 16-bit floats."""
    return words.to(tl.int16).to(HALF, bitcast=True), (words >> 16).to(tl.int16).to(HALF, bitcast=True)


@triton.jit
def _read(
    matrix: tl.tuple,
    lines: tl.tensor,
    origin: tl.tuple,
    first: tl.tensor,
    zeros: tl.tensor,
    DTYPE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """A tile of some rows, from column `first` on, less its zero points. Then each row's scale for that tile.

    A tile that spans several groups comes scaled already. Any other holds small integers, which 16 bits keep exactly,
    and so it is cheaper and more exact to scale its product.
    """
    KIND: tl.constexpr = matrix[3]
    COLUMNS: tl.constexpr = matrix[4]
    GROUP: tl.constexpr = matrix[5]
    BLOCK_N: tl.constexpr = lines.shape[0]
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
    PER_BYTE: tl.constexpr = 2 if KIND == "int4" else 1
    SPANS_GROUPS: tl.constexpr = GROUP > 0 and GROUP < BLOCK_K
    # Zero points are paired like the weights where they can be, or else ptxas swaps each pair there and back.
    IN_PAIRS: tl.constexpr = KIND == "int4" and matrix[2] is not None and not SPANS_GROUPS
    if COLUMNS % BLOCK_K == 0:
        tile = tl.load(origin[0] + first // PER_BYTE)
    else:
        tile = tl.load(origin[0] + first // PER_BYTE, origin[1] * PER_BYTE + first < COLUMNS, 0)

    if KIND == "int4":  # each half of a byte becomes the low bits of a 16-bit float, which needs no conversion
        BITS: tl.constexpr = 0x4300 if tl.bfloat16 == HALF else 0x6400  # 128 or 1024
        pairs = tile.to(tl.uint8).to(tl.int32) * 0x1001 & 0x000F000F | BITS * 0x10001
        low, high = _halves(pairs, HALF)
        # One subtraction takes off that number, the 8 that the format adds, and the zero point.
        if IN_PAIRS:
            low_zeros, high_zeros = _halves((zeros.to(tl.int32) + (BITS + 8)) * 0x10001, HALF)
            low -= low_zeros
            high -= high_zeros
        else:
            zeros = (zeros + tl.full([], 136 if tl.bfloat16 == HALF else 1032, tl.float32)).to(HALF)
        tile = tl.reshape(tl.join(low, high), [BLOCK_N, BLOCK_K])
    elif KIND == "fp8":  # by shifts, since cards before Ada have no FP8. The factor corrects the exponent's bias
        if tl.bfloat16 == HALF:
            tile = (tile.to(tl.int16) << 4 & ~0x780F).to(HALF, bitcast=True) * tl.full([1, 1], 2.0**120, HALF)
        else:
            tile = (tile.to(tl.int16) << 7 & ~0x4000).to(HALF, bitcast=True) * 256
    tile = tile.to(DTYPE)

    if SPANS_GROUPS:
        tile = tl.reshape(tile, [BLOCK_N, BLOCK_K // GROUP, GROUP])
        if matrix[2] is not None:
            zeros = zeros[:, :, None]
    if (KIND == "int4" or matrix[2] is not None) and not IN_PAIRS:
        tile -= zeros.to(DTYPE)
    scale = 1.0
    if GROUP > 0:
        scales = tl.load(matrix[1] + _blocks(matrix, lines, first, BLOCK_K)).to(tl.float32)
        if SPANS_GROUPS:
            tile = tl.reshape((tile.to(tl.float32) * scales[:, :, None]).to(DTYPE), [BLOCK_N, BLOCK_K])
        else:
            scale = scales
    return tile, scale


@triton.jit
def _scale_rows(result: tl.tensor, matrix: tl.tuple, lines: tl.tensor) -> tl.tensor:
    """Applies the scales of a matrix that has no groups, which `_read` leaves out."""
    if matrix[1] is not None and matrix[5] == 0:
        result *= tl.load(matrix[1] + lines // matrix[6]).to(tl.float32)[:, None]
    return result


@triton.jit
def multiply_tile(
    inputs: tl.tensor,  # the address of each row's first number: [BLOCK_M]
    outputs: tl.tensor,  # likewise
    is_row: tl.tensor,
    matrix: tl.tuple,
    bias: tl.tensor,
    factors: tl.tensor,  # for each row's results, or None
    first_line: tl.tensor,  # of the matrix, which may be one of a stack
    start: tl.tensor,  # the columns to sum over
    end: tl.tensor,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,  # the matrix has so many gate rows and then so many up rows, and SiLU joins them
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Stores the run of outputs that belongs to this program's second number."""
    dtype: tl.constexpr = inputs.dtype.element_ty
    COLUMNS: tl.constexpr = matrix[4]
    BLOCK_M: tl.constexpr = inputs.shape[0]
    STORED: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    within = tl.arange(0, BLOCK_N)
    if GATED:  # an output's gate row and its up row are neighbours in the tile
        lines = tl.minimum(tl.program_id(1) * STORED + within // 2, OUTPUTS - 1) + within % 2 * OUTPUTS
    else:
        lines = tl.minimum(tl.program_id(1) * STORED + within, OUTPUTS - 1)
    in_stack = first_line + lines.to(tl.int64)
    result = tl.full([BLOCK_N, BLOCK_M], 0.0, tl.float32)
    origin, places = _first_tile(matrix, in_stack, BLOCK_K), tl.arange(0, BLOCK_K)[:, None]
    sources, is_source = inputs[None, :] + places, is_row[None, :]
    next_zeros = _zero_points(matrix, in_stack, start, False, 0, BLOCK_K)
    for first in range(start, end, BLOCK_K):
        # Triton prefetches no single bytes, so each step loads the next one's zero points. They pass through a masked
        # load, since a tile that depends on anything but loads and constants takes a detour through shared memory.
        zeros = _zero_points(matrix, in_stack, first, first == start, next_zeros, BLOCK_K)
        next_zeros = _zero_points(matrix, in_stack, first + BLOCK_K, True, 0, BLOCK_K)
        is_input = is_source if COLUMNS % BLOCK_K == 0 else is_source & (places + first < COLUMNS)
        numbers = tl.load(sources + first, is_input, 0.0)
        tile, scale = _read(matrix, in_stack, origin, first, zeros, dtype, BLOCK_K)
        if matrix[5] >= BLOCK_K:
            result += tl.dot(tile, numbers, input_precision="ieee") * scale
        else:
            result = tl.dot(tile, numbers, result, input_precision="ieee")
    result = _scale_rows(result, matrix, in_stack)
    if bias is not None:
        result += tl.where(start == 0, tl.load(bias + lines).to(tl.float32), 0.0)[:, None]

    results = tl.trans(result)
    if GATED:
        gate, up = tl.split(tl.reshape(results, [BLOCK_M, STORED, 2]))
        results = gate / (1 + tl.exp(-gate)) * up
    if factors is not None:
        results *= factors[:, None]
    targets = (tl.program_id(1) * STORED + tl.arange(0, STORED))[None, :]
    tl.store(outputs[:, None] + targets, results.to(outputs.dtype.element_ty), is_row[:, None] & (targets < OUTPUTS))


@triton.jit(do_not_specialize=["count"])
def _multiply(
    inputs: tl.tensor,  # [rows, columns]
    outputs: tl.tensor,  # [rows, splits, outputs]
    count: tl.tensor,
    matrix: tl.tuple,
    bias: tl.tensor,
    SPAN: tl.constexpr,  # the columns of one split
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One program for each block of rows, run of outputs and split. Those that read the same weights run together."""
    COLUMNS: tl.constexpr = matrix[4]
    rows, split = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64), tl.program_id(2)
    targets = outputs + (rows * tl.num_programs(2) + split) * OUTPUTS
    start, end = split * SPAN, tl.minimum(split * SPAN + SPAN, COLUMNS)
    sources, is_row = inputs + rows * COLUMNS, rows < count
    multiply_tile(sources, targets, is_row, matrix, bias, None, 0, start, end, OUTPUTS, GATED, BLOCK_N, BLOCK_K)


def multiply(inputs: Tensor, matrix: Matrix, bias: Tensor | None, gated: bool = False) -> Tensor:
    """Multiplies [rows, columns] into partial sums. With `gated` there is one split, after the activation."""
    rows, outputs, block = len(inputs), matrix.rows // (1 + gated), rows_at_once(len(inputs))
    tile = tile_for(matrix.format.kind, block, inputs)
    runs = triton.cdiv(matrix.rows, tile.outputs)
    wanted = 1 if gated else min(most_splits(matrix.columns, outputs), max(1, tile.programs // runs))
    span = tile.columns * triton.cdiv(matrix.columns, tile.columns * wanted)
    splits = triton.cdiv(matrix.columns, span)
    result = inputs.new_empty(rows, splits, outputs, dtype=torch.float32 if splits > 1 else inputs.dtype)
    _multiply[triton.cdiv(rows, block), runs, splits](
        *(
            matrix.sort_inputs(inputs).contiguous(),
            result,
            rows,
            as_argument(matrix),
            None if bias is None else bias.data,
        ),
        SPAN=span,
        OUTPUTS=outputs,
        GATED=gated,
        **launch_options(tile, block),
    )
    return result


@triton.jit(do_not_specialize=["count"])
def _unpack(
    matrix: tl.tuple, weights: tl.tensor, count: tl.tensor, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
) -> None:
    dtype: tl.constexpr = weights.dtype.element_ty
    lines, first = (tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64), tl.program_id(1) * BLOCK_K
    existing = tl.minimum(lines, count - 1)
    zeros = _zero_points(matrix, existing, first, True, 0, BLOCK_K)
    tile, scale = _read(matrix, existing, _first_tile(matrix, existing, BLOCK_K), first, zeros, dtype, BLOCK_K)
    tile = _scale_rows(tile.to(tl.float32) * scale, matrix, existing)
    places = (first + tl.arange(0, BLOCK_K))[None, :]
    mask = (lines < count)[:, None] & (places < matrix[4])
    tl.store(weights + lines[:, None] * matrix[4] + places, tile.to(dtype), mask)


def unpack(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """`Matrix.unpack`, in one kernel."""
    weights = matrix.values.new_empty(matrix.rows, matrix.columns, dtype=dtype)
    grid = triton.cdiv(matrix.rows, UNPACKED_ROWS), triton.cdiv(matrix.columns, UNPACKED_COLUMNS)
    _unpack[grid](as_argument(matrix), weights, matrix.rows, BLOCK_N=UNPACKED_ROWS, BLOCK_K=UNPACKED_COLUMNS)
    return weights


def by_unpacking(layer: PackedLinear, inputs: Tensor) -> Tensor:
    """A layer's forward for a prompt, where cuBLAS is worth the cost of unpacking the matrix."""
    activate(inputs.device)
    return linear(layer.matrix.sort_inputs(inputs), unpack(layer.matrix, inputs.dtype), layer.bias_in(inputs.dtype))


def by_multiplying(layer: PackedLinear, inputs: Tensor) -> Tensor:
    """A layer's forward for one token of each sequence."""
    activate(inputs.device)
    result = multiply(inputs.reshape(-1, layer.in_features), layer.matrix, layer.bias)
    result = result if result.shape[1] == 1 else sums.add(None, result, inputs.dtype)
    return result.view(*inputs.shape[:-1], -1)


def for_a_chunk(layer: PackedLinear, inputs: Tensor) -> Tensor:
    """A layer's forward for a prompt's chunk. One as short as a follow-up question unpacks nothing."""
    is_short = inputs.numel() <= SHORT_CHUNK * layer.in_features
    return (by_multiplying if is_short else by_unpacking)(layer, inputs)


def forward(layer: PackedLinear, inputs: Tensor) -> Tensor:
    is_one_token = is_decoding() or inputs.dim() == 1 or inputs.shape[-2] == 1
    return (by_multiplying if is_one_token and inputs.numel() else by_unpacking)(layer, inputs)
