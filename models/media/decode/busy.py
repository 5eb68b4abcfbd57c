"""Tells from a sample whether a video changes throughout, in which case finding its events would be of no use.

The sample is a few places spread over the video, each at a keyframe, where frames cost least. In doubt the answer is
no, and the change pass decides. Runs in the decoder process.
"""

import bisect
from collections.abc import Callable, Iterator

from ..source import Source
from .change import Array, is_plain_change

Read = Callable[[list[int]], Iterator[Array]]
VERSION = 1  # of the method, for the cache
PLACES = 12  # in a round
ROUNDS = 3  # each after the first excuses one place at rest. Footage that is 70% busy passes about once in a hundred
GAPS = (
    0.1,
    1.2,
)  # seconds from a place's first frame to its second. The longer is tried where the shorter shows nothing
LEAST_SECONDS = 2 * PLACES * GAPS[-1]  # of a video that is worth sampling
GOLDEN = 0.618034  # its multiples fall into step with nothing that repeats


def is_busy(source: Source, span: range, read: Read) -> bool:
    """`read` gives the small copies of some frames."""
    if source.times[span[-1]] - source.times[span.start] < LEAST_SECONDS or not _has_keyframes(source, span):
        return False
    at_rest = 0
    for number in range(ROUNDS):
        places = _places(source, span, number)
        for gap in GAPS:
            places = _at_rest(source, span, places, gap, read)
        at_rest += len(places)
        if at_rest <= number or at_rest >= ROUNDS:
            break
    return at_rest < ROUNDS


def _has_keyframes(source: Source, span: range) -> bool:
    """Without any, a sample would cost as much as the pass."""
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
        if number == PLACES // 2:  # keyframes may come just when things move, as in a slide show
            frame = min(max(group[len(group) // 2], span.start), span[-1])
        elif group.start >= span.start and source.times[frame] - source.times[group.start] < stretch:
            frame = group.start
        places.append(frame)
    return places


def _at_rest(source: Source, span: range, places: list[int], gap: float, read: Read) -> list[int]:
    """The places at which nothing plainly changes within `gap` seconds."""
    later = {place: _frame_from(source, span, source.times[place] + gap - 1e-3) for place in places}
    frames = sorted({*later, *later.values()})
    copies = dict(zip(frames, read(frames), strict=True))
    return [place for place in places if not is_plain_change(copies[place], copies[later[place]])]


def _frame_from(source: Source, span: range, time: float) -> int:
    return bisect.bisect_left(source.times, time, span.start, span[-1])
