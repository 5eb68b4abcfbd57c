"""What is typed in a tab, and how stored files go back into its box."""

import re
from pathlib import Path

from pydantic import BaseModel, FiniteFloat, PositiveInt

from models.conversation import Attachment, Crop
from models.errors import UserError
from models.media.footage.time_range import Bound, read_bound, select
from models.tasks.scan.timeline import Timeline
from models.utils.pages import parse_pages
from models.utils.time_of_day import readable
from webapp.store.conversation import Entry, File, StoredScan, StoredText


class Span(BaseModel):
    """What From and To hold: a time range as `read_bound` gives it, or a document's first and last page."""

    start: Bound = None
    end: Bound = None
    pages: str = ""  # in their place, what can only be pages, such as 1,3,7-

    def __bool__(self) -> bool:
        return self.start is not None or self.end is not None or bool(self.pages)

    @property
    def times(self) -> dict[str, Bound]:
        return {"start": self.start, "end": self.end}

    @property
    def typed(self) -> dict[str, str]:
        """The times, as From and To take them."""
        return {name: f"{time:.10g}" if isinstance(time, float) else time or "" for name, time in self.times.items()}

    def page_range(self) -> str:
        first, last = self.typed.values()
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
        first, last = map(read_bound, (start, end))
    except ValueError as error:
        raise UserError("{cause}.", cause=error) from None
    return Span(start=first, end=last)


class Part(BaseModel):
    """Of one video, in its own seconds."""

    start: float | None = None
    end: float | None = None

    def __bool__(self) -> bool:
        return self.start is not None or self.end is not None


class DraftFile(BaseModel):
    path: Path = Path()  # an upload, or one of the owner's own attachments
    url: str = ""  # in place of `path`: a file or a folder under --media-dir
    name: str
    span: Part = Part()  # its part of a stretch that runs over several files
    clock: str = ""  # the time of day of its first frame, as the user typed it
    crop: Crop | None = None
    time: FiniteFloat | None = None  # of the one frame that is asked about
    page: PositiveInt | None = None  # the one that was chosen in the viewer

    def as_attachment(self, content: Path) -> Attachment:
        start, end, pages = self.span.start, self.span.end, str(self.page or "")
        return Attachment(content, self.name, start, end, pages=pages, crop=self.crop, time=self.time)


class Draft(BaseModel):
    """What is typed in a tab, which is all that a tab holds."""

    text: str = ""
    files: list[DraftFile] = []
    span: Span = Span()
    notes: list[StoredText] = []  # on how a scan's range was read


def from_files(folder: Path, files: list[File], text: str = "", span: Span | None = None) -> Draft:
    """With no `span`, the part of a video that is alone is the draft's range, and several each keep their own."""
    videos = [file for file in files if file.kind == "video"]
    if span is None and len(videos) == 1:
        span = Span(start=videos[0].start, end=videos[0].end)
    drafted = [
        DraftFile(
            path=Path() if file.url else folder / file.id,
            url=file.url or "",
            name=file.name,
            span=Part(start=file.start, end=file.end) if span is None else Part(),
            clock=readable(file.clock or "", with_date=True) if file.clock_source == "user" else "",
            crop=file.crop,
            time=file.time,
            page=int(file.page_range) if file.crop and file.page_range and file.page_range.isdigit() else None,
        )
        for file in files
    ]
    drafted += [DraftFile(path=folder / file.sidecar, name=file.subtitles) for file in files if file.subtitles]
    return Draft(text=text, files=drafted, span=span or Span())


def from_question(folder: Path, question: Entry) -> Draft:
    span = None
    if question.time_range:
        span = Span(start=question.time_range[0], end=question.time_range[1])
    elif videos := [file for file in question.focus if file.kind == "video"]:
        start, end = videos[0].start, videos[0].end  # an earlier version gave each the same part
        span = Span(start=f"each {start or 0:.10g}" if len(videos) > 1 else start, end=end)
    draft = from_files(folder, question.files, question.text, span)
    pages = next((file.page_range for file in question.files + question.focus if file.page_range), "")
    return draft.model_copy(update={"span": draft.span or Span.of_pages(pages)})


def from_stretch(folder: Path, scan: StoredScan, timeline: Timeline, span: Span, text: str = "") -> Draft:
    """The files that hold a stretch of a scan's timeline, each with its part of it and any corrected time of day."""
    if not timeline.files:
        raise UserError("The time range holds nothing of the scan, which is {duration} long.", duration="0:00")
    selection, files = select(timeline.files, span.start, span.end), []
    for one, part in zip(timeline.files, selection.parts, strict=True):
        if part:
            file = scan.files[one.index].model_copy(update={"clock": one.clock, "crop": scan.options.crop})
            file.start, file.end = part[0] or 0.0, min(part[1] or one.duration, one.duration)
            file.clock_source = "user" if one.clock_source in ("user", "shifted", "previous") else None
            files.append(file)
    return from_files(folder, files, text).model_copy(update={"notes": selection.notes})
