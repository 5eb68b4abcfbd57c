"""What is typed in a tab, and how stored files go back into its box."""

import re
from pathlib import Path

from pydantic import BaseModel, FiniteFloat, PositiveInt

from models.conversation import Crop
from models.errors import UserError
from models.tasks.timeline import Timeline
from models.utils.pages import parse_pages
from models.utils.units import format_time, parse_time
from webapp.conversation import File, StoredScan


class Span(BaseModel):
    """What From and To hold: a time range in seconds, which for a document is its first and last page."""

    start: float | None = None
    end: float | None = None
    pages: str = ""  # in their place, what can only be pages, such as 1,3,7-

    def __bool__(self) -> bool:
        return self.start is not None or self.end is not None or bool(self.pages)

    @property
    def times(self) -> dict[str, float | None]:
        return {"start": self.start, "end": self.end}

    def page_range(self) -> str:
        first, last = ("" if number is None else f"{number:.10g}" for number in (self.start, self.end))
        try:
            return self.pages or parse_pages(f"{first}-{last}")
        except ValueError as error:
            raise UserError("{cause}.", cause=error) from None

    @classmethod
    def of_pages(cls, pages: str) -> "Span":
        if found := re.fullmatch(r"(\d*)-(\d*)", pages):
            return cls(start=int(found[1]) if found[1] else None, end=int(found[2]) if found[2] else None)
        return cls(pages=pages)


def typed_span(start: str, end: str) -> Span:
    try:
        first, last = (parse_time(text) if text.strip() else None for text in (start, end))
    except ValueError as error:
        raise UserError("{cause}.", cause=error) from None
    return Span(start=first, end=last)


class DraftFile(BaseModel):
    path: Path = Path()  # an upload, or one of the owner's own attachments
    url: str = ""  # in place of `path`: a file or a folder under --media-dir
    name: str
    span: Span = Span()  # its part of a stretch that runs over several files
    crop: Crop | None = None
    time: FiniteFloat | None = None  # of the one frame that is asked about
    page: PositiveInt | None = None  # the one that was chosen in the viewer


class Draft(BaseModel):
    """What is typed in a tab, which is all that a tab holds."""

    text: str = ""
    files: list[DraftFile] = []
    span: Span = Span()


def from_files(folder: Path, files: list[File], text: str = "", focus: list[File] | None = None) -> Draft:
    """A range that all the videos share is the draft's. Otherwise each keeps its own."""
    spans = {(file.start, file.end) for file in files + (focus or []) if file.kind == "video"}
    start, end = next(iter(spans)) if len(spans) == 1 else (None, None)
    drafted = [
        DraftFile(
            path=Path() if file.url else folder / file.id,
            url=file.url or "",
            name=file.name,
            span=Span(start=file.start, end=file.end) if len(spans) > 1 else Span(),
            crop=file.crop,
            time=file.time,
            page=int(file.page_range) if file.crop and file.page_range and file.page_range.isdigit() else None,
        )
        for file in files
    ]
    drafted += [DraftFile(path=folder / file.sidecar, name=file.subtitles) for file in files if file.subtitles]
    pages = next((file.page_range for file in files + (focus or []) if file.page_range), "")
    return Draft(text=text, files=drafted, span=Span(start=start, end=end) or Span.of_pages(pages))


def from_stretch(folder: Path, scan: StoredScan, timeline: Timeline, span: Span, text: str = "") -> Draft:
    """The files that hold a stretch of a scan's timeline, each with its part of it."""
    start, end = span.start or 0.0, timeline.duration if span.end is None else span.end
    files = []
    for one in timeline.files:
        first, last = round(max(start, one.start) - one.start, 3), round(min(end, one.end) - one.start, 3)
        if last > first:
            files.append(
                scan.files[one.index].model_copy(update={"start": first, "end": last, "crop": scan.options.crop})
            )
    if not files:
        raise UserError(
            "The time range holds nothing of the scan, which is {duration} long.",
            duration=format_time(timeline.duration),
        )
    return from_files(folder, files, text)
