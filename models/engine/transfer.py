"""Every byte that crosses between devices goes through here, and never makes the host wait for a card."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

CPU = torch.device("cpu")


def put(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a tensor from the host to a card, without waiting."""
    return tensor if device == CPU else tensor.pin_memory().to(device, non_blocking=True)


def activate(device: torch.device) -> None:
    """Triton and some extensions launch on the thread's current card, wherever their tensors are."""
    if device != CPU:
        torch.cuda.set_device(device)


def mark(device: torch.device) -> Any:
    """An event that follows all the work given to a device so far; None on the CPU, whose work is done."""
    return None if device == CPU else torch.cuda.current_stream(device).record_event()


@dataclass
class Pending:
    """A tensor that is on its way. It may be used once `arrived` has been waited for."""

    tensor: Tensor
    arrived: Any

    def on_host(self) -> Tensor:
        if self.arrived is not None:
            self.arrived.synchronize()
        return self.tensor

    def await_on(self, device: torch.device) -> Tensor:
        """Has `device` wait for it, not the host."""
        if device == CPU:
            return self.on_host()
        if self.arrived is not None:
            torch.cuda.current_stream(device).wait_event(self.arrived)
        return self.tensor


def fetch(tensor: Tensor) -> Pending:
    """Starts to copy a tensor from a card to the host."""
    if not tensor.is_cuda:
        return Pending(tensor, None)
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    return Pending(host.copy_(tensor, non_blocking=True), mark(tensor.device))


class Recorder(Protocol):
    """Brings a guarded module its inputs in place of `send`, as a capture of CUDA graphs must."""

    def enter(self, device: torch.device, tensors: list[Tensor]) -> list[Tensor]: ...


class Transfers:
    """Copies from card to card.

    Such a copy fences the current streams of both cards. Each link therefore has a stream of its own at either end,
    and the sender's compute stream goes straight on to its next piece of work.
    """

    def __init__(self, through_host: bool = False) -> None:
        self.through_host = through_host
        self.recorder: Recorder | None = None
        self._streams: dict[tuple[torch.device, torch.device], tuple[Any, Any]] = {}
        self._copies: Any = WeakIdKeyDictionary()  # a copy lives as long as its original

    def start(self, tensor: Tensor, target: torch.device) -> Pending:
        source = tensor.device
        if source in (target, CPU):
            return Pending(tensor if source == target else put(tensor, target), None)
        if target == CPU:
            return fetch(tensor)
        if (source, target) not in self._streams:
            self._streams[source, target] = torch.cuda.Stream(source), torch.cuda.Stream(target)
        outgoing, incoming = self._streams[source, target]
        outgoing.wait_stream(torch.cuda.current_stream(source))
        tensor.record_stream(outgoing)
        with torch.cuda.stream(outgoing), torch.cuda.stream(incoming):
            if self.through_host:
                tensor = fetch(tensor).await_on(target)
            copy = tensor.to(target, non_blocking=True)
        copy.record_stream(torch.cuda.current_stream(target))
        return Pending(copy, incoming.record_event())

    def start_from_buffer(self, tensor: Tensor, target: torch.device) -> Pending:
        """`start`, for memory that the next step writes again. Its card goes on only once the copy has been made."""
        pending = self.start(tensor, target)
        if tensor.is_cuda:
            pending.await_on(tensor.device)
        return pending

    def send(self, tensor: Tensor, target: torch.device) -> Tensor:
        """The tensor on `target`, ready for use there. It crosses once, so it must not be written again."""
        if tensor.device == target:
            return tensor
        copies = self._copies.setdefault(tensor, {})
        if target not in copies:
            copies[target] = self.start(tensor, target).await_on(target)
        return copies[target]

    def bring(self, tensor: Tensor, target: torch.device) -> Tensor:
        """`send`, for work that follows on `target` outside a guarded module."""
        activate(target)
        return self.send(tensor, target)

    def guard(self, module: nn.Module, device: torch.device) -> None:
        """Have a module's inputs brought to its device, and that device made the current one."""

        def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
            movable = {key: value for key, value in kwargs.items() if key != "cu_seqlens"}  # read on the host
            tensors = tensors_in([args, *movable.values()])
            if self.recorder:
                arrived = iter(self.recorder.enter(device, tensors))
            else:
                arrived = iter([self.send(tensor, device) for tensor in tensors])
                activate(device)
            return replaced(args, arrived), kwargs | {key: replaced(value, arrived) for key, value in movable.items()}

        module.register_forward_pre_hook(hook, with_kwargs=True)

    def carries(self, route: list[torch.device], size: int) -> bool:
        """Whether fresh random bytes come through a route unchanged. Old data could be what a failed copy left."""
        sent = torch.randint(1, 256, (size,), dtype=torch.uint8, generator=_fresh_generator())
        tensor = put(sent, route[0])
        for device in route[1:]:
            tensor = self.send(tensor, device)
        return torch.equal(fetch(tensor).on_host(), sent)


def tensors_in(value: Any) -> list[Tensor]:
    if type(value) in (tuple, list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def replaced(value: Any, tensors: Iterator[Tensor]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(replaced(item, tensors) for item in value)
    return next(tensors) if isinstance(value, Tensor) else value


def _fresh_generator() -> torch.Generator:
    generator = torch.Generator()
    generator.seed()
    return generator


def broken_route(
    transfers: Transfers, devices: list[torch.device], size: int, name: Callable[[torch.device], str]
) -> str:
    """The first route that corrupts data, or "". Some machines fail only along a chain, so that is tried too."""
    for route in [*map(list, itertools.permutations(devices, 2)), [*devices, devices[0]]]:
        if not transfers.carries(route, size):
            return " -> ".join(map(name, route))
    return ""
