"""What is typed in a tab, and how stored files go back into its message box."""

from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from models.conversation import Attachment
from models.errors import UserError
from models.media.footage.recordings import check_clock
from models.media.footage.time_range import Bound, TimeRange, divide
from models.selection import Selection
from models.speech.files import is_subtitles
from models.tasks.scan.timeline import Timeline
from models.utils.pages import parse_pages
from webapp.store.conversation import Entry, File, StoredScan
from webapp.store.notes import StoredNotes


class DraftFile(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    path: Path = Path()  # an upload, or one of the owner's own attachments
    url: str = ""  # in place of `path`: a file or a folder under --media-dir
    name: str
    selection: Selection = Field(default_factory=Selection)

    def as_attachment(self, content: Path) -> Attachment:
        """The pages and the clock are as they were typed, so they are checked here."""
        if self.selection.clock:
            check_clock(self.selection.clock)
        return Attachment(content, self.name, self.selection).select(pages=checked_pages(self.selection.pages))


class RangeFields(BaseModel):
    """From, To and Pages, as they are typed. They become the selections of the files that a question is about."""

    model_config = ConfigDict(str_strip_whitespace=True)

    start: str = ""
    end: str = ""
    pages: str = ""

    def __bool__(self) -> bool:
        return bool(self.start or self.end or self.pages)

    @property
    def times(self) -> TimeRange:
        return TimeRange.parse(self.start, self.end)

    @property
    def may_be_pages(self) -> bool:
        return not self.pages and (self.start + self.end).isdecimal()

    def as_pages(self) -> "RangeFields":
        """Where the question is about a document and no video, From and To are its first and last page."""
        return RangeFields(pages=f"{self.start}-{self.end}" if self.end else self.start)


class Draft(BaseModel):
    """What is typed in a tab, which is all that a tab holds."""

    text: str = ""
    files: list[DraftFile] = []
    range: RangeFields = RangeFields()
    notes: StoredNotes = []  # on how a scan's range was read


def checked_pages(typed: str) -> str:
    try:
        return parse_pages(typed) if typed.strip() else ""
    except ValueError as error:
        raise UserError("{cause}.", cause=error) from None


def from_file(folder: Path, file: File) -> DraftFile:
    """A time of day that the user gave, or that followed from one, goes with the file."""
    clock = file.clock if file.clock_source in ("user", "shifted", "previous") else ""
    path = Path() if file.url else folder / file.id
    return DraftFile(path=path, url=file.url or "", name=file.name, selection=replace(file.selection, clock=clock))


def from_files(folder: Path, files: list[File]) -> list[DraftFile]:
    """Drafts files, with their subtitles. A clock that only followed from an earlier file's will follow again."""
    drafted = [from_file(folder, file) for file in files]
    for one, file in zip(drafted, files, strict=True):
        if file.clock_source != "user":
            one.selection = replace(one.selection, clock="")
    return drafted + [DraftFile(path=folder / file.sidecar, name=file.subtitles) for file in files if file.subtitles]


def from_question(folder: Path, question: Entry) -> Draft:
    """A range that was typed goes back into its fields, and any other stays with its file."""
    files, (start, end) = from_files(folder, question.files), question.time_range or (None, None)
    if question.time_range:
        for file in files:
            file.selection = replace(file.selection, start=None, end=None, omitted=False)
    pages = next((file.selection.pages for file in question.focus if file.pages), "")
    return Draft(text=question.text, files=files, range=RangeFields(start=_typed(start), end=_typed(end), pages=pages))


def _typed(bound: Bound) -> str:
    return f"{bound:.10g}" if isinstance(bound, float) else bound or ""


def from_segment(folder: Path, scan: StoredScan, timeline: Timeline, times: TimeRange) -> Draft:
    """The files that hold a segment of a scan's timeline, each with its part of it."""
    if not timeline.files:
        raise UserError("The time range holds nothing of the scan, which is {duration} long.", duration="0:00")
    divided, files = divide(timeline.files, *times), []
    for one, part in zip(timeline.files, divided.parts, strict=True):
        if part:
            file = scan.files[one.index].model_copy(update={"clock": one.clock, "clock_source": one.clock_source})
            end = min(part[1] or one.duration, one.duration)
            file.select(start=part[0] or 0.0, end=end, crop=scan.options.crop or file.selection.crop, track=one.track)
            files.append(from_file(folder, file))
    return Draft(files=files, notes=divided.notes)


def split_subtitles(files: list[DraftFile]) -> tuple[list[DraftFile], list[DraftFile]]:
    """Separates the pictures and videos from the subtitle files that were uploaded with them."""
    subtitles = [file for file in files if not file.url and is_subtitles(file.name)]
    return [file for file in files if file not in subtitles], subtitles
