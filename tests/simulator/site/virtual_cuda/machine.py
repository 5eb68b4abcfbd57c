"""The simulated hardware: cards with finite memory, streams with an order and a clock."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch

COUNTERS = ("races", "early_frees", "early_unmaps", "out_of_memory", "peer_copies", "host_syncs")
COUNTERS += ("launches", "graph_kernels", "bytes_moved", "bytes_from_host")
BANDWIDTH = 768  # GB/s, of a card that is given none. On such a card a kernel takes the CPU time that it took here
LAUNCH_QUEUE = 1024  # the kernels that a card holds before the host has to wait
LOOKUPS = {"embedding", "index_select", "gather", "__getitem__"}  # these read no more than they write


@dataclass
class Sample:
    """A point in the run: how much of each stream's work lies before it, and when."""

    seen: dict[int, int] = field(default_factory=dict)
    time: float = 0.0

    def join(self, other: Sample) -> None:
        for stream, step in other.seen.items():
            if step > self.seen.get(stream, 0):
                self.seen[stream] = step
        self.time = max(self.time, other.time)

    def follows(self, stream: int, step: int) -> bool:
        return self.seen.get(stream, 0) >= step


@dataclass(eq=False)
class Card:
    index: int  # as this process numbers it
    physical: int  # as nvidia-smi would
    total: int
    fraction: float = 1.0
    used: int = 0
    reserved: int = 0  # what PyTorch's allocator keeps until empty_cache
    peak: int = 0  # since reset_peak_memory_stats
    peak_ever: int = 0
    work_seconds: float = 0.0
    free_at: float = 0.0
    finish_times: deque[float] = field(default_factory=deque)  # of the kernels in its launch queue
    queues: list[Queue] = field(default_factory=list)
    pools: WeakValueDictionary[int, Pool] = field(default_factory=WeakValueDictionary)


class Queue:
    """The work order of one stream."""

    def __init__(self, card: Card) -> None:
        self.card, self.now = card, Sample()
        card.queues.append(self)


class Pool:
    """The memory of some graphs. It grows to the most that their captures had in use at once, and stays so."""

    def __init__(self, card: Card) -> None:
        self.card, self.size, self.in_use = card, 0, 0
        self.contents: list[torch.UntypedStorage] = []

    def allocate(self, size: int) -> None:
        if (more := self.in_use + size - self.size) > 0:
            machine.allocate(self.card, more)
            self.size += more
        self.in_use += size

    def __del__(self) -> None:
        self.card.used -= self.size


class Block:
    """One allocation. It hangs on a tensor's storage and is freed with it."""

    def __init__(self, queue: Queue, size: int, pool: Pool | None = None) -> None:
        self.size = 0
        self.card, self.home, self.pool = queue.card, queue, pool
        # Even unwritten, it may be memory that its stream's earlier work is still using.
        self.written = (id(queue), queue.now.seen.get(id(queue), 0))
        self.reads: dict[int, int] = {}
        self.recorded: set[int] = set()
        rounded = -(-size // 512) * 512
        pool.allocate(rounded) if pool else machine.allocate(self.card, rounded)
        self.size = rounded

    def __del__(self) -> None:
        if self.pool:
            self.pool.in_use -= self.size
            return
        self.card.used -= self.size
        if machine is None or self.card not in machine.__dict__.get("cards", ()):  # of a machine that is gone
            return
        for stream, step in [*self.reads.items(), self.written]:
            safe = stream in self.recorded or self.home.now.follows(stream, step)
            if not safe and not machine.host.follows(stream, step):
                machine.early_frees += 1


class Machine:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.folder: Path | None = None

    def power_on(self, folder: Path) -> None:
        """Start afresh, with the cards that `folder` describes."""
        if self.folder is None:
            threading.Thread(target=self._keep_reporting, daemon=True).start()
        self.folder = folder
        self.__dict__.pop("cards", None)
        self.host = Sample()
        self.thread = threading.local()
        self.__dict__.update(dict.fromkeys(COUNTERS, 0))
        self.fault = ""
        self.forked = False
        self.latched: list[int] | None = None
        self._settings: dict[str, Any] = {}
        self._read_at = float("-inf")

    @property
    def settings(self) -> dict[str, Any]:
        """rig.json, reread while running so that a test can take memory away or inject a fault."""
        if time.monotonic() - self._read_at > 0.05:
            self._read_at = time.monotonic()
            with contextlib.suppress(json.JSONDecodeError, FileNotFoundError):  # being rewritten, or cleared away
                self._settings = json.loads(Path(self.folder, "rig.json").read_text())
        return self._settings

    @property
    def started(self) -> bool:
        return "cards" in self.__dict__

    @property
    def capture(self) -> Any:
        """The graph that this thread is capturing."""
        return self.thread.__dict__.get("capture")

    def visible(self) -> list[int]:
        if self.latched is not None:
            return self.latched
        count = len(self.settings["total"])
        chosen: list[int] = []
        for word in os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(","):
            word = word.removeprefix("GPU-00000000-0000-0000-0000-")
            if not word.strip().isdigit() or int(word) >= count:
                break
            chosen.append(int(word))
        return chosen

    def open_driver(self) -> list[int]:
        """As with CUDA, a later CUDA_VISIBLE_DEVICES changes nothing, and a forked child is shut out."""
        self.latched = self.visible()
        return self.latched

    def after_fork(self) -> None:
        self.lock, self.forked = threading.RLock(), self.latched is not None

    @functools.cached_property
    def cards(self) -> list[Card]:
        self.faults_at_start = self.settings["faults"]
        self.launch_queue = int(LAUNCH_QUEUE * float(os.environ.get("CUDA_SCALE_LAUNCH_QUEUES", "1x").rstrip("x")))
        cards = [Card(i, p, self.settings["total"][p]) for i, p in enumerate(self.open_driver())]
        for card in cards:
            Queue(card)
        return cards

    def card(self, device: Any = None) -> Card:
        if self.forked:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess. Use the 'spawn' start method")
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        index = getattr(self.thread, "device", 0) if index is None else index
        if not 0 <= index < len(self.cards):
            raise RuntimeError("CUDA error: invalid device ordinal")
        return self.cards[index]

    def queue(self, card: Card) -> Queue:
        return self.thread.__dict__.get(f"queue{card.index}") or card.queues[0]

    def use_queue(self, queue: Queue) -> None:
        setattr(self.thread, f"queue{queue.card.index}", queue)

    def bandwidth(self, card: Card) -> float:
        return self.settings["bandwidth"][card.physical] or BANDWIDTH

    def free(self, card: Card) -> int:
        return max(0, card.total - self.settings["busy"][card.physical] - card.used)

    def allocate(self, card: Card, size: int) -> None:
        if size > self.free(card) or card.used + size > card.total * card.fraction:
            self.out_of_memory += 1
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size / 2**20:.2f} MiB. GPU {card.index} has a total "
                f"capacity of {card.total / 2**20:.2f} MiB of which {self.free(card) / 2**20:.2f} MiB is free."
            )
        card.used += size
        card.reserved = max(card.reserved, card.used)
        card.peak, card.peak_ever = max(card.peak, card.used), max(card.peak_ever, card.used)

    def check_health(self) -> None:
        if self.started and self.settings["faults"] > self.faults_at_start:
            self.fault = "an illegal memory access was encountered"
        if self.fault:
            raise torch.AcceleratorError(f"CUDA error: {self.fault}")

    def launch(self, queue: Queue, name: str, reads: list[Block], writes: list[Block], seconds: float) -> None:
        """Put one kernel on a stream, refusing it if another stream could still be at its memory."""
        self.check_health()
        self.launches += 1
        now, me = queue.now, id(queue)
        if seconds and len(queue.card.finish_times) >= self.launch_queue:
            self.host.time = max(self.host.time, queue.card.finish_times.popleft())
        now.join(self.host)
        earlier = [block.written for block in reads + writes]
        earlier += [read for block in writes for read in block.reads.items()]
        if not all(now.follows(*use) for use in earlier):
            self.races += 1
            raise RuntimeError(f"stream race: {name} on cuda:{queue.card.index} did not wait for another stream")
        step = now.seen[me] = now.seen.get(me, 0) + 1
        for block in reads:
            block.reads[me] = step
        for block in writes:
            block.written, block.reads = (me, step), {}
        if seconds := seconds * BANDWIDTH / self.bandwidth(queue.card):
            now.time = queue.card.free_at = max(now.time, queue.card.free_at) + seconds
            queue.card.work_seconds += seconds
            queue.card.finish_times.append(now.time)

    def is_at_work(self, card: Card) -> bool:
        """Whether the card has been given work that the host has not waited for."""
        return any(not self.host.follows(id(queue), queue.now.seen.get(id(queue), 0)) for queue in card.queues)

    def count_bytes(self, name: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        """A PyTorch kernel touches each number of its operands once. One that is broadcast is there only once."""
        for tensor in [*outputs, *(outputs if name in LOOKUPS else inputs)]:
            sizes = (
                size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
            )
            self.bytes_moved += tensor.element_size() * math.prod(sizes)

    def wait(self, moment: Sample) -> None:
        self.check_health()
        if self.capture:
            self.capture.refuse("a wait by the host")
        self.host_syncs += 1
        self.host.join(moment)

    def report(self) -> dict[str, Any]:
        return {
            "cards": {
                card.physical: {"used": card.used, "peak": card.peak_ever, "work_seconds": card.work_seconds}
                for card in self.cards
            },
            "elapsed_seconds": max((card.free_at for card in self.cards), default=0.0),
            **{name: getattr(self, name) for name in COUNTERS},
        }

    def write_report(self) -> None:
        with self.lock, contextlib.suppress(FileNotFoundError):  # at exit, a temporary folder may be gone
            if self.started and not self.forked:
                draft = Path(self.folder, f".{os.getpid()}")
                draft.write_text(json.dumps(self.report(), indent=1))
                draft.replace(draft.with_name(f"report-{os.getpid()}.json"))

    def _keep_reporting(self) -> None:
        while True:
            time.sleep(0.25)
            self.write_report()


machine = Machine()
