"""Finds the moments at which a video changes, from small copies of a few frames a second. Runs in the decoder process.

Each sample is compared with the latest one that counted as change. Four things are not change:

- Noise. A cell must differ by more than the noise does, and so must most of its neighbours.
- Light that drifts, and the pulse at a keyframe. The reference follows the whole picture's gain and offset.
- What drifts locally, such as a shadow. The reference also fades towards the present.
- A small patch that never rests, such as a burnt-in clock or a bush in the wind: see restless.py.
"""

import bisect
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..selection import SAMPLE_SECONDS
from . import restless

Array = np.ndarray[Any, Any]
VERSION = 2  # of the method, for the cache
CELLS = 128 * 72  # in a small copy
LEAST_AREA = 0.0013  # of the frame, for cells that changed along with their neighbours. A thing of 0.3% gives that
LEAST_NEIGHBOURS = 7  # of the nine cells around and including one
LEAST_DIFFERENCE, MOST_DIFFERENCE, NOISE_MARGIN = 7.0, 30.0, 4.5  # levels of 255; times the median difference
MOST_GAIN, MOST_OFFSET = 0.1, 12.0  # from one sample to the next. More is a light switched on, or a cut
FADE = SAMPLE_SECONDS / 30  # of the reference, at each sample
BLOCK, LEAST_BLOCK = 75, 12  # samples in which restless patches are looked for
REPORT_SECONDS = 0.4  # of work between two reports, at which the reader may pause the pass
BLACK_AND_GREY = np.array([16, 128, 128], np.float32)[:, None, None]  # what Y, Cb and Cr tend to as the light goes


def small_size(width: int, height: int) -> tuple[int, int]:
    scale = min(1, math.sqrt(CELLS / (width * height)))
    return max(8, round(width * scale)), max(8, round(height * scale))


def samples(times: Sequence[float], frames: range) -> list[int]:
    """The first and the last frame, and between them one every SAMPLE_SECONDS."""
    chosen = [frames.start]
    while chosen[-1] < frames[-1]:
        chosen.append(bisect.bisect_left(times, times[chosen[-1]] + SAMPLE_SECONDS - 1e-3, chosen[-1] + 1, frames[-1]))
    return chosen


def find(frames: list[int], copies: Iterable[Array]) -> Iterator[tuple[int, list[int]]]:
    """Yields the frame that has been reached, with those newly found to differ from what came before."""
    detector, block, reported = Detector(), list[tuple[int, Array]](), time.monotonic()
    for frame, copy in zip(frames, copies, strict=True):
        block.append((frame, copy))
        if len(block) == BLOCK or frame == frames[-1]:
            yield frame, detector.changes_in(block)
            block.clear()
        elif time.monotonic() - reported > REPORT_SECONDS:
            yield frame, []
        else:
            continue
        reported = time.monotonic()


def is_plain_change(before: Array, after: Array) -> bool:
    """Whether two copies differ in a part that is too large to be a restless patch."""
    detector = Detector()
    detector.is_change(before)
    solid = np.pad(_solid(detector.differences(after - BLACK_AND_GREY)), 1)
    return any(not restless.is_small(solid, box) for box in restless.boxes(solid))


class Detector:
    def __init__(self) -> None:
        self.patches: list[restless.Patch] = []
        # Lamps and text keep their brightness while the rest dims, so a cell may lie anywhere between these two.
        self._relit = self._unlit = np.zeros(0, np.float32)
        self._noise: Array | None = None

    def changes_in(self, block: list[tuple[int, Array]]) -> list[int]:
        if len(block) >= LEAST_BLOCK:
            self.patches = restless.patches(np.stack([copy[0] for _, copy in block]), self.patches)
        return [frame for frame, copy in block if self.is_change(copy)]

    def is_change(self, copy: Array) -> bool:
        now = copy - BLACK_AND_GREY
        if not self._relit.size:
            self._relit, self._unlit = now, now.copy()
            return False
        differs = self.differences(now)
        for patch in self.patches:  # what is taller than the patch is something else
            differs[patch.rows, patch.columns] &= differs[patch.rows, patch.columns].all(0)
        if solid_cells(differs) >= max(1, LEAST_AREA * differs.size):
            self._relit, self._unlit = now, now.copy()
            return True
        self._relit += FADE * (now - self._relit)
        self._unlit += FADE * (now - self._unlit)
        return False

    def differences(self, now: Array) -> Array:
        """The cells that differ from the reference by more than noise and light explain."""
        noise = self._follow_light(now)
        self._noise = noise if self._noise is None else self._noise + (noise - self._noise) / 10
        margin = (NOISE_MARGIN * self._noise).clip(LEAST_DIFFERENCE, MOST_DIFFERENCE)[:, None, None]
        relit, unlit = now - self._relit, now - self._unlit
        return np.asarray(((np.minimum(relit, unlit) > margin) | (np.maximum(relit, unlit) < -margin)).any(0))

    def _follow_light(self, now: Array) -> Array:
        """Gives the reference the present light. Returns each plane's median difference after that."""
        new, old = now[:, 2::5, 2::5].reshape(3, -1), self._relit[:, 2::5, 2::5].reshape(3, -1)
        gain = float(_median((new[:1] + 32) / (old[:1].clip(0) + 32))[0])
        gain = min(max(gain, 1 - MOST_GAIN), 1 + MOST_GAIN)
        left = new - gain * old
        offset = _median(left).clip(-MOST_OFFSET, MOST_OFFSET)
        self._relit *= gain
        self._relit += offset[:, None, None]
        return _median(np.abs(left - offset[:, None]))


def _median(rows: Array) -> Array:
    """Of each row. Several times as quick as `np.median` at this size."""
    return np.sort(rows)[:, rows.shape[1] // 2]


def solid_cells(differs: Array) -> int:
    return int(np.count_nonzero(_solid(differs)))


def _solid(differs: Array) -> Array:
    cells = differs.view(np.uint8)
    columns = cells[:-2] + cells[1:-1] + cells[2:]
    return columns[:, :-2] + columns[:, 1:-1] + columns[:, 2:] >= LEAST_NEIGHBOURS
