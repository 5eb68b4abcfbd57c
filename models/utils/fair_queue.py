"""Fair turns: the order in which waiting requests go, and who is refused when the queue is full."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, Protocol, TypeVar

from .lru import Lru

REMEMBERED = 4096  # lines


class QueueKey(NamedTuple):
    """Each user has one line for questions, and one for the requests of scans and batches."""

    user: str
    low_priority: bool


class Queued(Protocol):
    @property
    def queue_key(self) -> QueueKey: ...


T = TypeVar("T", bound=Queued)


class RoundRobin:
    """Takes one request from each line in turn, and from bulk lines only when no other has any."""

    def __init__(self) -> None:
        self._last_turns: Lru[int] = Lru(REMEMBERED)
        self._turns = 0

    def count_turn(self, queue_key: QueueKey) -> None:
        self._turns += 1
        self._last_turns.put(queue_key, self._turns)

    def in_order(self, waiting: Iterable[T]) -> list[T]:
        """The order in which they will go if nobody else comes. Within a line, it stays as it is."""
        queues: dict[QueueKey, list[T]] = {}
        for one in waiting:
            queues.setdefault(one.queue_key, []).append(one)
        rotation = sorted(queues, key=lambda queue_key: self._last_turns.get(queue_key) or 0)
        ranked = [
            ((queue_key.low_priority, rank), one)
            for queue_key in rotation
            for rank, one in enumerate(queues[queue_key])
        ]
        return [one for _, one in sorted(ranked, key=lambda pair: pair[0])]


def is_full(queue_key: QueueKey, others: Iterable[Queued], capacity: int) -> bool:
    """Whether there is no room for one more in `queue_key`, where `others` are running or waiting.

    A longer line counts only up to the length that this one would have, so nobody fills the queue for others.
    """
    lengths = Counter(one.queue_key for one in others)
    return sum(min(length, lengths[queue_key] + 1) for length in lengths.values()) >= capacity
