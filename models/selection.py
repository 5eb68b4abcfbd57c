"""Which part of a file is meant. It belongs to an attachment, from the message box or the flag to the decoder."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from .errors import UserError


class Crop(NamedTuple):
    """A part of a picture or a frame, in the upright original's pixels."""

    x: int
    y: int
    width: int
    height: int

    def __str__(self) -> str:
        return ",".join(map(str, self))

    @classmethod
    def parse(cls, given: object) -> "Crop":
        """Reads `X,Y,W,H`, or four numbers."""
        text = ",".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
        numbers = [re.fullmatch(r"\s*(-?\d{1,9})(\.0*)?\s*", number) for number in re.split("[,，]", text)]
        if len(numbers) != 4 or not all(numbers):
            raise UserError("'{text}' is not a crop. Give X,Y,W,H in whole pixels: 100,50,640,360.", text=text[:80])
        return cls(*(int(number[1]) for number in numbers if number))


@dataclass(frozen=True)
class Selection:
    """The default is the whole file. `media/selection.py` applies one to a file that has been opened."""

    start: float | None = None  # of a part of a video, in seconds from its first frame
    end: float | None = None
    time: float | None = None  # of the one frame of a video that is to be shown, as a picture
    pages: str = ""  # of a document, as `parse_pages` gives them
    crop: Crop | None = None  # of each picture, page or frame
    clock: str = ""  # the time of day of a video's first frame, if the user has given it
    track: int | None = None  # the stream of a file with several video tracks, in place of the main one
    omitted: bool = False  # nothing of the file is meant. It keeps its index, and is not opened

    @property
    def has_range(self) -> bool:
        return bool(self.start) or self.end is not None
