import csv
import io
import itertools
import shutil

import av
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardchat
from models.media.loader import MediaLoader
from models.media.windows import Divider
from models.results import Reply, TokenLogprob
from models.tasks import odds
from models.tasks.asker import Asker
from tests.support import camera, clips
from tests.support.camera import Event, changes_in
from tests.support.watchman import Watchman, scan

EVENTS = [Event(9.1), Event(23.3, 0.2, 0.7, speed=0.1)]


@pytest.fixture(scope="module")
def yard(tmp_path_factory):
    return camera.film(tmp_path_factory.mktemp("camera") / "yard.mp4", 32, EVENTS, dusk=0.3)


def assert_covers(windows, start, end):
    assert [one["start"] for one in windows] == [start] + [one["end"] for one in windows[:-1]]
    assert windows[-1]["end"] == pytest.approx(end)


def test_a_scan_shows_the_events_and_one_frame_of_each_still_stretch(yard, tmp_path):
    with Watchman() as server:
        found = scan(server, tmp_path, yard, "--output", tmp_path / "out.csv")
        windows, asked = found["windows"], len(server.asked)
        assert_covers(windows, 0, found["duration"])
        assert [one["still"] for one in windows] == [True, False, True, False, True]
        assert ["red" in one["text"] for one in windows] == [False, True, False, True, False]
        assert [len(one["timestamps"]) for one in windows] == [1] * 5
        assert (found["summary"], found["matches"], found["duration"]) == ("Red things: 2.", [], 32)
        assert found["run"]["model"] == "watchman"
        rows = list(csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text("utf-8-sig"))))
        assert rows[1]["text"].startswith("'=Something") and rows[1]["file"] == "yard.mp4"

        for ending in ("srt", "vtt"):
            output = tmp_path / f"out.{ending}"
            assert scan(server, tmp_path, yard, "--output", output) | {"run": found["run"]} == found
            with av.open(str(output)) as subtitles:
                starts = [float(one.pts * one.time_base) for one in subtitles.demux() if one.size]
            assert starts == [one["start"] for one in windows] and "<b>" not in output.read_text()
        assert len(server.asked) == asked


def test_a_summary_that_the_model_leaves_empty_is_noted(yard, tmp_path, monkeypatch):
    usual = Asker.answers
    monkeypatch.setattr(Asker, "answers", lambda self, asked, _: usual(self, asked, lambda reply: ["", False]))
    with Watchman() as server:
        found = scan(server, tmp_path, yard)
    assert found["summary"] == "" and "There is no summary. The model wrote nothing." in found["notes"]


def test_texts_and_a_summary_that_stop_at_the_limit_are_noted(yard, tmp_path):
    with Watchman() as server:
        notes = scan(server, tmp_path, yard, "--to", 12, "--max-new-tokens", 1)["notes"]
    assert "windows stop at 1 tokens" in str(notes) and "The summary stops at its limit" in str(notes)


@pytest.mark.slow
def test_a_scan_that_was_cut_short_repeats_no_finished_window(yard, tmp_path):
    with Watchman(budget=3) as server:
        assert "Out of credit" in scan(server, tmp_path, yard, "--max-batch", 1, status=2)
        server.budget = 100
        assert len(scan(server, tmp_path, shutil.copy(yard, tmp_path / "renamed.mp4"))["windows"]) == 5
        assert len(set(server.asked)) == len(server.asked) == 6
        scan(server, tmp_path, yard, "--prompt", "Who is there?", "--to", 5)
        assert server.asked[6][0].endswith("Who is there?")


@pytest.mark.parametrize("yes", [None, (0.03, 0.37), pytest.param((0.83, 0.99), marks=pytest.mark.slow)], ids=str)
def test_find_gives_the_stretches_whatever_the_bias_of_the_model(yard, tmp_path, yes):
    with Watchman(yes) as server, shardchat.connect(server.url, data_dir=tmp_path) as model:
        found = model.scan(yard, find="a red thing")
        assert [(match.start, match.end) for match in found.matches] == [
            (pytest.approx(event.start, abs=0.5), pytest.approx(event.start + 2, abs=0.7)) for event in EVENTS
        ]
        assert any("taken at its word" in note for note in found.notes) == (yes is None)
        [always] = model.scan(yard, find="a red thing", start=9.4, end=10.8).matches
        assert (always.start, always.end) == (9.4, 10.8)


def test_a_find_that_is_run_again_asks_nothing_and_gives_the_same(yard, tmp_path):
    with Watchman((0.03, 0.37)) as server:
        found = scan(server, tmp_path, yard, "--find", "a red thing")
        asked = len(server.asked)
        again = scan(server, tmp_path, yard, "--find", "a red thing")
    assert len(found["matches"]) == 2
    assert (again["matches"], again["notes"], len(server.asked)) == (found["matches"], found["notes"], asked)


@pytest.mark.parametrize("find", [(), ("--find", "a red thing")], ids=["describing", "finding"])
def test_only_the_video_is_hashed_and_probed_and_none_of_its_frames(yard, tmp_path, monkeypatch, find):
    read = []
    usual = MediaLoader._read
    monkeypatch.setattr(
        MediaLoader, "_read", lambda self, file, *rest: read.append(file.path) or usual(self, file, *rest)
    )
    with Watchman() as server:
        scan(server, tmp_path, yard, *find)
        assert sum(pictures for _, pictures in server.asked) >= 5
    assert read == [yard]


def test_a_folder_is_one_timeline_and_a_long_one_is_summed_up_in_levels(yard, tmp_path):
    (night := tmp_path / "night").mkdir()
    for name in ("夜 2.MP4", "夜 10.mp4", "夜 1.mp4"):
        shutil.copy(yard, night / name)
    for name in ("._夜 1.mp4", "夜 3.mp4", "notes.txt"):
        (night / name).write_text("no video")
    with Watchman(context=420) as server:
        found = scan(server, tmp_path, night, "--from", "0:20", "--output", tmp_path / "night.md")
    assert_covers(found["windows"], 20, 96)
    assert [name for name, _ in itertools.groupby(one["file"] for one in found["windows"])] == [
        "夜 1.mp4",
        "夜 2.MP4",
        "夜 10.mp4",
    ]
    assert found["summary"] == "Red things: 5." and sum(not pictures for _, pictures in server.asked) > 2
    assert [note for note in found["notes"] if "cannot be used" in note and "夜 3.mp4" in note]
    assert "(夜 2.MP4 at 0:09)" in (text := (tmp_path / "night.md").read_text()) and "<b>" not in text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.mp4"], "no such file"),
        (["photo.png"], "not a video"),
        (["yard.mp4", "--output", "out.xlsx"], ".srt"),
        (["yard.mp4", "--output", "nowhere/out.md"], "cannot be written"),
        (["yard.mp4", "--window", "0"], "--window"),
        (["yard.mp4", "--from", "5:00"], "0:32 long"),
    ],
)
def test_a_mistake_is_named_before_anything_is_asked(yard, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    shutil.copy(yard, tmp_path)
    clips.photo(tmp_path / "photo.png")
    with Watchman() as server:
        assert cause in scan(server, tmp_path, *arguments, status=2) and not server.asked


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "blip2"])
def test_a_local_model_is_shown_every_chosen_frame(checkpoint, tmp_path, name):
    clip = camera.film(tmp_path / "busy.mp4", 12, [Event(3, 0.1, speed=0.1, seconds=5.5)], dusk=0)
    with shardchat.load(checkpoint(name), gpus="cpu", max_new_tokens=4, data_dir=tmp_path) as model:
        found = model.scan(clip, prompt="What is it")
        assert [len(one.timestamps) for one in found.windows] == [1, 3, 1]
        assert all(one.text for one in found.windows)
        assert found.summary and "no summary" not in str(found.notes)
        assert_covers(model.scan(clip, find="a red thing").windows, 0, 12)


@pytest.mark.slow
@pytest.mark.parametrize(
    "how",
    [{"noise": 15, "pulse": 10}, {"clock": 0.11, "dusk": 0.7}, {"size": (640, 360), "rate": 10}, {"rate": 1}],
    ids=str,
)
def test_only_events_are_change(tmp_path, how):
    events = [Event(5.1, colour=(30, 30, 30)), Event(33, 0.9, 0.02, (60, 110, 230)), Event(40, 0.1, 0.85, (215,) * 3)]
    times = changes_in(camera.film(tmp_path / "clip.mp4", 48, events, **how))
    assert times == pytest.approx([event.start + offset + 0.2 for event in events for offset in (0, 2)], abs=0.95)


def test_a_cut_between_plain_colours_is_change(tmp_path):
    whole = [Event(2, x / 14, y / 8, (20, 20, 20), seconds=9) for x in range(14) for y in range(8)]
    assert changes_in(camera.film(tmp_path / "dark.mp4", 4, whole, clock=0, dusk=0)) == [2]


@given(st.sets(st.integers(1, 149)), st.sampled_from([1, 2.5, 30]), st.integers(1, 20), st.booleans())
def test_windows_leave_no_gap_and_nothing_unseen_for_two_seconds(samples, longest, most, endings):
    times, changed = [frame / 10 for frame in range(600)], [4 * sample for sample in sorted(samples)]
    windows = list(Divider(times, longest, most, shows_endings=endings).divide(changed, 0, 60))
    samples = [sample for window in windows for sample in window.samples]
    assert [sample.start for sample in samples] == [0] + [sample.end for sample in samples[:-1]]
    assert samples[-1].end == 60 and all(m.start - 0.1 < times[m.frame] < m.end for m in samples)
    assert all(w.still or (w.end - w.start <= longest + 1e-6 and len(w.samples) <= most) for w in windows)
    assert [sample.frame for sample in samples] == sorted(sample.frame for sample in samples)
    for first, last in itertools.combinations(
        [0, *changed, 600], 2
    ):  # whatever comes at one change and goes at another
        assert last - first < 20 or any(first <= sample.frame < last for sample in samples)


def test_the_odds_are_those_of_the_first_word():
    def token(text, **others):
        return TokenLogprob(text, -0.1, tuple(TokenLogprob(other, value) for other, value in others.items()))

    bold = Reply(text="**No**", logprobs=[token("**", Yes=-9), token("No", Yes=-3.1, Nothing=-1)])
    assert odds.Verdict.of(bold) == odds.Verdict(pytest.approx(-3), False)
    assert odds.Verdict.of(Reply(text="是的")).word and odds.Verdict.of(Reply(text="Nothing is")).word is None


@pytest.mark.parametrize(("no", "yes"), [(-9, 8), (-3.5, -1), (0.3, 4)], ids=["sure", "says no", "says yes"])
def test_drawings_set_the_threshold_for_a_model_with_any_bias(no, yes):
    def ask(pairs):
        return [odds.Verdict(yes if drawing == thing else no, None) for drawing, thing in pairs]

    calibration = odds.calibrate("a cat", ask)
    absent, doubtful, present = (
        calibration.margin(odds.Verdict(no + share * (yes - no), None)) for share in (0, 0.4, 0.7)
    )
    assert absent < doubtful < 0 < present
