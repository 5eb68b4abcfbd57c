"""The large preview in a camera's raw file, such as a DNG. Pillow alone would give its first picture, a thumbnail."""

import contextlib
import io
import struct
from pathlib import Path

from PIL import ExifTags, Image
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from ..source import UnreadableError

Tag = ExifTags.Base
SUB_DIRECTORIES, RGB_OR_YCBCR = 330, (2, 6)
LEAST_EDGE = 1000  # of a preview that stands for the picture, unless it is half as large as that
MOST_DIRECTORIES = 16


def is_raw(path: Path) -> bool:
    """A TIFF whose real picture lies in a directory under its first."""
    with path.open("rb") as file, contextlib.suppress(OSError, ValueError, SyntaxError, struct.error):
        if (header := file.read(8))[:4] in (b"II*\0", b"MM\0*"):
            first = _directory(file, header)
            return Tag.DNGVersion in first or bool(SUB_DIRECTORIES in first and first.get(Tag.NewSubfileType, 0) & 1)
    return False


def preview(path: Path) -> Image.Image:
    """It is as the sensor lay, and `info["exif"]` says how to turn it."""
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
