"""Products of a few rows with a plain or packed matrix, whose weights become float32 in registers."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ....cpu.arithmetic import Arithmetic
from ...joining import is_bare
from . import language as k
from .compiler import compiled, lanes
from .language import Value, Variable
from .operands import FIRST_BLOCK_SCALE, OFFSET, SCALE_LEVELS, STRIDE, Encoding, Operand
from .program import Program, arguments

LINES, ROWS = 4, 4  # of the matrix and of the inputs, in a tile
AHEAD = 2048  # bytes beyond the next tile's place, at which the weights are prefetched
MATRIX_WORDS = 7
GROUPS_AT_ONCE = 64  # of a line, whose scales are made ready together
MOST_PLAIN_ROWS = 32  # with more, the library's product is quicker for a matrix that it can read
MOST_ROWS = 64  # with more, unpacking the matrix for the library's product is quicker


class _Weights:
    """A matrix, as a kernel reads it."""

    def __init__(self, address: Value, encoding: Encoding) -> None:
        words = arguments(address, MATRIX_WORDS)
        self.values, self.scales, self.zeros, self.lines, self.columns, self.group, self.block_rows = words
        self.encoding = encoding
        self.first_line: Value | int = 0  # of those that are meant, in a stack of matrices
        self.line_bytes = self.columns // STRIDE * encoding.stride_bytes
        self.groups = (self.columns + self.group - 1) // self.group

    def first_scale(self, line: Value) -> Value:
        line = line + self.first_line
        place = Variable(line)
        with k.when(self.block_rows > 1):  # a division takes as long as a short line
            place.set(line // self.block_rows)
        return place.get() * self.groups

    def scale(self, place: Value, width: int = 1) -> Value:
        if self.encoding.scales == "nested":
            level = k.load(self.zeros, k.load_raw(self.scales, place, 1, "int8").cast("zext", k.LONG) + SCALE_LEVELS)
            return level * k.load(self.zeros, (place >> 8) + FIRST_BLOCK_SCALE) + k.load(self.zeros, OFFSET)
        scale = k.load(self.scales, place, width, self.encoding.scales) if self.encoding.scales else k.floats(1, width)
        return scale * 256 if self.encoding.values == "fp8" else scale

    def turns(self, lines: list[Value]) -> Iterator[tuple[Value, list[Callable[[int], Value]]]]:
        """Gives each turn's number, and for each line the function that reads a vector of that turn's weights."""
        starts = [self.values + (line + self.first_line) * self.line_bytes for line in lines]
        if self.encoding.is_scaled_last:
            for turn in k.loop(0, self.columns // STRIDE):
                yield turn, [functools.partial(self._read, start, turn, None) for start in starts]
            return
        firsts = [self.first_scale(line) for line in lines]
        tables = [k.local_floats(2 * GROUPS_AT_ONCE) for _ in lines]
        for start in k.loop(0, self.groups, GROUPS_AT_ONCE):
            count = k.least(self.groups - start, GROUPS_AT_ONCE)
            for first, table in zip(firsts, tables, strict=True):
                self._tabulate(first + start, count, table)
            for place in k.loop(0, count):
                factors = [(k.load(table, place), k.load(table, place + GROUPS_AT_ONCE)) for table in tables]
                for turn in self._turns_of(start + place):
                    pairs = zip(starts, factors, strict=True)
                    yield turn, [functools.partial(self._read, address, turn, own) for address, own in pairs]

    def _turns_of(self, group: Value) -> Iterable[Value]:
        if self.encoding.has_small_groups:
            return [group]
        column = group * self.group
        return k.loop(column // STRIDE, k.least(column + self.group, self.columns) // STRIDE)

    def _tabulate(self, first: Value, count: Value, table: Value) -> None:
        """Stores some groups' scales, and then their offsets. One by one, they would take as long as the product."""
        singly = ((place, 1) for place in k.loop(0, count))
        for place, width in singly if self.encoding.scales == "nested" else k.strips(0, count, lanes()):
            zero = k.load(self.zeros, first + place, width, "int8") if self.encoding.has_zeros else k.floats(0)
            scale = self.scale(first + place, width)
            k.store(scale, table, place)
            k.store(scale * (zero + (8 if self.encoding.values == "int4" else 0)) * -1, table, place + GROUPS_AT_ONCE)

    def _read(self, start: Value, turn: Value, factors: tuple[Value, Value] | None, column: int) -> Value:
        """Reads a vector of weights. In 4 bits, a turn's even columns come first, and then its odd ones."""
        kind, address = self.encoding.values, start + turn * self.encoding.stride_bytes
        if self.encoding.has_nibbles:
            is_odd, place = divmod(column, STRIDE // 2)
            pairs = k.load_raw(address, place, lanes(), "int8").cast("zext", k.WORD)
            if kind == "nf4" and factors:
                return _look_up(self.zeros, pairs if is_odd else pairs >> 4) * factors[0]
            numbers = (pairs >> 4 if is_odd else pairs & 15).cast("sitofp", k.FLOAT)
        elif kind == "fp8":  # as a float16 that is 256 times too small
            bits = k.load_raw(address, column, lanes(), "int8").cast("sext", k.SHORT) << 7 & ~0x4000
            numbers = bits.cast("bitcast", k.STORED["float16"]).cast("fpext", k.FLOAT)
        else:
            numbers = k.load(address, column, lanes(), kind)
        return k.fma(numbers, *factors) if factors else numbers


def _look_up(levels: Value, places: Value) -> Value:
    """Takes from a table of 16 numbers, by the low four bits of each place."""
    name = "llvm.x86.avx512.permvar.sf.512" if lanes() == 16 else "llvm.x86.avx2.permps"
    tables = [k.load(levels, first, lanes()) for first in range(0, 16, lanes())]
    found = [k.intrinsic(name, table.ir.type, table.ir, places.ir) for table in tables]
    return found[0] if len(found) == 1 else k.where(places << 28 < 0, found[1], found[0])


def _tile(weights: _Weights, inputs: Value, outputs: Value, block: Value, offsets: range, rows: int) -> None:
    """Multiplies some lines of a block by so many rows. Past the matrix's end, its last line is done again."""
    lines = [k.least(block + offset, weights.lines - 1) for offset in offsets]
    chains = range(weights.encoding.chains)
    sums = [[[Variable(k.floats(0, lanes())) for _ in chains] for _ in range(rows)] for _ in lines]
    size = len(lines) * weights.encoding.stride_bytes
    ahead = weights.values + (lines[0] + weights.first_line + LINES) * weights.line_bytes + AHEAD
    for turn, readers in weights.turns(lines):
        k.prefetch(ahead + turn * size, size)
        for column in range(0, STRIDE, lanes()):
            vectors = [read(column) for read in readers]
            for row in range(rows):
                numbers = k.load(inputs + weights.columns * (4 * row), turn * STRIDE + column, lanes())
                for vector, own in zip(vectors, sums, strict=True):
                    chain = own[row][column // lanes() % len(chains)]
                    chain.set(k.fma(vector, numbers, chain.get()))
    for line, own in zip(lines, sums, strict=True):
        is_scaled = weights.encoding.scales and weights.encoding.is_scaled_last
        scale = weights.scale(weights.first_scale(line)) if is_scaled else 1
        for row in range(rows):
            total = functools.reduce(Value.__add__, (chain.get() for chain in own[row]))
            k.store(total.sum() * scale, outputs, weights.lines * row + line)


def _share(lines: Value, part: Value, parts: Value) -> tuple[Value, Value]:
    blocks = (lines + LINES - 1) // LINES
    return k.least(blocks * part // parts * LINES, lines), k.least(blocks * (part + 1) // parts * LINES, lines)


def _multiply(given: Value, part: Value, parts: Value, rows: Value, encoding: Encoding, precision: str) -> None:
    weights = _Weights(given, encoding)
    _multiply_rows(
        weights, _share(weights.lines, part, parts), rows, precision, *arguments(given + 8 * MATRIX_WORDS, 5)
    )


def _multiply_runs(given: Value, part: Value, parts: Value, _: Value, encoding: Encoding, precision: str) -> None:
    """Multiplies each run of rows by its own matrix of a stack. A run is its matrix's first line, and its end."""
    weights = _Weights(given, encoding)
    inputs, outputs, gates, runs, count, offset = arguments(given + 8 * MATRIX_WORDS, 6)
    share, first, none = _share(weights.lines, part, parts), Variable(k.constant(0)), k.constant(0)
    for run in k.loop(0, count):
        weights.first_line, end = k.integer(runs + run * 16) + offset, k.integer(runs + run * 16, 1)
        place = first.get() * weights.lines * 4
        own = inputs + first.get() * weights.columns * 4, outputs + place, none, k.where(gates > 0, gates + place, none)
        _multiply_rows(weights, share, end - first.get(), precision, *own, none)
        first.set(end)


def _multiply_rows(weights: _Weights, share: tuple[Value, Value], rows: Value, precision: str, *places: Value) -> None:
    (start, end), encoding = share, weights.encoding
    inputs, outputs, bias, gates, residual = places
    for block in k.loop(start, end, LINES):
        for row in k.loop(0, rows, ROWS):
            sources, targets = inputs + row * weights.columns * 4, outputs + row * weights.lines * 4
            for count in range(1, ROWS + 1):
                fitting = LINES if count <= 2 or lanes() == 16 else LINES // 2  # so that the sums stay in registers
                at_once = fitting // encoding.chains
                with k.when(k.least(rows - row, ROWS).equals(count)):
                    for first in k.loop(block, k.least(block + LINES, end), at_once):
                        _tile(weights, sources, targets, first, range(at_once), count)
    for row in k.loop(0, rows):
        for line, width in k.strips(start, end, lanes()):
            place = row * weights.lines + line
            result = Variable(k.load(outputs, place, width))
            with k.when(bias > 0):
                result.set(result.get() + k.load(bias, line, width))
            result.set(k.rounded(result.get(), precision))
            with k.when(gates > 0):
                gate = k.load(gates, place, width)
                result.set(result.get() * k.rounded(gate * k.sigmoid(gate), precision))
            with k.when(residual > 0):
                result.set(result.get() + k.load(residual, place, width))
            k.store(k.rounded(result.get(), precision), outputs, place)


def _unpack(given: Value, part: Value, parts: Value, rows: Value, encoding: Encoding) -> None:
    weights, outputs = _Weights(given, encoding), k.integer(given, MATRIX_WORDS)
    for line in k.loop(*_share(weights.lines, part, parts)):
        scale = weights.scale(weights.first_scale(line)) if encoding.is_scaled_last else 1
        for turn, [read] in weights.turns([line]):
            vectors = [read(column) * scale for column in range(0, STRIDE, lanes())]
            if encoding.has_nibbles:
                pairs = zip(vectors[: len(vectors) // 2], vectors[len(vectors) // 2 :], strict=True)
                in_turn = [lane // 2 + lane % 2 * lanes() for lane in range(2 * lanes())]
                vectors = [even.pick(in_turn, odd) for even, odd in pairs]
            for number, vector in enumerate(vectors):
                k.store(vector, outputs, line * weights.columns + turn * STRIDE + number * vector.lanes)


def _reorder(given: Value, part: Value, parts: Value, rows: Value, is_sorted: bool, has_nibbles: bool) -> None:
    """Puts the inputs in the order in which `_Weights` reads the columns."""
    inputs, outputs, order, columns = arguments(given, 4)
    for row in k.loop(part, rows, parts):
        source, target = inputs + row * columns * 4, outputs + row * columns * 4
        if is_sorted:
            for column in k.loop(0, columns):
                k.store(k.load(source, k.load_raw(order, column, 1, "int32").cast("sext", k.LONG)), target, column)
        if has_nibbles:
            for column in k.loop(0, columns, STRIDE):
                numbers = k.load(target if is_sorted else source, column, STRIDE)
                k.store(numbers.pick([*range(0, STRIDE, 2), *range(1, STRIDE, 2)]), target, column)


def _words(matrix: Operand) -> tuple[Any, ...]:
    sizes = matrix.rows, matrix.columns, matrix.group or matrix.columns, matrix.block_rows
    return matrix.values, matrix.scales, matrix.zeros, *sizes


def add_product(
    program: Program,
    inputs: Tensor,
    matrix: Operand,
    bias: Tensor | None = None,
    gates: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Adds a product to a program. Its result is multiplied by SiLU of the `gates`, and added to the `residual`."""
    inputs, outputs = _in_order(program, inputs, matrix), program.buffer(matrix.rows)
    kernel = compiled(_multiply, matrix.encoding, program.precision)
    program.add(kernel, *_words(matrix), inputs, outputs, None if bias is None else bias.float(), gates, residual)
    return outputs


def add_experts(
    program: Program, inputs: Tensor, gate_up: Operand, down: Operand, count: int, runs: list[tuple[int, int]]
) -> Tensor:
    """Adds the feed-forward of stacks of `count` experts. `runs` has each used expert, and where its rows end."""

    def product(inputs: Tensor, stack: Operand, lines: int, offset: int = 0, gates: Tensor | None = None) -> Tensor:
        table = torch.tensor([(expert * (stack.rows // count), end) for expert, end in runs])
        kernel, outputs = compiled(_multiply_runs, stack.encoding, program.precision), program.buffer(lines)
        program.add(kernel, *_words(stack._replace(rows=lines)), inputs, outputs, gates, table, len(runs), offset)
        return outputs

    inputs, inner = _in_order(program, inputs, gate_up), down.columns
    activated = product(inputs, gate_up, inner, inner, gates=product(inputs, gate_up, inner))
    return product(_in_order(program, activated, down), down, gate_up.columns)


def _in_order(program: Program, inputs: Tensor, matrix: Operand) -> Tensor:
    reordering = matrix.order is not None, matrix.encoding.has_nibbles
    ordered = program.buffer(matrix.columns)
    if not any(reordering):
        return inputs
    program.add(compiled(_reorder, *reordering), inputs, ordered, matrix.order, matrix.columns)
    return ordered


def multiply(inputs: Tensor, matrix: Operand, bias: Tensor | None = None) -> Tensor:
    """[..., columns] in, and [..., the matrix's rows] out."""
    rows = inputs.reshape(-1, matrix.columns).float().contiguous()
    program = Program(len(rows), inputs.dtype)
    outputs = add_product(program, rows, matrix, bias)
    program.run(len(rows))
    return outputs.to(inputs.dtype).view(*inputs.shape[:-1], matrix.rows)


def unpack(matrix: Operand) -> Tensor:
    """Gives the weights in float32, with their columns in the stored order."""
    program = Program(matrix.rows, torch.float32)
    weights = program.buffer(matrix.columns)
    program.add(compiled(_unpack, matrix.encoding), *_words(matrix), weights)
    program.run(matrix.rows)
    return weights


def linear(inputs: Tensor, matrix: Operand, bias: Tensor | None = None) -> Tensor:
    """Multiplies any number of rows, in the way that suits so many."""
    if inputs.numel() <= MOST_ROWS * matrix.columns:
        return multiply(inputs, matrix, bias)
    arithmetic = _arithmetic(inputs.dtype)
    dtype = torch.float32 if arithmetic.widens else inputs.dtype
    ordered = inputs if matrix.order is None else inputs.index_select(-1, matrix.order)
    bias = None if bias is None else bias.to(dtype)
    return arithmetic.linear(ordered.to(dtype), unpack(matrix).to(dtype), bias).to(inputs.dtype)


@functools.cache
def _arithmetic(dtype: torch.dtype) -> Arithmetic:
    return Arithmetic.for_processor(dict(torch.cpu.get_capabilities()), dtype)


class Projection:
    """Linear layers that read the same input, as steps of whichever program `current` gives."""

    def __init__(self, current: Callable[[], Program], layers: list[Any]) -> None:
        self.current = current
        self.layers = layers

    def __call__(self, inputs: Tensor) -> list[Tensor]:
        return [self._add(layer, inputs) for layer in self.layers]

    def gated(self, inputs: Tensor) -> Tensor:
        gate, up = self.layers
        return self._add(up, inputs, gates=self._add(gate, inputs))

    def add_to(self, hidden: Tensor, inputs: Tensor) -> Tensor:
        [layer] = self.layers
        return self._add(layer, inputs, residual=hidden)

    def _add(self, layer: Any, inputs: Tensor, gates: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
        program = self.current()
        if is_bare(layer) and (matrix := Operand.of_layer(layer)):
            return add_product(program, inputs, matrix, layer.bias, gates, residual)
        _, outputs = program.buffer(layer.in_features), program.buffer(layer.out_features)  # as `add_product` takes

        def call_layer(inputs: Tensor, *other: Tensor) -> list[Tensor]:
            if gates is not None:
                return [layer(inputs) * nn.functional.silu(other[0])]
            return [sum(other, layer(inputs))]

        program.add_python(call_layer, [one for one in (inputs, gates, residual) if one is not None], [outputs])
        return outputs
