"""Runs batches of frames through the vision tower and its copies."""

import contextlib
import functools
import math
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
        self._issued = [0] * len(towers)  # the batches that each has had since they were all idle
        self._order = list(range(len(towers)))  # in which towers of equal claim get a batch

    @property
    def width(self) -> int:
        """How many batches must be in flight for every tower to be busy."""
        speeds = [tower.speed for tower in self.towers]
        return math.ceil(sum(speeds) / min(speeds)) if speeds else 0

    def note_idle(self) -> None:
        """The next batch then goes to one of the fastest cards, so that a single picture never waits for a slow one."""
        self._issued = [0] * len(self.towers)

    def _next_tower(self) -> Tower:
        """The one that would finish first. So the frames are shared in proportion to the cards' speeds."""
        chosen = min(self._order, key=lambda number: (self._issued[number] + 1) / self.towers[number].speed)
        self._issued[chosen] += 1
        self._order.append(self._order.pop(self._order.index(chosen)))
        return self.towers[chosen]

    def encode(self, jobs: list[tuple[Batch, Features]], first_tower_only: bool) -> list[Callable[[], object]]:
        """Adds a piece to each job's features, in one pass.

        Returns what waits for each piece, and in float16 makes it again if it overflowed.
        """
        tower = self.towers[0] if first_tower_only else self._next_tower()
        pieces, waits = self.run(tower, *(batch for batch, _ in jobs)), list[Callable[[], object]]()
        for (batch, features), piece in zip(jobs, pieces, strict=True):
            check = functools.partial(self._check, tower, batch, features, len(features.pieces))
            waits.append(functools.cache(check) if self.can_overflow else piece.on_host)
            features.pieces.append(piece)
        return waits

    def _check(self, tower: Tower, batch: Batch, features: Features, index: int) -> None:
        if not features.pieces[index].on_host().isfinite().all():
            with _in_float32(tower):
                [features.pieces[index]], features.overflowed = self.run(tower, batch), True

    def run(self, tower: Tower, *batches: Batch) -> list[Pending]:
        """Each batch's features go to memory of their own, since they are kept and deleted apart."""
        activate(tower.device)
        put_there = functools.partial(put, device=tower.device)
        if len(batches) == 1:
            return [fetch(self.family.encode(tower.modules, batches[0], put_there))]
        joined = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
        counts = [self.family.batch_tokens(batch) or 0 for batch in batches]
        pieces = self.family.encode(tower.modules, joined, put_there).split(counts)
        return [fetch(piece if piece.is_cuda else piece.clone()) for piece in pieces]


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
