"""A scan on the page: the frame that static/timeline.js fills, what that script asks for, and the dialogs."""

from dataclasses import dataclass
from html import escape
from typing import Any

from pydantic import BaseModel, Field

from models.media.footage.recordings import say_clock
from models.media.footage.time_range import format_bound
from models.tasks.scan.timeline import ScanOptions
from webapp.http.language import Translator
from webapp.page import markdown, run
from webapp.page.conversation_view import ConversationView
from webapp.scans.scans import Scans, scan_in
from webapp.store.conversation import stale

NAMES_SHOWN = 3


class ScanLook(BaseModel):
    """What a tab has of a scan already."""

    conversation: str = Field(pattern=r"^[0-9a-f]{1,32}$")
    scan: str = Field(pattern=r"^[0-9a-f]{1,32}$")
    revision: str = ""
    windows: int = Field(0, ge=0)
    versions: dict[str, str] = {}  # of the files, the matches and the transcript


@dataclass(frozen=True)
class ScanView:
    scans: Scans
    view: ConversationView

    def look(self, owner: str, had: ScanLook) -> dict[str, Any]:
        """Only what the tab lacks, so that a look at a long scan is as small as one at a short scan."""
        where, history = (owner, had.conversation, had.scan), self.scans.state.store(owner).history
        if history.updated(owner, had.conversation) is None:
            raise stale()
        scanning, snapshot, store = self.scans.running(*where), self.scans.snapshot(*where), self.scans.store(*where)
        timeline, known = snapshot.timeline, had.windows if had.revision == snapshot.revision else 0
        seen: dict[str, Any] = {
            "revision": snapshot.revision,
            "running": bool(scanning),
            "duration": timeline.duration,
            "windows": [
                {"start": w.start, "end": w.end, "still": w.still, "text": w.text}
                | ({"picture": store.thumbnail(w)} if w.timestamps else {})
                for w in timeline.windows[known:]
            ],
            "summary": markdown.render(timeline.summary),
            "notes": self.view.notes([*timeline.notes]) + run.as_html(timeline.run, self.view.t),
            "progress": "",
            "versions": {},
        }
        if first := next(iter(timeline.files), None):
            seen["starts"] = first.clock and self.view.t(say_clock(first.clock, first.clock_source))
        if progress := scanning and scanning.progress:
            amount = f'value="{progress.done}" max="{progress.total}"' if progress.total else ""
            seen["progress"] = self.view.step(progress.text, amount)
        for name in ("files", "matches", "transcript"):
            items = tuple(getattr(timeline, name))
            seen["versions"][name] = version = str(hash(items))
            if had.versions.get(name) != version:
                seen[name] = [dict(vars(item)) for item in items]
        if seen.get("files") and (stored := history.load(owner, had.conversation)):
            files = scan_in(stored.entry(had.scan)).files
            for recording in seen["files"]:
                recording["id"] = files[recording["index"]].id
        return seen


def request_text(t: Translator, names: list[str], options: ScanOptions) -> str:
    """The message that stands for a scan in its conversation."""
    what = ", ".join(names[:NAMES_SHOWN])
    if len(names) > NAMES_SHOWN:
        what = t("{names} and {count:,} more", names=what, count=len(names) - NAMES_SHOWN)
    if options.start or options.end:
        what += f" ({format_bound(options.start or 0)} – {format_bound(options.end)})"
    if options.crop:
        what += " · " + t("part {crop}", crop=str(options.crop))
    request = t("Scan {files}", files=what)
    if options.find:
        request = t("Scan {files} for: {thing}", files=what, thing=options.find)
    return f"{request}\n{options.prompt}".strip()


def words(t: Translator) -> dict[str, str]:
    """For the scripts, which fill in the braces."""
    return {
        "noVideo": t("Attach a video first. A scan watches all of it, however long, and makes a timeline."),
        "playFrom": t("Play from {time}"),
        "ask": t("Ask"),
        "askAbout": t("Ask about {time}"),
        "still": t("No change"),
        "change": t("Something changes"),
        "match": t("In view"),
        "noMatch": t("It was not found."),
        "timeline": t("Timeline"),
        "matches": t("Matches"),
        "transcript": t("ConversationView"),
        "unplayable": t("This browser cannot play the file. The model can still see it."),
        "allFolders": t("All folders"),
        "nothingHere": t("There are no videos or pictures here."),
        "selected": t("{count} selected"),
        "scanSelected": t("Scan"),
        "scanFolder": t("Scan this folder"),
        "more": t("{names} and {count} more"),
    }


def tools(t: Translator, has_media: bool) -> str:
    """The buttons under the box, with the dialogs that they open."""
    browse = f'<button data-tool="browse">{t("Server files")}</button>'
    return (
        f'<div class="tools"><button data-tool="scan">{t("Scan")}</button>{browse * has_media}</div>'
        f"{_scan_dialog(t)}{_picker(t) * has_media}"
    )


def _scan_dialog(t: Translator) -> str:
    def field(name: str, label: str, example: str) -> str:
        return f'<label>{label}<input name="{name}" placeholder="{escape(example)}" autocomplete="off"></label>'

    about = t("A scan watches all of the footage and makes a timeline. It goes on if you close this tab.")
    return f"""<dialog id="scan-dialog" aria-label="{t("Scan")}"><form>
<h2>{t("Scan")}</h2><p class="chosen"></p><p class="hint">{about}</p>
{field("find", t("Thing to find (optional)"), t("a person, a red car"))}
{field("prompt", t("Or what to ask of each part (optional)"), t("What happens?"))}
<div class="pair">{field("start", t("Scan from"), "0:00")}{field("end", t("Scan to"), t("the end"))}</div>
{field("clock", t("Time of day of the first frame (optional)"), "8:20:00")}
<div class="outcome"></div>
<div class="buttons"><button type="button" data-tool="close">{t("Cancel")}</button>
<button class="main">{t("Start the scan")}</button></div>
</form></dialog>"""


def _picker(t: Translator) -> str:
    return f"""<dialog id="picker" aria-label="{t("Server files")}">
<h2>{t("Server files")}</h2><nav class="trail" aria-label="{t("Folders")}"></nav>
<div class="filter"><label><input type="checkbox" name="all"> {t("All")}</label>
<input type="search" name="filter" placeholder="{t("Filter by name")}" aria-label="{t("Filter by name")}"></div>
<ul></ul><div class="outcome"></div>
<div class="buttons"><span class="hint count"></span><button data-tool="close">{t("Cancel")}</button>
<button data-tool="attachPicked">{t("Attach")}</button><button class="main" data-tool="scanPicked"></button></div>
</dialog>"""
