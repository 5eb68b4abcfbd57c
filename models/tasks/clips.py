"""An MP4 of each match, with a little before and after it."""

import itertools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from .. import limits
from ..conversation import Attachment
from ..errors import UserError
from ..media.footage.coverage import Coverage
from ..media.footage.recordings import Recording, distinct, number_at
from ..media.loader import MediaLoader
from ..media.source import Excerpt, Media
from ..notes import Note, Text
from ..output import replacing, writing
from ..settings import Options, Seconds
from ..utils.scratch import Scratch
from ..utils.time_of_day import later, readable
from ..utils.units import format_time
from .footage import Footage
from .inputs import is_our_clip
from .pace import Pace, TaskProgress

PAD_SECONDS = 2.0
LONGEST_STEM = 60  # characters, each of which may take four of a name's 255 bytes


class ClipOptions(Options):
    clips: Path | None = None  # the folder
    pad: Seconds = PAD_SECONDS

    def prepared(self) -> Self:
        """Makes the folder and tries it, so that a night's work does not end in a refusal."""
        if not self.clips:
            return self
        folder = self.clips.expanduser()
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            Scratch(folder, hidden=True).close()
        return self.replace(clips=folder)

    def write(
        self,
        loader: MediaLoader,
        footage: Footage,
        spans: Sequence[tuple[float, float]],
        report: Callable[[TaskProgress], None],
    ) -> list[Note]:
        """Writes a clip of each span, if there is a folder for them, and returns the notes."""
        if not self.clips:
            return []
        files = {one: media.attachment for one, media in zip(footage.recordings, footage.videos, strict=True)}
        writer = ClipWriter(loader, footage.recordings, files.__getitem__, threading.Event(), self.pad)
        written, notes = writer.write(spans, self.clips, report)
        return [
            *notes,
            Note("Clips written to {folder}: {count:,}.", "clips_written", folder=str(self.clips), count=len(written)),
        ]


@dataclass
class ClipWriter:
    loader: MediaLoader
    recordings: Sequence[Recording]
    file_of: Callable[[Recording], Attachment]
    cancelled: threading.Event
    pad: float = PAD_SECONDS

    def __post_init__(self) -> None:
        self.recordings = distinct(self.recordings)
        self._follows_on = Coverage(self.recordings).follows_on

    def write(
        self, spans: Sequence[tuple[float, float]], folder: Path, report: Callable[[TaskProgress], None]
    ) -> tuple[list[Path], list[Note]]:
        """`spans` are on the recordings' timeline. Returns the clips, and the notes on them."""
        written: list[Path] = []
        notes: list[Note] = []
        pace = Pace(Text("Writing the clips"), len(spans))
        for number, (start, end) in enumerate(spans):
            report(pace.at(number))
            target = _free_name(folder, self._stem(start), written)
            if end - start > limits.CLIP_SECONDS:
                end = start + limits.CLIP_SECONDS
                notes.append(
                    Note(
                        "'{name}' has only the first {limit} of its match.",
                        "clip_cut_off",
                        "missed",
                        name=target.name,
                        limit=format_time(limits.CLIP_SECONDS),
                    )
                )
            try:
                opened = [(self._open(one), first, last) for one, first, last in self._pieces(start, end)]
                write_clip(self.loader, opened, target, self.cancelled)
                written.append(target)
            except UserError as error:
                notes.append(
                    Note("'{name}' was not written. {cause}", "clip_failed", "missed", name=target.name, cause=error)
                )
        return written, notes

    def _open(self, recording: Recording) -> Media:
        return self.loader.open(0, self.file_of(recording).select(track=recording.track, time=None), self.cancelled)

    def _pieces(self, start: float, end: float) -> Iterator[tuple[Recording, float, float]]:
        """The padding reaches into a neighbouring file only where that follows on."""
        first = last = number_at(self.recordings, start)
        while first and self._follows_on[first] and self.recordings[first].start > start - self.pad:
            first -= 1
        while last + 1 < len(self.recordings) and self._follows_on[last + 1]:
            if self.recordings[last].end >= end + self.pad:
                break
            last += 1
        for one in self.recordings[first : last + 1]:
            begins, ends = max(start - self.pad, one.start), min(end + self.pad, one.end)
            if ends - begins > 0.01:
                yield one, begins - one.start, ends - one.start

    def _stem(self, start: float) -> str:
        one = self.recordings[number_at(self.recordings, start)]
        when = readable(later(one.clock, start - one.start), with_date=True)
        when = when or f"{Path(one.file).stem[: LONGEST_STEM // 2]} {format_time(start - one.start)}"
        return re.sub(r"[^\w.-]+", "_", f"{when} {one.camera}".replace(":", "-")).strip("_.-")[:LONGEST_STEM]


def write_clip(
    loader: MediaLoader, pieces: Sequence[tuple[Media, float, float]], target: Path, cancelled: threading.Event
) -> None:
    """Each piece is a video, with a start and an end in its own seconds."""
    excerpts = [Excerpt(media.attachment.path.absolute(), media.source, first, last) for media, first, last in pieces]
    with writing(target), replacing(target) as file:
        [_] = loader.stream("excerpt", pieces[0][0].attachment, (excerpts, Path(file.name)), cancelled)


def _free_name(folder: Path, stem: str, taken: list[Path]) -> Path:
    """An earlier clip of ours is replaced, and nobody else's file."""
    names = (folder / (f"{stem}_{number}.mp4" if number > 1 else f"{stem}.mp4") for number in itertools.count(1))
    return next(path for path in names if path not in taken and (not path.exists() or is_our_clip(path)))
