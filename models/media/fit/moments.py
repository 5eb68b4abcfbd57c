"""Where even frames would leave long gaps, spends them on a video's events or on the moments nearest to a question."""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from ...conversation import Scores
from ...notes import Note
from ...settings import Generation
from ..selection import SAMPLE_SECONDS, frame_at, span, span_seconds
from ..source import Media, View
from .budget import spread

LONG_GAP = {"auto": 2.0, "question": 1.1}  # seconds between even frames, by --sampling. A short event lasts two
BUSY_SHARE = 0.8  # of a video that counts as changing throughout
CONTEXT_SHARE = 4  # one frame in so many is kept for the still stretches, or for the whole
NEIGHBOUR_SECONDS = 0.8


def has_long_gaps(even: View, generation: Generation) -> bool:
    media, asked = even.media, even.media.attachment.sampling
    if not even.frames or media.attachment.frames or generation.sampling == "even":
        return False
    if generation.sampling == "auto" and (generation.fps or asked.fps or asked.is_even or even.kind == "image"):
        return False
    count = len(even.frames)
    return count < len(span(media)) and span_seconds(media) / count > LONG_GAP[generation.sampling]


def is_worth_following(media: Media, scores: Scores) -> bool:
    busy = sum(event[-1] - event[0] + SAMPLE_SECONDS for event in scores.events)
    return bool(scores.nearest) or 0 < busy < BUSY_SHARE * span_seconds(media)


def choose(media: Media, scores: Scores, count: int) -> tuple[int, ...]:
    """Chooses `count` different frames, in order."""
    frames = span(media)
    start = media.source.times[frames.start]
    end = start + span_seconds(media)
    times = (
        _near_question(scores.nearest, count, start, end) if scores.nearest else _at_events(scores, count, start, end)
    )
    wanted = (min(max(frame_at(media.source, time), frames.start), frames[-1]) for time in times)
    return tuple(sorted(itertools.islice(_distinct(wanted, spread(media, count)), count)))


def _distinct(*runs: Iterable[int]) -> Iterator[int]:
    return iter(dict.fromkeys(itertools.chain(*runs)))


def _near_question(nearest: Sequence[float], count: int, start: float, end: float) -> list[float]:
    whole = math.ceil(count / CONTEXT_SHARE) if count > 2 else 0
    best = nearest[: math.ceil((count - whole) / 2)]
    beside = (time + step for time in best for step in (NEIGHBOUR_SECONDS, -NEIGHBOUR_SECONDS))
    return [*best, *_centres(start, end, whole), *beside, *nearest]


def _at_events(scores: Scores, count: int, start: float, end: float) -> list[float]:
    """An event's last change is the picture coming to rest, which the still stretch after it shows."""
    events = scores.events
    changes = [event[:-1] or event for event in events]
    if count <= len(events):
        moments = [_within(one, 1)[0] for one in changes]
        appearances = [time for number, time in enumerate(moments) if number not in scores.departures]
        opening = _centres(start, events[0][0], 1)  # shows whatever was there from the start
        ranked = appearances, opening, [moments[number] for number in scores.departures]
        return _in_order_of_rank(ranked, count)
    edges = [start, *(edge for event in events for edge in (event[0], event[-1])), end]
    stills = list(zip(edges[::2], edges[1::2], strict=True))
    spare = count - len(events) - math.ceil(count / CONTEXT_SHARE)
    spare = max(0, min(spare, sum(map(len, changes)) - len(events)))
    more = _apportion([len(one) - 1 for one in changes], spare)
    for_stills = _apportion([last - first for first, last in stills], count - len(events) - spare)
    times = [time for one, extra in zip(changes, more, strict=True) for time in _within(one, 1 + extra)]
    return times + [time for still, share in zip(stills, for_stills, strict=True) for time in _centres(*still, share)]


def _in_order_of_rank(ranks: Iterable[Sequence[float]], count: int) -> list[float]:
    """Takes all the times of one rank before any of the next, and spreads what is left evenly."""
    chosen: list[float] = []
    for times in ranks:
        chosen += [times[int(place)] for place in _centres(0, len(times), min(len(times), count - len(chosen)))]
    return chosen


def _within(changes: Sequence[float], count: int) -> list[float]:
    """Chooses times within an event. A thing that appears and vanishes by turns shows only at the even changes."""
    if count == 1:
        return [changes[len(changes) // 4 * 2]]
    return [changes[int(place)] for place in _centres(0, len(changes), count)]


def _centres(start: float, end: float, count: int) -> list[float]:
    return [start + (end - start) * (number + 0.5) / count for number in range(count)]


def _apportion(weights: Sequence[float], count: int) -> list[int]:
    """Shares `count` frames among events or still stretches, in proportion to their weights."""
    shares, claims = [0] * len(weights), [(-weight, place) for place, weight in enumerate(weights)]
    heapq.heapify(claims)
    for _ in range(count):
        shares[place := claims[0][1]] += 1
        heapq.heapreplace(claims, (-weights[place] / (shares[place] + 1), place))
    return shares


def as_text(view: View) -> str:
    """Writes out the frames' times, for a model that is not told them otherwise."""
    times = ", ".join(f"{time:.1f}" for time in view.timestamps)
    return f"The frames of this video are unevenly spaced. They were taken at these seconds: {times}.\n"


def describe(view: View) -> list[Note]:
    scores = view.media.attachment.scores
    name = view.media.attachment.name
    if not (view.is_uneven and scores):
        return []
    if scores.nearest:
        return [Note("The frames of '{name}' were chosen by the question.", "frames_by_question", "routine", name=name)]
    times = view.timestamps
    ends = ((event[0] - SAMPLE_SECONDS, event[-1] + SAMPLE_SECONDS) for event in scores.events)
    missed = sum(bisect.bisect_left(times, first) == bisect.bisect_right(times, last) for first, last in ends)
    notes: list[Note] = [
        Note(
            "Even frames would have left long gaps in '{name}', so they were spent where the picture changes (events: "
            "{count:,}).[ {@sampling:even} spreads them evenly.]",
            "frames_by_change",
            "missed" if missed else "warning",  # so that it stays before the note that refers to it
            name=name,
            count=len(scores.events),
        )
    ]
    if missed:
        notes.append(
            Note(
                "There was no frame left for {count:,} of the events.[ A scan (`{@scan}`) sees all.]",
                "events_left_out",
                "missed",
                count=missed,
            )
        )
    return notes
