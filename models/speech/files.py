"""What can be told of a file without the decoder: that it is a picture, and which subtitles lie beside it."""

import functools
import os
import re
import time
from collections.abc import Collection
from pathlib import Path

from ..media.kinds import by_content

SUBTITLE_ENDINGS = (".srt", ".vtt", ".ass", ".ssa")
SETTLED_NANOSECONDS = 3 * 10**9  # longer than any file system's step of time
FORCED = re.compile(r"[._-](forced|foreign)(\.[\w-]+){1,2}$", re.IGNORECASE)
TAGS = r"(\.[^\W\d_][\w-]*){0,2}"  # such as .en, .zh-Hans or .eng.sdh


def may_be_video(path: Path) -> bool:
    """Any file may be a video but a PDF or a picture in a common format."""
    return by_content(path) not in ("image", "document")


def is_subtitles(name: str) -> bool:
    return name.lower().endswith(SUBTITLE_ENDINGS)


def is_forced(name: str) -> bool:
    """Forced subtitles have only the lines in a foreign language."""
    return bool(FORCED.search(name))


def named_for(video: str, names: Collection[str]) -> list[str]:
    """The subtitles of a video among these names, the closest first. `a.b.srt` goes with `a.b.mp4` before `a.mp4`."""
    stem = Path(video).stem
    pattern = re.compile(f"({re.escape(video)}|{re.escape(stem)}){TAGS}", re.IGNORECASE)
    alike = {name: Path(name).stem for name in names if name.lower().startswith(stem.lower())}
    taken = {other for name, other in alike.items() if not is_subtitles(name)} - {stem, video}
    found = [name for name, own in alike.items() if is_subtitles(name) and pattern.fullmatch(own) and own not in taken]
    return sorted(found, key=lambda name: (is_forced(name), name.count("."), name))


def _names_beside(video: Path) -> list[str]:
    """A recorder's folder has thousands of files, so one that has not changed of late is listed only once."""
    changed = video.parent.stat().st_mtime_ns
    listing = _listing if time.time_ns() - changed > SETTLED_NANOSECONDS else _listing.__wrapped__
    return listing(video.parent.absolute(), changed)


@functools.lru_cache(16)
def _listing(folder: Path, changed: int) -> list[str]:
    """Lists a folder's names, or none if there are no subtitles among them."""
    names = os.listdir(folder)
    return names if any(map(is_subtitles, names)) else []


def sidecars(video: Path) -> list[Path]:
    """Finds subtitles by the video's name on the disk, which for an upload is random or in a folder of its own.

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
