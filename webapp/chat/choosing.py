"""Decides what the model is shown of a conversation's files, for its last question. Chips and requests both follow it.

A *part* is a file with a range, a frame, pages or a crop. Where the same file came earlier, as when the viewer made the
part, the message or the scan that brought that file is the part's *origin*. The videos of one origin are one footage.

- A typed range or pages are for the latest footage or document, and a part stands for its origin in that.
- A question that chooses a part is shown nothing else of that file, or of that footage.
- A page or a time that the question names is added, if what was chosen leaves it out.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from models.errors import UserError
from models.media.footage.named_times import NamedTime, named_times
from models.selection import Selection
from models.utils.pages import chosen_pages, format_pages, pages_named
from webapp.media import recordings
from webapp.media.attachments import Attacher
from webapp.scans import context
from webapp.scans.scans import Scans
from webapp.store.conversation import Conversation, Entry, File

Kind = Callable[[File], bool]


def is_footage(file: File) -> bool:
    return file.kind == "video" or file.selection.time is not None


def is_document(file: File) -> bool:
    return bool(file.pages)


def _is_part(file: File) -> bool:
    chosen = file.selection
    return chosen.has_range or chosen.time is not None or bool(chosen.pages or chosen.crop)


def _brought(entry: Entry) -> list[File]:
    return entry.scan.files if entry.scan else entry.files


class Chooser:
    def __init__(self, scans: Scans, stored: Conversation, path: Sequence[Entry]) -> None:
        """`path` has the messages up to the question, which need not have been sent."""
        self.scans = scans
        self.stored = stored
        self.path = path
        self.question = path[-1]
        self.attacher = Attacher(scans.state, stored.owner, stored.id)

    def latest(self, *kinds: Kind) -> Entry | None:
        """Gives the message or the scan that brought the latest file of these kinds."""
        for place, entry in reversed(list(enumerate(self.path))):
            files = [file for file in _brought(entry) if any(is_of_kind(file) for is_of_kind in kinds)]
            if entry.scan and files:
                return entry
            origins = [self._origin(file, place) for file in files]
            new = [file for file, origin in zip(files, origins, strict=True) if not origin]
            if any(file.kind == "video" or file.pages for file in new):
                return entry
            if found := [origin for origin in origins if origin]:
                return found[-1]
        return None

    def _origin(self, file: File, place: int) -> Entry | None:
        """Gives the latest entry before `place` that has all of a part's file, or else the first with any of it."""
        if not _is_part(file):
            return None
        first = None
        for entry in reversed(self.path[:place]):
            copies = [one for one in self.attacher.copies_of(file, _brought(entry)) if one.selection.time is None]
            if copies and (entry.scan or not all(map(_is_part, copies))):
                return entry
            if copies:
                first = entry
        return first

    def in_force(self) -> list[list[File]]:
        """Gives each message's files, with the selections that hold for this question."""
        *earlier, question = self.path
        focus = {file.id: file for file in question.focus}
        parts = [file for file in question.files if _is_part(file)]
        files = [file for entry in earlier for file in entry.files]
        replaced = {copy.id for part in (*parts, *question.focus) for copy in self.attacher.copies_of(part, files)}
        narrowed = [self._origin(part, len(earlier)) for part in parts if is_footage(part)]
        narrowed += [entry for entry in earlier if any(is_footage(one) and one.id in focus for one in entry.files)]
        footage = {entry.id for entry in narrowed if entry}

        def as_shown(file: File, place: int) -> File:
            if file.id in focus:
                return focus[file.id]
            source = (self._origin(file, place) or earlier[place]) if footage and is_footage(file) else None
            if file.id in replaced or (source and source.id in footage):
                return file.model_copy(update={"selection": replace(file.selection, omitted=True)})
            return file

        before = [[as_shown(file, place) for file in entry.files] for place, entry in enumerate(earlier)]
        return [*before, question.files]

    def named(self) -> list[File]:
        """Gives the pages and the frames that the question names, and that its files would not show."""
        shown = [file for files in self.in_force() for file in files if not file.selection.omitted]
        return self._usable([*self._named_pages(shown), *self._named_frames(shown)])

    def extras(self) -> list[File]:
        """Gives all that goes with the question besides the messages' own files."""
        if named := self.named():
            return named
        latest = next((entry for entry in reversed(self.path) if entry.scan or entry.files), None)
        if not (latest and latest.scan) or self.question.focus:
            return []
        timeline = self.scans.snapshot(self.stored.owner, self.stored.id, latest.id).in_order()
        return self._usable(context.choose_frames(timeline, latest.scan, self.question.text, self._most_extras))

    def _named_pages(self, shown: list[File]) -> Iterator[File]:
        source = self.latest(is_document)
        for document in filter(is_document, source.files if source else []):
            count = document.pages or 0
            choices = [one.selection.pages for one in self.attacher.copies_of(document, shown)]
            held = [pages for choice in choices for pages in chosen_pages(choice, count)]
            missing = [page for page in pages_named(self.question.text, count) if not any(page in one for one in held)]
            if missing:
                pages = format_pages(sorted(missing)).replace(" ", "")
                yield document.model_copy(update={"selection": Selection(pages=pages)})

    def _named_frames(self, shown: list[File]) -> Iterator[File]:
        source = self.latest(is_footage)
        if source and source.scan:
            timeline = self.scans.snapshot(self.stored.owner, self.stored.id, source.id).in_order()
            times = named_times(self.question.text, timeline.files)
            unseen = [one for one in times if not self._shows(shown, source.scan.files[one.recording.index], one)]
            yield from context.frames_at(timeline, source.scan, unseen, self._most_extras)
        elif source:
            for one in named_times(self.question.text, recordings.of(source.files)):
                video = source.files[one.recording.index]
                if not self._shows(shown, video, one):
                    frame = Selection(time=round(one.start, 3), track=video.selection.track)
                    yield video.model_copy(update={"kind": "image", "selection": frame})

    def _shows(self, shown: list[File], video: File, time: NamedTime) -> bool:
        for chosen in (copy.selection for copy in self.attacher.copies_of(video, shown)):
            start, end = (chosen.start or 0, chosen.end or math.inf) if chosen.time is None else (chosen.time,) * 2
            if start < time.end and time.start <= end:
                return True
        return False

    @property
    def _most_extras(self) -> int:
        manager = self.scans.state.manager
        backend = manager.backend
        most = context.MOST_FRAMES_ON_CPU if backend and backend.plan and backend.plan.on_cpu else context.MOST_FRAMES
        return max(0, min(most, manager.settings.max_attachments - sum(len(entry.files) for entry in self.path)))

    def _usable(self, files: list[File]) -> list[File]:
        return [file for file in files if self._is_there(file)][: self._most_extras]

    def _is_there(self, file: File) -> bool:
        try:
            return self.scans.state.locate(self.stored.owner, self.stored.id, file).is_file()
        except UserError:
            return False
