"""Finds the files in folders, in the order in which a person would number them."""

import contextlib
import io
import mimetypes
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import natsort

from ..media.source import CLIP_MARK
from ..utils.i18n import Text

natural_order = natsort.natsort_keygen(alg=natsort.ns.IGNORECASE | natsort.ns.COMPATIBILITYNORMALIZE)  # 2 before 10
# In a folder, only the ending tells what is worth opening. A file that is named outright may have any.
VIDEO_ENDINGS = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".vob", ".flv",
     ".wmv", ".asf", ".3gp", ".ogv", ".mxf", ".dv", ".rm", ".rmvb", ".h264", ".264", ".h265", ".265", ".hevc", ".dav"}
)  # fmt: skip
PICTURE_ENDINGS = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".avif", ".heic", ".heif", ".bmp", ".tif", ".tiff",
     ".jp2", ".ppm", ".pgm", ".pbm", ".dng", ".nef", ".arw"}
)  # fmt: skip
# What Synology, QNAP, Windows, macOS and Linux keep for themselves, besides names that begin with a dot.
SYSTEM_FOLDERS = re.compile(
    r"@(eaDir|tmp|Recycle|Recently-Snapshot|Transcode|sharebin)|#(recycle|snapshot)|\$RECYCLE\.BIN|RECYCLER"
    r"|System Volume Information|__MACOSX|lost\+found",
    re.IGNORECASE,
)
MEDIA_SIGNATURES = re.compile(
    rb"....(ftyp|moov|mdat)|\x1aE\xdf\xa3|RIFF|DHAV|DAHUA|IMKH|HXV[ST]|\0\0\x01\xba|\0\0\0\x01|\xff\xd8\xff|II\*\0|MM\0\*",
    re.DOTALL,
)
NAMED_IN_A_NOTE = 3


def is_hidden(name: str) -> bool:
    return name.startswith(".") or bool(SYSTEM_FOLDERS.fullmatch(name))


def files_in(folder: Path, endings: Collection[str], passed_over: list[Path] | None = None) -> Iterator[Path]:
    """Searched throughout, but for hidden files and folders. Whatever else looks like media goes into `passed_over`.

    A folder that cannot be read is given like a file, so that whoever opens it says so.
    """
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: (natural_order(entry.name), entry.name))
    except OSError:
        yield folder
        return
    for entry in entries:
        if is_hidden(entry.name):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from files_in(Path(entry.path), endings, passed_over)
        elif Path(entry.name).suffix.lower() in endings:
            yield Path(entry.path)
        elif passed_over is not None and _looks_like_media(Path(entry.path)):
            passed_over.append(Path(entry.path))


def _looks_like_media(path: Path) -> bool:
    """A link to a folder may lead to some."""
    if kind := mimetypes.guess_type(f"file{path.suffix}")[0]:
        if kind.startswith(("image/", "video/", "audio/", "application/pdf")):
            return True
        if kind.startswith("text/"):
            return False
    with contextlib.suppress(OSError):
        if not path.is_file():
            return path.is_dir()
        with path.open("rb") as file:
            return bool(MEDIA_SIGNATURES.match(file.read(12)))
    return False


def is_our_clip(path: Path) -> bool:
    """Ours have their index first, and their mark at the end of that."""
    with contextlib.suppress(OSError), path.open("rb") if path.is_file() else io.BytesIO() as file:
        head = file.read(64)
        first = int.from_bytes(head[:4])
        if head[4:8] == b"ftyp" and head[first + 4 : first + 8] == b"moov":
            file.seek(max(0, first + int.from_bytes(head[first : first + 4]) - 512))
            return CLIP_MARK.encode() in file.read(512)
    return False


def say_passed_over(paths: list[Path]) -> list[Text]:
    """It names one of each kind first."""
    kinds = {path.suffix.lower(): path for path in reversed(paths)}
    named = list(dict.fromkeys([*reversed(kinds.values()), *paths]))[: max(NAMED_IN_A_NOTE, min(len(kinds), 10))]
    names = ", ".join(f"'{os.fsencode(path.name).decode(errors='replace')}'" for path in named)
    note = Text(
        "Media of other kinds and links to folders were passed over: {count:,}, such as {names}. "
        "To try one, name it outright.",
        count=len(paths),
        names=names,
    )
    return [note] if paths else []
