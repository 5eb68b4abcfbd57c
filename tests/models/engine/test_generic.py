"""Models that have no family, which stock `generate` answers."""

import json
import shutil
import threading

import pytest
import torch

from models.conversation import Delta, Progress
from models.engine import trials
from models.errors import UserError
from models.hardware.cards import imagined
from models.planning import make_plan
from models.settings import Settings
from tests.support import clips, generic_checkpoints, stock
from tests.support.harness import running, user
from tests.support.program import until
from tests.support.stock_chat import LONG_TEXT, MODELS, ask_like_stock, conversation

slow = pytest.mark.slow


@pytest.fixture(scope="session")
def generic(tmp_path_factory):
    root = tmp_path_factory.mktemp("generic")
    return lambda name: root / name if (root / name).exists() else generic_checkpoints.BUILDERS[name](root / name)


@slow
@pytest.mark.parametrize("name", MODELS)
def test_two_cards_with_broken_copies_give_stocks_tokens(name, generic, files, rig):
    machine = rig("2x24GiB", broken_peer=True).attach()
    with running(generic(name)) as model:
        probes = machine.peer_copies
        conversation(model, generic(name), files)
    assert set(model.plan.assignment.values()) == {0, 1}
    assert all(any(words in note for note in model.plan.notes) for words in ("IOMMU", "one request at a time"))
    assert (machine.peer_copies, machine.races, machine.early_frees) == (probes, 0, 0)


@slow
@pytest.mark.parametrize("name", MODELS)
def test_one_card_gives_stocks_tokens(name, generic, files, rig):
    rig("24GiB").attach()
    with running(generic(name)) as model:
        conversation(model, generic(name), files)


@slow
@pytest.mark.parametrize("name", MODELS)
def test_the_plan_bounds_the_peak(name, generic, files, rig):
    machine = rig("2x24GiB").attach()
    with running(generic(name), context=1024) as model:
        if model.engine.family.sees != "nothing":
            video = model.ask(user(files["long"], "What is this?"), tokens=2, max_frames=400)
            assert 1 < len(video.media[0].timestamps) < 400 and video.prompt_tokens < 1024
            model.ask(user(files["huge"][0], "7" * 700), tokens=2)
        overhead = model.ask(user("7"), tokens=1).prompt_tokens - 1
        full = model.ask(user("7" * (1024 - overhead - 3)), tokens=8)
        assert (full.completion_tokens, full.finish_reason) == (3, "length") and "end of the context" in full.notes[-1]
        assert "The prompt is 1024 tokens long" in model.refusal(user("7" * (1024 - overhead)))
    for share, card in zip(model.plan.shares, machine.cards, strict=True):
        assert card.peak_ever <= share.planned
    assert share.planned <= 4 * card.peak_ever  # without the tower. The simulator does not count SDPA's own masks
    assert (machine.races, machine.early_frees) == (0, 0)


@pytest.mark.slow
def test_keys_that_layers_share_cross_between_cards_unharmed(generic, files, rig):
    rig("2x24GiB", broken_peer=True).attach()
    with running(generic("gemma4")) as model:
        ask_like_stock(model, generic("gemma4"), user(files["photo"], "What is this?"))


@slow
def test_doctor_reports_on_it(generic, rig, monkeypatch):
    rig("2x24GiB").attach()
    monkeypatch.setattr(trials, "ANSWER_TOKENS", 4)
    settings = Settings(model=str(generic("llava")), dtype="float32", context=128)
    found = trials.as_planned(settings, None, lambda _: None)
    assert len(found["ours"]["picture_tokens"]) == 4 and "overlap" not in found
    assert [0 < peak["allocated"] <= peak["planned"] for peak in found["peaks"]] == [True, True]
    assert trials.stock(settings, None, found["ours"]["prompt"], 4, lambda _: None)["tokens"] == found["ours"]["tokens"]


def test_sampling_stopping_and_streaming(generic):
    with running(generic("mistral"), gpus="cpu") as model:
        greedy = model.ask(question := user("Describe it."), tokens=8)
        assert "".join(event.text for _, event in model.log if isinstance(event, Delta)) == greedy.text
        warm = [model.ask(question, tokens=8, temperature=2, seed=seed).ids for seed in (1, 1, 2)]
        assert warm[0] == warm[1] != warm[2] != greedy.ids
        assert model.ask(question, tokens=8, temperature=2, top_k=1).ids == greedy.ids
        stopped = model.ask(question, tokens=8, stop=(stop := greedy.text[3:5],))
        assert (stopped.text, stopped.finish_reason) == (greedy.text.partition(stop)[0], "stop")
        model.engine.eos_ids = {greedy.ids[2]}
        assert model.ask(question, tokens=8).ids == greedy.ids[: greedy.ids.index(greedy.ids[2]) + 1]


def test_requests_wait_their_turn_and_can_be_cancelled(generic):
    with running(generic("mistral"), gpus="cpu", max_queue=2) as model:
        model.runner.model.generation_config.suppress_tokens = list(model.engine.eos_ids)
        long, second, third, fourth = (model.submit(user("Go on."), tokens=tokens) for tokens in (4000, 2, 2, 2))
        with pytest.raises(UserError, match="queue is full"):
            model.result(fourth)
        model.engine.cancel(second)
        assert model.result(second).finish_reason == "cancelled"
        until(lambda: model.sequences[long].output_ids)
        model.engine.cancel(long)
        assert (model.result(long).finish_reason, model.result(third).finish_reason) == ("cancelled", "length")
    waits = [event for number, event in model.log if number == third and isinstance(event, Progress)]
    assert waits[:2] == [Progress("queue", 2), Progress("queue", 1)]


def test_nobody_waits_while_a_long_video_is_scored(generic, tmp_path):
    is_scoring, may_end = threading.Event(), threading.Event()

    def scorer(files):
        is_scoring.set()
        may_end.wait(60)
        return []

    question = user(clips.clip(tmp_path / "long.mp4", 20, (32, 32)), "What?")
    with running(generic("llava"), gpus="cpu") as model:
        kept, stopped = (model.submit(question, tokens=1, max_frames=2, request={"scorer": scorer}) for _ in range(2))
        assert is_scoring.wait(60) and model.ask(user("Hello"), tokens=1).completion_tokens == 1
        model.engine.cancel(stopped)
        assert model.result(stopped).finish_reason == "cancelled"
        may_end.set()
        assert len(model.result(kept).media[0].timestamps) == 2


@slow
def test_the_request_after_an_error_is_answered(generic, rig):
    machine = (cards := rig("24GiB")).attach()
    with running(generic("mistral")) as model:
        before, weights = model.ask(question := user(LONG_TEXT), tokens=2).ids, model.plan.shares[0].weights
        cards.leave_free(0, weights + 100_000)
        torch.cuda.empty_cache()
        assert "GPU 0 ran out of memory" in model.refusal(question)
        cards.leave_free(0, 2**30)
        hook = model.runner.model.lm_head.register_forward_hook(lambda *call: call[2] * torch.nan)
        assert "NaN" in model.refusal(question)
        hook.remove()
        assert model.ask(question, tokens=2).ids == before
    assert machine.out_of_memory == 1


def test_control_tokens_stay_text_and_a_video_may_become_pictures(generic, files):
    with running(generic("llava"), gpus="cpu") as model:
        reply = model.ask(user(files["clip"], text := "Is <image> or <|im_end|> here?"), tokens=1)
    ids, tokenizer = model.sequences[0].prompt.ids, model.engine.family.tokenizer
    assert (ids.count(3), ids.count(2), reply.media[0].tokens) == (6 * 16, 1, 6 * 16) and text in tokenizer.decode(ids)
    assert "shown as pictures" in reply.notes[-1]


@slow
def test_tiles_are_given_up_when_the_context_is_too_short_for_them(generic, files):
    with running(generic("internvl"), gpus="cpu", context=64) as model:
        assert model.ask(user(files["wide"], "7"), tokens=1).media[0].tokens > 4
        around = model.ask(user("7"), tokens=1).prompt_tokens
        reply = model.ask(user(files["wide"], "7" * (56 - around)), tokens=1)
    assert reply.media[0].tokens == 4 and "not in tiles" in reply.notes[-1]


@slow
def test_a_model_without_a_chat_template_continues_the_text(generic, tmp_path):
    (shutil.copytree(generic("mistral"), folder := tmp_path / "base") / "chat_template.jinja").unlink()
    with running(folder, gpus="cpu") as model:
        reply = model.ask(user("The quick"), tokens=4)
    stock_model, tokenizer = stock.load(folder)
    expected = stock_model.generate(**tokenizer("The quick", return_tensors="pt"), max_new_tokens=4)
    assert reply.ids == expected[0, -4:].tolist() and "no chat template" in reply.notes[0]


@slow
def test_quantized_on_two_cards_answers_as_on_one(generic, files, rig):
    answers = []
    for cards in ("24GiB", "2x24GiB"):
        rig(cards, broken_peer=True).attach()
        with running(generic("llava-onevision"), quantize="4bit", dtype="auto") as model:
            answers.append(model.ask(user(files["photo"], "What is this?"), tokens=4).ids)
    assert answers[0] == answers[1] and "bit" in str(model.runner.model.model.language_model)


@slow
def test_a_map_may_put_the_tower_and_a_layer_on_the_cpu(generic, files, rig):
    rig("2x24GiB", broken_peer=True).attach()
    places = {"": 1, "model.vision_tower": "cpu", "model.language_model.layers.3": "cpu", "model.image_newline": 0}
    with running(folder := generic("llava-onevision"), placement="manual", device_map=json.dumps(places)) as model:
        ask_like_stock(model, folder, user(files["photo"], "What is this?"))
    assert set(model.plan.assignment.values()) >= {1, "cpu"}


def plan_of(folder, config, **settings):
    (folder / "config.json").write_text(json.dumps(config))
    return make_plan(Settings(model=str(folder), **settings), imagined("4x48GiB"))[1]


def test_the_plan_of_gemma_4_31b(tmp_path):
    text = {"hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 60, "num_attention_heads": 32}
    text |= {"num_key_value_heads": 16, "num_global_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512}
    text |= {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "sliding_window": 1024}
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "head_dim": 72}
    vision |= {"num_attention_heads": 16, "num_key_value_heads": 16}
    plan = plan_of(tmp_path, {"model_type": "gemma4", "text_config": text, "vision_config": vision})
    assert plan.fits and (plan.shape.context, plan.shape.batch, plan.graphs) == (32768, 1, False)
    assert sum(share.weights for share in plan.shares) == pytest.approx(2 * 31_273_086_512, rel=0.001)
    windows, full = 50 * 1024 * 16 * 256, 10 * 32768 * 4 * 512
    assert sum(share.kv_cache for share in plan.shares) == 2 * 2 * (2 * windows + full), "with a snapshot"
    assert max(share.working for share in plan.shares) < 3 * 2**30


@pytest.mark.parametrize("kind", ["bert", "whisper", "vit", "its_own_code"])
def test_a_model_that_cannot_answer_is_refused(kind, tmp_path):
    with pytest.raises(UserError, match=f"'{kind}', which is not supported"):
        plan_of(tmp_path, {"model_type": kind})
