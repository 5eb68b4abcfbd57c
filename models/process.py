"""Calls the functions of a helper process, which can be killed, and which never outlives its parent.

The worker, the decoders, Whisper, the index model and the tests of the cards all run in one. A helper takes one call at
a time. A call sends any number of reports and results, and then ends, perhaps with an error.
"""

import contextlib
import gc
import importlib
import io
import math
import operator
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import IO, Any, NoReturn

import psutil

from .errors import UserError, gist
from .utils.slots import CancelledError, Slots

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = __name__.rpartition(".")[0]
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
QUIET_LIBRARIES = {"HF_HUB_DISABLE_TELEMETRY": "1", "TRANSFORMERS_VERBOSITY": "error"}  # unless the user says otherwise
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

RESULTS_AHEAD = 2  # of those that the parent has taken. A pipe alone would hold thousands of small ones
START_SECONDS = 60  # a new process may be slow to start on a busy machine, which is no hang
POLL_SECONDS = 0.1  # between two checks for a cancellation
HEARTBEAT_SECONDS = 0.25
ENDING_SECONDS = 0.2  # within which a call ends once its last result has been taken
GRACE_SECONDS = 5  # that a helper has to end by itself after its parent has hung up
IDLE_SHARE = 0.01  # of a core. A process that uses less is waiting for something other than its turn
SMALL_MODEL_IDLE_SECONDS = 120
SMALL_MODEL_TIMEOUT = 20  # in units of --hang-timeout, as for a model's step on the CPU

OnReport = Callable[[Any], None]


class HelperError(Exception):
    """A call did not finish, for a reason that its caller has to put into words."""


class HungError(HelperError):
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class DiedError(HelperError):
    pass


class FailedError(HelperError):
    """The function raised an error other than a UserError. The traceback is this error's note."""

    def __init__(self, cause: str, errno: int | None) -> None:
        self.cause = cause
        self.errno = errno


class Helper:
    """The parent's end of a helper, which offers the functions of `module`, or the methods of a class in it."""

    def __init__(self, module: str, env: dict[str, str], class_name: str = "") -> None:
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self.process = subprocess.Popen(
            # -P, since the current folder may hold another `models`
            [sys.executable, "-P", "-c", "from models.process import serve; serve()", module, class_name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**QUIET_LIBRARIES, **os.environ, **env, "PYTHONPATH": path},
        )
        self.is_busy = False  # it stays so after a call that did not reach its end
        self._has_started = False
        self._inbox = queue.SimpleQueue[tuple[str, Any]]()
        self._outbox = queue.SimpleQueue[object]()  # so that sending never blocks, even if the helper is stuck
        threading.Thread(target=self._read, args=(self.process.stdout,), daemon=True).start()
        threading.Thread(target=self._write, args=(self.process.stdin,), daemon=True).start()

    def call(self, function: str, *arguments: object, **options: Any) -> Any:
        """Returns the function's one result. It takes the options of `stream`."""
        [result] = self.stream(function, *arguments, **options)
        return result

    def stream(
        self,
        function: str,
        *arguments: object,
        timeout: float,
        cancelled: threading.Event | None = None,
        on_report: OnReport = lambda _: None,
        waits_while_computing: bool = False,
    ) -> Generator[Any, None, None]:
        """Yields the function's result, or each item if that is an iterator.

        `timeout` bounds the time between two messages. With `waits_while_computing` it is counted in seconds of a core,
        of which a busy machine gives few.
        """
        self.is_busy = True
        self._send("call", function, arguments)
        while True:
            match self._receive(timeout, cancelled, waits_while_computing):
                case "started", _:
                    self._has_started = True
                case "report", report:
                    on_report(report)
                case "result", result:
                    try:
                        yield result
                    except GeneratorExit:  # a reader that has all it asked for leaves just before the end
                        with contextlib.suppress(queue.Empty):
                            self.is_busy = self._inbox.get(timeout=ENDING_SECONDS)[0] != "end"
                        raise
                    self._send("taken")
                case "end", error:
                    self.is_busy = False
                    if error:
                        raise error
                    return
                case "fatal", error:
                    raise error

    def tell(self, function: str, *arguments: object) -> None:
        """Has the helper run a quick function at once, beside the call at hand. No result comes back."""
        self._send("tell", function, arguments)

    def close(self, timeout: float = 0) -> None:
        """Hangs up, and kills the helper and its own children if it has not ended within `timeout` seconds."""
        self._outbox.put(None)
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            kill_descendants(self.process.pid)
            self.process.kill()
            self.process.wait()

    def _send(self, kind: str, function: str = "", arguments: tuple[object, ...] = ()) -> None:
        # Pickled apart, since unpickling imports modules, which two of a helper's threads must not do at once.
        self._outbox.put((kind, function, pickle.dumps(arguments)))

    def _receive(
        self, timeout: float, cancelled: threading.Event | None, waits_while_computing: bool
    ) -> tuple[str, Any]:
        seconds = timeout if self._has_started else max(timeout, START_SECONDS)
        deadline = time.monotonic() + seconds
        first = used = self._cpu_seconds() if waits_while_computing else 0.0
        while not (cancelled and cancelled.is_set()):
            with contextlib.suppress(queue.Empty):
                return self._inbox.get(timeout=POLL_SECONDS if cancelled else min(seconds, threading.TIMEOUT_MAX))
            if time.monotonic() >= deadline:
                before, used = used, self._cpu_seconds()
                if not waits_while_computing or used - before < IDLE_SHARE * seconds or used - first > seconds:
                    raise HungError(seconds)
                deadline = time.monotonic() + seconds
        raise CancelledError

    def _cpu_seconds(self) -> float:
        with contextlib.suppress(psutil.Error):
            return sum(psutil.Process(self.process.pid).cpu_times()[:4])
        return 0.0

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            for message in _messages(pipe):
                self._inbox.put(message)
        self._inbox.put(("fatal", DiedError()))

    def _write(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:  # the reader learns of the helper's death
            for message in iter(self._outbox.get, None):
                pipe.write(pickle.dumps(message))
                pipe.flush()


class HelperPool:
    """Helpers on the CPU, one for each call at hand. All but `kept` of them end once they have been idle."""

    def __init__(self, module: str, class_name: str = "", *, kept: int, idle_seconds: float) -> None:
        self.env = ON_THE_CPU
        self._module, self._class_name = module, class_name
        self._kept, self._idle_seconds = kept, idle_seconds
        self._idle: dict[Helper, threading.Timer] = {}
        self._started = weakref.WeakSet[Helper]()
        self._closed = False
        self._lock = threading.Lock()

    def warm(self) -> None:
        """Starts a helper ahead of the first call."""
        self._give_back(self._borrow())

    def stream(self, function: str, *arguments: object, **options: Any) -> Generator[Any, None, None]:
        """Works as `Helper.stream` does. A helper that hangs, or whose call is cancelled, is killed."""
        helper = self._borrow()
        try:
            yield from helper.stream(function, *arguments, **options)
        except DiedError:
            if self._closed:
                raise CancelledError from None
            raise
        finally:
            if helper.is_busy:
                helper.close()
            else:
                self._give_back(helper)

    def close(self) -> None:
        """Ends every helper, also one that is at work."""
        with self._lock:
            self._closed = True
            for timer in self._idle.values():
                timer.cancel()
            for helper in self._started:
                helper.close()

    def _borrow(self) -> Helper:
        with self._lock:
            if self._closed:
                raise CancelledError
            while self._idle:
                helper, timer = self._idle.popitem()
                timer.cancel()
                if helper.process.poll() is None:
                    return helper
                helper.close()
            helper = Helper(self._module, self.env, self._class_name)
            self._started.add(helper)
            return helper

    def _give_back(self, helper: Helper) -> None:
        timer = threading.Timer(self._idle_seconds, self._expire, [helper])
        timer.daemon = True
        with self._lock:
            self._idle[helper] = timer
            if len(self._idle) > self._kept:
                timer.start()

    def _expire(self, helper: Helper) -> None:
        with self._lock:
            if self._idle.get(helper) is not threading.current_thread() or len(self._idle) <= self._kept:
                return
            del self._idle[helper]
        helper.close()


class SmallModel(HelperPool):
    """A model such as Whisper, which runs on the CPU in one helper."""

    def __init__(self, module: str, name: str) -> None:
        super().__init__(module, kept=0, idle_seconds=SMALL_MODEL_IDLE_SECONDS)
        self._name = name
        self.slot = Slots(1)  # held for one call at a time, so that a question gets in between those of a scan

    def call(self, function: str, model: str, *arguments: object, hang_timeout: float, **options: Any) -> Any:
        """Returns the function's result, or raises a UserError. The caller holds the `slot`."""
        try:
            [result] = self.stream(function, model, *arguments, timeout=hang_timeout * SMALL_MODEL_TIMEOUT, **options)
        except HungError as error:
            raise UserError("{name} hung for {seconds:.0f} seconds.", name=self._name, seconds=error.seconds) from None
        except DiedError:
            raise UserError("The process of {name} ended, killed or out of host memory.", name=self._name) from None
        except FailedError as error:
            raise UserError("{model} failed ({cause}).", model=model, cause=error.cause) from None
        return result


@contextlib.contextmanager
def lasting_imports() -> Iterator[None]:
    """Spares the garbage collector the million lasting objects that importing torch, transformers or Gradio creates.

    It is only for a process's start, since whatever exists when the block ends is exempt from collection for good.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class _Unpickler(pickle.Unpickler):
    """This package is `models` in a helper, while in its parent it may be `shardchat.models`."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(re.sub(r"^(shardchat\.)?models\b", PACKAGE, module), name)


def _messages(pipe: IO[bytes]) -> Iterator[Any]:
    """Yields messages until the far end hangs up, or dies in the middle of one."""
    with contextlib.suppress(EOFError, pickle.UnpicklingError, OSError):
        while True:
            yield _Unpickler(pipe).load()


def kill_descendants(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()


class _Server:
    """The helper's own end. Calls run in the main thread, while another thread listens to the parent."""

    def __init__(self) -> None:
        self.stop: Callable[[], object] | None = None
        self._target: object = None
        self._is_busy = True
        self._calls = queue.SimpleQueue[tuple[str, bytes, threading.Semaphore] | None]()
        self._sending = threading.Lock()
        self._pipe = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # whatever libraries print goes to standard error

    def send(self, kind: str, value: object = None) -> None:
        data = pickle.dumps((kind, value))
        with self._sending, contextlib.suppress(OSError):  # the listener learns of the parent's death
            self._pipe.write(data)
            self._pipe.flush()

    def run(self, module: str, class_name: str) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            with lasting_imports():
                imported = importlib.import_module(module)
            self._target = getattr(imported, class_name)() if class_name else imported
        except Exception as error:
            abort(error)
        self._is_busy = False
        self.send("started")
        for call in iter(self._calls.get, None):
            self._answer(*call)

    def _answer(self, function: str, arguments: bytes, room: threading.Semaphore) -> None:
        self._is_busy = True
        try:
            returned = self._invoke(function, arguments)
            for result in returned if isinstance(returned, Iterator) else [returned]:
                self.send("result", result)
                room.acquire()
        except Exception as error:
            self._end_call(_portable(error))
        else:
            self._end_call(None)

    def _end_call(self, error: Exception | None) -> None:
        self._is_busy = False
        self.send("end", error)

    def _invoke(self, function: str, arguments: bytes) -> Any:
        return operator.attrgetter(function)(self._target)(*_Unpickler(io.BytesIO(arguments)).load())

    def _listen(self) -> None:
        try:
            for kind, function, arguments in _messages(os.fdopen(os.dup(0), "rb")):
                if kind == "call":
                    room = threading.Semaphore(RESULTS_AHEAD)
                    self._calls.put((function, arguments, room))
                elif kind == "taken":
                    room.release()
                else:
                    self._invoke(function, arguments)
            self._calls.put(None)
            if self.stop:
                self.stop()
            if self.stop or not self._is_busy:
                time.sleep(GRACE_SECONDS)
        except Exception as error:
            abort(error)
        _die()


_server: _Server
_next_heartbeat = math.inf  # none is ever due outside a helper


def serve() -> None:
    """Answers the parent's calls, as the main function of every helper."""
    global _server, _next_heartbeat
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    # So is a SIGTERM to the whole group. Unlike SIG_IGN, a handler is not passed on to the programs that a helper runs.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.siginterrupt(signal.SIGTERM, False)
    _server = _Server()
    _next_heartbeat = 0.0
    _server.run(*sys.argv[1:])


def report_to_parent(report: object) -> None:
    """Sends a report, from any of a helper's threads. Each one also shows that the helper has not hung."""
    _server.send("report", report)


def heartbeat() -> None:
    """Shows that a long pass with nothing else to send has not hung. It is cheap enough to call for each packet."""
    global _next_heartbeat
    if time.monotonic() >= _next_heartbeat:
        _next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
        report_to_parent(None)


def on_hangup(stop: Callable[[], object]) -> None:
    """Names the function that makes the call at hand return. A busy helper that has none just dies."""
    _server.stop = stop


def abort(error: Exception) -> NoReturn:
    """Ends the helper, and fails the call at hand with this error."""
    _server.send("fatal", _portable(error))
    _die()


def _portable(error: Exception) -> Exception:
    """Returns an error that can be unpickled without the library that raised it."""
    if isinstance(error, UserError):
        return error
    failure = FailedError(gist(error), getattr(error, "errno", None))
    failure.add_note("".join(traceback.format_exception(error)))
    return failure


def _die() -> NoReturn:
    """Exits without tidying up, which a ruined CUDA context can make last for ever."""
    kill_descendants(os.getpid())
    os._exit(1)
