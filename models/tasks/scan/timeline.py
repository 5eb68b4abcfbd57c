"""What a scan is asked, and what it finds. Times are seconds from the first frame of the first file."""

from collections.abc import Container, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

from pydantic import ConfigDict, Field

from ...conversation import Cue
from ...errors import UserError
from ...media.footage.coverage import Coverage
from ...media.footage.recordings import Recording, check_clock, number_at
from ...notes import Text
from ...selection import Crop
from ...settings import Options, Seconds
from ...utils.time_of_day import later, readable
from ..phrases import is_open_question


class ScanOptions(Options):
    model_config = ConfigDict(str_strip_whitespace=True)

    prompt: str = ""  # what to ask of each window, in place of what happens
    find: str = ""  # a thing to look for, in place of describing
    window: Seconds = Field(30, ge=1)
    start: float | str | None = None  # as `read_bound` gives it
    end: float | str | None = None
    clock: str = ""  # the time of day of the first frame, as it was typed
    crop: Crop | None = None  # the only part of each frame that is watched
    camera: tuple[str, ...] = ()  # the only cameras that are watched

    def check(self, writes_clips: bool = False) -> None:
        if writes_clips and not self.find:
            raise UserError("{@clips} writes a clip of each match, so it needs {@find}.")
        if self.clock:
            check_clock(self.clock)
        if is_open_question(self.find):
            raise UserError(
                "{@find} takes a thing, such as 'a car', or a question with a yes or a no for each frame, such as 'Is "
                "the door open?'. Its matches then tell when.[ For any other question, use `{@search}` or `{@ask}`.]"
            )
        if self.find and self.prompt:
            raise UserError("{@find} asks its own question. Give either {@find} or {@prompt}.")


@dataclass(frozen=True)
class Window:
    start: float
    end: float
    still: bool
    timestamps: tuple[float, ...]  # of the frames that the model is shown
    file: str
    text: str = ""


@dataclass(frozen=True)
class Match:
    start: float
    end: float
    score: float  # from 0.5 to 1


Timed = TypeVar("Timed", Window, Match, Cue)


@dataclass
class Timeline:
    duration: float = 0.0  # of all the files, whatever range was scanned
    find: str = ""  # the thing that was looked for, if any
    summary: str = ""
    notes: list[str] = field(default_factory=list)
    files: list[Recording] = field(default_factory=list)
    windows: list[Window] = field(default_factory=list)  # those that are finished, in order
    matches: list[Match] = field(default_factory=list)
    transcript: list[Cue] = field(default_factory=list)
    run: dict[str, Any] = field(default_factory=dict)  # the model and the settings, as in a Reply
    left_out: list[str] = field(default_factory=list)  # the names of the files that could not be watched
    inconclusive: bool = False  # whether there is no match, from a model that cannot show that the thing is absent
    nearest: list[float] = field(default_factory=list)  # then the times that the index finds likeliest, the best first

    @property
    def no_match(self) -> Text:
        """What every front end says when a finished scan has no match."""
        if self.inconclusive:
            return Text("There is no match, but it may be there: this model cannot rule it out.")
        return Text("It was not found.")

    @property
    def coverage(self) -> Coverage:
        """Made anew when `files` is replaced, which is the only way in which it changes."""
        made: Coverage | None = vars(self).get("_coverage")
        if made is None or made.recordings is not self.files:
            made = vars(self)["_coverage"] = Coverage(self.files)
        return made

    def place(self, time: float) -> float:
        """A moment's place on the clock that all cameras share, in seconds."""
        if not self.files:
            return time
        return self.coverage.places[number := number_at(self.files, time)] + time - self.files[number].start

    def in_order_of_time(self, items: Iterable[Timed]) -> list[Timed]:
        return sorted(items, key=lambda one: self.place(one.start))

    def camera_at(self, time: float) -> str:
        return self.locate(time)[0].camera if self.files else ""

    def locate(self, time: float) -> tuple[Recording, float]:
        """The file that holds a moment, and the moment's time in that file."""
        recording = self.files[number_at(self.files, time)]
        return recording, max(0.0, time - recording.start)

    def clocks(self, start: float, end: float) -> tuple[str, str]:
        """The times of day of a segment, or empty. One that ends with a file ends by that file's clock."""
        if not self.files:
            return "", ""
        first, last = self.locate(start)[0], self.locate(max(start, end - 1e-3))[0]
        return later(first.clock, start - first.start), later(last.clock, end - last.start)

    def clock_span(self, start: float, end: float) -> str:
        """`08:20:00-08:20:30`, or empty. The date comes first unless the footage is one stretch of one day."""
        first, last = self.clocks(start, end)
        return first and f"{readable(first, with_date=self.coverage.needs_dates)}-{readable(last)}"

    def to_json(self, model_notes: list[str]) -> dict[str, Any]:
        """The fields of `scan --json`."""
        fields: dict[str, Any] = asdict(self) | {"notes": [*map(str, model_notes + self.notes)]}
        fields["matches"] = [*map(asdict, self.in_order_of_time(self.matches))]
        fields["gaps"] = [gap.to_json() for gap in self.coverage.gaps]
        for file in fields["files"]:
            file["clock"] = later(file["clock"], 0)
        for window in fields["windows"]:
            window["timestamps"] = list(window["timestamps"])
        for match in fields["matches"]:
            match["file"] = self.locate(match["start"])[0].file if self.files else ""
        for one in (*fields["windows"], *fields["matches"], *fields["transcript"]):
            one["clock_start"], one["clock_end"] = self.clocks(one["start"], one["end"])
            one["camera"] = self.camera_at(one["start"])
        return fields


def joined(matches: Iterable[Match], breaks: Container[float]) -> list[Match]:
    """In order. Those that touch become one, with the best of their scores, except across one of the `breaks`."""
    result: list[Match] = []
    for match in sorted(matches, key=lambda one: one.start):
        if result and match.start <= result[-1].end and (match.start not in breaks or match.start == result[-1].start):
            result[-1] = Match(result[-1].start, max(match.end, result[-1].end), max(match.score, result[-1].score))
        else:
            result.append(match)
    return result
