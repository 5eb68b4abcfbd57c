"""A product's result as partial sums, and the kernels that finish it: with a residual, a norm or an activation.

A product that is split along its columns leaves [rows, splits, width]. The kernel that needs it adds the splits up,
in order, so no kernel is spent on that alone. Any other product counts as one split.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

CHUNK = 1024  # of a row, for one program of a kernel that treats each number alone


def as_argument(sums: Tensor | None) -> Any:
    """What a kernel passes to `total`."""
    if sums is None:
        return None
    sums = sums if sums.stride(2) == 1 else sums.contiguous()
    return sums, sums.stride(0), sums.stride(1), tl.constexpr(sums.shape[1])


def warps_for(numbers: int) -> int:
    return min(16, max(4, triton.next_power_of_2(numbers) // 256))


@triton.jit
def total(sums: tl.tuple, row: tl.tensor, places: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Adds the splits in float32, and rounds to the model's precision, as the plain path's product does."""
    pointers = sums[0] + row * sums[1] + places
    result = tl.load(pointers, mask, 0.0).to(tl.float32)
    for split in tl.static_range(1, sums[3]):
        result += tl.load(pointers + split * sums[2], mask, 0.0).to(tl.float32)
    return result.to(DTYPE).to(tl.float32)


@triton.jit
def normalized(
    values: tl.tensor, weight: tl.tensor, epsilon: tl.tensor, SIZE: tl.constexpr, ZERO_CENTERED: tl.constexpr
) -> tl.tensor:
    """RMS norm along the last axis, from float32 to the weight's type. It rounds where transformers does."""
    values *= tl.rsqrt(tl.sum(values * values, -1, keep_dims=True) / SIZE + epsilon)
    if ZERO_CENTERED:
        values *= 1 + weight.to(tl.float32)
    else:
        values = values.to(weight.dtype).to(tl.float32) * weight.to(tl.float32)
    return values.to(weight.dtype)


@triton.jit
def _add_and_normalize(
    hidden: tl.tensor,  # [rows, width]
    sums: tl.tuple,
    weight: tl.tensor,
    added: tl.tensor,
    normed: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
) -> None:
    """One program for each row."""
    row, places = tl.program_id(0), tl.arange(0, BLOCK)
    mask, own = places < WIDTH, row * WIDTH + places
    values = tl.load(hidden + own, mask, 0.0)
    if sums is not None:
        values = (values.to(tl.float32) + total(sums, row, places, mask, values.dtype)).to(values.dtype)
        tl.store(added + own, values, mask)
    weights = tl.load(weight + places, mask, 0.0)
    tl.store(normed + own, normalized(values.to(tl.float32), weights, epsilon, WIDTH, ZERO_CENTERED), mask)


def add_and_normalize(
    hidden: Tensor, sums: Tensor | None, weight: Tensor, epsilon: float, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    """The residual plus the sums, if there are any, and the norm of that."""
    (rows, width), normed = hidden.shape, torch.empty_like(hidden)
    added = hidden if sums is None else torch.empty_like(hidden)
    _add_and_normalize[(rows,)](
        *(hidden, as_argument(sums), weight.data, added, normed, epsilon),
        WIDTH=width,
        BLOCK=triton.next_power_of_2(width),
        ZERO_CENTERED=zero_centered,
        num_warps=warps_for(width),
    )
    return added, normed


@triton.jit
def _add(
    hidden: tl.tensor,
    sums: tl.tuple,
    gated: tl.tuple,
    gates: tl.tuple,
    output: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, places = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    dtype: tl.constexpr = output.dtype.element_ty
    mask = places < WIDTH
    values = total(sums, row, places, mask, dtype)
    if gated is not None:
        values += total(gated, row, places, mask, dtype) / (1 + tl.exp(-total(gates, row, 0 * places, mask, dtype)))
    if hidden is not None:
        values += tl.load(hidden + row * WIDTH + places, mask, 0.0).to(tl.float32)
    tl.store(output + row * WIDTH + places, values.to(dtype), mask)


def add(
    hidden: Tensor | None, sums: Tensor, dtype: torch.dtype, gated: Tensor | None = None, gates: Tensor | None = None
) -> Tensor:
    """The residual, if there is one, plus the sums. A shared expert adds `gated` times the sigmoid of `gates`."""
    rows, _, width = sums.shape
    output, block = sums.new_empty(rows, width, dtype=dtype), min(CHUNK, triton.next_power_of_2(width))
    arguments = map(as_argument, (sums, gated, gates))
    _add[rows, triton.cdiv(width, block)](hidden, *arguments, output, WIDTH=width, BLOCK=block)
    return output


@triton.jit
def _activate(gate: tl.tuple, up: tl.tuple, output: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, places = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    dtype: tl.constexpr = output.dtype.element_ty
    mask = places < WIDTH
    gates = total(gate, row, places, mask, dtype)
    values = gates / (1 + tl.exp(-gates)) * total(up, row, places, mask, dtype)
    tl.store(output + row * WIDTH + places, values.to(dtype), mask)


def activate(gate: Tensor, up: Tensor, dtype: torch.dtype) -> Tensor:
    """SiLU of the gate, times up."""
    rows, _, width = gate.shape
    output, block = gate.new_empty(rows, width, dtype=dtype), min(CHUNK, triton.next_power_of_2(width))
    _activate[rows, triton.cdiv(width, block)](as_argument(gate), as_argument(up), output, WIDTH=width, BLOCK=block)
    return output
