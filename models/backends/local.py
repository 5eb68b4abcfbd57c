"""Our own engine, in a worker process that can be replaced when it fails."""

import itertools
import threading
import time
from collections.abc import Callable
from typing import Any

from ..conversation import Progress, Reply, Request
from ..engine.protocol import Ask, Cancel, Fault, Load, Pulse, Ready
from ..errors import UserError, say_stopped
from ..hardware import gpus
from ..placement.plan import Plan
from ..settings import Settings
from ..utils.i18n import Text
from ..utils.process import Child
from .base import Backend, Sink

WORKER = "models.engine.worker"
LATE_SECONDS = 3.0  # without a pulse, after which the worker is no longer called healthy
LOADING_PATIENCE, CAPTURE_PATIENCE, CPU_STEP_PATIENCE, GPU_STEP_PATIENCE = 20, 4, 20, 2  # in units of --hang-timeout


class WorkerLostError(Exception):
    pass


def _hung(seconds: float) -> WorkerLostError:
    return WorkerLostError(Text("the worker hung for {seconds:.0f} seconds", seconds=seconds))


class LocalBackend(Backend):
    reads_files = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._child: Child | None = None
        self._sinks: dict[int, Sink] = {}
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._heard, self._capturing_since = time.monotonic(), 0.0

    @property
    def responsive(self) -> bool:
        return time.monotonic() - self._heard < LATE_SECONDS

    def start(self, report: Callable[[Progress], None]) -> None:
        try:
            try:
                plan = self._load(self.settings, report)
            except WorkerLostError as error:
                if not self._capturing_since:
                    raise
                plan = self._load(self.settings.replace(graphs="off"), report)
                cause = Text("while they were being captured, {cause}", cause=error)
                plan.notes.append(Text("Decoding runs without CUDA graphs, which is slower: {cause}.", cause=cause))
        except WorkerLostError as error:
            raise UserError("The model did not load: {cause}.", "unavailable", cause=error) from None
        self.plan, self.model, self.notes = plan, plan.model, plan.notes
        threading.Thread(target=self._relay, daemon=True).start()

    def _load(self, settings: Settings, report: Callable[[Progress], None]) -> Plan:
        if self._child:
            self._child.close()
        chosen, self._capturing_since = gpus.select(settings.gpus), 0.0
        env = gpus.environment_for(chosen) | gpus.allocator_environment()
        with self._lock:
            if self.failure:
                raise UserError(self.failure, "unavailable")
            self._child = Child(WORKER, env)
        self._child.send(Load(settings, chosen))
        while True:
            match message := self._receive(LOADING_PATIENCE):
                case Ready(plan):
                    return plan
                case UserError():
                    raise message
                case Progress(stage):
                    if stage == "capture":  # from here on, a lost worker is blamed on the graphs
                        self._capturing_since = time.monotonic()
                    report(message)
                case Pulse() if self._capturing_since:
                    if (seconds := time.monotonic() - self._capturing_since) > settings.hang_timeout * CAPTURE_PATIENCE:
                        raise _hung(seconds)

    def _receive(self, patience: int) -> Any:
        assert self._child
        seconds = self.settings.hang_timeout * patience
        try:
            message = self._child.receive(seconds)
        except TimeoutError:
            raise _hung(seconds) from None
        except EOFError:
            raise WorkerLostError(Text("the worker process ended, killed or out of host memory")) from None
        self._heard = time.monotonic()
        if isinstance(message, Fault):
            raise WorkerLostError(Text("the worker failed ({reason})", reason=message.reason))
        return message

    def _relay(self) -> None:
        assert self.plan and self._child
        longest_step = self.settings.hang_timeout * (CPU_STEP_PATIENCE if self.plan.on_cpu else GPU_STEP_PATIENCE)
        try:
            while True:
                match self._receive(1):
                    case Pulse(_, seconds) if seconds > longest_step:
                        raise _hung(seconds)
                    case Pulse(usage):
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

    def close(self) -> None:
        self._give_up(Text("The model was unloaded."))
        if self._child:
            self._child.close(patience=10)
