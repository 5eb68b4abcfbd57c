"""What can be told of a file without the decoder: that it is a picture, and which subtitles lie beside it."""

import contextlib
import functools
import os
import re
import time
from collections.abc import Collection
from pathlib import Path

SUBTITLE_ENDINGS = (".srt", ".vtt", ".ass", ".ssa")
PICTURE_SIGNATURES = re.compile(
    rb"\xff\xd8\xff|\x89PNG|%PDF|GIF8|RIFF....WEBP|BM|II[*+]\0|MM\0[*+]|....ftyp(hei[cx]|mif1|avif)", re.DOTALL
)
SETTLED_NANOSECONDS = 3 * 10**9  # longer than any file system's step of time
TAGS = r"(\.[^\W\d_][\w-]*){0,2}"  # such as .en, .zh-Hans or .eng.sdh


def may_be_video(path: Path) -> bool:
    """False for PDFs, the common picture formats, and what cannot be read, which the backend refuses in its turn."""
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return not PICTURE_SIGNATURES.match(file.read(12))
    return False


def is_subtitles(name: str) -> bool:
    return name.lower().endswith(SUBTITLE_ENDINGS)


def named_for(video: str, names: Collection[str]) -> list[str]:
    """The subtitles of a video among these names, the closest first. `a.b.srt` goes with `a.b.mp4` before `a.mp4`."""
    stem = Path(video).stem
    pattern = re.compile(f"({re.escape(video)}|{re.escape(stem)}){TAGS}", re.IGNORECASE)
    alike = {name: Path(name).stem for name in names if name.lower().startswith(stem.lower())}
    taken = {other for name, other in alike.items() if not is_subtitles(name)} - {stem, video}
    found = [name for name, own in alike.items() if is_subtitles(name) and pattern.fullmatch(own) and own not in taken]
    return sorted(found, key=lambda name: (".forced." in name.lower(), name.count("."), name))


def _names_beside(video: Path) -> list[str]:
    """A recorder's folder has thousands of files, so one that has not changed of late is listed only once."""
    changed = video.parent.stat().st_mtime_ns
    listing = _listing if time.time_ns() - changed > SETTLED_NANOSECONDS else _listing.__wrapped__
    return listing(video.parent.absolute(), changed)


@functools.lru_cache(16)
def _listing(folder: Path, changed: int) -> list[str]:
    """Empty unless there are subtitles among them."""
    names = os.listdir(folder)
    return names if any(map(is_subtitles, names)) else []


def sidecars(video: Path) -> list[Path]:
    """They go by the file's name on the disk, which for an upload is a random one or in a folder of its own.

    A link that leads out of the video's folder is passed over, since it may name what the user may not read.
    """
    try:
        found = [video.with_name(name) for name in named_for(video.name, _names_beside(video))]
        return [
            path
            for path in found
            if path.is_file() and path.resolve().parent in (video.parent.resolve(), video.resolve().parent)
        ]
    except OSError:
        return []
