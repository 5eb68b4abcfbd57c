"""Runs a search to its end for the command line or for Python, and writes its file and its clips."""

import contextlib
import csv
import io
import json
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ...errors import UserError
from ...output import OutputFile
from ..clips import ClipOptions
from ..export import as_text
from ..pace import TaskProgress
from .results import Findings
from .searcher import Search

COLUMNS = ("file", "camera", "time", "start", "end", "clock", "score", "confirmed")
OPENINGS = {".json": r'\{\s*"results": ', ".csv": ",".join(COLUMNS) + "\n"}


def output_file(path: Path, overwrite: bool) -> OutputFile:
    if path.suffix.lower() not in OPENINGS:
        raise UserError("--output must end in .json or .csv, which '{name}' does not.", name=path.name)
    (file := OutputFile(path, OPENINGS[path.suffix.lower()], overwrite)).check()
    return file


def save(findings: Findings, file: OutputFile) -> None:
    """Writes the findings, which gain any note on the file that they replace."""
    findings.notes += file.notes
    fields = findings.to_json()
    if file.path.suffix.lower() == ".json":
        return file.write(json.dumps(fields, indent=2, ensure_ascii=False) + "\n")
    rows = ([as_text(v) if isinstance(v, str) else v for v in one.values()] for one in fields["results"])
    csv.writer(text := io.StringIO()).writerows([COLUMNS, *rows])
    return file.write("\ufeff" + text.getvalue())  # Excel needs the mark to read UTF-8


def run(search: Search, clips: ClipOptions, report: Callable[[TaskProgress], None]) -> Findings:
    """A clip is written of each result that the model has not rejected."""
    with contextlib.closing(search.events()) as events:
        for event in events:
            if isinstance(event, TaskProgress):
                report(event)
    findings = replace(search.findings, notes=[*search.manager.notes, *search.findings.notes, *search.cache_notes])
    kept = (one for one in findings.results if one.confirmed is not False)
    spans = [(one.recording.start + one.start, one.recording.start + one.end) for one in kept]
    findings.notes += clips.write(search.manager.loader, search.footage, spans, threading.Event(), report)
    return findings
