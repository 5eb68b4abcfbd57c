"""The stored videos of a message as one recording: their places, their times of day, and the range across them."""

import threading
from collections.abc import Sequence
from dataclasses import replace

from models.conversation import Attachment
from models.errors import UserError
from models.media.footage import sequence
from models.media.footage.recordings import Recording, check_clock, clock_notes, corrected, is_clock_note, lay_out
from models.media.footage.time_range import select
from models.media.loader import MediaLoader
from models.media.source import Media
from models.tasks.scan.timeline import Timeline
from models.utils.i18n import Text
from models.utils.time_of_day import as_iso
from webapp.media import previews
from webapp.media.drafts import DraftFile, Span
from webapp.state import AppState
from webapp.store.conversation import Conversation, Entry, File, stale


def describe(
    loader: MediaLoader, files: Sequence[Attachment], clocks: Sequence[str], span: Span
) -> list[tuple[File, bytes]]:
    """As `previews.describe`, with each video's place. Its preview is the first frame that the range holds."""
    videos, files = _videos(loader, files), list(files)
    placed = lay_out(videos, dict(enumerate(clocks)))
    if placed and (span.start, span.end) != (None, None):
        for one, part in zip(placed, select(placed, span.start, span.end).parts, strict=True):
            start, end = part or (None, None)
            files[one.index] = replace(files[one.index], start=start, end=end)
    described = [previews.describe(loader, file) for file in files]
    _store([file for file, _ in described], placed)
    return described


def _videos(loader: MediaLoader, files: Sequence[Attachment]) -> list[Media]:
    opened = (loader.open(index, file, threading.Event()) for index, file in enumerate(files))
    return [media for media in opened if media.source.kind == "video"]


def _store(files: Sequence[File], placed: Sequence[Recording]) -> None:
    for one in placed:
        file = files[one.index]
        file.offset, file.duration = one.start or None, one.duration
        file.clock, file.clock_source = one.clock or None, one.clock_source or None


def of(files: Sequence[File]) -> list[Recording]:
    """Videos that an earlier version stored have no place, and are passed over."""
    return [
        Recording(file.name, start, start + file.duration, index, file.clock or "", file.clock_source or "")
        for index, file in enumerate(files)
        if file.duration is not None
        for start in [file.offset or 0.0]
    ]


def set_range(state: AppState, stored: Conversation, question: Entry, videos: Sequence[File], span: Span) -> None:
    """Gives each video its part of a question's range."""
    if any(video.duration is None for video in videos):
        files = [Attachment(state.locate(stored.owner, stored.id, video), video.name) for video in videos]
        _store(videos, lay_out(_videos(state.loader, files), {}))
    parts, question.range_notes = sequence.choose(of(videos), span.start, span.end)
    question.time_range = span.start, span.end
    for video, part in zip(videos, parts, strict=True):
        (video.start, video.end), video.omitted = part or (None, None), None if part else True


def captions(files: Sequence[File]) -> list[str]:
    """For each of one message's files, what the model reads before it."""
    placed, told = of(files), [""] * len(files)
    for one in placed:
        told[one.index] = sequence.caption(placed, one, files[one.index].start, files[one.index].end)
    return told


def notes(question: Entry) -> list[Text]:
    placed = of(question.files)
    return [*clock_notes(placed, is_untold=len(placed) == 1), *(question.range_notes or [])]


def keep_clocks(picked: Sequence[File], drafted: Sequence[DraftFile]) -> None:
    """Gives a scan's files under --media-dir the times of day that were typed for them in the box."""
    typed = {file.url: as_iso(check_clock(file.clock)) for file in drafted if file.url and file.clock}
    for file in (file for file in picked if file.url in typed):
        file.clock, file.clock_source = typed[file.url or ""], "user"


def typed_clocks(files: Sequence[File]) -> dict[int, str]:
    return {index: file.clock for index, file in enumerate(files) if file.clock and file.clock_source == "user"}


def correct(stored: Conversation, file_id: str, clock: str) -> None:
    """Sets the time of day of a message's video, and of those after it. The parts that ranges chose stay."""
    for entry in stored.entries:
        for files in (entry.files, entry.focus):
            if clocks := {index: clock for index, file in enumerate(files) if file.id == file_id}:
                _store(files, corrected(of(files), clocks))


def correct_scan(entry: Entry, timeline: Timeline, clock: str) -> Timeline:
    """Sets the time of day of a scan's first frame. Nothing is watched again."""
    if not entry.scan or not timeline.files:
        raise stale()
    if entry.scan.state == "running":
        raise UserError("The scan is running. Correct its time once it has finished, or stop it first.")
    entry.scan.options = entry.scan.options.model_copy(update={"clock": clock})
    files = corrected(timeline.files, {timeline.files[0].index: clock})
    others = [note for note in timeline.notes if not is_clock_note(note)]
    return replace(timeline, files=files, notes=[*clock_notes(files), *others])
