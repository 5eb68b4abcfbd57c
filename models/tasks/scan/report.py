"""A scan as one HTML file with its pictures.

The page's report of a conversation draws its scans with the same macro.
"""

import base64
import bisect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2
from markdown_it import MarkdownIt
from markupsafe import Markup

from ... import __version__
from ...notes import Text
from ...output import sealed
from ...utils.time_of_day import readable
from ...utils.units import format_time
from .timeline import Match, Stretch, Timeline, Window, say_times

TEMPLATES = Path(__file__).with_name("templates")
Thumbnails = Callable[[Window | Match], bytes]  # its JPEG, or nothing
Translate = Callable[..., str]


@dataclass(frozen=True)
class ReportRow:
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

    def rows(self) -> list[ReportRow]:
        """The matches if a thing was looked for, or else the windows."""
        t = self.t
        timeline = self.timeline
        if timeline.find:
            return [self._row(one, f"{t('In view')} · {one.score:.0%}", self._picture(one)) for one in timeline.matches]
        silent = {True: t("No change"), False: t("Something changes")}
        windows = timeline.in_order_of_time(timeline.windows)
        return [self._row(one, one.text or silent[one.still], self._picture(one)) for one in windows]

    def _picture(self, stretch: Window | Match) -> str:
        """A match that has no thumbnail of its own is shown by that of the window in its middle."""
        if own := self.thumbnails(stretch):
            return as_data_url(own)
        windows = self.timeline.windows
        at = bisect.bisect(windows, (stretch.start + stretch.end) / 2, key=lambda window: window.end)
        return as_data_url(self.thumbnails(windows[at])) if at < len(windows) else ""

    def transcript_rows(self) -> list[ReportRow]:
        return [self._row(cue, cue.text) for cue in self.timeline.in_order_of_time(self.timeline.transcript)]

    def gap_rows(self) -> list[ReportRow]:
        return [ReportRow(say_times(gap.start, gap.end), "", gap.camera) for gap in self.timeline.coverage.gaps]

    def _row(self, stretch: Stretch, text: str, picture: str = "") -> ReportRow:
        place = ""
        if len(self.timeline.files) > 1:
            recording, seconds = self.timeline.locate(stretch.start)
            place = " · ".join(filter(None, [recording.camera, recording.file, format_time(seconds)]))
        times = f"{format_time(stretch.start)}-{format_time(stretch.end)}"
        return ReportRow(times, self.timeline.clock_span(stretch.start, stretch.end), text, place, picture)

    def bars(self, camera: str) -> list[tuple[str, float, float]]:
        """The kind, the place and the length of each bar in a camera's lane. A short one is widened to be seen."""
        timeline = self.timeline
        coverage = timeline.coverage

        def of(kind: str, items: Iterable[Stretch]) -> list[tuple[str, float, float]]:
            own = (one for one in items if one.camera == camera)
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
    """The page runs no script, and makes no request."""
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
