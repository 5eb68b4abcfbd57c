"""The moments of some footage that a sentence names."""

import re
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

from ...utils.time_of_day import plain, times_named
from .recordings import Recording
from .time_range import Calendar, elapsed

ELAPSED = re.compile(
    r"(?<![\d:.])(?:(\d+(?::\d\d){1,2}(?:\.\d+)?)(?![\d:])"
    r"|(\d+(?:\.\d+)?) ?(?:s\b|sec(?:ond)?s?\b|秒))"
)


class NamedTime(NamedTuple):
    """A stretch in a recording's own seconds. A time of day with no seconds is a whole minute."""

    recording: Recording
    start: float
    end: float


def named_times(sentence: str, recordings: Sequence[Recording]) -> list[NamedTime]:
    """Reads each time in every way that falls within the footage: as a time of day, and from the first frame."""
    found = []
    calendar = Calendar(recordings)
    for moment in times_named(sentence):
        for bounds in calendar.ranges(moment, moment + timedelta(seconds=1 if moment.second else 60)):
            for recording, part in zip(recordings, calendar.parts(*bounds), strict=True):
                if part:
                    found.append(NamedTime(recording, part[0] or 0.0, part[1] or recording.duration))
    for match in ELAPSED.finditer(plain(sentence)):
        seconds = elapsed(match[1] or match[2])
        for recording in recordings:
            if seconds is not None and recording.start <= seconds < recording.end:
                found.append(NamedTime(recording, seconds - recording.start, seconds - recording.start + 1))
    return found
