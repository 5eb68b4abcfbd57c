"""What kind of file a path holds, as far as its ending and its first bytes tell without a decoder."""

import contextlib
import re
from pathlib import Path
from typing import Literal

FileKind = Literal["image", "video", "document", "text", "other"]
MEDIA: frozenset[FileKind] = frozenset({"image", "video", "document"})

VIDEO_ENDINGS = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".vob", ".flv",
     ".wmv", ".asf", ".3gp", ".ogv", ".mxf", ".dv", ".rm", ".rmvb", ".h264", ".264", ".h265", ".265", ".hevc", ".dav"}
)  # fmt: skip
PICTURE_ENDINGS = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".avif", ".heic", ".heif", ".hif", ".bmp", ".tif", ".tiff",
     ".jp2", ".ppm", ".pgm", ".pbm", ".ico", ".dng", ".nef", ".arw"}
)  # fmt: skip
# These begin as pictures or videos do, and are not worth asking about.
LOOKALIKE_ENDINGS = frozenset(
    {".lrv", ".lrf", ".thm",  # a camera's small copy of another file
     ".part", ".partial", ".crdownload", ".download", ".tmp", ".temp", ".bak",
     ".m4a", ".m4b", ".m4p", ".mka", ".weba", ".wma", ".ra",  # sound alone
     ".mjpg", ".mjpeg",  # only the first picture would be read
     ".cr2", ".cr3", ".pef", ".srw", ".3fr", ".iiq"}  # raw files whose previews are not found
)  # fmt: skip
HEAD_BYTES = 512
SIGNATURES: dict[FileKind, bytes] = {
    "document": rb"%PDF",
    "image": rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II[*+]\0|MM\0[*+]|P[1-6]\s+(#|\d+\s+\d+\s)"
    rb"|....ftyp(hei[cxms]|mif1|avif)|\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "video": rb"....(ftyp(?!M4[ABP] )|(moov|mdat|wide)(?=.*\0))|\x1aE\xdf\xa3|RIFF....AVI |FLV\x01|0&\xb2u|\.RMF"
    rb"|DHAV|DAHUA|IMKH|\0\0\x01[\xb0\xb3\xba]|\0\0\0\x01[\x09\x27\x40\x46\x67]"
    rb"|(?=.*\0)(G.{187}G.{187}G|(....G.{187}){2})"
    rb"|OggS.{24}\x80theora|\x06\x0e\x2b\x34|\x1f\x07\0|DKIF|YUV4MPEG2 |nut/multimedia",
    "text": rb"\xff\xfe|\xfe\xff|[^\0]*\Z",
}
# A PNG is animated if it has the chunk acTL before its first IDAT.
STILL_SIGNATURES = rb"%PDF|\xff\xd8\xff|\x89PNG((?!acTL).)*IDAT"


def _head(path: Path) -> bytes | None:
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():  # reading a pipe would never end
            with path.open("rb") as file:
                return file.read(HEAD_BYTES)
    return None


def by_content(path: Path) -> FileKind:
    if (head := _head(path)) is None:
        return "other"
    return next((kind for kind, start in SIGNATURES.items() if re.match(start, head, re.DOTALL)), "other")


def is_surely_still(path: Path) -> bool:
    """Whether a file cannot be a video. A GIF or a WebP may be an animation, which counts as one."""
    return bool(re.match(STILL_SIGNATURES, _head(path) or b"", re.DOTALL))


def kind_of(path: Path) -> FileKind:
    """A usual ending is believed, so that a damaged file is refused by name. Any other leaves it to the content."""
    ending = path.suffix.lower()
    if ending in VIDEO_ENDINGS:
        return "video"
    if ending in PICTURE_ENDINGS:
        return "image"
    if ending == ".pdf":
        return "document"
    return "other" if ending in LOOKALIKE_ENDINGS else by_content(path)
