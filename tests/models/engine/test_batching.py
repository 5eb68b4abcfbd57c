"""Several users at once: one decode step for all, and the KV memory that they share."""

import itertools

import pytest
import torch

from models.conversation import Delta, Progress
from models.engine import spare
from models.engine.output import sampler
from models.engine.prefix_cache import Capacity
from tests.support import stock
from tests.support.checkpoints import FAMILIES
from tests.support.comparing import STORY, assert_like_stock, mixed_questions, watch_batches
from tests.support.harness import running, said, user
from tests.support.program import until


def ways(quick):
    pairs = itertools.product(FAMILIES, ("graphs", "eager", "broken peers"))
    return [pytest.param(*pair, marks=() if pair in quick else pytest.mark.slow) for pair in pairs]


@pytest.mark.parametrize(
    ("family", "way"), ways({("qwen2-tied", "broken peers"), ("blip2-t5", "graphs"), ("qwen3.5", "graphs")})
)
def test_batched_answers_equal_stocks(family, way, checkpoint, files, rig):
    machine = rig("3x24GiB", broken_peer=way == "broken peers").attach()
    with running(checkpoint(family), max_batch=4, graphs="off" if way == "eager" else "auto") as model:
        sizes, questions = watch_batches(model), mixed_questions(model, files)
        model.ask_together(*questions, tokens=1)  # so that no file has to be read, and all begin together
        replies = model.ask_together(*questions, tokens=8)
    assert_like_stock(checkpoint(family), questions, replies)
    assert 3 in sizes and bool(machine.graph_kernels) == (way != "eager") == model.plan.graphs
    assert (machine.races, machine.early_frees) == (0, 0)


def test_requests_join_and_leave_between_steps_up_to_max_batch(checkpoint):
    with running(checkpoint("qwen2-4"), gpus="cpu", max_batch=3) as model:
        sizes, questions = watch_batches(model), [user(f"Question {n}?") for n in range(5)]
        with model.held(5):
            numbers = [model.submit(question, tokens=4 + 5 * n) for n, question in enumerate(questions)]
        replies = [model.result(number) for number in numbers]
    assert_like_stock(checkpoint("qwen2-4"), questions, replies)
    assert [reply.completion_tokens for reply in replies] == [4, 9, 14, 19, 24]
    assert max(sizes) == 3 and sum(sizes) == 70 - 5 and len(sizes) < 40


def test_each_request_of_a_batch_keeps_its_own_seed_stop_and_sampling(checkpoint, rig):
    rig("2x24GiB").attach()
    with running(checkpoint("qwen2-4"), max_batch=6) as model:
        plain = model.ask(user("Go on.")).text
        options = [
            {"temperature": 1, "seed": 1},
            {"temperature": 1, "seed": 2},
            {"temperature": 1.5, "seed": 1, "top_k": 0, "top_p": 0.8},
            {"repetition_penalty": 0.2},
            {"stop": (plain[5:8],)},
            {},
        ]
        alone = [model.ask(user("Go on."), **one) for one in options]
        sizes = watch_batches(model)
        with model.held(6):
            numbers = [model.submit(user("Go on."), **one) for one in options]
        together = [model.result(number) for number in numbers]
    assert [reply.text for reply in together] == [reply.text for reply in alone] and 6 in sizes
    assert len({reply.text for reply in alone}) == 6


def test_with_max_batch_1_others_change_nothing_even_by_rounding(checkpoint, monkeypatch):
    logits, question = [], user(STORY * 4 + "Why?")
    monkeypatch.setattr(
        "models.engine.output.logprobs.sample", lambda *a: logits.append(a[0].clone()) or sampler.sample(*a)
    )
    with running(checkpoint("qwen2-4"), gpus="cpu", context=512, max_batch=1) as model:
        first = model.ask(question, tokens=3)
        model.engine.inbox.put(model.engine.prefix_cache.clear)
        model.ask_together(user(STORY * 4 + "When?"), user(STORY), tokens=3)
        again = model.ask(question, tokens=3)
        assert again.cached_tokens == model.plan.shape.chunk and all(map(torch.equal, logits[:3], logits[-3:]))
        assert model.ask(question, said(first), user("And?"), tokens=1).cached_tokens >= again.cached_tokens


def test_one_request_that_fails_or_is_cancelled_leaves_the_batch_alone(checkpoint, rig):
    machine = rig("2x24GiB").attach()
    with running(checkpoint("qwen2-tied"), max_batch=3) as model:
        decode, questions = model.runner.decode, [user("One?"), user("Two?"), user("Three?")]

        def with_trouble(sequences):
            if len(sequences) == 3:
                model.sequences[0].slot.cache.buffers[1].fill_(torch.nan)
                model.engine.cancel(1)
            return decode(sequences)

        model.runner.decode = with_trouble
        with model.held(3):
            numbers = [model.submit(question) for question in questions]
        with pytest.raises(Exception, match="NaN"):
            model.result(numbers[0])
        assert model.result(numbers[1]).finish_reason == "cancelled"
        assert_like_stock(checkpoint("qwen2-tied"), questions[2:], [last := model.result(numbers[2])])
    assert last.completion_tokens == 12 and (machine.races, machine.early_frees) == (0, 0)


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name == "qwen2" else pytest.mark.slow) for name in FAMILIES if "t5" not in name],
)
def test_preempted_answers_equal_stocks(family, checkpoint, files, rig, monkeypatch):
    """An encoder-decoder model takes all its room at the start, and is never preempted for it."""
    machine = rig("2x24GiB").attach()
    with running(checkpoint(family), context=256, max_batch=4) as model:
        model.engine.eos_ids = set()
        monkeypatch.setattr(spare, "cache_capacity", lambda *_: Capacity(256))  # no spare, but for recurrent states
        picture = [files["photo"]] * (model.engine.family.sees != "nothing")
        third = picture * (not family.startswith("qwen3.5"))  # whose long prompts would not start together
        questions = [user(*picture, "One?"), user("Two?"), user(*third, "Three?")]
        replies = model.ask_together(*questions, tokens=75)
    for question, reply in zip(questions, replies, strict=True):
        expected = stock.answer(checkpoint(family), [question], reply.media, 75)[1]
        assert reply.ids[: len(expected)] == expected
    answering = set()
    for number, event in model.log:
        answering |= {number} if isinstance(event, Delta) else set()
        if isinstance(event, Progress) and event.stage == "queue" and number in answering:
            break
    else:
        pytest.fail("none was preempted")
    assert (machine.races, machine.early_frees, machine.out_of_memory) == (0, 0, 0)


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name in ("qwen2-tied", "blip2-t5") else pytest.mark.slow) for name in FAMILIES],
)
def test_answers_equal_stocks_after_a_step_runs_out_of_memory(family, checkpoint, files, rig, monkeypatch):
    machine = rig("2x24GiB").attach()
    with running(checkpoint(family), max_batch=3) as model:
        questions, failed = mixed_questions(model, files), []
        model.ask_together(*questions, tokens=1)

        def short_of_memory_once(logits, states):
            if len(states) > 1 and states[-1].num_sampled and not failed:
                failed.append(True)
                machine.allocate(machine.card(logits.device), 25 << 30)
            return sampler.sample(logits, states)

        monkeypatch.setattr("models.engine.output.logprobs.sample", short_of_memory_once)
        replies = model.ask_together(*questions, tokens=8)
    assert_like_stock(checkpoint(family), questions, replies)
    assert (machine.out_of_memory, machine.races) == (1, 0)


def four_chats(model):
    questions = [user(f"{n} " + "7" * 180) for n in range(4)]
    return [(question, said(model.ask(question, tokens=2)), user("Why?")) for question in questions]


def test_spare_memory_keeps_more_chats_cached_and_is_given_back(checkpoint, rig):
    machine = (cards := rig("2x24GiB")).attach()
    with running(checkpoint("qwen2-4"), context=256) as model:
        chats = four_chats(model)
        assert all(model.ask(*chat, tokens=1).cached_tokens > 180 for chat in chats)
        card, held = machine.cards[1], machine.cards[1].used
        cards.leave_free(1, model.plan.shares[1].planned)
        until(lambda: card.reserved < held - 2 * model.plan.shares[1].kv_cache)  # with no request to prompt it
        assert [model.ask(*chat, tokens=1).cached_tokens > 180 for chat in chats[::-1]] == [True, False, False, False]
    assert machine.out_of_memory == 0


def test_spare_memory_is_given_back_while_the_cards_are_at_work(checkpoint, rig):
    machine = (cards := rig("2x24GiB")).attach()
    with running(checkpoint("qwen2-4"), context=256) as model:
        four_chats(model)
        follow, held = model.engine.spare.follow, len(model.engine.prefix_cache.idle)

        def amid_work(at_once=False):
            for card in (1, 0):
                torch.cuda.set_device(card)
                torch.ones(1 << 16, device="cuda").neg_()
            follow(at_once)

        model.engine.spare.follow = amid_work
        cards.leave_free(1, model.plan.shares[1].planned + (1 << 18))
        until(lambda: len(model.engine.prefix_cache.idle) < held)
    assert machine.early_unmaps == 0


def test_spare_memory_ends_at_the_reserve_and_at_max_memory(checkpoint, rig):
    rig("2x24GiB").attach()
    with running(checkpoint("qwen2-4"), context=256, placement="single") as model:
        [share] = [share for share in model.plan.shares if share.holds]
    room = share.planned + 2 * share.kv_cache
    for free, options in ((room + (1 << 20), {"reserve": 1 << 20}), (24 << 30, {"max_memory": room})):
        machine = rig("24GiB", free=f"{free}B").attach()
        with running(checkpoint("qwen2-4"), context=256, **options) as model:
            four_chats(model)
            assert 256 < model.engine.prefix_cache.held.tokens <= 3 * 256 and len(model.engine.prefix_cache.idle) < 4
        assert machine.cards[0].peak_ever <= room and machine.out_of_memory == 0


def test_spare_memory_that_turns_out_not_to_be_there_costs_no_request_anything(checkpoint, files, rig):
    """As with fragmentation: the card reports room, and an allocation fails all the same."""
    machine = rig("24GiB").attach()
    with running(checkpoint("qwen2-4"), context=256, max_batch=4) as model:
        expected = model.ask(question := user(files["clip"], "What happens?"), tokens=4)
        machine.cards[0].fraction = model.plan.shares[0].planned / (24 << 30)
        replies = model.ask_together(*(user(f"{n} " + "7" * 180) for n in range(16)), question, tokens=4)
    assert machine.out_of_memory and not any("with less" in note for reply in replies for note in reply.notes)
    assert (replies[-1].ids, replies[-1].media) == (expected.ids, expected.media)
