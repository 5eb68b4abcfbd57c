"""Reads pictures, their pages, animations and raw files' previews, through Pillow. Runs in the decoder process."""

import contextlib
import io
import itertools
import struct
import warnings
from array import array
from collections.abc import Iterator
from pathlib import Path

import pillow_heif
from PIL import ExifTags, Image, ImageSequence, PngImagePlugin, UnidentifiedImageError
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from ... import limits
from ...utils.units import MIB
from ..source import Page, Source, UnreadableError
from . import metadata

FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "BMP", "TIFF", "JPEG2000", "ICO", "PPM"]  # none runs a program
ANIMATED = {"GIF", "PNG", "WEBP", "AVIF"}
PAGED = {"TIFF", "HEIF"}  # the extra frames of the remaining formats are previews or depth maps
NEW_SUBFILE_TYPE, THUMBNAIL_OR_MASK = 254, 0b101  # a TIFF tag, and its bits for what is no page
BROWSER_FRAME_MS = 100  # what a frame without a duration is shown for

pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = None  # `_check_size` applies our own limit, before any pixel is decoded
PngImagePlugin.MAX_TEXT_CHUNK = 32 * MIB  # a printer's colour profile is larger than the default allows
warnings.filterwarnings("ignore", module=r"PIL\.")  # about damaged metadata

Tag = ExifTags.Base
SUB_DIRECTORIES, RGB_OR_YCBCR = 330, (2, 6)
LEAST_EDGE = 1000  # of a preview that stands for the picture, unless it is half as large as that
MOST_DIRECTORIES = 16


def _check_size(picture: Image.Image) -> None:
    if (pixels := picture.width * picture.height) > limits.PICTURE_PIXELS:
        raise UnreadableError(
            "it has {pixels:,} pixels, and the limit is {limit:,}", pixels=pixels, limit=limits.PICTURE_PIXELS
        )


def _open_as_it_is(file: Path | io.BytesIO) -> Image.Image:
    _check_size(picture := Image.open(file, formats=FORMATS))
    if picture.format == "PNG":
        picture.load()  # metadata may also follow the pixels
    return picture


def _open(path: Path) -> Image.Image:
    """Where Pillow fails, the fault may lie in the metadata, which the picture can do without."""
    if _is_raw(path):
        return _raw_preview(path)
    try:
        return _open_as_it_is(path)
    except (OSError, ValueError, SyntaxError):
        for data in metadata.without_some(path.read_bytes()) if metadata.can_be_stripped(path) else ():
            with contextlib.suppress(OSError, ValueError, SyntaxError):
                return _open_as_it_is(io.BytesIO(data))
        raise


def probe(path: Path) -> Source | None:
    """Gives None if the file is no picture."""
    try:
        picture = _open(path)
    except UnidentifiedImageError:
        return None
    with picture:
        if picture.format in PAGED:
            pages = tuple(itertools.islice(_pages(picture), limits.PAGES + 1)) or (Page(0, *picture.size),)
            if len(pages) > limits.PAGES:
                raise UnreadableError("it has over {limit} pages", limit=limits.PAGES)
            count = len(pages) if len(pages) > 1 else 0
            return Source(pages[0].width, pages[0].height, "pillow", pages=pages, page_count=count)
        width, height = _upright_size(picture)
        if picture.format not in ANIMATED or not getattr(picture, "is_animated", False):
            return Source(width, height, "pillow", is_preview=picture.format is None)
        times = [0.0, *itertools.accumulate(map(_seconds_shown, ImageSequence.Iterator(picture)))]
        return Source(width, height, "pillow", array("d", (round(t, 6) for t in times[:-1])), duration=times[-1])


def _upright_size(picture: Image.Image) -> tuple[int, int]:
    return (picture.height, picture.width) if metadata.turn(picture) in metadata.SIDEWAYS else picture.size


def _pages(picture: Image.Image) -> Iterator[Page]:
    numbers = itertools.count(1)
    for frame, page in enumerate(ImageSequence.Iterator(picture)):
        if not getattr(page, "tag_v2", {}).get(NEW_SUBFILE_TYPE, 0) & THUMBNAIL_OR_MASK:
            _check_size(page)
            yield Page(frame, *_upright_size(page), next(numbers))


def _seconds_shown(frame: Image.Image) -> float:
    frame.load()  # WebP and AVIF state a frame's duration only then
    return float(frame.info.get("duration") or BROWSER_FRAME_MS) / 1000


def read(path: Path, source: Source, frames: list[int], size: tuple[int, int]) -> Iterator[Image.Image]:
    with _open(path) as picture:
        if picture.width * picture.height > 64 * max(size) ** 2:
            picture.draft(None, (4 * max(size), 4 * max(size)))  # a large JPEG decodes straight to a smaller size
        for frame in frames or [source.pages[0].frame if source.pages else 0]:
            picture.seek(frame)
            yield metadata.upright_srgb(picture, path)


def _is_raw(path: Path) -> bool:
    """A camera's raw file, such as a DNG, is a TIFF whose real picture lies in a directory under its first."""
    with path.open("rb") as file, contextlib.suppress(OSError, ValueError, SyntaxError, struct.error):
        if (header := file.read(8))[:4] in (b"II*\0", b"MM\0*"):
            first = _directory(file, header)
            return Tag.DNGVersion in first or bool(SUB_DIRECTORIES in first and first.get(Tag.NewSubfileType, 0) & 1)
    return False


def _raw_preview(path: Path) -> Image.Image:
    """Gives the large preview, where Pillow would give a thumbnail. `info["exif"]` says how to turn it."""
    file = io.BytesIO(data := path.read_bytes())
    first = _directory(file, header := data[:8])
    below = first.get(SUB_DIRECTORIES, ())
    offsets = [*(below if isinstance(below, tuple) else [below])][:MOST_DIRECTORIES]
    directories = [first, *(_directory(file, header, offset) for offset in offsets)]
    found = []
    for directory in directories:
        with contextlib.suppress(OSError, ValueError, SyntaxError):
            found += _pictures_in(directory, data)
    full = max(max(one.get(Tag.ImageWidth, 0), one.get(Tag.ImageLength, 0)) for one in directories)
    largest = max(found, key=lambda picture: picture.width * picture.height, default=None)
    has_more = largest is None or full > 2 * max(largest.size) or len(directories) == 1
    if largest is None or (max(largest.size) < LEAST_EDGE and has_more):
        raise UnreadableError("it is a camera's raw file with no large preview in it. Export it as a JPEG")
    is_turned = largest.format == "TIFF" and Tag.Orientation in largest.getexif()  # by Pillow itself
    picture, exif = largest.convert("RGB"), Image.Exif()
    exif[Tag.Orientation] = 1 if is_turned else first.get(Tag.Orientation, 1)
    picture.info = {"exif": exif.tobytes(), "icc_profile": largest.info.get("icc_profile")}
    return picture


def _directory(file: io.BufferedIOBase, header: bytes, offset: int | None = None) -> ImageFileDirectory_v2:
    directory = ImageFileDirectory_v2(header)
    file.seek(directory.next if offset is None else offset)
    directory.load(file)  # type: ignore[arg-type]
    return directory


def _pictures_in(directory: ImageFileDirectory_v2, data: bytes) -> list[Image.Image]:
    if start := directory.get(Tag.JpegIFOffset):
        return [Image.open(io.BytesIO(data[start : start + directory[Tag.JpegIFByteCount]]), formats=["JPEG"])]
    if directory.get(Tag.PhotometricInterpretation) not in RGB_OR_YCBCR:
        return []
    strips = directory.get(Tag.StripOffsets, ())
    if len(strips) == 1 and data.startswith(b"\xff\xd8", strips[0]) and Tag.JPEGTables not in directory:
        return [Image.open(io.BytesIO(data[strips[0] :]), formats=["JPEG"])]
    as_first = data[:4] + struct.pack("<I" if data.startswith(b"II") else ">I", directory.offset) + data[8:]
    return [Image.open(io.BytesIO(as_first), formats=["TIFF"])]
