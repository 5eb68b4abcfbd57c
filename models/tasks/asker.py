"""Asks a scan's questions side by side, and keeps each answer in the cache so that none is asked for twice."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..conversation import Reply, Request, Sender
from ..errors import UserError
from ..manager import Manager
from ..utils.cache import Cache
from .pool import Pool

SIDE_BY_SIDE, SIDE_BY_SIDE_ON_CPU = 16, 4  # on a CPU a request's time limit runs out while it shares the cores
Key = tuple[object, ...]
DECIDE_THE_MODEL = {"backend", "revision", "base_model", "language_model", "quantize", "dtype"}


@dataclass(frozen=True)
class Question:
    key: Key  # all that the answer depends on, but for the model
    request: Request
    read: Callable[[Reply], Any]  # gives what is kept of the reply, or None if it is of no use
    done: Callable[[Any], None]  # is told what was kept


class Asker:
    def __init__(
        self, manager: Manager, cancelled: threading.Event, shares_backend: bool, cache: Cache, sender: Sender
    ) -> None:
        """Where others use the backend too, half of its batch is left to them."""
        self.manager, self.model, self.plan = manager, _model(manager), manager.backend and manager.backend.plan
        self.cache, self.sender = cache, sender
        self.cancelled = cancelled
        self.on_cpu = bool(self.plan and self.plan.on_cpu)
        width = min(SIDE_BY_SIDE_ON_CPU if self.on_cpu else SIDE_BY_SIDE, manager.settings.max_batch)
        self._pool: Pool[Question] = Pool(manager, width // 2 if shares_backend else width, cancelled)

    def recall(self, key: Key) -> Any:
        return self.cache.get(self.model, *key)

    def ask(self, questions: Iterable[Question]) -> None:
        """Raises the first error. What was answered before it is kept."""
        requests = ((one, replace(one.request, sender=self.sender)) for one in questions)
        with contextlib.closing(self._pool.ask(requests)) as outcomes:
            for question, outcome in outcomes:
                if _model(self.manager) != self.model:
                    raise UserError("The model was changed during the scan. Start the scan again.", "unavailable")
                if isinstance(outcome, UserError):
                    raise outcome
                if (kept := question.read(outcome)) is not None:
                    self.cache.put(kept, self.model, *question.key)
                question.done(kept)

    def answers(self, asked: Sequence[tuple[Key, Request]], read: Callable[[Reply], Any]) -> Iterator[Any]:
        """For a few requests with their keys, in their order."""
        found = {n: kept for n, (key, _) in enumerate(asked) if (kept := self.recall(key)) is not None}
        self.ask(
            [
                Question(key, request, read, functools.partial(found.__setitem__, n))
                for n, (key, request) in enumerate(asked)
                if n not in found
            ]
        )
        return (found[n] for n in range(len(asked)))


def _model(manager: Manager) -> list[object]:
    """A folder's model is another one once it has been trained further."""
    folder, written = Path(manager.model).expanduser(), 0.0
    with contextlib.suppress(OSError, ValueError):
        written = max(file.stat().st_mtime for file in folder.glob("*.safetensors"))
    return ["answer", manager.model, written, manager.settings.model_dump(include=DECIDE_THE_MODEL)]
