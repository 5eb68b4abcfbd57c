"""What a search is asked, and what it finds. Times are seconds from the first frame of a result's own file."""

from pathlib import Path

from pydantic import Field

from ...errors import UserError
from ...media.footage.recordings import Recording, check_clock
from ...notes import Note
from ...results import Result
from ..options import FootageOptions

MOST_RESULTS = 1000
LONGEST_TEXT = 1000


class SearchOptions(FootageOptions):
    text: str = ""
    top: int = Field(20, ge=1, le=MOST_RESULTS)

    def check(self, has_example: bool) -> None:
        if not self.text and not has_example:
            raise UserError("The query is empty. Say what to look for[, or give a picture with {@like}].")
        if len(self.text) > LONGEST_TEXT:
            raise UserError(
                "The query is {count:,} characters long, and the limit is {limit:,}. A few words find the most.",
                count=len(self.text),
                limit=LONGEST_TEXT,
            )
        if self.clock:
            check_clock(self.clock)


class SearchResult(Result):
    """Neighbouring moments of one file."""

    file: str
    camera: str  # empty where there is only one
    time: float  # of the best of the moments, which is the one that the model saw
    start: float
    end: float
    clock: str  # the time of day at `time`, or empty if it is not known
    score: float  # the index's similarity, from 0 to 1. It ranks the results of one search, and is no probability
    confirmed: bool | None = None  # the model's verdict, or None if it could not look or judge
    recording: Recording = Field(exclude=True)
    path: Path = Field(exclude=True)


class Findings(Result):
    """What a search found."""

    results: list[SearchResult] = Field(default_factory=list)  # the best first
    notes: list[Note] = Field(default_factory=list)
