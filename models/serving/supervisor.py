"""Owns the current backend: loads it, switches it, restarts it, and tells the truth about its state."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Literal

from ..backends.base import Backend
from ..backends.fetching import fetch_model
from ..conversation import Progress
from ..errors import UserError, gist, unavailable
from ..hardware import gpus
from ..hardware.cards import Card, Place
from ..notes import Note
from ..placement.plan import Plan
from ..results import Reply
from ..settings import Settings
from ..utils.slots import CancelledError
from .admission import SHUTTING_DOWN, TICK, Admission
from .answer import Answer
from .media import MediaService

State = Literal["loading", "ready", "switching", "restarting", "unresponsive", "unloaded", "failed"]
Report = Callable[[Progress], None]
IDLE_TICK = 1.0
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 30.0  # between restarts, doubling
STEADY_SECONDS = 60  # up this long, or having answered, a backend starts its pauses afresh
log = logging.getLogger("shardchat")

BITS = {"4bit": 4, "8bit": 8, "float16": 16, "bfloat16": 16, "float32": 32}


@dataclass(frozen=True)
class Placed:
    """How a model is to be loaded, so that it leaves room for others."""

    settings: Settings
    allowance: dict[Place, int] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)


class Room:
    """The cards, for a model that has them to itself."""

    @contextlib.contextmanager
    def room_for(self, newcomer: "Supervisor", settings: Settings, report: Report) -> Iterator[Placed]:
        yield Placed(settings)

    def share_out_again(self) -> None:
        """Is called once a model has left."""


class Supervisor:
    """One thread of its own does all loading and unloading. Requests that come meanwhile wait in `admission`."""

    def __init__(
        self, settings: Settings, make_backend: Callable[[Settings], Backend], media: MediaService, room: Room
    ) -> None:
        self._make_backend, self._room = make_backend, room
        self._orders: queue.SimpleQueue[tuple[Settings, Future[None]] | None] = queue.SimpleQueue()  # None wakes
        self.admission = Admission(settings, media, wake=lambda: self._orders.put(None))
        self.admission.observers.append(self._note_outcome)
        self.backend: Backend | None = None  # only while it is ready
        self.progress, self.error, self.restarts = Progress("start"), "", 0
        self.occupant: Backend | None = None  # until it has given its memory back
        self.ready_at, self.load_seconds, self.loads = time.monotonic(), 0.0, 0
        self.caps_context = False  # whether --context was meant for another model, and is lowered to this one's limit
        self._giving_way: Backend | None = None
        self._is_retiring = False
        self._state: State = "loading"
        self._starting: Backend | None = None
        self._last: Backend | None = None  # the latest that loaded
        self._first_plan: tuple[Settings, Plan | None] | None = None  # of the settings in force
        self._is_wanted = False  # loaded, though no request is waiting
        self._pause = self._retry_at = 0.0
        self._fetching, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._supervise, daemon=True)
        self._thread.start()

    @property
    def settings(self) -> Settings:
        return self.admission.settings

    @property
    def state(self) -> State:
        backend = self.backend
        if self._state != "ready" or backend is None:
            return self._state
        return "restarting" if backend.failure else "ready" if backend.responsive else "unresponsive"

    @property
    def model(self) -> str:
        """The default is known only once it has been loaded."""
        return self._last.model if self._last else self.settings.model or ""

    @property
    def fingerprint(self) -> str:
        """The fingerprint of the model that is loaded, or else of the last one."""
        return self._last.fingerprint if self._last else ""

    @property
    def is_available(self) -> bool:
        """Whether it is ready, or is without a model only because it was idle or is being switched."""
        is_resting = self.state in ("unloaded", "switching", "loading") and bool(self._last) and not self.error
        return (self.state == "ready" or is_resting) and not self.admission.draining

    @property
    def idle_seconds(self) -> float:
        return 0 if self.admission.answers else time.monotonic() - max(self.admission.last_used, self.ready_at)

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def load_on_demand(self, caps_context: bool) -> None:
        """Takes the place of `apply`, for a model that is loaded when it is first asked for."""
        self._state, self.caps_context = "unloaded", caps_context

    def make_way(self, backend: Backend) -> None:
        """Has this backend unloaded, once its running answers have finished."""
        self._giving_way = backend
        self._orders.put(None)

    def retire(self) -> None:
        """Closes it once it has no requests."""
        self._is_retiring = True

    def apply(self, settings: Settings) -> Future[None]:
        """Fetch the files, let running answers finish, then load. If that fails, the previous model comes back."""
        if not self._last:  # until something has loaded, these are the settings to show
            self.admission.settings = settings
        done: Future[None] = Future()
        if self._last and self._last.reads_files and not settings.loads_like(self.settings):
            threading.Thread(target=self._fetch, args=(settings, done), daemon=True).start()
        else:
            self._orders.put((settings, done))
        return done

    def wait_until_ready(self, cancelled: threading.Event, report: Report, is_patient: bool = False) -> Backend:
        """Has a model that was idle loaded again. Raises CancelledError once `cancelled` is set.

        One who `is_patient` also waits after a load has failed, for another server to come up or another model.
        """
        has_tried = False
        while not ((backend := self.backend) and not backend.failure and self._state == "ready"):
            if self._closed.is_set():
                raise UserError(SHUTTING_DOWN, "unavailable")
            if is_patient and self._state == "failed":
                self._is_wanted = True
            elif self._state == "failed" or (has_tried and self._state == "unloaded" and not self._is_wanted):
                raise UserError(self.error, "unavailable")
            if self._state == "unloaded":
                self._is_wanted = has_tried = True
                self._orders.put(None)
            report(Progress("absent") if self._state == "failed" else self.progress)
            if cancelled.wait(TICK):
                raise CancelledError
        return backend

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
        self.admission.draining = True
        self._closed.set()
        self._orders.put(None)
        if starting := self._starting:
            starting.close()
        if threading.current_thread() is not self._thread:  # the garbage collector may call this on any thread
            self._thread.join()

    def _fetch(self, settings: Settings, done: Future[None]) -> None:
        """Downloads a model in a thread of its own, since the present model has to be watched meanwhile."""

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

    def _note_outcome(self, _: Answer, outcome: Reply | UserError) -> None:
        if isinstance(outcome, Reply) and outcome.completion_tokens:
            self._pause = 0.0

    def _supervise(self) -> None:
        while not self._closed.is_set():
            order, is_idle = None, not self.admission.answers and self._state != "restarting"
            with contextlib.suppress(queue.Empty):
                order = self._orders.get(timeout=IDLE_TICK if is_idle else TICK)
            with _logging_errors():
                self._carry_out(*order) if order else self._watch()
        self._stop()
        self.admission.refuse(SHUTTING_DOWN, from_now_on=True)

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
        (admission := self.admission).tick()
        backend, minutes = self.backend, self.settings.idle_unload
        if self._is_retiring and not admission.answers:
            self._closed.set()
        elif backend and backend.failure:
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
        elif self._state == "failed" and self._is_wanted and self.settings.is_remote:
            if time.monotonic() > self._retry_at and not self._try_load("failed", "failed"):
                self._back_off()
            self._is_wanted = False
        elif self._state == "unloaded" and (admission.waiting or self._is_wanted):
            self._try_load("loading", "unloaded")
            self._is_wanted = False
        elif backend and (backend is self._giving_way or (minutes and self.idle_seconds > minutes * 60)):
            self._unload()

    def _back_off(self) -> None:
        self._retry_at = time.monotonic() + self._pause
        self._pause = min(LONGEST_PAUSE, max(FIRST_PAUSE, 2 * self._pause))

    def _switch(self, settings: Settings) -> None:
        if self.state == "ready" and settings.loads_like(self.settings):
            self.admission.settings = settings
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
        """Unloads once running answers have finished. A request that comes later has the model loaded again."""
        if self.backend:
            self.admission.hold(Progress("turn") if self.backend is self._giving_way else self.progress)
            self._state = "switching"
            while self.admission.running and not self._closed.wait(TICK):
                self.admission.tick()
            self._stop()
            self._state = "unloaded"
            log.info("Unloaded %s", self.model)

    def _try_load(self, meanwhile: State, on_failure: State) -> bool:
        try:
            self._load(self.settings, meanwhile, is_asked_for=meanwhile == "loading")
        except UserError as error:
            self._give_up(error, on_failure)
        except CancelledError:
            self._state = "unloaded"
        return self.backend is not None

    def _load(self, settings: Settings, meanwhile: State, is_asked_for: bool = False) -> None:
        """A load that `is_asked_for` by requests alone stops waiting for room once they have gone."""

        def report_waiting(progress: Progress) -> None:
            if self._closed.is_set():
                raise UserError(SHUTTING_DOWN, "unavailable")
            if is_asked_for and progress.stage == "turn" and not (self.admission.waiting or self._is_wanted):
                raise CancelledError
            if progress != self.progress:
                self._report(progress)

        self._report(Progress("start"))
        self._state, backend = meanwhile, None
        try:
            with self._room.room_for(self, settings, report_waiting) as placed:
                began = time.monotonic()
                log.info("Loading %s", settings.model or "the default model")
                self._starting = backend = self._make_backend(placed.settings)
                backend.allowance = placed.allowance
                report_waiting(Progress("start"))
                backend.start(self._report)
                backend.notes[:0] = placed.notes
                self.ready_at, self.occupant = time.monotonic(), backend
        except CancelledError:
            raise
        except Exception as error:
            _close(backend)
            if isinstance(error, UserError):
                log.info("Loading failed: %s", error)
                raise
            log.exception("Loading failed")
            raise UserError("The model did not load: {cause}.", "unavailable", cause=gist(error)) from error
        finally:
            self._starting, self.progress = None, Progress("start")  # else the next load would open at 100%
        self.load_seconds, notes = self.ready_at - began, self._degradations(settings, backend)
        self.loads += 1
        log.info("Loaded %s in %.1f seconds", backend.model, self.load_seconds)
        self.admission.settings, self._last, self.backend, self.error = settings, backend, backend, ""
        self._state = "ready"
        self.admission.open(backend, notes)

    def _degradations(self, settings: Settings, backend: Backend) -> list[Note]:
        """Lists what is wrong with a load, and what it lacks that the first had. The log and its notes say it too."""
        if not self._first_plan or not settings.loads_like(self._first_plan[0]):
            self._first_plan = settings, backend.plan
        lost = _say_degraded(self._first_plan[1], backend.plan)
        backend.notes[:0] = lost
        alarms = [note for note in backend.plan.notes if note.level == "alarm"] if backend.plan else []
        notes = [*lost, *alarms]
        for note in notes:
            log.warning("%s", note)
        return notes

    def _report(self, progress: Progress) -> None:
        self.progress = progress
        self.admission.hold(progress)

    def _give_up(self, error: UserError, state: State) -> None:
        self.error, self._state = error.text, state
        self.admission.refuse(error.text, from_now_on=state == "failed")

    def _stop(self) -> None:
        self.admission.hold(self.progress)
        backend, self.backend = self.backend, None
        _close(backend)
        self.occupant = None
        self._room.share_out_again()


def _close(backend: Backend | None) -> None:
    if backend:
        with _logging_errors():
            backend.close()


@contextlib.contextmanager
def _logging_errors() -> Iterator[None]:
    """The supervisor goes on whatever happens, since without it nothing would load again."""
    try:
        yield
    except Exception:
        log.exception("The supervisor met an error, and goes on")


def _say_degraded(first: Plan | None, now: Plan | None) -> list[Note]:
    """Says what a model has lost by being loaded again, with the same settings, into less memory."""
    if first is None or now is None or now == first:
        return []
    if now.model != first.model:
        note = Note(
            "The free memory had changed when the model was loaded again, so it is now {now}, and not {before}.",
            "degraded",
            now=now.model,
            before=first.model,
        )
        return [note]
    notes: list[Note] = []
    if BITS[_precision(now)] < BITS[_precision(first)]:
        notes.append(
            Note(
                "Less memory was free when the model was loaded again, so it now runs in {now}, and not in {before}. "
                "Answers may differ.",
                "degraded",
                now=_precision(now),
                before=_precision(first),
            )
        )
    if now.shape.context < first.shape.context:
        notes.append(
            Note(
                "Less memory was free when the model was loaded again, so its context is now {now:,} tokens, "
                "and not {before:,}.",
                "degraded",
                now=now.shape.context,
                before=first.shape.context,
            )
        )
    return notes


def _precision(plan: Plan) -> str:
    return plan.dtype if plan.quantize == "none" else plan.quantize
