"""Finds the files in folders, in the order in which a person would number them."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path

# In a folder, only the ending tells what is worth opening. A file that is named outright may have any.
VIDEO_ENDINGS = frozenset(
    [
        ".mp4",
        ".m4v",
        ".mov",
        ".mkv",
        ".webm",
        ".avi",
        ".ts",
        ".mts",
        ".m2ts",
        ".mpg",
        ".mpeg",
        ".vob",
        ".flv",
        ".wmv",
        ".asf",
        ".3gp",
        ".ogv",
        ".mxf",
        ".dv",
        ".rm",
        ".rmvb",
        ".h264",
        ".264",
        ".h265",
        ".265",
        ".hevc",
    ]
)
PICTURE_ENDINGS = frozenset(
    [
        ".jpg",
        ".jpeg",
        ".jfif",
        ".png",
        ".webp",
        ".gif",
        ".avif",
        ".heic",
        ".heif",
        ".bmp",
        ".tif",
        ".tiff",
        ".jp2",
        ".ppm",
        ".pgm",
        ".pbm",
    ]
)


def natural_order(name: str) -> list[tuple[str, int]]:
    """`clip 2` comes before `clip 10`."""
    pieces = re.findall(r"(\D*)(\d{0,30})", unicodedata.normalize("NFKC", name).casefold())
    return [(words, int(digits or -1)) for words, digits in pieces]


def files_in(folder: Path, endings: Collection[str]) -> Iterator[Path]:
    """Searched throughout. Hidden files and folders, such as the `._` files of macOS, are passed over.

    A folder that cannot be read is given like a file, so that whoever opens it says so.
    """
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: (natural_order(entry.name), entry.name))
    except OSError:
        yield folder
        return
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from files_in(Path(entry.path), endings)
        elif Path(entry.name).suffix.lower() in endings:
            yield Path(entry.path)
