"""A decode step's batch: one token of each sequence, which attends to that sequence's own cache.

Everything else in a layer treats the rows alike, and runs once for all of them. Attention reads each cache where it
lies, so caches may have any lengths, and nothing is padded or gathered. Without the kernels, it goes row by row.

In a step that verifies a draft, the rows are consecutive tokens of one sequence instead. They share its keys and
values, which are read once, and each row leaves a recurrent state of its own, so that any of them can be the last.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .attention import is_verifying, with_sdpa
from .kv_cache import Row, State, StateCache

if TYPE_CHECKING:
    from .kernels.attention import BatchedAttention


class StepHooks(Protocol):
    """The parts of a decode step that touch the sequences' caches. A capture of CUDA graphs breaks at each."""

    def attention(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor: ...

    def load_state(self, layer: int) -> State: ...

    def store_state(self, layer: int, state: State) -> None: ...


class BatchStates(StateCache):
    """What a model with recurrent layers gets as its cache in a decode step: the rows' states, as one batch."""

    def __init__(self, hooks: StepHooks) -> None:
        super().__init__()
        self.hooks = hooks

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor:
        """A layer calls this first, then changes its convolution's inputs in place, and last updates the state."""
        self._inputs, state = self.hooks.load_state(layer_idx)
        return state

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor:
        return self._inputs

    def update_recurrent_state(self, state: Tensor, layer_idx: int, *_: Any, **__: Any) -> Tensor:
        self.hooks.store_state(layer_idx, (self._inputs, state))
        return state


@dataclass
class DecodeBatch:
    rows: list[Row]
    send: Callable[[Tensor, torch.device], Tensor]
    batched: "BatchedAttention | None" = None

    def begin(self) -> Tensor:
        """Called before each run of the step. Gives [rows, 2] on the host: each row's token and position."""
        if self.batched:
            self.batched.tables.fill(self.rows)
        return torch.tensor([(row.token, row.position) for row in self.rows])

    def load_state(self, layer: int, out: State | None = None) -> State:
        rows = self.rows[:1] if is_verifying() else self.rows
        inputs, state = (
            torch.cat([row.cache.states[layer][part] for row in rows], out=out and out[part][: len(rows)])
            for part in (0, 1)
        )
        return inputs, state

    def store_state(self, layer: int, state: State) -> None:
        for part, rows in enumerate(state):
            torch._foreach_copy_([row.cache.states[layer][part] for row in self.rows], rows[: len(self.rows)].split(1))

    def attention(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """[rows, heads, 1, size] in, and [rows, 1, heads, size] out."""
        if self.batched:
            return self.batched.attention(module, query, key, value, scale)
        rows, heads, _, size = query.shape
        queries = query.reshape(rows, key.shape[1], -1, size).split(1)
        return self.attend(module, scale, queries, key.split(1), value.split(1)).reshape(rows, 1, heads, size)

    def attend(
        self,
        module: Any,
        scale: float | None,
        queries: tuple[Tensor, ...],
        keys: tuple[Tensor, ...],
        values: tuple[Tensor, ...],
        out: Tensor | None = None,
    ) -> Tensor:
        """The heads that share keys are the rows of one query: [1, KV heads, group, size]."""
        layer, outputs = module.layer_idx, []
        if module.is_causal:
            slots = [slot for row in self.rows for slot in row.cache.span(layer, row.index, row.index + 1)]
            torch._foreach_copy_(slots, [new for pair in zip(keys, values, strict=True) for new in pair])
        if is_verifying():
            together = torch.cat(queries)
            cached = self.rows[0].cache.span(layer, self.rows[0].start, self.rows[-1].index + 1)
            output, _ = with_sdpa(module, together.flatten(1, 2).transpose(0, 1)[None], *cached, scaling=scale)
            output = output.reshape(together.shape)
            return output if out is None else out[: len(output)].copy_(output)
        for row, query in zip(self.rows, queries, strict=True):
            if module.is_causal:
                cached = row.cache.span(layer, row.start, row.index + 1)
                bias = None if row.bias is None else self.send(row.bias, query.device)
            else:
                cached, bias = row.cache.span(layer, 0, row.start), None
            outputs.append(scaled_dot_product_attention(query, *cached, attn_mask=bias, scale=scale))
        return torch.cat(outputs) if out is None else torch.cat(outputs, out=out[: len(outputs)])
