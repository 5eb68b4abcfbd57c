"""`watch` on real streams: mediamtx fed by ffmpeg, and ffmpeg's own HTTP server."""

import base64
import time
from pathlib import Path

import psutil
import pytest

from models.media.decode import video
from tests.support import camera, program
from tests.support.program import free_port, until
from tests.support.streams import MEDIAMTX, PASSWORD, LiveCamera, Receiver, Relay, Watching, seconds_of
from tests.support.watchman import Watchman

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not MEDIAMTX, reason="mediamtx is not installed")]
FIND = ["--find", "a red square"]


@pytest.fixture
def relay(tmp_path):
    with Relay(tmp_path) as relay:
        yield relay


@pytest.fixture
def model():
    with Watchman() as server:
        server.flags = ["--backend", server.url, *FIND]
        yield server


def test_an_event_is_told_once_with_its_frame_and_its_clip_and_no_password(relay, model, tmp_path):
    gate = relay.camera("gate", codec=("-c:v", "libx264", "-bf", "2", "-rc-lookahead", "0", "-g", "60"))
    with Receiver(failures=1) as hook:
        flags = ["--notify", hook.url, "--notify", f"json://127.0.0.1:{free_port()}", "--clips", tmp_path / "clips"]
        with Watching(tmp_path, f"gate={relay.url('gate')}", *model.flags, *flags, "--cooldown", 4) as watch:
            asked = len(model.asked)
            time.sleep(7)
            assert len(model.asked) == asked
            shown = gate.show()
            match = watch.wait_for("match")
            assert video.probe(Path(match["clip"]), 60).duration > 2
            time.sleep(max(0, shown + 4 - time.time()))
            gate.show()  # within the cooldown
            time.sleep(10)
            gate.show()
            watch.wait_for("match", 2)
            until(lambda: len(hook.bodies) == 2)
            family = [psutil.Process(watch.process.pid), *psutil.Process(watch.process.pid).children(recursive=True)]
            assert not any("s3cr" in " ".join(one.cmdline()) for one in family)
    assert watch.process.returncode == 0 and [one["event"] for one in watch.events()] == ["match"] * 2
    assert (match["camera"], match["find"], "Something red" in match["text"]) == ("gate", "a red square", True)
    assert abs(seconds_of(match["clock"]) - shown) < 2.5
    comes, goes = camera.changes_in(Path(match["clip"]))[:2]
    assert comes > 2 and goes - comes == pytest.approx(2, abs=0.5)
    [frame] = hook.bodies[0]["attachments"]
    assert hook.bodies[0]["title"] == "gate: a red square" and base64.b64decode(frame["base64"])[:2] == b"\xff\xd8"
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".yml")
    assert b"s3cr" not in written + repr(hook.bodies).encode() and "does not take its notifications" in watch.log


def test_every_break_is_told_and_the_buffer_stays_small(relay, model, tmp_path):
    gate = relay.camera("gate")
    with Watching(tmp_path, f"gate={relay.url('gate')}", *model.flags, "--buffer", 10, "--cooldown", 0) as watch:
        gate.close()
        watch.wait_for("offline")
        gate.connect()
        watch.wait_for("online")
        gate.is_frozen = True
        assert "sends nothing" in watch.wait_for("offline", 2)["text"]
        gate.is_frozen = False
        gate.close()
        gate.connect()
        watch.wait_for("online", 2)
        gate.show(60)
        watch.wait_for("match")
        killed = time.time()
        watch.kill()
        watch.start()
        gap = watch.wait_for("offline", 3), watch.wait_for("online", 3)
        assert seconds_of(gap[0]["clock"]) <= killed <= seconds_of(gap[1]["clock"])
        time.sleep(16)
        assert len(watch.events("match")) == 1 and 2 < len(list(tmp_path.rglob("*.mkv"))) < 6


def test_a_wrong_address_or_password_is_an_error_at_the_start(relay, model, tmp_path):
    relay.camera("gate")
    causes = {
        relay.url("gate", "wrong-s3cr"): "refuses the user's name or the password",
        relay.url("porch"): "404",
        f"rtsp://ann:{PASSWORD}@127.0.0.1:{free_port()}/?token=s3cr": "connection refused",
        f"ftp://ann:{PASSWORD}@127.0.0.1/": "must begin with",
    }
    for url, cause in causes.items():
        said = program.refused("watch", f"gate={url}", *model.flags, "--data-dir", tmp_path / "data")
        assert "'gate'" in said and cause in said and "s3cr" not in said


def test_motion_jpeg_over_http(model, tmp_path):
    url = f"http://127.0.0.1:{free_port()}/video"
    porch = LiveCamera(["-f", "mpjpeg", "-listen", "1", url], rate=5, codec=("-c:v", "mjpeg", "-q:v", "5"))
    time.sleep(1)
    try:
        with Watching(tmp_path, f"porch={url}", *model.flags, "--clips", tmp_path / "clips") as watch:
            time.sleep(4)
            shown = porch.show()
            match = watch.wait_for("match")
    finally:
        porch.close()
    assert abs(seconds_of(match["clock"]) - shown) < 2 and video.probe(Path(match["clip"]), 60).duration > 2


def test_a_slow_model_is_shared_and_what_it_skips_is_a_gap(relay, model, tmp_path):
    cameras = {name: relay.camera(name) for name in ("gate", "porch")}
    sources = [f"{name}={relay.url(name)}" for name in cameras]
    with Watching(tmp_path, *sources, *model.flags, "--max-batch", 1, "--cooldown", 0) as watch:
        model.judge = lambda question, pictures: time.sleep(3) or "No"
        shown = []
        while {one["camera"] for one in watch.events("behind")} != set(cameras):
            shown += [one.show(1) for one in cameras.values()]
            time.sleep(2)
            assert len(shown) < 60
    gap = watch.events("behind")[0]
    assert "cannot keep up" in gap["text"] and shown[0] < seconds_of(gap["clock"]) < seconds_of(gap["until"])
