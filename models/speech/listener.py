"""Owns the listening process: starts it when there is sound, and ends it when it is idle, stuck or not wanted."""

import threading
import time

import psutil

from ..conversation import Progress
from ..errors import UserError
from ..media.loader import CORES, Report
from ..utils.process import Child
from ..utils.slots import CancelledError, Slots
from ..utils.units import GIB
from .pieces import Job, Piece

WORKER = "models.speech.worker"
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
IDLE_SECONDS = 120
PATIENCE = 20  # in units of --hang-timeout, as for a model's step on the CPU


def default_model() -> str:
    memory = psutil.virtual_memory().total
    size = "small" if CORES >= 8 and memory >= 15 * GIB else "base" if CORES >= 2 and memory >= 3 * GIB else "tiny"
    return f"openai/whisper-{size}"


class Listener:
    def __init__(self) -> None:
        self.slot = Slots(1)  # held for one piece at a time, so that a question gets in between those of a scan
        self._child: Child | None = None
        self._idle: threading.Timer | None = None
        self._closed = False
        self._lock = threading.Lock()

    def transcribe(self, job: Job, hang_timeout: float, cancelled: threading.Event, report: Report) -> Piece:
        """For whoever holds the `turn`."""
        child = self._start()
        try:
            child.send(job)
            while isinstance(message := self._receive(child, hang_timeout * PATIENCE, cancelled), Progress):
                report(message)
        except BaseException:
            child.close()
            raise
        with self._lock:
            self._idle = threading.Timer(IDLE_SECONDS, self._rest)
            self._idle.daemon = True
            self._idle.start()
        if isinstance(message, UserError):
            raise message
        return message

    def _start(self) -> Child:
        with self._lock:
            if self._closed:
                raise CancelledError
            if self._idle:
                self._idle.cancel()
                self._idle = None
            if self._child is None or self._child.process.poll() is not None:
                self._child = Child(WORKER, ENVIRONMENT)
            return self._child

    def _receive(self, child: Child, seconds: float, cancelled: threading.Event) -> Piece | Progress | UserError:
        deadline = time.monotonic() + seconds
        while not cancelled.is_set() and not self._closed:
            try:
                return child.receive(0.1)
            except TimeoutError:
                if time.monotonic() > deadline:
                    raise UserError("Whisper hung for {seconds:.0f} seconds.", seconds=seconds) from None
            except EOFError:
                if not self._closed:
                    raise UserError("Whisper's process ended, killed or out of host memory.") from None
        raise CancelledError

    def _rest(self) -> None:
        with self._lock:
            if self._child and self._idle is threading.current_thread():
                self._child.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._idle:
                self._idle.cancel()
            if self._child:
                self._child.close()
