"""What a scan is asked, and what it finds. Times are seconds from the first frame of the first file."""

import bisect
from dataclasses import asdict, dataclass, field
from typing import Any

from pydantic import ConfigDict, Field

from ..conversation import Crop, Cue
from ..settings import Options, Seconds


class ScanOptions(Options):
    model_config = ConfigDict(str_strip_whitespace=True)

    prompt: str = ""  # what to ask of each window, in place of what happens
    find: str = ""  # a thing to look for, in place of describing
    window: Seconds = Field(30, ge=1)
    start: Seconds | None = None
    end: Seconds | None = None
    crop: Crop | None = None  # the only part of each frame that is watched


@dataclass(frozen=True)
class Recording:
    """One file's place on the timeline."""

    file: str  # its name
    start: float
    end: float
    index: int  # among the files that the scan was given, of which some may be unreadable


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

    def locate(self, time: float) -> tuple[Recording, float]:
        """The file that holds a moment, and the moment's time in that file."""
        recording = self.files[bisect.bisect(self.files, time, hi=len(self.files) - 1, key=lambda one: one.end)]
        return recording, max(0.0, time - recording.start)

    def to_json(self, model_notes: list[str]) -> dict[str, Any]:
        """The fields of `scan --json`."""
        windows = [asdict(window) | {"timestamps": list(window.timestamps)} for window in self.windows]
        return asdict(self) | {"notes": [*map(str, model_notes + self.notes)], "windows": windows}


def joined(matches: list[Match]) -> list[Match]:
    """In order. Those that touch become one, with the best of their scores."""
    result: list[Match] = []
    for match in sorted(matches, key=lambda one: one.start):
        if result and match.start <= result[-1].end:
            result[-1] = Match(result[-1].start, max(match.end, result[-1].end), max(match.score, result[-1].score))
        else:
            result.append(match)
    return result
