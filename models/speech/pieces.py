"""Sound is transcribed and stored in pieces. Each is cut at a pause near a fixed grid, so that no word is split."""

import math
from dataclasses import dataclass

from ..conversation import Cue

SECONDS, MARGIN = 24, 3  # with both margins, a piece fills Whisper's window of 30 seconds


@dataclass(frozen=True)
class Piece:
    start: float
    end: float
    cues: list[Cue]


@dataclass(frozen=True)
class Sound:
    """The sound of one piece, as Whisper is given it."""

    number: int
    samples: bytes  # of its `span`
    start: float | None  # where a neighbour that is stored has settled it
    end: float | None


def span(number: int) -> tuple[float, float]:
    """All that may fall in a piece."""
    return max(0, number * SECONDS - MARGIN), (number + 1) * SECONDS + MARGIN


def covering(start: float, end: float, length: float) -> range:
    """The pieces that may hold any of a time range, in sound of that length."""
    last = math.ceil(min(end + MARGIN, length) / SECONDS)
    if length <= last * SECONDS - SECONDS + MARGIN and last > 1:  # the piece before reaches to the end
        last -= 1
    return range(min(max(0, int((start - MARGIN) // SECONDS)), max(last - 1, 0)), last)
