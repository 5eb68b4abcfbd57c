"""Finds the moments at which a video changes, from small copies of a few frames a second. Runs in the decoder process.

Each sample is compared with the latest one that counted as change. Four things are not change:

- Noise. A cell must differ by more than the noise does, and so must most of its neighbours.
- Light that drifts, and the pulse at a keyframe. The reference follows the whole picture's gain and offset.
- What drifts locally, such as a shadow. The reference also fades towards the present.
- A small patch that never rests, such as a burnt-in clock or a bush in the wind.
"""

import bisect
import collections
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ..selection import SAMPLE_SECONDS
from ..source import Source

Array = np.ndarray[Any, Any]
T = TypeVar("T")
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

# These find the restless patches.
TICK_DIFFERENCE, TICK_SHARE = 12, 0.13  # a cell ticks if it differs so much in this share of the samples
MOST_AREA, MOST_HEIGHT = 0.012, 0.12  # of the frame, for one patch
MOST_TOTAL_AREA = 0.04  # with more than this, as in rain, all counts as change
INK = 24  # levels of 255, by which a stroke of text differs from the cells above or below it
LINE_BEFORE, LINE_AFTER = 16, 3  # the date and the hour lie within so many of the digits' heights
TENS = 1  # the digit that changes every ten seconds lies within so many

# These tell whether a video changes throughout.
Read = Callable[[list[int]], Iterator[Array]]
BUSY_VERSION = 1  # of the method, for the cache
PLACES = 10  # in a round
ROUNDS = 3  # each after the first excuses one place at rest
GAPS = (0.1, 0.2, 0.4, 0.6, 0.8, 1.2)  # seconds from a place's first frame to its second
INTO_GROUP = 2.5  # seconds past its keyframe, for one place, as a slide show has keyframes just where it moves
LEAST_SECONDS = 2 * PLACES * GAPS[-1]  # of a video that is worth sampling
GOLDEN = 0.618034  # its multiples fall into step with nothing that repeats


def small_size(width: int, height: int) -> tuple[int, int]:
    scale = min(1, math.sqrt(CELLS / (width * height)))
    return max(8, round(width * scale)), max(8, round(height * scale))


def samples(times: Sequence[float], frames: range) -> list[int]:
    """Gives the first and the last frame, and between them one every SAMPLE_SECONDS."""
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


def _solid_change(before: Array, after: Array) -> Array:
    """Marks the cells in which two copies differ along with their neighbours."""
    detector = Detector()
    detector.is_change(before)
    return np.pad(_solid(detector.differences(after - BLACK_AND_GREY)), 1)


def _is_plain_change(before: Array, after: Array) -> bool:
    """Whether two copies differ in a part that is too large to be a restless patch."""
    solid = _solid_change(before, after)
    return any(not _is_small(solid, box) for box in _boxes(solid))


@dataclass(frozen=True)
class Patch:
    rows: slice
    columns: slice
    is_text: bool


def restless_patches(lumas: Array, earlier: list[Patch]) -> list[Patch]:
    """Finds the small patches that never rest, in lumas of [samples, height, width].

    A patch is left out and nothing around it, unless it is the last digit of a line of text. Then the rest of that line
    is left out too, provided that it changes as seldom as a clock's minutes do. Where a busy scene hides a clock, it is
    still where it was `earlier`.
    """
    steps = np.maximum(lumas[1:], lumas[:-1]) - np.minimum(lumas[1:], lumas[:-1])
    noise = np.sort(steps[:, 2::5, 2::5].reshape(len(steps), -1)).mean(0)
    ticks = steps > max(TICK_DIFFERENCE, int(NOISE_MARGIN * noise[len(noise) // 2]))
    counts = np.stack([third.sum(0, dtype=np.uint8) for third in np.array_split(ticks, 3)])
    restless = counts.all(0) & (counts.sum(0) >= TICK_SHARE * len(ticks))
    small = [box for box in _boxes(restless) if _is_small(restless, box)]
    found = [_with_its_line(rows, columns, lumas, ticks) for rows, columns in small]
    if sum(restless[box].size for box in small) > MOST_TOTAL_AREA * restless.size:
        found = [patch for patch in found if patch.is_text]
    return found if any(patch.is_text for patch in found) else found + [one for one in earlier if one.is_text]


def _runs(flags: Array, widest_gap: int = 0) -> Iterator[slice]:
    places = np.flatnonzero(flags)
    for run in np.split(places, np.flatnonzero(np.diff(places) > widest_gap + 1) + 1) if len(places) else ():
        yield slice(int(run[0]), int(run[-1]) + 1)


def _is_small(cells: Array, box: tuple[slice, slice]) -> bool:
    rows, _ = box
    return bool(rows.stop - rows.start <= MOST_HEIGHT * len(cells) and cells[box].sum() <= MOST_AREA * cells.size)


def _boxes(cells: Array) -> Iterator[tuple[slice, slice]]:
    for band in _runs(cells.sum(1)):
        for columns in _runs(cells[band].sum(0), widest_gap=2):
            for rows in _runs(cells[band, columns].sum(1)):
                yield slice(band.start + rows.start, band.start + rows.stop), columns


def _with_its_line(digits: slice, columns: slice, lumas: Array, ticks: Array) -> Patch:
    rows, height = slice(max(0, digits.start - 1), digits.stop + 1), digits.stop - digits.start
    line = np.median(lumas[::8, rows], axis=0)
    has_ink = np.abs(np.diff(line, axis=0)).max(0) > INK
    has_ink[columns] = True
    text = next(run for run in _runs(has_ink, widest_gap=height) if run.start <= columns.start < run.stop)
    first = max(text.start, columns.start - LINE_BEFORE * height)
    last = min(text.stop, columns.stop + LINE_AFTER * height)
    if columns.start - first < 2 * height:  # too little for the hour and the minute
        return Patch(rows, slice(max(0, columns.start - 1), columns.stop + 1), is_text=False)
    near = slice(max(0, columns.start - TENS * height - 1), columns.stop + TENS * height)
    far = np.concatenate([ticks[:, rows, first : near.start], ticks[:, rows, near.stop : last]], axis=2)
    is_quiet = int(np.count_nonzero(far.sum((1, 2)) > 2 * height)) <= 1
    return Patch(rows, slice(max(0, first - 1), last + 1) if is_quiet else near, is_text=is_quiet)


class Detector:
    def __init__(self) -> None:
        self.patches: list[Patch] = []
        # Lamps and text keep their brightness while the rest dims, so a cell may lie anywhere between these two.
        self._relit = self._unlit = np.zeros(0, np.float32)
        self._noise: Array | None = None

    def changes_in(self, block: list[tuple[int, Array]]) -> list[int]:
        if len(block) >= LEAST_BLOCK:
            self.patches = restless_patches(np.stack([copy[0] for _, copy in block]), self.patches)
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
        """Marks the cells that differ from the reference by more than noise and light explain."""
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


class LiveDetector:
    """Judges each sample as it comes, by the restless patches of those before it."""

    def __init__(self) -> None:
        self._detector = Detector()
        self._lumas: collections.deque[Array] = collections.deque(maxlen=BLOCK)
        self._judged: Array | None = None  # the latest sample that was judged
        self._count = 0

    def judge(self, samples: Iterable[tuple[T, Array]]) -> Iterator[tuple[T, bool]]:
        """Tells of each sample whether it is a change.

        In the first seconds, a small thing cannot be told from a clock. So from such a change on, the samples are held
        until the patches are known, or something larger happens.
        """
        held: list[tuple[T, Array]] = []
        for sample, copy in samples:
            self._lumas.append(copy[0])
            self._count += 1
            if self._count % (LEAST_BLOCK if self._count < BLOCK else BLOCK) == 0:
                self._detector.patches = restless_patches(np.stack(self._lumas), self._detector.patches)
            held.append((sample, copy))
            if self._count < LEAST_BLOCK and self._judged is not None:
                is_in_doubt = len(held) > 1 or _solid_change(self._judged, copy).any()
                if is_in_doubt and not _is_plain_change(self._judged, copy):
                    continue
            self._judged = copy
            yield from ((one, self._detector.is_change(its_copy)) for one, its_copy in held)
            held.clear()
        yield from ((one, self._detector.is_change(its_copy)) for one, its_copy in held)


def _median(rows: Array) -> Array:
    """Gives each row's median, several times as quick as `np.median` at this size."""
    return np.sort(rows)[:, rows.shape[1] // 2]


def solid_cells(differs: Array) -> int:
    return int(np.count_nonzero(_solid(differs)))


def _solid(differs: Array) -> Array:
    cells = differs.view(np.uint8)
    columns = cells[:-2] + cells[1:-1] + cells[2:]
    return columns[:, :-2] + columns[:, 1:-1] + columns[:, 2:] >= LEAST_NEIGHBOURS


def is_busy(source: Source, span: range, read: Read) -> bool:
    """Tells from a sample whether a video changes throughout, in which case finding its events would be of no use.

    The sample is a few places spread over the video, each at a keyframe, where frames cost least. In doubt the answer
    is no, and the change pass decides. `read` gives the small copies of some frames.
    """
    if source.times[span[-1]] - source.times[span.start] < LEAST_SECONDS or not _has_keyframes(source, span):
        return False
    at_rest = 0
    for number in range(ROUNDS):
        places = _places(source, span, number)
        gap = _least_gap(source, span, _into_group(source, span, places.pop(PLACES // 2)), read)
        for tried in sorted({gap or GAPS[0], GAPS[-1]}):
            places = _at_rest(source, span, places, tried, read)
        at_rest += len(places) + (gap is None)
        if at_rest <= number or at_rest >= ROUNDS:
            break
    return at_rest < ROUNDS


def _has_keyframes(source: Source, span: range) -> bool:
    """Without keyframes, a sample would cost as much as the pass."""
    return bool(source.entries) and source.entries[span.start] < source.entries[span[-1]]


def _places(source: Source, span: range, round_number: int) -> list[int]:
    """Picks a time in each of PLACES equal stretches, and goes back to its keyframe unless that is a stretch away."""
    start = source.times[span.start]
    stretch = (source.times[span[-1]] - GAPS[-1] - start) / PLACES
    places = []
    for number in range(PLACES):
        share = (round_number * PLACES + number + 1) * GOLDEN % 1
        frame = _frame_from(source, span, start + (number + share) * stretch)
        group = source.group_of(frame)
        if group.start >= span.start and source.times[frame] - source.times[group.start] < stretch:
            frame = group.start
        places.append(frame)
    return places


def _into_group(source: Source, span: range, frame: int) -> int:
    group = source.group_of(frame)
    middle = source.times[group[len(group) // 2]]
    return max(frame, _frame_from(source, span, min(middle, source.times[group.start] + INTO_GROUP)))


def _least_gap(source: Source, span: range, place: int, read: Read) -> float | None:
    """Finds the shortest gap that shows change at one place. The others try it first, since longer ones cost more."""
    later = {gap: _frame_from(source, span, source.times[place] + gap) for gap in GAPS}
    copies = _copies([place, *later.values()], read)
    return next((gap for gap in GAPS if _is_plain_change(copies[place], copies[later[gap]])), None)


def _at_rest(source: Source, span: range, places: list[int], gap: float, read: Read) -> list[int]:
    """Gives the places at which nothing plainly changes within `gap` seconds."""
    later = {place: _frame_from(source, span, source.times[place] + gap) for place in places}
    copies = _copies([*later, *later.values()], read)
    return [place for place in places if not _is_plain_change(copies[place], copies[later[place]])]


def _copies(frames: list[int], read: Read) -> dict[int, Array]:
    ordered = sorted(set(frames))
    return dict(zip(ordered, read(ordered), strict=True))


def _frame_from(source: Source, span: range, time: float) -> int:
    return bisect.bisect_left(source.times, time - 1e-3, span.start, span[-1])
