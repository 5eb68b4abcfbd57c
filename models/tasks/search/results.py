"""What a search is asked, and what it finds. Times are seconds from the first frame of a result's own file."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import ConfigDict, Field

from ...errors import UserError
from ...media.footage.recordings import Recording, check_clock
from ...selection import Crop
from ...settings import Options
from ...utils.time_of_day import later

MOST_RESULTS, LONGEST_TEXT = 1000, 1000


class SearchOptions(Options):
    model_config = ConfigDict(str_strip_whitespace=True)

    text: str = ""
    top: int = Field(20, ge=1, le=MOST_RESULTS)
    start: float | str | None = None  # as `read_bound` gives it
    end: float | str | None = None
    clock: str = ""
    crop: Crop | None = None
    camera: tuple[str, ...] = ()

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


@dataclass
class Result:
    """Neighbouring moments, of which the one at `time` is the best."""

    recording: Recording
    time: float
    start: float
    end: float
    score: float  # the index's similarity, from 0 to 1
    confirmed: bool | None = None  # the model's verdict, once it has given one

    def to_json(self) -> dict[str, Any]:
        recording, times = self.recording, {name: round(getattr(self, name), 3) for name in ("time", "start", "end")}
        return {
            "file": recording.file,
            "camera": recording.camera,
            **times,
            "clock": later(recording.clock, self.time),
            "score": round(self.score, 4),
            "confirmed": self.confirmed,
        }


@dataclass
class Findings:
    results: list[Result] = field(default_factory=list)  # the best first
    notes: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {"results": [result.to_json() for result in self.results], "notes": [*map(str, self.notes)]}
