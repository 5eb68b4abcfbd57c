"""How scans and batches send their many requests: side by side, at low priority, and again if the backend fails."""

import contextlib
import queue
import threading
import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from typing import Generic, TypeVar

from ..conversation import Reply, Request, Sender
from ..errors import UserError
from ..serving.answer import Answer
from ..serving.manager import Manager
from ..utils.slots import CancelledError

Tag = TypeVar("Tag")
Outcome = Reply | UserError
RETRY_PAUSES = (0.5, 2.0)  # seconds, after an error that is not the request's own doing
# Requests under way at once, unless --max-batch is given. On a CPU they share the cores, and each one's time limit runs
# meanwhile. Someone else's server has other users. Our own engine on cards takes a whole batch.
CPU_WIDTH, CPU_WIDTH_FOR_VIDEO, REMOTE_WIDTH, VLLM_WIDTH = 16, 4, 8, 64
BUSY_PAUSE, TICK = 1.0, 0.1


class SharedLock:
    """Lets requests run together, or one run alone."""

    def __init__(self) -> None:
        self._door, self._emptied, self._inside = threading.Lock(), threading.Condition(), 0

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        with self._door, self._emptied:
            self._inside += 1
        try:
            yield
        finally:
            with self._emptied:
                self._inside -= 1
                self._emptied.notify_all()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        with self._door:
            with self._emptied:
                self._emptied.wait_for(lambda: not self._inside)
            yield


class Pool(Generic[Tag]):
    def __init__(
        self,
        manager: Manager,
        cancelled: threading.Event,
        has_videos: bool,
        shares_backend: bool = False,
        sender: Sender | None = None,
    ) -> None:
        """Setting `cancelled` makes `ask` raise CancelledError. Where the backend is shared, half is left to others."""
        self.manager, self.cancelled, self.sender = manager, cancelled, sender or Sender()
        self.width = max(1, _width(manager, has_videos) // (1 + shares_backend))  # requests under way at once
        self._lock = SharedLock()

    def ask(self, requests: Iterable[tuple[Tag, Request | UserError]]) -> Generator[tuple[Tag, Outcome], None, None]:
        """Each request's outcome, as it comes.

        The next is taken only when there is room. An error is its own outcome.
        """
        ended: queue.SimpleQueue[tuple[Tag, Outcome] | BaseException | None] = queue.SimpleQueue()
        room, left = threading.Semaphore(self.width), threading.Event()
        answers: set[Answer] = set()

        def answer(tag: Tag, request: Request | UserError) -> None:
            try:
                ended.put((tag, request if isinstance(request, UserError) else self._persist(request, answers, left)))
            except BaseException as error:
                ended.put(error)

        def feed() -> None:
            """In a thread of its own, since making a request may take long while others finish."""
            try:
                with contextlib.closing(_each(requests)) as pending:
                    while room.acquire() and not left.is_set() and (one := next(pending, None)):
                        threading.Thread(target=answer, args=one, daemon=True).start()
                for _ in range(0 if left.is_set() else self.width - 1):
                    room.acquire()
                ended.put(None)
            except BaseException as error:
                ended.put(error)

        threading.Thread(target=feed, daemon=True).start()
        try:
            while not self.cancelled.is_set():
                with contextlib.suppress(queue.Empty):
                    if (item := ended.get(timeout=TICK)) is None:
                        return
                    if isinstance(item, BaseException):
                        raise item
                    yield item
                    room.release()
            raise CancelledError
        finally:
            left.set()
            room.release(self.width)
            for running in list(answers):
                running.cancel()

    def _persist(self, request: Request, answers: set[Answer], left: threading.Event) -> Outcome:
        """A full queue is waited out for as long as the time limit, and a backend that restarts gets the request again.

        The last try is made alone, so that a request which takes the backend down takes no other with it.
        """
        request = replace(request, low_priority=True, sender=self.sender)
        pauses, deadline = list(RETRY_PAUSES), time.monotonic() + self.manager.settings.time_limit
        while True:
            try:
                with self._lock.together() if pauses else self._lock.alone():
                    return self._try(request, answers, left)
            except UserError as error:
                if error.code == "busy" and time.monotonic() < deadline:
                    pause = BUSY_PAUSE
                elif error.code == "unavailable" and pauses:
                    pause = pauses.pop(0)
                else:
                    return error
            left.wait(pause)

    def _try(self, request: Request, answers: set[Answer], left: threading.Event) -> Reply:
        if left.is_set():
            raise CancelledError
        answers.add(answer := self.manager.submit(request))
        try:
            if left.is_set():  # it was set too early to cancel this answer
                raise CancelledError
            return next(event for event in answer if isinstance(event, Reply))
        finally:
            answer.cancel()
            answers.discard(answer)


def _width(manager: Manager, has_videos: bool) -> int:
    settings, plan = manager.settings, manager.backend and manager.backend.plan
    if settings.backend != "local":
        return settings.given_max_batch or (REMOTE_WIDTH if settings.is_remote else VLLM_WIDTH)
    if settings.given_max_batch or not (plan and plan.on_cpu):
        return settings.max_batch
    return CPU_WIDTH_FOR_VIDEO if has_videos else CPU_WIDTH


def _each(requests: Iterable[Tag]) -> Generator[Tag, None, None]:
    """Closing this closes `requests` too, if that is a generator."""
    yield from requests
