"""What static/timeline.js is told of a scan, and the message that stands for one."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field

from models.media.footage.coverage import Coverage
from models.media.footage.recordings import earliest, say_clock
from models.media.footage.time_range import format_bound
from models.notes import Text
from models.tasks.pace import TaskProgress
from models.tasks.scan.timeline import ScanOptions
from models.utils.time_of_day import as_iso, readable
from webapp.http.language import Translator
from webapp.page import markdown
from webapp.page.html import Templates
from webapp.scans.scans import Scans, scan_in
from webapp.store.conversation import stale

NAMES_SHOWN = 3
ICONS = {"folder": "folder", "video": "clip", "image": "frame"}  # by the kind of an item in the picker


class ScanPoll(BaseModel):
    """What a tab has of a scan already."""

    conversation: str = Field(pattern=r"^[0-9a-f]{1,32}$")
    scan: str = Field(pattern=r"^[0-9a-f]{1,32}$")
    revision: str = ""
    windows: int = Field(0, ge=0)
    versions: dict[str, str] = {}  # of the files, the matches and the transcript


@dataclass(frozen=True)
class ScanView:
    scans: Scans
    view: Templates

    def poll(self, owner: str, had: ScanPoll) -> dict[str, Any]:
        """Gives only what the tab lacks, so that polling a long scan costs no more than polling a short one."""
        where, history = (owner, had.conversation, had.scan), self.scans.state.store(owner).history
        if history.updated(owner, had.conversation) is None:
            raise stale()
        job = self.scans.find(*where)
        snapshot = self.scans.snapshot(*where)
        store = self.scans.store(*where)
        timeline, known = snapshot.timeline, had.windows if had.revision == snapshot.revision else 0
        first = timeline.files[earliest(timeline.files)] if timeline.files else None
        step = job and (TaskProgress(job.unsaved) if job.unsaved else job.progress)
        starts = self.view.t(say_clock(first.clock, first.clock_source)) if first and first.clock else ""
        news: dict[str, Any] = {
            "revision": snapshot.revision,
            "running": bool(job),
            "duration": timeline.duration,
            "windows": [
                {"start": w.start, "end": w.end, "still": w.still, "text": w.text}
                | ({"picture": store.thumbnail(w)} if w.timestamps else {})
                for w in timeline.windows[known:]
            ],
            "summary": markdown.render(timeline.summary),
            "absent": self.view.t(timeline.no_match),
            "below": self.view["findings"].scan_footer(had.scan, timeline, starts, first),
            "progress": self.view["common"].step(step.text, step.done, step.total) if step else "",
            "versions": {},
        }
        for name in ("files", "matches", "transcript"):
            items = tuple(sorted(getattr(timeline, name), key=lambda item: item.start))
            news["versions"][name] = version = str(hash(items))
            if had.versions.get(name) != version:
                news[name] = [dict(vars(item)) for item in items]
        if "matches" in news:
            pictures = {match.start: store.thumbnail(match) for match in timeline.matches if match.best is not None}
            news["matches"] = [match | {"picture": pictures.get(match["start"])} for match in news["matches"]]
        if news.get("files") and (stored := history.load(owner, had.conversation)):
            files = scan_in(stored.entry(had.scan)).files
            for recording, place in zip(news["files"], timeline.coverage.places, strict=True):
                recording |= {"id": files[recording["index"]].id, "place": place}
            news["axis"] = _axis(timeline.coverage)
        return news


def _axis(coverage: Coverage) -> dict[str, Any]:
    """The clock that the lanes share. Places on it are seconds."""
    gaps = [
        {
            "camera": gap.camera,
            "start": coverage.place_of(gap.start),
            "end": coverage.place_of(gap.end),
            "when": " – ".join(readable(as_iso(moment), with_date=True) for moment in (gap.start, gap.end)),
        }
        for gap in coverage.gaps
    ]
    fields = {"length": coverage.length, "clock": coverage.clock_at(0), "hasDates": coverage.needs_dates}
    return fields | {"cameras": coverage.cameras, "gaps": gaps, "breaks": sorted(coverage.breaks)}


def request_text(t: Translator, names: list[str], options: ScanOptions) -> str:
    """The message that stands for a scan in its conversation."""
    what = ", ".join(names[:NAMES_SHOWN])
    if len(names) > NAMES_SHOWN:
        what = t("{names} and {count:,} more", names=what, count=len(names) - NAMES_SHOWN)
    if options.start or options.end:
        what += f" ({format_bound(options.start or 0)} – {format_bound(options.end)})"
    if options.camera:
        what += " · " + ", ".join(options.camera)
    if options.crop:
        what += " · " + t("part {crop}", crop=str(options.crop))
    request = t("Scan {files}", files=what)
    if options.find:
        request = t("Scan {files} for: {thing}", files=what, thing=options.find)
    return f"{request}\n{options.prompt}".strip()


def script_markup(view: Templates) -> dict[str, str]:
    """The markup of which the scripts for scans, searches and the viewer make copies."""
    return {
        "saving": view["common"].step(Text("Making the file")),
        "findings": view["findings"].scan_findings(),
        "result": view["findings"].search_result(),
        "preparing": view["common"].step(Text("Converting the video for this browser")),
        "playerBar": view["findings"].player_bar(),
        "row": view["findings"].row(),
        **{f"{kind}Icon": view["common"].icon(name) for kind, name in ICONS.items()},
        "lane": view["findings"].lane(),
    }


def script_words(view: Templates) -> dict[str, str]:
    t = view.t
    return {
        "noVideo": t("Attach a video first. A scan watches all of it, and makes a timeline."),
        "scanLasts": t("It goes on if you close this tab."),
        "scanEnds": t("Nothing is saved here, so keep this tab open, and download the result."),
        "askAbout": t("Ask about {time}"),
        "still": t("No change"),
        "change": t("Something changes"),
        "checking": t("Checking…"),
        "unchecked": t("Not checked"),
        "confirmed": t("Confirmed"),
        "rejected": t("Rejected"),
        "gap": t("Not recorded"),
        "unwatched": t("Could not be watched"),
        "match": t("In view"),
        "unplayable": t("This browser cannot play the file. The model can still see it."),
        "allFolders": t("All folders"),
        "nothingHere": t("There are no videos or pictures here."),
        "selected": t("{count} selected"),
        "scanSelected": t("Scan"),
        "scanFolder": t("Scan this folder"),
        "more": t("{names} and {count} more"),
    }
