"""Applies an attachment's selection as its file is opened, so that all that follows sees only what was chosen."""

import bisect
import itertools
from collections.abc import Callable
from dataclasses import replace

from .. import limits
from ..errors import UserError
from ..utils.pages import chosen_pages
from ..utils.units import format_time
from .source import Cutout, Media, Page, Source, UnreadableError

SAMPLE_SECONDS = 0.4  # between the frames that are compared to find change
ROUNDING = 0.00051  # times are reported to the millisecond


def frame_at(source: Source, time: float) -> int:
    """The frame that is on the screen then."""
    return max(0, bisect.bisect_right(source.times, time + ROUNDING) - 1)


def select(media: Media, read_pages: Callable[[list[int]], tuple[Page, ...]]) -> Media:
    """`read_pages` gives some of a document's pages by number. Only those that could be shown are read."""
    chosen, name, whole = media.attachment.selection, media.attachment.name, media.source
    crop, time = chosen.crop, chosen.time
    if not whole.page_count and not crop and time is None:
        return media
    if whole.page_count:
        best = media.attachment.scores and media.attachment.scores.pages
        numbers = best or itertools.chain.from_iterable(chosen_pages(chosen.pages, whole.page_count))
        if not (shown := list(itertools.islice(numbers, limits.PAGES_SHOWN))):
            raise UnreadableError(
                "it ends at page {count}, and the pages asked for are {pages}",
                count=whole.page_count,
                pages=chosen.pages,
            )
        pages = read_pages(shown)
        whole = replace(whole, width=pages[0].width, height=pages[0].height, pages=pages)
    source, frame = whole, None
    if time is not None and whole.times:
        if not 0 <= time <= whole.duration + ROUNDING:
            raise UserError(
                "'{name}' has no frame at that time, since it is {duration} long.",
                name=name,
                duration=format_time(whole.duration),
            )
        source, frame = Source(whole.width, whole.height, whole.reader), frame_at(whole, time)
    if crop:
        for width, height in [(page.width, page.height) for page in whole.pages] or [(whole.width, whole.height)]:
            if not (0 <= crop.x < crop.x + crop.width <= width and 0 <= crop.y < crop.y + crop.height <= height):
                raise UserError(
                    "The crop {crop} does not lie within '{name}', which is {width}x{height} pixels. "
                    "Give X,Y,W,H from its top left corner.",
                    crop=str(crop),
                    name=name,
                    width=width,
                    height=height,
                )
        pages = tuple(replace(page, width=crop.width, height=crop.height) for page in whole.pages)
        source = replace(source, width=crop.width, height=crop.height, pages=pages)
    return replace(media, source=whole if source is whole else replace(source, cutout=Cutout(whole, crop, frame)))


def span(media: Media) -> range:
    """The frames of the part of a video that was asked for."""
    times, start, end = media.source.times, media.attachment.selection.start or 0.0, media.attachment.selection.end
    if start >= media.source.duration or (end is not None and end <= start):
        raise UserError(
            "The time range holds nothing of '{name}', which is {duration} long.",
            name=media.attachment.name,
            duration=format_time(media.source.duration),
        )
    first = min(bisect.bisect_left(times, start), len(times) - 1)
    last = len(times) if end is None else bisect.bisect_right(times, end)
    return range(first, last) if last > first else range(first - 1, first)  # else the frame then on the screen


def span_seconds(media: Media) -> float:
    frames, times = span(media), media.source.times
    return (times[frames.stop] if frames.stop < len(times) else media.source.duration) - times[frames.start]
