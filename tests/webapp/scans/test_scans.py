"""A scan in the page: it belongs to its conversation, outlasts tabs and servers, and informs later questions."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect

from models.settings import Generation
from models.tasks.scan.timeline import Match, Recording, ScanOptions, Timeline, Window
from tests.support import camera
from tests.support.program import until
from tests.support.tab import SEEN, Tab, Watcher, found, picked, state
from webapp.scans import context
from webapp.store.conversation import StoredScan


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    """Three files of ten seconds, with something happening in each."""
    (folder := tmp_path_factory.mktemp("recorder") / "night").mkdir()
    for number, name in enumerate(("1.mp4", "2 <i>.mp4", "10.mp4")):
        camera.film(folder / name, 10, [camera.Event(4)], size=(160, 90), clock=0, seed=number)
    return folder


@pytest.fixture
def watcher(monkeypatch):
    return Watcher(monkeypatch)


def with_windows(tab, scan, count):
    return until(lambda: len((seen := found(tab, scan))["windows"]) >= count and seen)


@pytest.mark.slow
def test_a_scan_of_a_folder_from_start_to_deletion(serve, script, watcher, night):
    server, before = serve(media_dir=(night.parent,), max_attachments=2), sorted(night.iterdir())
    with Tab(server) as tab, Tab(server, "b") as stranger:
        scan = tab.act("scan", files=picked(night))["answer"]
        watcher.allow(2)
        seen = with_windows(tab, scan, 2)
        assert seen["running"] and "<progress" in seen["progress"]
        assert stranger.ask("Hello")["text"] == "You said: Hello"
        assert "The scan is not finished" in tab.ask("So far?")["reply"]["notes"][0]

        picture, stranger.conversation = seen["windows"][0]["picture"], tab.conversation
        assert tab.file(picture).content.startswith(b"\xff\xd8")
        assert [stranger.file(name).status_code for name in (picture, f"{scan}.json")] == [404, 404]
        assert list(found(stranger, scan)) == ["problem"]
        for kind in ("stop_scan", "resume_scan", "segment", "download"):
            stranger.refused(kind, target=scan, text=".csv")

        tab.act("stop_scan", target=scan)
        assert state(tab) == "stopped" and len(found(tab, scan)["windows"]) == 2
        until(lambda: not server.state.manager.requests)
        tab.act("resume_scan", target=scan)
        watcher.allow()
        until(lambda: state(tab) == "finished" and not found(tab, scan)["running"])
        seen = found(tab, scan)
        assert len(watcher.answered) == len(seen["windows"]) > 3, "a window was repeated"
        assert [file["file"] for file in seen["files"]] == ["1.mp4", "2 <i>.mp4", "10.mp4"]
        assert tab.file(seen["files"][2]["id"], range="bytes=0-99").content == (night / "10.mp4").read_bytes()[:100]
        again = found(tab, scan, revision=seen["revision"], windows=len(seen["windows"]), versions=seen["versions"])
        assert again["windows"] == [] and "files" not in again

        assert tab.ask("When?")["reply"]["media"] and len(script.requests[-1].attachments) == 2
        assert f"(10.mp4 at 0:00): {SEEN}" in script.requests[-1].messages[1].text
        tab.ask("And here?", start="0:08", end="13")
        asked = [(file.path, file.selection.start, file.selection.end) for file in script.requests[-1].attachments]
        assert asked == [(night / "1.mp4", 8, 10), (night / "2 <i>.mp4", 0, 3)]

        exported = tab.exported()[1]["scan"]
        download = tab.act("download", target=scan, text=".json")
        assert exported["windows"] == json.loads(download["text"])["windows"] and exported["duration"] == 30
        assert "passes" in tab.act("export", target="md")["text"]
        assert tab.act("download", target=scan, text=".vtt")["text"].startswith("WEBVTT")

        folder = next(server.data.glob(f"files/*/{tab.conversation}"))
        tab.act("delete")
        assert not folder.exists() and sorted(night.iterdir()) == before


def test_a_long_timeline_is_cut_to_the_lines_that_a_question_needs():
    def window(number, text):
        return Window(
            start=20 * number, end=20 * number + 20, still=number % 2 == 0, timestamps=(), file="a.mp4", text=text
        )

    windows = [window(number, "The yard is empty.") for number in range(2000)]
    windows[1234] = window(1234, "A fox is in the yard.")
    timeline = Timeline(duration=40000, summary="Quiet.", windows=windows, matches=[Match(start=60, end=65, score=0.9)])
    timeline.files = [Recording("a.mp4", 0, 40000, 0)]
    asked = StoredScan(files=[], options=ScanOptions(find="a van"), generation=Generation(), state="finished")
    text, [note] = context.as_context(timeline, asked, "When is the fox there?", 1000)
    assert "Summary: Quiet." in text and "1:00-1:05: In view: a van" in text and "6:51:20-6:51:40: A fox" in text
    assert len(text) < 3000 and len(set(re.findall(r"(?m)^(\d+):\d\d:", text))) >= 10, "it is spread over the hours"
    assert f"given {len(re.findall(r'(?m)^[0-9]', text))} of its 2,001 lines" in note


@pytest.mark.parametrize(
    ("usual", "rare", "question"),
    [
        ("The yard is empty.", "Two dogs are barking.", "Did a dog bark?"),
        ("院子里没有人。", "一只猫走过院子。", "猫在哪里？"),
    ],
)
def test_a_line_is_found_by_another_form_of_its_words(usual, rare, question):
    lines = [context.Line(number, number + 1, rare if number == 77 else usual, 0) for number in range(200)]
    assert context.most_relevant(lines, question, [])[0] == 77
    assert sorted(context.most_relevant(lines, "?", [])) == list(range(200))


def test_a_scan_is_started_played_and_asked_about(serve, script, person, watcher, night):
    ann = person(serve(media_dir=(night.parent,)).url)
    page, rows = ann.page, ann.page.locator(".segments.timeline li")
    ann.button("Server files").click()
    page.get_by_label("night", exact=True).check()
    page.locator("#picker .main").click()
    ann.button("Start the scan").click()
    watcher.allow(1)
    expect(rows).to_have_count(1)
    watcher.allow()
    expect(page.locator(".scan")).to_have_attribute("data-state", "finished")
    expect(rows).to_have_count(len(watcher.answered))
    row = rows.filter(has_text="2 <i>.mp4").last
    expect(row).to_contain_text(SEEN)
    assert page.locator(".scan [onerror], .segments i").count() == 0

    start = row.evaluate("row => row.segment.start") - 10
    page.evaluate("HTMLMediaElement.prototype.play = async () => {}")  # so that it stays where it is put
    row.locator(".play").click()
    page.wait_for_function(f"Math.abs(document.querySelector('.player video').currentTime - {start}) < 0.1")
    expect(page.locator(".player figcaption")).to_have_text("2 <i>.mp4")
    row.locator(".ask").click()
    expect(ann.thumbnails).to_have_count(1)
    assert ann.ask("Who?") == "You said: Who? (2 <i>.mp4)"
    assert script.requests[-1].attachments[0].selection.start == pytest.approx(start, abs=0.01) and start > 1
    expect(rows).to_have_count(len(watcher.answered))


@pytest.mark.slow
def test_a_scan_goes_on_after_a_kill_but_not_once_its_folder_is_closed(serve, watcher, night, tmp_path):
    with serve(media_dir=(night,)) as server, Tab(server) as first:
        scan = first.act("scan", files=picked(night))["answer"]
        watcher.allow(2)
        with_windows(first, scan, 2)
        shutil.copytree(server.data, killed := tmp_path / "killed")  # all that a kill would leave
    with serve() as server, Tab(server, conversation=first.conversation) as tab:
        until(lambda: state(tab) == "failed")
        assert "is not under a --media-dir folder" in tab.look()["entries"][-1]
        assert len(found(tab, scan)["windows"]) == 2
    shutil.rmtree(server.data)
    killed.rename(server.data)
    watcher.allow()
    with Tab(serve(media_dir=(night,)), conversation=first.conversation) as tab:
        until(lambda: state(tab) == "finished")
        assert len(found(tab, scan)["windows"]) == len(watcher.answered)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["undo", "delete"])
def test_removing_a_running_scan_of_an_upload_stops_it_and_leaves_nothing(serve, watcher, night, files, ending):
    server = serve()
    with Tab(server) as tab:

        def upload(path):
            [kept] = tab.http.post("/gradio_api/upload", files={"files": (path.name, path.read_bytes())}).json()
            return [{"path": kept, "name": path.name}]

        assert "is not a video" in tab.refused("scan", files=upload(files["photo"]))
        assert "must end after it starts" in tab.refused("scan", files=upload(night / "1.mp4"), start="5", end="2")
        scan = tab.act("scan", files=upload(night / "1.mp4"))["answer"]
        watcher.allow(1)
        with_windows(tab, scan, 1)
        returned = tab.act(ending, target=scan)
        assert [file["orig_name"] for file in returned.get("files", [])] == ["1.mp4"] * (ending == "undo")
        until(lambda: not server.state.manager.requests)
        assert not list(server.data.glob("files/*/*")) and not tab.look()["conversation"]


@pytest.mark.slow
def test_videos_in_the_box_and_in_the_chat_are_scanned(serve, person, watcher, night):
    watcher.allow()
    ann = person(serve().url)
    finished = ann.page.locator(".scan[data-state=finished]")
    ann.attach(night / "1.mp4")
    ann.box.fill("Still typing")
    ann.button("Scan").click()
    ann.page.get_by_label("Scan to").fill("soon")
    ann.button("Start the scan").click()
    expect(ann.alert).to_contain_text("'soon' is not a time")
    ann.page.get_by_label("Scan to").fill("0:08")
    ann.button("Start the scan").click()
    expect(finished).to_have_count(1)
    expect(ann.thumbnails).to_have_count(0)
    expect(ann.box).to_have_value("Still typing")
    ann.ask("What?", night / "10.mp4")
    ann.button("Scan this video").click()
    ann.button("Start the scan").click()
    expect(finished).to_have_count(2)
    other = ann.other_tab()
    expect(other.page.locator(".scan").first.locator(".timeline li").last).to_contain_text("– 0:08")
    with other.page.expect_download() as download:
        other.button("SRT").last.click()
    assert download.value.suggested_filename == "10.srt"


@pytest.mark.slow
def test_a_question_after_a_scan_sees_its_frames_and_times_are_links(serve, script, person, watcher, night, files):
    server = serve(media_dir=(night.parent,))
    watcher.allow()
    page = (one := person(server.url)).page
    page.get_by_role("button", name="Server files").click()
    page.locator("[data-tool=scanPicked]").click()
    page.get_by_role("button", name="Start the scan").click()
    expect(page.locator(".scan h4")).to_have_text("Finished")
    one.ask("What happened?")
    frames = script.requests[-1].attachments
    assert len(frames) == 8 and {file.path.name for file in frames if 4 <= file.selection.time < 6} == {
        file.name for file in night.iterdir()
    }
    expect(page.locator(".seen img")).to_have_count(8)
    one.ask("Was it at 0:14, at `0:15` or at 9:59?")
    assert len(script.requests[-1].attachments) == 2, "the times that it names, of which one is past the end"
    expect(page.locator(".entry").last.locator("a.time")).to_have_text(["0:14"])
    page.locator(".entry").last.locator("a.time").click()
    expect(page.locator(".player figcaption")).to_contain_text("2 <i>.mp4")
    until(lambda: page.locator(".player video").evaluate("video => video.currentTime >= 4"))
    one.attach(files["clip"])
    one.ask("And at 4.5 seconds?")
    assert [file.name for file in script.requests[-1].attachments] == ["clip.mp4"]
    page.locator(".entry").last.locator("a.time").click()
    until(lambda: page.locator(".files video").evaluate("video => video.currentTime >= 4.5"))
