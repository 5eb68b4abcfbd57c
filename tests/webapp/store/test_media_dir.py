"""Files under --media-dir are used where they are, and nothing else of the disk can be reached."""

import os
import re
import shutil

import pytest

from models.errors import UserError
from tests.support import program
from tests.support.tab import Tab, picked
from webapp.media import picker
from webapp.media.drafts import DraftFile
from webapp.store.media_dirs import MediaDirs


@pytest.fixture
def media(tmp_path, files):
    """With a folder beside it whose name begins like its own."""
    root, outside = tmp_path / "media", tmp_path / "media-private"
    for folder in (root / "night", outside):
        folder.mkdir(parents=True)
    for name in ("night/clip 10.MP4", "night/clip 2.mp4", "night/._clip 2.mp4", "../media-private/secret.mp4"):
        shutil.copy(files["clip"], root / name)
    shutil.copy(files["photo"], root / "门 #1?.png")
    (root / "notes.txt").write_text("words")
    (root / "night/leak.mp4").symlink_to(outside / "secret.mp4")
    (root / "elsewhere").symlink_to(outside)
    (root / "loop.mp4").symlink_to(root / "loop.mp4")
    (root / "latest.mp4").symlink_to(root / "night/clip 2.mp4")
    return root


def names(listing):
    return [item["name"] for item in listing["items"]]


def tree(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "url",
    [
        "{root}/../media-private/secret.mp4",
        "{root}/%2e%2e/media-private/secret.mp4",
        "{root}/../media-private/absent.mp4",
        "{root}-private/secret.mp4",
        "{root}/night/leak.mp4",
        "{root}/elsewhere/secret.mp4",
        "{root}/elsewhere/..",
        "{root}/a%00.mp4",
        "file:media/latest.mp4",
        "",
    ],
)
def test_whatever_leads_outside_gets_the_same_refusal(media, url):
    with pytest.raises(UserError, match="'it' is not under a --media-dir folder"):
        MediaDirs([media]).find(url.format(root=media.as_uri()), "it")


def test_the_picker_lists_media_in_order_and_no_way_out(media):
    (link := media.with_name("link")).symlink_to(media)
    allowed = MediaDirs([link])
    assert names(picker.listing(allowed, "")) == ["night", "latest.mp4", "门 #1?.png"]
    night = picker.listing(allowed, (media / "night").as_uri())
    assert names(night) == ["clip 2.mp4", "clip 10.MP4"]
    assert [step["name"] for step in night["trail"]] == ["media", "night"]
    urls = [(media / "night").as_uri(), night["items"][0]["url"]]
    chosen, again = picker.videos(allowed, [DraftFile(url=url, name="") for url in urls], [])
    assert ([file.name for file in chosen], again) == (names(night), [])
    assert names(picker.listing(MediaDirs([media, media / "night"]), "")) == ["media", "night"]
    assert names(picker.listing(MediaDirs([]), "")) == []


def test_a_name_that_is_not_utf_8_can_be_picked(media):
    (path := media / os.fsdecode("门.mp4".encode("gbk"))).touch()
    [item] = [item for item in picker.listing(MediaDirs([media]), "")["items"] if "\ufffd" in item["name"]]
    assert MediaDirs([media]).find(item["url"], item["name"]) == path


@pytest.mark.slow
def test_a_missing_folder_is_refused_at_start(tmp_path):
    flags = ["--port", 0, "--data-dir", tmp_path / "data", "--media-dir", tmp_path / "absent"]
    assert "No such file or directory" in " ".join(program.refused(*flags).split())


def test_a_picked_file_is_used_in_place_for_as_long_as_it_is_there(serve, script, media):
    clip, before = media / "night/clip 2.mp4", tree(media)
    server = serve(media_dir=(media.parent,))
    with Tab(server) as tab, Tab(server, "b") as stranger:
        answer = tab.ask("What?", files=picked(clip, media / "门 #1?.png"), start="1", end="3")
        assert answer["text"] == "You said: What? (clip 2.mp4) (门 #1?.png)"
        assert script.requests[-1].attachments[0].path == clip
        assert str(media) not in str(tab.exported()) and tree(media) == before
        assert {path.suffix for path in server.data.glob("files/*/*/*")} == {".jpg"}

        shown = "".join(tab.look()["entries"])
        video, strip = re.search(r'id="video-(\w+)"', shown)[1], re.search(r"url\(.*?/([\w.]+)\)", shown)[1]
        part = tab.file(video, range="bytes=4-11")
        assert (part.status_code, part.content) == (206, clip.read_bytes()[4:12])
        assert tab.file(strip).status_code == 200 and tab.file(f"{video}/start").json()["origin"] == 0
        stranger.conversation = tab.conversation
        assert stranger.file(video).status_code == 404

        # The data folder lies under this media folder, and stays closed.
        assert names(stranger.act("browse", target=server.data.as_uri())) == []
        kept = next(server.data.glob("files/*/*/*.jpg"))
        assert stranger.http.get("/page/draft/frame", params={"url": kept.as_uri()}).status_code == 403

        clip.rename(media / "moved.mp4")
        assert "'clip 2.mp4' is no longer where it was" in tab.refused("send", text="And?")
        assert "moved, renamed or deleted" in tab.file(video).json()["error"]["message"]
        (media / "moved.mp4").rename(clip)
        returned = tab.act("undo", target=tab.look()["head"])
        assert returned["files"][0]["path"] == clip.as_uri() and returned["range"] == {
            "start": "1",
            "end": "3",
            "pages": "",
        }
        frame = tab.http.get("/page/draft/frame", params={"url": returned["files"][1]["path"], "edge": 64})
        assert frame.headers["content-type"] == "image/jpeg"
        assert tree(media).keys() == before.keys()


@pytest.mark.slow
def test_a_restart_without_the_flag_closes_the_folder(serve, script, media):
    clip = media / "latest.mp4"
    with serve(media_dir=(media,)) as server, Tab(server) as first:
        first.ask("What?", files=picked(clip))
        video = re.search(r'id="video-(\w+)"', first.look()["entries"][0])[1]
    with Tab(serve(), conversation=first.conversation) as tab:
        assert tab.file(video).status_code == 404
        for task in ("start", "original", "piece"):
            assert "is not under a --media-dir folder" in tab.file(f"{video}/{task}").json()["error"]["message"]
        for kind, fields in {"send": {"text": "And?"}, "browse": {"target": media.as_uri()}}.items():
            assert "is not under a --media-dir folder" in tab.refused(kind, **fields)
        assert "is not under a --media-dir folder" in tab.refused("scan", files=picked(clip))
        assert len(script.requests) == 1
