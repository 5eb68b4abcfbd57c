"""The decode step as CUDA graphs, captured from the untouched model.

A graph cannot span cards, and fixes every length. So the step is captured piecewise: a graph ends wherever the
data changes cards, and wherever a sequence's cache is used other than by a kernel, and at offloaded
experts. Those parts run eagerly between the replays. A batch is padded to the next captured size, and all the graphs of
a card share one memory pool.

Groups of requests that overlap across the cards replay the same graphs. That is safe because a card runs its pieces in
the order of their steps, and does not begin one until the output of the one before has been copied away.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .attention import is_verifying
from .decode import DecodeBatch, StepHooks
from .kv_cache import Layout, State
from .transfer import Transfers

if TYPE_CHECKING:
    from .kernels.attention import BatchedAttention

Forward = Callable[[Tensor, StepHooks], Tensor]  # from `DecodeBatch.begin` to hidden states


def batch_sizes(max_batch: int) -> list[int]:
    """The largest first, so that the others fit in the memory that it leaves."""
    return [max_batch, *(1 << power for power in reversed(range((max_batch - 1).bit_length())))]


def draft_sizes(drafts: int) -> list[int]:
    """The rows of the steps that verify up to so many drafted tokens, the most first."""
    return batch_sizes(1 + drafts)[:-1]


class AttentionBuffers:
    """The buffers in which every graph of one card leaves its queries, keys and values, and finds the result."""

    def __init__(self, layout: Layout, heads: int, rows: int, device: torch.device) -> None:
        self.inputs = torch.zeros(rows, heads + 2 * layout.heads, 1, layout.size, dtype=layout.dtype, device=device)
        query, key, value = self.inputs.split([heads, layout.heads, layout.heads], dim=1)
        query = query.view(rows, layout.heads, -1, layout.size)
        self.output = torch.zeros(query.shape, dtype=layout.dtype, device=device)
        self.queries, self.keys, self.values = query.split(1), key.split(1), value.split(1)

    def attend(self, module: Any, scale: float | None, batch: DecodeBatch) -> None:
        rows = len(batch.rows)
        batch.attend(module, scale, self.queries[:rows], self.keys[:rows], self.values[:rows], self.output)


@dataclass
class CapturedStep:
    pieces: list[Callable[[DecodeBatch], object]] = field(default_factory=list)
    hidden: Tensor = field(default_factory=lambda: torch.empty(0))


class DecodeGraphs:
    def __init__(self, layout: Layout, heads: int, max_batch: int, entry: torch.device, transfers: Transfers) -> None:
        self.transfers = transfers
        self.inputs = torch.zeros(max_batch, 2, dtype=torch.long, device=entry)
        self.buffers = {
            device: AttentionBuffers(layout, heads, max_batch, device) for device in set(layout.devices.values())
        }
        self.states = {device: layout.new_state(device, max_batch) for device in set(layout.recurrent.values())}
        self.streams = functools.cache(torch.cuda.Stream)
        self.pool = torch.cuda.graph_pool_handle()  # each card's allocator keeps its own under this name
        self.steps: dict[int, CapturedStep] = {}  # by their rows
        self.verifying_steps: dict[int, CapturedStep] = {}

    def capture(self, size: int, forward: Forward, batched: "BatchedAttention | None") -> None:
        self.transfers.recorder = capture = Capture(self, size, batched)
        try:
            capture.begin(self.inputs.device)
            capture.step.hidden = forward(self.inputs[:size], capture)
            capture.end()
        finally:
            self.transfers.recorder = None
            with contextlib.suppress(RuntimeError):  # the error that stopped the capture says more
                capture.end()
        self._steps_in_use[size] = capture.step

    @property
    def _steps_in_use(self) -> dict[int, CapturedStep]:
        return self.verifying_steps if is_verifying() else self.steps

    def replay(self, batch: DecodeBatch) -> Tensor:
        """The hidden states, in memory that the next replay overwrites."""
        rows, steps = len(batch.rows), self._steps_in_use
        step = steps[min(size for size in steps if size >= rows)]
        self.inputs[:rows].copy_(batch.begin().pin_memory(), non_blocking=True)
        for piece in step.pieces:
            piece(batch)
        return step.hidden[:rows]


class Capture:
    """Cuts one forward pass into pieces as it runs."""

    def __init__(self, graphs: DecodeGraphs, rows: int, batched: "BatchedAttention | None") -> None:
        self.graphs, self.rows, self.batched, self.step = graphs, rows, batched, CapturedStep()
        self.graph: torch.cuda.CUDAGraph | None = None
        self.copies: dict[tuple[int, torch.device], Tensor] = {}

    def begin(self, device: torch.device) -> None:
        self.device, graph = device, torch.cuda.CUDAGraph()
        torch.cuda.set_device(device)
        torch.cuda.set_stream(self.graphs.streams(device))
        self.graph = graph
        graph.capture_begin(pool=self.graphs.pool, capture_error_mode="thread_local")

    def end(self) -> None:
        if graph := self.graph:
            self.graph = None
            try:
                graph.capture_end()
            finally:
                torch.cuda.set_stream(torch.cuda.default_stream(self.device))
            self.step.pieces.append(lambda _: graph.replay())

    def attention(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if self.batched:
            return self.batched.attention(module, query, key, value, scale)
        (rows, heads, _, size), buffers = query.shape, self.graphs.buffers[self.device]
        torch.cat([query, key, value], dim=1, out=buffers.inputs[:rows])
        self.run_eagerly(functools.partial(buffers.attend, module, scale))
        return buffers.output[:rows].view(rows, 1, heads, size)

    def load_state(self, layer: int) -> State:
        buffers = self.graphs.states[self.device]
        self.run_eagerly(lambda batch: batch.load_state(layer, out=buffers))
        return buffers[0][: self.rows], buffers[1][: self.rows]

    def store_state(self, layer: int, state: State) -> None:
        buffers = self.graphs.states[self.device]
        buffers[1][: self.rows].copy_(state[1])
        if is_verifying():  # else the convolution's inputs were changed where they lie
            buffers[0][: self.rows].copy_(state[0])
        self.run_eagerly(lambda batch: batch.store_state(layer, buffers))

    def run_eagerly(self, piece: Callable[[DecodeBatch], object]) -> None:
        self.end()
        self.step.pieces.append(piece)
        self.begin(self.device)

    def enter(self, device: torch.device, tensors: list[Tensor]) -> list[Tensor]:
        """Called as a module is about to run on `device`. Gives its inputs there."""
        crossing = {id(t): t for t in tensors if t.device != device and (id(t), device) not in self.copies}
        if crossing or device != self.device:
            self.end()
            for source in crossing.values():  # the piece keeps the source alive, so no later tensor gets its id
                self.copies[id(source), device] = copy = torch.zeros(source.shape, dtype=source.dtype, device=device)
                self.step.pieces.append(functools.partial(_cross, self.graphs.transfers, source, copy))
            self.begin(device)
        return [self.copies.get((id(tensor), device), tensor) for tensor in tensors]


def _cross(transfers: Transfers, source: Tensor, copy: Tensor, _: DecodeBatch) -> None:
    copy.copy_(transfers.start_from_buffer(source, copy.device).await_on(copy.device))
