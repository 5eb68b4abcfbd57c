"""The conversation and the box in Chromium. One tab on a scripted backend serves most tests, since a load is slow."""

import base64
import contextlib
import io
import json
import os
import re
import sqlite3
from unittest import mock

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support import browser, clips
from tests.support.program import until
from tests.support.scripted import InProcess, Script
from webapp.store import history


@pytest.fixture(scope="module")
def script():
    return Script()


@pytest.fixture(scope="module")
def server(script, tmp_path_factory):
    with (
        mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""),
        InProcess(tmp_path_factory.mktemp("page"), script, gpus="cpu") as server,
    ):
        yield server


@pytest.fixture(scope="module")
def tab(server, chromium):
    permissions = ["clipboard-read", "clipboard-write", "camera", "microphone"]
    with browser.new_profile(chromium, permissions=permissions) as profile:
        yield browser.Person(profile, server.url)


@pytest.fixture
def me(tab, server, script, caplog):
    """The tab, with no conversations and an empty box."""
    script.finish.clear()
    script.requests.clear()
    yield tab
    script.finish.set()
    for conversation, owner in server.state.saved.history.owners().items():
        with server.state.saved.history.change(owner, conversation) as stored:
            stored.entries = []
    tab.button("New chat").click()
    expect(tab.page.locator(".welcome")).to_be_visible()
    tab.box.fill("")
    while tab.thumbnails.count():
        tab.button("Remove file").first.dispatch_event("click")
    tab.check()
    assert not [record for record in caplog.get_records("call") if record.exc_info]


def versions(entries):
    return entries.last.locator(".versions")


def test_retry_and_edit_keep_what_they_replace(me, files):
    first = me.ask("What is this?", files["photo"])
    me.ask("Why?")
    me.button("Retry").click()
    expect(versions(me.answers)).to_have_text("‹ 2/2 ›")
    assert me.answer(2) == "You said: Why?! (photo.png)"

    me.button("Edit").first.click()
    expect(me.box).to_have_value("What is this?")
    me.button("Remove file").click()
    me.send("What is that?", files["other"])
    assert me.answer(1) == "You said: What is that? (other.png)"
    expect(me.questions.locator("figcaption")).to_have_text(["other.png"])

    me.button("Previous version").click()
    expect(me.answers.first).to_contain_text(first)
    me.answers.last.get_by_label("Previous version").click()
    expect(versions(me.answers)).to_have_text("‹ 1/2 ›")
    assert me.answer(2) == "You said: Why? (photo.png)"
    me.button("Copy").first.click()
    assert me.page.evaluate("navigator.clipboard.readText()") == "What is this?"


def test_stop_keeps_the_text_so_far_and_the_earlier_answer(me, script):
    me.send("slowly")
    expect(me.live).to_contain_text("and on")
    me.button("Stop").click()
    first = me.answer(1)
    expect(me.answers.last).to_contain_text("Stopped")
    me.button("Retry").click()
    expect(me.live).to_contain_text("slowly! and on")
    me.button("Stop").click()
    expect(versions(me.answers)).to_have_text("‹ 2/2 ›")
    assert me.answer(1).startswith("You said: slowly! and on")
    me.button("Previous version").click()
    expect(versions(me.answers)).to_have_text("‹ 1/2 ›")
    assert me.answer(1) == first


def test_an_answer_goes_on_while_another_chat_is_open(me, script):
    me.send("slowly")
    expect(me.live).to_contain_text("and on")
    me.button("New chat").click()
    expect(me.page.locator(".welcome")).to_be_visible()
    assert me.ask("Meanwhile") == "You said: Meanwhile"
    me.page.locator("#titles .title", has_text="slowly").click()
    expect(me.live).to_contain_text("You said: slowly and on")
    script.finish.set()
    me.answer(1)
    expect(me.answers.last).not_to_contain_text("Stopped")


def test_nothing_typed_is_lost_to_undo_edit_or_cancel(me, files):
    me.ask("First", files["photo"])
    me.box.fill("My draft")
    me.button("Edit").click()
    expect(me.box).to_have_value("First")
    expect(me.page.locator("#editing")).to_contain_text("My draft")
    me.button("Cancel").click()
    expect(me.box).to_have_value("My draft")
    expect(me.thumbnails).to_have_count(0)

    me.button("Edit").click()
    expect(me.box).to_have_value("First")
    me.send("Second")
    expect(me.answers.last).to_contain_text("Second (photo.png)")
    expect(me.box).to_have_value("My draft")
    me.button("Edit").click()
    expect(me.box).to_have_value("Second")
    me.box.fill("Third")
    me.button("Cancel").click()
    expect(me.box).to_have_value("My draft\n\nThird")

    me.button("Undo").click()
    expect(me.box).to_have_value("Second\n\nMy draft\n\nThird")
    expect(me.questions.locator(".said")).to_have_text(["First"])
    me.page.wait_for_function("() => document.querySelector('#box .preview img')?.naturalWidth")
    assert me.ask("Again").endswith("(photo.png) (photo.png)"), "the picture came back into the box too"


def test_a_refused_question_comes_back_in_front_of_what_was_typed_meanwhile(me, script, files):
    me.ask("First")
    me.send("doubt The context is full.", files["photo"])
    expect(me.page.locator("#live")).to_contain_text("Waiting in the queue")
    me.box.fill("Typed meanwhile")
    script.finish.set()
    expect(me.alert).to_have_text("The context is full.")
    expect(me.box).to_have_value("doubt The context is full.\n\nTyped meanwhile")
    expect(me.thumbnails).to_have_count(1)
    expect(me.questions).to_have_count(1)
    expect(me.button("Send")).to_be_visible()


def test_a_refused_edit_is_still_being_edited(me):
    me.ask("First")
    me.box.fill("My draft")
    me.button("Edit").click()
    expect(me.box).to_have_value("First")
    me.send("fail No.")
    expect(me.alert).to_have_text("No.")
    expect(me.box).to_have_value("fail No.")
    expect(me.questions.locator(".said")).to_have_text(["First"])
    me.send("Second")
    expect(versions(me.questions)).to_have_text("‹ 2/2 ›")
    expect(me.box).to_have_value("My draft")


def test_after_a_broken_file_the_draft_and_send_are_back(me, tmp_path):
    (junk := tmp_path / "holiday.mp4").write_bytes(b"junk" * 100)
    me.send("And this?", junk)
    expect(me.alert).to_contain_text("'holiday.mp4' cannot be used")
    expect(me.box).to_have_value("And this?")
    expect(me.button("Send")).to_be_visible()
    expect(me.button("Stop")).to_be_hidden()
    me.button("Remove file").click()
    expect(me.alert).to_have_count(0)


def test_text_stays_text(me, tmp_path, files):
    markup = "<img src=x onerror=\"document.title='run'\"> **b** {{7*7}} ${7*7}"
    (named := tmp_path / "<i>x&y.mp4").write_bytes(files["clip"].read_bytes())
    me.ask(markup, named)
    expect(me.questions.locator(".said")).to_have_text(markup)
    expect(me.page.locator("#titles .title")).to_contain_text(["<img"])
    me.box.fill(markup)
    me.button("Edit").click()
    expect(me.page.locator("#editing")).to_contain_text(markup)
    assert (
        me.page.title() == "ShardChat" and me.page.locator("#transcript i, :is(#titles, #chat) img[src=x]").count() == 0
    )


def test_a_time_range_holds_for_the_video_under_discussion_once_and_is_shown(me, files):
    frames, start = me.answers.last.locator(".strip button"), me.page.get_by_label("From", exact=True)
    me.ask("What happens?", files["clip"])
    me.set_range("2", "0:03")
    me.ask("And here?")
    expect(me.questions.last).to_contain_text("clip.mp4 (0:02 – 0:03)")
    expect(frames.first).to_have_text("0:02.0")
    expect(frames.last).to_have_text("0:03.0")
    expect(start).to_have_value("")
    me.ask("And in all?")
    expect(frames.last).to_have_text("0:05.9")
    me.set_range("4", "")
    me.button("Retry").click()
    expect(versions(me.answers)).to_have_text("‹ 2/2 ›")
    expect(frames.first).to_have_text("0:00.0")
    expect(start).to_have_value("4")
    me.button("Time range").click()
    me.button("New chat").click()
    me.button("Time range").click()
    expect(start).to_have_value("")


def animation(path):
    first, *rest = (clips.card(tenths, (96, 64)) for tenths in range(0, 60, 5))
    first.save(path, save_all=True, append_images=rest, duration=500)
    return path


@pytest.mark.parametrize("name", ["late.mkv", "late.mp4", "late.ts", "moving.gif"])
def test_a_click_on_a_frame_plays_from_that_frame(me, tmp_path, name):
    me.ask("?", animation(tmp_path / name) if "gif" in name else clips.clip(tmp_path / name, 6, start=30))
    me.page.evaluate(
        "() => { const v = document.querySelector('.files video'); v.play = async () => { v.asked = true } }"
    )
    (frame := me.page.locator(".strip button").nth(9)).click()
    shown = me.page.wait_for_function(
        """() => {
            const video = document.querySelector('.files video');
            if (!video.asked || video.seeking || video.readyState < 2) return;
            const canvas = Object.assign(document.createElement('canvas'), {width: 96, height: 64});
            canvas.getContext('2d').drawImage(video, 0, 0, 96, 64);
            return canvas.toDataURL().split(',')[1];
        }"""
    )
    picture = Image.open(io.BytesIO(base64.b64decode(shown.json_value()))).convert("RGB")
    assert clips.read_card(picture) == float(frame.get_attribute("data-time")) > 4


def test_each_strip_says_whose_it_is_and_a_scan_how_many_pages_it_has(me, files, tmp_path):
    (page := Image.open(files["photo"])).save(tmp_path / "scan.tif", save_all=True, append_images=[page, page])
    me.ask("Compare them.", files["clip"], clips.clip(tmp_path / "other.mp4"), tmp_path / "scan.tif")
    expect(me.questions.locator("figcaption").last).to_have_text("scan.tif · 3 pages")
    expect(me.page.locator(".saw > p")).to_have_text(["clip.mp4", "other.mp4", "scan.tif"])


def test_a_locked_database_is_named_and_the_question_stays_in_the_box(me, server, monkeypatch):
    monkeypatch.setattr(history, "LOCK_SECONDS", 0.05)
    with contextlib.closing(sqlite3.connect(server.data / "shardchat.db", isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        me.send("Precious")
        expect(me.alert).to_contain_text("database is locked")
        expect(me.box).to_have_value("Precious")
    me.box.press("Enter")
    assert me.answer(1) == "You said: Precious"


def test_deleting_a_conversation_leaves_no_copy_of_its_files(me, server, tmp_path):
    photo = clips.photo(tmp_path / "private.png", seed=77)

    def copies():
        return [path for path in server.data.rglob("*") if path.is_file() and path.read_bytes() == photo.read_bytes()]

    me.ask("What is this?", photo, photo)
    me.button("Edit").click()
    me.button("Cancel").click()
    me.button("Undo").click()
    expect(me.questions).to_have_count(0)
    me.ask("Once more")
    assert len(copies()) == 2
    me.from_menu("Delete")
    expect(me.page.locator("#titles .title")).to_have_count(0)
    until(lambda: not copies(), 10)


def test_an_example_and_both_exports(me):
    me.button("What animal is this?").click()
    assert me.answer(1) == "You said: What animal is this? (cheetah1.jpg)"
    exports = []
    for name in ("Export as JSON", "Export as Markdown"):
        with me.page.expect_download() as saved:
            me.from_menu(name)
        exports.append(saved.value.path().read_text())
    assert [message["role"] for message in json.loads(exports[0])["messages"]] == ["user", "assistant"]
    assert exports[1].startswith("# What animal is this?\n\n## You\n\n- `cheetah1.jpg`\n\nWhat animal is this?")


@pytest.mark.slow
def test_dropping_pasting_and_the_webcam(me, files):
    give = """([bytes, how]) => {
        const data = new DataTransfer();
        data.items.add(new File([new Uint8Array(bytes)], how + '.png', {type: 'image/png'}));
        const options = {bubbles: true, cancelable: true, dataTransfer: data, clipboardData: data};
        if (how == 'drop') document.querySelector('.welcome').dispatchEvent(new DragEvent(how, options));
        else document.querySelector('#box textarea').dispatchEvent(new ClipboardEvent(how, options));
    }"""
    count_pieces = """() => {
        const start = MediaRecorder.prototype.start;
        window.pieces = 0;
        MediaRecorder.prototype.start = function (...options) {
            this.addEventListener('dataavailable', event => window.pieces += event.data.size > 0);
            start.apply(this, options);
        };
    }"""
    for count, how in enumerate(("drop", "paste"), start=1):
        me.page.evaluate(give, [list(files["photo"].read_bytes()), how])
        expect(me.page.locator("#box .attachments > li")).to_have_count(count)
    me.button("Webcam").click()
    me.page.get_by_text("Click to Access Webcam").click()
    me.page.wait_for_function("() => document.querySelector('#webcam video')?.currentTime > 0.2")
    me.page.evaluate(count_pieces)
    me.button("start recording").click()
    me.page.wait_for_function("() => window.pieces >= 8")  # on a busy machine the recorder lags far behind the preview
    me.page.locator("#webcam button:has([title='stop recording'])").click()
    expect(me.page.locator("#box .attachments > li")).to_have_count(3)
    me.ask("What are these?")
    expect(me.answers.last).to_contain_text(re.compile(r"Sampled \d+ frames of 'webcam"))


def test_a_title_being_typed_outlasts_the_end_of_an_answer(me, script):
    title = me.page.get_by_label("Title")
    me.send("slowly")
    expect(me.page.locator("#live .answer")).to_contain_text(re.compile(r"\S"))
    me.from_menu("Rename")
    expect(title).to_have_value("slowly")
    me.page.keyboard.type("Greetings")
    script.finish.set()
    expect(me.answers).to_have_count(1)
    title.press("Enter")
    expect(me.page.locator("#titles .title")).to_have_text(["Greetings"])
    me.rename(" ")
    expect(title).to_be_hidden()
    expect(me.page.locator("#titles .title")).to_have_text(["Greetings"])


def test_a_double_click_on_send_sends_once_and_stops_nothing(me, script):
    me.box.fill("slowly")
    me.button("Send").dblclick(delay=100)
    expect(me.live).to_contain_text("and on and on and on and on")
    me.button("Stop").click()
    me.answer(1)
    with me.page.expect_download() as saved:
        me.from_menu("Export as Markdown")
    assert len(script.requests) == 1 and "> Stopped" in saved.value.path().read_text()


def test_back_leads_to_the_conversation_before_and_a_rows_menu_is_for_that_row(me):
    me.ask("First")
    me.button("New chat").click()
    expect(me.page.locator(".welcome")).to_be_visible()
    me.ask("Second")
    me.page.go_back()
    expect(me.questions).to_contain_text(["First"])
    me.page.go_forward()
    expect(me.questions).to_contain_text(["Second"])
    me.button("Actions for First").press("Enter")
    me.page.keyboard.press("ArrowUp")
    me.page.keyboard.press("Enter")
    expect(me.page.locator("#titles .title")).to_have_text(["Second"])
    expect(me.questions).to_contain_text(["Second"])


def test_enter_waits_for_a_file_that_is_still_on_its_way(me, files):
    held = []
    me.page.route("**/upload", lambda route: held.append(route))
    me.page.set_input_files("#box input[type=file]", files["photo"])
    me.send("What?")
    expect(me.page.locator(".uploads li")).to_have_text("photo.png")
    held[0].continue_()
    assert me.answer(1) == "You said: What? (photo.png)"
    me.page.unroute("**/upload")
