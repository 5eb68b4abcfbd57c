"""Writes `NAME.txt` beside each file, as training tools read captions. A user's own is never replaced."""

import contextlib
import os
import secrets
from pathlib import Path

from ...errors import UserError
from ...notes import Note
from ..sources import Sources, encodable
from .item import Item
from .results import CaptionCounts


class Captions:
    def __init__(self, sources: Sources) -> None:
        self.counts = CaptionCounts()
        self._sources = sources
        self._owners: dict[str, tuple[str, str]] = {}  # by caption: the key and the file of the item that it is for

    def add(self, item: Item) -> None:
        """`a.txt` belongs to the first of `a.jpg` and `a.png` in order, whichever is answered first."""
        if any(map(self._sources.is_kept, item.files[:1])):
            raise UserError("A Pillow image has no path for `captions` to go by. Save it as a file first.")
        self._owners.setdefault(_caption_of(item), (item.key, item.file))

    def withdraw(self, item: Item, text: str) -> None:
        """Removes the caption that was written from an answer which no longer holds."""
        with contextlib.suppress(OSError):
            if (path := Path(_caption_of(item))).read_bytes() == text.encode(errors="replace"):
                path.unlink()

    def write(self, item: Item, text: str) -> Note | None:
        """Returns the note for the item's row, if it gets no caption."""
        if not item.files:
            return Note("No caption was written, since the item has no file.", "no_caption")
        path = Path(_caption_of(item))
        name = encodable(path.name)
        owner_key, owner_file = self._owners[_caption_of(item)]
        if owner_key != item.key:
            other = encodable(os.path.basename(owner_file))
            return Note(
                "No caption was written, since '{name}' belongs to '{other}'.", "no_caption", name=name, other=other
            )
        if not text.strip():
            return Note("No caption was written, since the answer is empty.", "no_caption")
        try:
            _create(path, text)
            self.counts.written += 1
        except FileExistsError:
            self.counts.kept += 1
        except OSError as error:
            self.counts.failed += 1
            return Note("'{name}' cannot be written: {cause}.", "no_caption", name=name, cause=error.strerror)
        return None


def _caption_of(item: Item) -> str:
    return os.path.splitext(item.file)[0] + ".txt"


def _create(path: Path, text: str) -> None:
    """Writes a caption whole or not at all, since half a caption would stay for good."""
    if os.path.lexists(path):
        raise FileExistsError
    unfinished = path.with_name(f".caption-{secrets.token_hex(4)}")
    try:
        unfinished.write_bytes(text.encode(errors="replace"))
        try:
            os.link(unfinished, path)
        except FileExistsError:
            raise
        except OSError:  # memory cards have no hard links
            unfinished.rename(path)
    finally:
        with contextlib.suppress(OSError):
            unfinished.unlink()
