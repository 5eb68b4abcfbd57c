"""Keeps each float32 matrix that holds only bfloat16 numbers as those. A token then reads half as much.

Most models were trained in bfloat16. The arithmetic stays in float32, on the same numbers.
"""

import ctypes
import functools
import mmap
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from . import language as k
from .compiler import compiled
from .language import Value, Variable
from .operands import STRIDE, Encoding, Operand
from .program import Program, arguments


def narrow(model: nn.Module, layers: list[Any]) -> None:
    """A matrix that another module shares stays, since it would be held twice."""
    uses = Counter(one.data_ptr() for _, one in model.named_parameters(remove_duplicate=False) if not one.is_mkldnn)
    for layer in layers:
        operand = Operand.of_layer(layer)
        if not operand or operand.encoding != Encoding("float32") or uses[operand.values.data_ptr()] > 1:
            continue
        if (weight := _narrowed(operand.values)) is not None:
            layer.weight = nn.Parameter(weight, requires_grad=False)
            layer.forward = functools.partial(_widened, layer)
            _release_pages(operand.values)


def _widened(layer: Any, inputs: Tensor) -> Tensor:
    return nn.functional.linear(inputs, layer.weight.float(), layer.bias)


def _release_pages(unused: Tensor) -> None:
    """A tensor's pages would else stay in memory with the rest of the file that it is mapped from, or of the heap."""
    start = unused.data_ptr() + -unused.data_ptr() % mmap.PAGESIZE
    size = (unused.data_ptr() + unused.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def _narrow(given: Value, part: Value, parts: Value, rows: Value) -> None:
    weights, outputs, count, is_inexact = arguments(given, 4)
    lost = Variable(k.constant(0, k.WORD).spread(STRIDE))
    for place in k.loop(
        count // STRIDE * part // parts * STRIDE, count // STRIDE * (part + 1) // parts * STRIDE, STRIDE
    ):
        bits = k.load_raw(weights, place, STRIDE, "int32")
        k.store_raw((bits >> 16).cast("trunc", k.SHORT), outputs, place, "bfloat16")
        lost.set(k.most(lost.get(), bits & 0xFFFF))
    with k.when(lost.get().sum() > 0):
        k.store(k.floats(1), is_inexact)


def _narrowed(weights: Tensor) -> Tensor | None:
    """Gives a float32 matrix in bfloat16, if that changes none of its numbers."""
    program, narrow = Program(1, torch.float32), torch.empty_like(weights, dtype=torch.bfloat16)
    is_inexact = program.buffer(1).zero_()
    program.add(compiled(_narrow), weights, narrow, weights.numel(), is_inexact)
    program.run(1)
    return None if is_inexact else narrow
