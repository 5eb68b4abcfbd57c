"""The pictures and the rows of templates/report.html, which is a conversation as one file to send or print."""

import contextlib
import io
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime

from PIL import Image

from models import __version__
from models.errors import UserError
from models.results import Spoken
from models.selection import Selection
from models.tasks.scan.report import ReportRow, ScanReport, as_data_url
from models.tasks.scan.timeline import Timeline
from models.utils.units import format_time
from webapp.media import previews
from webapp.page.conversation_view import PICTURE_EDGE
from webapp.page.html import Templates
from webapp.scans.store import ScanStore
from webapp.state import AppState
from webapp.store.conversation import Conversation, File, Strip


class Report:
    """A picture is given as a `data:` URL, or as "" if its file has gone."""

    def __init__(self, state: AppState, conversation: Conversation, view: Templates) -> None:
        self._state, self._conversation, self._view = state, conversation, view
        self._folder = state.folder_of(conversation.owner, conversation.id)
        self._mentioned: set[tuple[str, Selection]] = set()

    def as_html(self, timelines: Mapping[str, Timeline]) -> str:
        """`timelines` has those of the scans, by their entries' ids."""
        entries = self._conversation.path()
        return self._view.render(
            "report",
            report=self,
            title=self._conversation.title,
            entries=entries,
            files=[file for entry in entries for file in entry.files],
            timelines=timelines,
            now=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
            version=__version__,
        )

    def stored(self, name: str) -> str:
        try:
            return as_data_url((self._folder / name).read_bytes())
        except FileNotFoundError:
            return ""

    def picture(self, file: File, selection: Selection) -> str:
        """Gives one picture, page or frame, large enough to be read."""
        try:
            attachment = self._state.attachment(self._conversation.owner, self._conversation.id, file)
            return as_data_url(
                previews.first(self._state.loader, replace(attachment, selection=selection), PICTURE_EDGE)
            )
        except UserError:
            return ""

    def is_first_mention(self, file: File, selection: Selection) -> bool:
        """Each follow-up sees the same pages again, and the report prints them only once."""
        is_first = (file.id, selection) not in self._mentioned
        self._mentioned.add((file.id, selection))
        return is_first

    def frames(self, strip: Strip) -> Iterator[tuple[float, str]]:
        """A strip cut into its frames, since browsers print no backgrounds."""
        with contextlib.suppress(OSError), Image.open(self._folder / strip.picture) as sheet:
            width = sheet.width // len(strip.times)
            for number, time in enumerate(strip.times):
                cell = sheet.crop((number * width, 0, (number + 1) * width, sheet.height))
                cell.save(data := io.BytesIO(), "JPEG", quality=85)
                yield time, as_data_url(data.getvalue())

    def spoken_rows(self, file: File, cues: list[Spoken]) -> list[ReportRow]:
        return [
            ReportRow(format_time(cue.start), self._view.labels.clock_at(file, cue.start), cue.text) for cue in cues
        ]

    def scan(self, scan: str, timeline: Timeline) -> ScanReport:
        return ScanReport(timeline, ScanStore(self._folder, scan).picture, self._view.t)
