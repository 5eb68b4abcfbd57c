"""The Python API. test_packaging.py runs the README's example from an installed package."""

import asyncio
import copy
import gc
import json
import os
import pickle
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from PIL import Image

import shardchat
from models.results import Reply
from scripts import stub
from tests.support import clips, pdfs, stock
from tests.support.harness import said, user
from tests.support.program import ROOT, asking, free_port, is_gone, part, run_json, until
from tests.support.stand_in import StandIn

QWEN_72B = "Qwen/Qwen2-VL-72B-Instruct"


@pytest.fixture(scope="module")
def model(checkpoint):
    with shardchat.load(checkpoint("qwen2"), gpus="cpu", dtype="float32", max_new_tokens=8) as model:
        yield model


def like_stock(folder, reply, *messages):
    return reply.text == stock.text(folder, stock.answer(folder, messages, reply.media, reply.completion_tokens)[1])


def test_ask_gives_stocks_answer_with_the_fields_of_ask_json(model, checkpoint, files):
    reply = model.ask("What is this?", files["clip"], str(files["photo"]), max_new_tokens=5, max_frames=4)
    assert like_stock(checkpoint("qwen2"), reply, user(files["clip"], files["photo"], "What is this?"))
    assert (reply.completion_tokens, len(reply.media[0].timestamps), str(reply)) == (5, 4, reply.text)
    assert set(reply) == set(Reply().to_json()) == set(shardchat.Reply.__annotations__) - {"logprobs", "videos"}
    assert json.loads(json.dumps(reply)) == reply and reply.notes[:-1] == model.plan.notes
    assert model.ask("Hi").completion_tokens == 8, "a question's options hold for that question alone"


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda reply: pickle.loads(pickle.dumps(reply))])
def test_a_result_and_its_parts_are_dicts_with_attributes_and_stay_so_when_copied(model, files, duplicate):
    original = model.ask("When?", files["clip"], clock="8:20:00", max_frames=2, max_new_tokens=2, top_logprobs=1)
    reply = duplicate(original)
    assert reply == original == json.loads(json.dumps(reply)) and str(reply) == reply["text"]
    parts = [reply, reply.run, reply.media[0], reply.videos[0], reply.logprobs[0], reply.logprobs[0].top_logprobs[0]]
    names = ["Reply", "Run", "Shown", "Video", "Logprob", "Logprob"]
    assert [type(part) for part in parts] == [getattr(shardchat, name) for name in names]
    assert all(isinstance(part, dict) for part in parts) and {type(note) for note in reply.notes} == {str}
    assert reply.videos[0].clocks[0] == "08:20:00" and set(parts[-1]) == {"token", "logprob"}
    assert not hasattr(reply, "fingerprint") and not hasattr(reply.media[0], "origin")


def test_a_reply_without_videos_or_logprobs_has_those_attributes_and_not_those_keys(model):
    reply = model.ask("Hi", max_new_tokens=1)
    assert (reply.videos, reply.logprobs) == ([], None) and not {"videos", "logprobs"} & set(reply)


@pytest.mark.parametrize(("module", "name"), [("_results", "Reply"), ("_batch", "Row"), ("_scan", "Timeline")])
def test_a_result_that_an_earlier_release_pickled_opens(module, name):
    stored = f"cshardchat.{module}\n{name}\n)RVnotes\n]s.".encode()
    assert type(pickle.loads(stored)) is getattr(shardchat, name) and pickle.loads(stored).notes == []


@pytest.mark.parametrize("verbose", [False, True])
def test_verbose_prints_each_note_once(verbose, files, capsys):
    with StandIn() as server, shardchat.connect(server.url, api_key="secret", verbose=verbose) as model:
        *_, reply = (model.ask("What?", files["clip"], max_frames=2) for _ in range(2))
    printed = sorted(line for line in capsys.readouterr().err.splitlines() if line.startswith("Note: "))
    assert reply.notes and printed == (sorted(f"Note: {note}" for note in reply.notes) if verbose else [])


def test_a_time_range(model, files):
    times = model.ask("When?", files["long"], start="1:00", end=70.0).media[0].timestamps
    assert (times[0], times[-1]) == (60, 70)


@pytest.mark.parametrize("mode", ["RGB", "CMYK", "RGBA"])
def test_a_pillow_image_is_answered_as_its_file_is_also_when_stored_sideways(model, files, tmp_path, mode):
    (exif := Image.Exif())[0x0112] = 6
    path = tmp_path / ("sideways.png" if mode == "RGBA" else "sideways.jpg")
    Image.open(files["wide"]).transpose(Image.ROTATE_90).convert(mode).save(path, exif=exif.tobytes())
    by_path, by_image = (model.ask("What is this?", file) for file in (path, Image.open(path)))
    assert (by_image.text, by_image.media) == (by_path.text, by_path.media) and by_image.media[0].width == 252


def test_a_stream_gives_the_same_text_and_leaving_it_stops_the_answer(model):
    stream = model.stream("Hello", max_new_tokens=30)
    pieces = list(stream)
    assert len(pieces) > 1 and "".join(pieces) == stream.reply.text == model.ask("Hello", max_new_tokens=30).text
    outcomes = []
    model._manager.admission.observers.append(lambda answer, outcome: outcomes.append(outcome.finish_reason))
    for _ in model.stream("Hello", max_new_tokens=4000):
        break
    assert until(lambda: outcomes) == ["cancelled"]
    model._manager.admission.observers.clear()


def test_a_chat_remembers_its_turns_and_not_its_mistakes(model, checkpoint, files):
    chat = model.chat(max_new_tokens=6)
    first = chat.ask("What is this?", Image.open(files["other"]))
    with pytest.raises(shardchat.Error, match=r"'nowhere\.mp4' cannot be used"):
        chat.ask("And this?", "nowhere.mp4")
    second = chat.ask("Why?")
    assert like_stock(checkpoint("qwen2"), second, user(files["other"], "What is this?"), said(first), user("Why?"))
    assert second.cached_tokens >= first.prompt_tokens and second.completion_tokens == 6
    folder = chat._sources._folder.path
    del chat
    gc.collect()
    assert not folder.exists()


def test_it_answers_in_a_running_event_loop_and_in_several_threads(model):
    async def cell(prompt):
        return model.ask(prompt).text, "".join(model.stream(prompt))

    prompts = ["One?", "Two?", "Three?"]
    with ThreadPoolExecutor() as threads:
        answers = list(threads.map(lambda prompt: asyncio.run(cell(prompt)), prompts))
    assert answers == [(model.ask(prompt).text,) * 2 for prompt in prompts] and len(set(answers)) == 3


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        (lambda model: model.ask(" "), "prompt is empty"),
        (lambda model: model.ask(ROOT), "prompt comes first"),
        (lambda model: model.ask("?", ["a.png"]), "not list"),
        (lambda model: model.ask("?", max_tokens=3), "Did you mean `max_new_tokens`"),
        (lambda model: model.ask("?", gpus="0"), "shardchat.load"),
        (lambda model: model.ask("?", temperature=9), "temperature"),
        (lambda model: model.ask("?", start="noon"), "not a time"),
        (lambda model: model.ask("7" * 5000), "context holds 4096"),
        (lambda model: model.chat(start=1), "no option `start`"),
        (lambda model: shardchat.load(gpus="first"), "0,1,2,3"),
        (lambda model: shardchat.load(device_map={"": 0}, placement="single"), 'implies `placement="manual"`'),
        (lambda model: shardchat.plan(QWEN_72B, cards="many"), "2x8GiB"),
        (lambda model: shardchat.plan("./no/such/folder", cards="8GiB"), "neither a folder"),
        (lambda model: shardchat.connect("localhost"), "URL"),
        (lambda model: shardchat.connect("local"), "URL"),
        (lambda model: shardchat.connect(f"http://127.0.0.1:{free_port()}"), "cannot be reached"),
    ],
)
def test_every_mistake_is_one_kind_of_error(model, mistake, said):
    with pytest.raises(shardchat.Error, match=said):
        mistake(model)


@pytest.mark.parametrize("backend", ["local", "vllm"])
def test_a_plan_is_that_of_plan_json(backend):
    plan = shardchat.plan(QWEN_72B, cards="8x23GiB", backend=backend)
    assert plan == run_json("plan", "--model", QWEN_72B, "--cards", "8x23GiB", "--backend", backend, here=True)
    assert set(plan) <= set(shardchat.Plan.__annotations__) and plan.cards[7].gpu == 7


def test_a_plan_takes_pythons_own_values_and_not_fitting_is_no_error(checkpoint, monkeypatch):
    assert shardchat.plan(QWEN_72B, cards="2x8GiB").fits is False
    monkeypatch.setenv("SHARDCHAT_CONTEXT", "512")
    plan = shardchat.plan(checkpoint("qwen2"), "4x8GiB", gpus=[1, 3], device_map={"": 3}, dtype=None)
    assert ([card.gpu for card in plan.cards], set(plan.device_map.values()), plan.context) == ([1, 3], {3}, 512)
    assert shardchat.plan(checkpoint("qwen2"), "8GiB", context=256).context == 256


def test_the_stub_for_editors_is_current():
    assert (ROOT / "shardchat/_types.pyi").read_text() == stub.stub(), "run `make docs`"


def test_another_shardchat_answers_as_through_its_own_api(served, files):
    expected = served.chat(asking("What is this?", part(files["clip"], "video"), part(files["photo"])))
    with shardchat.connect(served.url, max_new_tokens=8) as model:
        reply = model.ask("What is this?", files["clip"], files["photo"])
        times = model.ask("When?", files["long"], start=60, end=68, max_frames=4).media[0].timestamps
    assert (reply.text, reply.media) == (expected.choices[0].message.content, expected.media)
    assert "Sampled 12 frames of 'clip.mp4'" in reply.notes[-1] and (len(times), times[0], times[-1]) == (4, 60, 68)


def test_any_other_server_gets_frames_and_closing_ends_the_decoder(tmp_path):
    before = set(psutil.Process().children())
    with StandIn("refuses") as server:
        with shardchat.connect(server.url, api_key="secret") as model:
            assert model.ask("What?", clips.clip(tmp_path / "a.mp4"), max_frames=2).text == "Two words"
            started = set(psutil.Process().children()) - before
        assert [one["type"] for one in server.streams[0]["messages"][0]["content"]].count("image_url") == 2
    assert started and all(map(is_gone, started))
    with pytest.raises(shardchat.Error, match="has been closed"):
        model.ask("Still there?")


def test_importing_is_light_and_leaves_a_users_own_packages_alone(tmp_path):
    (tmp_path / "models").mkdir()
    for name in ("models/__init__.py", "cli.py", "app.py"):
        (tmp_path / name).write_text("OWN = True")
    code = """
import os, sys
before = list(sys.path), dict(os.environ)
import shardchat
assert not {"torch", "transformers", "gradio", "numpy", "openai", "models", "cli", "app"} & set(sys.modules)
assert before == (sys.path, dict(os.environ))
import app, cli, models
assert app.OWN and cli.OWN and models.OWN
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)


def test_models_never_imports_itself_by_name():
    """As `shardchat.models`, that would reach a user's own package."""
    assert [
        path for path in ROOT.glob("models/**/*.py") if re.search(r"(?m)^ *(from|import) models\b", path.read_text())
    ] == []


ENDINGS = {
    "ctrl-c in a load": ("print(flush=True)\nshardchat.load(MODEL, gpus='cpu')", signal.SIGINT),
    "ctrl-c in an answer": (
        "with shardchat.load(MODEL, gpus='cpu') as model:\n"
        " for text in model.stream('Hello', max_new_tokens=4000): print(flush=True)",
        signal.SIGINT,
    ),
    "no close": ("model = shardchat.load(MODEL, gpus='cpu')\nprint(flush=True)\ninput()", None),
    "an exception": ("with shardchat.load(MODEL, gpus='cpu'):\n print(flush=True)\n input()\n 1 / 0", None),
    "a kill": ("model = shardchat.load(MODEL, gpus='cpu')\nprint(flush=True)\ninput()", signal.SIGKILL),
}


@pytest.mark.parametrize("how", [pytest.param(how, marks=() if "load" in how else pytest.mark.slow) for how in ENDINGS])
@pytest.mark.slow
def test_a_script_leaves_no_process_however_it_ends(how, checkpoint, tmp_path):
    code, sent = ENDINGS[how]
    (tmp_path / "script.py").write_text(f"import shardchat\nMODEL = {str(checkpoint('qwen2'))!r}\n{code}")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    script = psutil.Popen([sys.executable, tmp_path / "script.py"], env=os.environ | {"PYTHONPATH": str(ROOT)}, **pipes)
    script.stdout.readline()
    started = until(lambda: len(found := script.children(recursive=True)) > 1 and found)  # the worker and its decoder
    if sent:
        script.send_signal(sent)
    script.communicate(b"" if sent else b"\n", timeout=60)
    until(lambda: all(map(is_gone, started)), 20 if sent == signal.SIGKILL else 1)


def test_a_range_or_pages_without_a_file_are_for_the_earlier_one_and_for_that_question_alone(model, files, tmp_path):
    chat = model.chat(max_new_tokens=1, max_pixels=4096)
    whole = chat.ask("A", files["clip"], pdfs.pdf(tmp_path / "a.pdf")).media
    ranged, paged = chat.ask("B", start=2, end=3).media, chat.ask("C", pages=2).media
    assert (ranged[0].timestamps[0], ranged[0].timestamps[-1]) == (2, 3)
    assert [one.page for one in paged] == [None, 2] and chat.ask("D").media == whole
    with pytest.raises(shardchat.Error, match="needs a video"):
        model.ask("E", files["photo"], start=1)
