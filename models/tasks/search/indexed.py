"""Keeps track of the videos that have been indexed.

What each one holds is remembered, so that a month of footage is searched without opening any of it. A video's index
goes once the video has been deleted or overwritten, as a recorder does with its oldest.
"""

import contextlib
from array import array
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...conversation import Attachment
from ...index.catalogue import may_exist
from ...index.index import Index
from ...media.loader import MediaLoader
from ...media.selection import select
from ...media.source import Media, Source
from ...media.versions import OpenedFile, Status, Version
from ...utils.cache import UserCache
from ..footage import Opener

FACTS = ("width", "height", "reader", "duration", "cut_off", "breaks", "created", "track")


def remembering(open_video: Opener, loader: MediaLoader, cache: UserCache) -> Opener:
    """A video that it gives may lack the times of its frames. To read frames, open its attachment again."""

    def recall(index: int, file: Attachment) -> Media:
        status = _status(file)  # first, so that it is never newer than what is recalled
        key = ("video", FACTS, loader.identify(file), loader.settings.max_duration)
        if status is None or (known := cache.get(*key)) is None:
            media = open_video(index, file)
            whole = media.source.original
            cache.put([media.digest, {name: getattr(whole, name) for name in FACTS}, whole.other_tracks], *key)
            return media
        digest, facts, other_tracks = known
        source = replace(Source(**facts), times=array("d", [0.0]), other_tracks=tuple(other_tracks))
        opened = OpenedFile.of(file.select(time=None), Version(digest.split()[0], status.size, status))
        return select(Media(index, opened, digest, source), lambda _: ())

    return recall


def _status(file: Attachment) -> Status | None:
    try:
        return Status.of(file.path)
    except OSError:  # whoever opens it says why
        return None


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
