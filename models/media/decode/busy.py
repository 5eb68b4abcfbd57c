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
PLACES = 10  # in a round
ROUNDS = 3  # each after the first excuses one place at rest
GAPS = (0.1, 0.2, 0.4, 0.6, 0.8, 1.2)  # seconds from a place's first frame to its second
INTO_GROUP = 2.5  # seconds past its keyframe, for one place, as a slide show has keyframes just where it moves
LEAST_SECONDS = 2 * PLACES * GAPS[-1]  # of a video that is worth sampling
GOLDEN = 0.618034  # its multiples fall into step with nothing that repeats


def is_busy(source: Source, span: range, read: Read) -> bool:
    """`read` gives the small copies of some frames."""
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
        if group.start >= span.start and source.times[frame] - source.times[group.start] < stretch:
            frame = group.start
        places.append(frame)
    return places


def _into_group(source: Source, span: range, frame: int) -> int:
    group = source.group_of(frame)
    middle = source.times[group[len(group) // 2]]
    return max(frame, _frame_from(source, span, min(middle, source.times[group.start] + INTO_GROUP)))


def _least_gap(source: Source, span: range, place: int, read: Read) -> float | None:
    """The shortest gap that shows change at one place. The other places try it first, since longer ones cost more."""
    later = {gap: _frame_from(source, span, source.times[place] + gap) for gap in GAPS}
    copies = _copies([place, *later.values()], read)
    return next((gap for gap in GAPS if is_plain_change(copies[place], copies[later[gap]])), None)


def _at_rest(source: Source, span: range, places: list[int], gap: float, read: Read) -> list[int]:
    """The places at which nothing plainly changes within `gap` seconds."""
    later = {place: _frame_from(source, span, source.times[place] + gap) for place in places}
    copies = _copies([*later, *later.values()], read)
    return [place for place in places if not is_plain_change(copies[place], copies[later[place]])]


def _copies(frames: list[int], read: Read) -> dict[int, Array]:
    ordered = sorted(set(frames))
    return dict(zip(ordered, read(ordered), strict=True))


def _frame_from(source: Source, span: range, time: float) -> int:
    return bisect.bisect_left(source.times, time - 1e-3, span.start, span[-1])
