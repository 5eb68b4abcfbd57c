"""Finds the files in folders, in the order in which a person would number them."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

import natsort

natural_order = natsort.natsort_keygen(alg=natsort.ns.IGNORECASE | natsort.ns.COMPATIBILITYNORMALIZE)  # 2 before 10
# In a folder, only the ending tells what is worth opening. A file that is named outright may have any.
VIDEO_ENDINGS = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".vob", ".flv",
     ".wmv", ".asf", ".3gp", ".ogv", ".mxf", ".dv", ".rm", ".rmvb", ".h264", ".264", ".h265", ".265", ".hevc"}
)  # fmt: skip
PICTURE_ENDINGS = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".avif", ".heic", ".heif", ".bmp", ".tif", ".tiff",
     ".jp2", ".ppm", ".pgm", ".pbm"}
)  # fmt: skip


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
