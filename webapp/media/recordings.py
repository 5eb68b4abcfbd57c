"""The stored videos of a message as one recording: their places and their times of day."""

from collections.abc import Sequence

from models.errors import UserError
from models.media.footage import start_time
from models.media.footage.recordings import (
    Recording,
    check_clock,
    clock_notes,
    corrected,
    starting_at,
    starts,
)
from models.tasks.scan.timeline import Timeline
from models.utils.time_of_day import as_clock
from webapp.media.drafts import DraftFile
from webapp.store.conversation import Conversation, Entry, File, stale


def place(files: Sequence[File], placed: Sequence[Recording]) -> None:
    for one in placed:
        file = files[one.index]
        file.offset, file.duration, file.clock, file.clock_source = one.start, one.duration, one.clock, one.clock_source
        file.select(clock=one.clock if one.clock_source == "user" else "")


def of(files: Sequence[File]) -> list[Recording]:
    return [
        Recording(file.name, file.offset, file.offset + file.duration, index, file.clock, file.clock_source)
        for index, file in enumerate(files)
        if file.kind == "video"
    ]


def in_order_of_clocks(files: Sequence[DraftFile]) -> list[DraftFile]:
    """Files whose time of day is in their name or was typed change places among themselves. The others stay put."""
    timed, readings = [], start_time.read_names([file.name for file in files])
    for index, (file, reading) in enumerate(zip(files, readings, strict=True)):
        typed = file.selection.clock
        if clock := reading.clock or (typed and as_clock(check_clock(typed))):
            timed.append(Recording(file.name, 0, 0, index, clock))
    ordered, by_time = list(files), sorted(zip(starts(timed), (one.index for one in timed), strict=True))
    for one, (_, index) in zip(timed, by_time, strict=True):
        ordered[one.index] = files[index]
    return ordered


def correct(stored: Conversation, file_ids: set[str], clock: str) -> None:
    """Sets the time of day of these videos, and of those after them in their messages. The selected parts stay."""
    for entry in stored.entries:
        for files in (entry.files, entry.focus):
            if clocks := {index: clock for index, file in enumerate(files) if file.id in file_ids}:
                place(files, corrected(of(files), clocks))


def correct_scan(entry: Entry, timeline: Timeline, clock: str) -> Timeline:
    """Sets the time of day of a scan's earliest frame. Nothing is watched again."""
    if not entry.scan or not timeline.files:
        raise stale()
    if entry.scan.state == "running":
        raise UserError("The scan is running. Correct its time once it has finished, or stop it first.")
    entry.scan.options = entry.scan.options.model_copy(update={"clock": clock})
    files = starting_at(timeline.files, clock)
    others = [note for note in timeline.notes if note.code != "clock"]
    return timeline.replace(files=files, notes=[*clock_notes(files), *others])
