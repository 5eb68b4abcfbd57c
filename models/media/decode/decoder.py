"""The decoder process. It alone parses users' files, so a decoder that hangs or crashes costs one request."""

import contextlib
import errno
import functools
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from PIL import Image, ImageOps

from ...errors import gist
from ...utils.process import Channel, parent_channel
from ...utils.units import GIB
from ..source import Excerpt, Page, Source, Subtitles, UnreadableError
from ..tracks import Tracks
from . import busy, change, excerpt, pdf, pictures, pixels, sound, subtitles, tracks, video
from .cutter import Cutter

MEMORY_CAP = 4 * GIB  # beyond what the process starts with: three copies of the largest picture
MACHINE_ERRORS = {errno.EACCES, errno.EMFILE, errno.ENFILE, errno.ENOENT}  # these say nothing of a file's content
ALIVE, END, TAKEN = "alive", "end", "taken"
RESULTS_AHEAD = 2  # of those that the parent has taken. A pipe alone would hold thousands of small ones


class Decoder:
    def __init__(self, channel: Channel) -> None:
        self.channel, self.last_heartbeat = channel, 0.0

    def alive(self) -> None:
        """Tells slow from stuck, in a long pass that has nothing else to send."""
        if time.monotonic() - self.last_heartbeat > 0.25:
            self.last_heartbeat = time.monotonic()
            self.channel.send(ALIVE)

    def probe(self, path: Path, longest: float, track: int | None) -> Iterator[Source]:
        yield pictures.probe(path) or pdf.probe(path) or video.probe(path, longest, self.alive, track)

    def check_is_media(self, path: Path) -> Iterator[bool]:
        yield (pictures.probe(path) or pdf.probe(path) or video.origin(path)) is not None

    def page_count(self, path: Path) -> Iterator[int]:
        """0 for what is no document."""
        source = pictures.probe(path) or pdf.probe(path)
        yield source.page_count if source else 0

    def pdf_pages(self, path: Path, numbers: list[int]) -> Iterator[tuple[Page, ...]]:
        yield tuple(pdf.pages(path, numbers))

    def pdf_texts(self, path: Path, numbers: list[int]) -> Iterator[tuple[str]]:
        """Each in a tuple, so that no page's text is taken for one of the protocol's words."""
        yield from ((text,) for text in pdf.texts(path, numbers))

    def origin(self, path: Path) -> Iterator[float]:
        yield video.origin(path)

    def tracks(self, path: Path) -> Iterator[Tracks]:
        yield tracks.probe(path)

    def is_audible(self, path: Path, track: int, start: float, end: float) -> Iterator[bool]:
        yield sound.is_audible(path, start, end, self.alive, track)

    def sound(self, path: Path, track: int, spans: list[tuple[float, float]]) -> Iterator[bytes]:
        yield from sound.read(path, spans, self.alive, track)

    def subtitle_track(self, path: Path, track: int) -> Iterator[Subtitles]:
        yield subtitles.read_track(path, track, self.alive)

    def subtitle_file(self, path: Path) -> Iterator[Subtitles]:
        yield subtitles.read_file(path)

    def frames(
        self, path: Path, source: Source, frames: list[int], size: tuple[int, int], reader: str
    ) -> Iterator[Image.Image]:
        cutter = Cutter(source, size)
        source, frames, size = cutter.original, cutter.frames(frames), cutter.whole_size
        if source.reader == "pillow":
            found = pictures.read(path, source, frames, size)
        elif source.reader == "pdfium":
            found = pdf.read(path, source, size)
        elif reader == "decord" and source.is_srgb and not source.other_tracks and not video.is_interlaced(path):
            found = pixels.read_with_decord(path, source, frames)
        else:
            return pixels.read(path, cutter, frames, self.alive)
        return map(cutter.cut, found)

    def excerpt(self, path: Path, pieces: list[Excerpt], target: Path) -> Iterator[Path]:
        """The pieces one after another, all in the size of the first."""
        size, times, at = excerpt.size(pieces[0].source), list[float](), 0.0
        chosen = [excerpt.frames(piece) for piece in pieces]
        for piece, frames in zip(pieces, chosen, strict=True):
            times += [at + max(0.0, piece.source.times[frame] - piece.start) for frame in frames]
            at += piece.end - piece.start
        pairs = zip(pieces, chosen, strict=True)
        shown = (one for piece, frames in pairs for one in self.frames(piece.path, piece.source, frames, size, "pyav"))
        excerpt.write(target, shown, [*times, at], excerpt.read_sound(pieces, self.alive), self.alive)
        yield target

    def pictures(self, paths: list[Path], video: Source, size: tuple[int, int]) -> Iterator[Image.Image]:
        """The frames of a video that is given as pictures. One of another shape than the first gets black bars."""
        cutter = Cutter(video, size)
        video, size = cutter.original, cutter.whole_size
        for path in paths:
            for picture in pictures.read(path, Source(video.width, video.height, "pillow"), [], size):
                if picture.size != (video.width, video.height):
                    picture = ImageOps.pad(picture, (video.width, video.height))
                yield cutter.cut(picture)

    def changes(self, path: Path, source: Source, span: range) -> Iterator[tuple[int, list[int]]]:
        frames = change.samples(source.times, span)
        return change.find(frames, self._small_copies(path, source, frames))

    def is_busy(self, path: Path, source: Source, span: range) -> Iterator[bool]:
        yield busy.is_busy(source, span, functools.partial(self._small_copies, path, source))

    def _small_copies(self, path: Path, source: Source, frames: list[int]) -> Iterator[change.Array]:
        cutter, box = Cutter(source, change.small_size(source.width, source.height)), Image.Resampling.BOX
        if source.reader == "pillow":
            small = (cutter.cut(one, box) for one in pictures.read(path, cutter.original, frames, cutter.whole_size))
            return (np.array(picture.convert("YCbCr").split()) for picture in small)
        copies = pixels.read_small(path, cutter.original, frames, cutter.whole_size, self.alive)
        if source.cutout:
            return (np.array([cutter.cut(Image.fromarray(plane), box) for plane in planes]) for planes in copies)
        return copies

    def serve(self) -> None:
        self.alive()
        while True:
            if (message := self.channel.read()) == TAKEN:  # one of the last results of the task before
                continue
            task, arguments = message
            try:
                for sent, result in enumerate(getattr(self, task)(*arguments), 1):
                    self.channel.send(result)
                    if sent > RESULTS_AHEAD:
                        self.channel.read()
                self.channel.send(END)
            except UnreadableError as error:
                self.channel.send(error)
            except Exception as error:  # whatever a library makes of a damaged file
                if getattr(error, "errno", None) in MACHINE_ERRORS:
                    self.channel.send(UnreadableError("it cannot be read ({cause})", cause=gist(error)))
                else:
                    self.channel.send(UnreadableError("it is damaged ({cause})", cause=gist(error)))


def _cap_memory() -> None:
    if sys.platform == "linux":
        process = psutil.Process()
        cap = process.memory_info().data + MEMORY_CAP
        with contextlib.suppress(ValueError, psutil.Error):  # a lower cap is in force
            process.rlimit(psutil.RLIMIT_DATA, (cap, cap))


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


if __name__ == "__main__":
    _cap_memory()
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    with contextlib.suppress(EOFError):
        Decoder(parent_channel()).serve()
