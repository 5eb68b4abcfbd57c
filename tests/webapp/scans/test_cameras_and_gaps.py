"""A scan of several cameras and days in the page: what its dialog refuses, its gaps, and the times in answers."""

import base64
import io

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from models.serving.manager import make_backend
from models.tasks import footage
from tests.support import camera, clips
from tests.support.program import until
from tests.support.scripted import InProcess
from tests.support.tab import Tab, Watcher, found, picked, state
from tests.support.watchman import Watchman, has_red

FILES = ("gate/20261225_220000.avi", "gate/20261228_220100.avi", "yard/20261225_220000.avi")


@pytest.fixture(scope="module")
def recorder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cameras") / "recorder"
    for number, name in enumerate(FILES):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        clips.clip(folder / name, times=range(40 + number), codec="mpeg4")
    return folder


def test_what_a_scan_would_fail_on_is_refused_before_it_starts(serve, recorder, monkeypatch):
    with Tab(serve(media_dir=(recorder,))) as tab:
        for fields, said in [
            ({"camera": "porch"}, "The cameras are: gate, yard"),
            ({"find": "When does it leave?"}, "takes a thing"),
            ({"start": "@3:00:00", "end": "@4:00:00", "camera": "yard"}, "holds nothing"),
        ]:
            assert said in tab.refused("scan", files=picked(recorder), **fields)
        assert "no camera" in tab.refused("scan", files=[tab.upload(recorder / FILES[0])], camera="gate")
        monkeypatch.setattr(footage, "OPENED_TO_CHECK", 1)
        assert "The cameras are: gate, yard" in tab.refused("scan", files=picked(recorder), camera="gate, porch")
        assert not tab.look()["conversation"]


def test_each_match_has_the_thumbnail_of_its_best_frame(tmp_path):
    (media := tmp_path / "media").mkdir()
    events = [
        camera.Event(2, x=0.1, speed=0.1, seconds=7),
        camera.Event(0, y=0.1, colour=(0, 0, 200), speed=0.05, seconds=12),
    ]
    camera.film(media / "a.mp4", 12, events, size=(160, 90), clock=0, dusk=0)

    def red_at(pixels):
        return np.median((pixels[..., 0] - pixels[..., 1:].max(2) > 70).nonzero()[1]) / pixels.shape[1]

    def judge(text, pictures):
        return 0.9 + red_at(pictures[0]) / 11 if has_red(pictures[0]) else 0.01

    with Watchman() as mock, InProcess(tmp_path / "data", make_backend, backend=mock.url, media_dir=(media,)) as server:
        mock.judge = judge
        with Tab(server) as tab:
            scan = tab.act("scan", files=picked(media), find="a red square")["answer"]
            until(lambda: state(tab) != "running")
            [match] = found(tab, scan)["matches"]
            picture = tab.file(match["picture"]).content
            assert red_at(np.asarray(Image.open(io.BytesIO(picture))).astype(int)) > 0.6
            assert base64.b64encode(picture).decode() in tab.act("download", target=scan, text=".html")["text"]


def test_a_time_goes_with_the_camera_and_the_date_that_are_said_with_it(serve, person):
    files = [
        {"start": 0, "end": 60, "camera": "gate", "clock": "2026-12-25T22:00:00", "file": "a.mp4"},
        {"start": 60, "end": 120, "camera": "gate", "clock": "2026-12-28T22:00:30", "file": "b.mp4"},
        {"start": 120, "end": 100_000, "camera": "back_yard", "clock": "2026-12-20T22:00:00", "file": "c.mp4"},
    ]
    expected = {
        "The back yard camera shows it at 22:00:37.": [157],
        "At 22:00:37, Back_Yard sees it, and at 22:00:10, the gate does.": [157, 10],
        "The gate has it at 22:00:10, and at 22:00:37 the back-yard camera does.": [10, 157],
        "The back yard camera shows a car at the gate at 22:00:37.": [157],
        "back_yard:\nA fox at 22:00:37": [157],
        "back_yard摄像头在22:00:37拍到了。": [157],
        "On 2026-12-28 at 22:00:37": [67],
        "The gate, at 22:00:37 on December 28th.": [67],
        "12月28日22:00:37": [67],
        "The gate at 10:00:37 pm": [37],
        "The gate shows nothing at 22:05:00.": [],
        "The gate on 26 December at 22:00:37": [],
        "It is in b.mp4 at 0:05.": [65],
        "It happens at 1:10.": [70],
    }
    page = person(serve().url).page
    script = """async ([texts, files]) => {
        const { momentsIn } = await import("/page/static/moments.js");
        return Object.fromEntries(texts.map((text) => [text, momentsIn(text, { files }).map(({ time }) => time)]));
    }"""
    assert page.evaluate(script, [[*expected], files]) == expected
    files[2] |= {"camera": "gate", "clock": "2026-12-28T23:00:00"}
    files[2]["end"] = 80_000
    assert page.evaluate(script, [["At 22:05:00"], files]) == {"At 22:05:00": []}, "a gap's time is not counted from 0"


@pytest.mark.slow
def test_gaps_have_rows_and_only_what_was_recorded_plays(serve, person, recorder, monkeypatch):
    Watcher(monkeypatch).allow()
    me = person(serve(media_dir=(recorder,), no_history=True).url)
    page = me.page
    me.button("Server files").click()
    me.button("Scan this folder").click()
    expect(page.locator("#scan-dialog .hint")).to_contain_text("keep this tab open")
    page.get_by_label("Only these cameras").press_sequentially("porch\n")
    expect(me.alert).to_contain_text("There is no camera 'porch'")
    page.get_by_label("Only these cameras").clear()
    me.button("Start the scan").click()
    expect(page.locator(".scan")).to_have_attribute("data-state", "finished")
    gap = page.locator(".segments .gap")
    expect(gap).to_contain_text(["2026-12-25 22:00:40 – 2026-12-28 22:01:00 · gate"])

    me.ask("The **yard** camera shows it at 22:00:37, and not at 22:00:55.")
    expect(me.answers.last.locator("a.time")).to_have_text(["22:00:37"])
    me.answers.last.locator("a.time").click()
    expect(page.locator(".player figcaption")).to_contain_text("yard")
    expect(page.locator(".player .seek")).to_contain_text("0:38 / 0:4")
    lane = page.locator(".lane .bars").first
    yard = page.locator(".lane .recorded").last
    assert yard.bounding_box()["width"] > lane.bounding_box()["width"] / 3, "the gap leaves the rest no room"
    lane.click()
    expect(gap).to_have_attribute("aria-current", "true")
    expect(page.locator(".player")).to_be_hidden()
