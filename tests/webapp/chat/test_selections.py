"""Which part of which file a question is about: as the page shows it, keeps it, and sends it."""

import base64
import html
import io
import re
import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect

from models.selection import Selection
from models.utils.pages import pages_named
from tests.support import clips, pdfs
from tests.support.program import until
from tests.support.tab import Tab, picked
from webapp.media.attachments import Attacher


def sent(script):
    """What the model was last shown of each file."""
    files = script.requests[-1].attachments
    return [(one.name, one.selection.start, one.selection.end) for one in files if not one.selection.omitted]


def part_of_the_sent_file(tab, **chosen):
    """As the viewer puts it into the box."""
    file = re.findall(r"/files/\w+/(\w+)\.jpg", tab.look()["entries"][0])[0]
    [boxed] = tab.act("part", files=[tab.file(f"{file}/about").json()["file"]], **chosen)["files"]
    return {"path": boxed["path"], "name": boxed["orig_name"], "selection": boxed["selection"]}


def test_a_range_of_an_earlier_video_stands_for_it_and_keeps_its_clock_and_subtitles(serve, script, files, tmp_path):
    (subtitles := tmp_path / "clip.srt").write_text("1\n00:00:02,200 --> 00:00:02,800\nHello there\n")
    with Tab(serve()) as tab:
        tab.ask("What?", files=[tab.upload(files["clip"]), tab.upload(subtitles)])
        [video] = re.findall(r'data-correct="(\w+)"', tab.look()["entries"][0])
        tab.act("clock", target=video, clock="9:00")
        parts = [part_of_the_sent_file(tab, start="@9:00:02", end="@9:00:03"), part_of_the_sent_file(tab, start="5")]
        answer = tab.ask("And here?", files=parts)
        assert sent(script) == [("clip.mp4", 2, 3), ("clip.mp4", 5, None)]
        assert [one["clocks"][0] for one in answer["reply"]["videos"]] == ["09:00:02", "09:00:05"]
        assert "shown from 0:05 (time of day 09:00:05)" in script.requests[-1].attachments[-1].caption
        assert [one["text"] for one in answer["reply"]["transcript"]] == ["Hello there"]
        tab.act("clock", target=video, clock="10:00")
        assert [file["clock"] for file in tab.exported()[2]["files"]] == ["10:00:00"] * 2
        tab.ask("And all of it?")
        assert sent(script)[0] == ("clip.mp4", None, None)


def chips(tab, **draft):
    return " ".join(html.unescape(re.sub("<.*?>", " ", tab.post("box", **draft).json()["chips"])).split())


def recorder_files(folder, count=4):
    return [clips.clip(folder / f"20261225_0900{6 * n:02}.mp4", 6, (112 + 2 * n, 84)) for n in range(count)]


@pytest.mark.parametrize("part_is_sent", [True, False])
def test_a_typed_range_is_for_all_the_footage_that_a_part_came_from(serve, script, tmp_path, part_is_sent):
    first, *_, last = paths = recorder_files(tmp_path)
    with Tab(serve(speech="off")) as tab:
        tab.ask("What?", files=[tab.upload(path) for path in paths])
        box = [part_of_the_sent_file(tab, start="1", end="2")]
        if part_is_sent:
            tab.ask("Here?", files=box)
            assert sent(script) == [(first.name, 1, 2)]
            box = []
        assert chips(tab, files=box, range={"start": "@9:00:20"}).startswith(f"{last.name} (0:02 – 0:06")
        tab.ask("And here?", files=box, start="@9:00:20")
        assert sent(script) == [(last.name, 2, None)]
        tab.ask("Back again", start="3", end="4")
        assert sent(script) == [(first.name, 3, 4)]


def test_a_part_stands_alone_for_its_file_and_the_strip_shows_just_that(serve, script, files, tmp_path):
    with Tab(serve()) as tab:
        tab.ask("What?", files=[tab.upload(files["clip"]), tab.upload(files["photo"])])
        part = part_of_the_sent_file(tab) | {"selection": {"time": 2, "crop": [0, 0, 56, 42]}}
        assert chips(tab, files=[part]) == "With, from earlier: photo.png"
        tab.ask("This?", files=[part])
        assert [(one.name, one.selection.time) for one in script.requests[-1].attachments[1:]] == [
            ("photo.png", None),
            ("clip.mp4", 2),
        ]
        answer = tab.look()["entries"][-1]
        assert len(sent(script)) == 2 and "data-play" not in answer and "0:02.0 · part 0,0,56,42" in answer


def test_other_pages_replace_those_that_the_viewer_chose(serve, tmp_path):
    book = pdfs.pdf(tmp_path / "book.pdf", 9)
    with Tab(serve(context=32768)) as tab:
        tab.ask("Read", files=[tab.upload(book)])
        tab.ask("This?", files=[tab.upload(book, selection={"pages": "3"})])
        assert [one["page"] for one in tab.ask("And?", pages="7")["reply"]["media"]] == [7]


@pytest.mark.parametrize(
    ("question", "pages"),
    [
        ("What is on page 5?", [5]),
        ("Compare p. 3 with the fifth page", [3, 5]),
        ("Sum up pages 4–6 and 9.", [4, 5, 6, 9]),
        ("第五页和最后一页写了什么？", [5, 20]),
        ("第１２页", [12]),
        ("Page twenty-one, page 2, 3 times", [2]),
        ("Is the homepage 5 years old?", []),
    ],
)
def test_the_pages_that_a_question_names(question, pages):
    assert pages_named(question, 20) == pages


def test_a_page_or_a_time_that_the_question_names_is_shown_too(serve, script, files, tmp_path):
    book = pdfs.pdf(tmp_path / "book.pdf", 9)
    with Tab(serve(speech="off")) as tab:
        tab.ask("Read", files=[tab.upload(book, selection={"pages": "3"})])
        assert chips(tab, text="And page 5?") == "Named in your question: book.pdf (5) With, from earlier: book.pdf (3)"
        assert chips(tab, text="And page 3?") == ""
        assert [one["page"] for one in tab.ask("And page 5?")["reply"]["media"]] == [3, 5]
        assert "Page 5" in tab.look()["entries"][-1]
        tab.conversation = ""
        tab.ask("What?", files=[tab.upload(path) for path in recorder_files(tmp_path, 2)], start="1", end="2")
        for question, time in (("And at 9:00:10?", 4), ("At 0:08?", 2), ("After 5 seconds?", 5), ("At 0:01?", None)):
            tab.ask(question)
            assert script.requests[-1].attachments[-1].selection.time == time


def test_after_a_scan_a_time_that_is_named_gets_its_own_frames(serve, script, tmp_path):
    paths = [clips.clip(tmp_path / f"20261225_23{minute}00.mp4", 6, (112, 84 + minute)) for minute in (56, 58)]
    with Tab(serve(speech="off")) as tab:
        scan = tab.act("scan", files=[tab.upload(path) for path in paths])["answer"]
        until(lambda: not tab.post("scan", scan=scan).json()["running"])
        tab.ask("What was there at 23:58?")
        assert {one.name for one in script.requests[-1].attachments} == {paths[1].name}
        tab.ask("And here?", start="1", end="2")
        tab.ask("And there?", start="7", end="8")
        assert sent(script) == [(paths[1].name, 1, 2)]


def test_a_range_with_two_readings_says_which_it_has_and_offers_the_other(serve, tmp_path):
    video = clips.clip(tmp_path / "20261225_090000.mp4", times=list(range(600)), size=(32, 32))
    with Tab(serve()) as tab:
        box, typed = [tab.upload(video)], {"start": "09:01", "end": "09:03"}
        for reading, seconds in (("counts from the first frame", (541, 543)), ("is in times of day", (60, 180))) * 2:
            reply = tab.post("box", files=box, range=typed).json()
            chosen = reply["files"][0]["selection"]
            assert reading in reply["chips"] and (chosen["start"], chosen["end"]) == seconds
            typed = dict(re.findall(r'data-(start|end)="(.*?)"', reply["chips"]))
        assert chips(tab, files=box, range={"start": "0:10"}) == ""


def test_comparing_one_users_files_holds_up_nobody_else(serve, files, monkeypatch):
    copies_of, answers = Attacher.copies_of, []

    def meanwhile(*arguments):
        answers.append(other.ask("Hello")["text"])
        return copies_of(*arguments)

    with Tab(server := serve()) as tab, Tab(server, "b") as other:
        tab.ask("What?", files=[tab.upload(files["clip"])])
        [video] = re.findall(r'data-correct="(\w+)"', tab.look()["entries"][0])
        part = part_of_the_sent_file(tab, start="2")
        monkeypatch.setattr(Attacher, "copies_of", meanwhile)
        tab.act("clock", target=video, clock="9:00")
        assert tab.ask("Here?", files=[part])["reply"]["media"]
        assert len(answers) >= 3 and all(answer.startswith("You said: Hello") for answer in answers)


def test_a_cropped_page_is_shown_and_reported_as_the_model_saw_it(serve, tmp_path):
    book = pdfs.pdf(tmp_path / "book.pdf", 9)
    with Tab(serve()) as tab:
        assert [one["page"] for one in tab.ask("Read", files=[tab.upload(book)], start="5")["reply"]["media"]] == [5]
        [shown] = tab.ask("And?", files=[tab.upload(book, selection={"pages": "7", "crop": [0, 0, 600, 200]})])[
            "reply"
        ]["media"]
        source = html.unescape(re.search(r'<img src="(.*?)"', tab.look()["entries"][-1])[1])
        assert (shown["page"], Image.open(io.BytesIO(tab.http.get(source).content)).size) == (7, (600, 200))
        printed = re.findall(
            r'alt="Page \d" src="data:image/jpeg;base64,(.*?)"', tab.act("export", target="html")["text"]
        )
        page, crop = (Image.open(io.BytesIO(base64.b64decode(data))) for data in printed)
        assert page.height >= 1000 and pdfs.number_of(page) == 5 and crop.size == (600, 200)


@pytest.mark.slow
def test_a_scan_keeps_the_order_of_the_box_where_no_clock_says_otherwise(serve, files, tmp_path):
    (media := tmp_path / "media").mkdir()
    names = ["z.mp4", "20261225_090000.mp4", "m.mp4", "20261225_080000.mp4", "a.mp4"]
    paths = [shutil.copy(files["clip"], media / name) for name in names]
    with Tab(serve(media_dir=[media], speech="off")) as tab:
        box = [tab.upload(path) if number % 2 else picked(path)[0] for number, path in enumerate(paths)]
        box[0]["selection"] = {"start": 4}
        scan = tab.act("scan", files=box)["answer"]
        seen = until(lambda: not (seen := tab.post("scan", scan=scan).json())["running"] and seen)
        assert [file["file"] for file in seen["files"]] == [names[number] for number in (0, 3, 2, 1, 4)]
        assert seen["windows"][0]["start"] == 4 and {file["camera"] for file in seen["files"]} == {""}


@pytest.mark.parametrize("kind", ["send", "scan"])
@pytest.mark.slow
def test_sending_again_begins_nothing_new_even_after_a_restart(serve, script, files, kind):
    with serve() as server, Tab(server) as tab:
        fields = {"kind": kind, "key": "k", "text": "What?", "files": [tab.upload(files["clip"])]}
        assert tab.post("act", kind="has_begun", key="k").json() == {}
        first = tab.post("act", **fields).json()
        assert tab.post("act", **fields).json() == first
    with Tab(server := serve()) as tab, Tab(server, "b") as stranger:
        assert tab.post("act", **fields).json() == tab.post("act", kind="has_begun", key="k").json() == first
        assert stranger.post("act", kind="has_begun", key="k").json() == {}
        tab.conversation = first["conversation"]
        assert len(tab.exported()) == 2 and tab.look()["titles"]["html"].count("<li>") == 1


def mark(me, start, end):
    me.page.get_by_label("Start of the range").fill(start)
    me.page.get_by_label("End of the range").fill(end)
    me.button("Ask about this range").click()
    expect(me.page.locator("#viewer")).to_be_hidden()


@pytest.mark.slow
def test_each_attachment_has_its_own_chip_which_outlasts_a_reload_and_an_edit(serve, script, person, files, tmp_path):
    other = clips.clip(tmp_path / "other.mp4", 6, (112, 84))
    me = person(serve().url)
    me.ask("What?", files["clip"])
    for times in (("1", "2"), ("4", "5")):
        me.button("Crop or save").click()
        mark(me, *times)
    me.attach(other)
    expect(me.page.locator(".preview img")).to_have_count(3)
    me.visit(me.page.url)
    expect(me.chips).to_have_text(["0:01 – 0:02", "0:04 – 0:05"])
    me.chips.first.click()
    expect(me.page.get_by_label("End of the range")).to_have_value("0:02")
    mark(me, "1", "3")
    me.ask("And here?")
    assert sent(script) == [("clip.mp4", 1, 3), ("clip.mp4", 4, 5), ("other.mp4", None, None)]

    me.box.fill("A draft")
    me.questions.last.get_by_role("button", name="Edit").click()
    me.button("Remove 0:04 – 0:05 from clip.mp4").click()
    expect(me.chips).to_have_text(["0:01 – 0:03"])
    me.visit(me.page.url)
    expect(me.page.locator("#editing")).to_contain_text("A draft")
    expect(me.chips).to_have_text(["0:01 – 0:03"])
    me.send("Again")
    expect(me.questions.last).to_contain_text("2/2")
    expect(me.box).to_have_value("A draft")
    assert sent(script)[:2] == [("clip.mp4", 1, 3), ("clip.mp4", None, None)]


@pytest.mark.slow
def test_a_typed_range_and_pages_are_always_in_view(serve, script, person, files, tmp_path):
    me = person(serve().url)
    me.attach(files["clip"], pdfs.pdf(tmp_path / "book.pdf", 9))
    me.set_range("2", "4")
    me.button("Time range").click()
    expect(me.chips).to_have_text(["0:02 – 0:04"])
    me.type_over(me.page.locator(".preview").get_by_label("Pages"), "5")
    me.ask("What?")
    assert [one.selection for one in script.requests[-1].attachments] == [Selection(2, 4), Selection(pages="5")]

    me.set_range("soon", "")
    expect(me.chips).to_contain_text(["is not a time"])
    me.set_range("0:05", "")
    me.page.get_by_label("Pages").fill("7")
    me.visit(me.page.url)
    expect(me.chips).to_have_text(["book.pdf (7), clip.mp4 (0:05 – 0:06)"])
    me.ask("And?")
    assert [one.selection for one in script.requests[-1].attachments] == [Selection(5), Selection(pages="7")]
    expect(me.chips).to_have_count(0)


@pytest.mark.slow
def test_the_page_finds_out_that_a_question_whose_reply_was_lost_has_arrived(serve, script, person, files):
    me, is_cut = person(serve().url), True

    def lose_the_reply(route):
        response = route.fetch()
        route.abort() if is_cut else route.fulfill(response=response)

    me.page.route("**/page/act", lose_the_reply)
    me.send("What?", files["photo"])
    expect(me.alert).to_contain_text("cannot be reached")
    expect(me.box).to_have_value("What?")
    me.box.press("Enter")
    expect(me.box).to_have_value("What?")
    is_cut = False
    assert me.answer(1) == "You said: What? (photo.png)"
    expect(me.box).to_have_value("")
    expect(me.thumbnails).to_have_count(0)
    assert len(script.requests) == 1
    me.page.unroute_all(behavior="ignoreErrors")


@pytest.mark.slow
def test_a_phone_leaves_most_of_its_screen_to_the_conversation_and_a_laptop_shows_the_plan(serve, person, files):
    url = serve().url
    phone = person(url, viewport={"width": 375, "height": 667}, has_touch=True)
    phone.ask("What?", files["clip"])
    phone.attach(files["clip"], files["photo"])
    phone.set_range("1", "2")
    expect(phone.chips).to_have_count(1)
    assert phone.page.locator("#scroller").bounding_box()["height"] > 667 * 0.55
    assert phone.page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    phone.button("Conversations").click()
    phone.button("New chat").click()
    expect(phone.button("New chat")).to_be_hidden()
    laptop = person(url, viewport={"width": 1280, "height": 800})
    expect(laptop.button("New chat")).to_be_in_viewport(ratio=1)
    assert laptop.page.locator("#scroller").bounding_box()["width"] > 1280 * 0.6
    laptop.button("Settings").click()
    expect(laptop.page.locator("#plan .legend")).to_be_in_viewport()
