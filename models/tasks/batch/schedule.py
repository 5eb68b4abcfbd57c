"""The order in which a batch's items are sent."""

import queue
from collections.abc import Iterator

from ...media.kinds import PICTURE_ENDINGS
from ...utils.slots import CancelledError
from .item import Item, digest
from .store import Store

LONG_FILES_AT_ONCE = 2  # among the leads under way. More videos would push each other out of the KV cache
LEAST_SHARED_SYSTEM = 200  # characters. A shorter system prompt is not worth waiting for


class Schedule:
    """Orders the pending items so that the caches serve those that share a file or a system prompt.

    A group's lead goes alone, since requests that begin together would each decode and encode the same file. Once it is
    answered, its followers go before any new group, while what they share is still cached. One thread iterates over the
    schedule, and another reports the ends.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._leads: dict[int, bool] = {}  # those whose followers wait, and whether each has a long file
        self._ended: queue.SimpleQueue[int | None] = queue.SimpleQueue()

    def __iter__(self) -> Iterator[int]:
        for lead, size in self._store.groups():
            is_long = size > 1 and has_long_file(self._store.item(lead))
            while not self._ended.empty() or (is_long and sum(self._leads.values()) >= LONG_FILES_AT_ONCE):
                yield from self._next_followers()
            if size > 1:
                self._leads[lead] = is_long
            yield lead
        while self._leads:
            yield from self._next_followers()

    def _next_followers(self) -> Iterator[int]:
        lead = self._ended.get()
        if lead is None:
            raise CancelledError
        del self._leads[lead]
        return self._store.followers(lead)

    def end(self, place: int) -> None:
        if place in self._leads:
            self._ended.put(place)

    def close(self) -> None:
        self._ended.put(None)


def shared_parts(item: Item, system: str) -> tuple[str | None, str | None]:
    """Returns what stands for an item's first file and for its system prompt, where those are worth sharing."""
    if item.error:
        return None, None
    if item.messages and item.messages[0].role == "system":
        system = item.messages[0].text
    else:
        system = str(item.options.get("system", system))
    chosen = [str(item.options.get(name)) for name in ("start", "end", "pages", "crop")]
    file = digest(str(item.files[0].path), chosen) if item.files else None
    return file, digest(system) if len(system) >= LEAST_SHARED_SYSTEM else None


def has_long_file(item: Item) -> bool:
    return any(file.path.suffix.lower() not in {*PICTURE_ENDINGS, ""} for file in item.files)
