"""A timeline as a file for people, spreadsheets and players."""

import csv
import html
import io
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import pysubs2

from ...conversation import Cue
from ...errors import UserError
from ...output import OutputFile, sealed
from ...utils.time_of_day import readable
from ...utils.units import format_time
from ..export import as_text
from .coverage_text import say_times
from .report import Thumbnails, as_html
from .timeline import Timeline

HEADING, LONGEST_SUBTITLES = "# Scan of ", 100 * 3600
OPENINGS = {  # by which a scan's file is told from another command's
    ".json": r'\{\s*"duration": ',
    ".csv": r"start,end,(score|still,text),file,start_in_file\b",
    ".md": HEADING,
}


def as_json(timeline: Timeline) -> str:
    return json.dumps(timeline.to_json([]), indent=2, ensure_ascii=False) + "\n"


def as_csv(timeline: Timeline) -> str:
    """A row for each match of a search, and else for each window. The byte order mark is for Excel."""
    writer = csv.writer(text := io.StringIO())
    has_clocks, has_cameras = any(one.clock for one in timeline.files), any(one.camera for one in timeline.files)
    places = ["file", "start_in_file", *["clock_start", "clock_end"] * has_clocks, *["camera"] * has_cameras]

    def place(start: float, end: float) -> list[str | float]:
        recording, seconds = timeline.locate(start)
        clocks = [readable(clock, with_date=True) for clock in timeline.clocks(start, end)]
        camera = [as_text(recording.camera)]
        return [as_text(recording.file), round(seconds, 3), *clocks * has_clocks, *camera * has_cameras]

    if timeline.find:
        writer.writerow(["start", "end", "score", *places])
        writer.writerows(
            [m.start, m.end, m.score, *place(m.start, m.end)] for m in timeline.in_order_of_time(timeline.matches)
        )
    else:
        writer.writerow(["start", "end", "still", "text", *places])
        writer.writerows(
            [w.start, w.end, str(w.still).lower(), as_text(w.text), *place(w.start, w.end)] for w in timeline.windows
        )
    return "\ufeff" + text.getvalue()


def span(timeline: Timeline, start: float, end: float) -> str:
    """With the time of day and the camera where they are known, and with the file where there are several."""
    recording, seconds = timeline.locate(start)
    times = f"{format_time(start)}-{format_time(end)}"
    times += f" [{clocks}]" if (clocks := timeline.clock_span(start, end)) else ""
    times += f" {recording.camera}" * bool(recording.camera)
    return f"{times} ({recording.file} at {format_time(seconds)})" if len(timeline.files) > 1 else times


def gap_lines(timeline: Timeline) -> list[str]:
    return [f"{say_times(gap.start, gap.end)} {gap.camera}".strip() for gap in timeline.coverage.gaps]


def as_markdown(timeline: Timeline) -> str:
    def item(start: float, end: float, text: str) -> str:
        return f"- **{_plain(span(timeline, start, end))}** {_plain(text)}"

    names = [one.file for one in timeline.files]
    title = " to ".join(dict.fromkeys([names[0], names[-1]])) if names else ""
    matches, windows = timeline.in_order_of_time(timeline.matches), timeline.in_order_of_time(timeline.windows)
    found = [item(m.start, m.end, f"score {m.score:.2f}") for m in matches] or [timeline.no_match]
    sections = {
        "Summary": [_plain(timeline.summary)] if timeline.summary else [],
        f"In view: {_plain(timeline.find)}": found if timeline.find else [],
        "Timeline": [item(w.start, w.end, "(still) " * w.still + w.text) for w in windows if not timeline.find],
        "Not recorded": [f"- {_plain(line)}" for line in gap_lines(timeline)],
        "Transcript": [item(cue.start, cue.end, cue.text) for cue in timeline.transcript],
        "Notes": [f"- {_plain(note)}" for note in timeline.notes],
        "Run": [f"- {name}: {_plain(str(value))}" for name, value in timeline.run.items() if value not in (None, "")],
    }
    parts = [f"## {heading}\n\n" + "\n".join(lines) for heading, lines in sections.items() if lines]
    return sealed("\n\n".join([f"{HEADING}{_plain(title)}", *parts]) + "\n")


def _plain(text: str) -> str:
    """On one line, with nothing in it that Markdown would make a link, a picture, HTML or a heading."""
    return re.sub(r"[\\`*\[\]]|^[#>+-]|(?<!\w)_|_(?!\w)", r"\\\g<0>", html.escape(" ".join(text.split()), quote=False))


def _cues(timeline: Timeline) -> list[Cue]:
    """A blank line or an arrow would begin another cue."""
    cues = [Cue(match.start, match.end, timeline.find) for match in timeline.matches]
    cues += [Cue(window.start, window.end, window.text) for window in timeline.windows if window.text.strip()]
    clocks = (readable(timeline.clocks(cue.start, cue.end)[0]) for cue in cues)
    texts = (re.sub("-+>", "→", f"{clock} {cue.text}") for clock, cue in zip(clocks, cues, strict=True))
    return [Cue(cue.start, cue.end, " ".join(text.split())) for cue, text in zip(cues, texts, strict=True)]


def _subtitles(cues: Iterable[Cue], format: str) -> str:
    """Braces and backslashes would style a cue, so they give way to signs that look alike."""
    subtitles, alike = pysubs2.SSAFile(), str.maketrans("{}\\", "｛｝＼")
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


ENDINGS = (*FORMATS, ".html")


def output_file(path: Path, overwrite: bool) -> OutputFile:
    """One that is known to be writable."""
    if path.suffix.lower() not in ENDINGS:
        raise UserError("--output must end in one of {endings}.", endings=", ".join(ENDINGS))
    (output := OutputFile(path, OPENINGS.get(path.suffix.lower(), ""), overwrite)).check()
    return output


def save(timeline: Timeline, thumbnails: Thumbnails, output: OutputFile) -> None:
    ending = output.path.suffix.lower()
    output.write(as_html(timeline, thumbnails) if ending == ".html" else FORMATS[ending](timeline))
