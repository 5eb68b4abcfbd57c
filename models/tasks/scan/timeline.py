"""What a scan is asked, and what it finds. Times are seconds from the first frame of the first file."""

import bisect
from dataclasses import asdict, dataclass, field
from typing import Any

from pydantic import ConfigDict, Field

from ...conversation import Cue
from ...media.footage.recordings import Recording
from ...selection import Crop
from ...settings import Options, Seconds
from ...utils.time_of_day import later


class ScanOptions(Options):
    model_config = ConfigDict(str_strip_whitespace=True)

    prompt: str = ""  # what to ask of each window, in place of what happens
    find: str = ""  # a thing to look for, in place of describing
    window: Seconds = Field(30, ge=1)
    start: float | str | None = None  # as `read_bound` gives it
    end: float | str | None = None
    clock: str = ""  # the time of day of the first frame, as it was typed
    crop: Crop | None = None  # the only part of each frame that is watched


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

    def locate(self, time: float) -> tuple[Recording, float]:
        """The file that holds a moment, and the moment's time in that file."""
        recording = self.files[bisect.bisect(self.files, time, hi=len(self.files) - 1, key=lambda one: one.end)]
        return recording, max(0.0, time - recording.start)

    def clocks(self, start: float, end: float) -> tuple[str, str]:
        """The times of day of a segment, or empty. One that ends with a file ends by that file's clock."""
        if not self.files:
            return "", ""
        first, last = self.locate(start)[0], self.locate(max(start, end - 1e-3))[0]
        return later(first.clock, start - first.start), later(last.clock, end - last.start)

    def to_json(self, model_notes: list[str]) -> dict[str, Any]:
        """The fields of `scan --json`."""
        fields: dict[str, Any] = asdict(self) | {"notes": [*map(str, model_notes + self.notes)]}
        for window in fields["windows"]:
            window["timestamps"] = list(window["timestamps"])
        for one in (*fields["windows"], *fields["matches"], *fields["transcript"]):
            one["clock_start"], one["clock_end"] = self.clocks(one["start"], one["end"])
        return fields


def joined(matches: list[Match]) -> list[Match]:
    """In order. Those that touch become one, with the best of their scores."""
    result: list[Match] = []
    for match in sorted(matches, key=lambda one: one.start):
        if result and match.start <= result[-1].end:
            result[-1] = Match(result[-1].start, max(match.end, result[-1].end), max(match.score, result[-1].score))
        else:
            result.append(match)
    return result
