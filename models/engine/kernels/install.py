"""Puts the kernels into a loaded model. Until all have passed their trials, the model is the plain path."""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from ...conversation import Progress
from ..experts import experts_in
from ..graphs import draft_sizes
from ..joining import is_bare, spare_rooms
from ..kv_cache import Layout
from ..loading.loader import Loaded
from ..offloading import OffloadedExperts, offloaded_in
from ..packed import Matrix, PackedLinear
from . import chunked_delta, experts, products, trials
from .attention import BatchedAttention
from .cards import CardKernels
from .fused import FusedLayer, LinearAttention
from .tables import SHORTEST_SPAN

Item = TypeVar("Item")
Trial = Callable[[], None]


@torch.no_grad()
def install(loaded: Loaded, layout: Layout | None, report: Callable[[Progress], None]) -> BatchedAttention | None:
    """`layout` is that of the caches, if attention can be batched. Raises if a trial fails, which spoils the model."""
    family, dtype, max_batch = loaded.family, getattr(torch, loaded.plan.dtype), loaded.plan.shape.rows
    batched = BatchedAttention(layout, family.heads, max_batch) if layout else None
    fused = _fuse(loaded, batched) if batched else []
    packed = [layer for layer in _modules(loaded) if isinstance(layer, PackedLinear) and layer.weight.is_cuda]
    within_fused = {module for one in fused for module in one.layer.modules() if is_bare(module)}
    for_chunks = [layer for one in fused for layer in one.products if _is_bare_and_packed(layer)]
    recurrent = {index: one.mixer for index, one in enumerate(fused) if isinstance(one.mixer, LinearAttention)}
    mixtures = [(one.layer.mlp, module) for one in fused for module in experts_in(one.layer)]

    pending: list[Trial] = [
        functools.partial(trials.try_unpacking, layer, dtype)
        for layer in _one_of_each(packed, lambda layer: (layer.weight.device, layer.matrix.format, layer.in_features))
    ]
    for layer in _one_of_each((layer for layer in packed if layer not in within_fused), _kind):
        pending.append(functools.partial(trials.try_product, layer, dtype, max_batch))
    for layer in _one_of_each(for_chunks, _kind):
        pending.append(functools.partial(trials.try_product, layer, dtype, products.SHORT_CHUNK))
    for mixture, module in _one_of_each(mixtures, lambda pair: _kind(pair[0])):
        pending.append(functools.partial(trials.try_experts, module, mixture.gate.top_k, dtype))
    offloaded = offloaded_in(loaded.model) if fused else []
    for module in _one_of_each(offloaded, lambda module: (module.staging, _kind(module))):
        pending.append(functools.partial(_try_offloaded, module, family.text.num_experts_per_tok, dtype))
    if batched:
        for index in _one_of_each(batched.layout.devices, batched.layout.devices.get):
            room = spare_rooms(loaded)[batched.layout.devices[index]]
            pending.append(functools.partial(trials.try_attention, batched, index, max_batch, room))
            for count in draft_sizes(loaded.plan.shape.drafts):
                length = trials.LONG_DRAFT_ROW if count > loaded.plan.shape.drafts else 2 * SHORTEST_SPAN
                pending.append(functools.partial(trials.try_drafts_attention, batched, index, count, length, room))
        tokens = min(chunked_delta.TOKEN_BLOCK + 3, loaded.plan.shape.chunk)  # so that the state crosses a block's end
        for index, mixer in _one_of_each(recurrent.items(), lambda pair: _kind(pair[1].module)):
            pending.append(functools.partial(trials.try_chunked_delta, mixer, batched.layout, index, tokens))
            for count in draft_sizes(loaded.plan.shape.drafts)[:1]:
                pending.append(functools.partial(trials.try_drafts_delta, mixer, family, batched, index, count))
        for index, one in _one_of_each(enumerate(fused), lambda pair: _kind(pair[1].layer)):
            rotated = 2 * len(loaded.model.get_submodule(family.decoder).rotary_emb.inv_freq)
            for rows in trials.row_counts(max_batch):
                pending.append(functools.partial(trials.try_layer, one, batched, index, rotated, rows))
    for done, trial in enumerate(pending, start=1):
        with torch.inference_mode():
            trial()
        report(Progress("kernels", done, len(pending)))

    for layer in packed:
        _set_forward(layer, products.by_unpacking if layer in within_fused else products.forward, layer)
    for layer in for_chunks:
        _set_forward(layer, products.for_a_chunk, layer)
    for mixer in recurrent.values():
        _set_forward(mixer.module, mixer.prefill)
    for _, module in mixtures:
        _set_forward(module, experts.forward, module.forward, module)
    for module in offloaded:
        module.on_card = experts.prefill
    for one in fused:
        _set_forward(one.layer, one)
    return batched


def _try_offloaded(module: OffloadedExperts, slots: int, dtype: torch.dtype) -> None:
    trials.try_experts(module.staging.take(module), slots, dtype)


def _is_bare_and_packed(layer: Any) -> bool:
    return isinstance(layer, PackedLinear) and is_bare(layer)


def _set_forward(module: Any, forward: Callable[..., Any], *arguments: Any) -> None:
    module.forward = functools.partial(forward, *arguments)


def _modules(loaded: Loaded) -> Iterable[nn.Module]:
    """Lists the model's modules, and those of the tower's copies."""
    copies = [part for tower in loaded.towers[1:] for part in tower.modules.values() if isinstance(part, nn.Module)]
    return nn.ModuleList([loaded.model, *copies]).modules()


def _fuse(loaded: Loaded, batched: BatchedAttention) -> list[FusedLayer]:
    family, plan = loaded.family, loaded.plan
    if not (style := family.layer_style):
        return []
    rooms = spare_rooms(loaded)
    names, epsilon = [part.name for part in plan.footprint.parts if part.role == "layer"], family.text.rms_norm_eps
    return [
        FusedLayer(
            loaded.model.get_submodule(name), CardKernels(), batched, style, epsilon, rooms[loaded.device_of(name)] // 2
        )
        for name in names
    ]


def _kind(module: nn.Module) -> Hashable:
    """What decides the kernels that a module runs: its card, and its parts' types, shapes and formats."""
    parts = []
    for part in module.modules():
        matrices = [(one.format, one.values.shape, one.values.device) for one in _matrices(part)]
        tensors = [(one.shape, one.device) for one in part.parameters(recurse=False)]
        parts.append((type(part), is_bare(part), *matrices, *tensors))
    return tuple(parts)


def _matrices(module: nn.Module) -> list[Matrix]:
    return [value for value in vars(module).values() if isinstance(value, Matrix)]


def _one_of_each(items: Iterable[Item], kind: Callable[[Item], Hashable]) -> list[Item]:
    return list({kind(item): item for item in items}.values())
