"""What is read is accounted for: speech, the fields of a message, reasoning, and things that come to rest."""

import contextlib
import json
import re

import av
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import shardchat
from models.backends import remote
from models.backends.deltas import UnopenedBlock
from models.conversation import Cue, Delta, Request
from models.media.windows import Divider
from models.serving.manager import Manager, make_backend
from models.settings import Settings
from tests.support import camera, program
from tests.support.camera import Event
from tests.support.harness import user
from tests.support.program import asking
from tests.support.scripted import InProcess
from tests.support.stand_in import StandIn
from tests.support.tab import Tab
from tests.support.watchman import Watchman

SENTENCE = "and so in point{number}x we come to see how the rivers carry their sand to the sea"
PICTURE = "data:image/png;base64,AAAAAAAA"


def lecture(path, minutes, slide_seconds=90):
    """Plain slides at a frame a second, with a sentence of subtitles every five seconds."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=1, options={"preset": "ultrafast"})
        stream.width, stream.height = 64, 36
        for second in range(minutes * 60):
            shade = 40 + second // slide_seconds * 70 % 200
            container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (64, 36), (shade,) * 3))))
        container.mux(stream.encode())

    def stamp(time):
        return f"{time // 3600:02}:{time // 60 % 60:02}:{time % 60:02},000"

    cues = (f"{n}\n{stamp(5 * n)} --> {stamp(5 * n + 4)}\n{SENTENCE.format(number=n)}\n" for n in range(minutes * 12))
    path.with_suffix(".srt").write_text("\n".join(cues))
    return path


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    return lecture(tmp_path_factory.mktemp("talk") / "talk.mp4", 6)


def run(server, data, *arguments):
    return program.run_json(*arguments, "--backend", server.url, "--data-dir", data, here=True)


def points(texts):
    return {int(number) for text in texts for number in re.findall(r"point(\d+)x", text)}


def test_speech_makes_a_scans_windows_and_lengthens_its_texts(talk, tmp_path):
    with Watchman() as server:
        windows = run(server, tmp_path, "scan", talk)["windows"]
    assert all(15 < one["end"] - one["start"] <= 30.001 and not one["still"] for one in windows)
    assert [one["start"] for one in windows] == [0] + [one["end"] for one in windows[:-1]]
    assert points(text for text, pictures in server.asked if pictures) == set(range(72))
    assert not any("Nothing moves" in text for text, _ in server.asked)
    *limits, summary = (body["max_tokens"] for body in server.bodies)
    assert min(limits) > 128 and summary > 384


@pytest.mark.slow
def test_every_word_meets_the_prompt_however_small_the_context(talk, tmp_path):
    with Watchman(context=900) as server:
        run(server, tmp_path, "scan", talk, "--prompt", "Which river?", "--window", 300, "--max-new-tokens", 40)
    assert points(text for text, pictures in server.asked if pictures and text.endswith("Which river?")) == {*range(72)}
    assert {body["max_tokens"] for body in server.bodies} == {40}


@given(
    st.sets(st.integers(1, 299), max_size=12),
    st.lists(st.tuples(st.integers(0, 239), st.integers(0, 80)), max_size=8),
    st.sampled_from([1, 7, 30]),
    st.integers(1, 8),
)
def test_windows_with_speech_leave_no_gap_and_keep_their_limits(changes, spoken, longest, most):
    divider = Divider([frame / 10 for frame in range(1200)], longest, most)
    cues = [Cue(start / 2, (start + length) / 2, "Word") for start, length in sorted(spoken)]
    windows = divider.with_speech(divider.divide([4 * one for one in sorted(changes)], 0, 120), cues)
    samples = [sample for window in windows for sample in window.samples]
    assert [one.start for one in samples] == [0] + [one.end for one in samples[:-1]] and samples[-1].end == 120
    assert [one.frame for one in samples] == sorted(one.frame for one in samples)
    assert all(w.still or (0 < w.end - w.start <= longest + 1e-6 and len(w.samples) <= most) for w in windows)
    assert not any(w.still and w.start <= cue.start < w.end for w in windows for cue in cues)


@pytest.mark.parametrize("minutes", [6, pytest.param(60, marks=pytest.mark.slow)])
def test_words_get_the_room_that_still_frames_do_not_need(tmp_path, minutes):
    talk = lecture(tmp_path / "talk.mp4", minutes)
    with Watchman() as server:
        reply = run(server, tmp_path, "ask", "What?", "--attach", talk, "--context", 32768 * minutes // 60)
    assert points(text for text, _ in server.asked) == set(range(minutes * 12))
    assert len(reply["transcript"]) == minutes * 12 and "left out" not in str(reply["notes"])
    assert len(reply["media"][0]["timestamps"]) >= min(minutes * 60 // 90, 32)


def test_words_that_are_left_out_are_said_first_and_the_model_is_told(talk, tmp_path):
    with Watchman() as server:
        reply = run(server, tmp_path, "ask", "What?", "--attach", talk, "--context", 1024)
    assert "were left out" in reply["notes"][0] and "scan" in reply["notes"][0]
    assert "on are left out" in server.asked[-1][0]


def test_words_that_take_more_tokens_than_was_estimated_are_shortened(talk, checkpoint, tmp_path):
    with shardchat.load(checkpoint("qwen2"), gpus="cpu", max_new_tokens=4, data_dir=tmp_path, context=2500) as model:
        chat = model.chat()
        first, second = chat.ask("What?", talk), chat.ask("And then?")
    assert "were left out" in first.notes[0] and len(first.transcript) > 20
    assert second.transcript == first.transcript and second.cached_tokens > 1000


def test_words_that_another_server_refuses_are_shortened(talk, tmp_path):
    with Watchman(context=3000) as server:
        reply = run(server, tmp_path, "ask", "What?", "--attach", talk, "--context", 4096)
    assert "were left out" in reply["notes"][0]
    assert points(text for text, _ in server.asked) == set(range(len(reply["transcript"]))) != set()


@pytest.mark.parametrize("is_there_at_first", [False, True])
def test_an_appearance_goes_before_a_return_to_the_empty_scene(tmp_path, is_there_at_first):
    things = [
        Event(0 if is_there_at_first else 6, 0.2, seconds=8),
        Event(20, 0.5, colour=(30, 30, 220), seconds=6),
        Event(32, 0.5, colour=(240, 240, 40), seconds=6),
    ]
    clip = camera.film(tmp_path / "yard.mp4", 44, things, dusk=0.3)
    with Watchman() as server:
        times = run(server, tmp_path, "ask", "What?", "--attach", clip, "--max-frames", 4)["media"][0]["timestamps"]
    assert all(any(map(thing.holds, times)) for thing in things)


UNSHOWN = [
    (asking("What?") | {"images": ["AAAAAAAA"]}, "images"),
    (asking("What?") | {"videos": ["a.mp4"]}, "videos"),
    (asking("What?") | {"experimental_attachments": [{"url": "a.png"}]}, "experimental_attachments"),
    (asking("What?") | {"custom_content": {"attachments": [{"url": "a.png"}]}}, "custom_content"),
    (asking("What?") | {"scan": PICTURE}, "scan"),
    ({"role": "user", "content": [{"type": "text", "text": "What?", "image_url": {"url": "a.png"}}]}, "image_url"),
    ({"role": "user", "content": [{"type": "image", "source": {"type": "base64", "data": "AAAA"}}]}, "source"),
    ({"role": "user", "content": [{"type": "image", "image": PICTURE, "text": "What?"}]}, "text"),
    ({"role": "user", "content": None, "parts": [{"text": "What?"}]}, "parts"),
]


def test_a_field_that_the_model_would_not_be_given_is_refused_or_noted(tmp_path):
    labelled = asking("Hi") | {"images": [], "mood": "calm", "id": "m1"}
    with Watchman() as other, InProcess(tmp_path / "data", make_backend, backend=other.url) as server:
        for message, name in UNSHOWN:
            with pytest.raises(openai.BadRequestError, match=rf"\.{name}"):
                server.chat(message)
        for message, name in UNSHOWN[:-1]:
            with pytest.raises(openai.BadRequestError, match=rf"\.{name}"):
                server.client.responses.create(model="any", input=[message])
        with pytest.raises(openai.BadRequestError, match="images"):
            server.chat(asking("What?"), extra_body={"images": ["AAAAAAAA"]})
        assert not other.asked
        assert server.chat(labelled).notes == ["These fields are unknown here, and had no effect: message.mood."]

        with shardchat.connect(other.url, data_dir=tmp_path) as model:
            for message, name in UNSHOWN:
                with pytest.raises(shardchat.Error, match=rf"\.{name}"):
                    model.chat(messages=[message])
            assert "message.mood" in model.chat(messages=[labelled]).ask("And?").notes[-1]

        entries = [{"messages": [message]} for message in (UNSHOWN[0][0], labelled)]
        (listed := tmp_path / "list.jsonl").write_text("\n".join(map(json.dumps, entries)))
        output = tmp_path / "out.jsonl"
        program.run("batch", listed, "--output", output, "--backend", other.url, "--data-dir", tmp_path, here=True)
        refused, answered = map(json.loads, output.read_text().splitlines())
        assert "message.images" in refused["error"] and "message.mood" in answered["notes"][-1]


def events_of(deltas, answers=1, finish_reason="stop"):
    with StandIn() as other:
        other.finish_reason = finish_reason
        manager = Manager(settings := Settings(backend=other.url, backend_key="secret"))
        with contextlib.closing(manager):
            manager.apply(settings).result()
            for number in range(1, answers + 1):
                if number == answers:
                    other.deltas = [{"content": one} if isinstance(one, str) else one for one in deltas]
                *events, reply = manager.submit(Request((user("Hi"),), settings.generation))
    return [one for one in events if isinstance(one, Delta)], reply


@pytest.mark.parametrize(
    ("deltas", "reasoning", "text"),
    [
        (["Hm", ".\n</th", "ink>", "\n\nYes"], "Hm.", "Yes"),
        (["Hm.</think>391"], "Hm.", "391"),
        (["</think>", "Yes"], "", "Yes"),
        (["◁think▷Hm.", "◁/think▷Yes"], "Hm.", "Yes"),
        ([{"reasoning_content": "Hm."}, "</think>", "\n\nYes"], "Hm.", "Yes"),
        ([{"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]}, "Yes"], "Hm.", "Yes"),
        ([{"refusal": "I cannot."}], "", "I cannot."),
        (["End it with `", "</think>", "`."], "", "End it with `</think>`."),
        (["BEGIN </think> AFTER END"], "", "BEGIN </think> AFTER END"),
    ],
)
def test_another_servers_reasoning_is_found_with_thinking_off(deltas, reasoning, text):
    streamed, reply = events_of(deltas)
    assert (reply.reasoning, reply.text) == (reasoning, text)
    assert "".join(one.text for one in streamed if not one.is_reasoning) == text


def test_reasoning_that_went_out_as_the_answer_is_taken_back(tmp_path):
    streamed, reply = events_of(["Hm.", "\n</think>", "\n\nYes"], answers=2)
    assert [(one.text, one.retracts) for one in streamed if one.is_reasoning] == [("Hm.", True)]
    assert (reply.reasoning, reply.text) == ("Hm.", "Yes") and "only at its end" in reply.notes[-1]
    with StandIn(models=("llava",)) as other:
        other.deltas = [{"content": "Hm."}, {"content": "</think>Yes"}]
        with InProcess(tmp_path, make_backend, backend=other.url, backend_key="secret") as server:
            assert server.client.responses.create(model="any", input="Hi").output_text == "Yes"
        with InProcess(tmp_path, make_backend, backend=other.url, backend_key="secret") as server, Tab(server) as tab:
            stored = tab.ask("Hi")
            assert (stored["reasoning"], stored["text"]) == ("Hm.", "Yes")
        with shardchat.connect(other.url, backend_key="secret", data_dir=tmp_path) as model:
            (chat := model.chat()).ask("Hi")
            assert chat.messages[-1]["content"] == "Yes"


def test_an_answer_that_a_content_filter_ended_says_so():
    _, reply = events_of(["Once upon"], finish_reason="content_filter")
    assert reply.text == "Once upon" and "content filter" in reply.notes[0]


def test_an_unknown_models_answer_is_held_only_for_a_moment(monkeypatch, files):
    monkeypatch.setattr(remote, "DOUBT_SECONDS", 0.01)
    with Watchman() as other, contextlib.closing(Manager(settings := Settings(backend=other.url))) as manager:
        other.stalls = True
        manager.apply(settings).result()
        answer = manager.submit(Request((user(files["photo"], "What?"),), settings.generation))
        assert next(one.text for one in answer if isinstance(one, Delta)) == "Half"


@given(st.lists(st.sampled_from(["a", " ", "`", "</th", "ink>", "</think>", "<think>", "\n"])), st.booleans())
def test_looking_for_a_lone_tag_loses_no_text(pieces, is_held):
    block, passed = UnopenedBlock(False, is_held), ""
    for number, piece in enumerate([*pieces, ""]):
        was_found = block.is_found
        new = block.add(piece, final=number == len(pieces))
        passed = new.removeprefix("<think>") if block.is_found and not was_found else passed + new
    assert passed == "".join(pieces)
