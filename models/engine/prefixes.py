"""Shares the planned KV memory among sequences, and keeps finished ones for whoever begins the same way.

It counts tokens, and knows nothing of tensors.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.int64]  # one for each token; features have one that comes from their content


@dataclass(eq=False)
class Slot:
    cache: Any  # has length, capacity, resize, fill_from and free
    keys: Keys  # good up to the cache's length

    def shared_with(self, keys: Keys) -> int:
        length = min(self.cache.length, len(keys))
        differences = np.flatnonzero(self.keys[:length] != keys[:length])
        return int(differences[0] if len(differences) else length)


class Prefixes:
    def __init__(self, tokens: int, new_cache: Callable[[], Any], reusable: bool = True) -> None:
        self.tokens, self._new_cache, self.reusable = tokens, new_cache, reusable
        self.busy: list[Slot] = []
        self.idle: list[Slot] = []  # the least recently used first

    def _free(self) -> int:
        return self.tokens - sum(slot.cache.capacity for slot in self.busy + self.idle)

    def can_take(self, tokens: int) -> bool:
        return sum(slot.cache.capacity for slot in self.busy) + tokens <= self.tokens

    def take(self, keys: Keys, known: int, capacity: int) -> Slot:
        """A slot that already holds as many as any does of the first `known` tokens, except the last of them."""
        wanted = keys[: known - 1 if self.reusable else 0]  # the last must run, for its logits
        donor = max([*self.busy, *self.idle][::-1], key=lambda slot: slot.shared_with(wanted), default=None)
        shared = donor.shared_with(wanted) if donor else 0
        if donor in self.idle and shared and self._better_taken_over(donor, shared, capacity):
            self.idle.remove(donor)
            self.busy.append(donor)
            donor.keys, donor.cache.length = keys, shared
            self.grow(donor, capacity)
            return donor
        self._make_room(capacity, spare=donor if shared else None)
        self.busy.append(slot := Slot(self._new_cache(), keys))
        with self._dropping_on_failure(slot):
            slot.cache.fill_from(donor and donor.cache, shared, capacity)
        return slot

    def _better_taken_over(self, donor: Slot, shared: int, capacity: int) -> bool:
        """Than copied from: when nothing of it is lost, or when little is and a copy would push others out."""
        return (
            shared == donor.cache.length
            or (2 * shared >= donor.cache.length and self._free() < capacity)
            or not self.can_take(capacity + donor.cache.capacity)
        )

    def grow(self, slot: Slot, capacity: int) -> None:
        self._make_room(capacity - slot.cache.capacity)
        with self._dropping_on_failure(slot):
            slot.cache.resize(capacity)

    def release(self, slot: Slot, keep: bool = True) -> None:
        if slot in self.busy:
            self.busy.remove(slot)
            if keep and self.reusable and slot.cache.length:
                self.idle.append(slot)
            else:
                slot.cache.free()

    def clear(self) -> None:
        self._make_room(self.tokens + 1)

    def _make_room(self, tokens: int, spare: Slot | None = None) -> None:
        for slot in list(self.idle):
            if self._free() < tokens and slot is not spare:
                self.idle.remove(slot)
                slot.cache.free()

    @contextlib.contextmanager
    def _dropping_on_failure(self, slot: Slot) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.release(slot, keep=False)
            raise
