"""Experts that lie in host memory.

The CPU runs them for a few tokens, so that only activations cross to the card and back. For a prompt's chunk, a layer's
experts are copied to its card instead, in one piece and on a stream of their own. That happens ahead of the layer's
turn, while the card works on the layers before it.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..checkpoints.formats import Format, aligned
from ..families.base import Family
from ..families.storage import Storage, offloadable
from ..families.weights import SavedMatrix
from ..hardware.cards import Place
from ..placement.footprint import ROWS_ON_THE_HOST
from ..placement.plan import Plan
from .graphs import Capture
from .packed import Matrix, PackedExperts
from .transfer import Transfers, fetch

STACKS = ("gate_up_proj", "down_proj")
Shapes = dict[str, tuple[Format, int, int]]  # each stack's format, rows and columns


class OffloadedExperts(PackedExperts):
    """Its own matrices are the host's. The kernels replace `on_host` and `on_card` once they have passed a test."""

    staging: "Staging"

    def __init__(self, experts: Any, shapes: Shapes) -> None:
        super().__init__(experts)
        self.shapes = shapes
        size = sum(aligned(size) for format, *shape in shapes.values() for size in format.sizes(*shape))
        self.memory = _page_locked(size)
        self._lay_out(self, self.memory)
        self.on_host: Callable[[Tensor, Tensor, Tensor], Tensor] = super().forward
        self.on_card: Callable[[PackedExperts, Tensor, Tensor, Tensor], Tensor] = PackedExperts.forward

    def _lay_out(self, module: PackedExperts, memory: Tensor) -> None:
        for name, shape in self.shapes.items():
            matrix, memory = Matrix.within(memory, *shape)
            setattr(module, name, matrix)

    def as_held_by(self, memory: Tensor) -> PackedExperts:
        """The same experts, as a copy of their bytes has them."""
        twin = PackedExperts(self)
        self._lay_out(twin, memory)
        return twin

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        if len(hidden) <= self.staging.rows:
            return self.staging.through_the_host(self, hidden, chosen, weights)
        outputs = self.on_card(self.staging.take(self), hidden, chosen, weights)
        self.staging.send_ahead(self)
        return outputs


@dataclass
class Slot:
    """Room on a card for one layer's experts."""

    memory: Tensor
    layer: OffloadedExperts | None = None
    arrived: Any = None


class Staging:
    """What one card keeps for its offloaded layers."""

    def __init__(self, layers: list[OffloadedExperts], plan: Plan, device: torch.device, transfers: Transfers) -> None:
        self.layers, self.device, self.transfers = layers, device, transfers
        self.rows = max(plan.shape.rows, ROWS_ON_THE_HOST)
        size, count = max(len(layer.memory) for layer in layers), min(plan.footprint.staged_layers, len(layers))
        self.slots = [Slot(torch.empty(size, dtype=torch.uint8, device=device)) for _ in range(count)]
        self.stream = torch.cuda.Stream(device)
        self.outgoing: Tensor | None = None  # each row's hidden state, its experts and their weights
        self.incoming = torch.zeros(self.rows, plan.footprint.width, dtype=getattr(torch, plan.dtype), device=device)

    def through_the_host(self, layer: OffloadedExperts, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """The buffers keep their addresses, so a CUDA graph can end at one and the next begin at the other."""
        widths, dtype = [one.shape[1] for one in (hidden, chosen, weights)], hidden.dtype
        if self.outgoing is None:
            self.outgoing = torch.zeros(self.rows, sum(widths), dtype=torch.float32, device=self.device)
        outgoing = self.outgoing
        torch.cat([hidden.float(), chosen.float(), weights.float()], 1, out=outgoing[: len(hidden)])

        def run(rows: int) -> None:
            inputs, experts, shares = fetch(outgoing[:rows]).on_host().split(widths, 1)
            outputs = layer.on_host(inputs.to(dtype), experts.long(), shares.to(dtype))
            self.incoming[:rows].copy_(outputs.pin_memory(), non_blocking=True)

        if isinstance(capture := self.transfers.recorder, Capture):
            capture.run_eagerly(lambda batch: run(len(batch.rows)))
        else:
            run(len(hidden))
        return self.incoming[: len(hidden)]

    def take(self, layer: OffloadedExperts) -> PackedExperts:
        """Gives a layer's experts on the card. They are sent now if they were not sent ahead, as for a first chunk."""
        if not self._slot_of(layer):
            for room, ahead in zip(self.slots, self._from(layer), strict=False):
                self._send(ahead, room)
        slot = self._slot_of(layer)
        assert slot
        torch.cuda.current_stream(self.device).wait_event(slot.arrived)
        return layer.as_held_by(slot.memory)

    def send_ahead(self, done: OffloadedExperts) -> None:
        """Gives a layer's slot to the next layer that has none. After the last layer comes the next chunk's first."""
        slot = self._slot_of(done)
        assert slot
        if len(self.layers) > len(self.slots):
            self._send(self._from(done)[len(self.slots)], slot)

    def _from(self, layer: OffloadedExperts) -> list[OffloadedExperts]:
        first = self.layers.index(layer)
        return self.layers[first:] + self.layers[:first]

    def _slot_of(self, layer: OffloadedExperts) -> Slot | None:
        return next((slot for slot in self.slots if slot.layer is layer), None)

    def _send(self, layer: OffloadedExperts, slot: Slot) -> None:
        self.stream.wait_stream(torch.cuda.current_stream(self.device))  # which may still read the slot
        with torch.cuda.stream(self.stream):
            slot.memory[: len(layer.memory)].copy_(layer.memory, non_blocking=True)
        slot.layer, slot.arrived = layer, self.stream.record_event()


def stacks_of(family: Family, plan: Plan, storage: Storage) -> dict[str, Format]:
    """Gives the format of each stack of experts that a plan keeps on the host."""
    names = {name for part in plan.footprint.parts if part.offloaded for name in part.tensors}
    formats = offloadable(family, storage) if names else {}
    return {
        name: replace(format, scale_dtype=plan.dtype) if format.kind == "plain" else format
        for name, format in formats.items()
        if name in names
    }


def make_room(model: Any, matrices: dict[str, SavedMatrix], stacks: dict[str, Format]) -> None:
    """Puts empty offloaded experts in the place of those that have these stacks."""
    if stacks:
        _lock_exact_sizes()
    for path in dict.fromkeys(name.rpartition(".")[0] for name in stacks):
        shapes: Shapes = {}
        for stack in STACKS:
            *rows, columns = matrices[f"{path}.{stack}"].shape
            shapes[stack] = stacks[f"{path}.{stack}"], math.prod(rows), columns
        model.set_submodule(path, OffloadedExperts(model.get_submodule(path), shapes))


def offloaded_in(model: Any) -> list[OffloadedExperts]:
    return [module for module in model.modules() if isinstance(module, OffloadedExperts)]


def connect(model: Any, plan: Plan, devices: dict[Place, torch.device], transfers: Transfers) -> None:
    """Gives the offloaded layers of each card their staging."""
    by_card: dict[Place, list[OffloadedExperts]] = {}
    for part in (part for part in plan.footprint.parts if part.offloaded):
        by_card.setdefault(plan.assignment[part.name], []).extend(offloaded_in(model.get_submodule(part.name)))
    for place, layers in by_card.items():
        staging = Staging(layers, plan, devices[place], transfers)
        for layer in layers:
            layer.staging = staging


def _lock_exact_sizes() -> None:
    """PyTorch would round each locked allocation up to a power of two, and so take up to twice the planned memory."""
    with contextlib.suppress(AttributeError, RuntimeError, ValueError):  # an older torch has no such setting
        settings = [torch._C._accelerator_getAllocatorSettings(), "pinned_max_round_threshold_mb:64"]
        torch._C._accelerator_setAllocatorSettings(",".join(filter(None, settings)))


def _page_locked(size: int) -> Tensor:
    """A card can read only locked memory while it works. WSL2 grants little of that, and there the copies wait."""
    try:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)
    except RuntimeError:
        return torch.empty(size, dtype=torch.uint8)
