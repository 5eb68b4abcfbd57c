"""A decode step's attention for all its rows, in three launches that a CUDA graph can hold.

The first rotates each new token and writes it to its cache. The second attends within each span of keys, and the third
joins a row's spans. `tables.py` says where the caches and the spans are.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...placement.footprint import SPANS
from ..attention import is_verifying
from ..kv_cache import Layout
from . import tables
from .fused import NO_NORMS, HeadNorms
from .sums import as_argument, normalized, total, warps_for
from .tables import SHORTEST_SPAN, CacheTables

KEY_BLOCK_BYTES = 16384  # of keys read at once, so that a few blocks fit in any card's shared memory
MOST_QUERIES, MOST_FLOAT32_QUERIES = 64, 16  # for one program, so that its outputs stay in registers
FIRST_SPAN, SPAN_COUNT = tl.constexpr(tables.FIRST_SPAN), tl.constexpr(tables.SPAN_COUNT)
NEW_TOKEN, SPAN_COLUMNS = tl.constexpr(tables.NEW_TOKEN), tl.constexpr(tables.SPAN_COLUMNS)


@triton.jit
def _rotated(
    sums: tl.tuple,
    row: tl.tensor,
    heads: tl.tensor,  # where each begins in the row: [heads, 1]
    mask: tl.tensor,
    norm: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    epsilon: tl.tensor,
    DTYPE: tl.constexpr,
    SIZE: tl.constexpr,
    ROTATED: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
) -> tl.tensor:
    """Some heads, after their norm if they have one. Each of the first so many numbers turns with its partner."""
    within = tl.arange(0, mask.shape[1])[None, :]
    values = total(sums, row, heads + within, mask, DTYPE)
    if norm is not None:
        values = normalized(values, tl.load(norm + within, within < SIZE, 0.0), epsilon, SIZE, ZERO_CENTERED)
    if ROTATED:
        is_early, turns = within < ROTATED // 2, within < ROTATED
        places = tl.where(turns, tl.where(is_early, within + ROTATED // 2, within - ROTATED // 2), within)
        values = values.to(tl.float32)
        partners = tl.gather(values, tl.broadcast_to(places, values.shape), 1)
        cosines = tl.load(cos + row * ROTATED + within, turns, 1.0).to(tl.float32)
        sines = tl.load(sin + row * ROTATED + within, turns, 0.0).to(tl.float32)
        values = values * cosines + tl.where(is_early, -partners, partners) * sines
    return values.to(DTYPE)


@triton.jit(do_not_specialize=["column"])
def _rotate_and_store(
    query: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    queries: tl.tensor,  # the result: [rows, heads, size]
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    cos: tl.tensor,  # [rows, rotated]
    sin: tl.tensor,
    epsilon: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,  # of `rows`, with the address of this layer's keys. That of its values is next
    QUERY_STRIDE: tl.constexpr,
    ROTATED: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    COLUMNS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
) -> None:
    """One program for each row and KV head, with the group of query heads that share it."""
    row, kv_head = tl.program_id(0), tl.program_id(1)
    dtype: tl.constexpr = queries.dtype.element_ty
    members, within = tl.arange(0, GROUP_BLOCK)[:, None], tl.arange(0, SIZE_BLOCK)[None, :]
    heads, in_head = kv_head * GROUP + members, within < SIZE
    mask = (members < GROUP) & in_head
    starts = heads * QUERY_STRIDE
    turned = _rotated(query, row, starts, mask, query_norm, cos, sin, epsilon, dtype, SIZE, ROTATED, ZERO_CENTERED)
    tl.store(queries + (row * KV_HEADS * GROUP + heads) * SIZE + within, turned, mask)
    line = rows + row * COLUMNS
    if tl.load(line + SPAN_COUNT) > 0:
        start = kv_head * SIZE
        target = tl.load(line + NEW_TOKEN) * (KV_HEADS * SIZE) + start + within
        new_key = _rotated(key, row, start, in_head, key_norm, cos, sin, epsilon, dtype, SIZE, ROTATED, ZERO_CENTERED)
        tl.store(tl.load(line + column).to(tl.pointer_type(dtype)) + target, new_key, in_head)
        new_value = total(value, row, start + within, in_head, dtype).to(dtype)
        tl.store(tl.load(line + column + 1).to(tl.pointer_type(dtype)) + target, new_value, in_head)


@triton.jit(do_not_specialize=["column"])
def _attend_to_spans(
    queries: tl.tensor,
    spans: tl.tensor,
    rows: tl.tensor,
    partial: tl.tensor,  # [spans, tokens, heads, size]: the attention within each span
    log_sums: tl.tensor,  # [spans, tokens, heads]: the logarithm of each span's softmax denominator
    column: tl.tensor,
    scale: tl.tensor,
    COLUMNS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,  # rows that share their spans, as a draft's do. Each sees the keys up to its own
) -> None:
    """One program for each span, KV head and block of the queries that share that head."""
    span, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    line = spans + span * SPAN_COLUMNS
    end = tl.load(line + 2).to(tl.int32)
    if end > 0:
        row, start = tl.load(line), tl.load(line + 1).to(tl.int32)
        pointer = tl.pointer_type(queries.dtype.element_ty)
        keys = tl.multiple_of(tl.load(rows + row * COLUMNS + column).to(pointer), 16)
        values = tl.multiple_of(tl.load(rows + row * COLUMNS + column + 1).to(pointer), 16)
        within = tl.arange(0, SIZE_BLOCK)
        in_head, place = within < SIZE, kv_head * SIZE + within
        members = tl.arange(0, GROUP_BLOCK)
        if TOKENS * GROUP > GROUP_BLOCK:
            members += tl.program_id(2) * GROUP_BLOCK
        in_group, later = members < TOKENS * GROUP, members // GROUP
        heads = later * (KV_HEADS * GROUP) + kv_head * GROUP + members % GROUP  # counted on through the later rows
        if TOKENS > 1:
            in_group &= tl.load(rows + (row + later) * COLUMNS + SPAN_COUNT, in_group, 0) > 0
            own_end = tl.minimum(tl.load(rows + (row + later) * COLUMNS + NEW_TOKEN, in_group, 0).to(tl.int32) + 1, end)
        is_real = in_group[:, None] & in_head[None, :]
        query = tl.load(queries + (row * KV_HEADS * GROUP + heads[:, None]) * SIZE + within[None, :], is_real, 0.0)
        highest, mass = tl.full([GROUP_BLOCK], -1e30, tl.float32), tl.full([GROUP_BLOCK], 0.0, tl.float32)
        output = tl.full([GROUP_BLOCK, SIZE_BLOCK], 0.0, tl.float32)
        for first in range(start, end, KEY_BLOCK):
            tokens = first + tl.arange(0, KEY_BLOCK)
            offsets = tokens[:, None].to(tl.int64) * (KV_HEADS * SIZE) + place[None, :]
            is_cached = (tokens < end)[:, None] & in_head[None, :]
            scores = tl.dot(query, tl.trans(tl.load(keys + offsets, is_cached, 0.0)), input_precision="ieee") * scale
            scores = tl.where(tokens[None, :] < (own_end[:, None] if TOKENS > 1 else end), scores, float("-inf"))
            higher = tl.maximum(highest, tl.max(scores, 1))
            odds, shrink = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
            block = tl.load(values + offsets, is_cached, 0.0)
            output = output * shrink[:, None] + tl.dot(odds.to(block.dtype), block, input_precision="ieee")
            mass, highest = mass * shrink + tl.sum(odds, 1), higher
        mass = tl.maximum(mass, 1e-30)  # a span may lie wholly after a row's own token
        results = span * (TOKENS * KV_HEADS * GROUP) + heads
        tl.store(partial + results[:, None] * SIZE + within[None, :], output / mass[:, None], is_real)
        tl.store(log_sums + results, highest + tl.log(mass), in_group)


@triton.jit
def _join_spans(
    partial: tl.tensor,
    log_sums: tl.tensor,
    rows: tl.tensor,
    gated_query: tl.tuple,  # or None. Each head's query is followed by the gate of its output
    output: tl.tensor,  # [rows, heads, size]
    COLUMNS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    SPAN_BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """One program for each row and head. A row that only pads the batch has no spans, and gets zeros."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    dtype: tl.constexpr = output.dtype.element_ty
    first, count = tl.load(rows + row * COLUMNS + FIRST_SPAN), tl.load(rows + row * COLUMNS + SPAN_COUNT)
    within = tl.arange(0, SIZE_BLOCK)
    in_head = within < SIZE
    own = row % TOKENS * HEADS + head
    if count <= 1:
        joined = tl.load(partial + (first * (TOKENS * HEADS) + own) * SIZE + within, in_head & (count == 1), 0.0)
    else:
        is_own, results = tl.arange(0, SPAN_BLOCK) < count, (first + tl.arange(0, SPAN_BLOCK)) * (TOKENS * HEADS) + own
        logs = tl.load(log_sums + results, is_own, -1e30)
        weights = tl.exp(logs - tl.max(logs, 0))
        parts = tl.load(partial + results[:, None] * SIZE + within[None, :], is_own[:, None] & in_head[None, :], 0.0)
        joined = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    if gated_query is not None:
        joined /= 1 + tl.exp(-total(gated_query, row, (2 * head + 1) * SIZE + within, in_head, dtype))
    tl.store(output + (row * HEADS + head) * SIZE + within, joined.to(dtype), in_head)


class BatchedAttention:
    def __init__(self, layout: Layout, heads: int, max_batch: int) -> None:
        self.layout, self.heads, self.tables = layout, heads, CacheTables(layout, max_batch)
        self.sizes = {"COLUMNS": self.tables.width, "SIZE": layout.size, "SIZE_BLOCK": _block(layout.size)}
        self.groups = {"KV_HEADS": layout.heads, "GROUP": heads // layout.heads}

    def attention(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Attends for a layer that is not fused, and has done its own rotation. The query is [rows, heads, 1, size]."""
        query, key, value = (one.reshape(len(one), 1, -1) for one in (query, key, value))
        queries = self.store(module.layer_idx, query, key, value)
        return self.attend(module.layer_idx, queries, scale).view(len(query), 1, self.heads, -1)

    def store(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rotation: tuple[Tensor, Tensor] | None = None,
        norms: HeadNorms = NO_NORMS,
    ) -> Tensor:
        """Takes partial sums. Writes the keys and values to the caches, and gives the queries: [rows, heads, size]."""
        layout, group_block = self.layout, triton.next_power_of_2(self.groups["GROUP"])
        queries = query.new_empty(len(query), self.heads, layout.size, dtype=layout.dtype)
        cos, sin = (table.contiguous() for table in rotation) if rotation else (None, None)
        _rotate_and_store[len(query), layout.heads](
            *(*map(as_argument, (query, key, value)), queries, norms.query, norms.key, cos, sin, norms.epsilon),
            *(self.tables.rows(query.device), self.tables.columns[layer]),
            QUERY_STRIDE=query.shape[2] // self.heads,
            ROTATED=0 if cos is None else cos.shape[-1],
            ZERO_CENTERED=norms.zero_centered,
            GROUP_BLOCK=group_block,
            **self.sizes,
            **self.groups,
            num_warps=warps_for(group_block * layout.size),
        )
        return queries

    def attend(self, layer: int, queries: Tensor, scale: float | None, gated_query: Tensor | None = None) -> Tensor:
        """[rows, heads, size] in, and [rows, heads * size] out."""
        (count, heads, size), rows = queries.shape, self.tables.rows(queries.device)
        tokens, spans = (triton.next_power_of_2(count), SPANS) if is_verifying() else (1, SPANS + count)
        partial = queries.new_empty(spans, tokens, heads, size, dtype=torch.float32)
        log_sums, output = partial.new_empty(spans, tokens, heads), queries.new_empty(count, heads * size)
        members = tokens * self.groups["GROUP"]
        head_bytes = _block(size) * queries.element_size()
        key_block = _block(min(SHORTEST_SPAN, KEY_BLOCK_BYTES // head_bytes))
        most = MOST_FLOAT32_QUERIES if queries.dtype == torch.float32 else MOST_QUERIES
        group_block = min(_block(members), most)
        is_wide = size > 128 or group_block > 32 or queries.dtype == torch.float32
        _attend_to_spans[spans, self.layout.heads, triton.cdiv(members, group_block)](
            *(queries, self.tables.spans(queries.device), rows, partial, log_sums, self.tables.columns[layer]),
            size**-0.5 if scale is None else scale,
            GROUP_BLOCK=group_block,
            TOKENS=tokens,
            KEY_BLOCK=key_block,
            **self.sizes,
            **self.groups,
            num_warps=8 if is_wide else 4,
            maxnreg=255 if tokens > 1 and head_bytes > 512 else None,  # or ptxas spills there to save registers
            num_stages=2 if group_block * head_bytes > KEY_BLOCK_BYTES else 3,  # the queries are in shared memory too
        )
        gates = as_argument(gated_query)
        _join_spans[count, heads](
            partial,
            log_sums,
            rows,
            gates,
            output,
            HEADS=heads,
            SPAN_BLOCK=SPANS,
            TOKENS=tokens,
            **self.sizes,
            num_warps=8,
        )
        return output


def _block(size: int) -> int:
    """The next power of two, and at least the 16 that a matrix product needs."""
    return max(16, triton.next_power_of_2(size))
