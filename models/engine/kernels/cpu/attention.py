"""A decode step's attention on the CPU. Each head is one vector, of a size that is compiled in.

A row's keys are cut into spans by their number alone. The cores share the spans, and a last kernel joins them.
"""

from typing import Any

import torch
from torch import Tensor

from ...attention import Rotation, is_verifying
from ...kv_cache import Layout, Row
from ..fused import NO_NORMS, HeadNorms
from . import language as k
from .compiler import compiled, lanes
from .language import Value, Variable
from .norms import scaled
from .program import Program, arguments

SPANS, KEY_BLOCK = 16, 64  # the most spans of a row, and the keys whose scores are held at once
KEYS_AHEAD = 16
# A line of the table holds these, and then two addresses for each layer: of its keys and values, or of its two states.
# A row goes on from the recurrent states of its SOURCE, which is itself, or in a draft the row before it.
START, NEW_TOKEN, SOURCE, ADDRESSES = range(4)


def _rotate_and_store(
    given: Value, part: Value, parts: Value, rows: Value, size: int, rotated: int, centered: bool, precision: str
) -> None:
    table, width, column, heads, kv_heads, query, key, value, queries, stride, *rest = arguments(given, 14)
    (query_norm, key_norm, cos, sin), epsilon = rest, k.load(given + 8 * 14)

    def turned(source: Value, place: Value, norm: Value, row: Value) -> Value:
        head = Variable(k.load(source, place, size))
        with k.when(norm > 0):
            mean = (head.get() * head.get()).sum() / size
            head.set(scaled(head.get(), mean, k.load(norm, 0, size), epsilon, centered, precision))
        if not rotated:
            return head.get()
        early, half = head.get().pick(range(rotated)), rotated // 2
        partners = (early * -1).pick([*range(half, rotated), *range(rotated, rotated + half)], early)
        cosines, sines = (k.load(one, row * rotated, rotated) for one in (cos, sin))
        early = k.rounded(k.rounded(early * cosines, precision) + k.rounded(partners * sines, precision), precision)
        widened = early.pick([min(lane, rotated - 1) for lane in range(size)])
        return widened.pick([*range(rotated), *range(size + rotated, 2 * size)], head.get())

    for row in k.loop(part, rows, parts):
        line = table + row * width * 8
        for head in k.loop(row * heads, (row + 1) * heads):
            k.store(turned(query, head * stride, query_norm, row), queries, head * size)
        for head in k.loop(0, kv_heads):
            source, target = (row * kv_heads + head) * size, (k.integer(line, NEW_TOKEN) * kv_heads + head) * size
            k.store(turned(key, source, key_norm, row), k.integer(line, column), target, precision)
            k.store(k.load(value, source, size), k.integer(line, column + 1), target, precision)


def _spans(line: Value) -> tuple[Value, Value, Value]:
    """Gives the start and the end of a row's keys, and the length of each of its spans."""
    start, end = k.integer(line, START), k.integer(line, NEW_TOKEN) + 1
    return start, end, ((end - start - 1) // (SPANS * KEY_BLOCK) + 1) * KEY_BLOCK


def _attend_to_spans(given: Value, part: Value, parts: Value, rows: Value, size: int, precision: str) -> None:
    """Leaves each head's and span's weighted values, highest score and softmax denominator.

    One core takes the same span of every row, so rows that share a cache read it from memory once.
    """
    table, width, column, heads, kv_heads, queries, partial = arguments(given, 7)
    scale, scores, group = k.load(given + 8 * 7), k.local_floats(KEY_BLOCK), heads // kv_heads
    head_bytes = size * k.SIZES[precision]
    token_bytes = kv_heads * head_bytes
    for task in k.loop(part, kv_heads * SPANS, parts):
        span, kv_head = task // kv_heads, task % kv_heads
        for row in k.loop(0, rows):
            line = table + row * width * 8
            start, end, length = _spans(line)
            keys, values = (k.integer(line, column + half) + kv_head * head_bytes for half in (0, 1))
            start = start + span * length
            end = k.least(start + length, end)
            for first in k.loop(start, end, KEY_BLOCK):
                last = k.least(first + KEY_BLOCK, end)
                for head in k.loop(row * heads + kv_head * group, row * heads + (kv_head + 1) * group):
                    result = partial + (head * SPANS + span) * (4 * (size + 2))
                    with k.when(first.equals(start)):
                        k.store(k.floats(0, size + 2), result)
                        k.store(k.floats(-1e30), result, size)
                    query, before = k.load(queries, head * size, size), k.load(result, size)
                    highest = Variable(before)
                    k.store(k.floats(-1e30, KEY_BLOCK), scores)
                    for token in k.loop(first, last):
                        k.prefetch(keys + (token + KEYS_AHEAD) * token_bytes, head_bytes)
                        k.prefetch(values + token * token_bytes, head_bytes)
                        score = (query * k.load(keys + token * token_bytes, 0, size, precision)).sum() * scale
                        k.store(score, scores, token - first)
                        highest.set(k.most(highest.get(), score))
                    shrink = k.exp(before - highest.get())
                    mass = Variable(k.floats(0, lanes()))
                    for place in k.loop(0, last - first, lanes()):
                        odds = k.exp(k.load(scores, place, lanes()) - highest.get())
                        k.store(odds, scores, place)
                        mass.set(mass.get() + odds)
                    output = Variable(k.load(result, 0, size) * shrink)
                    for token in k.loop(first, last):
                        value = k.load(values + token * token_bytes, 0, size, precision)
                        output.set(k.fma(value, k.load(scores, token - first), output.get()))
                    k.store(output.get(), result)
                    k.store(highest.get(), result, size)
                    k.store(k.load(result, size + 1) * shrink + mass.get().sum(), result, size + 1)


def _join_spans(given: Value, part: Value, parts: Value, rows: Value, size: int, precision: str) -> None:
    table, width, heads, partial, gated_query, outputs = arguments(given, 6)
    step = 4 * (size + 2)
    for head in k.loop(part, rows * heads, parts):
        start, end, length = _spans(table + head // heads * width * 8)
        first = partial + head * (SPANS * step)
        last = first + (end - start + length - 1) // length * step
        highest, mass, output = Variable(k.floats(-1e30)), Variable(k.floats(0)), Variable(k.floats(0, size))
        for span in k.loop(first, last, step):
            highest.set(k.most(highest.get(), k.load(span, size)))
        for span in k.loop(first, last, step):
            weight = k.exp(k.load(span, size) - highest.get())
            mass.set(k.fma(k.load(span, size + 1), weight, mass.get()))
            output.set(k.fma(k.load(span, 0, size), weight, output.get()))
        output.set(output.get() / mass.get())
        with k.when(gated_query > 0):
            output.set(output.get() * k.sigmoid(k.load(gated_query, (head * 2 + 1) * size, size)))
        k.store(k.rounded(output.get(), precision), outputs, head * size)


class CacheTable:
    """Tells the kernels where each row's cache lies. The host fills it before each step."""

    def __init__(self, layout: Layout, max_batch: int) -> None:
        layers = layout.devices | layout.recurrent
        self.columns = {layer: ADDRESSES + 2 * place for place, layer in enumerate(layers)}
        self.width = ADDRESSES + 2 * len(layers)
        self.lines = torch.zeros(max_batch, self.width, dtype=torch.long)
        self._view = self.lines.numpy()

    def fill(self, batch: list[Row]) -> None:
        for number, row in enumerate(batch):
            assert row.index < row.cache.capacity  # a kernel would write beyond the cache
            tensors = [*row.cache.buffers.values(), *(part for state in row.cache.states.values() for part in state)]
            source = max(0, number - 1) if is_verifying() else number
            self._view[number] = [row.start, row.index, source, *map(Tensor.data_ptr, tensors)]


class CpuAttention:
    """Offers the fused layer what a card's `BatchedAttention` does. Each call adds steps to `program`."""

    program: Program

    def __init__(self, layout: Layout, heads: int, max_batch: int) -> None:
        self.layout = layout
        self.heads = heads
        self.tables = CacheTable(layout, max_batch)

    def attention(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Serves a layer that is not fused, and has done its own rotation: [rows, heads, 1, size] to [rows, 1, ...]."""
        rows = len(query)
        self.program = Program(rows, self.layout.dtype)
        query, key, value = (one.reshape(rows, -1).float().contiguous() for one in (query, key, value))
        output = self.attend(module.layer_idx, self.store(module.layer_idx, query, key, value), scale)
        self.program.run(rows)
        return output.to(self.layout.dtype).view(rows, 1, self.heads, -1)

    def store(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rotation: Rotation | None = None,
        norms: HeadNorms = NO_NORMS,
    ) -> Tensor:
        program, size = self.program, self.layout.size
        queries = program.buffer(self.heads * size)
        cos, sin = rotation or (None, None)
        rotated = 0 if cos is None else cos.shape[-1]
        weights = [None if weight is None else weight.float() for weight in (norms.query, norms.key)]
        kernel = compiled(_rotate_and_store, size, rotated, norms.zero_centered, program.precision)
        sources = query, key, value, queries, query.shape[1] // self.heads
        program.add(kernel, *self._cache(layer), *sources, *weights, cos, sin, float(norms.epsilon))
        return queries

    def attend(self, layer: int, queries: Tensor, scale: float | None, gated_query: Tensor | None = None) -> Tensor:
        program, size, table = self.program, self.layout.size, self.tables
        partial, outputs = program.buffer(self.heads * SPANS * (size + 2)), program.buffer(self.heads * size)
        scale = size**-0.5 if scale is None else float(scale)
        program.add(compiled(_attend_to_spans, size, program.precision), *self._cache(layer), queries, partial, scale)
        join = compiled(_join_spans, size, program.precision)
        program.add(join, table.lines, table.width, self.heads, partial, gated_query, outputs)
        return outputs

    def _cache(self, layer: int) -> tuple[Tensor, int, int, int, int]:
        return self.tables.lines, self.tables.width, self.tables.columns[layer], self.heads, self.layout.heads
