"""Puts a time limit on calls to the hub. Its client waits for ever in some, and tries others again for minutes."""

import io
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from huggingface_hub.utils._xet import abort_xet_session
from tqdm import tqdm

from ..utils.slots import CancelledError

AT_ONCE, TICK = 4, 0.25


class Calls:
    """Runs calls in threads that can be left behind, and gives up when none has shown progress for `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self._heard_at, self._abandoned = seconds, time.monotonic(), False
        self.received: dict[str, int] = {}  # bytes of each file

    def run(self, calls: Sequence[Callable[[], Any]], tick: Callable[[], None] = lambda: None) -> list[Any]:
        """Runs the calls, and gives their results. `tick` is called here meanwhile, and may raise to cancel them."""
        results: list[Any] = [None] * len(calls)
        errors: list[Exception] = []
        waiting = enumerate(calls)

        def work() -> None:
            try:
                for number, call in waiting:
                    self._hear()
                    results[number] = call()
            except Exception as error:
                errors.append(error)

        threads = [threading.Thread(target=work, daemon=True) for _ in calls[:AT_ONCE]]
        self._hear()
        for thread in threads:
            thread.start()
        try:
            while not errors and (busy := [thread for thread in threads if thread.is_alive()]):
                if time.monotonic() - self._heard_at > self.seconds:
                    raise TimeoutError(f"no answer for {self.seconds:g} seconds")
                tick()
                busy[0].join(TICK)
            if errors:
                raise errors[0]
        except BaseException:
            self._abandoned = True
            if self.received:
                abort_xet_session()  # Xet downloads in threads of its own, which no exception of ours reaches
            for thread in threads:
                thread.join(TICK)  # one that is receiving stops, and removes its part of a file
            raise
        return results

    def _hear(self) -> None:
        if self._abandoned:
            raise CancelledError
        self._heard_at = time.monotonic()

    def bar(self, file: str) -> type:
        """The tqdm through which the hub's client tells how much of a file has come."""
        calls = self

        class Bar(tqdm):
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                kwargs.pop("name", None)
                calls._hear()
                calls.received.setdefault(file, 0)
                super().__init__(*args, **{**kwargs, "file": io.StringIO(), "disable": False})

            def update(self, n: float | None = 1) -> None:
                self.n += n or 0
                calls.received[file] = max(calls.received.get(file, 0), int(self.n))
                if n:
                    calls._hear()

            def display(self, *args: Any, **kwargs: Any) -> None:
                pass

        return Bar
