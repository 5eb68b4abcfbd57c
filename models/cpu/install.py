"""Puts the quicker layers into a loaded model, and keeps them only if they agree with the plain ones.

A trial runs one layer of each kind on a few rows, so that it takes a fraction of a second for a model of any size.
"""

import contextlib
import ctypes
import logging
import platform
from collections.abc import Callable, Iterator, Sequence
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import gist
from ..notes import Note, Text
from . import layers
from .arithmetic import LEAST_TOKENS_BY_HEAD, NO_ACTIVATION, Arithmetic
from .decoding import MOST_EXCHANGED_ROWS

TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.04}  # of the result's norm
TRIAL_ROWS, TRIAL_HEAD_SIZE = 8, 16
USUAL_ROWS = 1024  # for which oneDNN chooses a packed weight's layout
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's
log = logging.getLogger(__name__)


class _MismatchError(Exception):
    pass


@torch.no_grad()
def speed_up(
    towers: Sequence[nn.Module],
    dtype: torch.dtype,
    decoder: Sequence[nn.Module] = (),
    packable: Sequence[nn.Module] = (),
) -> list[Note]:
    """Speeds up the towers, and the prompts that `decoder` reads. Returns a note if it had to leave them plain.

    `packable` are parts of the towers whose weights only their own layers read, and so may take oneDNN's layout.
    """
    arithmetic = Arithmetic.for_processor(dict(torch.cpu.get_capabilities()), dtype)
    try:
        with contextlib.ExitStack() as undo:
            trials = _trials(towers)
            expected = [trial() for trial in trials]
            _replace_layers(arithmetic, towers, undo)
            for trial, plain in zip(trials, expected, strict=True):
                _compare(trial(), plain)
            if towers and (arithmetic.by_head or arithmetic.widens):
                _replace_attention(arithmetic, towers, dtype, undo)
            if arithmetic.widens or (arithmetic.onednn and dtype == torch.float32):
                _replace_prompt_layers(arithmetic, decoder, undo)
            if arithmetic.onednn and not arithmetic.widens and dtype != torch.float16:  # which an overflow widens
                _pack(arithmetic, packable)
            undo.pop_all()
    except Exception as error:  # oneDNN refuses a processor or a shape in many ways
        log.debug("The CPU's fast path failed", exc_info=True)
        cause = Text("it gave a wrong result") if isinstance(error, _MismatchError) else gist(error)
        return [
            Note(
                "The CPU's fast path failed its trial ({cause}), so the slower plain path runs.",
                "no_fast_path",
                cause=cause,
            )
        ]
    _keep_freed_memory()
    return []


def _modules(parts: Sequence[nn.Module]) -> Iterator[Any]:
    return iter(dict.fromkeys(module for part in parts for module in part.modules()))


def _noise(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def _compare(got: Tensor, expected: Tensor) -> None:
    most = TOLERANCES[expected.dtype] * expected.float().norm()
    if got.shape != expected.shape or not (got.float() - expected.float()).norm() <= most:
        raise _MismatchError


def _trials(towers: Sequence[nn.Module]) -> list[Callable[[], Tensor]]:
    """Calls of one layer of each class and shape. An MLP is called whole, since its activation moves."""
    trials: dict[object, Callable[[], Tensor]] = {}
    within_mlps: set[nn.Module] = set()
    for module in _modules(towers):
        if mlp := layers.Mlp.of(module):
            within_mlps.update(module.children())
            weight, shape = mlp.first.weight, [1, TRIAL_ROWS, mlp.first.in_features]
        elif layers.is_linear(module) and module not in within_mlps:
            weight, shape = module.weight, [1, TRIAL_ROWS, module.in_features]
        elif layers.is_patch_embedding(module):
            weight, shape = module.weight, [1, module.in_channels, 2 * module.stride[0], 3 * module.stride[1]]
        else:
            continue
        if (kind := (type(module), weight.shape, mlp and mlp.activation)) not in trials:
            trials[kind] = partial(module, _noise(*shape, dtype=weight.dtype))
    return list(trials.values())


def _set(module: nn.Module, name: str, value: object, undo: contextlib.ExitStack) -> None:
    undo.callback(setattr, module, name, getattr(module, name))
    setattr(module, name, value)


def _replace_layers(arithmetic: Arithmetic, towers: Sequence[nn.Module], undo: contextlib.ExitStack) -> None:
    fused = {}
    for module in _modules(towers):  # an MLP comes before its layers
        if mlp := layers.Mlp.of(module):
            _set(module, "forward", partial(layers.in_blocks, module.forward), undo)
            if mlp.activation:
                fused[mlp.first] = mlp.activation
                _set(module, mlp.activation_name, nn.Identity(), undo)
        elif layers.is_linear(module):
            _set(module, "forward", partial(layers.linear, arithmetic, module, fused.get(module, NO_ACTIVATION)), undo)
        elif layers.is_patch_embedding(module):
            _set(module, "forward", partial(layers.embed_patches, arithmetic, module), undo)


def _replace_attention(
    arithmetic: Arithmetic, towers: Sequence[nn.Module], dtype: torch.dtype, undo: contextlib.ExitStack
) -> None:
    inputs = _noise(3, 1, LEAST_TOKENS_BY_HEAD, 2, TRIAL_HEAD_SIZE, dtype=dtype).transpose(2, 3)
    attend = partial(nn.functional.scaled_dot_product_attention, *inputs)
    _compare(layers.with_attention(arithmetic, attend), attend())
    for tower in towers:
        forward = partial(layers.with_attention, arithmetic, tower.forward)
        _set(tower, "forward", update_wrapper(forward, tower.forward), undo)


def _replace_prompt_layers(arithmetic: Arithmetic, decoder: Sequence[nn.Module], undo: contextlib.ExitStack) -> None:
    linears = [module for module in _modules(decoder) if layers.is_linear(module)]
    for layer in {layer.weight.shape: layer for layer in linears}.values():
        weight = layer.weight[:MOST_EXCHANGED_ROWS]
        inputs = _noise(1, MOST_EXCHANGED_ROWS + 1, layer.in_features, dtype=weight.dtype)
        _compare(arithmetic.linear(inputs, weight), nn.functional.linear(inputs, weight))
    for layer in linears:
        _set(layer, "forward", partial(layers.prompt_linear, arithmetic, layer, layer.forward), undo)


def _pack(arithmetic: Arithmetic, packable: Sequence[nn.Module]) -> None:
    """Replaces weights by oneDNN's layout of them, once one of each shape has passed, since it cannot be undone.

    A weight that is mapped from its file is left there: the file's pages would stay in memory beside the packed copy.
    """

    def packed(layer: Any) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(layer.weight, USUAL_ROWS)

    linears = [one for one in _modules(packable) if layers.is_linear(one) and one.weight.untyped_storage().resizable()]
    for layer in {layer.weight.shape: layer for layer in linears}.values():
        inputs = _noise(1, TRIAL_ROWS, layer.in_features, dtype=layer.weight.dtype)
        expected = nn.functional.linear(inputs, layer.weight, layer.bias)
        _compare(arithmetic.linear(inputs, packed(layer), layer.bias), expected)
    for layer in linears:
        layer.weight = nn.Parameter(packed(layer), requires_grad=False)


def _keep_freed_memory() -> None:
    """glibc hands a layer's working memory back to the system, and the next layer then faults on each page of it."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it takes
        mallopt(M_TRIM_THRESHOLD, 128 * 2**20)
