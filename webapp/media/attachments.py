"""Turns the files of a message box into the attachments of a conversation."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from models.conversation import Attachment
from models.errors import UserError
from models.media.footage.recordings import lay_out
from models.media.selection import span
from models.media.source import Media
from models.speech.files import named_for
from webapp.media import previews, recordings
from webapp.media.drafts import DraftFile
from webapp.state import AppState
from webapp.store.conversation import File, new_id
from webapp.store.files import not_yours


@dataclass(frozen=True)
class Attacher:
    """Opens and keeps the attachments of one conversation of one owner."""

    state: AppState
    owner: str
    conversation: str = ""

    def content(self, file: DraftFile) -> Path:
        if file.url:
            return self.state.media.find(file.url, file.name)
        owners = (self.state.uploads, self.state.store(self.owner).attachments)
        if not any(one.owns(self.owner, file.path) for one in owners) or not file.path.is_file():
            raise not_yours()
        return file.path

    def check_count(self, files: Sequence[DraftFile]) -> None:
        if (count := len(files)) > (most := self.state.manager.settings.max_attachments):
            raise UserError(
                "The conversation has {count} attachments, and {@max_attachments} is {most}.", count=count, most=most
            )

    def open(self, index: int, file: DraftFile) -> Media:
        """This is where a file that cannot be read, or whose selection holds nothing, is refused."""
        media = self.state.loader.open(
            index, file.as_attachment(self.content(file)), threading.Event(), user=self.owner
        )
        if media.source.kind == "video" and not file.selection.omitted:
            span(media)
        return media

    @staticmethod
    def describe(drafted: Sequence[DraftFile], opened: Sequence[Media]) -> list[File]:
        """Gives the files as a message stores them. `opened` are numbered by their place in it."""
        files = []
        for source, media in zip(drafted, opened, strict=True):
            selection, pages = media.attachment.selection, media.source.page_count or None
            file = File(id=new_id(), name=source.name, kind=media.source.kind, selection=selection, pages=pages)
            file.url = source.url or None
            file.draft_path = None if source.url else source.path
            file.select(time=media.origin.time)
            files.append(file)
        recordings.place(files, lay_out([media for media in opened if media.source.kind == "video"]))
        return files

    @contextlib.contextmanager
    def keeping(
        self, drafted: Sequence[DraftFile], files: list[File], subtitles: Sequence[DraftFile] = ()
    ) -> Iterator[None]:
        """Stores each file with its preview and subtitles, and takes that back if the block fails."""
        stored, where = self.state.store(self.owner).attachments, (self.owner, self.conversation)
        try:
            for source, file in zip(drafted, files, strict=True):
                chosen = Attachment(self.content(source), file.name, file.selection)
                stored.keep(
                    *where, file.id, None if file.url else chosen.path, previews.first(self.state.loader, chosen)
                )
                file.draft_path = None
            for name, path in self.pair_subtitles(files, subtitles).items():
                stored.keep_beside(*where, name, path)
            yield
        except BaseException:
            if files:
                stored.remove(*where, {file.id for file in files})
            raise

    def pair_subtitles(self, files: list[File], subtitles: Sequence[DraftFile]) -> dict[str, Path]:
        return _pair_subtitles(files, {one.name: self.content(one) for one in subtitles})

    def copies_of(self, file: File, among: Sequence[File]) -> list[File]:
        """Gives the files with the same name and content, as when the viewer has attached a part of an earlier one."""
        found = []
        for other in (one for one in among if one.name == file.name):
            with contextlib.suppress(UserError, OSError):  # one that has gone is a copy of nothing
                if other.id == file.id or self._digest(other) == self._digest(file):
                    found.append(other)
        return found

    def _digest(self, file: File) -> str:
        whole = Attachment(self.state.locate(self.owner, self.conversation, file), file.name)
        return self.state.loader.probe(whole, threading.Event(), user=self.owner).version.digest

    def inherit_subtitles(self, files: Sequence[File], earlier: Sequence[File]) -> None:
        """A range of an earlier video comes with the subtitles that were uploaded for it."""
        folder, stored = self.state.folder_of(self.owner, self.conversation), self.state.store(self.owner).attachments
        for file in (one for one in files if one.selection.has_range and not one.subtitles):
            if original := next((one for one in self.copies_of(file, earlier) if one.subtitles), None):
                stored.keep_beside(self.owner, self.conversation, file.sidecar, folder / original.sidecar)
                file.subtitles = original.subtitles


def _pair_subtitles(files: list[File], subtitles: dict[str, Path]) -> dict[str, Path]:
    """Gives each subtitle file its name beside its video. They are paired by name, unless there is one video."""
    videos = [file for file in files if file.kind == "video" and not file.url]
    left = dict(subtitles)
    paired = {}
    for video in sorted(videos, key=lambda video: -len(video.name)):
        names = named_for(video.name, left)
        if not names and len(videos) == 1:
            names = list(left)
        if names:
            video.subtitles = names[0]
            paired[video.sidecar] = left.pop(names[0])
    if left:
        raise UserError(
            "'{name}' goes with no video. Upload each video with one subtitle file, named as the video is.",
            name=next(iter(left)),
        )
    return paired
