"""Our own engine, in a worker process that can be replaced when it fails."""

import itertools
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from ..conversation import Event, Progress, Request, Scorer
from ..engine.worker import Heartbeat, ScorerCall
from ..errors import UserError, say_stopped, unavailable
from ..hardware import gpus
from ..hardware.cards import Place
from ..notes import Note, Text
from ..placement.plan import Plan
from ..process import DiedError, FailedError, Helper, HelperError, HungError
from ..results import Reply
from ..settings import Settings
from .base import Backend, Sink

WORKER = "models.engine.worker"
LATE_SECONDS = 3.0  # without a heartbeat, after which the worker is no longer called healthy
LOADING_TIMEOUT, CPU_STEP_TIMEOUT, GPU_STEP_TIMEOUT = 20, 20, 2  # in units of --hang-timeout
TRIAL_TIMEOUT = {"kernels": 10, "capture": 4}  # likewise, between two reports. Compiling a kernel takes seconds
log = logging.getLogger("shardchat")


class LocalBackend(Backend):
    reads_files = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._worker: Helper | None = None
        self._sinks: dict[int, Sink] = {}
        self._scorers: dict[int, Scorer | None] = {}
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._heard_at = time.monotonic()
        self._stage, self._stage_since = "start", 0.0  # of a load, and when it last made progress

    @property
    def responsive(self) -> bool:
        return time.monotonic() - self._heard_at < LATE_SECONDS

    def start(self, report: Callable[[Progress], None]) -> None:
        """A worker that is lost while it tries the kernels or the graphs is followed by one that does without them."""
        settings, kernel_fault, notes = self.settings, "", list[Note]()
        while True:
            try:
                plan = self._load(settings, kernel_fault, report)
                break
            except HelperError as error:
                how = _say_lost(error)
                if self._stage == "kernels" and not kernel_fault:
                    kernel_fault = Text("while they were being tested, {cause}", cause=how)
                elif self._stage == "capture" and settings.graphs == "auto":
                    settings = settings.replace(graphs="off")
                    cause = Text("while they were being captured, {cause}", cause=how)
                    notes.append(
                        Note("Decoding runs without CUDA graphs, which is slower: {cause}.", "no_graphs", cause=cause)
                    )
                else:
                    raise UserError("The model did not load: {cause}.", "unavailable", cause=how) from None
        plan.notes += notes
        self.plan, self.model, self.notes = plan, plan.model, plan.notes
        threading.Thread(target=self._run, daemon=True).start()

    def _load(self, settings: Settings, kernel_fault: str, report: Callable[[Progress], None]) -> Plan:
        def on_report(message: Progress | Heartbeat) -> None:
            self._heard_at = time.monotonic()
            if isinstance(message, Progress):
                self._stage, self._stage_since = message.stage, self._heard_at
                report(message)
            seconds = self._heard_at - self._stage_since
            if self._stage in TRIAL_TIMEOUT and seconds > settings.hang_timeout * TRIAL_TIMEOUT[self._stage]:
                raise HungError(seconds)

        if self._worker:
            self._worker.close()
        self._stage = "start"
        chosen = gpus.select(settings.gpus)
        env = gpus.worker_environment(chosen)
        with self._lock:
            if self.failure:
                raise UserError(self.failure, "unavailable")
            self._worker = Helper(WORKER, env, "Worker")
        plan: Plan = self._worker.call(
            "load",
            settings,
            chosen,
            kernel_fault,
            self.allowance,
            timeout=settings.hang_timeout * LOADING_TIMEOUT,
            on_report=on_report,
        )
        return plan

    def _run(self) -> None:
        """Relays the worker's events until it is closed or lost."""
        assert self._worker
        try:
            self._worker.call("run", timeout=self.settings.hang_timeout, on_report=self._on_report)
        except (HelperError, UserError) as error:
            self._give_up(say_stopped(_say_lost(error)))
            self._worker.close()

    def _on_report(self, message: Heartbeat | ScorerCall | tuple[int, Event]) -> None:
        assert self.plan
        self._heard_at = time.monotonic()
        match message:
            case Heartbeat(usage, seconds):
                if seconds > self.settings.hang_timeout * (CPU_STEP_TIMEOUT if self.plan.on_cpu else GPU_STEP_TIMEOUT):
                    raise HungError(seconds)
                self.usage = usage
            case ScorerCall():
                threading.Thread(target=self._score, args=(message,), daemon=True).start()
            case number, event:
                self._deliver(number, event)

    def _score(self, call: ScorerCall) -> None:
        assert self._worker
        scorer = self._scorers.get(call.number)  # a request that has been cancelled has none
        try:
            self._worker.tell("scored", call.number, scorer(call.files) if scorer else [])
        except Exception as error:
            self._worker.tell("scored", call.number, unavailable(error))

    def _deliver(self, number: int, event: Event) -> None:
        with self._lock:
            sink = self._sinks.get(number)
            if sink and isinstance(event, Reply | UserError):
                del self._sinks[number], self._scorers[number]
        if sink:
            sink(event)

    def _give_up(self, reason: str) -> None:
        with self._lock:
            self.failure = self.failure or reason
            numbers = list(self._sinks)
        for number in numbers:
            self._deliver(number, UserError(self.failure, "unavailable"))

    def submit(self, request: Request, sink: Sink) -> Callable[[], None]:
        number = next(self._numbers)
        with self._lock:
            self._sinks[number] = sink
            self._scorers[number] = request.scorer
        if self._worker:
            self._worker.tell("submit", number, replace(request, scorer=None), request.scorer is not None)
        if self.failure:
            self._give_up(self.failure)
        return lambda: self._tell_engine("cancel", number)

    def allow(self, allowance: dict[Place, int]) -> None:
        if allowance != self.allowance:
            super().allow(allowance)
            self._tell_engine("allow", allowance)

    def promote(self, draft: str) -> None:
        self._tell_engine("promote", draft)

    def forget(self, scopes: frozenset[str]) -> None:
        self._tell_engine("forget", scopes)

    def _tell_engine(self, method: str, *arguments: object) -> None:
        if self._worker and self.plan:
            self._worker.tell(f"engine.{method}", *arguments)

    def close(self) -> None:
        self._give_up(Text("The model was unloaded."))
        if self._worker:
            self._worker.close(timeout=10)


def _say_lost(error: HelperError | UserError) -> Text:
    if isinstance(error, HungError):
        return Text("the worker hung for {seconds:.0f} seconds", seconds=error.seconds)
    if isinstance(error, DiedError):
        return Text("the worker process ended, killed or out of host memory")
    log.error("The worker failed", exc_info=error)
    return Text("the worker failed ({reason})", reason=error.cause if isinstance(error, FailedError) else error)
