"""CUDA graphs: a capture records kernels and runs none, and a replay runs them on the same memory for one launch."""

from __future__ import annotations

import itertools
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .machine import Block, Card, Pool, machine

graph_pool_handle = itertools.count(1).__next__


def alias(tensor: Tensor) -> Tensor:
    """The same bytes through a bare address, which keeps nothing alive and belongs to no card."""
    storage = tensor.untyped_storage()
    bare = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(bare, tensor.storage_offset(), tensor.shape, tensor.stride())


class CUDAGraph:
    def __init__(self) -> None:
        if not machine.settings["graphs"]:
            raise RuntimeError("CUDA error: operation not supported")
        self.kernels: list[tuple[Callable[..., Any], Any, Any, list[tuple[int, Tensor]]]] = []
        self.reads: list[weakref.ref[Block]] = []  # of memory from outside the pool
        self.writes: list[weakref.ref[Block]] = []
        self.state = "empty"

    def capture_begin(self, pool: int | None = None, capture_error_mode: str = "global", **_: Any) -> None:
        card = machine.card()
        self.queue = machine.queue(card)
        if self.queue is card.queues[0]:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self.memory = card.pools.setdefault(pool or graph_pool_handle(), Pool(card))
        self.state, machine.thread.capture = "capturing", self

    def capture_end(self) -> None:
        machine.thread.capture = None
        if self.state != "capturing":
            raise torch.AcceleratorError("CUDA error: operation failed due to a previous error during capture")
        self.state = "ready"

    def refuse(self, what: str) -> None:
        self.state = "invalidated"
        raise torch.AcceleratorError(f"CUDA error: operation not permitted when stream is capturing ({what})")

    def allocate(self, like: Tensor) -> Tensor:
        """A kernel's output, which holds zeros until the first replay."""
        self.memory.contents.append(like.untyped_storage().fill_(0))
        output = alias(like)
        output.untyped_storage().block = Block(self.queue, like.untyped_storage().nbytes(), self.memory)
        return output

    def record(
        self, card: Card, func: Callable[..., Any], call: Any, outputs: list[tuple[int, Tensor]], changed: list[Tensor]
    ) -> None:
        """`call` is the arguments and the keywords. Each output comes with its place among the results."""
        if machine.queue(card) is not self.queue:
            self.refuse(f"a kernel on another stream, of cuda:{card.index}")

        def address(tensor: Tensor) -> Tensor:
            if (block := getattr(tensor.untyped_storage(), "block", None)) is None:
                return tensor.clone()  # a value on the host is part of the graph
            if block.pool is None:
                (self.writes if any(tensor is one for one in changed) else self.reads).append(weakref.ref(block))
            return alias(tensor)

        args, kwargs = tree_map_only(Tensor, address, call)
        self.kernels.append((func, args, kwargs, [(place, alias(output)) for place, output in outputs]))

    def replay(self) -> None:
        if self.state != "ready":
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        with machine.lock, torch._C.DisableTorchFunction(), torch.inference_mode():
            reads, writes = ([block() for block in blocks] for blocks in (self.reads, self.writes))
            if None in reads or None in writes:
                machine.fault = "an illegal memory access was encountered"
            machine.check_health()
            start = time.thread_time()
            for func, args, kwargs, outputs in self.kernels:
                result = func(*args, **kwargs)
                results = [result] if isinstance(result, Tensor) else tree_leaves(result)
                for place, output in outputs:
                    output.copy_(results[place])
                if not hasattr(func, "is_triton"):  # which counts what it touches as it runs
                    inputs = [one for one in tree_leaves((args, kwargs)) if isinstance(one, Tensor)]
                    machine.count_bytes(getattr(func, "__name__", ""), inputs, [output for _, output in outputs])
            machine.launch(machine.queue(self.queue.card), "a graph", reads, writes, time.thread_time() - start)
            machine.graph_kernels += len(self.kernels)
