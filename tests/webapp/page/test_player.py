"""Every video plays from the moment that was clicked, whatever its codec and its length."""

import base64
import io

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support import clips
from tests.support.program import until

PICTURE = """video => {
    if (video.seeking || video.readyState < 2) return "";
    const canvas = Object.assign(document.createElement("canvas"), {width: 96, height: 64});
    canvas.getContext("2d").drawImage(video, 0, 0, 96, 64);
    return canvas.toDataURL().split(",")[1];
}"""


def on_show(video):
    """Reads the time that is drawn in the frame on show, or gives -1."""
    picture = video.evaluate(PICTURE)
    return clips.read_card(Image.open(io.BytesIO(base64.b64decode(picture))).convert("RGB")) if picture else -1


def plays_within(video, start, end):
    until(lambda: video.evaluate("video => !video.paused") and start <= on_show(video) <= end, 30)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "codec"), [("long.avi", "mpeg4"), ("long.mp4", "libx265")])
def test_a_recorders_file_plays_from_a_time_and_runs_on(serve, person, tmp_path, name, codec):
    path = clips.clip(tmp_path / name, 185, codec=codec)
    me = person(serve(speech="off").url)
    me.ask("Is it at 0:12?", path)
    video = me.page.locator(".files video")
    me.answers.last.locator("a.time").click()
    plays_within(video, 12, 16)
    video.evaluate("video => (video.defaultPlaybackRate = video.playbackRate = 3)")
    plays_within(video, 20.5, 25)
    me.button("Ask about this frame").click()
    expect(me.chips).to_contain_text(["frame at 0:2"])
    me.page.locator(".files").get_by_label("Position").press("Home")
    plays_within(video, 0, 7)

    me.button("Crop or save").click()
    me.button("Play or pause").click()
    plays_within(me.page.locator("#viewer video"), 0, 25)
    assert video.evaluate("video => video.paused")


@pytest.mark.slow
def test_a_range_shows_and_plays_its_own_start_and_one_video_plays_at_a_time(serve, person, tmp_path):
    me = person(serve(speech="off").url)
    me.attach(clips.clip(tmp_path / "first.mp4", 60))
    me.set_range("0:20", "0:50")
    me.ask("What?")
    me.button("Ask about this frame").click()
    expect(me.chips).to_contain_text(["frame at 0:20"])
    me.ask("And?", clips.clip(tmp_path / "second.avi", 60, codec="mpeg4"))
    first, second = me.page.locator(".files video").all()
    expect(second).to_have_class("in-pieces")
    assert not [url for url in me.requests if "/piece" in url], "nothing is converted until it is played"
    first.press("Space")
    plays_within(first, 20, 30)
    second.press("Space")
    plays_within(second, 0, 8)
    assert first.evaluate("video => video.paused")
