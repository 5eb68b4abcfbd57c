"""What a scan and a search share: they run in a thread of their own, and tell of their progress until they end."""

import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Generic, TypeVar

from ..conversation import Progress, Sender
from ..errors import unavailable
from ..serving.manager import Manager
from ..utils.scratch import Scratch
from .pace import StagePaces, TaskProgress

Result = TypeVar("Result")


class Task(ABC, Generic[Result]):
    """Iterate over it once."""

    def __init__(self, manager: Manager, sender: Sender | None) -> None:
        self.manager, self.sender = manager, sender or Sender()
        self._cancelled = threading.Event()
        self._events: queue.SimpleQueue[TaskProgress | Result | BaseException | None] = queue.SimpleQueue()
        self._cache = manager.cache.of(self.sender.user, self.sender.scope)
        self._paces = StagePaces()

    @abstractmethod
    def _run(self, folder: Path) -> None:
        """`folder` is for files that last as long as the task."""

    @property
    def cache_notes(self) -> list[str]:
        """The notes on stored work that was found damaged while this task ran."""
        return self._cache.notes

    def cancel(self) -> None:
        """From any thread. The loop then raises CancelledError."""
        self._cancelled.set()

    def __iter__(self) -> Iterator[TaskProgress | Result]:
        return self.events()

    def events(self) -> Generator[TaskProgress | Result, None, None]:
        """Closing it stops the task."""
        (thread := threading.Thread(target=self._work, daemon=True)).start()
        try:
            while (event := self._events.get()) is not None:
                if isinstance(event, BaseException):
                    raise unavailable(event) if isinstance(event, OSError) else event
                yield event
        finally:
            self.cancel()
            thread.join()

    def _work(self) -> None:
        try:
            with Scratch() as folder:
                self._run(folder)
            self._events.put(None)
        except BaseException as error:
            self._events.put(error)

    def _report(self, progress: Progress) -> None:
        """Passes on the progress of a step such as listening, with the time that is left."""
        self._events.put(self._paces.at(progress))
