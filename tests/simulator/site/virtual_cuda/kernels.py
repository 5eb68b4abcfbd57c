"""Triton kernels on the simulated cards. Triton's interpreter runs them, and each call counts as one launch.

The interpreter is switched on by patching `JITFunction`, and not by TRITON_INTERPRET, which is read as kernels are
defined. So one process can run a kernel here, and compile it for a real card once the simulated ones are gone.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import time
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from .machine import machine
from .ops import block_of, device_of, span, tensors_in

SECTOR_BITS = 5  # a card moves memory 32 bytes at a time
LONGEST_LATER_SIDE = 65535  # of a grid. Only its first side may be longer
ARITHMETIC = ("binary_op", "unary_op", "ternary_op", "create_fma", "create_dot")
patches = contextlib.ExitStack()
touched: dict[str, list[np.ndarray]] = {"load": [], "store": []}  # the sectors, for the kernel at hand


@functools.cache
def as_python(function: Any) -> Any:
    return InterpretedFunction(function).rewrite()


def interpret(kernel: JITFunction, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> list[Tensor]:
    """Runs every program of a launch. Gives the arguments that were written to."""
    function, builder = as_python(kernel.fn), interpreter.interpreter_builder
    given = inspect.signature(function).bind(*args, **{k: v for k, v in kwargs.items() if k in kernel.arg_names})
    constant = {parameter.name for parameter in kernel.params if parameter.is_constexpr}
    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    try:
        values = {k: v if k in constant else interpreter._implicit_cvt(v) for k, v in given.arguments.items()}
        builder.set_grid_dim(*(grid := (*grid, 1, 1)[:3]))
        with np.errstate(all="ignore"):
            for program in np.ndindex(grid):
                builder.set_grid_idx(*program)
                function(**values)
    finally:
        scope.restore()
        loaded, stored = (np.unique(np.concatenate([np.empty(0, np.uint64), *seen])) for seen in touched.values())
        touched.update(load=[], store=[])
    machine.bytes_moved += len(loaded) + len(stored) << SECTOR_BITS

    def was_written(tensor: Tensor) -> bool:
        first, last = (address >> SECTOR_BITS for address in (span(tensor).start, span(tensor).stop - 1))
        return bool(((first <= stored) & (stored <= last)).any())

    return list(filter(was_written, tensors_in(*args, *kwargs.values())))


def launch(kernel: JITFunction, *args: Any, grid: tuple[int, ...], warmup: bool, **kwargs: Any) -> None:
    name, tensors = kernel.__name__, tensors_in(*args, *kwargs.values())
    with machine.lock, torch._C.DisableTorchFunction():
        card = machine.card()
        for tensor in tensors:
            if (block := block_of(tensor)) is None or block.card is not card:
                raise ValueError(f"{name} runs on cuda:{card.index}, and cannot reach a tensor on {device_of(tensor)}")
        if max(grid[1:], default=0) > LONGEST_LATER_SIDE:
            raise RuntimeError("Triton Error [CUDA]: invalid argument")
        run: Any = functools.partial(interpret, kernel, grid)
        if graph := machine.capture:
            run.is_triton = True
            graph.record(card, run, (args, kwargs), [], [])
            return
        start = time.thread_time()
        writes = [block_of(tensor) for tensor in run(*args, **kwargs)]
        machine.launch(machine.queue(card), name, [*map(block_of, tensors)], writes, time.thread_time() - start)


def noting(kind: str, mask_place: int) -> Any:
    method = getattr(InterpreterBuilder, f"create_masked_{kind}")

    def access(builder: InterpreterBuilder, pointers: TensorHandle, *rest: Any) -> Any:
        sectors = pointers.data[np.broadcast_to(rest[mask_place].data, pointers.data.shape)] >> np.uint64(SECTOR_BITS)
        touched[kind].append(sectors[np.diff(sectors, prepend=np.uint64(0)) != 0])
        return method(builder, pointers, *rest)

    return access


# NumPy has no bfloat16, so the interpreter holds such a number as its bits. PyTorch converts them here.


def is_bfloat16(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar == tl.bfloat16


def from_bfloat16(value: Any) -> Any:
    if not is_bfloat16(value):
        return value
    return TensorHandle(np.left_shift(value.data, 16, dtype=np.uint32).view(np.float32), tl.float32)


def to_bfloat16(numbers: np.ndarray) -> TensorHandle:
    rounded = torch.from_numpy(np.array(numbers, np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def through_float32(method: Any) -> Any:
    def compute(builder: InterpreterBuilder, *operands: Any) -> TensorHandle:
        last = [operand for operand in operands if isinstance(operand, TensorHandle)][-1]  # it has the result's type
        result = method(builder, *map(from_bfloat16, operands))
        return to_bfloat16(result.data) if is_bfloat16(last) and result.data.dtype != bool else result

    return compute


def cast(builder: InterpreterBuilder, value: TensorHandle, wanted: Any) -> TensorHandle:
    numbers = from_bfloat16(value).data
    if wanted.scalar == tl.bfloat16:
        return to_bfloat16(numbers)
    return TensorHandle(numbers.astype(interpreter._get_np_dtype(wanted)), wanted.scalar)


def install() -> None:
    remove()
    builder = interpreter.interpreter_builder
    fp8 = [kind for kind in builder.options.supported_fp8_dtypes if kind != "fp8e4nv" or has_fp8()]
    replacements = {
        JITFunction: {"run": launch, "__call__": lambda kernel, *args, **kwargs: as_python(kernel.fn)(*args, **kwargs)},
        InterpreterBuilder: {
            **{name: through_float32(getattr(InterpreterBuilder, name)) for name in ARITHMETIC},
            "create_masked_load": noting("load", 0),
            "create_masked_store": noting("store", 1),
            "cast_impl": cast,
            "get_bf16": lambda _, value: to_bfloat16(np.array([value])),
        },
        builder: {
            "options": dataclasses.replace(builder.options, supported_fp8_dtypes=tuple(fp8), sanitize_overflow=False)
        },
    }
    for owner, values in replacements.items():
        for name, value in values.items():
            patches.enter_context(mock.patch.object(owner, name, value, create=True))


def has_fp8() -> bool:
    return tuple(machine.settings["capability"]) >= (8, 9)


def remove() -> None:
    patches.close()
