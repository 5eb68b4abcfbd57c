"""The ways in which the API's clients give media, and say how to sample it."""

import base64
import io

import openai
import pytest

from models import limits
from models.errors import UserError
from models.placement.footprint import KEEPS_EVERY_FRAME
from models.settings import Serving
from tests.support import clips
from tests.support.media_host import Host
from tests.support.program import asking, part, until
from tests.support.scripted import InProcess, Script


def encoded(picture):
    picture.save(data := io.BytesIO(), "JPEG")
    return base64.b64encode(data.getvalue()).decode()


FRAMES = [encoded(clips.card(tenths, (192, 64))) for tenths in range(5)]
URLS = [f"data:image/jpeg;base64,{frame}" for frame in FRAMES]
JOINED = {"type": "video_url", "video_url": {"url": "data:video/jpeg;base64," + ",".join(FRAMES[:4])}}


@pytest.fixture(scope="module")
def hosts(files):
    with Host(files["photo"].read_bytes()) as allowed, Host(files["photo"].read_bytes()) as other:
        yield allowed, other


@pytest.fixture(scope="module")
def server(tmp_path_factory, files, hosts):
    flags = {"media_dir": [files["clip"].parent], "media_host": [hosts[0].address], "max_upload": "8MiB"}
    with InProcess(tmp_path_factory.mktemp("data"), Script(), max_attachments=2, **flags) as started:
        yield started


def shown(server, *parts, **fields):
    return server.chat(asking("What?", *parts), extra_body=fields).media


def refusal(server, *parts, **fields):
    with pytest.raises(openai.APIStatusError) as caught:
        shown(server, *parts, **fields)
    assert caught.value.status_code in (400, 413)
    return caught.value.body["message"]


def image(url, **options):
    return {"type": "image_url", "image_url": {"url": url, **options}}


@pytest.mark.parametrize(
    ("video", "fields", "times"),
    [
        (JOINED, {"mm_processor_kwargs": {"fps": [2], "do_sample_frames": False}}, [0, 0.5, 1, 1.5]),
        (JOINED, {"mm_processor_kwargs": {"fps": 0.1}}, [0, 10, 20, 30]),
        (JOINED, {"media_io_kwargs": {"video": {"fps": 10, "frames_indices": [0, 1, 7, 30]}}}, [0, 0.1, 0.7, 3]),
        ({"type": "video", "video": URLS[:4], "fps": 2}, {}, [0, 0.5, 1, 1.5]),
        ({"type": "video", "video": URLS, "sample_fps": "1", "start": 2}, {}, [2, 3, 4]),
        ({"type": "video", "video": URLS, "max_frames": 2}, {}, [0, 2]),
    ],
)
def test_a_list_of_frames_is_one_video(server, video, fields, times):
    assert [(one["kind"], one["timestamps"]) for one in shown(server, video, **fields)] == [("video", times)]


def test_each_video_has_its_own_rate_and_a_frame_may_come_from_anywhere(server, files, hosts):
    mixed = {"type": "video", "video": [files["photo"].as_uri(), URLS[0], f"http://{hosts[0].address}/a.png"]}
    found = shown(server, JOINED, mixed, mm_processor_kwargs={"fps": [4, 1]})
    assert [one["timestamps"] for one in found] == [[0, 0.25, 0.5, 0.75], [0, 1, 2]]


def test_lists_of_frames_have_limits(server, monkeypatch):
    monkeypatch.setattr(limits, "LISTED_FRAMES", 3)
    for video in (JOINED, {"type": "video", "video": URLS}, {"type": "video", "video": ["file:///a"] * 4}):
        assert "more than 3 frames" in refusal(server, video)
    assert "empty" in refusal(server, {"type": "video", "video": []})


@pytest.mark.parametrize(
    ("options", "fields", "count"),
    [
        ({}, {"mm_processor_kwargs": {"fps": 1}}, 6),
        ({}, {"mm_processor_kwargs": {"max_frames": 3}}, 3),
        ({}, {"media_io_kwargs": {"video": {"num_frames": 20}}}, 20),
        ({"fps": 0.5}, {"mm_processor_kwargs": {"fps": 4}}, 3),
        ({"nframes": 16}, {}, 16),
        ({"start": 1, "end": "0:02"}, KEEPS_EVERY_FRAME, 11),
        ({}, {}, 12),
    ],
)
def test_options_for_frames_hold_for_their_request(server, files, options, fields, count):
    [video] = shown(server, part(files["clip"], "video") | options, **fields)
    assert (len(video["timestamps"]), video["timestamps"][0]) == (count, options.get("start", 0))


def test_options_for_size_hold(server, files):
    def size(media, **fields):
        [one] = shown(server, media, **fields)
        return one["width"], one["height"]

    picture = {"type": "image", "image": URLS[0]}
    assert size(picture) == (192, 64)
    assert size(picture, mm_processor_kwargs={"max_pixels": 96 * 32}) == (96, 32)
    assert size(picture | {"min_pixels": 384 * 128}) == (384, 128)
    assert size(picture | {"resized_width": 280, "resized_height": 420}) == (280, 420)
    assert size(JOINED | {"total_pixels": 2 * 96 * 32}) == (96, 32)
    assert size(image(files["huge"][0].as_uri(), detail="low")) == (512, 512)
    notes = server.chat(asking("What?", picture | {"min_pixels": 4096**2, "zoom": 2})).notes
    assert "smaller than was asked" in str(notes) and "image.zoom" in str(notes)


def test_what_cannot_hold_is_refused_by_name(server):
    assert "num_crops" in refusal(server, JOINED, mm_processor_kwargs={"num_crops": 4})
    assert "media_io_kwargs.image" in refusal(server, JOINED, media_io_kwargs={"image": {"background": 0}})
    assert "fps" in refusal(server, JOINED | {"fps": 0})
    assert "start" in refusal(server, image(URLS[0], start=1))
    assert "holds nothing" in refusal(server, JOINED | {"start": 60})


@pytest.mark.slow
def test_locked_settings_are_a_ceiling(tmp_path, files):
    with InProcess(tmp_path, Script(), lock_settings=True, max_frames=4, max_pixels=2048) as locked:
        [video] = shown(locked, part(files["clip"], "video") | {"nframes": 20, "max_pixels": 10**6})
        assert len(video["timestamps"]) == 4 and video["width"] * video["height"] <= 2048
        for url in (files["photo"].as_uri(), "http://127.0.0.1:1/a.png"):
            assert "opens no paths and fetches no URLs" in refusal(locked, image(url))


def test_only_files_under_a_media_dir_are_read(server, files, tmp_path):
    assert shown(server, {"type": "video", "video": files["long"].as_uri(), "end": 2})[0]["kind"] == "video"
    folder, secret = files["clip"].parent, clips.photo(tmp_path / "secret.png", seed=1)
    (link := folder / "link").symlink_to(tmp_path)
    outside = [
        tmp_path.as_uri(),
        link.as_uri(),
        *(f"{folder.as_uri()}/{up}/{tmp_path.name}" for up in ("..", "%2e%2e")),
    ]
    said = {refusal(server, image(f"{url}/{name}")) for url in outside for name in (secret.name, "absent.png")}
    link.unlink()
    assert said == {"'attachment 1' is not under a --media-dir folder of this server."}
    assert "no such file" in refusal(server, image((folder / "absent.png").as_uri()))
    assert "Send attachment 1" in refusal(server, image(str(files["photo"])))


def test_only_a_media_host_is_fetched_from(server, hosts, files):
    allowed, other = hosts
    base = f"http://{allowed.address}"
    assert shown(server, image(f"{base}/go?/a.png")) == shown(server, part(files["photo"]))
    for url in (
        f"http://{other.address}/a.png",
        f"http://{allowed.address}@{other.address}/a.png",
        f"http://me:secret@{allowed.address}/a.png",
        f"{base}/go?http://{other.address}/a.png",
        f"{base}/go?//{other.address}/a.png",
        f"{base}/go?{files['photo'].as_uri()}",
        "http://[",
    ):
        assert "--media-host" in refusal(server, image(url)), url
    assert not other.asked
    assert "404" in refusal(server, image(f"{base}/missing"))
    assert "redirects more than" in refusal(server, image(f"{base}/loop"))
    assert "over --max-upload" in refusal(server, image(f"{base}/endless"))
    until(lambda: not list(server.state.uploads.folder.glob("shardchat-*")))


@pytest.mark.slow
def test_a_download_ends_with_its_time_limit_or_its_client(server, hosts, monkeypatch):
    allowed = hosts[0]
    slow = image(f"http://{allowed.address}/trickle")
    with pytest.raises(openai.APITimeoutError):
        server.chat(asking("What?", slow), timeout=0.3)
    until(lambda: not list(server.state.uploads.folder.glob("shardchat-*")), 20)
    monkeypatch.setattr(
        server.state.manager.admission, "settings", server.state.manager.settings.replace(time_limit=0.2)
    )
    assert "--time-limit" in refusal(server, slow)


def test_a_media_host_is_a_host():
    assert Serving.parse({"media_host": ["Example.com", "[::1]:8443"]}).media_host
    for text in ("https://example.com", "*.example.com", "a:0", "me@example.com", ""):
        with pytest.raises(UserError, match="--media-host"):
            Serving.parse({"media_host": [text]})
