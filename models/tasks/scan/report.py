"""A scan as one HTML file with its pictures.

The page's report of a conversation draws its scans with the same macro.
"""

import base64
import bisect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2
from markdown_it import MarkdownIt
from markupsafe import Markup

from ... import __version__
from ...conversation import Cue
from ...notes import Text
from ...output import sealed
from ...utils.time_of_day import readable
from ...utils.units import format_time
from .coverage_text import say_times
from .timeline import Match, Timeline, Window

TEMPLATES = Path(__file__).with_name("templates")
Thumbnails = Callable[[Window], bytes]  # a window's JPEG, or nothing
Translate = Callable[..., str]


@dataclass(frozen=True)
class Row:
    seconds: str
    clock: str
    text: str
    place: str = ""  # the camera and the file, where there are several
    picture: str = ""


def as_data_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}" if jpeg else ""


@dataclass(frozen=True)
class ScanReport:
    """What templates/scan.html shows."""

    timeline: Timeline
    thumbnails: Thumbnails
    t: Translate

    def rows(self) -> list[Row]:
        """The matches of a search, or else the windows. Each has the thumbnail of the window in its middle."""
        t, timeline, ends = self.t, self.timeline, [window.end for window in self.timeline.windows]
        if timeline.find:
            cues = [Cue(one.start, one.end, f"{t('In view')} · {one.score:.0%}") for one in timeline.matches]
        else:
            silent = {True: t("No change"), False: t("Something changes")}
            cues = [Cue(one.start, one.end, one.text or silent[one.still]) for one in timeline.windows]

        def thumbnail(cue: Cue) -> str:
            at = bisect.bisect(ends, (cue.start + cue.end) / 2)
            return as_data_url(self.thumbnails(timeline.windows[at])) if at < len(ends) else ""

        return [replace(self._row(cue), picture=thumbnail(cue)) for cue in timeline.in_order_of_time(cues)]

    def transcript_rows(self) -> list[Row]:
        return [*map(self._row, self.timeline.in_order_of_time(self.timeline.transcript))]

    def gap_rows(self) -> list[Row]:
        return [Row(say_times(gap.start, gap.end), "", gap.camera) for gap in self.timeline.coverage.gaps]

    def _row(self, cue: Cue) -> Row:
        timeline, place = self.timeline, ""
        if len(timeline.files) > 1:
            recording, seconds = timeline.locate(cue.start)
            place = " · ".join(filter(None, [recording.camera, recording.file, format_time(seconds)]))
        times = f"{format_time(cue.start)}-{format_time(cue.end)}"
        return Row(times, timeline.clock_span(cue.start, cue.end), cue.text, place)

    def bars(self, camera: str) -> list[tuple[str, float, float]]:
        """The kind, the place and the length of each bar in a camera's lane. A short one is widened to be seen."""
        timeline, coverage = self.timeline, self.timeline.coverage

        def of(kind: str, items: Iterable[Window | Match]) -> list[tuple[str, float, float]]:
            own = (one for one in items if timeline.camera_at(one.start) == camera)
            return [(kind, timeline.place(one.start), max(one.end - one.start, coverage.length / 400)) for one in own]

        gaps = (gap for gap in coverage.gaps if gap.camera == camera)
        return [
            *(("gap", coverage.place_of(gap.start), (gap.end - gap.start).total_seconds()) for gap in gaps),
            *of("still", (one for one in timeline.windows if one.still)),
            *of("change", (one for one in timeline.windows if not one.still)),
            *of("match", timeline.matches),
        ]

    def scale(self) -> list[str]:
        coverage = self.timeline.coverage
        return [readable(coverage.clock_at(at), with_date=True) or format_time(at) for at in (0, coverage.length)]


def _in_english(text: str, **values: object) -> str:
    return Text(text, **values) if values else text


def as_html(timeline: Timeline, thumbnails: Thumbnails, t: Any = _in_english) -> str:
    """It runs no script, and makes no request."""
    loader = jinja2.FileSystemLoader(TEMPLATES)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    summary = MarkdownIt("js-default", {"html": False, "breaks": True}).disable("image").render(timeline.summary)
    names = [one.file for one in timeline.files]
    values = {
        "title": " – ".join(dict.fromkeys(names[:1] + names[-1:])),
        "now": datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        "report": ScanReport(timeline, thumbnails, t),
        "summary": Markup(summary),
    }
    environment.globals.update(t=t, version=__version__)
    return sealed(environment.get_template("scan_report.html").render(values) + "\n")
