"""Divides a video into windows, and chooses each one's frames, from the moments at which it changes or has speech."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..conversation import Cue
from .selection import SAMPLE_SECONDS

STEP_SECONDS = 1.6  # between two frames while things change, so that whatever lasts two seconds is in one
SHORTEST_SECONDS = 0.01  # of a window. A shorter one would be given as lasting no time
LEAST_STILL_SECONDS = 4.0  # a shorter pause is part of the change around it
LEAST_SILENT_SECONDS = 10.0  # a shorter pause is part of the speech around it


@dataclass(frozen=True)
class Sample:
    """A frame, and the segment that it stands for."""

    frame: int
    start: float
    end: float


@dataclass(frozen=True)
class Segment:
    """A window before it is watched. Its times are the file's own."""

    still: bool
    samples: tuple[Sample, ...]

    @property
    def start(self) -> float:
        return self.samples[0].start

    @property
    def end(self) -> float:
        return self.samples[-1].end


@dataclass(frozen=True)
class Divider:
    times: Sequence[float]  # of every frame
    longest: float  # seconds in a window with change
    most_frames: int  # in a window
    step: float = STEP_SECONDS
    shows_endings: bool = False  # one more frame, just before things come to rest, tells when a thing left

    def divide(self, changes: list[int], start: float, end: float) -> Iterator[Segment]:
        """They cover `start` to `end` with no gap. `changes` are the frames that differ from what came before."""
        for burst in bursts([self.times[frame] for frame in changes]):
            # A change took place at some time since the sample before it.
            begins = burst[0] - SAMPLE_SECONDS / 2
            if begins > start + SHORTEST_SECONDS:
                yield self._still(start, start := begins)
            ends = burst[-1] + SAMPLE_SECONDS / 2
            is_last = ends + SAMPLE_SECONDS >= end
            yield from self._pack(self._moments(burst, start, start := end if is_last else ends, is_last))
        if start < end:
            yield self._still(start, end)

    def with_speech(self, segments: Iterable[Segment], cues: Sequence[Cue]) -> list[Segment]:
        """Speech is activity too, so a still stretch is divided into windows for as long as someone speaks in it."""
        windows: list[Segment] = []
        spoken = _spoken_spans(cues)
        for segment in segments:
            if not segment.still:
                windows.append(segment)
                continue
            start = segment.start
            for first, last in spoken:
                if last <= start or first >= segment.end or start == segment.end:
                    continue
                if first - start >= LEAST_SILENT_SECONDS:
                    windows.append(self._still(start, first))
                    start = first
                end = last if segment.end - last >= LEAST_SILENT_SECONDS else segment.end
                self._add_speech(windows, start, end)
                start = end
            if start < segment.end:
                windows.append(self._still(start, segment.end))
        return windows

    def _add_speech(self, windows: list[Segment], start: float, end: float) -> None:
        """A brief change just before the speech, such as to the next slide, begins the speech's first window."""
        leading: tuple[Sample, ...] = ()
        if windows and not windows[-1].still:
            change = windows[-1]
            seconds = change.end - change.start
            if seconds < SAMPLE_SECONDS + SHORTEST_SECONDS:  # a cut, whose frame is the still picture
                start = windows.pop().start
            elif seconds < min(LEAST_STILL_SECONDS, self.longest / 3) and len(change.samples) < self.most_frames:
                leading = windows.pop().samples
        origin = leading[0].start if leading else start
        count = math.ceil((end - origin) / self.longest - 1e-9)
        edges = [start, *(origin + (end - origin) * number / count for number in range(1, count)), end]
        for left, right in itertools.pairwise(edges):
            windows.append(Segment(False, leading + self._still(left, right).samples))
            leading = ()

    def _on_screen(self, time: float) -> int:
        return max(0, bisect.bisect_right(self.times, time + 1e-6) - 1)

    def _still(self, start: float, end: float) -> Segment:
        return Segment(True, (Sample(self._on_screen((start + end) / 2), start, end),))

    def _moments(self, burst: list[float], start: float, end: float, is_last: bool) -> Iterator[Sample]:
        """What the last change leaves on the screen is shown by the still segment after it, if there is one."""
        picks = list(self._picks(burst))
        if self.shows_endings and len(burst) > 1 and burst[-2] > picks[-1] + 1.5 * SAMPLE_SECONDS:
            picks.append(burst[-2])
        if is_last and picks[-1] < burst[-1]:
            picks.append(burst[-1])
        edges = [start]
        for earlier, later in itertools.pairwise(picks):
            first, last = burst[bisect.bisect_right(burst, earlier)], burst[bisect.bisect_right(burst, later) - 1]
            edge = min(max((earlier + later) / 2, first - SAMPLE_SECONDS / 2), last)
            edges.append(edge if edges[-1] + SHORTEST_SECONDS < edge < end - SHORTEST_SECONDS else edges[-1])
        for pick, (begins, ends) in zip(picks, itertools.pairwise([*edges, end]), strict=True):
            pieces = math.ceil((ends - begins) / self.longest - 1e-9)
            for left, right in itertools.pairwise(
                [*(begins + (ends - begins) * n / pieces for n in range(pieces)), ends]
            ):
                yield Sample(self._on_screen(pick if left <= pick < right else (left + right) / 2), left, right)

    def _picks(self, burst: list[float]) -> Iterator[float]:
        """One time in every step, except while nothing changes."""
        time = self._into(burst, 0)
        while True:
            yield time
            following = bisect.bisect_right(burst, time)
            if following == len(burst):
                return
            time = round(time + self.step, 6)
            time = time if burst[following] <= time else self._into(burst, following)
            if time >= burst[-1] - 1e-3:
                return

    def _into(self, burst: list[float], index: int) -> float:
        """A thing that comes into view is seen better a little later, provided that it goes on moving."""
        half = min(self.step, STEP_SECONDS) / 2
        later = bisect.bisect_right(burst, burst[index] + half + 1e-3)
        goes_on = later < len(burst) and burst[later] <= burst[index] + 2 * half
        return round(burst[index] + half, 6) if goes_on else burst[index]

    def _pack(self, samples: Iterator[Sample]) -> Iterator[Segment]:
        window: list[Sample] = []
        for sample in samples:
            if window and (len(window) == self.most_frames or sample.end - window[0].start > self.longest):
                yield Segment(False, tuple(window))
                window = []
            window.append(sample)
        yield Segment(False, tuple(window))


def _spoken_spans(cues: Sequence[Cue]) -> list[tuple[float, float]]:
    spans: list[tuple[float, float]] = []
    for cue in cues:
        end = max(cue.end, cue.start + STEP_SECONDS)
        if spans and cue.start - spans[-1][1] < LEAST_SILENT_SECONDS:
            spans[-1] = spans[-1][0], max(spans[-1][1], end)
        else:
            spans.append((cue.start, end))
    return spans


def bursts(changes: list[float]) -> Iterator[list[float]]:
    pauses = [n for n in range(1, len(changes)) if changes[n] - changes[n - 1] >= LEAST_STILL_SECONDS]
    return (changes[first:last] for first, last in itertools.pairwise([0, *pauses, len(changes)]) if changes)
