"""One sequence's keys and values, each layer's on that layer's card, in buffers that are written in place."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache


@dataclass(frozen=True)
class Layout:
    devices: list[torch.device]  # one for each layer
    heads: int
    size: int
    dtype: torch.dtype


class KVCache(Cache):
    """`length` moves only once a whole step has been issued, so a step that fails halfway leaves no trace."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layers=[])
        self.layout, self.length, self.capacity = layout, 0, 0
        self.buffers: list[Tensor] = []  # keys and values in turn: [1, heads, capacity, size]
        self.state: dict[str, Any] = {}  # whatever else a family keeps from step to step

    def resize(self, capacity: int) -> None:
        self.fill_from(self, min(self.length, capacity), capacity)

    def fill_from(self, source: "KVCache", length: int, capacity: int) -> None:
        """One buffer at a time, so that a resize never holds the cache twice."""
        layout = self.layout
        for index in range(2 * len(layout.devices)):
            shape = (1, layout.heads, capacity, layout.size)
            buffer = torch.empty(shape, dtype=layout.dtype, device=layout.devices[index // 2])
            if length:
                buffer[:, :, :length].copy_(source.buffers[index][:, :, :length])
            self.buffers[index : index + 1] = [buffer]
        self.length, self.capacity = length, capacity

    def free(self) -> None:
        self.buffers, self.state, self.length, self.capacity = [], {}, 0, 0

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        start, count = self.length, key_states.shape[2]
        keys, values = self.buffers[2 * layer_idx : 2 * layer_idx + 2]
        keys.narrow(2, start, count).copy_(key_states)
        values.narrow(2, start, count).copy_(value_states)
        return keys.narrow(2, 0, start + count), values.narrow(2, 0, start + count)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length
