"""What the index adds to a judge that is not sure. One that is sure needs none of it.

It checks a judge that leans towards yes, stands in for one that cannot judge, and says where to look when the judge
has found nothing.
"""

import bisect
from collections.abc import Callable, Iterable

import numpy as np

from ..errors import UserError
from ..index.index import Index, IndexModelError
from ..index.opinion import Opinion, Support, as_caption
from ..index.vectors import Moments
from ..notes import Note
from .footage import RecordingPart
from .judge import Judge
from .phrases import thing_in

NEAREST = 3


class SecondOpinion:
    def __init__(self, index: Index, judge: Judge, find: str) -> None:
        self._index = index
        self._find = find
        self._opinion: Opinion | None = None
        self._is_unaided = bool(judge.calibration.fault)
        self._thing = thing_in(find) if judge.calibration.leans or self._is_unaided else ""
        self._has_failed = False
        self.notes: list[str] = []

    def on(self, moments_of: Callable[[Index], Moments]) -> Callable[[float], Support]:
        """Gives the support at any time of one video. Where the index has no opinion, the judge's verdict stands."""
        try:
            if self._thing and not self._has_failed:
                self._opinion = self._opinion or Opinion(self._index, self._thing, self._is_unaided)
                support = self._opinion.of(moments := moments_of(self._index))
                starts = moments.places["start"].tolist()
                return lambda time: Support(support[max(0, bisect.bisect(starts, time) - 1)])
        except IndexModelError as error:
            self._fail(error)
            if not self._is_unaided:
                self.notes.append(
                    Note("This model leans towards yes, so without the index its matches may be false.", "unsure_model")
                )
        return lambda _: Support.NONE if self._is_unaided else Support.FULL

    def _fail(self, error: UserError) -> None:
        self._has_failed = True
        self.notes.append(Note("The index could not be asked. {cause}", "no_index", cause=error.text))

    def nearest(self, parts: Iterable[RecordingPart]) -> list[float]:
        """The times on the timeline that fit the words best, the best first. No two are neighbours."""
        if self._has_failed:
            return []
        peaks: list[tuple[float, float]] = []
        try:
            [query] = self._index.embed([as_caption(thing_in(self._find) or self._find)])
            for part in parts:
                moments = self._index.of_video(part.in_range)
                moments = moments[moments.number_at(part.start) : moments.number_at(part.end - 1e-3) + 1]
                scores = moments.similarities(query)
                beside = np.pad(scores, 1, constant_values=-np.inf)
                is_peak = (scores > beside[:-2]) & (scores >= beside[2:])
                times = moments.places["time"][is_peak].clip(part.start, part.end).tolist()
                peaks += zip(scores[is_peak].tolist(), map(part.on_timeline, times), strict=True)
        except UserError as error:
            self._fail(error)
        return [time for _, time in sorted(peaks, reverse=True)[:NEAREST]]
