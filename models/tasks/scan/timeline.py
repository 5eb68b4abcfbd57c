"""What a scan is asked, and what it finds. Times are seconds from the first frame of the first file."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Self, TypeVar

from pydantic import ConfigDict, Field, computed_field, field_serializer, model_validator

from ...errors import UserError
from ...media.footage.coverage import Coverage
from ...media.footage.recordings import Recording, check_clock, number_at
from ...notes import Note, Text
from ...results import Result, Run, internal
from ...settings import Seconds
from ...utils.time_of_day import as_iso, later, readable, wall_time
from ..options import FootageOptions
from ..phrases import is_open_question


class ScanOptions(FootageOptions):
    prompt: str = ""  # what to ask of each window, in place of what happens
    find: str = ""  # a thing to look for, in place of describing
    window: Seconds = Field(30, ge=1)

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
            raise UserError("{@find} asks its own question.[ Give either {@find} or {@prompt}.]")


class Stretch(Result):
    """A stretch of the timeline. `Timeline.located` fills in its times of day and its camera."""

    model_config = ConfigDict(frozen=True)

    start: float
    end: float
    clock_start: str = ""  # "2026-12-25T08:20:00", "08:20:00", or empty if it is not known
    clock_end: str = ""
    camera: str = ""  # empty where there is only one


class Window(Stretch):
    """A stretch that the model was asked about."""

    still: bool
    timestamps: tuple[float, ...]  # of the frames that the model is shown
    file: str
    text: str = ""  # empty if a thing is looked for


class Match(Stretch):
    """A stretch in which the thing is in view."""

    score: float  # from 0.5 to 1
    file: str = ""  # the one in which it begins
    best: float | None = internal(None)  # the time of its best frame, which earlier releases did not store


class Speech(Stretch):
    """Words that are spoken."""

    text: str


class Gap(Result):
    """A time between two of a camera's files in which it recorded nothing."""

    camera: str
    clock_start: str
    clock_end: str


@dataclass(frozen=True)
class WindowResult:
    """A scan tells of each window as it is finished."""

    window: Window
    thumbnail: bytes  # a small JPEG


AnyStretch = TypeVar("AnyStretch", bound=Stretch)


class Timeline(Result):
    """What a scan found."""

    duration: float = 0.0  # of all the files, whatever range was scanned
    find: str = ""  # the thing that was looked for, if any
    summary: str = ""
    notes: list[Note] = Field(default_factory=list)
    files: list[Recording] = Field(default_factory=list)
    windows: list[Window] = Field(default_factory=list)  # those that are finished, in order
    matches: list[Match] = Field(default_factory=list)  # in order of the time of day, where that is known
    transcript: list[Speech] = Field(default_factory=list)
    run: Run = Run()
    left_out: list[str] = Field(default_factory=list)  # the names of the files that could not be watched
    inconclusive: bool = False  # whether there is no match, from a model that cannot show that the thing is absent
    nearest: list[float] = Field(default_factory=list)  # then the index's likeliest times, the best first

    @computed_field  # type: ignore[prop-decorator]
    @property
    def gaps(self) -> list[Gap]:
        gaps = self.coverage.gaps
        return [Gap(camera=gap.camera, clock_start=as_iso(gap.start), clock_end=as_iso(gap.end)) for gap in gaps]

    @field_serializer("files", when_used="json")
    def _with_wall_clocks(self, files: list[Recording]) -> list[Recording]:
        """Near a change of the clocks, a recording's clock has an offset that is only for reckoning."""
        return [replace(file, clock=later(file.clock, 0)) for file in files]

    @model_validator(mode="after")
    def _locate_all(self) -> Self:
        self.windows = [*map(self.located, self.windows)]
        self.matches = self.in_order_of_time(map(self.located, self.matches))
        self.transcript = [*map(self.located, self.transcript)]
        return self

    def replace(self, **changes: Any) -> "Timeline":
        """Copies the timeline with some fields changed, and locates its stretches anew."""
        return Timeline(**dict(self) | changes)

    def located(self, stretch: AnyStretch) -> AnyStretch:
        """Gives a stretch the times of day, the camera and the file that go with its seconds."""
        if not self.files:
            return stretch
        recording, _ = self.locate(stretch.start)
        first, last = self.clocks(stretch.start, stretch.end)
        fields = {"clock_start": first, "clock_end": last, "camera": recording.camera}
        if isinstance(stretch, Match):
            fields["file"] = recording.file
        return stretch.model_copy(update=fields)

    @property
    def no_match(self) -> Text:
        """What every front end says when a finished scan has no match."""
        if self.inconclusive:
            return Text("There is no match, but it may be there: this model cannot rule it out.")
        return Text("It was not found.")

    @property
    def coverage(self) -> Coverage:
        """The coverage is made anew when `files` is replaced, which is the only way in which it changes."""
        made: Coverage | None = vars(self).get("_coverage")
        if made is None or made.recordings is not self.files:
            made = vars(self)["_coverage"] = Coverage(self.files)
        return made

    def place(self, time: float) -> float:
        """A moment's place on the clock that all cameras share, in seconds."""
        if not self.files:
            return time
        number = number_at(self.files, time)
        return self.coverage.places[number] + time - self.files[number].start

    def in_order_of_time(self, stretches: Iterable[AnyStretch]) -> list[AnyStretch]:
        return sorted(stretches, key=lambda one: self.place(one.start))

    def locate(self, time: float) -> tuple[Recording, float]:
        """The file that holds a moment, and the moment's time in that file."""
        recording = self.files[number_at(self.files, time)]
        return recording, max(0.0, time - recording.start)

    def clocks(self, start: float, end: float) -> tuple[str, str]:
        """The times of day of a stretch, or empty. One that ends with a file ends by that file's clock."""
        if not self.files:
            return "", ""
        first, _ = self.locate(start)
        last, _ = self.locate(max(start, end - 1e-3))
        return later(first.clock, start - first.start), later(last.clock, end - last.start)

    def clock_span(self, start: float, end: float) -> str:
        """`08:20:00-08:20:30`, or empty. The date comes first unless the footage is one stretch of one day."""
        first, last = self.clocks(start, end)
        return first and f"{readable(first, with_date=self.coverage.needs_dates)}-{readable(last)}"


def say_times(start: datetime, end: datetime) -> str:
    is_same_day = wall_time(start).date() == wall_time(end).date()
    return f"{readable(as_iso(start), with_date=True)} to {readable(as_iso(end), with_date=not is_same_day)}"
