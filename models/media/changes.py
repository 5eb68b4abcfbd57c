"""Finds where a video changes. The pass is made once, and kept for scans, searches and questions alike."""

import contextlib
import threading
from collections.abc import Callable, Sequence

import numpy as np

from ..utils.cache import UserCache
from .decode import change
from .decode.change import Array
from .loader import MediaLoader
from .selection import SAMPLE_SECONDS, frame_at, span
from .source import Media

DEPARTURES_VERSION = 1  # of the method, for the cache
MOST_EVENTS = 128  # each costs two decoded frames, and is compared with all before it
APART_SECONDS = 2 * SAMPLE_SECONDS  # from an event to the frames that show the scene before and after it
LEAST_DIFFERENCE = 16  # levels of 255, in any colour
LEAST_RESTORED = 0.75  # of the cells that an event changed


def stored_changes(cache: UserCache, media: Media) -> list[int] | None:
    """Gives the frames in the selected range that differ from what came before, if they have been looked for."""
    frames = span(media)
    for looked_at in dict.fromkeys([frames, range(len(media.source.times))]):
        if (found := cache.get(*_key(media, looked_at))) is not None:
            return [frame for frame in found if frames.start < frame < frames.stop]
    return None


def store_changes(cache: UserCache, media: Media, times: Sequence[float]) -> None:
    """Keeps the changes that were found in a whole video while it was being recorded."""
    found = sorted({frame_at(media.source, time) for time in times})
    cache.put(found, *_key(media, range(len(media.source.times))))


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
    key = "busy", change.BUSY_VERSION, *_key(media, frames)
    if (found := cache.get(*key)) is None:
        [found] = loader.stream("is_busy", media.attachment, (media.source, frames), cancelled)
        cache.put(found, *key)
    return bool(found)


def _key(media: Media, frames: range) -> tuple[object, ...]:
    return "changes", change.VERSION, media.pixels_key, frames.start, frames.stop


def find_departures(
    loader: MediaLoader, cache: UserCache, media: Media, events: Sequence[Sequence[float]], cancelled: threading.Event
) -> list[int]:
    """Gives the numbers of the events that only put a part of the scene back as it was, as a thing that leaves does.

    Each event is the times at which the picture changes.
    """
    if not 1 < len(events) <= MOST_EVENTS:
        return []
    source, chosen = media.source, span(media)
    times = [time for event in events for time in (event[0] - APART_SECONDS, event[-1] + APART_SECONDS)]
    frames = [min(max(frame_at(source, time), chosen.start), chosen[-1]) for time in times]
    key = "departures", DEPARTURES_VERSION, media.pixels_key, frames
    if (found := cache.get(*key)) is None:
        wanted, size = sorted(set(frames)), change.small_size(source.width, source.height)
        arguments = source, wanted, size, loader.settings.video_reader
        with contextlib.closing(loader.stream("frames", media.attachment, arguments, cancelled)) as pictures:
            copies = dict(zip(wanted, (np.asarray(one, np.float32) for one in pictures), strict=True))
        found = _departures([copies[frame] for frame in frames[::2]], [copies[frame] for frame in frames[1::2]])
        cache.put(found, *key)
    return list(found)


def _departures(befores: list[Array], afters: list[Array]) -> list[int]:
    found = []
    for number, after in enumerate(afters):
        changed = _differs(befores[number], after)
        if change.solid_cells(changed) < max(1, change.LEAST_AREA * changed.size):  # something only passed by
            continue
        if any(1 - _differs(earlier, after)[changed].mean() >= LEAST_RESTORED for earlier in befores[:number]):
            found.append(number)
    return found


def _differs(earlier: Array, later: Array) -> Array:
    """Marks the cells in which two small copies differ, once the earlier one has the later one's light."""
    gain = np.median((later[::4, ::4] + 1) / (earlier[::4, ::4] + 1))
    return np.asarray((np.abs(later - gain * earlier) > LEAST_DIFFERENCE).any(-1))
