"""The queue in which requests wait, wherever they wait. No user can hold up the others, or fill it for them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol, TypeVar

from .lru import Lru

REMEMBERED = 4096  # keys


class QueueKey(NamedTuple):
    """Each user has one key for questions, and one for the requests of scans and batches."""

    user: str = ""
    low_priority: bool = False


class Queued(Protocol):
    @property
    def queue_key(self) -> QueueKey: ...


T = TypeVar("T", bound=Queued)


class FairQueue(list[T]):
    """Serves one request of each key in rotation, and those of low priority only when no other is waiting."""

    def __init__(self) -> None:
        super().__init__()
        self._served_at: Lru[int] = Lru(REMEMBERED)
        self._served = 0
        self._places: dict[T, int] = {}

    def in_order(self) -> "FairQueue[T]":
        """Sorts itself into the order in which they will go if nobody else comes. Those of one key keep their order."""
        by_key: dict[QueueKey, list[T]] = {}
        for one in self:
            by_key.setdefault(one.queue_key, []).append(one)
        rotation = sorted(by_key, key=lambda key: self._served_at.get(key) or 0)
        ranked = [((key.low_priority, rank), one) for key in rotation for rank, one in enumerate(by_key[key])]
        self[:] = [one for _, one in sorted(ranked, key=lambda pair: pair[0])]
        return self

    def serve(self, one: T) -> None:
        """Takes it out, and sends its key to the back of the rotation."""
        self.remove(one)
        self._places.pop(one, None)
        self._served += 1
        self._served_at.put(one.queue_key, self._served)

    def discard(self, one: T) -> None:
        if one in self:
            self.remove(one)

    def new_places(self) -> Iterator[tuple[T, int]]:
        """Each one whose place has changed since the last call, with that place. The first is 1."""
        before, self._places = self._places, {one: place for place, one in enumerate(self.in_order(), start=1)}
        return ((one, place) for one, place in list(self._places.items()) if before.get(one) != place)

    def has_no_room_for(self, newcomer: T, running: Iterable[T], capacity: int) -> bool:
        """`capacity` counts those that are running too.

        Another key counts with at most as many requests as the newcomer's would have. So even if one user has 32
        requests waiting, another's first is accepted.
        """
        lengths = Counter(one.queue_key for one in (*running, *self) if one is not newcomer)
        return sum(min(length, lengths[newcomer.queue_key] + 1) for length in lengths.values()) >= capacity
