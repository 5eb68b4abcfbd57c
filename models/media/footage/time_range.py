"""A time range as it is typed, and the part of each video that it holds.

`90` is a time from the first frame, and `@8:21`, `8:21 pm` or `8点21` is a time of day. `8:21` may be either.
A day is a date, `today` or `yesterday`, with or without a time.
"""

import contextlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import NamedTuple

from ...errors import UserError
from ...notes import Note, Text, two_sentences
from ...utils.time_of_day import (
    DAY,
    as_iso,
    has_date,
    instants,
    later,
    nearest,
    parse_time_of_day,
    plain,
    readable,
    wall_time,
)
from ...utils.units import format_time, parse_time
from .recordings import Recording, length_of, starts

Bound = float | str | None  # seconds from the first frame, or text as it was typed
Part = tuple[float | None, float | None]  # in the file's own seconds; None is its start or its end
EACH = re.compile(r"^\s*each\s+", re.IGNORECASE)
DAYS_BACK = {"today": 0, "yesterday": 1, "今天": 0, "昨天": 1}
NAMED_DAY = re.compile(rf"^\s*@?({'|'.join(DAYS_BACK)})(?:\s+at\b)?\s*", re.IGNORECASE)
DATE_ALONE = re.compile(r"@? ?\d{4}[-/.年]\d\d?[-/.月]\d\d?日?")
NEAR = timedelta(hours=1)  # to the footage, for a time that may be of either kind to count as a time of day
LEAST = 1e-3  # seconds


class TimeRange(NamedTuple):
    """A time range as it was typed. It runs across several videos, and gives each its part."""

    start: Bound = None
    end: Bound = None

    def __bool__(self) -> bool:
        return self.start is not None or self.end is not None

    @classmethod
    def parse(cls, start: str, end: str) -> "TimeRange":
        try:
            return cls(read_bound(start), read_bound(end))
        except ValueError as error:
            raise UserError("{cause}.", cause=error) from None

    @property
    def is_elapsed(self) -> bool:
        """Whether it can be counted from the first frame."""
        return all(bound is None or elapsed(bound) is not None for bound in self)

    def in_each_file(self) -> dict[str, float | None]:
        """Gives the `start` and `end` of a Selection, for files that are asked about one by one."""
        if not self.is_elapsed:
            raise UserError("A batch counts its time range from each video's first frame. Give a time such as 1:30.")
        return {"start": elapsed(self.start), "end": elapsed(self.end)}


@dataclass(frozen=True)
class RangeParts:
    parts: list[Part | None]  # for each recording; None where the range misses it
    notes: list[Note]


def read_bound(text: str) -> Bound:
    """Checks a typed time. What can only count from the first frame becomes seconds, and the rest stays text."""
    if not text.strip():
        return None
    text = NAMED_DAY.sub(lambda named: f"{date.today() - DAYS_BACK[named[1].lower()] * DAY} ", text).strip()
    if _time_of_day(text) or (EACH.match(text) and elapsed(text) is not None):
        return text.strip()
    if (seconds := elapsed(text)) is None:
        raise ValueError(
            Text("'{text}' is not a time such as 90 or 1:30, nor a time of day such as @8:20:30", text=text[:80])
        )
    return seconds


def format_bound(bound: Bound) -> str:
    return bound if isinstance(bound, str) else "" if bound is None else format_time(bound)


def elapsed(bound: Bound) -> float | None:
    """Gives a time as seconds from the first frame, if it can be read so."""
    if not isinstance(bound, str):
        return bound
    with contextlib.suppress(ValueError):
        return parse_time(plain(EACH.sub("", bound)))
    return None


def _time_of_day(bound: Bound, is_end: bool = False) -> datetime | None:
    """A date alone is the start of its day, or its end."""
    with contextlib.suppress(ValueError):
        if isinstance(bound, str) and DATE_ALONE.fullmatch(plain(bound)):
            return parse_time_of_day(f"{bound} {24 if is_end else 0}:00")
        return parse_time_of_day(bound) if isinstance(bound, str) else None
    return None


def divide(recordings: Sequence[Recording], start: Bound, end: Bound) -> RangeParts:
    """Of the two readings, the one with more of its ends within the footage wins. A tie goes to the first frame."""
    given = [bound for bound in (start, end) if bound is not None]
    if not given:
        return RangeParts([(None, None)] * len(recordings), [])
    may_elapse = all(elapsed(bound) is not None for bound in given)
    may_be_clock = all(map(_time_of_day, given))
    if not may_elapse and not may_be_clock:
        raise UserError("One end of the time range is a time of day, and the other is not. Give both in the same way.")
    typed = f"{format_bound(start)} – {format_bound(end)}".strip()
    counted = _from_first_frame(recordings, start, end) if may_elapse else []
    clock = Calendar(recordings)
    moments = _time_of_day(start), _time_of_day(end, is_end=True)
    read = clock.place(*moments, must_be_near=may_elapse) if may_be_clock else None
    counted_ends = sum((elapsed(bound) or 0) <= length_of(recordings) for bound in given) if any(counted) else -1
    clock_ends = sum(moment is not None and not clock.distance(moment) for moment in read) if read else -1
    if read and clock_ends > counted_ends:
        first, last = (readable(as_iso(moment), with_date=True) if moment else "" for moment in read)
        note = Note(
            "The range {typed} was read as times of day: {range}.",
            "range_as_clock",
            "routine",
            typed=typed,
            range=f"{first} – {last}".strip(),
        )
        if len(clock.ranges(*moments)) > 1:
            another_day = Text("The footage holds those times on another day too. For that, add the date.")
            note = Note(two_sentences(note, another_day), "range_on_other_day")
        if unknown := clock.starts.count(None):
            left_out = Text("Videos with no known time of day are left out: {count:,}.", count=unknown)
            note = Note(two_sentences(note, left_out), "no_clock", "missed")
        return RangeParts(clock.parts(*read), [note])
    if not any(counted):
        raise _holds_nothing(recordings, may_elapse, may_be_clock and bool(clock.spans))
    ambiguous = Note(
        "The range {typed} was counted from the first frame. For times of day, put @ before it.",
        "range_as_offset",
        typed=typed,
    )
    return RangeParts(counted, [ambiguous] if clock_ends > 0 else [])


def _from_first_frame(recordings: Sequence[Recording], start: Bound, end: Bound) -> list[Part | None]:
    first, last = elapsed(start), elapsed(end)
    if len(recordings) == 1 or is_for_each(start, end):
        return [(first, last) if _part(one, first, last) else None for one in recordings]
    return [_part(one, *(None if time is None else time - one.start for time in (first, last))) for one in recordings]


def is_for_each(start: Bound, end: Bound) -> bool:
    return any(isinstance(bound, str) and EACH.match(bound) for bound in (start, end))


def _part(recording: Recording, start: float | None, end: float | None) -> Part | None:
    first, last = round(max(start or 0, 0), 3), round(math.inf if end is None else end, 3)
    if min(last, recording.duration) - first < LEAST:
        return None
    return first or None, last if last < recording.duration else None


class Calendar:
    """When the recordings were made. There may be gaps between them, and they may overlap or be out of order."""

    def __init__(self, recordings: Sequence[Recording]) -> None:
        self.recordings, self.starts = recordings, starts(recordings)
        pairs = zip(recordings, self.starts, strict=True)
        self.spans = [(start, start + timedelta(seconds=one.duration)) for one, start in pairs if start]

    def distance(self, moment: datetime) -> timedelta:
        return min(max(start - moment, moment - end, timedelta()) for start, end in self.spans)

    def parts(self, start: datetime | None, end: datetime | None) -> list[Part | None]:
        def since(begins: datetime, moment: datetime | None) -> float | None:
            return (moment - begins).total_seconds() if moment else None

        return [
            _part(one, since(begins, start), since(begins, end)) if begins else None
            for one, begins in zip(self.recordings, self.starts, strict=True)
        ]

    def place(
        self, start: datetime | None, end: datetime | None, must_be_near: bool
    ) -> tuple[datetime | None, datetime | None] | None:
        """The range on the first day on which it holds any footage."""
        for found in self.ranges(start, end):
            if not must_be_near or any(moment and self.distance(moment) <= NEAR for moment in found):
                return found
        return None

    def ranges(self, start: datetime | None, end: datetime | None) -> list[tuple[datetime | None, datetime | None]]:
        if not self.spans or not (anchor := start or end):
            return []
        edges = [wall_time(edge) for span in self.spans for edge in span]
        if has_date(anchor) and has_date(edges[0]):
            days = [anchor]
        else:
            days = sorted({nearest(anchor, edge) - back * DAY for edge in edges for back in (0, 1)})
        found: list[tuple[datetime | None, datetime | None]]
        if start and end:
            found = [(day, self._end(day, start, end, max(edges))) for day in days]
        else:  # a range with an open end would hold some footage from any day before it, or after it
            away = {day: min(self.distance(self._instant(day, which)) for which in (0, -1)) for day in days}
            days = [day for day in days if not away[day]] or [min(days, key=away.__getitem__)]
            found = [(day, None) if start else (None, day) for day in days]
        found = [(first and self._instant(first, 0), last and self._instant(last, -1)) for first, last in found]
        return [one for one in found if any(self.parts(*one))]

    def _instant(self, wall: datetime, which: int) -> datetime:
        """A range takes in both passes through an hour that is repeated: its start is the first, its end the last."""
        return (instants(wall) or [wall.astimezone()])[which] if self.spans[0][0].tzinfo else wall

    @staticmethod
    def _end(placed: datetime, start: datetime, end: datetime, last: datetime) -> datetime:
        """An end before the start is past midnight, unless that makes a long range for footage that stops short."""
        if has_date(end) and has_date(placed):
            return end
        length = (end - start) % DAY
        is_reversed = end.time() < start.time() and length > DAY / 2 and last.date() <= placed.date()
        return placed if is_reversed or length > DAY - NEAR else placed + length


def _holds_nothing(recordings: Sequence[Recording], may_elapse: bool, has_clock: bool) -> UserError:
    length, name = format_time(length_of(recordings)), recordings[0].file
    if not may_elapse and not has_clock:
        return UserError(
            "The time range is in times of day, and it is not known when '{name}' starts.[ Give that ({@clock}).]",
            name=name,
        )
    refusal = Text("The time range holds nothing of the footage, which is {duration} long.", duration=length)
    if len(recordings) == 1:
        refusal = Text(
            "The time range holds nothing of '{name}', which is {duration} long.", name=name, duration=length
        )
    if not has_clock:
        return UserError(refusal)
    return UserError(two_sentences(refusal, Text("It was recorded at {times}.", times=_recorded(recordings))))


def _recorded(recordings: Sequence[Recording]) -> str:
    """The first few stretches without a gap."""
    runs: list[list[str]] = []
    for one in (one for one in recordings if one.clock):
        if not runs or not later(one.clock, 0) <= later(runs[-1][1], 1) <= later(one.clock, 3):
            runs.append([one.clock, ""])
        runs[-1][1] = later(one.clock, one.duration)
    said = [f"{readable(start, with_date=True)} – {readable(end)}" for start, end in runs]
    return ", ".join(said if len(said) <= 4 else [*said[:3], "…", said[-1]])
