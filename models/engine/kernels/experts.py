"""A mixture of experts, whose matrices are read by index where they lie. The host never learns which were chosen.

A pair is one token with one of its experts. Pairs are numbered token by token.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention import is_decoding
from ..experts import groups_without_waiting
from ..packed import Matrix, PackedExperts
from .products import as_argument, launch_options, multiply_tile
from .tiles import PROMPT_ROWS, rows_at_once, tile_for


@triton.jit
def _route(
    logits: tl.tensor,  # [rows, experts]
    chosen: tl.tensor,  # [rows, slots]
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    SLOT_BLOCK: tl.constexpr,
) -> None:
    """One program for each row. Even if its logits have overflowed, it names different experts that exist."""
    row, experts, slots = tl.program_id(0), tl.arange(0, EXPERT_BLOCK), tl.arange(0, SLOT_BLOCK)
    scores = tl.load(logits + row * EXPERTS + experts, experts < EXPERTS, 0.0).to(tl.float32)
    scores = tl.where(experts < EXPERTS, tl.where(scores > -1e30, scores, -1e30), float("-inf"))
    best, names = tl.full([SLOT_BLOCK], float("-inf"), tl.float32), tl.full([SLOT_BLOCK], 0, tl.int32)
    for slot in range(SLOTS):
        score, expert = tl.max(scores, 0, return_indices=True)
        best, names = tl.where(slots == slot, score, best), tl.where(slots == slot, expert, names)
        scores = tl.where(experts == expert, float("-inf"), scores)
    odds = tl.exp(best - tl.max(best, 0))
    tl.store(chosen + row * SLOTS + slots, names, slots < SLOTS)
    tl.store(weights + row * SLOTS + slots, (odds / tl.sum(odds, 0)).to(weights.dtype.element_ty), slots < SLOTS)


def route(logits: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    """Each row's likeliest experts, and the softmax among those."""
    (rows, experts), weights = logits.shape, logits.new_empty(len(logits), slots)
    chosen = torch.empty_like(weights, dtype=torch.int32)
    blocks = {"EXPERT_BLOCK": triton.next_power_of_2(experts), "SLOT_BLOCK": triton.next_power_of_2(slots)}
    _route[(rows,)](logits, chosen, weights, EXPERTS=experts, SLOTS=slots, **blocks, num_warps=1)
    return chosen, weights


@triton.jit
def _multiply_pairs(
    inputs: tl.tensor,  # for gate and up: [tokens, columns]. For down: [pairs, columns]
    outputs: tl.tensor,  # [pairs, outputs]
    stack: tl.tuple,
    weights: tl.tensor,  # of each pair; None for gate and up
    expert: tl.tensor,
    pairs: tl.tensor,  # some of that expert's, and -1 for none
    SLOTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    GATED: tl.constexpr = weights is None
    is_pair, pairs = pairs >= 0, pairs.to(tl.int64)
    sources, targets = inputs + (pairs // SLOTS if GATED else pairs) * stack[4], outputs + pairs * OUTPUTS
    factors = None if GATED else tl.load(weights + pairs, is_pair, 0.0).to(tl.float32)
    line = expert.to(tl.int64) * (2 * OUTPUTS if GATED else OUTPUTS)
    multiply_tile(sources, targets, is_pair, stack, None, factors, line, 0, stack[4], OUTPUTS, GATED, BLOCK_N, BLOCK_K)


@triton.jit(do_not_specialize=["count"])
def _multiply_chosen(
    inputs: tl.tensor,
    outputs: tl.tensor,
    stack: tl.tuple,
    weights: tl.tensor,
    chosen: tl.tensor,
    count: tl.tensor,  # of rows
    SLOTS: tl.constexpr,
    SLOT_BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One program for each pair and run of outputs. Of a block's pairs with the same expert, the last serves all."""
    pair = tl.program_id(0)
    expert, rows = tl.load(chosen + pair), pair // (SLOTS * BLOCK_M) * BLOCK_M + tl.arange(0, BLOCK_M)
    slots = tl.arange(0, SLOT_BLOCK)[None, :]
    block = rows[:, None] * SLOTS + slots
    is_same = tl.load(chosen + block, (rows < count)[:, None] & (slots < SLOTS), -1) == expert
    pairs = tl.max(tl.where(is_same, block, -1), 1)
    if pair == tl.max(pairs, 0):
        _multiply_pairs(inputs, outputs, stack, weights, expert, pairs, SLOTS, OUTPUTS, BLOCK_N, BLOCK_K)


@triton.jit
def _multiply_sorted(
    inputs: tl.tensor,
    outputs: tl.tensor,
    stack: tl.tuple,
    weights: tl.tensor,
    order: tl.tensor,  # the pairs, sorted by expert
    starts: tl.tensor,  # where each expert's begin among those, and where the last one's end
    SLOTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One program for each expert and run of outputs."""
    expert = tl.program_id(0)
    end = tl.load(starts + expert + 1)
    for first in range(tl.load(starts + expert), end, BLOCK_M):
        places = first + tl.arange(0, BLOCK_M)
        pairs = tl.load(order + places, places < end, -1)
        _multiply_pairs(inputs, outputs, stack, weights, expert, pairs, SLOTS, OUTPUTS, BLOCK_N, BLOCK_K)


def stacks_of(experts: Any) -> tuple[Matrix, Matrix]:
    if isinstance(experts, PackedExperts):
        return experts.gate_up_proj, experts.down_proj
    return Matrix.plain(experts.gate_up_proj), Matrix.plain(experts.down_proj)


def _through_experts(
    kernel: Any, programs: int, block: int, experts: Any, hidden: Tensor, weights: Tensor, *more: Any, **constants: int
) -> Tensor:
    """Gate and up, and then down. Gives each pair's weighted result: [tokens, slots, width]."""
    inputs = hidden.contiguous()
    for stack, factors in zip(stacks_of(experts), (None, weights.contiguous()), strict=True):
        lines, tile = stack.rows // experts.num_experts, tile_for(stack.format.kind, block, hidden)
        outputs = hidden.new_empty(*weights.shape, lines // 2 if factors is None else lines)
        kernel[programs, triton.cdiv(lines, tile.outputs)](
            *(inputs, outputs, as_argument(stack), factors, *more),
            SLOTS=weights.shape[1],
            OUTPUTS=outputs.shape[2],
            **constants,
            **launch_options(tile, block),
        )
        inputs = outputs
    return inputs


def decode(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Runs the experts for a few rows. The results are partial sums, with one split for each of a row's experts."""
    (rows, slots), block = chosen.shape, rows_at_once(len(chosen))
    slot_block = triton.next_power_of_2(slots)
    return _through_experts(
        _multiply_chosen, rows * slots, block, experts, hidden, weights, chosen, rows, SLOT_BLOCK=slot_block
    )


def prefill(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Runs the experts for many rows, with the arguments and the result of their own forward."""
    ranked, order = chosen.flatten().sort(stable=True)
    starts = torch.searchsorted(ranked, torch.arange(experts.num_experts + 1, device=hidden.device), out_int32=True)
    count = experts.num_experts
    return _through_experts(_multiply_sorted, count, PROMPT_ROWS, experts, hidden, weights, order, starts).sum(1)


def forward(plain: Any, experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """PyTorch's grouped product is kept where it has a kernel of its own."""
    if not is_decoding() and not groups_without_waiting(experts, hidden):
        return prefill(experts, hidden, chosen, weights)
    return plain(hidden, chosen, weights)
