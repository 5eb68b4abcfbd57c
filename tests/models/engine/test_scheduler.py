"""Admission and the sharing of KV memory, with numbers alone."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.engine.prefix_cache import MOST_IDLE, Capacity, PrefixCache
from models.engine.scheduler import MOST_OVERTAKEN, Scheduler
from models.utils.fair_queue import QueueKey


@dataclass(eq=False)
class Cache:
    """Holds the keys themselves, so that a test can see whose tokens were reused."""

    held: list = field(default_factory=list)
    length: int = 0
    capacity: int = 0

    def fill_from(self, source, length, capacity):
        self.held, self.length, self.capacity = source.held[:length] if length else [], length, capacity

    def resumable(self, tokens):
        return tokens

    def resize(self, capacity):
        self.fill_from(self, self.length, capacity)

    def free(self):
        self.held, self.length, self.capacity = [], 0, 0


class Sequence:
    encoding = view_keys = frozenset()

    def __init__(self, prompt, answer, user="", low_priority=False):
        self.queue_key = QueueKey(user, low_priority)
        self.keys, self.num_tokens, self.slot, self.overtaken = np.array(prompt + [9] * answer), len(prompt), None, 0


prompts = st.builds(
    lambda head, count, tail: [head] * count + tail,
    st.integers(0, 1),
    st.integers(1, 120),
    st.lists(st.integers(0, 2), max_size=4),
)


def run(scheduler, sequence):
    """One step: everything that the sequence has is computed, and it gains a token."""
    cache, length = sequence.slot.cache, sequence.num_tokens
    assert cache.held[: cache.length] == list(sequence.keys[: cache.length]) and length <= cache.capacity
    cache.held, cache.length, sequence.num_tokens = list(sequence.keys[:length]), length, length + 1
    if sequence.num_tokens == len(sequence.keys):
        scheduler.remove(sequence)


@given(
    st.lists(st.tuples(prompts, st.integers(1, 120), st.sampled_from("aab"), st.booleans()), min_size=1, max_size=12),
    st.integers(1, 8),
    st.lists(st.builds(Capacity, st.integers(256, 900), st.integers(1, 12)), min_size=1, max_size=4),
)
def test_every_request_finishes_within_the_memory_and_reuses_only_its_own_prefix(requests, max_batch, capacities):
    cache = PrefixCache(Capacity(256), Cache)
    scheduler = Scheduler(cache, max_batch, burst=2)
    scheduler.waiting.extend([Sequence(*request) for request in requests])
    for step in range(12 * 130):
        cache.resize(capacities[step // 20 % len(capacities)])  # as other programs come and go
        most = Capacity(*map(max, cache.capacity, cache.held))
        while sequence := scheduler.next_to_admit():
            scheduler.admit(sequence)
            assert sequence.slot.cache.length < sequence.num_tokens and len(scheduler.running) <= max_batch
        for sequence in list(scheduler.running):
            while newest := scheduler.make_room(sequence):
                scheduler.remove(newest)
                scheduler.requeue(newest)
            assert not cache.holds_more_than(most)
            if sequence.slot:
                run(scheduler, sequence)
        if not scheduler.waiting and not scheduler.running:
            break
    assert not scheduler.waiting and not scheduler.running and not cache.busy


def test_small_requests_pass_a_large_one_but_not_for_ever():
    scheduler = Scheduler(PrefixCache(Capacity(256), Cache), max_batch=8, burst=2)
    scheduler.waiting.extend([first := Sequence([1] * 150, 1), large := Sequence([2] * 150, 1)])
    scheduler.admit(first)
    passed = 0
    while scheduler.waiting.append(small := Sequence([3], 1)) or scheduler.next_to_admit() is small:
        scheduler.admit(small)
        scheduler.remove(small)
        passed += 1
    scheduler.remove(first)
    assert passed == MOST_OVERTAKEN and scheduler.next_to_admit() is large


def test_finished_caches_are_kept_once_each_and_up_to_a_number():
    scheduler = Scheduler(cache := PrefixCache(Capacity(10**9), Cache), max_batch=8, burst=2)

    def answer(prompt):
        scheduler.waiting.append(sequence := Sequence(prompt, 1))
        scheduler.admit(sequence)
        run(scheduler, sequence)

    for _ in range(3):
        answer([1, 2, 3])
    assert len(cache.idle) == 1
    for number in range(MOST_IDLE + 5):
        answer([number, 0])
    assert len(cache.idle) == MOST_IDLE


def step(scheduler):
    """Returns those that finished."""
    while sequence := scheduler.next_to_admit():
        scheduler.admit(sequence)
    finished = []
    for sequence in list(scheduler.running):
        while newest := scheduler.make_room(sequence):
            scheduler.remove(newest)
            scheduler.requeue(newest)
        if sequence.slot:
            run(scheduler, sequence)
            finished += [sequence] * (sequence.slot is None)
    return finished


@pytest.mark.parametrize(("max_batch", "tokens"), [(1, 4096), (8, 4096), (32, 256)], ids=["one", "batch", "KV cache"])
@pytest.mark.parametrize("prompt", [3, 150])
def test_a_question_waits_only_for_those_of_another_users_requests_that_are_running(max_batch, tokens, prompt):
    scheduler = Scheduler(PrefixCache(Capacity(tokens), Cache), max_batch, burst=2)
    scheduler.waiting.extend([Sequence([n] * (10 + n % 7), 50 + n % 5, "ann") for n in range(39)])
    step(scheduler)
    running, finished = len(scheduler.running), []
    scheduler.waiting.append(question := Sequence([99] * prompt, 2, "bob"))
    while question not in finished:
        finished += step(scheduler)
    assert finished.index(question) <= running + 1 < 39


def test_users_take_turns_before_tasks_in_the_order_that_their_places_said():
    scheduler = Scheduler(PrefixCache(Capacity(4096), Cache), max_batch=1, burst=2)
    scheduler.waiting.extend([Sequence([1], 1, user, low_priority=user == "s") for user in "ssaaaabbc"])
    scheduler.next_to_admit()
    places = list(scheduler.waiting)
    assert [one for _ in places for one in step(scheduler)] == places
    assert "".join(one.queue_key.user for one in places) == "abcabaass"


def test_a_user_who_has_filled_the_queue_has_filled_it_only_for_themselves():
    scheduler = Scheduler(PrefixCache(Capacity(4096), Cache), max_batch=1, burst=2)
    accepted = ""
    for user in "aaaaaabbbcde":
        scheduler.waiting.append(sequence := Sequence([1], 9, user))
        if first := scheduler.next_to_admit():
            scheduler.admit(first)
        if scheduler.is_past_the_queue(sequence, max_queue=3):
            scheduler.remove(sequence)
        else:
            accepted += user
    assert accepted == "aaaabbcd"
