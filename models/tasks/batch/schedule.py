"""The order in which a batch's items are asked, so that the caches serve those that share a file or a system prompt.

A group's first item goes alone, since requests that begin together would each decode and encode the same file. Once it
is answered, the rest go before any new group, while what they share is still cached.
"""

import os
import threading
from collections import deque
from collections.abc import Iterator

from ...media.kinds import PICTURE_ENDINGS
from .item import Item, digest
from .ledger import Ledger

LONG_FILES_AT_ONCE = 2  # groups whose first item is under way. More videos would push each other out of the KV cache
LEAST_SHARED_SYSTEM = 200  # characters. A shorter one is not worth waiting for


def shared_parts(item: Item, system: str) -> tuple[str | None, str | None]:
    """What stands for the beginning of its prompt: up to its first file, and its system prompt alone."""
    own = item.messages[0].text if item.messages and item.messages[0].role == "system" else None
    system = str(item.options.get("system", system) if own is None else own)
    chosen = [str(item.options.get(name)) for name in ("start", "end", "pages", "crop")]
    file = digest(str(item.files[0].path), chosen) if item.files and not item.error else None
    return file, digest(system) if len(system) >= LEAST_SHARED_SYSTEM and not item.error else None


def is_long(item: Item) -> bool:
    return any(os.path.splitext(file.path)[1].lower() not in {*PICTURE_ENDINGS, ""} for file in item.files)


class Schedule:
    """One thread iterates over it for the places of the items, and another reports their ends."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._changed = ledger, threading.Condition()
        self._leading: dict[int, bool] = {}  # the first items that are under way, and whether each has a long file
        self._ready: deque[int] = deque()  # those that have ended
        self._is_closed = False

    def __iter__(self) -> Iterator[int]:
        for group in self._ledger.groups():
            has_long_file = group.size > 1 and is_long(self._ledger.item(group.lead))
            yield from self._followers(LONG_FILES_AT_ONCE - 1 if has_long_file else None)
            if group.size > 1:
                with self._changed:
                    self._leading[group.lead] = has_long_file
            yield group.lead
        yield from self._followers(-1)

    def _followers(self, most_long: int | None) -> Iterator[int]:
        """Those that are ready. It waits until at most so many long files are leading, or with -1 until none leads."""

        def may_go_on() -> bool:
            return most_long is None or not self._leading or sum(self._leading.values()) <= most_long

        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ready or may_go_on() or self._is_closed)
                if not self._ready or self._is_closed:
                    return
                lead = self._ready.popleft()
            yield from self._ledger.followers(lead)

    def ended(self, place: int) -> None:
        with self._changed:
            if self._leading.pop(place, None) is not None:
                self._ready.append(place)
                self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
