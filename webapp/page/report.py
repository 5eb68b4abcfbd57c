"""A conversation as one HTML file to send or print. It holds its pictures, runs no script and makes no request."""

import base64
import bisect
import contextlib
import io
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from html import escape
from pathlib import Path

from PIL import Image

from models import __version__
from models.conversation import Cue, Shown
from models.errors import UserError
from models.tasks.scan.formats import clock_span
from models.tasks.scan.timeline import Timeline
from models.utils.time_of_day import readable
from models.utils.units import format_time
from webapp.http.language import Translator
from webapp.media import previews
from webapp.page import clocks, markdown, run, transcript, viewer
from webapp.page.conversation_view import with_range
from webapp.scans.store import ScanStore
from webapp.state import AppState
from webapp.store.conversation import Conversation, Entry, File, StoredScan, Strip

POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"
PAGE_EDGE = 400
STYLE = Path(__file__).resolve().parent.parent / "static" / "report.css"


@dataclass(frozen=True)
class Report:
    state: AppState
    conversation: Conversation
    timelines: Mapping[str, Timeline]  # of the scans, by their entries' ids
    t: Translator

    @property
    def folder(self) -> Path:
        return self.state.folder_of(self.conversation.owner, self.conversation.id)

    def as_html(self) -> str:
        t, title, path = self.t, escape(self.conversation.title), self.conversation.path()
        attached = [file for entry in path for file in entry.files]
        now = datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z")
        made = escape(t("Exported on {time} from ShardChat {version}", time=now, version=__version__))
        caution = t("The answers were written by a model, and may be wrong.")
        body = "\n".join(self._question(one) if one.role == "user" else self._answer(one, attached) for one in path)
        return f"""<!doctype html>
<html lang="{"zh" if t.catalogue else "en"}"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<meta http-equiv="x-dns-prefetch-control" content="off">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title><style>{STYLE.read_text()}</style></head>
<body><header><h1 dir="auto">{title}</h1><p class="muted">{made} · {caution}</p></header>
{body}
</body></html>
"""

    def _question(self, entry: Entry) -> str:
        files = "".join(map(self._file, entry.files))
        focus = "".join(f'<p class="muted">{with_range(file, self.t)}</p>' for file in entry.focus)
        said = f'<p class="said" dir="auto">{escape(entry.text)}</p>' * bool(entry.text)
        files = f'<div class="files">{files}</div>' * bool(files)
        return f'<section class="question"><h2>{self.t("Question")}</h2>{said}{focus}{files}</section>'

    def _file(self, file: File) -> str:
        facts = [
            format_time(file.duration) if file.duration else "",
            self.t("{count} pages", count=file.pages) if (file.pages or 0) > 1 else "",
            clocks.starts(file, self.t),
        ]
        name = f"<b>{with_range(file, self.t)}</b>{viewer.chosen(file, self.t)}"
        caption = f"{name}<br>{escape(' · '.join(filter(None, facts)))}"
        picture = self._picture(f"{file.id}.jpg", file.name)
        kind = "document" if file.pages else file.kind
        return f'<figure class="{kind}">{picture}<figcaption>{caption}</figcaption></figure>'

    def _answer(self, entry: Entry, attached: list[File]) -> str:
        t, by_id = self.t, {file.id: file for file in attached}
        if entry.scan:
            heading, parts = t("Scan"), self._scan(entry, entry.scan, self.timelines[entry.id])
        else:
            heading, parts = t("Answer"), [_prose(entry.text)]
            if entry.reply and entry.reply.finish_reason != "stop":
                ending = t("Stopped") if entry.reply.finish_reason == "cancelled" else t("Reached its limit")
                parts.append(f'<p class="muted">{ending}</p>')
            if entry.reasoning:
                parts.append(f'<h3>{t("Thinking")}</h3><p class="said muted" dir="auto">{escape(entry.reasoning)}</p>')
            parts += [self._strip(strip, by_id.get(strip.file)) for strip in entry.strips]
            parts += self._pages(entry.reply.media if entry.reply else [], attached)
            for file, words in transcript.by_video(entry, attached):
                rows = (_row(format_time(one.start), clocks.at(file, one.start), one.text) for one in words)
                parts.append(_table(f"{t('What is said')} · {file.name}", rows))
            parts.append(self._notes(entry.notes))
        if entry.error:
            parts.append(f'<p class="problem">{escape(t(entry.error))}</p>')
        if made := self.timelines[entry.id].run if entry.scan else entry.reply and entry.reply.run:
            settings = " · ".join(run.as_text(made).splitlines())
            parts.append(f'<p class="run muted"><b>{t("What was run")}</b> {escape(settings)}</p>')
        return f"<section><h2>{heading}</h2>{''.join(parts)}</section>"

    def _strip(self, strip: Strip, file: File | None) -> str:
        """Cut into its frames, since browsers print no backgrounds."""
        figures, count = [], len(strip.times)
        with contextlib.suppress(OSError), Image.open(self.folder / strip.picture) as sheet:
            width = sheet.width // count
            for number, time in enumerate(strip.times):
                cell = sheet.crop((number * width, 0, (number + 1) * width, sheet.height))
                cell.save(data := io.BytesIO(), "JPEG", quality=85)
                label = f"{format_time(time)}.{int(time * 10) % 10}"
                caption = f"<figcaption>{label}{clocks.beside(file, time)}</figcaption>"
                figures.append(f"<figure>{_image(data.getvalue(), label)}{caption}</figure>")
        heading = f"{self.t('What the model saw')} · {file.name if file else ''}"
        if count < strip.total:
            heading += " · " + self.t("{count} of its {total} frames", count=count, total=strip.total)
        return f'<h3>{escape(heading)}</h3><div class="frames">{"".join(figures)}</div>'

    def _pages(self, media: list[Shown], attached: list[File]) -> Iterator[str]:
        """Those that the model saw of each document. One that has moved from --media-dir gives only their numbers."""
        for index, pages in itertools.groupby((shown for shown in media if shown.page), lambda shown: shown.index):
            file, figures = attached[index], ""
            for number in (shown.page or 0 for shown in pages):
                label, picture = self.t("Page {number}", number=number), ""
                with contextlib.suppress(UserError):
                    document = self.state.locate(self.conversation.owner, self.conversation.id, file)
                    picture = _image(previews.page(self.state.loader, document, number, PAGE_EDGE), label)
                figures += f"<figure>{picture}<figcaption>{label}</figcaption></figure>"
            yield f'<h3>{self.t("What the model saw")} · {escape(file.name)}</h3><div class="frames">{figures}</div>'

    def _scan(self, entry: Entry, scan: StoredScan, timeline: Timeline) -> list[str]:
        t, store = self.t, ScanStore(self.folder, entry.id)
        ends = [window.end for window in timeline.windows]

        def row(stretch: Cue, pictured: bool = True) -> str:
            """With the thumbnail of the window in its middle."""
            start, end, picture = stretch.start, stretch.end, ""
            if pictured and (at := bisect.bisect(ends, (start + end) / 2)) < len(ends):
                picture = self._picture(store.thumbnail(timeline.windows[at]), "")
            times, place = f"{format_time(start)}-{format_time(end)}", ""
            if len(timeline.files) > 1:
                recording, seconds = timeline.locate(start)
                place = f"{recording.file} · {format_time(seconds)}"
            return _row(times, clock_span(timeline, start, end), stretch.text, place, picture)

        parts = [f'<p class="problem">{t("This scan is not finished.")}</p>'] * (scan.state != "finished")
        parts += [_prose(timeline.summary), _overview(timeline)]
        if timeline.find:
            found = [Cue(one.start, one.end, f"{t('In view')} · {one.score:.0%}") for one in timeline.matches]
            parts.append(_table(f"{t('Matches')} · {timeline.find}", map(row, found)))
            parts += [f"<p>{t('It was not found.')}</p>"] * (not found and scan.state == "finished")
        else:
            silent = {True: t("No change"), False: t("Something changes")}
            windows = [Cue(one.start, one.end, one.text or silent[one.still]) for one in timeline.windows]
            parts.append(_table(t("Timeline"), map(row, windows)))
        parts.append(_table(t("ConversationView"), (row(cue, pictured=False) for cue in timeline.transcript)))
        return [*parts, self._notes(timeline.notes)]

    def _notes(self, notes: Iterable[str]) -> str:
        items = "".join(f"<li>{escape(self.t(note))}</li>" for note in notes)
        return items and f'<ul class="notes muted">{items}</ul>'

    def _picture(self, name: str, label: str) -> str:
        """Empty if the file has gone from the data folder."""
        try:
            return _image((self.folder / name).read_bytes(), label)
        except FileNotFoundError:
            return ""


def _image(jpeg: bytes, label: str) -> str:
    return f'<img alt="{escape(label)}" src="data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}">'


def _prose(text: str) -> str:
    return f'<div class="answer" dir="auto">{markdown.render(text)}</div>'


def _row(seconds: str, clock: str, text: str, place: str = "", picture: str = "") -> str:
    times = f"<b>{clock}</b><br>{seconds}" if clock else f"<b>{seconds}</b>"
    place = place and f'<small class="muted">{escape(place)}</small>'
    return f'<tr><th scope="row">{times}</th><td>{picture}<p dir="auto">{escape(text)}</p>{place}</td></tr>'


def _table(heading: str, rows: Iterable[str]) -> str:
    body = "".join(rows)
    return body and f'<h3>{escape(heading)}</h3><table class="stretches">{body}</table>'


def _overview(timeline: Timeline) -> str:
    """As the page's bar: stillness is low, change is higher, and a match is highest."""
    if not (length := timeline.duration):
        return ""
    bars = [(one, "still", 2.4) if one.still else (one, "change", 1) for one in timeline.windows]
    shapes = "".join(
        f'<rect class="{kind}" x="{one.start}" y="{top}" width="{max(one.end - one.start, length / 400)}" height="3"/>'
        for one, kind, top in [*bars, *((match, "match", 0) for match in timeline.matches)]
    )
    ends = zip((0, length), timeline.clocks(0, length), strict=True)
    labels = (f"{format_time(time)} · {readable(clock, with_date=True)}".strip(" ·") for time, clock in ends)
    scale = "".join(f"<span>{label}</span>" for label in labels)
    return (
        f'<div class="overview"><svg viewBox="0 0 {length} 3" preserveAspectRatio="none" aria-hidden="true">{shapes}'
        f'</svg><p class="muted">{scale}</p></div>'
    )
