"""Admits requests, holds them until a backend can take them, and keeps their time limits."""

import contextlib
import functools
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from .. import limits
from ..backends.base import Backend, most_requests
from ..backends.run import recording
from ..conversation import Attachment, Progress, Request, Sender
from ..errors import UserError, queue_full, unavailable
from ..media.source import Media
from ..notes import Note, Text, two_sentences
from ..results import Reply
from ..settings import Settings
from ..utils.fair_queue import FairQueue
from ..utils.slots import CancelledError
from .answer import Answer, UsageTimer
from .media import MediaService
from .prefetches import Prefetches

TICK = 0.1
STUCK_SECONDS = 0.5  # without a first token, after which a request is taken to be in another server's queue
SHUTTING_DOWN = Text("The server is shutting down.")
log = logging.getLogger("shardchat")


class Admission:
    """The supervisor tells it which backend to use. A request that comes while there is none waits."""

    def __init__(self, settings: Settings, media: MediaService, wake: Callable[[], None]) -> None:
        """`wake` tells the supervisor that there is something to do."""
        self.settings, self._media, self._wake = settings, media, wake
        self.observers: list[Callable[[Answer, Reply | UserError], None]] = []
        self.refusal_of: Callable[[Sender], str] = lambda _: ""  # why a sender may no longer ask, if so
        self.is_locked = False  # whether the configured longest answer holds for a model that thinks too
        self.draining = False
        self.last_used = time.monotonic()
        self.running: set[Answer] = set()
        self._ready = FairQueue[Answer]()  # those that wait for nothing but the backend
        self._preparing: set[Answer] = set()  # those whose files are still being probed or listened to
        self._prefetches = Prefetches(lambda: self.answers)
        self._backend: Backend | None = None
        self._notes: list[Note] = []  # for every reply
        self._refusal, self._progress = "", Progress("start")  # while there is no backend
        self._admitted: list[object] = []  # see `admitting`
        self._timer = UsageTimer()
        self._dispatching = threading.Lock()  # taken before an answer's lock, which is taken before the one below
        self._lock = threading.Lock()

    @property
    def waiting(self) -> list[Answer]:
        with self._lock:
            return [*self._preparing, *self._ready]

    @property
    def answers(self) -> list[Answer]:
        """The requests that are running or waiting."""
        with self._lock:
            return [*self.running, *self._preparing, *self._ready]

    def open(self, backend: Backend, notes: list[Note]) -> None:
        with self._lock:
            self._backend, self._notes, self._refusal = backend, notes, ""
            self._timer.prefill_may_wait = self.settings.backend != "local"
        self.tick()

    def hold(self, progress: Progress) -> None:
        """Hands over nothing more, and tells those who wait what they are waiting for."""
        with self._lock:
            self._backend, self._progress, self._refusal = None, progress, ""
        self._prefetches.cancel_all()
        for answer in self.waiting:
            answer.put(progress)

    def refuse(self, reason: str, from_now_on: bool) -> None:
        """Ends those that are waiting."""
        with self._lock:
            self._refusal = reason if from_now_on else self._refusal
        for answer in self.waiting:
            answer.put(UserError(reason, "unavailable"))

    def drain(self, seconds: float) -> None:
        """Refuses new requests, and gives those that it has so long to finish."""
        self.draining, deadline = True, time.monotonic() + seconds
        self._prefetches.cancel_all()
        try:
            while (self.answers or self._admitted) and time.monotonic() < deadline:
                time.sleep(TICK)
        finally:
            self._admitted.clear()
            for answer in self.answers:
                answer.put(UserError(SHUTTING_DOWN, "unavailable"))

    @contextlib.contextmanager
    def admitting(self) -> Iterator[Callable[["Admission", Request], Answer]]:
        """Gives any model's `submit` for work that has begun. `drain` waits for that work, and lets it ask."""
        ticket = object()
        if not self.draining:
            self._admitted.append(ticket)
        try:
            yield lambda admission, request: admission.submit(request, ticket in self._admitted)
        finally:
            with contextlib.suppress(ValueError):
                self._admitted.remove(ticket)

    def prefetch(self, request: Request) -> Answer | None:
        """Starts a prefetch if a model is ready. It has no place in the queue, and never has a model loaded."""
        self.check(request)
        answer = Answer(request, self._ended, self._timer)
        with self._lock:
            if not (backend := self._backend) or backend.failure or self.draining:
                return None
            self._prefetches.running.add(answer)
        threading.Thread(target=self._begin_prefetch, args=(answer, backend), daemon=True).start()
        return answer

    def _begin_prefetch(self, answer: Answer, backend: Backend) -> None:
        self._prefetches.give_way(answer)
        try:
            answer.request = self._media.prepare(answer.request, answer.ended, self._prefetches.reporter(answer))
        except UserError as error:
            answer.put(error)
        else:
            self._hand_over(answer, backend)

    def submit(self, request: Request, is_admitted: bool = False, prefetch: Answer | None = None) -> Answer:
        """A request whose `prefetch` is still under way waits for that, so that no work is done twice."""
        answer = Answer(request, self._ended, self._timer)
        has_files = self._media.has_files(request)
        try:
            self.check(request)
            if refusal := self.refusal_of(request.sender):
                raise UserError(refusal, "forbidden")
            with self._lock:
                if refusal := SHUTTING_DOWN if self.draining and not is_admitted else self._refusal:
                    raise UserError(refusal, "unavailable")
                if self._ready.has_no_room_for(answer, self.running | self._preparing, most_requests(self.settings)):
                    raise queue_full(self.settings.max_queue)
                if has_files:
                    self._preparing.add(answer)
                else:
                    self._ready.append(answer)
        except UserError as error:
            answer.put(error)
            return answer
        if self._backend is None:
            answer.put(self._progress)
        if has_files:
            threading.Thread(target=self._prepare, args=(answer, prefetch), daemon=True).start()
        self._dispatch()
        self._wake()
        return answer

    def check(self, request: Request) -> None:
        """Refuses what is past a limit."""
        characters = sum(len(message.text) + len(message.reasoning) for message in request.with_system())
        if characters > limits.TEXT_CHARACTERS:
            refusal = Text(
                "The prompt is {count} characters long, and the limit is {limit}.",
                count=characters,
                limit=limits.TEXT_CHARACTERS,
            )
            if context := self._backend and self._backend.context:
                refusal = two_sentences(refusal, Text("The context holds {context} tokens.", context=context))
            raise UserError(refusal, "context_length_exceeded")
        if len(request.messages) > limits.MESSAGES:
            raise UserError(
                "The conversation has {count} messages, and the limit is {limit}.",
                count=len(request.messages),
                limit=limits.MESSAGES,
            )
        self.check_count(len(request.attachments))

    def check_count(self, attachments: int) -> None:
        if attachments > (most := self.settings.max_attachments):
            raise UserError(
                "The conversation has {count} attachments, and {@max_attachments} is {most}.",
                count=attachments,
                most=most,
            )

    def tick(self) -> None:
        for answer in (*self.running.copy(), *self._prefetches.running.copy()):
            answer.keep_deadline()
        self._dispatch()

    def _prepare(self, answer: Answer, prefetch: Answer | None) -> None:
        """Reads a request's files in a thread of its own, while the model may still be loading."""
        if prefetch:
            self._prefetches.join(answer, prefetch, self._backend)
        try:
            answer.request = self._media.prepare(answer.request, answer.ended, answer.put)
        except UserError as error:
            return answer.put(error)
        with self._lock:
            if answer in self._preparing:
                self._preparing.remove(answer)
                self._enqueue(answer)
        if self._backend is None:
            answer.put(self._progress)
        return self._dispatch()

    def _enqueue(self, answer: Answer) -> None:
        """A request that comes late keeps its place among its sender's."""
        self._ready.append(answer)
        self._ready.sort(key=lambda one: one.asked_at)

    def _dispatch(self) -> None:
        with self._dispatching:
            with self._lock:
                if (backend := self._backend) is None or backend.failure:
                    return
                send, take_back = self._decide()
                for answer in send:
                    self._ready.serve(answer)
                self.running.update(send)
            for answer in send:
                self._hand_over(answer, backend)
            for answer in filter(Answer.take_back, take_back):
                with self._lock:
                    if answer in self.running:
                        self.running.remove(answer)
                        self._enqueue(answer)
            with self._lock:
                moved = list(self._ready.new_places())
            for answer, place in moved:
                answer.put(Progress("queue", place))

    def _decide(self) -> tuple[list[Answer], list[Answer]]:
        """Chooses which to hand to the backend, and which to take back. Our own engine has a fair queue of its own.

        Another server answers in the order of arrival, and its batch may be unknown or too large for its KV cache. So
        if one user is left waiting there, the requests of busier users that have not begun are taken back.
        """
        waiting = list(self._ready.in_order())
        if self.settings.backend == "local":
            return waiting, []
        sent = sorted(self.running, key=lambda one: one.asked_at)
        lengths = Counter(one.queue_key for one in (*sent, *waiting))
        now, unbegun = time.monotonic(), [one for one in sent if not one.has_begun]
        stuck = [one for one in unbegun if one.stage == "prompt" and now - one.stage_since > STUCK_SECONDS]
        shortest = min(((one.queue_key.low_priority, lengths[one.queue_key]) for one in stuck), default=None)
        ranks, firsts, in_the_way = Counter(one.queue_key for one in sent if one.has_begun), set(), set()
        for one in (*unbegun, *waiting):
            if shortest and (one.queue_key.low_priority, ranks[one.queue_key]) >= shortest and one.queue_key in firsts:
                in_the_way.add(one)
            firsts.add(one.queue_key)  # a user's first may be in the middle of a long prompt, and always goes on
            ranks[one.queue_key] += 1
        room = max(0, most_requests(self.settings) - self.settings.max_queue - len(sent))
        send = [one for one in waiting if one not in in_the_way][:room]
        return send, [one for one in unbegun if one in in_the_way and one.stage == "prompt"]

    def _hand_over(self, answer: Answer, backend: Backend) -> None:
        try:
            answer.model = backend.identity
            answer.notes = self._notes
            submit = recording(backend, not self.is_locked)
            answer.hand_to(submit, functools.partial(self._score, answer), self.settings.time_limit)
        except Exception as error:
            log.exception("A request could not be handed to the backend")
            answer.put(unavailable(error))

    def _score(self, answer: Answer, files: dict[int, Attachment]) -> list[Media]:
        """Serves as a request's scorer. A prefetch ends here if its question will choose the frames or the pages."""
        request = answer.request
        report = self._prefetches.reporter(answer) if request.is_prefetch else answer.put
        scored, notes = self._media.score(request, files, answer.ended, report)
        answer.request = replace(request, notes=(*request.notes, *notes))
        needs_question = request.generation.sampling == "question" or any(one.source.page_count for one in scored)
        if request.is_prefetch and needs_question:
            answer.take_back()
            answer.put(Reply())
            raise unavailable(CancelledError())  # which only ends the backend's wait
        return scored

    def _ended(self, answer: Answer, outcome: Reply | UserError) -> None:
        with self._lock:
            for holder in (self.running, self._preparing, self._ready):
                holder.discard(answer)
            self._prefetches.remove(answer)
            self.last_used = time.monotonic()
        if self._ready:
            self._wake()
        for observer in self.observers:
            try:
                observer(answer, outcome)
            except Exception:
                log.exception("A finished request could not be recorded")
