"""--backend URL: against a real `transformers serve`, and against a stand-in for what a real server seldom does."""

import base64
import contextlib
import io
import socket

import av
import openai
import pytest
from gradio import media
from PIL import Image, ImageOps
from playwright.sync_api import expect

from models.conversation import Request
from models.serving.manager import Manager, make_backend
from models.settings import Settings
from tests.support import clips
from tests.support.harness import user
from tests.support.program import SMOLVLM, asking, free_port, refused, run_json, transformers_serve, until
from tests.support.scripted import InProcess
from tests.support.stand_in import StandIn

KEY = ["--backend-key", "secret"]


def content_of(part):
    return io.BytesIO(base64.b64decode(part[part["type"]]["url"].partition(",")[2]))


@pytest.mark.slow
def test_transformers_serve_answers_about_a_picture_and_a_clip(tmp_path):
    with transformers_serve(tmp_path, SMOLVLM, "float32") as server:  # bfloat16 is slow on a CPU that lacks it
        flags = ["--backend", server.url, "--model", SMOLVLM, "--max-new-tokens", 12]
        # This server cuts every picture into tiles, by its shape. A wide one has the fewest.
        cheetah = Image.open(media.get_image("cheetah1.jpg"))
        ImageOps.pad(cheetah, (1600, 400)).save(tmp_path / "wide.jpg")
        reply = run_json("ask", "What animal is this?", "--attach", tmp_path / "wide.jpg", *flags)
        assert "cheetah" in reply["text"].lower() and reply["prompt_tokens"] > 64
        clip = clips.clip(tmp_path / "clip.mp4", size=(384, 96))
        reply = run_json("ask", "What is this?", "--attach", clip, "--max-frames", 2, *flags)
        assert reply["text"] and reply["prompt_tokens"] > 2 * 64 and len(reply["media"][0]["timestamps"]) == 2


@pytest.mark.parametrize("video", ["takes", "refuses", "ignores", "crashes"])
def test_a_video_goes_whole_where_it_is_taken_and_else_as_frames_with_their_times(video, files):
    with StandIn(video) as server:
        flags = ["--backend", server.url, *KEY, "--from", 60, "--to", 68, "--max-frames", 4, "--seed", 3]
        reply = run_json("ask", "What?", "--attach", files["long"], *flags, here=True)
    [sent], times = server.streams, reply["media"][0]["timestamps"]
    assert (reply["text"], reply["completion_tokens"], sent["model"], sent["seed"]) == ("Two words", 2, "only", 3)
    assert (len(times), times[0], times[-1]) == (4, 60, 68)
    *parts, question = sent["messages"][0]["content"]
    if video == "takes":
        with av.open(content_of(parts[1])) as clip:
            assert clip.duration / 1e6 == pytest.approx(8.5, abs=0.3) and "1:00" in parts[0]["text"]
            frames = [frame.to_image() for frame in clip.decode()]
    else:
        assert [part["text"] for part in parts[::2]] == [f"Frame at {time:.1f} s:" for time in times]
        frames = [Image.open(content_of(part)) for part in parts[1::2]]
    assert [clips.read_card(frame) for frame in frames] == pytest.approx(times)
    assert question["text"] == "What?" and "media_io_kwargs" not in sent


def test_vllm_is_told_to_keep_every_frame_that_we_report(files):
    with StandIn(owner="vllm", context=32768) as server:
        flags = ["--backend", server.url, *KEY, "--max-frames", 45]
        reply = run_json("ask", "What?", "--attach", files["long"], *flags, here=True)
    [sent] = server.streams
    with av.open(content_of(sent["messages"][0]["content"][0])) as clip:
        assert len(list(clip.decode())) == len(reply["media"][0]["timestamps"]) == 45
    assert sent["media_io_kwargs"] == {"video": {"video_backend": "opencv", "num_frames": -1, "fps": -1}}
    assert sent["mm_processor_kwargs"] == {"do_sample_frames": False}


@pytest.mark.parametrize(
    ("characters", "wanted", "granted", "refusals"),
    [(95, 100, 100, 0), (95, 5000, 900, 0), (895, 200, 100, 1)],
    ids=["there is room", "there is clearly none", "our estimate is too low"],
)
def test_the_answer_gets_the_room_that_the_prompt_leaves_on_the_server(characters, wanted, granted, refusals):
    with StandIn(owner="vllm", context=1000) as server:
        flags = ["--backend", server.url, *KEY, "--context", 4096, "--max-new-tokens", wanted]
        assert run_json("ask", "x" * characters, *flags, here=True)["text"] == "Two words"
        assert ([sent["max_tokens"] for sent in server.streams], server.refusals) == ([granted], refusals)
        assert "maximum context length is 1000" in refused("ask", "x" * 1000, *flags, here=True)


def test_more_requests_than_our_own_batch_and_queue_reach_the_server_at_once():
    with StandIn(owner="vllm") as server:
        settings = Settings(backend=server.url, backend_key="secret")
        with contextlib.closing(Manager(settings)) as manager:
            manager.apply(settings).result(30)
            for _ in range(100):
                manager.submit(Request((user("hang"),)))
            until(lambda: len(server.streams) == 100, 30)
            assert manager.requests == 100


def test_a_wrong_address_key_or_model_is_a_short_message():
    assert "cannot be reached" in refused("ask", "Hi", "--backend", f"http://127.0.0.1:{free_port()}/v1", here=True)
    with StandIn(models=("one", "other")) as server:
        assert "--backend-key" in refused("ask", "Hi", "--backend", server.url, here=True)
        assert "--model: one, other" in refused("ask", "Hi", "--backend", server.url, *KEY, here=True)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"http://127.0.0.1:{mute.getsockname()[1]}"
        assert "did not answer within 1 seconds" in refused(
            "ask", "Hi", "--backend", url, "--hang-timeout", 1, here=True
        )


@pytest.mark.slow
def test_errors_time_limits_and_stop_reach_the_api_and_the_page(person, files, tmp_path, caplog):
    flags = {"backend_key": "secret", "time_limit": 4}
    with StandIn() as far, InProcess(tmp_path, make_backend, backend=far.url, **flags) as server:
        for text, status, said in (
            ("400", 400, "maximum context length is 8192"),
            ("429", 429, "is busy"),
            ("500", 503, "had an error"),
            ("cut", 503, "without finishing"),
            ("hang", 503, "time limit of 4 seconds"),
        ):
            with pytest.raises(openai.APIStatusError, match=said) as caught:
                server.chat(asking(text))
            assert caught.value.status_code == status
        assert far.hung_up.wait(10)
        far.hung_up.clear()

        me = person(server.url)
        assert me.ask("What happens?", files["clip"]) == "Two words"
        expect(me.page.locator(".strip button")).to_have_count(12)
        expect(me.page.get_by_label("Placement", exact=True)).to_be_hidden()
        assert "secret" not in me.page.content() + server.http.get("/config").text + caplog.text
        me.send("hang")
        until(lambda: far.streams[-1]["messages"][-1]["content"] == "hang")
        me.button("Stop").click()
        assert far.hung_up.wait(10)
        expect(me.answers.last).to_contain_text("Stopped")

        far.__exit__()
        server.wait_for("unresponsive")
        with pytest.raises(openai.APIStatusError, match="cannot be reached"):
            server.chat(asking("Hi"))
    assert "Traceback" not in caplog.text
