"""Gives the manager many requests side by side, so that its backend can batch them."""

import contextlib
import queue
import threading
from collections.abc import Generator, Iterable
from typing import Generic, TypeVar

from ..answer import Answer
from ..backends.base import most_requests
from ..conversation import Reply, Request
from ..errors import UserError
from ..manager import Manager
from ..utils.slots import CancelledError

Tag = TypeVar("Tag")
Outcome = Reply | UserError
RETRY_PAUSES = (0.5, 2.0)  # seconds, after an error that is not the request's own doing
BUSY_PAUSE, TICK = 1.0, 0.1


class Pool(Generic[Tag]):
    def __init__(self, manager: Manager, width: int, cancelled: threading.Event) -> None:
        """At most `width` requests are under way at once. Setting `cancelled` makes `ask` raise CancelledError."""
        settings = manager.settings
        self.manager, self.cancelled = manager, cancelled
        self.width = max(1, min(width, most_requests(settings) - settings.max_queue))

    def ask(self, requests: Iterable[tuple[Tag, Request]]) -> Generator[tuple[Tag, Outcome], None, None]:
        """Each request's outcome, as it comes. The next request is taken only when there is room for it."""
        ended: queue.SimpleQueue[tuple[Tag, Outcome] | BaseException | None] = queue.SimpleQueue()
        room, left = threading.Semaphore(self.width), threading.Event()
        answers: set[Answer] = set()

        def answer(tag: Tag, request: Request) -> None:
            try:
                ended.put((tag, self._persist(request, answers, left)))
            except BaseException as error:
                ended.put(error)

        def feed() -> None:
            """In a thread of its own, since making a request may take long while others finish."""
            try:
                with contextlib.closing(one for one in requests) as pending:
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
        """A full queue is waited out, and a backend that restarts gets the request again."""
        pauses = list(RETRY_PAUSES)
        while True:
            answers.add(answer := self.manager.submit(request))
            try:
                if left.is_set():
                    raise CancelledError
                return next(event for event in answer if isinstance(event, Reply))
            except UserError as error:
                if error.code != "busy" and not (error.code == "unavailable" and pauses):
                    return error
                if left.wait(BUSY_PAUSE if error.code == "busy" else pauses.pop(0)):
                    raise CancelledError from None
            finally:
                answer.cancel()
                answers.discard(answer)
