"""The decoder process. It alone parses users' files, so a decoder that hangs or crashes costs one request."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from PIL import Image, ImageOps

from ...utils.units import GIB
from ..source import Excerpt, Page, Source
from . import change, excerpt, pdf, pictures, pixels, sound, subtitles, tracks, video
from .pixels import Cutter

MEMORY_CAP = 4 * GIB  # beyond what the process starts with: three copies of the largest picture


class Decoder:
    """The tasks that `MediaLoader` may name."""

    def __init__(self) -> None:
        _cap_memory()

    pdf_texts = staticmethod(pdf.texts)
    origin = staticmethod(video.origin)
    tracks = staticmethod(tracks.probe)
    is_audible = staticmethod(sound.is_audible)
    sound = staticmethod(sound.read)
    subtitle_track = staticmethod(subtitles.read_track)
    subtitle_file = staticmethod(subtitles.read_file)

    def probe(self, path: Path, longest: float, track: int | None) -> Source:
        return pictures.probe(path) or pdf.probe(path) or video.probe(path, longest, track)

    def check_is_media(self, path: Path) -> bool:
        return (pictures.probe(path) or pdf.probe(path) or video.origin(path)) is not None

    def page_count(self, path: Path) -> int:
        """Returns 0 for a file that is no document."""
        source = pictures.probe(path) or pdf.probe(path)
        return source.page_count if source else 0

    def pdf_pages(self, path: Path, numbers: list[int]) -> tuple[Page, ...]:
        return tuple(pdf.pages(path, numbers))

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
            return pixels.read(path, cutter, frames)
        return map(cutter.cut, found)

    def excerpt(self, path: Path, pieces: list[Excerpt], target: Path) -> Path:
        """Writes the pieces one after another, all in the size of the first."""
        size, times, at = excerpt.size(pieces[0]), list[float](), 0.0
        chosen = [excerpt.frames(piece) for piece in pieces]
        for piece, frames in zip(pieces, chosen, strict=True):
            times += [at + max(0.0, piece.source.times[frame] - piece.start) for frame in frames]
            at += piece.end - piece.start
        pairs = zip(pieces, chosen, strict=True)
        shown = (one for piece, frames in pairs for one in self.frames(piece.path, piece.source, frames, size, "pyav"))
        excerpt.write(target, shown, [*times, at], excerpt.read_sound(pieces))
        return target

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

    def is_busy(self, path: Path, source: Source, span: range) -> bool:
        return change.is_busy(source, span, functools.partial(self._small_copies, path, source))

    def _small_copies(self, path: Path, source: Source, frames: list[int]) -> Iterator[change.Array]:
        cutter, box = Cutter(source, change.small_size(source.width, source.height)), Image.Resampling.BOX
        if source.reader == "pillow":
            small = (cutter.cut(one, box) for one in pictures.read(path, cutter.original, frames, cutter.whole_size))
            return (np.array(picture.convert("YCbCr").split()) for picture in small)
        copies = pixels.read_small(path, cutter.original, frames, cutter.whole_size)
        if source.cutout:
            return (np.array([cutter.cut(Image.fromarray(plane), box) for plane in planes]) for planes in copies)
        return copies


def _cap_memory() -> None:
    if sys.platform == "linux":
        process = psutil.Process()
        cap = process.memory_info().data + MEMORY_CAP
        with contextlib.suppress(ValueError, psutil.Error):  # a lower cap is in force
            process.rlimit(psutil.RLIMIT_DATA, (cap, cap))
