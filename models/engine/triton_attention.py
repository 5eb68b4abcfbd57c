"""The two Triton kernels of `batched_attention.py`, which says what their tables hold.

Triton takes the capitals of `tl.constexpr` arguments as compile-time constants, and needs blocks to be powers of two.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["column"])
def attend_to_spans(
    queries: tl.tensor,  # [rows, heads, size]
    new_keys: tl.tensor,  # [rows, KV heads, size]
    new_values: tl.tensor,
    spans: tl.tensor,
    rows: tl.tensor,
    partial: tl.tensor,  # [spans, heads, size]: the attention within each span
    log_sums: tl.tensor,  # [spans, heads]: the logarithm of each span's softmax denominator
    column: tl.tensor,  # of `rows`, with the address of this layer's keys. That of its values is next
    scale: tl.tensor,
    COLUMNS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
) -> None:
    """One program for each span and KV head. That of a row's last span first writes the new token to the cache."""
    span, kv_head = tl.program_id(0), tl.program_id(1)
    row = tl.load(spans + 4 * span).to(tl.int32)
    start, end = tl.load(spans + 4 * span + 1).to(tl.int32), tl.load(spans + 4 * span + 2).to(tl.int32)
    if start < end:
        pointer = tl.pointer_type(queries.dtype.element_ty)
        keys = tl.multiple_of(tl.load(rows + row * COLUMNS + column).to(pointer), 16)
        values = tl.multiple_of(tl.load(rows + row * COLUMNS + column + 1).to(pointer), 16)
        within = tl.arange(0, SIZE_BLOCK)
        in_head, place = within < SIZE, kv_head * SIZE + within
        if tl.load(spans + 4 * span + 3) != 0:
            source, target = row * KV_HEADS * SIZE + place, (end - 1).to(tl.int64) * KV_HEADS * SIZE + place
            tl.store(keys + target, tl.load(new_keys + source, in_head), in_head)
            tl.store(values + target, tl.load(new_values + source, in_head), in_head)
        tl.debug_barrier()  # other threads of this program read what was just written

        in_group, heads = tl.arange(0, GROUP_BLOCK) < GROUP, kv_head * GROUP + tl.arange(0, GROUP_BLOCK)
        is_real = in_group[:, None] & in_head[None, :]
        query = tl.load(queries + (row * KV_HEADS * GROUP + heads[:, None]) * SIZE + within[None, :], is_real, 0.0)
        highest = tl.full([GROUP_BLOCK], float("-inf"), tl.float32)
        total, output = tl.zeros([GROUP_BLOCK], tl.float32), tl.zeros([GROUP_BLOCK, SIZE_BLOCK], tl.float32)
        for first in range(start, end, KEY_BLOCK):
            tokens = first + tl.arange(0, KEY_BLOCK)
            offsets = tokens[:, None].to(tl.int64) * (KV_HEADS * SIZE) + place[None, :]
            is_cached = (tokens < end)[:, None] & in_head[None, :]
            scores = tl.dot(query, tl.trans(tl.load(keys + offsets, is_cached, 0.0)), input_precision="ieee") * scale
            scores = tl.where((tokens < end)[None, :], scores, float("-inf"))
            higher = tl.maximum(highest, tl.max(scores, 1))
            odds, shrink = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
            block = tl.load(values + offsets, is_cached, 0.0)
            output = output * shrink[:, None] + tl.dot(odds.to(block.dtype), block, input_precision="ieee")
            total, highest = total * shrink + tl.sum(odds, 1), higher
        results = span * KV_HEADS * GROUP + heads
        tl.store(partial + results[:, None] * SIZE + within[None, :], output / total[:, None], is_real)
        tl.store(log_sums + results, highest + tl.log(total), in_group)


@triton.jit
def join_spans(
    partial: tl.tensor,
    log_sums: tl.tensor,
    rows: tl.tensor,
    output: tl.tensor,  # [rows, heads, size]
    COLUMNS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    SPAN_BLOCK: tl.constexpr,
) -> None:
    """One program for each row and head. A row that only pads the batch has no spans, and gets zeros."""
    row, head = tl.program_id(0), tl.program_id(1)
    first, count = tl.load(rows + row * COLUMNS).to(tl.int32), tl.load(rows + row * COLUMNS + 1).to(tl.int32)
    within, is_own = tl.arange(0, SIZE_BLOCK), tl.arange(0, SPAN_BLOCK) < count
    results = (first + tl.arange(0, SPAN_BLOCK)) * HEADS + head
    logs = tl.load(log_sums + results, is_own, -1e30)
    weights = tl.exp(logs - tl.max(logs, 0))
    parts = tl.load(
        partial + results[:, None] * SIZE + within[None, :], is_own[:, None] & (within < SIZE)[None, :], 0.0
    )
    joined = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + (row * HEADS + head) * SIZE + within, joined.to(output.dtype.element_ty), within < SIZE)
