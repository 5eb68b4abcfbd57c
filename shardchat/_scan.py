"""A scan of long footage, and what it finds. Times are seconds from the first frame of the first file."""

from collections.abc import Iterable, Mapping
from typing import Any

from ._footage import as_path, sorted_options, videos_of
from ._options import StrPath
from ._progress import status_line
from ._results import Fields, Run
from .models.serving.manager import Manager
from .models.tasks.scan import formats
from .models.tasks.scan.timeline import ScanOptions


class Segment(Fields):
    start: float
    end: float
    clock_start: str  #: The time of day, as `Recording.clock` is written.
    clock_end: str
    camera: str  #: Empty where there is only one.


class Window(Segment):
    still: bool
    timestamps: list[float]  #: Of the frames that the model was shown.
    file: str
    text: str  #: Empty in a search.


class Match(Segment):
    score: float  #: From 0.5 to 1.
    file: str  #: The one in which it begins.


class Cue(Segment):
    """Words that are spoken."""

    text: str


class Recording(Fields):
    """One file's place on the timeline."""

    file: str
    start: float
    end: float
    clock: str  #: Of its first frame: "2026-12-25T08:20:00", "08:20:00", or "" if it is not known.
    clock_source: str
    camera: str


class Gap(Fields):
    """A time between two of a camera's files in which it recorded nothing."""

    camera: str
    clock_start: str
    clock_end: str


class Timeline(Fields):
    """What a scan found, with the fields of `scan --json`."""

    duration: float
    find: str
    summary: str
    notes: list[str]
    files: list[Recording]
    windows: list[Window]
    matches: list[Match]  #: In order of the time of day, where that is known.
    inconclusive: bool  #: True if there is no match, from a model that cannot show that the thing is absent.
    nearest: list[float]  #: Then the times that the index finds likeliest, the best first.
    gaps: list[Gap]
    left_out: list[str]  #: The files that could not be watched.
    transcript: list[Cue]
    run: Run


LISTS = {"files": Recording, "windows": Window, "matches": Match, "gaps": Gap, "transcript": Cue}


def timeline_of(
    manager: Manager,
    videos: Iterable[object],
    output: StrPath | None,
    overwrite: bool,
    asked: dict[str, Any],
    more: Mapping[str, Any],
) -> Timeline:
    asked, clips, values = sorted_options("scan", asked, more)
    from .models.tasks.scan.scanner import Scan  # late, since it imports numpy

    (options := ScanOptions.parse(asked)).check(writes_clips=bool(clips.clips))
    files = videos_of(videos)
    file = None if output is None else formats.output_file(as_path(output), overwrite)
    scan = Scan(manager, files, options, manager.settings.generation.replace(**values))
    with status_line() as show:
        scan.run(lambda progress: show(progress.text), clips.prepared(), file)
    if file:
        scan.save(file)
    fields = scan.timeline.to_json()
    return Timeline(
        fields, run=Run(fields["run"]), **{name: [*map(kind, fields[name])] for name, kind in LISTS.items()}
    )
