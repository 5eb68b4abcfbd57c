"""One sequence's keys and values, and any recurrent states. Each layer's are on its card, and are written in place."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ..families.draft_head import BACKLOG
from ..families.recurrent import StateShapes

State = tuple[Tensor, Tensor]  # a recurrent layer's: its convolution's last inputs, and the state itself


@dataclass(frozen=True)
class Layout:
    devices: dict[int, torch.device]  # of each layer that keeps keys and values
    heads: int
    size: int
    dtype: torch.dtype
    recurrent: dict[int, torch.device] = field(default_factory=dict)  # of each layer that keeps a state
    state_shapes: StateShapes = ((), ())
    draft_head: tuple[torch.device, int] | None = None  # its device, and the width of a hidden state

    def new_state(self, device: torch.device, rows: int = 1) -> State:
        """Zeros, which stand for no tokens yet."""
        inputs, state = ((rows, *shape) for shape in self.state_shapes)
        return torch.zeros(inputs, dtype=self.dtype, device=device), torch.zeros(
            state, dtype=torch.float32, device=device
        )


class StateCache(Cache):
    """The part of transformers' cache that is for undoing tokens, which never happens here."""

    def __init__(self) -> None:
        super().__init__(layers=[])

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        pass


class KVCache(StateCache):
    """`length` moves only once a whole step has been issued, so a step that fails halfway leaves no keys behind.

    A recurrent state cannot be cut back. A cache that has one can go on only from its end, or from its snapshot.
    """

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout
        self.free()

    def free(self) -> None:
        self.buffers: dict[int, Tensor] = {}  # a layer's keys at twice its number, and then its values
        self.states: dict[int, State] = {}
        self.snapshot: dict[int, State] = {}  # never written again, so caches may share it
        self.head: HeadCache | None = None
        self.length = self.capacity = self.snapshot_length = 0

    def resumable(self, tokens: int) -> int:
        """The most of its first so many tokens from which a sequence can go on."""
        if not self.layout.recurrent or tokens == self.length:
            return tokens
        return self.snapshot_length if self.snapshot_length <= tokens else 0

    def resize(self, capacity: int) -> None:
        self.fill_from(self, self.length, capacity)

    def fill_from(self, source: "KVCache | None", length: int, capacity: int) -> None:
        """`length` must be resumable in the source. One buffer at a time, so that a cache is never held twice."""
        layout = self.layout
        for index in (2 * layer + half for layer in layout.devices for half in (0, 1)):
            # A token's heads lie together in memory, so that one kernel can write a whole batch's new tokens.
            shape = (1, capacity, layout.heads, layout.size)
            buffer = torch.empty(shape, dtype=layout.dtype, device=layout.devices[index // 2]).transpose(1, 2)
            if source is not None and length:
                buffer[:, :, :length].copy_(source.buffers[index][:, :, :length])
            self.buffers[index] = buffer
        if source is None or not length:
            self.snapshot, self.snapshot_length = {}, 0
            for layer, device in layout.recurrent.items():
                self.states[layer] = layout.new_state(device)
        elif source is not self or length != self.length:
            self.snapshot, self.snapshot_length = source.snapshot, source.snapshot_length
            for layer, (inputs, state) in (source.states if length == source.length else source.snapshot).items():
                self.states[layer] = inputs.clone(), state.clone()
        if layout.draft_head:
            self.head = self.head or HeadCache(layout, *layout.draft_head)
            self.head.fill_from(source, length, capacity)
        self.length, self.capacity = length, capacity

    def with_states(self, states: dict[int, State]) -> "KVCache":
        """A view of the same keys and values, with other recurrent states."""
        view = copy.copy(self)
        view.states = states
        return view

    def take_snapshot(self, length: int) -> None:
        self.snapshot, self.snapshot_length = {}, 0  # the old one's memory is needed
        self.snapshot = {layer: (inputs.clone(), state.clone()) for layer, (inputs, state) in self.states.items()}
        self.snapshot_length = length
        if self.head:
            self.head.snapshot = self.head.hidden[0].clone()

    def span(self, layer: int, start: int, end: int) -> tuple[Tensor, Tensor]:
        """Views of some tokens' keys and values: [1, heads, tokens, size]."""
        keys, values = self.buffers[2 * layer], self.buffers[2 * layer + 1]
        return keys.narrow(2, start, end - start), values.narrow(2, start, end - start)

    # What transformers' layers call during a prefill.

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        end = self.length + key_states.shape[2]
        keys, values = self.span(layer_idx, self.length, end)
        keys.copy_(key_states)
        values.copy_(value_states)
        return self.span(layer_idx, 0, end)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor:
        return self.states[layer_idx][0]

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor:
        return self.states[layer_idx][1]

    def update_conv_state(self, inputs: Tensor, layer_idx: int, *_: Any, **__: Any) -> Tensor:
        last = self.states[layer_idx][0]
        joined = torch.cat([last, inputs], dim=-1)
        last.copy_(joined[..., -last.shape[-1] :])
        return joined

    def update_recurrent_state(self, state: Tensor, layer_idx: int, *_: Any, **__: Any) -> Tensor:
        return self.states[layer_idx][1].copy_(state)


class HeadCache:
    """What the draft head keeps of a sequence. Its entries may end a few tokens before the model's do."""

    def __init__(self, layout: Layout, device: torch.device, width: int) -> None:
        self.keys = KVCache(Layout({0: device}, layout.heads, layout.size, layout.dtype))
        # The model's hidden states: that of the last token that has an entry here, and those of the tokens since.
        self.hidden = torch.zeros(BACKLOG, width, dtype=layout.dtype, device=device)
        self.snapshot: Tensor | None = None  # the hidden state of the last token in the model's snapshot

    def fill_from(self, source: KVCache | None, length: int, capacity: int) -> None:
        """`length` is that of the source, or of its snapshot."""
        if source is None or source.head is None or not length:
            self.keys.fill_from(None, 0, capacity)
            return
        other = source.head
        if length != source.length:
            assert other.snapshot is not None
            self.hidden[0].copy_(other.snapshot)
        elif other is not self:
            self.hidden.copy_(other.hidden)
        self.snapshot = other.snapshot
        self.keys.fill_from(other.keys, min(length, other.keys.length), capacity)


@dataclass
class Row:
    """One sequence's token in a decode step."""

    token: int
    position: int
    cache: KVCache
    index: int  # where the token's keys and values go
    start: int = 0  # where self-attention starts. An encoder-decoder model keeps its cross-attention's keys before it
    bias: Tensor | None = None  # added to the scores of self-attention: [1, heads, 1, keys]
