"""Keeping every card at work: groups of answers, a host that stays ahead, and steps that requests share."""

import pytest
import torch

from models.engine.groups import Pipeline
from models.engine.scheduler import pack
from tests.support import clips, stock
from tests.support.checkpoints import FAMILIES
from tests.support.comparing import assert_like_stock, mixed_questions, watch_batches
from tests.support.harness import running, said, user

FOUR_CARDS = Pipeline((0.25,) * 4, token_cost=57_344 / 14.1e9)  # the 7B's keys and values, against its weights


@pytest.mark.parametrize(
    ("pipeline", "rows", "tokens_each", "groups"),
    [
        (FOUR_CARDS, 0, 0, 1),
        (FOUR_CARDS, 1, 32_000, 1),
        (FOUR_CARDS, 3, 100, 1),
        (FOUR_CARDS, 3, 30_000, 2),
        (FOUR_CARDS, 8, 100, 2),
        (FOUR_CARDS, 32, 100, 4),
        (Pipeline((1.0,), FOUR_CARDS.token_cost), 32, 30_000, 1),
        (Pipeline((0.9, 0.1), FOUR_CARDS.token_cost), 32, 100, 1),
    ],
)
def test_a_batch_is_split_only_where_that_pays(pipeline, rows, tokens_each, groups):
    assert pipeline.groups(rows, rows * tokens_each) == groups


def test_steps_are_filled_in_order_and_never_beyond_their_room():
    assert pack({"a": 6, "b": 5, "c": 4, "d": 12, "e": 1}, 10) == [["a", "c"], ["b", "e"], ["d"]]


def always_split(model):
    """Gives the most decode steps that have been in flight at once, in a list."""
    engine, most, decode = model.engine, [0], model.runner.decode
    engine.pipeline = Pipeline((1 / 3,) * 3, token_cost=1)

    def counting(sequences):
        most[0] = max(most[0], 1 + sum(step.kind == "decode" for step in engine.in_flight))
        return decode(sequences)

    model.runner.decode = counting
    return most


def watch(owner, name, size):
    sizes, call = [], getattr(owner, name)
    setattr(owner, name, lambda first, *rest: sizes.append(size(first, *rest)) or call(first, *rest))
    return sizes


QUICK = {("qwen2-tied", "broken peers"), ("qwen3.5", "graphs")}
WAYS = [(family, ("graphs", "eager", "broken peers")[number % 3]) for number, family in enumerate(FAMILIES)]


@pytest.mark.parametrize(
    ("family", "way"),
    [pytest.param(*one, marks=() if one in QUICK else pytest.mark.slow) for one in sorted({*WAYS, *QUICK})],
)
def test_groups_and_shared_prefills_answer_as_stock(family, way, checkpoint, files, rig):
    machine = rig("3x24GiB", broken_peer=way == "broken peers").attach()
    with running(checkpoint(family), max_batch=5, graphs="off" if way == "eager" else "auto") as model:
        questions = [*mixed_questions(model, files), user("Four?"), user("Five, too?")]
        model.ask_together(*questions, tokens=1)  # so that no file has to be read, and all begin together
        model.engine.inbox.put(model.engine.prefix_cache.clear)
        most, shared = always_split(model), watch(model.runner, "prefill", len)
        replies = model.ask_together(*questions, tokens=6)
    assert_like_stock(checkpoint(family), questions, replies)
    assert most == [3] and (max(shared) > 1) == model.engine.family.causal
    assert (machine.races, machine.early_frees) == (0, 0)


@pytest.mark.parametrize("family", ["qwen2-4", pytest.param("qwen3.5", marks=pytest.mark.slow)])
def test_the_next_step_is_issued_before_the_text_and_nothing_past_a_stop_is_kept(family, checkpoint, rig):
    rig("2x24GiB").attach()
    with running(checkpoint(family)) as model:
        model.engine.eos_ids = set()
        whole = model.ask(question := user("Go on."), tokens=10)
        texts = watch(model.runner, "decode", lambda batch: len(batch[0].output_ids))
        cut = model.ask(question, tokens=10, stop=(whole.text[len(whole.text) // 2 :][:3],))
        count, follow_up = cut.completion_tokens, [question, said(cut), user("Why?")]
        assert 1 < count < 10 and cut.ids == whole.ids[:count] and texts == [1, *range(1, count)]
        assert max(slot.cache.length for slot in model.engine.prefix_cache.idle) <= whole.prompt_tokens + 9
        again = model.ask(*follow_up, tokens=4)
    expected = stock.answer(checkpoint(family), follow_up, [], 4)[1]
    assert again.ids[: len(expected)] == expected


def test_thirty_two_short_questions_are_a_few_steps(checkpoint):
    with running(checkpoint("qwen2-4"), gpus="cpu", max_batch=32) as model:
        steps, questions = watch(model.runner, "prefill", len), [user(f"{number}?") for number in range(32)]
        replies = model.ask_together(*questions, tokens=2)
    assert sum(steps) == 32 and len(steps) <= 1 + sum(one.prompt_tokens for one in replies) / model.plan.shape.chunk + 1
    assert_like_stock(checkpoint("qwen2-4"), questions[::8], replies[::8])


@pytest.mark.parametrize(
    "family", ["qwen2.5", *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen2", "qwen3", "smolvlm"))]
)
@pytest.mark.parametrize("has_room", [True, False])
def test_small_pictures_share_the_tower_or_else_go_one_by_one(family, has_room, checkpoint, rig, tmp_path):
    machine = rig("24GiB").attach()
    pictures = [clips.photo(tmp_path / f"{n}.png", n, size=(28 + 28 * (n % 2), 56)) for n in range(4)]
    with running(checkpoint(family), max_batch=4) as model:
        engine, run, passes = model.engine, model.runner.encoder.run, []
        engine.shape = type(engine.shape)(**vars(engine.shape) | {"picture": 4 * engine.shape.picture})
        issue = engine._issue  # none goes until all have been read
        engine._issue = lambda: all(one.reader.ready for one in engine.scheduler.running if one.reader) and issue()

        def limited(tower, *batches):
            passes.append(len(batches))
            if len(batches) > 1 and not has_room:
                raise torch.OutOfMemoryError("CUDA out of memory. GPU 0")
            return run(tower, *batches)

        model.runner.encoder.run, questions = limited, [user(picture, "What?") for picture in pictures]
        replies = model.ask_together(*questions, tokens=3)
    assert_like_stock(checkpoint(family), questions, replies)
    assert passes == ([4] if has_room else [4, 1, 1, 1, 1]) and machine.races == 0
    assert not any("with less" in note for reply in replies for note in reply.notes)


def test_a_slow_card_gets_no_layers_and_frames_in_proportion(checkpoint, files, rig):
    machine = rig("24GiB@936,12GiB@312", broken_peer=True).attach()
    with running(checkpoint("qwen2-4")) as model:
        cards, batches = watch(model.runner.encoder, "run", lambda tower, *_: tower.device.index), watch_batches(model)
        questions = [user(files["photo"], "One?"), user(files["other"], "Two?"), user(files["long"], "What happens?")]
        replies = [model.ask(question, tokens=3, max_frames=48) for question in questions]
    assert_like_stock(checkpoint("qwen2-4"), questions, replies)
    assert set(model.plan.assignment.values()) == {0} and batches and machine.races == 0
    assert cards[:2] == [0, 0] and cards[2:].count(0) == pytest.approx(3 * cards.count(1), abs=3) and 1 in cards
