"""A child Python process that trades pickled messages with its parent and never outlives it."""

import contextlib
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import IO, Any

import psutil

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = __name__.rsplit(".", 2)[0]
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
QUIET_LIBRARIES = {"HF_HUB_DISABLE_TELEMETRY": "1", "TRANSFORMERS_VERBOSITY": "error"}  # unless the user says otherwise


class Unpickler(pickle.Unpickler):
    """This package is `models` in a child, while in its parent it may be `shardchat.models`."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(re.sub(r"^(shardchat\.)?models\b", PACKAGE, module), name)


class Channel:
    """One end of the conversation. A closed far end reads as EOFError."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming, self._outgoing, self._lock = incoming, outgoing, threading.Lock()

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        with self._lock, contextlib.suppress(OSError, ValueError):  # whoever reads learns of the far end's death
            self._outgoing.write(data)
            self._outgoing.flush()

    def read(self) -> Any:
        try:
            return Unpickler(self._incoming).load()
        except (pickle.UnpicklingError, OSError) as error:  # it died in the middle of a message
            raise EOFError from error

    def close_incoming(self) -> None:
        self._incoming.close()

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._outgoing.close()


def parent_channel() -> Channel:
    """The child's end. Whatever libraries print goes to standard error from here on."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    # So is a SIGTERM to the whole group. Unlike SIG_IGN, a handler is not passed on to the programs that a child runs.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.siginterrupt(signal.SIGTERM, False)
    outgoing = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return Channel(os.fdopen(os.dup(0), "rb"), outgoing)


def kill_descendants(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()


class Child:
    """Runs `module` as a program."""

    def __init__(self, module: str, env: dict[str, str] | None = None) -> None:
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],  # -P: the current folder may hold another `models`
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**QUIET_LIBRARIES, **os.environ, **(env or {}), "PYTHONPATH": path},
        )
        assert self.process.stdin and self.process.stdout
        self._channel = Channel(self.process.stdout, self.process.stdin)
        self.has_spoken = False
        self._inbox: queue.Queue[Any] = queue.Queue()
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()
        threading.Thread(target=self._write, daemon=True).start()

    def _read(self) -> None:
        with contextlib.suppress(EOFError):
            while True:
                self._inbox.put(self._channel.read())
                self.has_spoken = True
        self._channel.close_incoming()
        self._inbox.put(EOFError)

    def _write(self) -> None:
        while (message := self._outbox.get()) is not EOFError:
            self._channel.send(message)
        self._channel.hang_up()

    def send(self, message: object) -> None:
        """Never blocks, even if the child has stopped reading."""
        self._outbox.put(message)

    def receive(self, timeout: float | None = None) -> Any:
        try:
            message = self._inbox.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError from None
        if message is EOFError:
            self._inbox.put(EOFError)
            raise EOFError
        return message

    def close(self, timeout: float = 0) -> None:
        """Ask the child to leave, and kill it and its own children if it has not within `timeout` seconds."""
        self._outbox.put(EOFError)
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            kill_descendants(self.process.pid)
            self.process.kill()
            self.process.wait()
