"""A small language of vectors. Running a function that is written in it emits that function's LLVM IR.

Python's own loops and conditions are therefore unrolled at compile time, and `loop` and `when` run in the kernel.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from llvmlite import ir

BYTE, SHORT, WORD, LONG = map(ir.IntType, (8, 16, 32, 64))
FLOAT, POINTER = ir.FloatType(), ir.PointerType()
STORED = {"float32": FLOAT, "float16": ir.HalfType(), "bfloat16": SHORT, "int8": BYTE, "int32": WORD, "int64": LONG}
SIZES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1, "int32": 4, "int64": 8}
CACHE_LINE = 64
_builder: ContextVar[Any] = ContextVar("builder")
builder = _builder.get


def _operator(for_integers: str, for_floats: str = "") -> Callable[["Value", Any], "Value"]:
    def apply(left: "Value", right: Any) -> "Value":
        if isinstance(right, Value) and right.lanes > left.lanes:
            left = left.spread(right.lanes)
        name = for_floats if left.element == FLOAT else for_integers
        if name.isalpha() or name.endswith("_"):
            return Value(getattr(builder(), name)(left.ir, left.like(right).ir))
        compare = builder().fcmp_ordered if left.element == FLOAT else builder().icmp_signed
        return Value(compare(name, left.ir, left.like(right).ir))

    return apply


class Value:
    """A number or a vector in a kernel. An address is a 64-bit integer."""

    def __init__(self, value: Any) -> None:
        self.ir = value
        self.lanes: int = getattr(value.type, "count", 1)
        self.element = getattr(value.type, "element", value.type)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__ = _operator("sub", "fsub")
    __truediv__ = _operator("", "fdiv")
    __floordiv__ = _operator("udiv")
    __mod__ = _operator("urem")
    __and__ = _operator("and_")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    __lt__ = _operator("<", "<")
    __gt__ = _operator(">", ">")
    equals = _operator("==", "==")

    def like(self, other: Any) -> "Value":
        return (other if isinstance(other, Value) else constant(other, self.element)).spread(self.lanes)

    def spread(self, lanes: int) -> "Value":
        if lanes == self.lanes:
            return self
        empty = ir.Constant(ir.VectorType(self.element, 1), None)
        return Value(builder().insert_element(empty, self.ir, WORD(0))).pick([0] * lanes)

    def pick(self, places: Sequence[int], more: "Value | None" = None) -> "Value":
        """Takes these lanes. Those of `more` are numbered on from its own."""
        mask = ir.Constant(ir.VectorType(WORD, len(places)), list(places))
        return Value(builder().shuffle_vector(self.ir, (more or self).ir, mask))

    def cast(self, instruction: str, element: Any) -> "Value":
        return Value(getattr(builder(), instruction)(self.ir, _vector(element, self.lanes)))

    def sum(self) -> "Value":
        """Adds the lanes by halves, so that the order is fixed."""
        if self.lanes == 1:
            return Value(builder().extract_element(self.ir, WORD(0)))
        half = (self.lanes + 1) // 2
        return (self.pick(range(half)) + self.pick(range(half, 2 * half), self.like(0))).sum()


class Variable:
    def __init__(self, initial: Value) -> None:
        self._type = initial.ir.type
        self._slot = _allocate(self._type)
        self.set(initial)

    def get(self) -> Value:
        return Value(builder().load(self._slot, typ=self._type))

    def set(self, value: Value) -> None:
        builder().store(value.ir, self._slot)


def _vector(element: Any, lanes: int) -> Any:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _allocate(type: Any) -> Any:
    with builder().goto_entry_block():
        slot = builder().alloca(type)
    slot.type = POINTER
    return slot


def local_floats(count: int) -> Value:
    """Gives the address of so many numbers on the stack."""
    return Value(builder().ptrtoint(_allocate(ir.ArrayType(FLOAT, count)), LONG))


def constant(number: Any, element: Any = LONG) -> Value:
    return number if isinstance(number, Value) else Value(element(float(number) if element == FLOAT else number))


def floats(number: float, lanes: int = 1) -> Value:
    return constant(number, FLOAT).spread(lanes)


@contextlib.contextmanager
def function(module: Any, name: str, count: int) -> Iterator[list[Value]]:
    """Within this context, code goes into a new function of `count` integers, which the context gives."""
    made = ir.Function(module, ir.FunctionType(ir.VoidType(), [LONG] * count), name)
    entry, body = made.append_basic_block(), made.append_basic_block()
    ir.IRBuilder(entry).branch(body)
    token = _builder.set(ir.IRBuilder(body))
    try:
        yield [Value(argument) for argument in made.args]
        builder().ret_void()
    finally:
        _builder.reset(token)


def loop(start: Any, end: Any, step: Any = 1) -> Iterator[Value]:
    """Emits a loop that counts as `range` does. Python runs the body once, to emit it."""
    counter = Variable(constant(start))
    for _ in repeat(lambda: counter.get() < end):
        index = counter.get()
        yield index
        counter.set(index + step)


def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    test, body, after = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().ir, body, after)
    builder().position_at_end(body)
    yield
    builder().branch(test)
    builder().position_at_end(after)


def strips(start: Any, end: Value, lanes: int) -> Iterator[tuple[Value, int]]:
    """Covers a range by whole vectors, and then by single numbers. Gives each one's place and lanes."""
    rest = end - (end - start) % lanes
    yield from ((place, lanes) for place in loop(start, rest, lanes))
    yield from ((place, 1) for place in loop(rest, end))


def when(condition: Value) -> Any:
    return builder().if_then(condition.ir)


def where(condition: Value, chosen: Value, other: Any) -> Value:
    return Value(builder().select(condition.ir, chosen.ir, chosen.like(other).ir))


def least(first: Value, second: Any) -> Value:
    return where(first > second, first.like(second), first)


def most(first: Value, second: Any) -> Value:
    return where(first < second, first.like(second), first)


def pointer(address: Value, offset: Any = 0) -> Any:
    return builder().gep(builder().inttoptr(address.ir, POINTER), [constant(offset).ir], source_etype=BYTE)


def load_raw(address: Value, index: Any, lanes: int, dtype: str) -> Value:
    return Value(builder().load(pointer(address, index * SIZES[dtype]), typ=_vector(STORED[dtype], lanes), align=1))


def load(address: Value, index: Any = 0, lanes: int = 1, dtype: str = "float32") -> Value:
    """Reads numbers of any type as float32."""
    return _widened(load_raw(address, index, lanes, dtype), dtype)


def integer(address: Value, index: Any = 0) -> Value:
    return load_raw(address, index, 1, "int64")


def store(value: Value, address: Value, index: Any = 0, dtype: str = "float32") -> None:
    store_raw(_narrowed(value, dtype), address, index, dtype)


def store_raw(value: Value, address: Value, index: Any, dtype: str) -> None:
    builder().store(value.ir, pointer(address, index * SIZES[dtype]), align=1)


def rounded(value: Value, dtype: str) -> Value:
    return _widened(_narrowed(value, dtype), dtype)


def _widened(value: Value, dtype: str) -> Value:
    if dtype == "bfloat16":
        return (value.cast("zext", WORD) << 16).cast("bitcast", FLOAT)
    return value.cast("sitofp" if dtype == "int8" else "fpext", FLOAT)


def _narrowed(value: Value, dtype: str) -> Value:
    if dtype != "bfloat16":
        return value.cast("fptrunc", STORED[dtype])
    bits = value.cast("bitcast", WORD)
    return where(value.equals(value), (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0).cast("trunc", SHORT)


def intrinsic(name: str, result: Any, *arguments: Any) -> Value:
    module, signature = builder().module, ir.FunctionType(result, [one.type for one in arguments])
    return Value(builder().call(module.globals.get(name) or ir.Function(module, signature, name), arguments))


def call(address: Value, *arguments: Value) -> None:
    signature = ir.FunctionType(ir.VoidType(), [LONG] * len(arguments))
    builder().call(builder().inttoptr(address.ir, signature.as_pointer()), [one.ir for one in arguments])


def prefetch(address: Value, size: int) -> None:
    """Asks for so many bytes ahead of their use. No address can make it fault."""
    for offset in range(0, size, CACHE_LINE):
        intrinsic("llvm.prefetch.p0", ir.VoidType(), pointer(address, offset), WORD(0), WORD(3), WORD(1))


def _math(name: str, first: Value, *others: Any) -> Value:
    suffix = "f32" if first.lanes == 1 else f"v{first.lanes}f32"
    return intrinsic(f"llvm.{name}.{suffix}", first.ir.type, first.ir, *(first.like(one).ir for one in others))


def fma(first: Value, second: Any, addend: Any) -> Value:
    return _math("fma", first, second, addend)


def sqrt(value: Value) -> Value:
    return _math("sqrt", value)


def log(value: Value) -> Value:
    return _math("log", value)


def exp(value: Value) -> Value:
    """A power of two, times Taylor's series of the rest. It is within float32's rounding between -80 and 80."""
    value = least(most(value, -80), 80)
    power = _math("floor", fma(value, math.log2(math.e), 0.5))
    rest = fma(power, 2.12194440e-4, fma(power, -0.693359375, value))  # the logarithm of two, in two parts
    series = value.like(1 / math.factorial(7))
    for order in reversed(range(7)):
        series = fma(series, rest, 1 / math.factorial(order))
    return series * ((power.cast("fptosi", WORD) + 127) << 23).cast("bitcast", FLOAT)


def sigmoid(value: Value) -> Value:
    return value.like(1) / (exp(value * -1) + 1)
