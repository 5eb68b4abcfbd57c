"""The CPU and the host's memory."""

import functools
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import psutil

from ..process import CORES
from ..utils.units import MIB
from .cards import Card

USUAL_BANDWIDTH = 50  # GB/s, as of two channels of DDR4
PROBE_BYTES = 256 * MIB  # more than a processor's caches hold


@dataclass(frozen=True)
class Host:
    """The machine around the cards, as the planner sees it."""

    free: int
    total: int
    cores: int
    is_imagined: bool = False

    @classmethod
    def here(cls, releases: int = 0) -> "Host":
        """This machine, once the model in use has given back so many bytes."""
        memory = psutil.virtual_memory()
        return cls(memory.available + releases, memory.total, _physical_cores())

    @classmethod
    def imagined(cls, free: int) -> "Host":
        return cls(free, free, _physical_cores(), is_imagined=True)

    @property
    def card(self) -> Card:
        return Card("cpu", self.free, self.total)

    @property
    def bandwidth(self) -> float:
        """The GB/s at which the cores read memory. This machine's is measured at the first use."""
        return USUAL_BANDWIDTH if self.is_imagined else _measured_bandwidth(self.cores)


def _physical_cores() -> int:
    return min(CORES, psutil.cpu_count(logical=False) or CORES)


@functools.cache
def _measured_bandwidth(cores: int) -> float:
    import numpy as np  # late, since importing shardchat must stay quick

    pieces = np.array_split(np.ones(PROBE_BYTES // 4, np.int32), cores)
    seconds = []
    with ThreadPoolExecutor(cores) as threads:
        for _ in range(3):
            start = time.perf_counter()
            list(threads.map(np.max, pieces))
            seconds.append(time.perf_counter() - start)
    return max(1, round(PROBE_BYTES / min(seconds) / 1e9))
