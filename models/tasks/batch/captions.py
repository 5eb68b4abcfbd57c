"""`NAME.txt` beside each file, as training tools read captions. One that the user has written is never replaced."""

import contextlib
import os
import secrets
from pathlib import Path

from ...utils.i18n import Text
from .inputs import Item, encodable


class Captions:
    def __init__(self, items: list[Item]) -> None:
        self.written = self.kept = self.failed = 0
        # Of `a.jpg` and `a.png`, the first in order has `a.txt`, whichever is answered first.
        self._owners = {_caption_of(item): item for item in reversed(items)}

    def withdraw(self, item: Item, text: str) -> None:
        """Removes the caption that was written from an answer which no longer holds."""
        with contextlib.suppress(OSError):
            if (path := Path(_caption_of(item))).read_bytes() == text.encode(errors="replace"):
                path.unlink()

    def write(self, item: Item, text: str) -> list[str]:
        """Returns the notes for the item's row."""
        path = Path(_caption_of(item))
        name = encodable(path.name)
        if (owner := self._owners[str(path)]) != item:
            other = encodable(os.path.basename(owner.file))
            return [Text("No caption was written, since '{name}' belongs to '{other}'.", name=name, other=other)]
        if not text.strip():
            return [Text("No caption was written, since the answer is empty.")]
        try:
            _create(path, text)
            self.written += 1
        except FileExistsError:
            self.kept += 1
        except OSError as error:
            self.failed += 1
            return [Text("'{name}' cannot be written: {cause}.", name=name, cause=error.strerror)]
        return []


def _caption_of(item: Item) -> str:
    return os.path.splitext(item.file)[0] + ".txt"


def _create(path: Path, text: str) -> None:
    """Whole or not at all, since half a caption would stay for good."""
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
