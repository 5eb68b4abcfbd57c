"""Puts the CPU's kernels into a loaded model, once they have passed their trials."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ....conversation import Progress
from ....notes import Text
from ...attention import Rotation
from ...experts import experts_in
from ...graphs import draft_sizes
from ...kv_cache import Layout
from ...loading.loader import Loaded
from ...noise import TOLERANCES, noise
from ...offloading import offloaded_in
from ...packed import PackedLinear
from ...transfer import CPU
from .. import trials
from ..fused import FusedLayer, LinearAttention
from . import products
from .attention import KEY_BLOCK, SPANS, CpuAttention
from .experts import Experts
from .layers import CpuKernels, Recording, run_decoder
from .narrowing import narrow
from .operands import Operand
from .program import Program

LONG_ROW = (SPANS + 1) * KEY_BLOCK + 3  # tokens. Each span then takes two turns of its loop
TRIAL_ROWS = 3


@torch.no_grad()
def install(loaded: Loaded, layout: Layout | None, report: Callable[[Progress], None]) -> CpuAttention | None:
    """`layout` is that of the caches, if attention can be batched. Raises if a trial fails, which spoils the model."""
    family, dtype, rows = loaded.family, getattr(torch, loaded.plan.dtype), loaded.plan.shape.rows
    decoding = _decoding_layers(loaded) if family.batched else []
    if family.layer_style:
        narrow(loaded.model, decoding)
    packed = [layer for layer in loaded.model.modules() if isinstance(layer, PackedLinear)]
    operands = {layer: operand for layer in (*decoding, *packed) if (operand := Operand.of_layer(layer))}
    mixtures = {one: Experts(one, one.forward) for one in experts_in(loaded.model)} if family.layer_style else {}
    batched = CpuAttention(layout, family.heads, rows) if layout else None
    fused = _fuse(loaded, batched) if batched else []

    largest_first = sorted(operands, key=lambda layer: -operands[layer].rows * operands[layer].columns)
    for layer in {operands[layer].encoding: layer for layer in largest_first}.values():
        _try_product(layer, operands[layer], dtype)
    for experts in list(mixtures.values())[:1]:
        experts.prove(dtype)
    for layer, operand in operands.items():
        _use_products(layer, operand, dtype)
    for module, experts in mixtures.items():
        module.forward = experts
    if batched:
        for trial in _cache_trials(loaded, batched, fused):
            with torch.inference_mode():
                trial()
            report(Progress("kernels"))
    if batched and fused:
        decoder = loaded.model.get_submodule(family.decoder)
        recording = Recording(fused, batched, _rotated(loaded), rows)
        decoder.forward = functools.partial(run_decoder, decoder, decoder.forward, recording)
    return batched


def _decoding_layers(loaded: Loaded) -> list[Any]:
    parts = [loaded.model.get_submodule(name) for name in (loaded.family.stacks[-1], loaded.family.head)]
    return [module for part in parts for module in part.modules() if isinstance(module, nn.Linear)]


def _use_products(layer: Any, operand: Operand, dtype: torch.dtype) -> None:
    is_plain = operand.scales is None and operand.values.dtype == dtype
    layer.forward = functools.partial(_forward, layer, operand, layer.forward if is_plain else None)


def _forward(layer: Any, operand: Operand, for_prompts: Callable[[Tensor], Tensor] | None, inputs: Tensor) -> Tensor:
    if for_prompts and inputs.numel() > products.MOST_PLAIN_ROWS * operand.columns:
        return for_prompts(inputs)
    return products.linear(inputs, operand, layer.bias)


def _fuse(loaded: Loaded, batched: CpuAttention) -> list[FusedLayer]:
    family, kernels = loaded.family, CpuKernels(batched)
    if not (style := family.layer_style):
        return []
    layers = loaded.model.get_submodule(family.decoder).layers
    return [FusedLayer(layer, kernels, batched, style, family.text.rms_norm_eps, 0) for layer in layers]


def _rotated(loaded: Loaded) -> int:
    return 2 * len(loaded.model.get_submodule(loaded.family.decoder).rotary_emb.inv_freq)


def _try_product(layer: Any, operand: Operand, dtype: torch.dtype) -> None:
    """Tries each size of tile, and the unpacking for a prompt."""
    inputs = noise(products.MOST_ROWS + 1, operand.columns, dtype=dtype, device=CPU)
    expected = layer.forward(inputs)
    for rows in (*range(products.ROWS + 1, 2 * products.ROWS), len(inputs)):
        got = products.linear(inputs[:rows], operand, layer.bias)
        trials.compare(Text("a matrix product"), got, expected[:rows], TOLERANCES[dtype])


@torch.no_grad()
def install_for_offloaded(loaded: Loaded) -> None:
    """Has the kernels run the experts that lie in host memory. If a trial fails, nothing has changed."""
    mixtures = {module: Experts(module, module.on_host) for module in offloaded_in(loaded.model)}
    for experts in {tuple(stack.format for stack in one.stacks): one for one in mixtures.values()}.values():
        experts.prove(getattr(torch, loaded.plan.dtype))
    for module, experts in mixtures.items():
        module.on_host = experts


def _cache_trials(loaded: Loaded, batched: Any, fused: list[FusedLayer]) -> Iterator[Callable[[], None]]:
    """Gives the cards' trials of attention, of a draft and of each kind of layer."""
    layout, shape = batched.layout, loaded.plan.shape
    room = LONG_ROW * 4 * layout.heads * layout.size * layout.dtype.itemsize
    drafts = draft_sizes(shape.drafts)[:1]
    for index in list(layout.devices)[-1:]:
        yield functools.partial(trials.try_attention, batched, index, shape.rows, room)
        for count in drafts:
            yield functools.partial(trials.try_drafts_attention, batched, index, count, 2 * KEY_BLOCK, room)
    for index in {(type(one.mixer), type(one.feed_forward)): index for index, one in enumerate(fused)}.values():
        layer: Any = _LayerAtOnce(fused[index], batched)
        yield functools.partial(trials.try_layer, layer, batched, index, _rotated(loaded), min(TRIAL_ROWS, shape.rows))
        if isinstance(mixer := fused[index].mixer, LinearAttention):
            for count in drafts:
                at_once: Any = _MixerAtOnce(mixer, batched)
                yield functools.partial(trials.try_drafts_delta, at_once, loaded.family, batched, index, count)


class _LayerAtOnce:
    """Records and runs a layer when it is called, so that a trial can watch its steps."""

    def __init__(self, fused: FusedLayer, batched: CpuAttention) -> None:
        self.fused = fused
        self.batched = batched

    def __getattr__(self, name: str) -> Any:
        return getattr(self.fused, name)

    def __call__(self, hidden: Tensor, position_embeddings: Rotation, **_: Any) -> Tensor:
        recording = Recording([self.fused], self.batched, position_embeddings[0].shape[-1], len(hidden))
        return recording(hidden, position_embeddings)


class _MixerAtOnce:
    """Runs a layer's linear attention when it is called, as a card does."""

    def __init__(self, mixer: LinearAttention, batched: CpuAttention) -> None:
        self.mixer = mixer
        self.module = mixer.module
        self.batched = batched

    def __call__(self, normed: Tensor, rotation: Rotation) -> Tensor:
        self.batched.program = Program(len(normed), normed.dtype)
        output = self.mixer(normed.float(), rotation)
        self.batched.program.run(len(normed))
        return output[:, None]
