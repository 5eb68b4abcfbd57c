"""Checks a judge that leans towards yes against the index. One that can be taken at its word needs no such check."""

import bisect
from collections.abc import Callable

from ..index.index import Index, IndexModelError
from ..index.opinion import Opinion, Support, thing_in
from ..index.vectors import Moments
from ..utils.i18n import Text
from .judge import Judge


class SecondOpinion:
    def __init__(self, index: Index, judge: Judge, find: str) -> None:
        self._index = index
        self._opinion: Opinion | None = None
        self._thing = thing_in(find) if judge.calibration.leans else ""
        self.notes: list[str] = []

    def on(self, moments_of: Callable[[Index], Moments]) -> Callable[[float], Support]:
        """Gives the support at any time of one video. Where there is no opinion, that is full."""
        try:
            if self._thing:
                self._opinion = self._opinion or Opinion(self._index, self._thing)
                support = self._opinion.of(moments := moments_of(self._index))
                starts = moments.places["start"].tolist()
                return lambda time: Support(support[max(0, bisect.bisect(starts, time) - 1)])
        except IndexModelError as error:
            self._thing = ""
            self.notes.append(
                Text(
                    "This model leans towards yes, and the index could not check it, so matches may be false. {cause}",
                    cause=error.text,
                )
            )
        return lambda _: Support.FULL
