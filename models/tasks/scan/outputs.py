"""Runs a scan to its end for the command line or for Python, and writes its file and its clips."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

from ...output import OutputFile
from ..clips import ClipOptions
from ..pace import TaskProgress
from . import formats
from .scanner import Scan
from .timeline import Timeline, Window


@dataclass(frozen=True)
class Outputs:
    file: OutputFile | None
    clips: ClipOptions

    def run(self, scan: Scan, report: Callable[[TaskProgress], None]) -> tuple[Timeline, Callable[[], None]]:
        """The timeline, and the function that writes its file. A failure of that need not cost the timeline."""
        thumbnails: dict[Window, bytes] = {}
        needs_thumbnails = self.file and self.file.path.suffix.lower() == ".html"
        with contextlib.closing(scan.events()) as events:
            for event in events:
                if isinstance(event, TaskProgress):
                    report(event)
                elif needs_thumbnails:
                    thumbnails[event.window] = event.thumbnail
        timeline = replace(scan.timeline, notes=[*scan.manager.notes, *scan.timeline.notes, *scan.cache_notes])
        spans = [(match.start, match.end) for match in timeline.in_order_of_time(timeline.matches)]
        timeline.notes += self.clips.write(scan.manager.loader, scan.footage, spans, threading.Event(), report)
        if self.file:
            timeline.notes += self.file.notes

        def save() -> None:
            if self.file:
                formats.save(timeline, lambda window: thumbnails.get(window, b""), self.file)

        return timeline, save
