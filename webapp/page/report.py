"""The pictures and the rows of templates/report.html, which is a conversation as one file to send or print."""

import base64
import bisect
import contextlib
import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime

from PIL import Image

from models import __version__
from models.conversation import Cue, Spoken
from models.errors import UserError
from models.selection import Selection
from models.tasks.scan.formats import clock_span
from models.tasks.scan.timeline import Timeline
from models.utils.units import format_time
from webapp.media import previews
from webapp.page.conversation_view import PICTURE_EDGE
from webapp.page.html import Templates
from webapp.scans.store import ScanStore
from webapp.state import AppState
from webapp.store.conversation import Conversation, File, Strip


@dataclass(frozen=True)
class Row:
    seconds: str
    clock: str
    text: str
    place: str = ""  # the file, where there are several
    picture: str = ""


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
            return _as_url((self._folder / name).read_bytes())
        except FileNotFoundError:
            return ""

    def picture(self, file: File, selection: Selection) -> str:
        """One picture, page or frame, large enough to be read."""
        try:
            attachment = self._state.attachment(self._conversation.owner, self._conversation.id, file)
            return _as_url(previews.first(self._state.loader, replace(attachment, selection=selection), PICTURE_EDGE))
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
                yield time, _as_url(data.getvalue())

    def spoken_rows(self, file: File, cues: list[Spoken]) -> list[Row]:
        return [Row(format_time(cue.start), self._view.labels.clock_at(file, cue.start), cue.text) for cue in cues]

    def scan_rows(self, scan: str, timeline: Timeline) -> list[Row]:
        """The matches of a search, or else the windows. Each has the thumbnail of the window in its middle."""
        t, store, ends = self._view.t, ScanStore(self._folder, scan), [window.end for window in timeline.windows]
        if timeline.find:
            cues = [Cue(one.start, one.end, f"{t('In view')} · {one.score:.0%}") for one in timeline.matches]
        else:
            silent = {True: t("No change"), False: t("Something changes")}
            cues = [Cue(one.start, one.end, one.text or silent[one.still]) for one in timeline.windows]

        def thumbnail(cue: Cue) -> str:
            at = bisect.bisect(ends, (cue.start + cue.end) / 2)
            return self.stored(store.thumbnail(timeline.windows[at])) if at < len(ends) else ""

        return [replace(_row(timeline, cue), picture=thumbnail(cue)) for cue in cues]

    def transcript_rows(self, timeline: Timeline) -> list[Row]:
        return [_row(timeline, cue) for cue in timeline.transcript]


def _row(timeline: Timeline, cue: Cue) -> Row:
    place = ""
    if len(timeline.files) > 1:
        recording, seconds = timeline.locate(cue.start)
        place = f"{recording.file} · {format_time(seconds)}"
    times = f"{format_time(cue.start)}-{format_time(cue.end)}"
    return Row(times, clock_span(timeline, cue.start, cue.end), cue.text, place)


def _as_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
