"""Fair turns: the order in which waiting requests go, and who is refused when the queue is full."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, Protocol, TypeVar

from .lru import Lru

REMEMBERED = 4096  # lines


class Line(NamedTuple):
    """Each user has one line for questions, and one for the requests of scans and batches."""

    user: str
    bulk: bool


class InLine(Protocol):
    @property
    def line(self) -> Line: ...


T = TypeVar("T", bound=InLine)


class RoundRobin:
    """Takes one request from each line in turn, and from bulk lines only when no other has any."""

    def __init__(self) -> None:
        self._last_turns: Lru[int] = Lru(REMEMBERED)
        self._turns = 0

    def count_turn(self, line: Line) -> None:
        self._turns += 1
        self._last_turns.put(line, self._turns)

    def in_order(self, waiting: Iterable[T]) -> list[T]:
        """The order in which they will go if nobody else comes. Within a line, it stays as it is."""
        lines: dict[Line, list[T]] = {}
        for one in waiting:
            lines.setdefault(one.line, []).append(one)
        rotation = sorted(lines, key=lambda line: self._last_turns.get(line) or 0)
        ranked = [((line.bulk, rank), one) for line in rotation for rank, one in enumerate(lines[line])]
        return [one for _, one in sorted(ranked, key=lambda pair: pair[0])]


def is_full(line: Line, others: Iterable[InLine], capacity: int) -> bool:
    """Whether there is no room for one more in `line`, where `others` are running or waiting.

    A longer line counts only up to the length that this one would have, so nobody fills the queue for others.
    """
    lengths = Counter(one.line for one in others)
    return sum(min(length, lengths[line] + 1) for length in lengths.values()) >= capacity
