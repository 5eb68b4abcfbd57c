"""Runs batches of frames through the vision tower and its copies."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..families.base import Batch, Family
from .features import Features
from .loading.loader import Tower
from .transfer import Pending, activate, fetch, put


class VisionEncoder:
    def __init__(self, family: Family, towers: list[Tower], dtype: str) -> None:
        self.family, self.towers, self.can_overflow = family, towers, dtype == "float16"
        self._in_turn = itertools.cycle(towers)

    def encode(self, batch: Batch, features: Features, first_tower_only: bool) -> Callable[[], object]:
        """Adds a piece to `features`. Returns what waits for it, and in float16 makes it again if it overflowed."""
        tower, index = self.towers[0] if first_tower_only else next(self._in_turn), len(features.pieces)
        features.pieces.append(self.run(tower, batch))
        if not self.can_overflow:
            return features.pieces[index].on_host

        @functools.cache
        def check() -> None:
            if not features.pieces[index].on_host().isfinite().all():
                with _in_float32(tower):
                    features.pieces[index], features.overflowed = self.run(tower, batch), True

        return check

    def run(self, tower: Tower, batch: Batch) -> Pending:
        activate(tower.device)
        return fetch(self.family.encode(tower.modules, batch, functools.partial(put, device=tower.device)))


@contextlib.contextmanager
def _in_float32(tower: Tower) -> Iterator[None]:
    """Each module's weights are widened only while it runs, so that the tower is never held twice."""

    def widen(weights: dict[str, nn.Parameter], module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        for name, weight in weights.items():
            setattr(module, name, nn.Parameter(weight.float(), requires_grad=False))
        return tuple(arg.float() if isinstance(arg, Tensor) and arg.is_floating_point() else arg for arg in args)

    def restore(weights: dict[str, nn.Parameter], module: nn.Module, *_: Any) -> None:
        for name, weight in weights.items():
            setattr(module, name, weight)

    with contextlib.ExitStack() as hooks:
        for module in (m for part in tower.modules.values() if isinstance(part, nn.Module) for m in part.modules()):
            weights = dict(module.named_parameters(recurse=False))
            if weights and all(weight.dtype == torch.float16 for weight in weights.values()):
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(widen, weights)))
                hooks.enter_context(module.register_forward_hook(functools.partial(restore, weights), always_call=True))
        yield
