"""Videos one after another on a timeline, each with the time of day at which it starts, where that is known."""

import bisect
import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Literal

from ...errors import UserError
from ...notes import Note, Text
from ...utils.time_of_day import (
    advanced,
    as_clock,
    comparable,
    from_iso,
    has_date,
    nearest,
    parse_time_of_day,
    readable,
    wall_time,
)
from ..source import Media
from . import cameras, start_time
from .names import gopro_chapter
from .overlaps import SLACK

ClockSource = Literal["", "name", "metadata", "user", "shifted", "previous"]
SOURCES: dict[str, Text] = {
    "name": Text("from the file's name"),
    "metadata": Text("from the file's creation time"),
    "user": Text("as you gave it"),
    "shifted": Text("moved along with your correction"),
    "previous": Text("where the video before it ends"),
}
OVERLAP = timedelta(seconds=SLACK)
DRIFT = timedelta(hours=3)  # a correction by less than this may cross midnight
MOST_NOTED = 4


@dataclass(frozen=True)
class Recording:
    """One file's place on the timeline."""

    file: str  # its name
    start: float
    end: float
    index: int  # among the files that were given, of which some may be unreadable or no videos
    clock: str = ""  # the time of day of its first frame, as `as_clock` writes it
    clock_source: ClockSource = ""
    camera: str = ""  # empty where there is only one
    track: int | None = None  # of a file with several, where it is not the main one

    @property
    def duration(self) -> float:
        return round(self.end - self.start, 3)


def lay_out(videos: Sequence[Media], named: Sequence[tuple[str, str]] = (), first_clock: str = "") -> list[Recording]:
    """Makes a recording of each video. `named` has the time of day in each name, and the camera, where known.

    Several time ranges of one file are one recording, and so they share a place on the timeline. `first_clock` is
    the time of day of the earliest frame, if the user gave it.
    """
    named = named or [(one.clock, "") for one in start_time.read_names([cameras.path_of(v.attachment) for v in videos])]
    recordings: list[Recording] = []
    firsts: dict[object, int] = {}
    clocks: dict[int, str] = {}
    places, at = [], 0.0
    for number, (media, (clock, camera)) in enumerate(zip(videos, named, strict=True)):
        name, created, selection = media.attachment.name, media.source.created, media.attachment.selection
        places.append(place := firsts.setdefault((name, media.digest) if selection.has_range else number, len(firsts)))
        clocks[place] = clocks.get(place) or selection.clock
        if place == len(recordings):
            source: ClockSource = "name" if clock else "metadata" if created else ""
            if created and recordings and _is_next_chapter(videos[number - 1], media):
                clock, source = advanced(recordings[-1].clock, recordings[-1].duration), "previous"
            end = round(at + media.source.duration, 3)
            recordings.append(Recording(name, at, end, place, clock or created, source, camera, selection.track))
            at = end
    placed = starting_at(recordings, first_clock, clocks) if first_clock else corrected(recordings, clocks)
    pairs = ((placed[place], media.index) for media, place in zip(videos, places, strict=True))
    return [one if one.index == index else replace(one, index=index) for one, index in pairs]


def _is_next_chapter(before: Media, media: Media) -> bool:
    """A GoPro gives all the chapters of a video the creation time of the first."""
    earlier, own = (gopro_chapter(one.attachment.name) for one in (before, media))
    is_same_time = before.source.created == media.source.created
    return bool(earlier and own and is_same_time and earlier[0] == own[0] and earlier[1] < own[1])


def distinct(recordings: Sequence[Recording]) -> list[Recording]:
    """Gives each recording once, in the order of the timeline, though several ranges of it may have been given."""
    firsts = {(one.start, one.end): one for one in reversed(recordings)}
    return [firsts[place] for place in sorted(firsts)]


def number_at(recordings: Sequence[Recording], time: float) -> int:
    """Finds the recording that holds a moment, or else the last. They must be as `distinct` gives them."""
    return bisect.bisect(recordings, time, hi=len(recordings) - 1, key=lambda one: one.end)


def length_of(recordings: Sequence[Recording]) -> float:
    return max(one.end for one in recordings)


def earliest(recordings: Sequence[Recording]) -> int:
    """The number of the first recording of the camera that begins soonest."""
    firsts = {one.camera: number for number, one in reversed(list(enumerate(recordings)))}
    found = starts(recordings)
    return min(((start, number) for number in firsts.values() if (start := found[number])), default=(None, 0))[1]


def starting_at(
    recordings: Sequence[Recording], clock: str, clocks: Mapping[int, str] | None = None
) -> list[Recording]:
    """Sets the time of day of the earliest frame, and moves every camera along. `clocks` are others that were typed."""
    first = earliest(recordings)
    order = [*range(first, len(recordings)), *range(first)]
    moved = corrected([replace(recordings[number], index=number) for number in order], {**(clocks or {}), first: clock})
    return [replace(one, index=recordings[one.index].index) for one in sorted(moved, key=lambda one: one.index)]


def corrected(recordings: Sequence[Recording], clocks: Mapping[int, str]) -> list[Recording]:
    """A correction carries on to the files after it. They keep the gaps that their times show, or follow on."""
    result: list[Recording] = []
    found, is_corrected = starts(recordings), False
    for number, one in enumerate(recordings):
        if typed := clocks.get(one.index, "").strip():
            one, is_corrected = replace(one, clock=_typed(typed, one), clock_source="user"), True
        elif is_corrected and one.clock_source != "user":
            before, own, earlier = result[-1], found[number], found[number - 1]
            if own and earlier and _shows_gap(recordings[number - 1], one, own - earlier):
                one = replace(
                    one, clock=advanced(before.clock, (own - earlier).total_seconds()), clock_source="shifted"
                )
            elif one.camera != before.camera:
                one = replace(one, clock=result[0].clock, clock_source="shifted")
            else:
                one = replace(one, clock=advanced(before.clock, before.duration), clock_source="previous")
        result.append(one)
    return result


def check_clock(text: str) -> datetime:
    """A typed time of day, or a clock that was stored with its offset."""
    with contextlib.suppress(ValueError):
        if (moment := from_iso(text)).tzinfo and has_date(moment):
            return moment
    try:
        return parse_time_of_day(text)
    except ValueError as error:
        raise UserError("{cause}.", cause=error) from None


def _typed(text: str, recording: Recording) -> str:
    """A time without a date keeps the one in the file's name."""
    moment = check_clock(text)
    named = from_iso(recording.clock) if recording.clock else None
    if named and not has_date(moment) and recording.clock_source != "metadata":
        closest = nearest(moment, named)
        moment = closest if abs(closest - named) < DRIFT else datetime.combine(wall_time(named).date(), moment.time())
    is_instant = named and named.tzinfo and has_date(moment)
    return as_clock(moment.astimezone() if is_instant and not moment.tzinfo else moment)


def _shows_gap(before: Recording, one: Recording, step: timedelta) -> bool:
    """Creation times that overlap are those of a copy or an export, and say nothing of the recording."""
    if "metadata" not in (before.clock_source, one.clock_source) or before.camera != one.camera:
        return one.clock_source != "previous"
    is_alike = before.clock_source in (one.clock_source, "previous")
    return is_alike and step >= timedelta(seconds=before.duration) - OVERLAP


def starts(recordings: Sequence[Recording]) -> list[datetime | None]:
    """Puts the starts on one calendar. One without a date goes nearest to the end of the file before it.

    Another camera's first is put nearest to the middle of the first camera's footage.
    """
    found = comparable([from_iso(one.clock) if one.clock else None for one in recordings])
    latest = next((moment for moment in found if moment and has_date(moment)), None)
    first = middle = None
    for number, (one, moment) in enumerate(zip(recordings, found, strict=True)):
        if first and latest and one.camera != recordings[number - 1].camera:
            latest = middle = middle or first + (latest - first) / 2
        if moment:
            found[number] = moment = nearest(moment, latest) if latest and not has_date(moment) else moment
            first, latest = first or moment, moment + timedelta(seconds=one.duration)
    return found


def say_clock(clock: str, source: str) -> Text:
    return Text("Starts at {time}, {source}", time=readable(clock, with_date=True), source=SOURCES[source])


def clock_notes(recordings: Sequence[Recording], is_not_in_prompt: bool = False) -> list[Note]:
    """Says where the times of day came from, in a note for each run of files with the same source."""
    notes = []
    begin = earliest(recordings)
    for source, group in itertools.groupby([*recordings[begin:], *recordings[:begin]], lambda one: one.clock_source):
        first, *others = group
        if source:
            notes.append(
                Note(
                    "Time of day: '{name}'{camera} starts at {time}, {source}.{others}{remedy}",
                    "clock",
                    "routine",
                    name=first.file,
                    camera=Text(" (camera {camera})", camera=first.camera) if first.camera else "",
                    time=readable(first.clock, with_date=True),
                    source=SOURCES[source],
                    others=Text(" The same holds for {count:,} more after it.", count=len(others)) if others else "",
                    remedy=_remedy(source, is_not_in_prompt),
                )
            )
    return notes[:MOST_NOTED]


def _remedy(source: str, is_not_in_prompt: bool) -> str:
    if is_not_in_prompt and source != "user":
        return Text(" The model was not told that.[ To tell it, or to correct it, set the time ({@clock}).]")
    if source == "metadata":
        return Text(" That may be when it was copied, or be in another time zone.[ If so, correct it ({@clock}).]")
    return Text("[ If that is wrong, correct it ({@clock}).]") if source == "name" else ""
