"""Sends a task's many requests side by side, at low priority, and remembers the answers so that none is asked twice."""

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ..backends.base import Backend
from ..conversation import Request, Sender
from ..errors import CutOffError, UserError
from ..results import Reply
from ..serving.answer import Answer
from ..serving.manager import Manager
from ..utils.cache import UserCache
from ..utils.slots import CancelledError

Tag = TypeVar("Tag")
Known = TypeVar("Known")
Key = tuple[object, ...]
Outcome = Reply | UserError
RETRY_PAUSES = (0.5, 2.0)  # seconds, after an error that is not the request's own doing
BUSY_PAUSE = 1.0
TICK = 0.1
# Requests under way at once, unless --max-batch is given. Our own engine on cards takes a whole batch.
CPU_WIDTH = 16  # they share the cores, and each one's time limit runs meanwhile
CPU_WIDTH_FOR_VIDEO = 4
REMOTE_WIDTH = 8  # someone else's server has other users
VLLM_WIDTH = 64


class SharedLock:
    """Lets requests run together, or one run alone."""

    def __init__(self) -> None:
        self._entry = threading.Lock()
        self._emptied = threading.Condition()
        self._inside = 0

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        with self._entry, self._emptied:
            self._inside += 1
        try:
            yield
        finally:
            with self._emptied:
                self._inside -= 1
                self._emptied.notify_all()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        with self._entry:
            with self._emptied:
                self._emptied.wait_for(lambda: not self._inside)
            yield


class Pool:
    """Keeps `width` requests under way, and sends one again if the backend fails."""

    def __init__(
        self,
        manager: Manager,
        cancelled: threading.Event,
        has_videos: bool,
        shares_backend: bool = False,
        sender: Sender | None = None,
    ) -> None:
        """Setting `cancelled` raises CancelledError in `send`. Where the backend is shared, half is left to others."""
        self.manager = manager
        self.cancelled = cancelled
        self.sender = sender or Sender()
        self.width = _width(manager, has_videos)
        if shares_backend:
            self.width = max(1, self.width // 2)
        self._lock = SharedLock()

    def send(
        self, requests: Iterable[tuple[Tag, Request | Known]]
    ) -> Generator[tuple[Tag, Outcome | Known], None, None]:
        """Gives each request's outcome as it comes. Whatever is not a Request is its own outcome.

        `requests` is read in another thread, since making one may take long, and only as far as there is room.
        """
        ended: queue.SimpleQueue[tuple[Tag, Outcome | Known] | BaseException | None] = queue.SimpleQueue()
        width = self.width
        room = threading.Semaphore(width)
        stopped = threading.Event()
        running: set[Answer] = set()

        def answer(tag: Tag, request: Request) -> None:
            try:
                ended.put((tag, self._retry(request, running, stopped)))
            except BaseException as error:
                ended.put(error)

        def feed() -> None:
            try:
                with contextlib.closing(_each(requests)) as pending:
                    while room.acquire() and not stopped.is_set() and (one := next(pending, None)):
                        tag, request = one
                        if isinstance(request, Request):
                            threading.Thread(target=answer, args=(tag, request), daemon=True).start()
                        else:
                            ended.put((tag, request))
                for _ in range(0 if stopped.is_set() else width - 1):
                    room.acquire()
                ended.put(None)
            except BaseException as error:
                ended.put(error)

        threading.Thread(target=feed, daemon=True).start()
        try:
            while not self.cancelled.is_set():
                try:
                    event = ended.get(timeout=TICK)
                except queue.Empty:
                    continue
                if event is None:
                    return
                if isinstance(event, BaseException):
                    raise event
                yield event
                room.release()
            raise CancelledError
        finally:
            stopped.set()
            room.release(width)
            for unfinished in list(running):
                unfinished.cancel()

    def _retry(self, request: Request, running: set[Answer], stopped: threading.Event) -> Outcome:
        """A full queue is waited out for as long as the time limit, and a backend that restarts gets the request again.

        The last try is made alone, so that a request which takes the backend down takes no other with it.
        """
        request = replace(request, low_priority=True, sender=self.sender)
        pauses = list(RETRY_PAUSES)
        deadline = time.monotonic() + self.manager.settings.time_limit
        while True:
            try:
                with self._lock.together() if pauses else self._lock.alone():
                    return self._try(request, running, stopped)
            except UserError as error:
                if error.code == "busy" and time.monotonic() < deadline:
                    pause = BUSY_PAUSE
                elif error.code == "unavailable" and pauses:
                    pause = pauses.pop(0)
                else:
                    return error
            stopped.wait(pause)

    def _try(self, request: Request, running: set[Answer], stopped: threading.Event) -> Reply:
        if stopped.is_set():
            raise CancelledError
        answer = self.manager.submit(request)
        running.add(answer)
        try:
            if stopped.is_set():  # it was set too early to cancel this answer
                raise CancelledError
            return next(event for event in answer if isinstance(event, Reply))
        finally:
            answer.cancel()
            running.discard(answer)


@dataclass(frozen=True)
class Question:
    key: Key  # all that the answer depends on, but for the model
    request: Request | Callable[[], Request]  # a function is called only if no answer is remembered
    read: Callable[[Reply], Any]  # gives what is kept of the reply, or None if it is of no use
    done: Callable[[Any], None]  # is told what was kept


class Asker(Pool):
    """Remembers answers about footage in a user's cache, by the model's fingerprint and the question's key."""

    def __init__(
        self,
        manager: Manager,
        backend: Backend,
        cancelled: threading.Event,
        shares_backend: bool,
        cache: UserCache,
        sender: Sender,
    ) -> None:
        super().__init__(manager, cancelled, has_videos=True, shares_backend=shares_backend, sender=sender)
        self.backend = backend
        self.cache = cache
        self.on_cpu = bool(backend.plan and backend.plan.on_cpu)
        self.cut_off = 0  # how many answers the time limit has cut off
        self._fingerprint = backend.fingerprint
        self._address = manager.settings.backend  # two servers may list different models alike

    def recall(self, key: Key) -> Any:
        return self.cache.get("answer", self._fingerprint, self._address, *key)

    def remember(self, key: Key, value: Any) -> None:
        self.cache.put(value, "answer", self._fingerprint, self._address, *key)

    def ask(self, questions: Iterable[Question]) -> None:
        """Calls each question's `done` in this thread, and sends only those whose answers are not remembered.

        It raises the first error. What was answered before that is kept. An answer that is cut off is used only once.
        """
        with contextlib.closing(self.send(self._requests(questions))) as outcomes:
            for question, outcome in outcomes:
                question.done(self._keep(question, outcome))

    def _requests(self, questions: Iterable[Question]) -> Iterator[tuple[Question, Any]]:
        with contextlib.closing(_each(questions)) as pending:
            for question in pending:
                kept = self.recall(question.key)
                if kept is not None:
                    yield question, kept
                else:
                    yield question, question.request() if callable(question.request) else question.request

    def _keep(self, question: Question, outcome: Any) -> Any:
        if isinstance(outcome, CutOffError):
            self.cut_off += 1
            return question.read(Reply(text=outcome.text_so_far, finish_reason="cancelled"))
        if isinstance(outcome, UserError):
            raise outcome
        if not isinstance(outcome, Reply):  # it was remembered
            return outcome
        if outcome.fingerprint != self._fingerprint:
            raise UserError("The model was changed meanwhile. Start again.", "unavailable")
        kept = question.read(outcome)
        if kept is not None:
            self.remember(question.key, kept)
        return kept

    def answers(self, asked: Sequence[tuple[Key, Request]], read: Callable[[Reply], Any]) -> list[Any]:
        """Asks a few requests, each with its key, and returns what is kept of their replies, in their order."""
        found: list[Any] = [None] * len(asked)
        self.ask(
            Question(key, request, read, functools.partial(found.__setitem__, number))
            for number, (key, request) in enumerate(asked)
        )
        return found


def _width(manager: Manager, has_videos: bool) -> int:
    settings = manager.settings
    plan = manager.backend and manager.backend.plan
    if settings.backend != "local":
        return settings.given_max_batch or (REMOTE_WIDTH if settings.is_remote else VLLM_WIDTH)
    if settings.given_max_batch or not (plan and plan.on_cpu):
        return settings.max_batch
    return CPU_WIDTH_FOR_VIDEO if has_videos else CPU_WIDTH


def _each(values: Iterable[Tag]) -> Generator[Tag, None, None]:
    """Closing this closes `values` too, if that is a generator."""
    yield from values
