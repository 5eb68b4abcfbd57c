"""Where a long video's frames go: to its events, to the question, or evenly."""

from array import array
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from shardchat.models.media.loader import MediaLoader

import shardchat
from models.conversation import Attachment, Progress, Request, Scores, question
from models.index import scoring
from models.media.fit import moments
from models.media.source import Media, Source
from models.serving.manager import Manager, make_backend
from models.settings import Settings
from tests.support import clips, index_model, program
from tests.support.harness import running, user
from tests.support.scripted import InProcess
from tests.support.watchman import Watchman

STARTS = {"red": 13.1, "blue": 47.3, "green": 71.0}


@pytest.fixture(scope="module")
def yard(tmp_path_factory):
    return index_model.film(tmp_path_factory.mktemp("yard") / "yard.mp4", 120, **STARTS)


def seen(times):
    return [name for name, start in STARTS.items() if any(start <= time < start + 2 for time in times)]


def ask(server, data, prompt, *arguments):
    return program.run_json("ask", prompt, "--backend", server.url, "--data-dir", data, *arguments, here=True)


@pytest.mark.slow
def test_a_plain_question_is_shown_every_event_and_told_each_time(yard, tmp_path):
    with Watchman() as server:
        reply = ask(server, tmp_path, "What happens?", "--attach", yard)
        times = reply["media"][0]["timestamps"]
        assert len(times) == 8 and seen(times) == [*STARTS] and max(times) > 80 and "red" in reply["text"]
        assert all(f"Frame at {time:.1f} s:" in server.asked[-1][0] for time in times)
        assert any("where the picture changes (events: 3)" in note for note in reply["notes"])
        for flags in (["--sampling", "even"], ["--fps", "1"]):
            reply = ask(server, tmp_path, "What happens?", "--attach", yard, *flags)
            assert reply["media"][0]["timestamps"] == [0, 17.2, 34.2, 51.4, 68.4, 85.6, 102.6, 119.8]
        part = ask(server, tmp_path, "What?", "--attach", yard, "--from", 40, "--to", 100, "--max-frames", 2)
        assert seen(part["media"][0]["timestamps"]) == ["blue", "green"]
        few = ask(server, tmp_path, "What?", "--attach", yard, "--max-frames", 2)
        assert "There was no frame left for 1 of the events. A scan (`scan`) sees all." in few["notes"]


def test_the_pass_is_made_once_and_only_where_it_can_help(yard, files, tmp_path, monkeypatch):
    passes, stream = [], MediaLoader.stream
    monkeypatch.setattr(
        MediaLoader, "stream", lambda self, task, *rest: passes.append(task) or stream(self, task, *rest)
    )
    with Watchman() as server, shardchat.connect(server.url, data_dir=tmp_path) as model:
        model.ask("Short?", files["clip"])
        assert "changes" not in passes
        chat = model.chat()
        first, second = chat.ask("What happens?", yard), chat.ask("And then?")
        model.scan(yard)
        assert passes.count("changes") == 1 and first.media == second.media
        busy = clips.clip(tmp_path / "busy.mp4", 40)
        assert model.ask("Busy?", busy).media == model.ask("Busy?", busy, sampling="even").media


def test_the_api_keeps_even_frames_where_a_number_is_named(yard):
    with Watchman() as model, InProcess(yard.parent / "data", make_backend, backend=model.url) as server:

        def times(video, **body):
            reply = server.chat(program.asking("What?", program.part(yard, "video") | video), extra_body=body)
            return reply.media[0]["timestamps"]

        assert seen(times({})) == [*STARTS]
        even = times({}, sampling="even")
        assert seen(even) == []
        assert times({"num_frames": 8}) == times({}, media_io_kwargs={"video": {"num_frames": 8}}) == even


def test_the_pass_can_be_stopped_and_gives_way_to_the_time_limit(yard, monkeypatch):
    with Watchman() as server:
        manager = Manager(settings := Settings(backend=server.url, time_limit=20))
        try:
            manager.apply(settings).result()
            request = Request((question("What?", [Attachment(yard, yard.name)]),))
            for event in (answer := manager.submit(request)):
                if isinstance(event, Progress) and event.stage == "change":
                    answer.cancel()
            assert event.finish_reason == "cancelled" and not server.asked
            monkeypatch.setattr(scoring, "TRIAL_SECONDS", 0)
            monkeypatch.setattr(scoring, "TIME_SHARE", 1e-6)
            *_, reply = manager.submit(replace(request, cache_salt="another"))
            assert seen(reply.media[0].timestamps) == [] and "too much of the time limit" in reply.notes[-1]
        finally:
            manager.close()


@pytest.mark.slow
def test_the_question_chooses_the_frames_and_a_missing_index_model_is_a_note(yard, checkpoint, tmp_path):
    with Watchman() as server:
        options = {"data_dir": tmp_path, "sampling": "question", "max_frames": 4}
        with shardchat.connect(server.url, index_model=checkpoint("siglip"), **options) as model:
            chat = model.chat()
            assert "blue" in seen(chat.ask("Is it blue?", yard).media[0].timestamps)
            later = chat.ask("Is it green?")
            assert "green" in seen(later.media[0].timestamps) and "chosen by the question" in str(later.notes)
        with shardchat.connect(server.url, index_model=tmp_path / "none", **options) as model:
            reply = model.ask("Is it blue?", yard)
            assert seen(reply.media[0].timestamps) == [*STARTS] and "could not choose" in reply.notes[-1]


@pytest.mark.parametrize(
    "name", ["qwen2-2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen2.5", "qwen3", "smolvlm"))]
)
def test_each_family_is_told_the_true_time_of_each_uneven_frame(checkpoint, yard, name):
    events = Scores(events=((13.2, 15.2), (71.2, 73.2)))
    with running(checkpoint(name), gpus="cpu") as engine:
        reply = engine.ask(user(Attachment(yard, "yard", scores=events), "What?"), max_frames=4, tokens=2)
        prompt = engine.sequences[0].prompt
        text = engine.engine.family.markup(prompt.views[0])
    assert {13.2, 71.2} < {*reply.media[0].timestamps} and len({*reply.media[0].timestamps}) == 4
    assert sum(prompt.is_feature) == reply.media[0].tokens
    assert all(time in text for time in (("00:13", "01:11") if name == "smolvlm" else ("13.2 s", "71.2 s")))


@given(st.lists(st.tuples(st.integers(11, 200), st.integers(1, 30)), min_size=1, max_size=12), st.integers(1, 40))
def test_every_event_gets_a_frame_before_any_gets_two(layout, count):
    events, at = [], 0
    for pause, length in layout:
        events.append(tuple(0.4 * (at + pause + n) for n in range(length)))
        at += pause + length
    times = array("d", (n / 5 for n in range(2 * at + 500)))
    media = Media(0, Attachment(Path(), ""), "", Source(2, 2, "pyav", times, duration=times[-1] + 0.2))
    frames = moments.choose(media, Scores(events=tuple(events)), count)
    shares = [sum(event[0] - 0.01 <= times[frame] <= event[-1] + 0.01 for frame in frames) for event in events]
    assert len(set(frames)) == count and list(frames) == sorted(frames)
    assert sum(map(bool, shares)) == min(count, len(events))
    assert count <= len(events) or sum(shares) < count, "the still stretches keep a frame"
