"""Our own engine, in a worker process that can be replaced when it fails."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..conversation import Progress, Reply, Request
from ..engine.protocol import Ask, Cancel, Fault, Forget, Heartbeat, Load, Promote, Ready
from ..errors import UserError, say_stopped
from ..hardware import gpus
from ..notes import Note, Text
from ..placement.plan import Plan
from ..settings import Settings
from ..utils.process import Child
from .base import Backend, Sink

WORKER = "models.engine.worker"
LATE_SECONDS = 3.0  # without a heartbeat, after which the worker is no longer called healthy
LOADING_TIMEOUT, CPU_STEP_TIMEOUT, GPU_STEP_TIMEOUT = 20, 20, 2  # in units of --hang-timeout
TRIAL_TIMEOUT = {"kernels": 10, "capture": 4}  # likewise, between two reports. Compiling a kernel takes seconds


class WorkerLostError(Exception):
    pass


def _hung(seconds: float) -> WorkerLostError:
    return WorkerLostError(Text("the worker hung for {seconds:.0f} seconds", seconds=seconds))


class LocalBackend(Backend):
    reads_files = True

    def __init__(self, settings: Settings, fixed_folders: Sequence[Path] = ()) -> None:
        super().__init__(settings)
        self._fixed_folders = list(fixed_folders)
        self._child: Child | None = None
        self._sinks: dict[int, Sink] = {}
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._heard_at = time.monotonic()
        self._stage, self._stage_since = "start", 0.0  # of a load, and when it last made progress

    @property
    def responsive(self) -> bool:
        return time.monotonic() - self._heard_at < LATE_SECONDS

    def start(self, report: Callable[[Progress], None]) -> None:
        """A worker that is lost while it tries the kernels or the graphs is followed by one that does without them."""
        settings, kernel_fault, notes = self.settings, "", list[str]()
        while True:
            try:
                plan = self._load(settings, kernel_fault, report)
                break
            except WorkerLostError as error:
                if self._stage == "kernels" and not kernel_fault:
                    kernel_fault = Text("while they were being tested, {cause}", cause=error)
                elif self._stage == "capture" and settings.graphs == "auto":
                    settings = settings.replace(graphs="off")
                    cause = Text("while they were being captured, {cause}", cause=error)
                    notes.append(
                        Note("Decoding runs without CUDA graphs, which is slower: {cause}.", "no_graphs", cause=cause)
                    )
                else:
                    raise UserError("The model did not load: {cause}.", "unavailable", cause=error) from None
        plan.notes += notes
        self.plan, self.model, self.notes = plan, plan.model, plan.notes
        threading.Thread(target=self._relay, daemon=True).start()

    def _load(self, settings: Settings, kernel_fault: str, report: Callable[[Progress], None]) -> Plan:
        if self._child:
            self._child.close()
        chosen, self._stage = gpus.select(settings.gpus), "start"
        env = gpus.worker_environment(chosen)
        with self._lock:
            if self.failure:
                raise UserError(self.failure, "unavailable")
            self._child = Child(WORKER, env)
        self._child.send(Load(settings, chosen, kernel_fault, self._fixed_folders))
        while True:
            match message := self._receive(LOADING_TIMEOUT):
                case Ready(plan):
                    return plan
                case UserError():
                    raise message
                case Progress(stage):
                    self._stage, self._stage_since = stage, time.monotonic()
                    report(message)
                case Heartbeat() if self._stage in TRIAL_TIMEOUT:
                    seconds = time.monotonic() - self._stage_since
                    if seconds > settings.hang_timeout * TRIAL_TIMEOUT[self._stage]:
                        raise _hung(seconds)

    def _receive(self, timeout: int) -> Any:
        assert self._child
        seconds = self.settings.hang_timeout * timeout
        try:
            message = self._child.receive(seconds)
        except TimeoutError:
            raise _hung(seconds) from None
        except EOFError:
            raise WorkerLostError(Text("the worker process ended, killed or out of host memory")) from None
        self._heard_at = time.monotonic()
        if isinstance(message, Fault):
            raise WorkerLostError(Text("the worker failed ({reason})", reason=message.reason))
        return message

    def _relay(self) -> None:
        assert self.plan and self._child
        longest_step = self.settings.hang_timeout * (CPU_STEP_TIMEOUT if self.plan.on_cpu else GPU_STEP_TIMEOUT)
        try:
            while True:
                match self._receive(1):
                    case Heartbeat(_, seconds) if seconds > longest_step:
                        raise _hung(seconds)
                    case Heartbeat(usage):
                        self.usage = usage
                    case (number, event):
                        self._deliver(number, event)
        except WorkerLostError as error:
            self._give_up(say_stopped(error))
            self._child.close()

    def _deliver(self, number: int, event: Any) -> None:
        with self._lock:
            sink = self._sinks.pop(number, None) if isinstance(event, Reply | UserError) else self._sinks.get(number)
        if sink:
            sink(event)

    def _give_up(self, reason: str) -> None:
        with self._lock:
            self.failure = self.failure or reason
            numbers = list(self._sinks)
        for number in numbers:
            self._deliver(number, UserError(self.failure, "unavailable"))

    def submit(self, request: Request, sink: Sink) -> Callable[[], None]:
        child, number = self._child, next(self._numbers)
        assert child
        with self._lock:
            self._sinks[number] = sink
        child.send(Ask(number, request))
        if self.failure:
            self._give_up(self.failure)
        return lambda: child.send(Cancel(number))

    def promote(self, draft: str) -> None:
        if self._child:
            self._child.send(Promote(draft))

    def forget(self, scopes: frozenset[str]) -> None:
        if self._child:
            self._child.send(Forget(scopes))

    def close(self) -> None:
        self._give_up(Text("The model was unloaded."))
        if self._child:
            self._child.close(timeout=10)
