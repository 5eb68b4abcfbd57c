"""A prompt's chunk through Qwen3.5's linear attention: the gated delta rule, a block of tokens at a time.

Within a block, each token's change to the state depends on the changes before it, which is a triangular system (Yang et
al., "Gated Delta Networks"). All blocks' systems are solved at once, and then one scan carries the state through them.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from ..joining import Joined

TOKEN_BLOCK, CHANNEL_BLOCK = 64, 128  # for one program
FLOAT32_KEYS = 2048  # the most numbers of a block's keys that fit in registers without tensor cores, which would round
# What the scan needs of each token: the factors of its query and its key as they read the block's first state, and of
# its key as it writes the last one; and the decay since the block began.
QUERY_FACTOR, KEY_FACTOR, WRITE_FACTOR, DECAY, FACTORS = map(tl.constexpr, range(5))


@triton.jit(do_not_specialize=["count"])
def _convolve_chunk(
    inputs: tl.tensor,  # [tokens, width], which begins with the channels
    last: tl.tensor,  # the inputs before the chunk: [channels, taps]
    weight: tl.tensor,  # [channels, taps]
    mixed: tl.tensor,  # the result: [tokens, channels]
    count: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
) -> None:
    """One program for each block of tokens and run of channels."""
    tokens = (tl.program_id(0) * TOKEN_BLOCK + tl.arange(0, TOKEN_BLOCK))[:, None]
    channels = (tl.program_id(1) * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK))[None, :]
    mask = (tokens < count) & (channels < CHANNELS)
    result = tl.full([TOKEN_BLOCK, CHANNEL_BLOCK], 0.0, tl.float32)
    for tap in range(TAPS):
        sources = tokens + (tap + 1 - TAPS)
        values = tl.load(inputs + sources * WIDTH + channels, mask & (sources >= 0), 0.0).to(tl.float32)
        if tl.program_id(0) == 0:
            values += tl.load(last + channels * TAPS + (TAPS + sources), mask & (sources < 0), 0.0).to(tl.float32)
        result += values * tl.load(weight + channels * TAPS + tap, channels < CHANNELS, 0.0).to(tl.float32)
    tl.store(mixed + tokens * CHANNELS + channels, (result / (1 + tl.exp(-result))).to(mixed.dtype.element_ty), mask)


@triton.jit
def _queries_and_keys(
    mixed: tl.tensor, tokens: tl.tensor, count: tl.tensor, head: tl.tensor, sizes: tl.tuple, within: tl.tensor
) -> tl.tensor:
    """Loads some columns of a head's queries and keys, in float32. Neighbouring heads may share them."""
    KEYS: tl.constexpr = sizes[0] * sizes[2]
    places = mixed + tokens[:, None] * (2 * KEYS + sizes[1] * sizes[3]) + head // (sizes[1] // sizes[0]) * sizes[2]
    mask = (tokens < count)[:, None] & (within < sizes[2])
    return tl.load(places + within, mask, 0.0).to(tl.float32), tl.load(places + KEYS + within, mask, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def _solve_blocks(
    mixed: tl.tensor,  # [tokens, channels]: all the queries, then the keys, then the values
    strength: tl.tensor,  # of each update, before its sigmoid: [tokens, heads], in rows of `WIDTH`
    step: tl.tensor,  # of time, before its bias and its softplus: likewise
    step_bias: tl.tensor,
    log_rate: tl.tensor,  # of the state's decay
    solvers: tl.tensor,  # [blocks, heads, block, block]: from what the first state mispredicts to the changes
    scores: tl.tensor,  # likewise: from the changes to the outputs
    factors: tl.tensor,  # [blocks, heads, factors, block]
    count: tl.tensor,
    sizes: tl.tuple,  # the key heads, the heads, a key's size and a value's
    WIDTH: tl.constexpr,
    LEVELS: tl.constexpr,  # a block has two to this power of tokens
    PRECISION: tl.constexpr,
) -> None:
    """One program for each block and head. A token past the end changes nothing."""
    BLOCK: tl.constexpr = 1 << LEVELS
    head, within = tl.program_id(1), tl.arange(0, BLOCK)
    tokens, later, earlier = tl.program_id(0) * BLOCK + within, within[:, None], within[None, :]
    is_token, own = tokens < count, tl.program_id(0) * sizes[1] + head
    time = tl.load(step + tokens * WIDTH + head, is_token, 0.0).to(tl.float32)
    time += tl.load(step_bias + head).to(tl.float32)
    time = tl.maximum(time, 0.0) + tl.log(1 + tl.exp(-tl.abs(time)))
    steps = tl.where(is_token, -tl.exp(tl.load(log_rate + head).to(tl.float32)) * time, 0.0)
    logs = tl.cumsum(steps, 0)
    last_log = tl.sum(tl.where(within == BLOCK - 1, logs, 0.0), 0)
    strengths = 1 / (1 + tl.exp(-tl.load(strength + tokens * WIDTH + head, is_token, 0.0).to(tl.float32)))

    matches, system = tl.full([BLOCK, BLOCK], 0.0, tl.float32), tl.full([BLOCK, BLOCK], 0.0, tl.float32)
    query_squares, key_squares = tl.full([BLOCK], 1e-6, tl.float32), tl.full([BLOCK], 1e-6, tl.float32)
    for first in range(0, sizes[2], 16):
        query, key = _queries_and_keys(mixed, tokens, count, head, sizes, first + tl.arange(0, 16)[None, :])
        matches = tl.dot(query, tl.trans(key), matches, input_precision=PRECISION)
        system = tl.dot(key, tl.trans(key), system, input_precision=PRECISION)
        query_squares += tl.sum(query * query, 1)
        key_squares += tl.sum(key * key, 1)
    query_norms, key_norms = tl.rsqrt(query_squares) * sizes[2] ** -0.5, tl.rsqrt(key_squares)
    decays, line = tl.exp(logs), factors + own * FACTORS * BLOCK + within
    tl.store(line + QUERY_FACTOR * BLOCK, query_norms * decays)
    tl.store(line + KEY_FACTOR * BLOCK, key_norms * decays)
    tl.store(line + WRITE_FACTOR * BLOCK, key_norms * tl.exp(last_log - logs))
    tl.store(line + DECAY * BLOCK, decays)

    pairs = (own * BLOCK + later) * BLOCK + earlier
    weights = tl.exp(tl.where(later >= earlier, logs[:, None] - logs[None, :], float("-inf"))) * key_norms[None, :]
    tl.store(scores + pairs, matches * weights * query_norms[:, None])
    system *= weights * (key_norms * strengths)[:, None]
    # The inverse of one plus the system's lower triangle, on diagonal blocks that double. A power series would cancel.
    inverse = tl.where(later == earlier, 1.0, tl.where((later ^ earlier) == 1, -system, 0.0))
    for level in range(1, LEVELS):
        corners = tl.where((later ^ earlier) >> level == 1, system, 0.0)
        through = tl.dot(corners, inverse, input_precision=PRECISION)
        inverse = tl.dot(inverse, -through, inverse, input_precision=PRECISION)
    tl.store(solvers + pairs, inverse * strengths[None, :])


@triton.jit(do_not_specialize=["count"])
def _scan_blocks(
    mixed: tl.tensor,
    solvers: tl.tensor,
    scores: tl.tensor,
    factors: tl.tensor,
    states: tl.tensor,  # [heads, key size, value size], which is changed in place
    output: tl.tensor,  # [tokens, heads, value size]
    count: tl.tensor,
    sizes: tl.tuple,
    BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One program for each head and run of its values, which holds those columns of the state."""
    KEYS: tl.constexpr = sizes[0] * sizes[2]
    VALUES: tl.constexpr = sizes[1] * sizes[3]
    head, within, in_key = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, KEY_BLOCK)[:, None]
    in_value = (tl.program_id(1) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK))[None, :]
    places, in_state = states + (head * sizes[2] + in_key) * sizes[3] + in_value, in_value < sizes[3]
    state = tl.load(places, (in_key < sizes[2]) & in_state, 0.0)
    for first in range(0, count, BLOCK):
        tokens, own = first + within, first // BLOCK * sizes[1] + head
        line, pairs = factors + own * FACTORS * BLOCK, (own * BLOCK + within[:, None]) * BLOCK + within[None, :]
        mask, columns = (tokens < count)[:, None] & in_state, head * sizes[3] + in_value
        query, key = _queries_and_keys(mixed, tokens, count, head, sizes, tl.arange(0, KEY_BLOCK)[None, :])
        value = tl.load(mixed + tokens[:, None] * (2 * KEYS + VALUES) + 2 * KEYS + columns, mask, 0.0).to(tl.float32)
        predicted = tl.dot(key, state, input_precision=PRECISION) * tl.load(line + KEY_FACTOR * BLOCK + within)[:, None]
        changes = tl.dot(tl.load(solvers + pairs), value - predicted, input_precision=PRECISION)
        read = tl.dot(query, state, input_precision=PRECISION) * tl.load(line + QUERY_FACTOR * BLOCK + within)[:, None]
        read += tl.dot(tl.load(scores + pairs), changes, input_precision=PRECISION)
        tl.store(output + tokens[:, None] * VALUES + columns, read.to(output.dtype.element_ty), mask)
        changes *= tl.load(line + WRITE_FACTOR * BLOCK + within)[:, None]
        state *= tl.load(line + DECAY * BLOCK + BLOCK - 1)
        state += tl.dot(tl.trans(key), changes, input_precision=PRECISION)
    tl.store(places, state, (in_key < sizes[2]) & in_state)


def convolve(inputs: Tensor, weight: Tensor, last: Tensor) -> Tensor:
    """Convolves [tokens, channels], and moves its last tokens into `last`, which is [channels, taps]."""
    (count, channels), taps = inputs.shape, last.shape[1]
    mixed = inputs.new_empty(count, channels)
    _convolve_chunk[triton.cdiv(count, TOKEN_BLOCK), triton.cdiv(channels, CHANNEL_BLOCK)](
        *(inputs, last, weight, mixed, count),
        WIDTH=inputs.stride(0),
        CHANNELS=channels,
        TAPS=taps,
        TOKEN_BLOCK=TOKEN_BLOCK,
        CHANNEL_BLOCK=CHANNEL_BLOCK,
        num_warps=8,
    )
    last.copy_(inputs[-taps:].T if count >= taps else torch.cat([last[:, count:], inputs.T], 1))
    return mixed


def apply_delta_rule(module: Any, mixed: Tensor, strength: Tensor, step: Tensor, state: Tensor) -> Tensor:
    """Advances `state`, which is [heads, key size, value size], and gives [tokens, heads, value size]."""
    count, (heads, key_size, value_size) = len(mixed), state.shape
    key_block = max(16, triton.next_power_of_2(key_size))
    block, values, precision = TOKEN_BLOCK, 32, "tf32"
    if mixed.dtype == torch.float32:
        block, values, precision = max(16, min(TOKEN_BLOCK, FLOAT32_KEYS // key_block)), 16, "ieee"
    blocks, sizes = triton.cdiv(count, block), tuple(map(tl.constexpr, (module.num_k_heads, *state.shape)))
    solvers, scores, factors = (state.new_empty(blocks, heads, rows, block) for rows in (block, block, FACTORS.value))
    output = mixed.new_empty(count, heads, value_size)
    options = {"PRECISION": precision, "num_warps": 8, "num_stages": 1}
    _solve_blocks[blocks, heads](
        *(mixed, strength, step, module.dt_bias.data, module.A_log.data, solvers, scores, factors, count, sizes),
        WIDTH=step.stride(0),
        LEVELS=block.bit_length() - 1,
        **options,
    )
    _scan_blocks[heads, triton.cdiv(value_size, values)](
        *(mixed, solvers, scores, factors, state, output, count, sizes),
        BLOCK=block,
        KEY_BLOCK=key_block,
        VALUE_BLOCK=values,
        **options,
    )
    return output


def forward(module: Any, projections: Joined, hidden_states: Tensor, cache: Any) -> Tensor:
    """The module's forward for one sequence's chunk: [1, tokens, width] in and out."""
    widths = [module.conv_dim, module.value_dim, module.num_v_heads, module.num_v_heads]
    inputs, gate, strength, step = projections(hidden_states[0]).split(widths, 1)
    last, state = cache.states[module.layer_idx]
    mixed = convolve(inputs, module.conv1d.weight.data, last[0])
    read = apply_delta_rule(module, mixed, strength, step, state[0])
    normed = rms_norm(read, read.shape[-1:], module.norm.weight, module.layer_norm_epsilon).flatten(1)
    output: Tensor = module.out_proj(normed.mul_(silu(gate, inplace=True)))
    return output[None]
