"""What a scan and a search share: they run in a thread of their own, and tell of their progress until they end."""

import contextlib
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Generic, TypeVar

from ..conversation import Progress, Sender
from ..errors import unavailable
from ..serving.manager import Manager
from ..utils.cache import UserCache
from ..utils.scratch import Scratch
from .asker import Asker
from .pace import StagePaces, TaskProgress

Result = TypeVar("Result")


class Task(ABC, Generic[Result]):
    """A task is run once, by `finish` or by a loop over its events."""

    def __init__(self, manager: Manager, sender: Sender | None) -> None:
        self.manager = manager
        self.sender = sender or Sender()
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
        """Any thread may cancel the task, whose loop then raises CancelledError."""
        self._cancelled.set()

    def __iter__(self) -> Iterator[TaskProgress | Result]:
        return self.events()

    def events(self) -> Generator[TaskProgress | Result, None, None]:
        """Closing it stops the task."""
        thread = threading.Thread(target=self._work, daemon=True)
        thread.start()
        try:
            while (event := self._events.get()) is not None:
                if isinstance(event, BaseException):
                    raise unavailable(event) if isinstance(event, OSError) else event
                yield event
        finally:
            self.cancel()
            thread.join()

    def finish(self, report: Callable[[TaskProgress], None], keep: Callable[[Result], None] = lambda _: None) -> None:
        """Runs the task to its end. `report` is given its progress, and `keep` each of its results."""
        with contextlib.closing(self.events()) as events:
            for event in events:
                if isinstance(event, TaskProgress):
                    report(event)
                else:
                    keep(event)

    def _asker_when_ready(
        self, shares_backend: bool, answers: UserCache | None = None, outwaits_failure: bool = False
    ) -> Asker:
        """Waits for the model. Its answers are remembered in `answers`, or else in the sender's cache."""
        backend = self.manager.wait_until_ready(self._cancelled, self._report, outwaits_failure)
        return Asker(self.manager, backend, self._cancelled, shares_backend, answers or self._cache, self.sender)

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
