"""A list of kernels' calls that all cores work through without returning to Python, as a card does a CUDA graph.

The threads are PyTorch's own, so no second pool competes with them. Between steps, numbers lie in float32 buffers
of [rows, width], rounded to the model's precision wherever the plain path rounds.
"""

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .compiler import compiled
from .language import (
    LONG,
    Value,
    Variable,
    builder,
    call,
    constant,
    integer,
    pointer,
    repeat,
    when,
)

STEP_WORDS = 20  # a step is a kernel's address, and then its arguments
TAKEN, FINISHED = 8, 24  # the places of a run's two counters, each in a cache line of its own
SPINS = 1024  # after so many looks for work, a thread lets others have its core


def arguments(address: Value, count: int) -> list[Value]:
    return [integer(address, place) for place in range(count)]


def _work(run: Value, *_: Value) -> None:
    """Each thread takes the next part of a step, once all earlier steps are finished. None waits for an idle one."""
    steps, count, parts, rows, give_way = arguments(run, 5)
    taken, finished = pointer(run, 8 * TAKEN), pointer(run, 8 * FINISHED)
    ticket, spins = Variable(constant(0)), Variable(constant(0))

    def read(counter: Any) -> Value:
        return Value(builder().load_atomic(counter, "acquire", 8, typ=LONG))

    def is_work_left() -> Value:
        ticket.set(read(taken))
        return ticket.get() < count * parts

    for _turn in repeat(is_work_left):
        own = ticket.get()
        spins.set(spins.get() + 1)
        with when(read(finished) + 1 > own - own % parts):
            exchange = builder().cmpxchg(taken, own.ir, (own + 1).ir, "acq_rel", "acquire")
            with when(Value(builder().extract_value(exchange, 1))):
                step = steps + own // parts * (8 * STEP_WORDS)
                call(integer(step), step + 8, own % parts, parts, rows)
                builder().atomic_rmw("add", finished, LONG(1), "acq_rel")
                spins.set(constant(0))
        with when(spins.get() > SPINS):
            call(give_way)
            spins.set(constant(0))


@functools.cache
def _threads() -> tuple[Any, int]:
    """Finds OpenMP's call for a parallel region, and `sched_yield`, among the libraries that PyTorch has loaded."""
    libraries = ctypes.CDLL(torch._C.__file__)
    in_parallel = libraries.GOMP_parallel
    in_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    in_parallel.restype = None
    return in_parallel, ctypes.cast(libraries.sched_yield, ctypes.c_void_p).value or 0


def _launch(steps: Any, rows: int) -> None:
    (in_parallel, give_way), threads = _threads(), torch.get_num_threads()
    run = (ctypes.c_int64 * (FINISHED + 8))(ctypes.addressof(steps), len(steps) // STEP_WORDS, threads, rows, give_way)
    in_parallel(compiled(_work), run, threads, 0)


class Program:
    """Adding a step runs nothing. The program can then run often, on any number of rows up to its own."""

    def __init__(self, rows: int, dtype: torch.dtype) -> None:
        self.rows = rows
        self.dtype = dtype
        self.precision = str(dtype).removeprefix("torch.")
        self._steps: list[list[int] | Callable[[int], Any]] = []
        self._calls: list[Callable[[int], Any]] = []
        self._held: list[Tensor] = []  # whatever a step has the address of
        self._buffers: dict[Hashable, Tensor] = {}
        self._kind: Hashable = None
        self._ordinals = itertools.count()

    def buffer(self, width: int) -> Tensor:
        key = self._kind, next(self._ordinals), width
        if key not in self._buffers:
            self._buffers[key] = torch.empty(self.rows, width, dtype=torch.float32)
        return self._buffers[key]

    def reuse_buffers(self, *kind: Hashable) -> None:
        """Gives out the same buffers again, in the same order, so that all layers of a kind share their memory."""
        self._kind = kind
        self._ordinals = itertools.count()

    def add(self, kernel: int, *given: Tensor | float | None) -> None:
        words = [kernel, *map(self._word, given)]
        self._steps.append(words + [0] * (STEP_WORDS - len(words)))

    def add_python(self, step: Callable[..., list[Tensor]], inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Adds a step that no kernel can do. It gets the inputs' rows in the model's precision."""
        dtype = self.dtype

        def run(rows: int) -> None:
            for output, result in zip(outputs, step(*(one[:rows].to(dtype) for one in inputs)), strict=True):
                output[:rows] = result

        self._steps.append(run)

    def _word(self, argument: Tensor | float | None) -> int:
        if isinstance(argument, Tensor):
            assert argument.is_contiguous()
            self._held.append(argument.data)
            return argument.data_ptr()
        if isinstance(argument, float):
            return int.from_bytes(struct.pack("<f", argument), "little")
        return argument or 0

    def run(self, rows: int) -> None:
        assert rows <= self.rows
        for is_python, group in itertools.groupby(self._steps, callable):
            steps: list[Any] = list(group)
            self._calls += steps if is_python else [functools.partial(_launch, _table(steps))]
        self._steps = []
        for one in self._calls:
            one(rows)


def _table(steps: list[list[int]]) -> Any:
    return (ctypes.c_int64 * (len(steps) * STEP_WORDS)).from_buffer(np.array(steps, np.int64).data)
