"""Finds the moments that are most like a query. It is arithmetic, and opens nothing."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .vectors import BLOCK, Array, Moments

NEAR_SHARE = 0.35  # of a peak's height above the median, by which a neighbour may be lower and still belong to it
CANDIDATES = 64  # the best moments that are sorted at first, for each result that is wanted
GROWTH = 16


class Span(NamedTuple):
    """The moments of one video that lie from `start` to `end` seconds."""

    moments: Moments
    start: float
    end: float


class Peak(NamedTuple):
    span: int  # its place among those given
    time: float
    start: float
    end: float
    similarity: float


class Ranking:
    """Some spans, made ready for any number of queries. A month is tens of thousands of short ones."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = spans
        self.within = [_within(span) for span in spans]
        self.edges = np.cumsum([0, *(len(moments.places) for moments in self.within)])
        self._scales = np.concatenate([moments.scales for moments in self.within])
        self._blocks: list[list[Array]] = [[]]
        rows = 0
        for codes in (one.codes[at : at + BLOCK] for one in self.within for at in range(0, len(one.codes), BLOCK)):
            if rows >= BLOCK:
                self._blocks.append([])
                rows = 0
            self._blocks[-1].append(codes)
            rows += len(codes)

    def scores(self, query: Array) -> Array:
        products = [np.concatenate(block, dtype=np.float32) @ query for block in self._blocks]
        return np.asarray(np.concatenate(products) * self._scales)


def rank(ranking: Ranking, query: Array, top: int) -> tuple[list[Peak], int]:
    """The best `top`, and how many moments there are. No peak reaches from one video into another."""
    spans, within, edges = ranking.spans, ranking.within, ranking.edges
    scores = ranking.scores(query)
    usual = float(np.median(scores))
    taken = np.zeros(len(scores), bool)
    peaks: list[Peak] = []
    for best in _best_first(scores, top * CANDIDATES):
        if taken[best]:
            continue
        number = int(np.searchsorted(edges, best, "right")) - 1
        least = scores[best] - NEAR_SHARE * abs(scores[best] - usual)
        first, last = best, best
        while first > edges[number] and not taken[first - 1] and scores[first - 1] >= least:
            first -= 1
        while last + 1 < edges[number + 1] and not taken[last + 1] and scores[last + 1] >= least:
            last += 1
        taken[first : last + 1] = True
        places = within[number].places[np.array([best, first, last]) - edges[number]]
        span = spans[number]
        start, end = max(span.start, float(places["start"][1])), min(span.end, float(places["end"][2]))
        peaks.append(Peak(number, min(max(float(places["time"][0]), start), end), start, end, float(scores[best])))
        if len(peaks) == top:
            break
    return peaks, len(scores)


def _within(span: Span) -> Moments:
    moments = span.moments
    if not span.start and span.end - 1e-3 >= moments.places["start"][-1]:
        return moments
    return moments[moments.number_at(span.start) : moments.number_at(max(span.start, span.end - 1e-3)) + 1]


def _best_first(scores: Array, count: int) -> Iterator[int]:
    """Sorts only as many as are taken. Some come twice."""
    while count < len(scores):
        best = np.sort(np.argpartition(-scores, count)[:count])
        yield from best[np.argsort(-scores[best], kind="stable")].tolist()
        count *= GROWTH
    yield from np.argsort(-scores, kind="stable").tolist()
