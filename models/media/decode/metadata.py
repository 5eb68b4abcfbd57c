"""What a picture's metadata says of its pixels. Metadata that is damaged says nothing, and never costs the pixels."""

import contextlib
import re
import struct
from collections.abc import Iterator
from pathlib import Path

from PIL import ExifTags, Image

from .colour import ADOBE_RGB, SRGB, Space, power, to_rgb

Turn = Image.Transpose
SIDEWAYS = {Turn.ROTATE_90, Turn.ROTATE_270, Turn.TRANSPOSE, Turn.TRANSVERSE}
ORIENTATIONS = {  # EXIF's values, and what sets each upright
    2: Turn.FLIP_LEFT_RIGHT,
    3: Turn.ROTATE_180,
    4: Turn.FLIP_TOP_BOTTOM,
    5: Turn.TRANSPOSE,
    6: Turn.ROTATE_270,
    7: Turn.TRANSVERSE,
    8: Turn.ROTATE_90,
}
PNG_PIXELS = {b"IHDR", b"PLTE", b"IDAT", b"IEND", b"tRNS", b"acTL", b"fcTL", b"fdAT"}  # the chunks that are no metadata
COLOUR_TAGS = {"PNG": rb"\0\0\0\x04cICP(.)(.)", "AVIF": rb"colrnclx\0(.)\0(.)"}  # which Pillow does not read
HEAD_BYTES = 1 << 16
MOST_TRIED_ALONE = 8


def upright_srgb(picture: Image.Image, path: Path | None = None) -> Image.Image:
    rgb, upright = to_rgb(picture, _colour_space(picture, path)), turn(picture)
    return rgb if upright is None else rgb.transpose(upright)


def turn(picture: Image.Image) -> Image.Transpose | None:
    with contextlib.suppress(Exception):  # Pillow fails in many ways on damaged EXIF
        if picture.format != "TIFF":  # which Pillow turns by itself
            return ORIENTATIONS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _colour_space(picture: Image.Image, path: Path | None) -> Space | None:
    """Reads the tags other than an ICC profile. A PNG's cICP outranks a profile, and the rest give way to one."""
    has_profile = bool(picture.info.get("icc_profile"))
    if path and (pattern := COLOUR_TAGS.get(picture.format or "")) and (picture.format == "PNG" or not has_profile):
        with path.open("rb") as file:
            if found := re.search(pattern, file.read(HEAD_BYTES), re.DOTALL):
                return Space.coded(found[1][0], found[2][0])
    if has_profile or "srgb" in picture.info:
        return None
    if nclx := picture.info.get("nclx_profile"):
        return Space.coded(nclx["color_primaries"], nclx["transfer_characteristics"])
    with contextlib.suppress(Exception):
        if picture.format == "PNG":
            return _png_space(picture.info.get("gamma", 1 / 2.2), picture.info.get("chromaticity"))
        if picture.getexif().get_ifd(ExifTags.IFD.Interop).get(1) == "R03":  # how cameras mark Adobe RGB
            return Space(power(2.2), ADOBE_RGB)
    return None


def _png_space(gamma: float, chromaticity: tuple[float, ...] | None) -> Space:
    """Many programs write sRGB's own values here, a little rounded."""
    primaries = (*chromaticity[2:], *chromaticity[:2]) if chromaticity and min(chromaticity) > 0 else SRGB
    is_usual = all(abs(given - usual) < 0.005 for given, usual in zip(primaries, SRGB, strict=True))
    curve = power(1 / gamma) if 0.2 < gamma <= 1 and abs(1 / gamma - 2.2) > 0.1 else Space().curve
    return Space(curve, SRGB if is_usual else primaries)


def without_some(data: bytes) -> Iterator[bytes]:
    """Gives a PNG or a JPEG without each piece of its metadata in turn, and last without any."""
    spans = list(_png_metadata(data) if data.startswith(b"\x89PNG") else _jpeg_metadata(data))
    choices = [[span] for span in spans[:MOST_TRIED_ALONE]]
    if len(spans) > 1:
        choices.append(spans)
    for left_out in choices:
        edges = [0, *(edge for span in left_out for edge in span), len(data)]
        yield b"".join(data[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


def can_be_stripped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4).startswith((b"\x89PNG", b"\xff\xd8\xff"))


def _png_metadata(data: bytes) -> Iterator[tuple[int, int]]:
    start = 8
    while start + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        if kind not in PNG_PIXELS:
            yield start, start + 12 + length
        start += 12 + length


def _jpeg_metadata(data: bytes) -> Iterator[tuple[int, int]]:
    """The APPn segments and comments before the scan."""
    start = 2
    while start + 4 <= len(data) and data[start] == 0xFF and (marker := data[start + 1]) != 0xDA:
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        if 0xE0 <= marker <= 0xEF or marker == 0xFE:
            yield start, end
        start = end
