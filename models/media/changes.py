"""Where a video changes. The pass is made once, and kept for scans, searches and questions alike."""

import threading
from collections.abc import Callable

from ..utils.cache import UserCache
from .decode import busy, change
from .loader import MediaLoader
from .selection import span
from .source import Media


def stored_changes(cache: UserCache, media: Media) -> list[int] | None:
    """The frames in the selected range that differ from what came before, if they have been looked for."""
    frames = span(media)
    for looked_at in dict.fromkeys([frames, range(len(media.source.times))]):
        if (found := cache.get(*_key(media, looked_at))) is not None:
            return [frame for frame in found if frames.start < frame < frames.stop]
    return None


def find_changes(
    loader: MediaLoader, cache: UserCache, media: Media, cancelled: threading.Event, report: Callable[[float], None]
) -> list[int]:
    """`report` is told how many seconds have been looked through."""
    if (found := stored_changes(cache, media)) is None:
        found, frames, times = [], span(media), media.source.times
        for reached, changed in loader.stream("changes", media.attachment, (media.source, frames), cancelled):
            found += changed
            report(times[reached] - times[frames.start])
        cache.put(found, *_key(media, frames))
    return found


def is_busy(loader: MediaLoader, cache: UserCache, media: Media, cancelled: threading.Event) -> bool:
    """Whether a sample shows that the selected range changes throughout. The sample is taken once."""
    frames = span(media)
    key = "busy", busy.VERSION, *_key(media, frames)
    if (found := cache.get(*key)) is None:
        [found] = loader.stream("is_busy", media.attachment, (media.source, frames), cancelled)
        cache.put(found, *key)
    return bool(found)


def _key(media: Media, frames: range) -> tuple[object, ...]:
    return "changes", change.VERSION, media.pixels_key, frames.start, frames.stop
