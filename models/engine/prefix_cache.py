"""Shares the KV memory among sequences, and keeps finished ones for whoever begins the same way.

It counts tokens, and knows nothing of tensors.
"""

import contextlib
import sys
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..conversation import Sender

Keys = NDArray[np.int64]  # one for each token; features have one that comes from their content
MOST_IDLE = 256  # each new request is compared with every one
ANYONE = Sender()


class Capacity(NamedTuple):
    tokens: int
    sequences: int = sys.maxsize  # a limit only where each has a recurrent state


@dataclass(eq=False)
class Slot:
    cache: Any  # has length, capacity, resumable, fill_from, resize and free
    keys: Keys  # good up to the cache's length
    prompt_length: int
    sender: Sender = ANYONE  # of the latest request that used it

    def shared_with(self, keys: Keys) -> int:
        return shared_length(self.keys[: self.cache.length], keys)


def shared_length(first: Keys, second: Keys) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0] if len(differences) else length)


class PrefixCache:
    """Keeps KV caches for reuse. Only a multiple of `block` tokens of another conversation's is reused."""

    def __init__(self, capacity: Capacity, new_cache: Callable[[], Any], reusable: bool = True, block: int = 1) -> None:
        self.capacity, self._new_cache, self.reusable, self.block = capacity, new_cache, reusable, block
        self.busy: list[Slot] = []
        self.idle: list[Slot] = []  # the least recently used first

    @property
    def held(self) -> Capacity:
        return _taken(self.busy + self.idle)

    def holds_more_than(self, capacity: Capacity) -> bool:
        return not _fits(self.held, 0, 0, capacity)

    def can_allocate(self, tokens: int, sequences: int = 1) -> bool:
        return _fits(_taken(self.busy), tokens, sequences, self.capacity)

    @contextlib.contextmanager
    def sparing_others(self, user: str) -> Iterator[None]:
        """Within this context, other users' idle caches count as busy, so that none of them is evicted."""
        order = list(self.idle)
        others = [slot for slot in order if slot.sender.user != user]
        self.idle = [slot for slot in order if slot.sender.user == user]
        self.busy += others
        try:
            yield
        finally:
            self.busy = [slot for slot in self.busy if slot not in others]
            self.idle = [slot for slot in order if slot in others or slot in self.idle]

    def allocate(self, keys: Keys, num_tokens: int, capacity: int, sender: Sender = ANYONE) -> Slot:
        """A slot that already holds the longest cached prefix of the first `num_tokens` keys, short of the last."""
        wanted = keys[: num_tokens - 1 if self.reusable else 0]  # the last token must run, for its logits
        donor = max([*self.busy, *self.idle][::-1], key=lambda slot: self._usable(slot, wanted), default=None)
        shared = self._usable(donor, wanted) if donor else 0
        if donor in self.idle and shared and self._should_reuse_in_place(donor, shared, capacity, sender):
            self.idle.remove(donor)
            self.busy.append(donor)
            slot, donor.keys, donor.prompt_length = donor, keys, num_tokens
            self._evict(capacity - donor.cache.capacity, 0)
        else:
            self._evict(capacity, 1, spare=donor if shared else None)
            self.busy.append(slot := Slot(self._new_cache(), keys, num_tokens))
        slot.sender = sender
        with self._dropping_on_failure(slot):
            slot.cache.fill_from(donor and donor.cache, shared, capacity)
        return slot

    def _usable(self, slot: Slot, keys: Keys) -> int:
        shared = slot.shared_with(keys)
        is_own = shared > slot.prompt_length or (slot.sender.draft and shared == slot.cache.length)
        return int(slot.cache.resumable(shared if is_own else shared - shared % self.block))

    def _should_reuse_in_place(self, donor: Slot, shared: int, capacity: int, sender: Sender) -> bool:
        """Yes if no cached tokens would be lost, or if few would be and a copy would evict other caches.

        A prefetch's cache goes when its file is removed, so it copies a conversation's wherever there is room for both.
        """
        if not self.can_allocate(capacity + donor.cache.capacity, 2):
            return True
        if sender.draft and sender.draft != donor.sender.draft:
            return False
        is_tight = not _fits(self.held, capacity, 1, self.capacity)
        return shared == donor.cache.length or (2 * shared >= donor.cache.length and is_tight)

    def grow(self, slot: Slot, capacity: int) -> None:
        self._evict(capacity - slot.cache.capacity, 0)
        with self._dropping_on_failure(slot):
            slot.cache.resize(capacity)

    def release(self, slot: Slot, keep: bool = True) -> None:
        if slot not in self.busy:
            return
        self.busy.remove(slot)
        if not (keep and self.reusable and slot.cache.length):
            slot.cache.free()
            return
        if slot.sender.draft:  # a prefetch's cache is the first to be evicted, and replaces no other
            self.idle.insert(0, slot)
        else:
            for other in [other for other in self.idle if slot.shared_with(other.keys) >= other.cache.length]:
                self._drop(other)  # the new one holds all that it does
            self.idle.append(slot)
        if len(self.idle) > MOST_IDLE:
            self._drop(self.idle[0])

    def resize(self, capacity: Capacity) -> bool:
        """Returns whether any cache was freed."""
        self.capacity, count = capacity, len(self.idle)
        self._evict(0, 0)
        return len(self.idle) < count

    def clear(self) -> None:
        while self.idle:
            self._drop(self.idle[0])

    def forget(self, scopes: Container[str]) -> None:
        for slot in [slot for slot in self.idle if slot.sender.is_among(scopes)]:
            self._drop(slot)

    def _evict(self, tokens: int, sequences: int, spare: Slot | None = None) -> None:
        """Free idle caches until there is room for so much more."""
        for slot in [slot for slot in self.idle if slot is not spare]:
            if _fits(self.held, tokens, sequences, self.capacity):
                break
            self._drop(slot)

    def _drop(self, slot: Slot) -> None:
        self.idle.remove(slot)
        slot.cache.free()

    @contextlib.contextmanager
    def _dropping_on_failure(self, slot: Slot) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.release(slot, keep=False)
            raise


def _taken(slots: list[Slot]) -> Capacity:
    return Capacity(sum(slot.cache.capacity for slot in slots), len(slots))


def _fits(taken: Capacity, tokens: int, sequences: int, capacity: Capacity) -> bool:
    return taken.tokens + tokens <= capacity.tokens and taken.sequences + sequences <= capacity.sequences
