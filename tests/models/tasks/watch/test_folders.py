"""`watch` on a recorder's folder, and the searches and scans that share its catalogue."""

import datetime
import shutil
import time
from pathlib import Path

import pytest

import cli.flags
import shardchat
from models.media.decode import video
from models.media.decode.live import Follower
from models.tasks.watch.options import Source
from tests.support import camera, program
from tests.support.streams import LiveCamera, Watching, seconds_of
from tests.support.watchman import Watchman, scan

FIND = ["--find", "a red square"]


@pytest.fixture
def nvr(tmp_path):
    (folder := tmp_path / "nvr").mkdir()
    return folder


@pytest.fixture
def model():
    with Watchman() as server:
        yield server


def record(path, *starts, seconds=8):
    """The file comes whole, as when it is uploaded under another name."""
    path.parent.mkdir(exist_ok=True)
    events = [camera.Event(start) for start in starts]
    camera.film(hidden := path.with_name(f".{path.name}"), seconds, events, dusk=0, seed=0)
    return hidden.rename(path)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_python_follows_a_folder_from_now_on_for_several_things(nvr, model, tmp_path):
    record(nvr / "gate/20261225_081000.mp4", 3)
    with shardchat.connect(model.url, data_dir=tmp_path / "data", index_model=str(tmp_path)) as connected:
        with pytest.raises(shardchat.Error, match="neither a folder nor a stream"):
            connected.watch(nvr / "none", find="a car")
        events = connected.watch(nvr, find=["a red square", "a red box"], clips=tmp_path / "clips")
        record(nvr / "porch/20261225_082000.mp4", 5)
        found = [next(events), next(events)]
        with pytest.raises(shardchat.Error, match="being watched for the same things"):
            connected.watch(nvr, find=["a red box", "a red square"])
    assert [(one.camera, one.find, one.clock) for one in found] == [
        ("porch", thing, "2026-12-25T08:20:05") for thing in ("a red square", "a red box")
    ]
    assert [Path(one.clip).name for one in found] == ["porch_082005.mp4", "porch_082005_2.mp4"]
    assert video.probe(Path(found[0].clip), 60).duration > 5 and list(events) == []


@pytest.mark.parametrize("starts", [[], [0.4], [2.0], [3.6]])
def test_in_the_first_seconds_a_small_thing_is_picked_and_a_clock_is_not(nvr, starts):
    follower = Follower()
    follower.configure(100_000, has_previews=False)
    _, *picks = [one.time for one in follower.file(record(nvr / "a.mp4", *starts), 0, -1, True) if one.picture]
    assert picks == pytest.approx([start + seconds for start in starts for seconds in (0, 2)], abs=0.05)


@pytest.mark.slow
def test_after_a_kill_it_catches_up_and_tells_nothing_twice(nvr, model, tmp_path, checkpoint):
    flags = ["--backend", model.url, "--index-model", checkpoint("siglip")]
    with Watching(tmp_path, nvr, *FIND, *flags, "--cooldown", 5) as watch:
        first = record(nvr / "ch01_20261225_082000.mp4", 3)
        watch.wait_for("match")
        watch.kill()
        record(nvr / "ch01_20261225_082008.mp4")
        record(nvr / "ch01_20261225_082016.mp4", 2)
        record(nvr / "ch02_20261225_082000.mp4", 6, seconds=9)
        watch.start()
        watch.wait_for("match", 3)
        first.rename(nvr / "ch01_20261225_082000_motion.mp4")
        (nvr / "ch02_20261225_082009.mp4").write_bytes(b"The recorder lost its power here.")
        assert "cannot be read" in watch.wait_for("behind", seconds=60)["text"]
        assert watch.wait_for("offline", seconds=60)["camera"] == "ch01"
        record(nvr / "ch01_20261225_082200.mp4")
        watch.wait_for("online")
    told = sorted((one["camera"], one["clock"][-5:]) for one in watch.events("match"))
    assert told == [("ch01", "20:03"), ("ch01", "20:18"), ("ch02", "20:06")]
    (nvr / "ch01_20261225_082200.mp4").unlink()
    found = program.run("search", "red", nvr, *flags, "--data-dir", tmp_path / "data")
    assert found.returncode == 0 and "Indexing" not in found.stderr and found.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending", [[".ts"], [".mkv", "-cluster_time_limit", "500"], [".mp4", "-movflags", "frag_keyframe+empty_moov"]]
)
def test_a_file_that_grows_is_followed(nvr, model, tmp_path, ending):
    name = nvr / f"{datetime.datetime.now():%Y%m%d_%H%M%S}{ending[0]}"
    gate = LiveCamera([*ending[1:], "-flush_packets", "1", str(name)])
    try:
        gate.show(1)
        time.sleep(4)
        with Watching(tmp_path, nvr, *FIND, "--backend", model.url, "--cooldown", 1, "--index-model", nvr) as watch:
            shown = []
            for count in (1, 2):
                time.sleep(5)
                shown.append(gate.show())
                watch.wait_for("match", count, seconds=15)
    finally:
        gate.close()
    assert [seconds_of(one["clock"]) for one in watch.events()] == pytest.approx(shown, abs=2.5)


@pytest.mark.parametrize(
    ("given", "name", "url"),
    [
        ("gate=rtsp://a:p@ss/w#rd@cam:554/live", "gate", "rtsp://a:p%40ss%2Fw%23rd@cam:554/live"),
        ("rtsp://a:p%40ss@cam/live?x=1", "cam", "rtsp://a:p%40ss@cam/live?x=1"),
        ("门口=http://cam:81/v?user=a@b&password=c", "门口", "http://cam:81/v?user=a@b&password=c"),
    ],
)
def test_a_password_may_hold_anything_and_is_no_part_of_a_name(given, name, url):
    source = Source.parse(given)
    assert (source.name, source.url) == (name, url) and "ss" not in repr(source)


def test_mistakes_are_refused_without_their_secrets(nvr, model):
    wrong = {
        ("watch", nvr): "--find",
        ("watch", *FIND): "Name a recorder's folder",
        ("watch", nvr, *FIND, "--notify", "nosuch://s3cret"): "number 1 (nosuch://)",
        ("watch", *FIND, "--nope", "rtsp://ann:s3cret@cam", "--too", "rtsp://ann:s3cret@cam"): "Unrecognized",
        ("scan", "rtsp://ann:s3cret@cam/live"): "`watch` follows a stream",
        ("ask", "What?", "--attach", nvr): "`scan` and `search` take a folder",
    }
    for words, cause in wrong.items():
        said = program.refused(*words, "--backend", model.url, here=True)
        assert cause in said and "s3cret" not in said


def test_a_file_of_flags_with_a_watch_serves_a_scan_too(nvr, tmp_path):
    (config := tmp_path / "flags.toml").write_text('watch = ["nvr", "a=rtsp://cam"]\nfind = ["x", "y"]\nclips = "c"')
    watch, scanning = (cli.flags.parse([*words, "--config", str(config)]) for words in (["watch"], ["scan", "a.mp4"]))
    assert (watch.watch, watch.find) == ([str(nvr), "a=rtsp://cam"], ["x", "y"])
    assert (scanning.find, scanning.clips) == (None, None)


def test_a_repeated_scan_of_a_range_reads_no_video(nvr, model, tmp_path, monkeypatch):
    yesterday = datetime.date.today() - datetime.timedelta(1)
    clip = record(nvr / f"gate/{yesterday:%Y%m%d}_082000.mp4", 3)
    (nvr / "porch").mkdir()
    shutil.copy(clip, nvr / f"porch/{yesterday:%Y%m%d}_081958.mp4")
    shutil.copy(clip, nvr / f"porch/{datetime.date.today():%Y%m%d}_000000.mp4")
    flags = [nvr, *FIND, "--from", "yesterday 8:20:02", "--to", "Yesterday"]
    first = scan(model, tmp_path / "data", *flags)
    assert [one["camera"] for one in first["matches"]] == ["porch", "gate"]
    for name in (
        "models.media.versions._digest",
        "models.media.loader.MediaLoader._read",
        "models.tasks.footage.is_our_clip",
    ):
        monkeypatch.setattr(name, None)
    assert scan(model, tmp_path / "data", *flags)["matches"] == first["matches"]
    lines = program.run("scan", *flags, "--backend", model.url, "--data-dir", tmp_path / "data", here=True).stdout
    assert lines.startswith(f"{yesterday} 08:20:02-08:20:0") and " porch (" in lines.splitlines()[0]
    monkeypatch.undo()
    assert {one["file"] for one in scan(model, tmp_path / "data", nvr, *FIND, "--from", "today")["matches"]} == {
        f"porch/{datetime.date.today():%Y%m%d}_000000.mp4"
    }
