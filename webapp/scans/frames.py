"""The frames of a scan that go with a later question: those of its matches, or of the windows that bear on it."""

import bisect
import itertools
from collections.abc import Iterator

from models.tasks.scan.formats import span
from models.tasks.scan.timeline import Match, Timeline, Window
from models.utils.time_of_day import later, readable
from models.utils.units import format_time
from webapp.scans.context import GOLDEN_RATIO, Line, most_relevant, places_named
from webapp.store.conversation import File, StoredScan

MOST, MOST_ON_CPU = 8, 4


def choose(timeline: Timeline, asked: StoredScan, question: str, count: int) -> list[File]:
    """Gives the frames in order of time. Each stretch gets a frame before any gets two."""
    times = [time for window in timeline.windows for time in window.timestamps]
    stretches: list[Match | Window] = [*timeline.matches] or [one for one in timeline.windows if one.timestamps]
    lines = [_line(timeline, one) for one in stretches]
    best = [stretches[number] for number in most_relevant(lines, question, places_named(timeline, question))[:count]]
    rounds = itertools.zip_longest(*(_middle_first(times, one) for one in best))
    chosen = list(dict.fromkeys(time for each in rounds for time in each if time is not None))[:count]
    return [_frame(timeline, asked, time) for time in sorted(chosen, key=timeline.place)]


def caption(frame: File) -> str:
    """What the model reads before it. Its time is on the scan's timeline, as are those in the scan's text."""
    time = frame.selection.time or 0.0
    clock = readable(later(frame.clock, time), with_date=True)
    details = [format_time(frame.offset + time), clock, frame.camera and f"camera {frame.camera}"]
    return f"\nThe scanned footage at {', '.join(filter(None, details))}:"


def _line(timeline: Timeline, one: Match | Window) -> Line:
    text, rank = ("", round(10 * one.score)) if isinstance(one, Match) else (one.text, int(not one.still))
    at = timeline.place(one.start)
    return Line(at, at + one.end - one.start, f"{span(timeline, one.start, one.end)} {text}", rank)


def _middle_first(times: list[float], one: Match | Window) -> Iterator[float]:
    within = times[bisect.bisect_left(times, one.start) : bisect.bisect_left(times, one.end)]
    if not within:
        return
    for number in range(2 * MOST):
        yield within[int((0.5 + number * GOLDEN_RATIO) % 1 * len(within))]


def _frame(timeline: Timeline, asked: StoredScan, time: float) -> File:
    recording, own_time = timeline.locate(time)
    file = asked.files[recording.index].model_copy(
        update={"kind": "image", "offset": recording.start, "clock": recording.clock, "camera": recording.camera}
    )
    crop = asked.options.crop or file.selection.crop
    file.select(start=None, end=None, time=round(own_time, 3), crop=crop, track=recording.track)
    return file
