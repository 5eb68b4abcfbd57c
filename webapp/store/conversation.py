"""A conversation as it is stored: a tree of messages, in which siblings are versions of one another."""

import secrets
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PlainSerializer

from models.errors import UserError
from models.media.footage.recordings import ClockSource
from models.media.footage.time_range import Bound
from models.results import Kind, Reply, optional
from models.selection import Selection
from models.settings import Generation
from models.tasks.scan.timeline import ScanOptions
from webapp.store.notes import StoredNotes, StoredText

STORED_IF_ANY = ("boxes", "run", "transcript", "drafted_tokens", "accepted_tokens")  # of a reply
TITLE_LENGTH = 60


def not_stored(reply: Reply) -> set[str]:
    return {"reasoning", "logprobs", *(name for name in STORED_IF_ANY if not getattr(reply, name))}


def _stored(reply: Reply) -> dict[str, Any]:
    """Gives a reply as it is stored. The originals' sizes are kept only to draw boxes by."""
    fields = reply.model_dump(mode="json", exclude=not_stored(reply))
    for shown, stored in zip(reply.media, fields["media"], strict=True):
        if shown.page is None:
            del stored["page"]
        if reply.boxes and shown.origin:
            stored["origin"] = asdict(shown.origin)
    return fields


StoredReply = Annotated[Reply, PlainSerializer(_stored)]


def new_id() -> str:
    return secrets.token_hex(16)


def stale() -> UserError:
    return UserError("The conversation was changed in another tab, so nothing was done. It is up to date now.")


class File(BaseModel):
    id: str  # its name in the conversation's folder
    name: str
    kind: Kind
    selection: Selection = Field(default_factory=Selection)
    pages: int | None = None  # how many, if it is a document
    url: str | None = None  # of a file under --media-dir, which is used where it is
    subtitles: str | None = None  # the name of the subtitle file that was uploaded with it
    draft_path: Path | None = Field(default=None, exclude=True)  # where its content is while it has not been sent

    # A video's place among those of its message, as `lay_out` gives it.
    offset: float = 0.0
    duration: float = 0.0
    clock: str = ""  # the time of day of its first frame, whether typed or found
    clock_source: ClockSource = ""
    camera: str = ""  # of a scan's frame

    def select(self, **changes: Any) -> None:
        self.selection = replace(self.selection, **changes)

    @property
    def sidecar(self) -> str:
        """The name of that file in the conversation's folder. Its content tells its format."""
        return f"{self.id}.srt"


class Strip(BaseModel):
    """Some of the frames that a model saw of a video, side by side in one picture."""

    file: str
    picture: str
    times: list[float]
    total: int


class Choice(BaseModel):
    """A conversation's models, each by the key of its offer."""

    model: str = Field(default="", max_length=4096)
    compared: str | None = Field(default=None, max_length=4096)  # another that answers each question beside it


class StoredScan(BaseModel):
    """What a scan was asked, and how it stands. What it has found is in files of its own: see scans/store.py."""

    files: list[File]
    options: ScanOptions
    generation: Generation
    state: Literal["running", "stopped", "failed", "finished"] = "running"
    given: list[str] = []  # the settings of `generation` that the user set, even if to their defaults
    notes: StoredNotes = []  # on what the chosen folders hold besides the files
    model: str = optional("")  # the key of its offer

    @property
    def asked_generation(self) -> Generation:
        values = self.generation.model_dump(exclude_defaults=True) | self.generation.model_dump(include={*self.given})
        return Generation.parse(values)


class Entry(BaseModel):
    id: str = Field(default_factory=new_id)
    parent: str = ""  # the message before it, if there is one
    role: Literal["user", "assistant"]
    text: str

    # A question's.
    files: list[File] = []
    focus: list[File] = []  # earlier videos or documents, with the selection that holds for this question alone
    time_range: tuple[Bound, Bound] | None = None  # as it was typed
    range_notes: StoredNotes | None = None  # how that was read, and what it misses
    choice: Choice = optional(Choice())  # which holds from this question on

    # An answer's.
    reasoning: str = ""  # shown and exported, but never sent to a model
    reply: StoredReply | None = None
    notes: StoredNotes = []  # the reply's, with their templates
    strips: list[Strip] = []
    frames: list[File] = []  # frames or pages that went with the question, after all the conversation's own files
    error: StoredText | None = None  # what ended it
    scan: StoredScan | None = None  # where the answer is a scan; `text` is then its summary
    model: str = optional("")  # its name, if several were on offer
    beside: str = optional("")  # another version, to the right of which this one is shown


class Conversation(BaseModel):
    id: str = Field(default_factory=new_id)
    owner: str
    title: str = ""
    entries: list[Entry] = []  # every version, the oldest first
    head: str = ""  # the last message of the versions on show
    updated: float = 0.0

    def entry(self, entry_id: str) -> Entry:
        if found := next((entry for entry in self.entries if entry.id == entry_id), None):
            return found
        raise stale()

    def path(self, last: str | None = None) -> list[Entry]:
        """The messages on show, or those that lead up to another one."""
        by_id, path = {entry.id: entry for entry in self.entries}, []
        entry = by_id.get(self.head if last is None else last)
        while entry:
            path.append(entry)
            entry = by_id.get(entry.parent)
        return path[::-1]

    @property
    def last_question(self) -> Entry | None:
        return next((entry for entry in reversed(self.path()) if entry.role == "user"), None)

    def pair(self, entry: Entry) -> tuple[Entry, Entry] | None:
        """Gives the two versions that are shown side by side, if this is one of them."""
        for other in reversed(self.entries):
            if other.id == entry.beside:
                return other, entry
            if other.beside == entry.id:
                return entry, other
        return None

    def toggle_pair(self, entry: Entry) -> None:
        """Shows a version beside its neighbour, or alone again."""
        versions = [one for one in self.entries if (one.parent, one.role) == (entry.parent, "assistant")]
        was_paired = self.pair(entry)
        for version in versions:
            version.beside = ""
        if not was_paired and entry in versions and len(versions) > 1:
            place = max(versions.index(entry), 1)
            versions[place].beside = versions[place - 1].id

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)
        self.head = entry.id
        opening = " ".join(entry.text.split()) or ", ".join(file.name for file in entry.files)
        self.title = self.title or opening[:TITLE_LENGTH]

    def show(self, entry_id: str) -> None:
        """Puts a version on show, with the newest of what follows it."""
        newest_child = {entry.parent: entry.id for entry in self.entries}
        self.head = entry_id
        while self.head in newest_child:
            self.head = newest_child[self.head]

    def remove(self, entry: Entry) -> set[str]:
        """Removes an entry, with all that follows it. Returns the ids of the files that nothing has any more."""
        before, gone = self._file_ids(), {entry.id}
        for other in self.entries:
            if other.parent in gone:
                gone.add(other.id)
        self.entries = [other for other in self.entries if other.id not in gone]
        self.show(entry.parent)
        return before - self._file_ids()

    def _file_ids(self) -> set[str]:
        """A scan's timeline and thumbnails are named by its entry's id."""
        return {*self.files(), *(entry.id for entry in self.entries if entry.scan)}

    def files(self) -> dict[str, File]:
        """Gives the files that are attached or scanned in any version, by id."""
        scanned = [file for entry in self.entries if entry.scan for file in entry.scan.files]
        return {file.id: file for file in scanned + [file for entry in self.entries for file in entry.files]}
