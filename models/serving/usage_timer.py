"""Shares out time among the requests that are on the cards together."""

import threading
import time
from collections import defaultdict
from collections.abc import Hashable
from typing import Literal

Activity = Literal["waiting", "prefill", "decode"]


class UsageTimer:
    def __init__(self) -> None:
        self.prefill_may_wait = False  # at another server, which does not say when it takes a request up
        self._active: dict[Hashable, Activity] = {}
        self._seconds: defaultdict[Hashable, float] = defaultdict(float)
        self._since, self._lock = time.monotonic(), threading.Lock()

    def set(self, request: Hashable, activity: Activity) -> None:
        with self._lock:
            now = time.monotonic()
            decoding = [one for one, doing in self._active.items() if doing == "decode"]
            sharing = decoding if decoding and self.prefill_may_wait else list(self._active)
            for one in sharing:
                self._seconds[one] += (now - self._since) / len(sharing)
            self._since, self._active[request] = now, activity
            if activity == "waiting":
                del self._active[request]

    def finish(self, request: Hashable) -> float:
        """Its share, in seconds."""
        self.set(request, "waiting")
        with self._lock:
            return self._seconds.pop(request, 0.0)
