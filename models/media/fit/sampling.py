"""Applies what was asked of one attachment's size and frames, in place of what holds for the whole request."""

import math
from collections.abc import Callable
from dataclasses import replace

from ...notes import Note
from ..source import Media, View
from .budget import Bounds

FRAMES_COUNTED_ONCE = 2  # in `total_pixels`, as Qwen takes frames in pairs
NEARLY = 0.8  # of the pixels that were asked for, since a model rounds sizes to its grid


def own_bounds(media: Media, bounds: Bounds) -> Bounds:
    asked = media.attachment.sampling
    at_least = asked.size[0] * asked.size[1] if asked.size else asked.min_pixels
    return replace(
        bounds,
        pixels=asked.max_pixels or (bounds.pixels and max(bounds.pixels, at_least or 0)),
        frames=asked.max_frames or (bounds.frames and max(bounds.frames, asked.min_frames or 0)),
        fps=asked.fps or bounds.fps,
    )


def view_of(media: Media, bounds: Bounds, view: Callable[[Media, Bounds], View]) -> View:
    """A model enlarges only a tiny picture, so it is told that the picture has the size that was asked for."""
    asked, (width, height) = media.attachment.sampling, _size(media)
    resized = replace(media, source=replace(media.source, width=width, height=height))
    found = view(resized, bounds)
    if asked.total_pixels and found.frames:
        pixels = max(1, asked.total_pixels // math.ceil(len(found.frames) / FRAMES_COUNTED_ONCE))
        if found.width * found.height > pixels:
            found = view(resized, replace(bounds, pixels=pixels, frames=len(found.frames)))
    return replace(found, media=media)


def _size(media: Media) -> tuple[int, int]:
    asked, width, height = media.attachment.sampling, media.source.width, media.source.height
    scale = max(1, math.sqrt((asked.min_pixels or 0) / (width * height)))
    return asked.size or (math.ceil(width * scale), math.ceil(height * scale))


def describe(view: View) -> list[Note]:
    """Says where the model, or the room, gave less than the least that was asked for."""
    asked, name = view.media.attachment.sampling, view.media.attachment.name
    notes: list[Note] = []
    if view.width * view.height < NEARLY * (asked.size[0] * asked.size[1] if asked.size else asked.min_pixels or 0):
        notes.append(
            Note(
                "'{name}' was shown at {width}x{height}, which is smaller than was asked for.",
                "smaller_than_asked",
                name=name,
                width=view.width,
                height=view.height,
            )
        )
    if view.frames and len(view.frames) < (asked.min_frames or 0):
        notes.append(Note("'{name}' was shown in fewer frames than were asked for.", "fewer_than_asked", name=name))
    return notes
