"""A process in which a small model runs on the CPU: started when it is needed, and ended when it is idle or stuck."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from .conversation import Progress
from .errors import UserError, gist
from .utils.process import Child, parent_channel
from .utils.slots import CancelledError, Slots

ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
IDLE_SECONDS = 120
TIMEOUT = 20  # in units of --hang-timeout, as for a model's step on the CPU
Report = Callable[[Progress], None]


class SideProcess:
    def __init__(self, module: str, name: str) -> None:
        self._module, self._name = module, name
        self.slot = Slots(1)  # held for one job at a time, so that a question gets in between those of a scan
        self._child: Child | None = None
        self._idle: threading.Timer | None = None
        self._closed = False
        self._lock = threading.Lock()

    def call(self, job: object, hang_timeout: float, cancelled: threading.Event, report: Report) -> Any:
        """For whoever holds the `slot`."""
        child = self._start()
        try:
            child.send(job)
            while isinstance(message := self._receive(child, hang_timeout * TIMEOUT, cancelled), Progress):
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
                self._child = Child(self._module, ENVIRONMENT)
            return self._child

    def _receive(self, child: Child, seconds: float, cancelled: threading.Event) -> Any:
        deadline = time.monotonic() + seconds
        while not cancelled.is_set() and not self._closed:
            try:
                return child.receive(0.1)
            except TimeoutError:
                if time.monotonic() > deadline:
                    raise UserError(
                        "{name} hung for {seconds:.0f} seconds.", name=self._name, seconds=seconds
                    ) from None
            except EOFError:
                if not self._closed:
                    raise UserError(
                        "The process of {name} ended, killed or out of host memory.", name=self._name
                    ) from None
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


def serve(work: Callable[[Any, Report], object]) -> None:
    """The process's own side. Each job names its `model`. It ends as soon as its parent hangs up."""
    channel, jobs = parent_channel(), queue.SimpleQueue[Any]()

    def receive() -> None:
        with contextlib.suppress(EOFError):
            while True:
                jobs.put(channel.read())
        os._exit(0)

    threading.Thread(target=receive, daemon=True).start()
    while job := jobs.get():
        try:
            channel.send(work(job, channel.send))
        except UserError as error:
            channel.send(error)
        except Exception as error:
            channel.send(UserError("{model} failed ({cause}).", model=job.model, cause=gist(error)))
