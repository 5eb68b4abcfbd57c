"""Chooses frames, and shares a context out among the attachments of a conversation."""

import bisect
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from ..selection import span, span_seconds
from ..source import Media, Source, View

FIRST_SHARE = 0.8  # of the context, for pictures and videos; the rest is kept for answers and later turns
LATER_SHARE = 0.92  # how far later attachments may fill it before the earlier ones are sampled again
LEAST_SHARE = 0.1  # for pictures and videos beside a long text, such as a lecture's words
FEWEST_FRAMES = 4


@dataclass(frozen=True)
class Bounds:
    """What one view may not exceed."""

    tokens: int
    picture_tokens: int  # for one picture, or one group of frames
    pixels: int | None = None
    frames: int | None = None
    fps: float | None = None


def wanted_frames(media: Media, bounds: Bounds, fps: float, most: int) -> int:
    """How many frames to take if tokens were no object. A part of a clip gets as many as the whole would."""
    frames, seconds = span(media), span_seconds(media)
    count = max(1, int(seconds * bounds.fps)) if bounds.fps else max(FEWEST_FRAMES, int(media.source.duration * fps))
    if media.attachment.frames and not bounds.fps:  # they have been chosen already
        count = len(frames)
    count = max(count, media.attachment.sampling.min_frames or 0)
    return min(count, len(frames), bounds.frames or most, most)


def spread(media: Media, count: int, group: int = 1) -> tuple[int, ...]:
    """Chooses up to `count` frames, evenly spaced from first to last, in whole groups. A single one is the middle."""
    if media.attachment.frames and count >= len(span(media)):  # none is dropped to make a whole group
        return tuple(span(media))
    frames, count = span(media), count - count % group or count
    time_of = _with_short_pauses(media.source, frames, count)
    first, last = time_of(frames[0]), time_of(frames[-1])
    targets = [first + (last - first) * (i / (count - 1) if count > 1 else 0.5) for i in range(count)]
    chosen: list[int] = []
    for position, target in enumerate(targets):
        after = frames[bisect.bisect_left(frames, target, hi=len(frames) - 1, key=time_of)]
        nearest = min(max(after - 1, frames.start), after, key=lambda frame: abs(time_of(frame) - target))
        # Where the screen stood still there are no frames, so neighbours stand in for the repeats.
        chosen.append(min(max(nearest, chosen[-1] + 1 if chosen else 0), frames.stop - (count - position)))
    return tuple(chosen)


def _with_short_pauses(source: Source, frames: range, count: int) -> Callable[[int], float]:
    """Gives each frame's time, with every long pause cut down to the distance between two of the `count` frames."""
    times, pauses = source.times, [frame for frame in source.pauses if frame in frames[:-1]]
    if not pauses:
        return times.__getitem__
    paused = [0.0, *itertools.accumulate(times[frame + 1] - times[frame] for frame in pauses)]
    each = (times[frames[-1]] - times[frames[0]] - paused[-1]) / max(count - 1, len(pauses))

    def time_of(frame: int) -> float:
        earlier = bisect.bisect_left(pauses, frame)
        return times[frame] - paused[earlier] + earlier * each

    return time_of


def share_out(
    turns: list[tuple[int, list[Media]]],
    context: int,
    fit: Callable[[Media, int], tuple[View, int]],
) -> tuple[list[View], bool]:
    """A view of every attachment, and whether the last turn made earlier ones shrink.

    A turn is its text's tokens and its attachments; `fit` gives the best view within so many tokens, and its cost.
    Each turn's views follow from the turns up to it, and from their text only in coarse steps. So a follow-up or a
    reworded question leaves them as they were, and the caches hold.
    """
    step = max(1, context // 16)
    text, resampled = 0, False
    chosen: list[tuple[View, int]] = []
    for tokens, new in turns:
        text, resampled = text + tokens, False
        if not new:
            continue
        first, later = (int(context * share) - text // step * step for share in (FIRST_SHARE, LATER_SHARE))
        first = max(first, min(later, int(context * LEAST_SHARE)))
        earlier, used = [view.media for view, _ in chosen], sum(cost for _, cost in chosen)
        afresh = fill([*earlier, *new], first, fit)
        fair = sum(cost for _, cost in afresh[len(earlier) :])
        if earlier and later - used >= fair:
            chosen += fill(new, max(fair, first - used), fit)
        else:
            chosen, resampled = afresh, afresh[: len(earlier)] != chosen
    return [view for view, _ in chosen], resampled


def fill(media: list[Media], room: int, fit: Callable[[Media, int], tuple[View, int]]) -> list[tuple[View, int]]:
    """Equal shares; what the modest ones leave goes to the rest."""
    result = {}
    by_appetite = sorted(media, key=lambda one: fit(one, room)[1])
    for served, one in enumerate(by_appetite):
        result[one.key] = fit(one, room // (len(media) - served))
        room -= result[one.key][1]
    return [result[one.key] for one in media]
