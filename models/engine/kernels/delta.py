"""One token of Qwen3.5's linear attention, by the gated delta rule. Each row's states are changed where they lie.

The rows of a draft form one run, which starts from its first row's states and leaves each row the states after it.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..attention import is_verifying
from .sums import as_argument, normalized, total
from .tables import CacheTables

CHANNEL_BLOCK = 512


@triton.jit(do_not_specialize=["column"], do_not_specialize_on_alignment=["run"])
def _convolve(
    sums: tl.tuple,
    weight: tl.tensor,  # [channels, taps]
    mixed: tl.tensor,  # the result: [rows, channels]
    rows: tl.tensor,
    column: tl.tensor,  # of `rows`, with the address of this layer's last inputs: [channels, taps]
    run: tl.tensor,  # how many rows follow one another
    COLUMNS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
    TAP_BLOCK: tl.constexpr,
) -> None:
    """One program for each run of rows and of channels. The last inputs move up, and the new ones join them."""
    first, channels = tl.program_id(0) * run, tl.program_id(1) * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)
    dtype: tl.constexpr = mixed.dtype.element_ty
    source, taps = tl.load(rows + first * COLUMNS + column), tl.arange(0, TAP_BLOCK)[None, :]
    is_channel, places = channels < CHANNELS, channels[:, None] * TAPS + taps
    is_tap = is_channel[:, None] & (taps < TAPS)
    weights = tl.load(weight + places, is_tap, 0.0).to(tl.float32)
    for remaining in range(run):  # the last row first, since the first one's inputs overwrite the source
        moved = run - remaining
        row, is_old = first + moved - 1, taps + moved < TAPS
        old = tl.load(source.to(tl.pointer_type(dtype)) + places + moved, is_tap & is_old & (source != 0), 0.0)
        new = total(sums, first + taps + moved - TAPS, channels[:, None], is_tap & ~is_old, dtype)
        window = tl.where(is_old, old.to(tl.float32), new)
        tl.debug_barrier()  # one thread overwrites what another reads
        target = tl.load(rows + row * COLUMNS + column)
        tl.store(target.to(tl.pointer_type(dtype)) + places, window.to(dtype), is_tap & (target != 0))
        result = tl.sum(window * weights, 1)
        tl.store(mixed + row * CHANNELS + channels, (result / (1 + tl.exp(-result))).to(dtype), is_channel)


@triton.jit(do_not_specialize=["column"], do_not_specialize_on_alignment=["run"])
def _apply_delta_rule(
    mixed: tl.tensor,  # [rows, channels]: all the queries, then the keys, then the values
    gate: tl.tuple,  # of the output
    strength: tl.tuple,  # of the update, before its sigmoid
    step: tl.tuple,  # of time, before its bias and its softplus
    step_bias: tl.tensor,
    log_rate: tl.tensor,  # of the state's decay
    norm: tl.tensor,
    output: tl.tensor,  # [rows, heads, value size]
    epsilon: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,  # of `rows`, with the address of this layer's state: [heads, key size, value size]
    run: tl.tensor,
    COLUMNS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    """One program for each run of rows and head, which holds that head's whole state."""
    first, head = tl.program_id(0) * run, tl.program_id(1)
    dtype: tl.constexpr = output.dtype.element_ty
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    in_key, in_value = tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    is_key, is_value, own = in_key < KEY_SIZE, in_value < VALUE_SIZE, head * VALUE_SIZE + in_value
    places = (head * KEY_SIZE + in_key[:, None]) * VALUE_SIZE + in_value[None, :]
    mask, source = is_key[:, None] & is_value[None, :], tl.load(rows + first * COLUMNS + column)
    state = tl.load(tl.multiple_of(source.to(tl.pointer_type(tl.float32)), 16) + places, mask & (source != 0), 0.0)
    tl.debug_barrier()  # in a small state, several threads read each number
    for row in range(first, first + run):
        line = mixed + row * (2 * KEYS + HEADS * VALUE_SIZE)
        shared = line + head // (HEADS // KEY_HEADS) * KEY_SIZE + in_key
        query, key = tl.load(shared, is_key, 0.0).to(tl.float32), tl.load(shared + KEYS, is_key, 0.0).to(tl.float32)
        query *= tl.rsqrt(tl.sum(query * query, 0) + 1e-6) * KEY_SIZE**-0.5
        key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
        value = tl.load(line + 2 * KEYS + own, is_value, 0.0).to(tl.float32)

        time = total(step, row, head, True, dtype) + tl.load(step_bias + head).to(tl.float32)
        time = tl.maximum(time, 0.0) + tl.log(1 + tl.exp(-tl.abs(time)))
        state *= tl.exp(-tl.exp(tl.load(log_rate + head).to(tl.float32)) * time)
        change = (value - tl.sum(state * key[:, None], 0)) / (1 + tl.exp(-total(strength, row, head, True, dtype)))
        state += key[:, None] * change[None, :]
        target = tl.load(rows + row * COLUMNS + column)
        tl.store(tl.multiple_of(target.to(tl.pointer_type(tl.float32)), 16) + places, state, mask & (target != 0))

        result = tl.sum(state * query[:, None], 0).to(dtype).to(tl.float32)
        result = normalized(result, tl.load(norm + in_value, is_value, 0.0), epsilon, VALUE_SIZE, False).to(tl.float32)
        gates = total(gate, row, own, is_value, dtype)
        tl.store(output + row * HEADS * VALUE_SIZE + own, (result * gates / (1 + tl.exp(-gates))).to(dtype), is_value)


def advance(module: Any, tables: CacheTables, inputs: Tensor, gate: Tensor, strength: Tensor, step: Tensor) -> Tensor:
    """Turns the partial sums of the module's four projections into its last one's input: [rows, heads * value size]."""
    weight, (count, _, channels) = module.conv1d.weight.data, inputs.shape
    rows, column, taps = tables.rows(inputs.device), tables.columns[module.layer_idx], weight.shape[-1]
    mixed, output = weight.new_empty(count, channels), weight.new_empty(count, module.value_dim)
    run = count if is_verifying() else 1
    _convolve[count // run, triton.cdiv(channels, CHANNEL_BLOCK)](
        *(as_argument(inputs), weight, mixed, rows, column, run),
        COLUMNS=tables.width,
        CHANNELS=channels,
        TAPS=taps,
        CHANNEL_BLOCK=CHANNEL_BLOCK,
        TAP_BLOCK=triton.next_power_of_2(taps),
    )
    _apply_delta_rule[count // run, module.num_v_heads](
        *(mixed, *map(as_argument, (gate, strength, step)), module.dt_bias.data, module.A_log.data),
        *(module.norm.weight.data, output, module.layer_norm_epsilon, rows, column + 1, run),
        COLUMNS=tables.width,
        KEY_HEADS=module.num_k_heads,
        HEADS=module.num_v_heads,
        KEY_SIZE=module.head_k_dim,
        VALUE_SIZE=module.head_v_dim,
        KEY_BLOCK=triton.next_power_of_2(module.head_k_dim),
        VALUE_BLOCK=triton.next_power_of_2(module.head_v_dim),
        num_warps=8,
    )
    return output
