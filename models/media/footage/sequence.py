"""The videos of one message as one recording: the range across them, and what the model is told of each."""

import threading
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...conversation import Request
from ...errors import UserError
from ...selection import Selection
from ...utils.i18n import Text
from ...utils.time_of_day import later, readable
from ...utils.units import format_time
from ..loader import MediaLoader
from ..source import Media, Source
from .recordings import Recording, clock_notes, lay_out
from .time_range import TimeRange, divide, elapsed, is_for_each


@dataclass(frozen=True)
class Arranged:
    request: Request
    recordings: dict[int, Recording]  # of the videos that the range is for, by their index among the request's files
    notes: list[Text]


def arrange(loader: MediaLoader, request: Request, chosen: Selection, times: TimeRange) -> Arranged:
    """Gives the last message's files what a question has chosen for them, and their captions.

    Where that message has no file of the kind, pages, a range or a clock are for the documents or the videos that came
    last. An unreadable file is refused.
    """
    messages = list(request.messages)

    def latest(is_wanted: Callable[[Source], object], looks_back: bool) -> tuple[int, list[Media]]:
        for place in reversed(range(0 if looks_back else len(messages) - 1, len(messages))):
            files = enumerate(messages[place].attachments)
            opened = [loader.open(index, file.select(omitted=False), threading.Event()) for index, file in files]
            if found := [media for media in opened if is_wanted(media.source)]:
                return place, found
        return -1, []

    def change(place: int, indexes: Container[int], **changes: Any) -> None:
        files = enumerate(messages[place].attachments)
        messages[place] = messages[place].with_attachments(f.select(**changes) if n in indexes else f for n, f in files)

    if count := len(messages[-1].attachments):
        change(-1, range(count), crop=chosen.crop, pages=chosen.pages)
    elif chosen.crop:
        raise UserError("A crop is for the files of this question, and it has none. Attach the file.")
    elif chosen.pages:
        place, documents = latest(lambda source: source.page_count, looks_back=True)
        if not documents:
            raise UserError("Pages were chosen, and there is no document.")
        change(place, {media.index for media in documents}, pages=chosen.pages)

    place, videos = latest(lambda source: source.kind == "video", looks_back=bool(times or chosen.clock))
    if not videos and chosen.clock:
        raise UserError("--clock gives the time of day of a video, and there is none.")
    if not videos and times:
        raise UserError("A time range needs a video, and there is none. For a document, choose pages.")
    if chosen.clock:
        change(place, {videos[0].index}, clock=chosen.clock)
    files = messages[place].attachments
    recordings = lay_out([replace(media, attachment=files[media.index]) for media in videos])
    selections, notes = choose(recordings, [files[one.index].selection for one in recordings], times)
    for one, selection in zip(recordings, selections, strict=True):
        files[one.index] = replace(files[one.index], selection=selection, caption=caption(recordings, one, selection))
    messages[place] = messages[place].with_attachments(files)
    before = sum(len(one.attachments) for one in messages[:place])
    return Arranged(
        replace(request, messages=tuple(messages)),
        {before + one.index: one for one in recordings},
        clock_notes(recordings, is_untold=len(recordings) == 1) + notes,
    )


def choose(
    recordings: Sequence[Recording], selections: Sequence[Selection], times: TimeRange
) -> tuple[list[Selection], list[Text]]:
    """Each video's selection with its part of a range, and notes on how that was read and on what it misses."""
    if not times:
        return list(selections), []
    (start, end), divided = times, divide(recordings, *times)
    notes = list(divided.notes)
    first, last = elapsed(start), elapsed(end)
    is_in_each = all(max(first or 0, last or 0) <= one.duration for one in recordings)
    was_counted = all(elapsed(bound) is not None for bound in (start, end) if bound is not None)
    if len(recordings) > 1 and (first or last) and was_counted and is_in_each and not is_for_each(start, end):
        notes.append(
            Text(
                "The time range runs across the videos, one after another. "
                "For the same part of every video, write its start as 'each {start}'.",
                start=format_time(first or 0),
            )
        )
    chosen = []
    for one, selection, part in zip(recordings, selections, divided.parts, strict=True):
        first, last = part or (None, None)
        chosen.append(replace(selection, start=first, end=last, omitted=not part))
        if not part:
            notes.append(Text("'{name}' was left out, since the time range holds nothing of it.", name=one.file))
    return chosen, notes


def caption(recordings: Sequence[Recording], one: Recording, selection: Selection) -> str:
    """What the model reads before a video. One that is alone gets nothing, unless the user gave its time of day."""
    if len(recordings) == 1 and one.clock_source != "user":
        return ""

    def moment(seconds: float) -> str:
        clock = readable(later(one.clock, seconds), with_date=not seconds)
        return format_time(one.start + seconds) + (f" (time of day {clock})" if clock else "")

    name = " ".join(one.file.encode(errors="replace").decode().split())
    which = f"Video {recordings.index(one) + 1} of {len(recordings)}" if len(recordings) > 1 else "The video"
    told = f'{which}, "{name}", starts at {moment(0)}.'
    if selection.has_range:
        start, end = selection.start, selection.end
        told += f" It is shown from {moment(start or 0)} to {moment(min(end or one.duration, one.duration))}."
    return told + "\n"


def with_times(fields: dict[str, Any], recordings: Mapping[int, Recording]) -> dict[str, Any]:
    """The fields of `ask --json`, with each video's place and times of day beside its seconds.

    `recordings` are by their file's index in the conversation. Lone videos with no time of day add nothing.
    """

    def shown(media: dict[str, Any], one: Recording) -> dict[str, Any]:
        place = {"index": media["index"], "file": one.file, "offset": one.start}
        times = [later(one.clock, time) for time in media["timestamps"] if one.clock]
        return place | {"clock": later(one.clock, 0), "clock_source": one.clock_source, "clocks": times}

    def spoken(words: dict[str, Any]) -> dict[str, Any]:
        if not (one := recordings.get(words["index"])) or not one.clock:
            return words
        return words | {"clock_start": later(one.clock, words["start"]), "clock_end": later(one.clock, words["end"])}

    if not any(one.clock or one.start for one in recordings.values()):
        return fields
    videos = [shown(media, recordings[media["index"]]) for media in fields["media"] if media["index"] in recordings]
    return fields | {"videos": videos, "transcript": [*map(spoken, fields.get("transcript", []))]}
