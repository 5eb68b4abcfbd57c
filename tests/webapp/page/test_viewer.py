"""Looking closer in the page, and saving a frame or a range."""

import io
import re
from urllib.parse import unquote

import av
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from models import limits
from models.selection import Crop, Selection
from tests.support import clips
from tests.support.clips import RATE, with_sound
from tests.support.tab import Tab, picked


def attach(tab, path):
    tab.ask("What?", files=picked(path))
    return re.findall(r'id="video-(\w+)"', str(tab.look()["entries"]))[-1]


def name_of(response):
    return unquote(response.headers["content-disposition"].partition("UTF-8''")[2])


def test_frames_ranges_and_attachments_are_saved_under_sensible_names(serve, tmp_path, monkeypatch):
    (folder := tmp_path / "media").mkdir()
    turned = {"turn": Image.ROTATE_90, "prepare": lambda stream: stream.set_display_rotation(-90)}
    path = clips.clip(folder / '门 "A"\r\nx: y.mp4', 4, **turned)
    beep = np.zeros(4 * RATE, np.int16)
    beep[2 * RATE : 3 * RATE] = 9000 * np.sin(np.arange(RATE) / 5)
    server = serve(media_dir=[folder], speech="off")
    with Tab(server) as tab:
        video = attach(tab, path)
        original, frame = tab.file(video), tab.file(f"{video}/frame?time=1.55")
        assert (original.content, name_of(original)) == (path.read_bytes(), '门 "A"__x: y.mp4')
        assert (clips.read_card(Image.open(io.BytesIO(frame.content))), name_of(frame)[-13:]) == (1.5, "y_0m01.5s.jpg")

        saved = tab.file(f"{video}/clip?start=1.3&end=0:02.1")
        with av.open(io.BytesIO(saved.content)) as clip:
            shown = [(round(one.time, 2), clips.read_card(one.to_image())) for one in clip.decode(video=0)]
            assert shown == [(n / 10, (13 + n) / 10) for n in range(8)] and clip.duration == 800_000
        assert name_of(saved).endswith("y_0m01.3s-0m02.1s.mp4")

        talk = attach(tab, with_sound(folder / "late.ts", beep, "mp2", start=100))
        with av.open(io.BytesIO(tab.file(f"{talk}/clip?start=1.25&end=3.5&crop=0,0,49,33").content)) as clip:
            assert [stream.codec_context.name for stream in clip.streams] == ["h264", "aac"]
            assert (clip.streams.video[0].width, clip.duration) == (48, pytest.approx(2_250_000, abs=30_000))
            loud = np.flatnonzero(np.abs(np.concatenate([one.to_ndarray()[0] for one in clip.decode(audio=0)])) > 0.1)
        assert loud[[0, -1]] / 48_000 == pytest.approx([0.75, 1.75], abs=0.04)

        monkeypatch.setattr(limits, "EXCERPT_SECONDS", 2)
        for query, said in [("", "may be 0:02 long"), ("start=9", "holds nothing"), ("end=soon", "is not a time")]:
            assert said in tab.file(f"{video}/clip?{query}").json()["error"]["message"]
        with Tab(server, "b", tab.conversation) as other:
            assert other.file(f"{video}/frame").status_code == 404
            stored = {"path": str(next(server.data.glob(f"files/*/*/{video}.jpg"))), "name": "a.jpg"}
            assert other.http.get("/page/draft/original", params=stored).status_code == 403


def corners(page, start, end):
    """Of a box in the viewer, from shares of the picture's sides."""
    expect(page.locator("#viewer .picture")).to_be_visible()
    box = page.locator("#viewer .picture").bounding_box()
    return [{"x": box["x"] + x * box["width"], "y": box["y"] + y * box["height"]} for x, y in (start, end)]


def drag(page, start, end):
    first, last = corners(page, start, end)
    page.mouse.move(**first)
    page.mouse.down()
    page.mouse.move(**last)
    page.mouse.up()


@pytest.mark.slow
def test_a_box_on_a_strips_frame_is_asked_about_and_outlasts_edit_and_retry(serve, script, person, files):
    me = person(serve().url)
    me.ask("What?", files["clip"])
    me.page.locator(".strip a").last.click()
    drag(me.page, (0.75, 0.5), (0.25, 0.25))
    me.button("Ask about this part").click()
    expect(me.thumbnails).to_have_count(1)
    me.ask("Read it")
    expect(me.questions.last.locator("figcaption")).to_have_text("clip.mp4 · frame at 0:05.9 · part 28,21,56,21")
    me.button("Retry").click()
    expect(me.answers.last.locator(".versions")).to_contain_text("2/2")
    me.questions.last.get_by_role("button", name="Edit").click()
    expect(me.thumbnails).to_have_count(1)
    me.send("Again")
    expect(me.answers.last).to_contain_text("You said: Again")
    assert [one.attachments[-1].selection for one in script.requests[1:]] == 3 * [
        Selection(time=5.9, crop=Crop(28, 21, 56, 21))
    ]


@pytest.mark.slow
def test_a_finger_chooses_a_part_of_a_range_to_save_ask_about_and_scan(serve, script, person, files):
    me = person(serve().url, viewport={"width": 390, "height": 800}, has_touch=True)
    me.ask("What?", files["clip"])
    me.page.evaluate("document.querySelector('.files video').currentTime = 2.05")
    me.button("Crop or save").tap()
    touch, (first, last) = me.context.new_cdp_session(me.page), corners(me.page, (0.25, 0.25), (0.75, 0.75))
    for kind, points in [("touchStart", [first]), ("touchMove", [last]), ("touchEnd", [])]:
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    expect(me.page.get_by_label("The part, as X,Y,W,H")).to_have_value("28,21,56,42")
    me.button("From here").tap()
    me.page.get_by_label("End of the range").fill("4")
    with me.page.expect_download() as saved:
        me.button("Save this range").tap()
    assert saved.value.suggested_filename == "clip_0m02s-0m04s_part.mp4"
    me.button("Ask about this range").tap()
    expect(me.thumbnails).to_have_count(1)
    me.ask("Who?")
    assert script.requests[-1].attachments[-1].selection == Selection(2, 4, crop=Crop(28, 21, 56, 42))

    me.button("Crop or save").last.tap()
    me.button("Scan this part").tap()
    me.button("Start the scan").tap()
    expect(me.page.locator(".scan[data-state=finished] .notes")).to_contain_text("only the part 28,21,56,42")


@pytest.mark.slow
def test_a_file_in_the_box_is_cropped_before_it_is_sent_and_the_player_gives_its_frame(
    serve, script, person, files, tmp_path
):
    pages = [clips.card(number, size) for number, size in enumerate([(96, 64), (400, 200)])]
    pages[0].save(tmp_path / "scan.tif", save_all=True, append_images=pages[1:])
    me = person(serve().url)
    me.attach(tmp_path / "scan.tif", files["clip"])
    me.page.locator(".preview .open:has(img)").first.click()
    me.button("Next").click()
    expect(me.page.locator("#viewer h2")).to_have_text("scan.tif400×200")
    me.page.get_by_label("The part, as X,Y,W,H").fill("300,0,200,50")
    me.button("Ask about this part").click()
    expect(me.alert).to_contain_text("which is 400x200")
    drag(me.page, (0.5, 0.5), (1.01, 0.75))
    me.button("Ask about this part").click()
    expect(me.page.locator("#viewer")).to_be_hidden()
    me.ask("Read it")
    assert [(one.selection.pages, one.selection.crop) for one in script.requests[-1].attachments] == [
        ("2", (200, 100, 200, 50)),
        ("", None),
    ]

    me.page.evaluate("document.querySelector('.files video').currentTime = 2.05")
    me.button("Ask about this frame").click()
    expect(me.thumbnails).to_have_count(1)
    me.ask("And here?")
    expect(me.answers.last.locator(".notes")).to_contain_text("one frame of 'clip.mp4', at 0:02")
