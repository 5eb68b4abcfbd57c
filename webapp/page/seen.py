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
