"""The videos of one message as one recording: the range across them, and what the model is told of each."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...conversation import Request
from ...errors import UserError
from ...utils.i18n import Text
from ...utils.time_of_day import later, readable
from ...utils.units import format_time
from ..loader import MediaLoader
from .recordings import Recording, clock_notes, lay_out
from .time_range import Bound, Part, elapsed, is_for_each, select


@dataclass(frozen=True)
class Arranged:
    request: Request
    recordings: dict[int, Recording]  # of the videos that the range is for, by their index among the request's files
    notes: list[Text]


def arrange(
    loader: MediaLoader,
    request: Request,
    start: Bound,
    end: Bound,
    clock: str = "",
    known: Mapping[int, Recording] | None = None,
) -> Arranged:
    """Gives each video of the last message its part of the range, and its caption. It refuses an unreadable file.

    If that message has no video, a range or a clock is for the videos that came last. `known` has their recordings.
    """
    messages, known = list(request.messages), known or {}
    is_chosen = bool(clock) or (start, end) != (None, None)
    for place in reversed(range(0 if is_chosen else len(messages) - 1, len(messages))):
        files, before = messages[place].attachments, sum(len(one.attachments) for one in messages[:place])
        opened = [loader.open(index, file, threading.Event()) for index, file in enumerate(files)]
        if videos := [media for media in opened if media.source.kind == "video"]:
            break
    else:
        if clock:
            raise UserError("--clock gives the time of day of a video, and there is none.")
        if is_chosen:
            raise UserError("A time range needs a video, and there is none. For a document, choose pages.")
        return Arranged(request, {}, [])
    typed = {index - before: one.clock for index, one in known.items() if one.clock_source == "user"}
    recordings = lay_out(videos, typed | ({videos[0].index: clock} if clock else {}))
    parts, notes = choose(recordings, start, end)
    if (start, end) == (None, None):  # an earlier video keeps the part that it had
        chosen = (files[one.index] for one in recordings)
        parts = [None if file.omitted else (file.start, file.end) for file in chosen]
    for one, part in zip(recordings, parts, strict=True):
        first, last = part or (None, None)
        told = caption(recordings, one, first, last)
        files[one.index] = replace(files[one.index], start=first, end=last, omitted=not part, caption=told)
    messages[place] = messages[place].with_attachments(files)
    return Arranged(
        replace(request, messages=tuple(messages)),
        {before + one.index: one for one in recordings},
        clock_notes(recordings, is_untold=len(recordings) == 1) + notes,
    )


def with_pages(loader: MediaLoader, request: Request, pages: str) -> Request:
    """For a question without files: with those pages of the documents that came last."""
    messages = list(request.messages)
    for place in reversed(range(len(messages))):
        files = messages[place].attachments
        counts = [loader.open(0, file, threading.Event()).source.page_count for file in files]
        if any(counts):
            chosen = (replace(file, pages=pages) if count else file for file, count in zip(files, counts, strict=True))
            messages[place] = messages[place].with_attachments(chosen)
            return replace(request, messages=tuple(messages))
    raise UserError("Pages were chosen, and there is no document.")


def choose(recordings: Sequence[Recording], start: Bound, end: Bound) -> tuple[list[Part | None], list[Text]]:
    """Each video's part of a range, with notes on how it was read and on what it misses."""
    selection = select(recordings, start, end)
    notes = list(selection.notes)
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
    for one, part in zip(recordings, selection.parts, strict=True):
        if not part:
            notes.append(Text("'{name}' was left out, since the time range holds nothing of it.", name=one.file))
    return selection.parts, notes


def caption(recordings: Sequence[Recording], one: Recording, start: float | None, end: float | None) -> str:
    """What the model reads before a video. One that is alone gets nothing, unless the user gave its time of day."""
    if len(recordings) == 1 and one.clock_source != "user":
        return ""

    def moment(seconds: float) -> str:
        clock = readable(later(one.clock, seconds), with_date=not seconds)
        return format_time(one.start + seconds) + (f" (time of day {clock})" if clock else "")

    name = " ".join(one.file.encode(errors="replace").decode().split())
    which = f"Video {recordings.index(one) + 1} of {len(recordings)}" if len(recordings) > 1 else "The video"
    told = f'{which}, "{name}", starts at {moment(0)}.'
    if start or end:
        told += f" It is shown from {moment(start or 0)} to {moment(min(end or one.duration, one.duration))}."
    return told + "\n"


def with_times(fields: dict[str, Any], recordings: Mapping[int, Recording]) -> dict[str, Any]:
    """The fields of `ask --json`, with each video's place and times of day beside its seconds.

    `recordings` are by their file's index in the conversation. Lone videos with no time of day add nothing.
    """

    def shown(media: dict[str, Any], one: Recording) -> dict[str, Any]:
        place = {"index": media["index"], "file": one.file, "offset": one.start}
        times = [later(one.clock, time) for time in media["timestamps"] if one.clock]
        return place | {"clock": one.clock, "clock_source": one.clock_source, "clocks": times}

    def spoken(words: dict[str, Any]) -> dict[str, Any]:
        if not (one := recordings.get(words["index"])) or not one.clock:
            return words
        return words | {"clock_start": later(one.clock, words["start"]), "clock_end": later(one.clock, words["end"])}

    if not any(one.clock or one.start for one in recordings.values()):
        return fields
    videos = [shown(media, recordings[media["index"]]) for media in fields["media"] if media["index"] in recordings]
    return fields | {"videos": videos, "transcript": [*map(spoken, fields.get("transcript", []))]}
