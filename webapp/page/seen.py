"""What a model was given for one answer, file by file. `files` are those of the conversation, in order."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from models.conversation import Shown, Spoken
from models.selection import Selection
from webapp.store.conversation import Entry, File, Strip


class ShownPage(NamedTuple):
    shown: Shown
    selection: Selection  # that page alone, with any crop


def with_frames(entry: Entry, path: list[Entry], files: list[File]) -> list[File]:
    """The files that an answer's request had, which after a scan end with some of its frames."""
    if not entry.frames:
        return files
    earlier = itertools.takewhile(lambda one: one is not entry, path)
    return [*(file for one in earlier for file in one.files), *entry.frames]


def frames(entry: Entry, files: list[File]) -> list[File]:
    """Gives the frames of a scan that the model was shown. `files` are from `with_frames`."""
    first = len(files) - len(entry.frames)
    return [files[shown.index] for shown in (entry.reply.media if entry.reply else []) if shown.index >= first]


def strips(entry: Entry, files: list[File]) -> list[tuple[Strip, File]]:
    return [(strip, file) for strip in entry.strips for file in files if file.id == strip.file]


def pages(entry: Entry, files: list[File]) -> Iterator[tuple[File, list[ShownPage]]]:
    of_documents = (shown for shown in (entry.reply.media if entry.reply else []) if shown.page)
    for index, group in itertools.groupby(of_documents, lambda shown: shown.index):
        crop = files[index].selection.crop
        yield files[index], [ShownPage(shown, Selection(pages=str(shown.page), crop=crop)) for shown in group]


def transcripts(entry: Entry, files: list[File]) -> Iterator[tuple[File, list[Spoken]]]:
    for index, cues in itertools.groupby(entry.reply.transcript if entry.reply else [], lambda cue: cue.index):
        yield files[index], list(cues)
