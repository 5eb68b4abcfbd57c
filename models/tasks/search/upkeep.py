"""Deletes the index of a video once the video has been deleted, as a recorder does with its oldest."""

import os

from ...index.index import Index


def forget_deleted(index: Index, searched: dict[str, str]) -> None:
    """`searched` has the path of each video of this search, by the key of its pixels. A copy keeps its index."""
    before: dict[str, list[str]] = index.cache.get("indexed videos") or {}
    now = {key: [*filter(_may_be_there, paths)] for key, paths in before.items() if key not in searched}
    now |= {key: sorted({path, *filter(_may_be_there, before.get(key, ()))}) for key, path in searched.items()}
    for key in (key for key, paths in now.items() if not paths):
        index.drop(key)
    if now != before:
        index.cache.put({key: paths for key, paths in now.items() if paths}, "indexed videos")


def _may_be_there(path: str) -> bool:
    """A disk that is not mounted leaves an empty folder, and a recorder that deletes leaves its other files."""
    if os.path.exists(path):
        return True
    while not os.path.exists(path):
        path = os.path.dirname(path)
    try:
        with os.scandir(path) as entries:
            return not any(entries)
    except OSError:
        return True
