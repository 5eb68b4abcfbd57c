"""Deletes the index of a video once the video has been deleted or overwritten, as a recorder does with its oldest."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ...index.catalogue import may_exist
from ...index.index import Index
from ...media.versions import Status, Version


def forget_deleted(index: Index, searched: dict[str, str]) -> None:
    """`searched` has the path of each video of this search, by the key of its pixels. A copy keeps its index."""
    index.record(_versions(searched))
    index.drop_gone(also=_gone_from_earlier_list(index, searched))


def _versions(searched: dict[str, str]) -> Iterator[tuple[Path, Version, str]]:
    for key, path in searched.items():
        with contextlib.suppress(OSError):
            status = Status.of(Path(path))
            yield Path(path), Version(_digest_in(key), status.size, status), key


def _gone_from_earlier_list(index: Index, searched: dict[str, str]) -> list[str]:
    """An index from before the catalogue has only a list of paths. A video leaves it by being searched, or gone."""
    before: dict[str, list[str]] = index.cache.get("indexed videos") or {}
    digests = {path: _digest_in(key) for key, path in searched.items()}

    def may_hold(path: str, key: str) -> bool:
        return digests[path] == _digest_in(key) if path in digests else may_exist(path)

    left = {key: paths for key, paths in before.items() if key not in searched}
    kept = {key: paths for key, paths in left.items() if any(may_hold(path, key) for path in paths)}
    if kept != before:
        index.cache.put(kept, "indexed videos")
    return [key for key in left if key not in kept]


def _digest_in(pixels_key: str) -> str:
    return pixels_key.partition(" ")[0]
