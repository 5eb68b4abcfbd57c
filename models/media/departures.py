"""Tells which of a video's events only put a part of the scene back as it was earlier, as a thing that leaves does."""

import contextlib
import threading
from collections.abc import Sequence

import numpy as np

from ..utils.cache import UserCache
from .decode import change
from .decode.change import Array
from .loader import MediaLoader
from .selection import SAMPLE_SECONDS, frame_at, span
from .source import Media

VERSION = 1  # of the method, for the cache
MOST_EVENTS = 128  # each costs two decoded frames, and is compared with all before it
APART_SECONDS = 2 * SAMPLE_SECONDS  # from an event to the frames that show the scene before and after it
LEAST_DIFFERENCE = 16  # levels of 255, in any colour
LEAST_RESTORED = 0.75  # of the cells that an event changed


def find_departures(
    loader: MediaLoader, cache: UserCache, media: Media, events: Sequence[Sequence[float]], cancelled: threading.Event
) -> list[int]:
    """The numbers of those events. Each event is the times at which the picture changes."""
    if not 1 < len(events) <= MOST_EVENTS:
        return []
    source, chosen = media.source, span(media)
    times = [time for event in events for time in (event[0] - APART_SECONDS, event[-1] + APART_SECONDS)]
    frames = [min(max(frame_at(source, time), chosen.start), chosen[-1]) for time in times]
    key = "departures", VERSION, media.pixels_key, frames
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
    """The cells in which two small copies differ, once the earlier one has the later one's light."""
    gain = np.median((later[::4, ::4] + 1) / (earlier[::4, ::4] + 1))
    return np.asarray((np.abs(later - gain * earlier) > LEAST_DIFFERENCE).any(-1))
