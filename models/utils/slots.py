"""Semaphores whose waiters are served fairly, know their place, and can give up."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from .fair_queue import FairQueue, QueueKey


class CancelledError(Exception):
    pass


@dataclass(eq=False)
class Ticket:
    queue_key: QueueKey


class Slots:
    def __init__(self, count: int) -> None:
        self._free, self._waiting, self._moved = count, FairQueue[Ticket](), threading.Condition()

    @contextlib.contextmanager
    def take(
        self, cancelled: threading.Event, waiting: Callable[[int], None] = lambda _: None, user: str = ""
    ) -> Iterator[None]:
        """Calls `waiting` with each new place in the queue, from 1."""
        ticket, reported = Ticket(QueueKey(user)), 0
        with self._moved:
            self._waiting.append(ticket)
        try:
            while (place := self._try(ticket, reported)) > 0:
                if cancelled.is_set():
                    raise CancelledError
                if place != reported:
                    waiting(reported := place)
            yield
        finally:
            with self._moved:
                self._free += ticket not in self._waiting
                self._waiting.discard(ticket)
                self._moved.notify_all()

    def _try(self, ticket: Ticket, known: int) -> int:
        """Takes a slot if one is free, and else gives the ticket's place. If that is `known`, it waits a moment."""
        with self._moved:
            if 0 < self._place(ticket) == known:
                self._moved.wait(0.1)
            if (place := self._place(ticket)) <= 0:
                self._waiting.serve(ticket)
                self._free -= 1
            return place

    def _place(self, ticket: Ticket) -> int:
        return self._waiting.in_order().index(ticket) - self._free + 1


class KeyedLock:
    """A lock for each key, such as a file or a conversation. Each lasts only while someone holds it or waits for it."""

    def __init__(self) -> None:
        self._by_key = weakref.WeakValueDictionary[Hashable, Slots]()
        self._lock = threading.Lock()

    def take(
        self, key: Hashable, cancelled: threading.Event | None = None, waiting: Callable[[int], None] = lambda _: None
    ) -> contextlib.AbstractContextManager[None]:
        with self._lock:
            slot = self._by_key.setdefault(key, Slots(1))
        return slot.take(cancelled or threading.Event(), waiting)
