"""A model with no family reads its prompt in chunks, and a follow-up goes on from the cache."""

from dataclasses import replace

import pytest
import torch

from models.conversation import Progress, Sender
from models.engine.generic import chunks
from models.engine.generic.chunks import chunk_ends
from models.hardware.cards import imagined
from models.planning import make_plan
from models.settings import Settings
from tests.support import generic_checkpoints
from tests.support.harness import running, said, user
from tests.support.miniatures import miniature
from tests.support.program import until
from tests.support.stock_chat import LONG_TEXT, ask_like_stock

slow = pytest.mark.slow


@pytest.fixture(scope="session")
def generic(tmp_path_factory):
    root = tmp_path_factory.mktemp("chunked")

    def build(name):
        return generic_checkpoints.BUILDERS.get(name, lambda folder: miniature(name, folder))(root / name)

    return lambda name: root / name if (root / name).exists() else build(name)


def test_chunks_never_cut_a_picture_and_end_at_the_snapshot():
    ids = [0, 0, 7, 7, 7, 0, 7, 7, 7, 7, 7, 7, 0, 0, 0]
    assert list(chunk_ends(ids, 0, 4, set())) == [4, 8, 12, 15]
    assert list(chunk_ends(ids, 0, 4, {7})) == [2, 6, 12, 15]
    assert list(chunk_ends(ids, 6, 100, {7}, stop=13)) == [13, 15]


@pytest.mark.parametrize(
    "name", ["gemma4", *(pytest.param(one, marks=slow) for one in ("llava-onevision", "internvl", "qwen4", "gemma3"))]
)
def test_chunks_and_follow_ups_give_stocks_tokens(name, generic, files, monkeypatch):
    folder = generic(name)
    with running(folder, gpus="cpu") as model:
        model.plan.shape = replace(model.plan.shape, chunk=50)
        media = [files["photo"], files["clip"]] if model.engine.family.takes_video else [files["photo"]]
        first = ask_like_stock(model, folder, question := user(*media, LONG_TEXT[:90]))
        assert sum(isinstance(event, Progress) and event.stage == "prompt" for _, event in model.log) > 2
        with monkeypatch.context() as patch:
            patch.setattr(model.engine.family.processor.__class__, "__call__", None)
            history = [question, said(first), user("And then?")]
            second, again = (model.ask(*history, tokens=6) for _ in range(2))
            if name == "gemma3":  # whose processor ends a picture with text, which a new question could join
                patch.undo()
            other = model.ask(user(*media, "Something else?"), tokens=6)
        assert first.prompt_tokens - 20 < second.cached_tokens <= first.prompt_tokens < again.cached_tokens
        assert other.ids == ask_like_stock(model, folder, user(*media, "Something else?")).ids
        assert second.ids == again.ids == ask_like_stock(model, folder, *history).ids
        more = ask_like_stock(model, folder, *history, said(second), user(files["wide"], "And this?"))
        was_refitted = more.media[: len(media)] != first.media  # to make room for the new picture
        assert (more.cached_tokens > first.prompt_tokens) != was_refitted
        swapped = ask_like_stock(model, folder, user(files["other"], *media[1:], LONG_TEXT[:90]), *history[1:])
        assert swapped.cached_tokens < 20


def test_a_cache_is_its_users_own_and_goes_with_its_conversation(generic, files):
    def ask(name):
        sender = Sender(user=name, scope=f"{name}'s")
        return model.ask(user(files["photo"], "What is this?"), tokens=1, request={"sender": sender}).cached_tokens

    with running(generic("llava"), gpus="cpu") as model:
        assert (ask("ann"), ask("bob")) == (0, 0) and ask("bob")
        key = "bob", model.runner.kept.prompt.views
        model.engine.forget({"ann's"})
        assert ask("bob") and model.engine.prepared.get(key)
        model.engine.forget({"bob's"})
        until(lambda: not model.runner.kept)
        assert not model.engine.prepared.get(key)


@slow
def test_an_answer_after_a_failure_within_a_prompt_is_stocks(generic, files):
    folder, calls = generic("gemma4"), []

    def fail(*_):
        calls.append(None)
        assert len(calls) != 2

    with running(folder, gpus="cpu") as model:
        model.plan.shape = replace(model.plan.shape, chunk=50)
        first = model.ask(question := user(files["photo"], "What?"), tokens=2)
        with model.runner.model.model.language_model.layers[2].register_forward_hook(fail):
            assert "failed inside the engine" in model.refusal(question, said(first), user(LONG_TEXT))
        ask_like_stock(model, folder, question, said(first), user(LONG_TEXT))


@slow
def test_chunks_that_fail_their_test_are_dropped_with_a_note_and_the_plan_follows(tmp_path, files, rig, monkeypatch):
    folder = generic_checkpoints.llava_onevision(tmp_path / "model", limit=32_768)
    planned = make_plan(Settings(model=str(folder), dtype="float32", reserve=0), imagined("24GiB"))[1]
    monkeypatch.setattr(chunks, "_attend", lambda _, query, *__, **___: (torch.zeros_like(query).transpose(1, 2), None))
    rig("24GiB", free=f"{planned.shares[0].planned}B").attach()
    with running(folder, quantize="none") as model:
        first = ask_like_stock(model, folder, question := user(files["photo"], "What is this?"))
        assert not ask_like_stock(model, folder, question, said(first), user("Why?")).cached_tokens
    assert {"no_chunks", "context_lowered"} <= {note.code for note in model.plan.notes} and model.plan.fits
    assert model.plan.shape.chunk == model.plan.shape.context < planned.shape.context


def test_vllm_takes_a_model_with_no_family():
    plan = make_plan(Settings(model="google/gemma-4-31B-it", backend="vllm"), imagined("3xA6000"))[1]
    assert plan.fits and "--pipeline-parallel-size 3" in plan.commands[0] and "max-num-seqs" not in plan.commands[0]
    assert "no_family" not in {note.code for note in plan.notes}
