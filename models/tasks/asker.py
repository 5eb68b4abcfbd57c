"""Asks the questions of a scan or a search side by side, and keeps each answer in the cache so that none is asked for
twice.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..backends.base import Backend
from ..conversation import Reply, Request, Sender
from ..errors import CutOffError, UserError
from ..serving.manager import Manager
from ..utils.cache import UserCache
from .pool import Pool

Key = tuple[object, ...]


@dataclass(frozen=True)
class Question:
    key: Key  # all that the answer depends on, but for the model
    request: Request
    read: Callable[[Reply], Any]  # gives what is kept of the reply, or None if it is of no use
    done: Callable[[Any], None]  # is told what was kept


class Asker:
    def __init__(
        self,
        manager: Manager,
        backend: Backend,
        cancelled: threading.Event,
        shares_backend: bool,
        cache: UserCache,
        sender: Sender,
    ) -> None:
        self.manager, self.cache, self.cancelled = manager, cache, cancelled
        # Two servers may list different models alike, so the address counts too.
        self._fingerprint, self._address = backend.fingerprint, manager.settings.backend
        self.on_cpu = bool(backend.plan and backend.plan.on_cpu)
        self.cut_off = 0  # how many answers the time limit has cut off
        self._pool: Pool[Question] = Pool(manager, cancelled, True, shares_backend, sender)
        self.width = self._pool.width  # how many questions are under way at once

    def recall(self, key: Key) -> Any:
        return self.cache.get("answer", self._fingerprint, self._address, *key)

    def remember(self, key: Key, value: Any) -> None:
        self.cache.put(value, "answer", self._fingerprint, self._address, *key)

    def ask(self, questions: Iterable[Question]) -> None:
        """Raises the first error. What was answered before it is kept. An answer that is cut off is used only once."""
        requests = ((one, one.request) for one in questions)
        with contextlib.closing(self._pool.ask(requests)) as outcomes:
            for question, outcome in outcomes:
                if isinstance(outcome, CutOffError):
                    self.cut_off += 1
                    question.done(question.read(Reply(outcome.text_so_far, "cancelled")))
                    continue
                if isinstance(outcome, UserError):
                    raise outcome
                if outcome.fingerprint != self._fingerprint:
                    raise UserError("The model was changed meanwhile. Start again.", "unavailable")
                if (kept := question.read(outcome)) is not None:
                    self.remember(question.key, kept)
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
