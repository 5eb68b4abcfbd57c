"""How busy each card is, as NVML measures it. Asking NVML opens no CUDA context."""

import contextlib
import functools
import threading
import time

import pynvml

FRESH_SECONDS = 3.0  # for which a reading is given out
PAUSE_SECONDS = 0.5  # the least between two readings


class Utilization:
    """Reads in a thread of its own, and only while someone asks, since a driver may keep its caller waiting."""

    def __init__(self) -> None:
        self._latest: tuple[float, dict[int, int]] = (0.0, {})
        self._reading = threading.Lock()

    def percents(self) -> dict[int, int]:
        """The share of the last moment in which each GPU ran a kernel. A card that does not say is left out."""
        if self._reading.acquire(blocking=False):
            threading.Thread(target=self._refresh, daemon=True).start()
        read_at, percents = self._latest
        return percents if time.monotonic() - read_at < FRESH_SECONDS else {}

    def _refresh(self) -> None:
        try:
            percents = _read()
            self._latest = time.monotonic(), percents
            time.sleep(PAUSE_SECONDS)
        finally:
            self._reading.release()


def _read() -> dict[int, int]:
    percents = {}
    for gpu in range(_count()):
        with contextlib.suppress(pynvml.NVMLError):  # as under MIG
            percents[gpu] = pynvml.nvmlDeviceGetUtilizationRates(pynvml.nvmlDeviceGetHandleByIndex(gpu)).gpu
    return percents


@functools.cache
def _count() -> int:
    """Opens NVML for the life of the process, and counts its cards."""
    try:
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError:
        return 0
