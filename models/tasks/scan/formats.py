"""A timeline as a file for people, spreadsheets and players."""

import html
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import pysubs2

from ...conversation import Cue
from ...errors import UserError
from ...output import OutputFile, sealed
from ...utils.time_of_day import readable
from ...utils.units import format_time
from .. import export
from ..export import escape_markdown
from .report import Thumbnails, as_html
from .timeline import Match, Timeline, Window, say_times

HEADING = "# Scan of "
LONGEST_SUBTITLES = 100 * 3600
OPENINGS = {  # by which a scan's file is told from another command's
    ".json": r'\{\s*"duration": ',
    ".csv": r"start,end,(score|still,text),file,start_in_file\b",
    ".md": HEADING,
    ".srt": "",
    ".vtt": "",
    ".html": "",
}


def as_json(timeline: Timeline) -> str:
    return export.json_text(timeline.to_json())


def _stretches(timeline: Timeline) -> Sequence[Match | Window]:
    return timeline.matches if timeline.find else timeline.windows


def as_csv(timeline: Timeline) -> str:
    """Writes a row for each match if a thing was looked for, and else for each window."""
    own = ["score"] if timeline.find else ["still", "text"]
    columns = ["start", "end", *own, "file", "start_in_file"]
    if any(one.clock for one in timeline.files):
        columns += ["clock_start", "clock_end"]
    if any(one.camera for one in timeline.files):
        columns.append("camera")

    def row(stretch: Match | Window) -> list[object]:
        cells = dict(stretch)
        cells["start_in_file"] = round(timeline.locate(stretch.start)[1], 3)
        cells["clock_start"] = readable(stretch.clock_start, with_date=True)
        cells["clock_end"] = readable(stretch.clock_end, with_date=True)
        if isinstance(stretch, Window):
            cells["still"] = str(stretch.still).lower()
        return [cells[name] for name in columns]

    return export.csv_text(columns, map(row, _stretches(timeline)))


def span(timeline: Timeline, start: float, end: float) -> str:
    """Writes a stretch, with its time of day and camera where those are known, and its file if there are several."""
    recording, seconds = timeline.locate(start)
    times = f"{format_time(start)}-{format_time(end)}"
    if clocks := timeline.clock_span(start, end):
        times = clocks if recording.camera else f"{times} [{clocks}]"  # an offset across cameras tells nothing
    if recording.camera:
        times += f" {recording.camera}"
    return f"{times} ({recording.file} at {format_time(seconds)})" if len(timeline.files) > 1 else times


def window_text(window: Window) -> str:
    text = " ".join(window.text.split())
    return f"(still) {text}" if window.still else text


def gap_lines(timeline: Timeline) -> list[str]:
    return [f"{say_times(gap.start, gap.end)} {gap.camera}".strip() for gap in timeline.coverage.gaps]


def as_markdown(timeline: Timeline) -> str:
    def item(start: float, end: float, text: str) -> str:
        return f"- **{escape_markdown(span(timeline, start, end))}** {escape_markdown(text)}"

    names = [one.file for one in timeline.files]
    title = " to ".join(dict.fromkeys([names[0], names[-1]])) if names else ""
    windows = timeline.in_order_of_time(timeline.windows)
    found = [item(m.start, m.end, f"score {m.score:.2f}") for m in timeline.matches] or [timeline.no_match]
    run = {name: str(value) for name, value in timeline.run.items() if value not in (None, "")}
    sections = {
        "Summary": [escape_markdown(timeline.summary)] if timeline.summary else [],
        f"In view: {escape_markdown(timeline.find)}": found if timeline.find else [],
        "Timeline": [item(w.start, w.end, window_text(w)) for w in windows if not timeline.find],
        "Not recorded": [f"- {escape_markdown(line)}" for line in gap_lines(timeline)],
        "Transcript": [item(cue.start, cue.end, cue.text) for cue in timeline.transcript],
        "Notes": [f"- {escape_markdown(note)}" for note in timeline.notes],
        "Run": [f"- {name}: {escape_markdown(value)}" for name, value in run.items()],
    }
    parts = [f"## {heading}\n\n" + "\n".join(lines) for heading, lines in sections.items() if lines]
    return sealed("\n\n".join([f"{HEADING}{escape_markdown(title)}", *parts]) + "\n")


def _cues(timeline: Timeline) -> list[Cue]:
    """A blank line or an arrow would begin another cue."""
    cues = []
    for one in sorted(_stretches(timeline), key=lambda one: one.start):
        if words := (one.text.strip() if isinstance(one, Window) else timeline.find):
            text = re.sub("-+>", "→", f"{readable(one.clock_start)} {words}")
            cues.append(Cue(one.start, one.end, " ".join(text.split())))
    return cues


def _subtitles(cues: Iterable[Cue], format: str) -> str:
    """Braces and backslashes would style a cue, so they give way to signs that look alike."""
    subtitles = pysubs2.SSAFile()
    alike = str.maketrans("{}\\", "｛｝＼")
    for cue in cues:
        if cue.end >= LONGEST_SUBTITLES:
            raise UserError("Subtitles end at 100 hours, and this scan is longer. Choose .csv, .json or .md.")
        subtitles.append(pysubs2.SSAEvent(round(cue.start * 1000), round(cue.end * 1000), cue.text.translate(alike)))
    return sealed(subtitles.to_string(format))


def as_srt(timeline: Timeline) -> str:
    """SubRip has no escapes for its tags."""
    alike = str.maketrans("<>", "＜＞")
    return _subtitles((replace(cue, text=cue.text.translate(alike)) for cue in _cues(timeline)), "srt")


def as_vtt(timeline: Timeline) -> str:
    return _subtitles((replace(cue, text=html.escape(cue.text, quote=False)) for cue in _cues(timeline)), "vtt")


FORMATS: dict[str, Callable[[Timeline], str]] = {
    ".json": as_json,
    ".csv": as_csv,
    ".md": as_markdown,
    ".srt": as_srt,
    ".vtt": as_vtt,
}
ENDINGS = tuple(OPENINGS)


def output_file(path: Path, overwrite: bool) -> OutputFile:
    return export.output_file(path, overwrite, OPENINGS)


def save(timeline: Timeline, thumbnails: Thumbnails, output: OutputFile) -> None:
    ending = output.path.suffix.lower()
    output.write(as_html(timeline, thumbnails) if ending == ".html" else FORMATS[ending](timeline))
