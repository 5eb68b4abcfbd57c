"""The part of torch.cuda that inference code uses, answered by the simulated machine."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils._triton

from .graphs import CUDAGraph, graph_pool_handle
from .machine import Queue, Sample, machine
from .ops import CudaRules, block_of


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self.moment, self.timed, self.device = Sample(), enable_timing, None

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or current_stream()
        if self.device not in (None, stream.device):
            raise RuntimeError(f"Event device {self.device} does not match recording stream's device {stream.device}.")
        self.moment, self.device = Sample(), stream.device
        with machine.lock:
            self.moment.join(stream.queue.now)
            self.moment.join(machine.host)

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current_stream()).wait_event(self)

    def synchronize(self) -> None:
        with machine.lock:
            machine.wait(self.moment)

    def query(self) -> bool:
        self.synchronize()
        return True

    def elapsed_time(self, end: Event) -> float:
        if not (self.timed and end.timed and self.device == end.device):
            raise RuntimeError("Both events must be recorded on one device, with enable_timing=True")
        return (end.moment.time - self.moment.time) * 1000


class Stream:
    def __init__(self, device: Any = None, priority: int = 0, queue: Queue | None = None) -> None:
        self.queue = queue or Queue(machine.card(device))
        self.device = torch.device("cuda", self.queue.card.index)
        self.entered: list[Any] = []

    def __enter__(self) -> Stream:
        self.entered.append(on_stream(self))
        self.entered[-1].__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self.entered.pop().__exit__(*error)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.queue is self.queue

    def __hash__(self) -> int:
        return id(self.queue)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        with machine.lock:
            self.queue.now.join(event.moment)

    def wait_stream(self, other: Stream) -> None:
        self.wait_event(other.record_event())

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def query(self) -> bool:
        return self.record_event().query()


def current_stream(device: Any = None) -> Stream:
    return Stream(queue=machine.queue(machine.card(device)))


def set_device(device: Any) -> None:
    machine.thread.device = machine.card(device).index


def set_stream(stream: Stream) -> None:
    set_device(stream.device)
    machine.use_queue(stream.queue)


@contextlib.contextmanager
def on_device(device: Any) -> Iterator[None]:
    before = machine.card().index
    if (isinstance(device, int) and device >= 0) or str(device).startswith("cuda"):
        set_device(device)
    try:
        yield
    finally:
        set_device(before)


@contextlib.contextmanager
def on_stream(stream: Stream | None) -> Iterator[None]:
    stream = stream or current_stream()
    before = machine.queue(stream.queue.card)
    with on_device(stream.device):
        machine.use_queue(stream.queue)
        try:
            yield
        finally:
            machine.use_queue(before)


def synchronize(device: Any = None) -> None:
    for queue in machine.card(device).queues:
        Stream(queue=queue).synchronize()


def properties(device: Any = None) -> SimpleNamespace:
    card, (major, minor) = machine.card(device), machine.settings["capability"]
    return SimpleNamespace(
        name="Simulated GPU",
        total_memory=card.total,
        major=major,
        minor=minor,
        multi_processor_count=84,
        memory_clock_rate=round(machine.bandwidth(card) * 1e6 / (2 * 384 / 8)),
        memory_bus_width=384,
        uuid=f"00000000-0000-0000-0000-{card.physical:012d}",
    )


def memory_info(device: Any = None) -> tuple[int, int]:
    card = machine.card(device)
    machine.check_health()
    return max(0, machine.free(card) - (card.reserved - card.used)), card.total


def memory_stats(device: Any = None) -> dict[str, int]:
    card = machine.card(device)
    return {
        "allocated_bytes.all.current": card.used,
        "allocated_bytes.all.peak": card.peak,
        "reserved_bytes.all.current": card.reserved,
        "reserved_bytes.all.peak": max(card.peak, card.reserved),
    }


def empty_cache() -> None:
    machine.check_health()
    for card in machine.cards if machine.started else []:
        if card.reserved > card.used and card is not machine.card() and machine.is_at_work(card):
            machine.early_unmaps += 1
        card.reserved = card.used


def reset_peak(device: Any = None) -> None:
    card = machine.card(device)
    card.peak = card.used


def limit_fraction(fraction: float, device: Any = None) -> None:
    machine.card(device).fraction = fraction


def record_stream(tensor: torch.Tensor, stream: Stream) -> None:
    with torch._C.DisableTorchFunction():
        if block := block_of(tensor):
            block.recorded.add(id(stream.queue))


def device_count() -> int:
    return len(machine.cards if machine.started else machine.visible())


def is_available() -> bool:
    # These open the real driver as they load, so while they do they must see the plain CPU.
    specs = [getattr(sys.modules.get(name), "__spec__", None) for name in ("torch._dynamo", "bitsandbytes")]
    return bool(machine.open_driver()) and not any(getattr(spec, "_initializing", False) for spec in specs)


CUDA = {
    "is_available": is_available,
    "is_initialized": lambda: machine.started,
    "init": lambda: machine.cards,
    "device_count": device_count,
    "current_device": lambda: machine.card().index,
    "set_device": set_device,
    "device": on_device,
    "get_device_properties": properties,
    "get_device_name": lambda device=None: properties(device).name,
    "get_device_capability": lambda device=None: tuple(machine.settings["capability"]),
    # As in PyTorch, emulated bfloat16 counts as supported unless the caller says otherwise.
    "is_bf16_supported": lambda including_emulation=True: including_emulation or machine.settings["capability"][0] >= 8,
    "can_device_access_peer": lambda device, peer: True,  # broken machines say so too
    "mem_get_info": memory_info,
    "memory_stats": memory_stats,
    "memory_allocated": lambda device=None: machine.card(device).used,
    "memory_reserved": lambda device=None: machine.card(device).reserved,
    "max_memory_allocated": lambda device=None: machine.card(device).peak,
    "max_memory_reserved": lambda device=None: memory_stats(device)["reserved_bytes.all.peak"],
    "reset_peak_memory_stats": reset_peak,
    "set_per_process_memory_fraction": limit_fraction,
    "empty_cache": empty_cache,
    "ipc_collect": lambda: None,
    "manual_seed": lambda seed: None,
    "manual_seed_all": lambda seed: None,
    "synchronize": synchronize,
    "Stream": Stream,
    "Event": Event,
    "stream": on_stream,
    "set_stream": set_stream,
    "current_stream": current_stream,
    "default_stream": lambda device=None: Stream(queue=machine.card(device).queues[0]),
    "is_current_stream_capturing": lambda: machine.capture is not None,
    "CUDAGraph": CUDAGraph,
    "graph_pool_handle": graph_pool_handle,
}
ACCELERATOR = {  # torch.accelerator's own names for the same things
    "current_device_index": CUDA["current_device"],
    "set_device_index": set_device,
    "device_index": on_device,
    "get_memory_info": memory_info,
}


class Generator(torch.Generator):
    device = torch.device("cpu")

    def __new__(cls, device: Any = "cpu") -> Generator:
        generator = super().__new__(cls)
        generator.device = torch.device(device)
        return generator


rules: list[CudaRules] = []  # those of the thread that installed the cards, while there are cards


def remove() -> None:
    """Take the cards out. Work on the CPU is then several times as fast."""
    if rules:
        rules.pop().__exit__(None, None, None)
        if kernels := sys.modules.get(f"{__package__}.kernels"):
            kernels.remove()
        with machine.lock:
            machine.__dict__.pop("cards", None)
            machine.latched = []


def install(folder: str | Path) -> None:
    is_first = machine.folder is None
    gc.collect()
    with machine.lock:
        machine.write_report()  # the last word on the cards that these replace
        machine.power_on(Path(folder))
    if not rules:
        rules.append(CudaRules().__enter__())
    if machine.settings["triton"]:
        from . import kernels

        kernels.install()
    if not is_first:
        return
    for module in (torch.cuda, torch.cuda.memory, torch.accelerator):
        for name, value in (CUDA | ACCELERATOR).items():
            if hasattr(module, name) and (module is torch.cuda or name != "get_device_capability"):
                setattr(module, name, value)
    torch.Tensor.record_stream = record_stream
    torch.Generator = Generator
    torch.utils._triton.has_triton = lambda: bool(rules) and machine.settings["triton"]
    torch._C._host_emptyCache = lambda: None  # `torch.cuda.graph` calls it

    start_thread = threading.Thread._bootstrap_inner

    def start_thread_under_rules(thread: threading.Thread) -> None:
        with CudaRules() if rules else contextlib.nullcontext():
            start_thread(thread)

    threading.Thread._bootstrap_inner = start_thread_under_rules
    os.register_at_fork(after_in_child=machine.after_fork)
    atexit.register(machine.write_report)
