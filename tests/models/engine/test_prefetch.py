"""The engine reads a prompt up to its question ahead of time, and starts on a video before its last frame."""

import contextlib
import threading

import pytest

from models.conversation import Progress, Sender
from tests.support import clips, stock
from tests.support.harness import LOADER, running, said, user
from tests.support.program import until

ADA, slow = Sender(user="ada", scope="chat"), pytest.mark.slow
FROM_THE_PAGE = {"sender": ADA, "pauses_at_question": True, "logprobs": 0}


def ahead(draft="draft-1", user="ada"):
    return {"sender": Sender(user=user, scope="chat", draft=draft), "pauses_at_question": True}


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Its 40 frames are about 1,700 tokens. A CPU takes 8 of them unless it is told otherwise."""
    return clips.clip(tmp_path_factory.mktemp("video") / "clip.mp4", seconds=20, size=(336, 196))


def watch(model):
    """Records each step of the towers and of the prompt: its kind, and how many tokens it takes."""
    steps, runner = [], model.runner
    prefill, encode = runner.prefill, runner.encoder.encode

    def watched_prefill(chunks):
        steps.extend(("prefill", end - one.num_computed_tokens) for one, end in chunks.items())
        return prefill(chunks)

    def watched_encode(jobs, *rest):
        waits = encode(jobs, *rest)
        steps.extend(("encode", len(features.pieces[-1].tensor)) for _, features in jobs)
        return waits

    runner.prefill, runner.encoder.encode = watched_prefill, watched_encode
    return steps


def tokens_of(kind, steps):
    return sum(count for own, count in steps if own == kind)


@contextlib.contextmanager
def frames_held_after(count, monkeypatch):
    """Each video gives so many frames, and the rest once the block is left."""
    frames, released = LOADER.frames, threading.Event()

    def held(*arguments, **options):
        for number, frame in enumerate(frames(*arguments, **options)):
            if number == count:
                released.wait(60)
            yield frame

    monkeypatch.setattr(LOADER, "frames", held)
    try:
        yield
    finally:
        released.set()


def exactly(reply):
    return reply.ids, [one.logprob for one in reply.logprobs]


@pytest.mark.parametrize(
    ("family", "batch"),
    [
        ("qwen2-2", 2),
        pytest.param("qwen2-2", 1, marks=slow),
        *(pytest.param(name, 2, marks=slow) for name in ("qwen2.5", "qwen3", "qwen3.5", "smolvlm", "blip2")),
    ],
)
def test_in_16_bits_the_answer_is_to_the_bit_the_one_without_a_prefetch(family, batch, checkpoint, video, rig):
    rig("2x24GiB").attach()
    question = user(video, "Why is it so?")
    with running(checkpoint(family), dtype="bfloat16", max_batch=batch, graphs="off") as model:
        without = model.ask(question, tokens=4, request=FROM_THE_PAGE | {"sender": Sender(user="bob")})
        assert not model.ask(user(video, "What"), request=ahead()).ids
        steps = watch(model)
        reply = model.ask(question, tokens=4, request=FROM_THE_PAGE)
    assert exactly(reply) == exactly(without) and without.cached_tokens == 0
    assert tokens_of("encode", steps) == 0 and tokens_of("prefill", steps) < 60


@slow
@pytest.mark.parametrize("family", ["blip2-t5", "instructblip"])
def test_a_model_whose_prompt_or_features_need_the_question_still_answers_as_stock(family, checkpoint, files):
    with running(folder := checkpoint(family), gpus="cpu") as model:
        model.ask(user(files["photo"], "What"), request=ahead())
        steps, question = watch(model), user(files["photo"], "Why?")
        reply = model.ask(question, tokens=4, request=FROM_THE_PAGE)
    assert reply.ids == stock.answer(folder, [question], reply.media, 4)[1]
    assert (tokens_of("encode", steps) == 0) == (family == "blip2-t5")


@pytest.mark.parametrize("cards", ["cpu", "4x24GiB"])
def test_the_prompt_begins_before_the_last_frame(cards, checkpoint, rig, video, monkeypatch):
    if cards != "cpu":
        machine = rig(cards).attach()
    options = {"gpus": "cpu"} if cards == "cpu" else {"graphs": "off"}
    with running(folder := checkpoint("qwen2-4"), **options) as model:
        object.__setattr__(model.plan.shape, "chunk", 128)
        steps, question = watch(model), user(video, "Why?")
        with frames_held_after(30, monkeypatch):
            number = model.submit(question, tokens=4, max_frames=40)
            until(lambda: tokens_of("prefill", steps) >= 256)
        reply = model.result(number)
    assert reply.ids == stock.answer(folder, [question], reply.media, 4)[1]
    assert cards == "cpu" or (machine.races, machine.early_frees) == (0, 0)


def test_it_gives_way_at_once_and_goes_on_where_it_was(checkpoint, video, monkeypatch):
    with running(checkpoint("qwen2-2"), gpus="cpu", max_batch=1) as model:
        object.__setattr__(model.plan.shape, "chunk", 128)
        steps, decode, at_decodes = watch(model), model.runner.decode, []
        model.runner.decode = lambda rows: at_decodes.append(len(steps)) or decode(rows)
        with frames_held_after(20, monkeypatch):
            prefetch = model.submit(user(video, "What"), request=ahead(), max_frames=40)
            until(lambda: tokens_of("prefill", steps))
            other = model.submit(user("Hello"), tokens=60, request={"sender": Sender(user="bob")})
            until(lambda: at_decodes)
        greeting, read = model.result(other), model.result(prefetch)
    assert len(set(at_decodes)) == 1, "no step of the prefetch came between two of the answer's"
    assert tokens_of("encode", steps) == read.media[0].tokens
    assert tokens_of("prefill", steps) == greeting.prompt_tokens + read.prompt_tokens


def test_once_promoted_it_runs_beside_others(checkpoint, video):
    with running(checkpoint("qwen2-2"), gpus="cpu") as model:
        model.engine.eos_ids = set()
        busy = model.submit(user("Hello"), tokens=3000, temperature=2, seed=1, request={"sender": Sender(user="bob")})
        prefetch = model.submit(user(video, "What"), request=ahead())
        until(lambda: (prefetch, Progress("queue", 1)) in model.log)
        model.engine.promote("draft-1")
        assert model.result(prefetch).prompt_tokens > 300
        model.engine.cancel(busy)
        assert model.result(busy).finish_reason == "cancelled"


def test_it_evicts_nothing_of_another_users(checkpoint, video, rig):
    cards = rig("24GiB")
    cards.attach()
    bob, chat = {"sender": Sender(user="bob")}, user("7" * 1500)
    with running(checkpoint("qwen2-2"), context=2048, graphs="off") as model:
        cards.leave_free(0, model.plan.shares[0].planned)
        model.ask(chat, tokens=1, request=bob)
        steps = watch(model)
        model.ask(user(video, "What"), request=ahead())
        assert tokens_of("encode", steps) and not tokens_of("prefill", steps)
        assert model.ask(chat, tokens=1, request=bob).cached_tokens > 1400
        steps.clear()
        assert model.ask(user(video, "Why?"), tokens=1, request=FROM_THE_PAGE).cached_tokens == 0
        assert not tokens_of("encode", steps)


def test_forgetting_it_frees_its_caches_and_leaves_the_conversations(checkpoint, video, files):
    with running(checkpoint("qwen2-2"), gpus="cpu") as model:
        first = user(files["photo"], "What is this?")
        chat, cache = [first, said(model.ask(first, request=FROM_THE_PAGE))], model.engine.prefix_cache
        before = cache.held
        model.ask(*chat, user(video, "What"), request=ahead())
        assert cache.held.tokens > before.tokens + 300
        model.engine.forget({"draft-1"})
        until(lambda: cache.held == before)
        steps = watch(model)
        assert model.ask(*chat, user(video, "Why?"), tokens=1, request=FROM_THE_PAGE).cached_tokens > 20
        assert tokens_of("encode", steps) > 300


def test_what_a_question_took_over_stays_and_nobody_else_gains(checkpoint, video):
    with running(checkpoint("qwen2-2"), gpus="cpu") as model:
        model.ask(user(video, "What"), request=ahead())
        assert model.ask(user(video, "Why?"), tokens=1, request={"sender": Sender(user="bob")}).cached_tokens == 0
        model.ask(user(video, "Why?"), tokens=1, request=FROM_THE_PAGE)
        model.engine.forget({"draft-1"})
        steps = watch(model)
        assert model.ask(user(video, "How?"), tokens=1, request=FROM_THE_PAGE).cached_tokens > 300
        model.ask(user("First this. ", video, "How?"), tokens=1, request=FROM_THE_PAGE)
        assert not tokens_of("encode", steps)
