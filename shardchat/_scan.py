"""A scan of long footage, and what it finds. Times are seconds from the first frame of the first file."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ._files import pop_selection
from ._options import AskOptions, StrPath, given
from ._progress import status_line
from ._results import Fields, Run
from .models.errors import UserError
from .models.serving.manager import Manager
from .models.tasks.pace import TaskProgress
from .models.tasks.scan import formats
from .models.tasks.scan.timeline import ScanOptions


class Segment(Fields):
    start: float
    end: float
    clock_start: str  #: The time of day, as `Recording.clock` is written.
    clock_end: str


class Window(Segment):
    still: bool
    timestamps: list[float]  #: Of the frames that the model was shown.
    file: str
    text: str  #: Empty in a search.


class Match(Segment):
    score: float  #: From 0.5 to 1.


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


class Timeline(Fields):
    """What a scan found, with the fields of `scan --json`."""

    duration: float
    find: str
    summary: str
    notes: list[str]
    files: list[Recording]
    windows: list[Window]
    matches: list[Match]
    transcript: list[Cue]
    run: Run


LISTS = {"files": Recording, "windows": Window, "matches": Match, "transcript": Cue}


def timeline_of(
    manager: Manager,
    videos: Iterable[object],
    output: StrPath | None,
    overwrite: bool,
    asked: dict[str, Any],
    more: Mapping[str, Any],
) -> Timeline:
    values = given(more, AskOptions.__annotations__)
    chosen, times = pop_selection(values)
    if chosen.pages:
        raise UserError("A scan takes videos, which have no pages.")
    asked |= times._asdict() | {"clock": chosen.clock, "crop": chosen.crop}
    options = ScanOptions.parse({name: value for name, value in asked.items() if value is not None})
    paths = [_path(one) for some in videos for one in (some if isinstance(some, list | tuple) else [some])]
    if not paths:
        raise UserError("Name a video or a folder to scan.")
    target = None if output is None else formats.output_file(_path(output), overwrite)
    from .models.tasks.scan.footage import videos_in  # late, since they import numpy
    from .models.tasks.scan.scanner import Scan

    scan = Scan(manager, videos_in(paths), options, manager.settings.generation.replace(**values))
    with status_line() as show, contextlib.closing(scan.events()) as events:
        for event in events:
            if isinstance(event, TaskProgress):
                show(event.text)
    timeline = replace(scan.timeline, notes=manager.notes + scan.timeline.notes)
    if target:
        formats.save(timeline, target)
    fields = timeline.to_json([])
    return Timeline(
        fields, run=Run(fields["run"]), **{name: [*map(kind, fields[name])] for name, kind in LISTS.items()}
    )


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"A scan takes paths, not {type(path).__name__}.")
    return Path(os.path.expanduser(path)).absolute()
