"""Decides which request runs next. It counts tokens and steps, and knows nothing of CUDA."""

from collections import Counter
from typing import Generic, Protocol, TypeVar

from ..conversation import Sender
from ..utils.fair_queue import FairQueue, QueueKey
from .prefix_cache import ANYONE, Keys, PrefixCache, Slot

DECODES_PER_BURST = 8  # decode steps between two bursts of a long prompt's or a video's steps
MOST_OVERTAKEN = 16


class Schedulable(Protocol):
    keys: Keys  # as long as the sequence may ever get
    slot: Slot | None
    overtaken: int

    @property
    def queue_key(self) -> QueueKey: ...

    @property
    def num_tokens(self) -> int: ...

    @property
    def encoding(self) -> set[str]:
        """The keys of the views whose features it still has to make."""

    @property
    def view_keys(self) -> set[str]: ...


S = TypeVar("S", bound=Schedulable)
T = TypeVar("T")


def pack(sizes: dict[T, int], most: int) -> list[list[T]]:
    """Puts each item into the first step that has room for it. One that is larger than `most` goes alone."""
    steps: list[list[T]] = []
    for item, size in sizes.items():
        if step := next((one for one in steps if sum(map(sizes.__getitem__, one)) + size <= most), None):
            step.append(item)
        else:
            steps.append([item])
    return steps


class Scheduler(Generic[S]):
    def __init__(self, prefix_cache: PrefixCache, max_batch: int, burst: int) -> None:
        self.prefix_cache, self.max_batch, self.burst = prefix_cache, max_batch, burst
        self.waiting = FairQueue[S]()
        self.running: list[S] = []  # the oldest first
        self.prefetches: list[S] = []  # those that wait until the cards have nothing else to do
        self._growth = max(32, prefix_cache.capacity.tokens // 32)
        self._credit = float(burst)
        self._turn = 0

    def _capacity(self, sequence: S) -> int:
        """Room for an answer is taken a piece at a time, since few answers run to their limit."""
        most = len(sequence.keys) - 1  # the last token never goes through the model
        return min(most, sequence.num_tokens + self._growth) if self.prefix_cache.reusable else most

    def is_past_the_queue(self, newcomer: S, max_queue: int) -> bool:
        capacity = len(self.running) + max_queue
        return newcomer in self.waiting and self.waiting.has_no_room_for(newcomer, self.running, capacity)

    def next_to_admit(self) -> S | None:
        """The first that fits, in the queue's fair order.

        Small requests may pass a large one that must wait, but not for ever, and another user's only for a person
        who has nothing running.
        """
        self.waiting.in_order()
        if len(self.running) >= self.max_batch or not self.waiting:
            return None
        being_encoded = {key for sequence in self.running for key in sequence.encoding}
        served, short_of_room = {sequence.queue_key for sequence in self.running}, set[QueueKey]()
        for sequence in self.waiting:
            may_pass = short_of_room <= {sequence.queue_key} or not (
                sequence.queue_key in served or sequence.queue_key.low_priority
            )
            if not self.prefix_cache.can_allocate(self._capacity(sequence)):
                short_of_room.add(sequence.queue_key)
            elif may_pass and not sequence.view_keys & being_encoded:
                return sequence
            if sequence.overtaken >= MOST_OVERTAKEN:
                break
        return None

    def admit(self, sequence: S, sender: Sender = ANYONE) -> None:
        for passed in self.waiting[: self.waiting.index(sequence)]:
            passed.overtaken += 1
        self.waiting.serve(sequence)
        capacity = self._capacity(sequence)
        sequence.slot = self.prefix_cache.allocate(sequence.keys, sequence.num_tokens, capacity, sender)
        self.running.append(sequence)

    def admit_prefetch(self, sequence: S, tokens: int, sender: Sender) -> None:
        """It gets a cache for so many tokens if that costs no other user theirs, and else runs without one."""
        self.prefetches.remove(sequence)
        self.running.append(sequence)
        with self.prefix_cache.sparing_others(sender.user):
            if tokens and self.prefix_cache.reusable and self.prefix_cache.can_allocate(tokens):
                sequence.slot = self.prefix_cache.allocate(sequence.keys, tokens + 1, tokens, sender)

    def suspend(self, prefetch: S) -> None:
        """Stops a prefetch. Its cache stays as an idle one, from which it goes on unless that has been evicted."""
        self.remove(prefetch)
        self.prefetches.insert(0, prefetch)

    def make_room(self, sequence: S) -> S | None:
        """Grow the sequence's cache if it is full. Where there is no room, returns the sequence to preempt first."""
        if sequence.slot and sequence.num_tokens > sequence.slot.cache.capacity:
            if not self.prefix_cache.can_allocate(self._capacity(sequence) - sequence.slot.cache.capacity, 0):
                return self._next_to_preempt()
            self.prefix_cache.grow(sequence.slot, self._capacity(sequence))
        return None

    def _next_to_preempt(self) -> S:
        """A task's before a person's, and the newest of the user who has the most running."""
        lengths = Counter(sequence.queue_key for sequence in self.running)
        return max(
            reversed(self.running), key=lambda sequence: (sequence.queue_key.low_priority, lengths[sequence.queue_key])
        )

    def requeue(self, sequence: S) -> None:
        """Put a preempted sequence at the front of its user's requests, where nobody passes it."""
        self.waiting.insert(0, sequence)
        sequence.overtaken = MOST_OVERTAKEN

    def remove(self, sequence: S, keep_cache: bool = True) -> None:
        for sequences in (self.waiting, self.running, self.prefetches):
            if sequence in sequences:
                sequences.remove(sequence)
        if sequence.slot:
            self.prefix_cache.release(sequence.slot, keep_cache)
            sequence.slot = None

    def count_decode(self, rows: int = 1, answering: int = 1) -> None:
        """A step for some of those who are being answered counts as that share of a step."""
        self._credit = min(self.burst, self._credit + self.burst / DECODES_PER_BURST * rows / answering)

    def next_long_prefill(self, ready: list[S], others_decode: bool) -> S | None:
        """Who may encode frames or prefill a chunk now. While others are decoding, such steps are rationed."""
        if not ready or (others_decode and self._credit < 1):
            return None
        self._credit -= others_decode
        self._turn += 1
        return ready[self._turn % len(ready)]
