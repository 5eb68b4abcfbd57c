"""cachetools' LRU cache, with a lock, and with each value's size given beside it."""

import contextlib
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import cachetools

Value = TypeVar("Value")


class Lru(Generic[Value]):
    def __init__(self, capacity: int) -> None:
        self._items = cachetools.LRUCache[Hashable, tuple[Value, int]](capacity, getsizeof=lambda item: item[1])
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            return self._items.get(key, (None, 0))[0]

    def put(self, key: Hashable, value: Value, size: int = 1) -> None:
        with self._lock, contextlib.suppress(ValueError):  # a value that is larger than the whole cache is not kept
            self._items[key] = value, size

    def make_room(self, size: int, may_go: Callable[[Value], bool]) -> bool:
        """Drops as few as it can of the values that may go, the oldest first. Drops none if that would not suffice."""
        with self._lock:
            lacking = self._items.currsize + size - self._items.maxsize
            sizes = (
                {key: own for key, (value, own) in list(self._items.items()) if may_go(value)} if lacking > 0 else {}
            )
            if sum(sizes.values()) < lacking:
                return False
            for key, own in sizes.items():
                if lacking > 0:
                    del self._items[key]
                    lacking -= own
            return True

    def discard(self, is_unwanted: Callable[[Value], bool]) -> None:
        with self._lock:
            for key in [key for key, (value, _) in list(self._items.items()) if is_unwanted(value)]:
                del self._items[key]
