"""Owns the current backend: loads it, switches it, restarts it, and tells the truth about its state."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Literal

from .. import limits
from ..backends.base import Backend, most_requests
from ..backends.local import LocalBackend
from ..backends.run import describe, recording
from ..conversation import Attachment, Progress, Reply, Request, Sender, Transcript
from ..errors import UserError, gist, queue_full, unavailable
from ..hardware import gpus
from ..hardware.cards import Card
from ..media.loader import MediaLoader, Report
from ..placement.plan import Plan
from ..settings import Generation, Settings
from ..speech.prompt import add_transcripts
from ..speech.transcriber import Transcriber
from ..utils.cache import Cache, UserCache
from ..utils.fair_queue import is_full
from ..utils.i18n import Text, two_sentences
from ..utils.slots import CancelledError
from .admission import Admission
from .answer import Answer
from .degradations import degradations
from .usage_timer import UsageTimer

State = Literal["loading", "ready", "switching", "restarting", "unresponsive", "unloaded", "failed"]
MakeBackend = Callable[[Settings], Backend]
TICK, IDLE_TICK = 0.1, 1.0
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 30.0  # between restarts, doubling
STEADY_SECONDS = 60  # up this long, or having answered, a backend starts its pauses afresh
CONTEXT_IF_UNKNOWN = 4096
SHUTTING_DOWN = Text("The server is shutting down.")
log = logging.getLogger("shardchat")


def make_backend(settings: Settings) -> Backend:
    """The others are imported late, since the `openai` package takes a second."""
    if settings.backend == "local":
        return LocalBackend(settings)
    from ..backends.remote import RemoteBackend
    from ..backends.vllm import VllmBackend

    return VllmBackend(settings) if settings.backend == "vllm" else RemoteBackend(settings)


class Manager:
    """One thread of its own does all loading and unloading; requests that come meanwhile wait for it."""

    def __init__(
        self, settings: Settings, make_backend: MakeBackend = make_backend, cache: Cache | None = None
    ) -> None:
        self.settings, self._make_backend = settings, make_backend
        self.loader, self.cache = MediaLoader(settings), cache or Cache()  # for all that is read outside a backend
        self._transcriber = Transcriber(self.loader)
        self.backend: Backend | None = None  # only while it is ready
        self.progress = Progress("start")
        self.error = ""
        self.restarts = 0
        self._loaded_model = self._loaded_fingerprint = ""
        self._first_plan: tuple[Settings, Plan | None] | None = None  # of the settings in force
        self._degradations: list[str] = []  # against that plan
        self._fetches_first, self._fetching = False, threading.Lock()
        self.draining = False
        self.refusal_of: Callable[[Sender], str] = lambda _: ""  # why a sender may no longer ask, if so
        self._admitted: list[object] = []  # see `admitting`
        self._is_wanted = False  # loaded, though no request is waiting
        self.observers: list[Callable[[Answer, Reply | UserError], None]] = []
        self._state: State = "loading"
        self._starting: Backend | None = None
        self._orders: queue.SimpleQueue[tuple[Settings, Future[None]] | None] = queue.SimpleQueue()  # None wakes
        self._waiting: list[Answer] = []
        self._transcripts: dict[Answer, list[Transcript] | None] = {}  # for each attachment; None until they are found
        self._running: set[Answer] = set()
        self._admission, self._timer = Admission(), UsageTimer()
        self._dispatching = threading.Lock()  # taken before an answer's lock, which is taken before the one below
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._last_used = self.ready_at = time.monotonic()
        self._pause = self._retry_at = 0.0
        self._thread = threading.Thread(target=self._supervise, daemon=True)
        self._thread.start()

    @property
    def state(self) -> State:
        backend = self.backend
        if self._state != "ready" or backend is None:
            return self._state
        return "restarting" if backend.failure else "ready" if backend.responsive else "unresponsive"

    @property
    def model(self) -> str:
        """The default is known only once it has been loaded."""
        backend = self.backend
        return backend.model if backend else self._loaded_model or self.settings.model or ""

    @property
    def fingerprint(self) -> str:
        """Of the model that is loaded, or else of the last one."""
        backend = self.backend
        return backend.fingerprint if backend else self._loaded_fingerprint

    @property
    def notes(self) -> list[str]:
        """About the model and its placement."""
        backend = self.backend
        return list(backend.notes) if backend else []

    @property
    def context(self) -> int:
        """In tokens, or a cautious guess where it is not known."""
        backend = self.backend
        return (backend and backend.context) or self.settings.context or CONTEXT_IF_UNKNOWN

    @property
    def requests(self) -> int:
        return len(self._waiting) + len(self._running)

    @property
    def is_available(self) -> bool:
        """Ready, or without a model only because it was idle or is being switched."""
        is_resting = self.state in ("unloaded", "switching", "loading") and bool(self._loaded_model) and not self.error
        return (self.state == "ready" or is_resting) and not self.draining

    @property
    def answers(self) -> list[Answer]:
        """Those that are running or waiting."""
        with self._lock:
            return [*self._running, *self._waiting]

    def apply(self, settings: Settings) -> Future[None]:
        """Fetch the files, let running answers finish, then load. If that fails, the previous model comes back."""
        if not self._loaded_model:  # until something has loaded, these are the settings to show
            self.settings = settings
        done: Future[None] = Future()
        if self._fetches_first and not settings.loads_like(self.settings):
            threading.Thread(target=self._fetch, args=(settings, done), daemon=True).start()
        else:
            self._orders.put((settings, done))
        return done

    def _fetch(self, settings: Settings, done: Future[None]) -> None:
        """In a thread of its own, since the present model has to be watched meanwhile."""
        from ..backends.fetching import fetch_model

        def report(progress: Progress) -> None:
            if self._closed.is_set():
                raise UserError(SHUTTING_DOWN, "unavailable")
            self.progress = progress

        with self._fetching:
            try:
                fetch_model(settings, self.cards, report)
                report(Progress("start"))
            except Exception as error:
                log.warning("The model is not switched: %s", error, exc_info=not isinstance(error, UserError))
                self.progress = Progress("start")
                done.set_exception(unavailable(error))
            else:
                self._orders.put((settings, done))

    def drain(self, seconds: float) -> None:
        """Refuses new requests, and gives those that it has so long to finish."""
        self.draining, deadline = True, time.monotonic() + seconds
        try:
            while (self.requests or self._admitted) and time.monotonic() < deadline:
                time.sleep(TICK)
        finally:
            self._admitted.clear()
            self._refuse_waiting(SHUTTING_DOWN)
            for answer in list(self._running):
                answer.put(UserError(SHUTTING_DOWN, "unavailable"))

    @contextlib.contextmanager
    def admitting(self) -> Iterator[Callable[[Request], Answer]]:
        """Gives a `submit` for work that has begun. `drain` waits for that work, and does not refuse its requests."""
        ticket = object()
        self._admitted += [] if self.draining else [ticket]
        try:
            yield lambda request: self.submit(request, ticket in self._admitted)
        finally:
            with contextlib.suppress(ValueError):
                self._admitted.remove(ticket)

    def wait_until_ready(self, cancelled: threading.Event, report: Callable[[Progress], None]) -> Backend:
        """Has a model that was idle loaded again. Raises CancelledError once `cancelled` is set."""
        has_tried = False
        while not ((backend := self.backend) and not backend.failure and self._state == "ready"):
            if self._closed.is_set():
                raise UserError(SHUTTING_DOWN, "unavailable")
            if self._state == "failed" or (has_tried and self._state == "unloaded" and not self._is_wanted):
                raise UserError(self.error, "unavailable")
            if self._state == "unloaded":
                self._is_wanted = has_tried = True
                self._orders.put(None)
            report(self.progress)
            if cancelled.wait(TICK):
                raise CancelledError
        return backend

    def forget(self, scopes: Collection[str]) -> None:
        """Deletes all that is cached for these conversations, scans or users."""
        if not self.cache.forget(scopes):
            log.warning("What is cached for a deleted conversation cannot be removed: %s", self.cache.failure)
        if scopes and (backend := self.backend):
            backend.forget(frozenset(scopes))

    def submit(self, request: Request, is_admitted: bool = False) -> Answer:
        answer = Answer(request, self._ended, self._timer)
        may_speak = not request.transcribed and any(not file.frames for file in request.attachments)
        try:
            self.check(request)
            if refusal := self.refusal_of(request.sender):
                raise UserError(refusal, "forbidden")
            with self._lock:
                if self._closed.is_set() or (self.draining and not is_admitted):
                    raise UserError(SHUTTING_DOWN, "unavailable")
                if self._state == "failed":
                    raise UserError(self.error, "unavailable")
                if is_full(request.queue_key, [*self._running, *self._waiting], most_requests(self.settings)):
                    raise queue_full(self.settings.max_queue)
                self._waiting.append(answer)
                if may_speak:
                    self._transcripts[answer] = None
        except UserError as error:
            answer.put(error)
            return answer
        if self.state != "ready":
            answer.put(self.progress)
        if may_speak:
            threading.Thread(target=self._find_words, args=(answer,), daemon=True).start()
        self._dispatch()
        self._orders.put(None)
        return answer

    def transcribe(
        self, video: Attachment, speech: str, cache: UserCache, cancelled: threading.Event, report: Report
    ) -> Transcript:
        """The words in a video's time range, however long that takes. Raises CancelledError once `cancelled` is set."""
        return self._transcriber.transcribe(video, speech, self.settings, cache, False, cancelled, report)

    def _find_words(self, answer: Answer) -> None:
        """In a thread of the request's own, while the model may still be loading."""
        speech = answer.request.generation.speech
        cache = self.cache.of(answer.request.cache_owner, answer.request.sender.scope or answer.request.sender.user)
        try:
            found = [
                self._transcriber.transcribe(file, speech, self.settings, cache, True, answer.ended, answer.put)
                for file in answer.request.attachments
            ]
        except CancelledError:
            return answer.put(UserError(SHUTTING_DOWN, "unavailable"))  # unless it has ended already
        except Exception as error:
            if not isinstance(error, UserError):
                log.exception("A video's words could not be found")
            return answer.put(unavailable(error))
        with self._lock:
            if answer in self._transcripts:
                self._transcripts[answer] = found
        return self._dispatch()

    def describe(self, generation: Generation) -> dict[str, Any]:
        """What an answer's `run` would be now. Empty while no model is loaded."""
        backend = self.backend
        return describe(backend, generation) if backend else {}

    def cards(self, settings: Settings) -> list[Card]:
        """The cards that `settings` names, as they would be once the present model had left them."""
        backend, named = self.backend, gpus.select(settings.gpus)
        ours = {card.gpu: card for card in backend.cards} if backend else {}
        if backend and ours and named is None and backend.settings.gpus == "all":
            return list(ours.values())
        if named and set(named) <= set(ours):
            return [ours[gpu] for gpu in named]
        return [ours.get(card.gpu, card) for card in gpus.survey(settings)]

    def close(self) -> None:
        self._closed.set()
        self._orders.put(None)
        if starting := self._starting:
            starting.close()
        if threading.current_thread() is not self._thread:  # the garbage collector may call this on any thread
            self._thread.join()
        self._transcriber.close()
        self.loader.close()

    def check(self, request: Request) -> None:
        """Refuses what is past a limit."""
        characters = sum(len(message.text) for message in request.with_system())
        if characters > limits.TEXT_CHARACTERS:
            refusal = Text(
                "The prompt is {count} characters long, and the limit is {limit}.",
                count=characters,
                limit=limits.TEXT_CHARACTERS,
            )
            if plan := self.backend and self.backend.plan:
                refusal = two_sentences(
                    refusal, Text("The context holds {context} tokens.", context=plan.shape.context)
                )
            raise UserError(refusal, "context_length_exceeded")
        if len(request.messages) > limits.MESSAGES:
            raise UserError(
                "The conversation has {count} messages, and the limit is {limit}.",
                count=len(request.messages),
                limit=limits.MESSAGES,
            )
        if (count := len(request.attachments)) > (most := self.settings.max_attachments):
            raise UserError(
                "The conversation has {count} attachments, and --max-attachments is {most}.", count=count, most=most
            )

    def _dispatch(self) -> None:
        with self._dispatching:
            with self._lock:
                backend = self.backend
                if self._state != "ready" or backend is None or backend.failure:
                    return
                send, take_back = self._decide()
                chosen = {one: self._transcripts.get(one) or [] for one in send}
                self._waiting = [one for one in self._waiting if one not in chosen]
                self._running.update(chosen)
            for answer, transcripts in chosen.items():
                self._hand_over(answer, transcripts, backend)
            for answer in filter(Answer.take_back, take_back):
                with self._lock:
                    if answer in self._running:
                        self._running.remove(answer)
                        self._waiting.append(answer)
            with self._lock:
                held = self._admission.round_robin.in_order(self._ready())
            for place, answer in enumerate(held if self.settings.backend != "local" else [], start=1):
                if answer.place != place:
                    answer.put(Progress("queue", place))

    def _ready(self) -> list[Answer]:
        """Those who wait for nothing but the backend, in the order of arrival."""
        return _by_arrival(one for one in self._waiting if self._transcripts.get(one, []) is not None)

    def _decide(self) -> tuple[list[Answer], list[Answer]]:
        """Which to hand to the backend, and which to take back from it."""
        if self.settings.backend == "local":
            return self._admission.round_robin.in_order(self._ready()), []
        batch = most_requests(self.settings) - self.settings.max_queue
        return self._admission.decide(_by_arrival(self._running), self._ready(), batch)

    def _hand_over(self, answer: Answer, transcripts: list[Transcript], backend: Backend) -> None:
        try:
            answer.model = backend.identity
            has_news = any(one.cues or one.notes for one in transcripts)
            transcribed = add_transcripts(answer.request, transcripts, self.context) if has_news else None
            answer.notes = self._degradations
            answer.hand_to(recording(backend), self.settings.time_limit, transcribed)
        except Exception as error:
            log.exception("A request could not be handed to the backend")
            answer.put(unavailable(error))

    def _ended(self, answer: Answer, outcome: Reply | UserError) -> None:
        with self._lock:
            self._running.discard(answer)
            self._transcripts.pop(answer, None)
            self._waiting = [other for other in self._waiting if other is not answer]
            self._last_used = time.monotonic()
        if self._waiting:
            self._orders.put(None)
        if isinstance(outcome, Reply) and outcome.completion_tokens:
            self._pause = 0.0
        for observer in self.observers:
            with _logging_errors():
                observer(answer, outcome)

    def _supervise(self) -> None:
        while not self._closed.is_set():
            order, is_idle = None, not self.requests and self._state != "restarting"
            with contextlib.suppress(queue.Empty):
                order = self._orders.get(timeout=IDLE_TICK if is_idle else TICK)
            with _logging_errors():
                self._carry_out(*order) if order else self._watch()
        self._stop()
        self._refuse_waiting(SHUTTING_DOWN)

    def _carry_out(self, settings: Settings, done: Future[None]) -> None:
        try:
            self._switch(settings)
        except Exception as error:
            done.set_exception(unavailable(error))
            if not isinstance(error, UserError):
                raise
        else:
            done.set_result(None)

    def _watch(self) -> None:
        if self._closed.is_set():
            return
        self._keep_deadlines()
        self._dispatch()
        backend, minutes = self.backend, self.settings.idle_unload
        if backend and backend.failure:
            self._state, self.error = "restarting", backend.failure
            self.restarts += 1
            log.warning("%s", backend.failure)
            if time.monotonic() - self.ready_at > STEADY_SECONDS:
                self._pause = 0.0
            self._stop()
            self._back_off()
        elif self._state == "restarting" and time.monotonic() > self._retry_at:
            if not self._try_load("restarting", "restarting"):
                self._back_off()
        elif self._state == "unloaded" and (self._waiting or self._is_wanted):
            self._try_load("loading", "unloaded")
            self._is_wanted = False
        elif backend and minutes and not self.requests and time.monotonic() - self._last_used > minutes * 60:
            self._unload()

    def _back_off(self) -> None:
        self._retry_at = time.monotonic() + self._pause
        self._pause = min(LONGEST_PAUSE, max(FIRST_PAUSE, 2 * self._pause))

    def _keep_deadlines(self) -> None:
        for answer in list(self._running):
            answer.keep_deadline()

    def _switch(self, settings: Settings) -> None:
        if self.state == "ready" and settings.loads_like(self.settings):
            self.settings = settings
            return
        had_model = self._state in ("ready", "restarting", "unloaded")
        if had_model:
            log.info("Switching from %s to %s", self.model, settings.model or "the default model")
        self._unload()
        try:
            self._load(settings, "loading")
        except UserError as error:
            if had_model:
                self._try_load("loading", "unloaded")
            else:
                self._give_up(error, "failed")
            raise

    def _unload(self) -> None:
        """Once running answers have finished. A request that comes later has the model loaded again."""
        if self.backend:
            with self._lock:
                self._state = "switching"
            while self._running and not self._closed.wait(TICK):
                self._keep_deadlines()
            self._stop()
            self._state = "unloaded"
            log.info("Unloaded %s", self.model)

    def _try_load(self, meanwhile: State, on_failure: State) -> bool:
        try:
            self._load(self.settings, meanwhile)
        except UserError as error:
            self._give_up(error, on_failure)
        return self.backend is not None

    def _load(self, settings: Settings, meanwhile: State) -> None:
        self._state = meanwhile
        self._report(Progress("start"))
        backend, began = None, time.monotonic()
        log.info("Loading %s", settings.model or "the default model")
        try:
            self._starting = backend = self._make_backend(settings)
            if self._closed.is_set():
                raise UserError(SHUTTING_DOWN, "unavailable")
            backend.start(self._report)
        except Exception as error:
            _close(backend)
            if isinstance(error, UserError):
                log.info("Loading failed: %s", error)
                raise
            log.exception("Loading failed")
            raise UserError("The model did not load: {cause}.", "unavailable", cause=gist(error)) from error
        finally:
            self._starting, self.progress = None, Progress("start")  # else the next load would open at 100%
        self._last_used = self.ready_at = time.monotonic()
        self._loaded_model, self._fetches_first = backend.model, backend.reads_files
        self._loaded_fingerprint = backend.fingerprint
        self._note_degradations(settings, backend)
        log.info("Loaded %s in %.1f seconds", backend.model, self.ready_at - began)
        self._timer.prefill_may_wait = settings.backend != "local"
        self.settings, self.backend, self.error, self._state = settings, backend, "", "ready"
        self._dispatch()

    def _note_degradations(self, settings: Settings, backend: Backend) -> None:
        if not self._first_plan or not settings.loads_like(self._first_plan[0]):
            self._first_plan = settings, backend.plan
        self._degradations = degradations(self._first_plan[1], backend.plan)
        backend.notes[:0] = self._degradations
        for note in self._degradations:
            log.warning("%s", note)

    def _report(self, progress: Progress) -> None:
        self.progress = progress
        for answer in list(self._waiting):
            answer.put(progress)

    def _give_up(self, error: UserError, state: State) -> None:
        with self._lock:
            self.error, self._state = error.text, state
        self._refuse_waiting(error.text)

    def _refuse_waiting(self, reason: str) -> None:
        for answer in list(self._waiting):
            answer.put(UserError(reason, "unavailable"))

    def _stop(self) -> None:
        backend, self.backend = self.backend, None
        _close(backend)


def _by_arrival(answers: Iterable[Answer]) -> list[Answer]:
    return sorted(answers, key=lambda one: one.asked_at)


def _close(backend: Backend | None) -> None:
    if backend:
        with _logging_errors():
            backend.close()


@contextlib.contextmanager
def _logging_errors() -> Iterator[None]:
    """The manager goes on whatever happens, since without it nothing would load again."""
    try:
        yield
    except Exception:
        log.exception("The manager met an error, and goes on")
