"""Routes the copies that a model's own code makes between cards through `Transfers`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..transfer import Transfers, activate, replaced, tensors_in

CONVERSIONS = {"to", "cuda", "type_as", "tensor", "as_tensor", "asarray"}
WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ior__", "__iand__"}


class DeviceGuard(TorchFunctionMode):
    """Hooks reach only a module's arguments. This sees every operation: a `.to` in an outer forward, keys that a later
    layer shares, a bare parameter. Operands that lie on different cards are brought to one.
    """

    def __init__(self, transfers: Transfers, with_host: bool) -> None:
        super().__init__()
        self.transfers, self.with_host = transfers, with_host  # whether part of the model runs on the CPU
        self._copying = False
        self._copies: Any = WeakIdKeyDictionary()
        transfers.recorder = self

    def enter(self, device: torch.device, tensors: list[Tensor]) -> list[Tensor]:
        """A guarded module's arguments. One that every layer takes, such as a mask, crosses once unless it changes."""
        arrived = []
        for tensor in tensors:
            if tensor.device != device:
                copies, key = self._copies.setdefault(tensor, {}), (device, tensor._version)
                if key not in copies:
                    copies[key] = self._copy(tensor, device)
                tensor = copies[key]
            arrived.append(tensor)
        activate(device)
        return arrived

    def _copy(self, tensor: Tensor, target: torch.device) -> Tensor:
        """The source's card waits too, since the model may go on to write to the original."""
        if (source := tensor.device) == target:
            return tensor
        self._copying = True
        try:
            pending = self.transfers.start(tensor, target)
            pending.await_on(source)
            return pending.await_on(target)
        finally:
            self._copying = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if self._copying or name == "__get__":
            return func(*args, **kwargs)
        if name in CONVERSIONS:
            named = [*args[1:], *kwargs.values()]
            if name == "cuda":
                named.append("cuda")
            if args and isinstance(args[0], Tensor) and (target := _card_in(named)) and args[0].is_cuda:
                args = (self._copy(args[0], target), *args[1:])
        elif len(tensors := tensors_in([args, *kwargs.values()])) > 1 and (target := self._meeting(name, tensors)):
            arrived = (self._copy(t, target) if t.is_cuda or self.with_host else t for t in tensors)
            args, kwargs = replaced(args, arrived), {key: replaced(value, arrived) for key, value in kwargs.items()}
        return func(*args, **kwargs)

    def _meeting(self, name: str, tensors: list[Tensor]) -> torch.device | None:
        """Chooses the device at which operands meet: that of the one written to, or else that of the largest."""
        placed = [tensor for tensor in tensors if tensor.is_cuda or (self.with_host and tensor.dim())]
        if len({tensor.device for tensor in placed}) < 2:
            return None
        writes = name in WRITES or (name.endswith("_") and not name.endswith("__"))
        return (tensors[0] if writes else max(placed, key=Tensor.numel)).device


def _card_in(arguments: list[Any]) -> torch.device | None:
    """The card that a conversion's arguments name, if any."""
    for value in arguments:
        if isinstance(value, Tensor | str | torch.device) or type(value) is int:
            device = value.device if isinstance(value, Tensor) else torch.device(value)
            if device.type == "cuda":
                return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
    return None
