"""Where one more model goes, and who leaves for it, with numbers alone."""

import pytest

from models.hardware.cards import Card
from models.placement import sharing
from models.placement.sharing import Newcomer, Resident, allowances, decide


def cards(*sizes):
    return [Card(gpu, size, size) for gpu, size in enumerate(sizes)]


def needing(size, on, **more):
    return Newcomer(on, lambda given: sum(card.free for card in given) >= size, **{"rivals": 1, **more})


def idle(claims, seconds=60):
    return Resident(claims, idle_seconds=seconds, loaded_seconds=600, load_seconds=8)


def given(decision):
    return {card.gpu: card.free for card in decision.cards}


@pytest.mark.parametrize(
    ("size", "rivals", "residents", "expected"),
    [
        (10, 0, [], {0: 24, 1: 24, 2: 24, 3: 24}),
        (10, 1, [], {0: 24, 1: 24}),
        (60, 1, [], {0: 24, 1: 24, 2: 24}),
        (10, 9, [], {0: 24}),
        (10, 1, [{0: 5, 1: 5}], {2: 24, 3: 24}),
        (10, 1, [{0: 20, 1: 20, 2: 20}], {3: 24}),
        (30, 1, [{0: 20, 1: 10, 2: 20}], {1: 14, 3: 24}),
        (10, 1, [{0: 20, 1: 10, 2: 12, 3: 24}], {1: 14, 2: 12}),
    ],
)
def test_a_model_gets_its_share_of_the_cards_and_vacant_ones_first(size, rivals, residents, expected):
    decision = decide(needing(size, cards(24, 24, 24, 24), rivals=rivals), [*map(idle, residents)])
    assert (given(decision), decision.leaving) == (expected, ())


def test_the_model_that_was_idle_longest_leaves_and_no_more_than_need_to():
    old, older, recent = idle({0: 8}, 50), idle({0: 8}, 90), idle({0: 8}, 5)
    assert decide(needing(8, cards(24)), [old, older, recent]).leaving == (older,)
    assert decide(needing(9, cards(24)), [old, older, recent]).leaving == (older, old)
    small, large, elsewhere = idle({0: 2}, 90), idle({0: 20}, 50), idle({1: 24}, 900)
    assert decide(needing(20, cards(24)), [small, large, elsewhere]).leaving == (large,)


def test_an_idle_model_leaves_before_a_busy_one_and_only_the_first_in_line_moves_any():
    busy, resting = idle({0: 12}, 0), idle({0: 12}, 3)
    assert decide(needing(12, cards(24), waited=500), [busy, resting]).leaving == (resting,)
    assert decide(needing(12, cards(24), is_first=False), [busy, resting]) is None
    assert decide(needing(12, cards(36), is_first=False), [busy, resting]).leaving == ()


@pytest.mark.parametrize(
    ("idle_seconds", "loaded", "load", "waited", "leaves"),
    [
        (0, 600, 8, 15, False),
        (0, 600, 8, 16, True),
        (0.5, 600, 8, 0, False),
        (1, 1, 8, 0, True),
        (0, 3, 8, 99, False),
        (0, 600, 0.1, 9, False),
        (0, 600, 0.1, 10, True),
        (0, 600, 300, 120, True),
    ],
)
def test_a_busy_model_keeps_its_turn(idle_seconds, loaded, load, waited, leaves):
    resident = Resident({0: 20}, idle_seconds, loaded, load)
    assert bool(decide(needing(20, cards(24), waited=waited), [resident])) == leaves


@pytest.mark.parametrize(("load", "answer"), [(8, 0.5), (8, 3), (40, 5)])
def test_two_users_who_never_pause_take_turns_in_runs(load, answer):
    now, loads, left, current, longest_wait = 0.0, 0, [20, 20], 0, 0.0
    while any(left):
        now, loads, began = now + load, loads + 1, now + load
        while left[current]:
            now, left[current] = now + answer, left[current] - 1
            waiting = needing(20, cards(24), waited=now - began)
            if left[1 - current] and decide(waiting, [Resident({0: 20}, 0, now - began, load)]):
                break
        longest_wait = max(longest_wait, now - began) if left[1 - current] else longest_wait
        current = 1 - current if left[1 - current] else current
    assert loads <= 8 and longest_wait <= sharing.LOADS_IN_A_TURN * load + answer


def test_spare_memory_is_shared_equally_only_on_shared_cards():
    residents = [idle({0: 10, 1: 4}), idle({1: 8, 2: 8})]
    assert allowances(cards(24, 24, 24), residents) == [{1: 10}, {1: 14}]
