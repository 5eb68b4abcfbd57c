"""PDFs, and the choice of pages."""

import base64
import io
import json
import threading

import openai
import pytest
from PIL import Image
from playwright.sync_api import expect

import shardchat
from models.backends.estimate import EstimatedFormat
from models.conversation import Attachment, Message, Request
from models.errors import UserError
from models.media.fit.fitter import Room, fit, open_files
from models.selection import Selection
from models.utils.pages import chosen_pages, parse_pages
from tests.support import clips, pdfs
from tests.support.harness import LOADER, running, user
from tests.support.program import asking, refused, run_json
from tests.support.scripted import InProcess, Script
from tests.support.stand_in import StandIn
from tests.support.tab import Tab, picked

NEVER = threading.Event()
ANSWER = Message("assistant", ("Yes.",))


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    return pdfs.pdf(tmp_path_factory.mktemp("shelf") / "book.pdf", 900)


@pytest.fixture(scope="module")
def server(tmp_path_factory, book):
    with InProcess(tmp_path_factory.mktemp("data"), Script(), media_dir=[book.parent]) as started:
        yield started


def fitted(*messages, context=8192, room=None):
    model, request = EstimatedFormat(context), Request(messages)
    return fit(model, open_files(model, request, LOADER, NEVER), request.generation, room or model.room)


def drawn(path):
    [picture] = LOADER.frames(fitted(user(path, "?")).views[0], NEVER)
    return picture


def pages_of(prompt):
    return [shown.page for shown in prompt.shown]


@pytest.mark.parametrize(
    ("typed", "pages"),
    [("5", [5]), ("5 – 6", [5, 6]), ("7-，1, 3", [1, 3, 7, 8]), ("-2,2-3,1", [1, 2, 3]), ("8-99", [8]), ("9", [])],
)
def test_a_choice_of_pages(typed, pages):
    assert [page for run in chosen_pages(parse_pages(typed), 8) for page in run] == pages


def test_what_is_no_choice_of_pages():
    for typed in ("", "0", "6-5", "-", "1,,2", "1 2", "a", "1-2-3", "1.5", "12345678901", "1," * 600 + "1"):
        with pytest.raises(ValueError, match="not a choice of pages"):
            parse_pages(typed)


def test_chosen_pages_come_in_order_each_under_its_number(book):
    prompt = fitted(user(Attachment(book, "book.pdf", Selection(pages="899-,3")), "?"))
    assert pages_of(prompt) == [3, 899, 900]
    assert [pdfs.number_of(*LOADER.frames(view, NEVER)) for view in prompt.views] == [3, 19, 0]
    assert [part.strip() for part in prompt.messages[0].parts[:-1:2]] == [
        f"Page {number} of 900 (book.pdf):" for number in (3, 899, 900)
    ]
    assert prompt.notes == ["The model was shown pages 3, 899-900 of 900 of 'book.pdf'."]
    assert len({view.key for view in prompt.views}) == 3
    with pytest.raises(UserError, match=r"'book\.pdf' cannot be used: it ends at page 900"):
        fitted(user(Attachment(book, "book.pdf", Selection(pages="901-")), "?"))


@pytest.mark.parametrize(
    ("room", "count"), [(Room(2048, 1280), 1), (Room(32768, 1280), 20), (Room(32768, 256, 8, 512 * 512, True), 8)]
)
def test_fewer_pages_rather_than_unreadable_ones(book, room, count):
    prompt = fitted(user(book, "?"), room=room)
    assert pages_of(prompt) == list(range(1, count + 1)) and min(shown.width for shown in prompt.shown) > 850
    assert "of 900 of 'book.pdf'" in prompt.notes[0] and "No more fit" in prompt.notes[1] and len(prompt.notes) == 2


def test_a_page_that_had_to_be_small_is_said_to_be(book):
    assert "small print in 'book.pdf' may be unreadable" in fitted(user(book, "?"), context=512).notes[-1]


def test_follow_ups_keep_the_pages_and_a_second_document_gets_its_share(book, files):
    first = fitted(question := user(book, "?"))
    later = fitted(question, ANSWER, user("And? " * 200), ANSWER, user(files["photo"], "And this?"))
    assert [view.key for view in later.views[:-1]] == [view.key for view in first.views]
    assert later.notes == first.notes
    second = fitted(question, ANSWER, user(Attachment(book, "same.pdf", Selection(pages="7-")), "?"))
    assert pages_of(second) == [1, 2, 7, 8, 9] and "sampled again" in second.notes[0]


def test_a_long_tiff_is_a_document_too(tmp_path):
    scan = clips.long_tiff(tmp_path / "scan.tif", 100)
    assert pages_of(fitted(user(Attachment(scan, "scan.tif", Selection(pages="70-71")), "?"))) == [70, 71]


def test_a_page_is_upright_and_white_with_its_annotations_and_fields(tmp_path):
    turned = drawn(pdfs.pdf(tmp_path / "turned", 1, entries="/Rotate 90"))
    assert turned.width > turned.height
    assert (pdfs.colour(turned, 0.9, 0.1), pdfs.colour(turned, 0.1, 0.1)) == ((10, 10, 10), (255, 255, 255))
    extra = [
        "<< /Type /Annot /Subtype /Square /Rect [400 600 600 780] /IC [1 0 0] /F 4 >>",
        "<< /Type /Annot /Subtype /Widget /FT /Tx /T (sum) /V (888) /Rect [0 0 300 150] /F 4 /DA (/Helv 90 Tf 0 g) >>",
    ]
    form = "/AcroForm << /Fields [4 0 R] /NeedAppearances true >>"
    page = drawn(pdfs.pdf(tmp_path / "form", 1, entries="/Annots [3 0 R 4 0 R]", catalog=form, extra=extra))
    assert pdfs.colour(page, 0.8, 0.1) == (255, 0, 0)
    assert page.crop((0, page.height * 0.82, page.width / 2, page.height)).convert("L").getextrema() == (0, 255)


@pytest.mark.parametrize("size", [(200_000, 200_000), (14_400, 3), (3, 4)])
def test_a_pages_size_is_bounded(tmp_path, size):
    source = LOADER.open(0, Attachment(path := pdfs.pdf(tmp_path / "a", 1, size), "a"), NEVER).source
    assert 1024 <= max(source.width, source.height) <= 4096 and source.width * source.height <= 2048**2
    assert pdfs.number_of(drawn(path)) == 1 or source.height == 1


def test_damaged_and_locked_files_are_refused_by_name(tmp_path, book):
    assert drawn(pdfs.locked(tmp_path / "owned.pdf", b"")).getextrema() == ((255, 255),) * 3
    (tmp_path / "cut.pdf").write_bytes(book.read_bytes()[:50_000])
    (tmp_path / "junk.pdf").write_bytes(b"%PDF-1.4\n" + bytes(range(256)))
    pdfs.write(tmp_path / "hole.pdf", ["<< /Pages 2 0 R >>", "<< /Type /Pages /Kids [9 0 R] /Count 1 >>"])
    pdfs.locked(tmp_path / "locked.pdf", b"secret")
    for name, cause in {"cut": "damaged", "junk": "damaged", "hole": "damaged", "locked": "password"}.items():
        with pytest.raises(UserError, match=f"'{name}.pdf' cannot be used: .*{cause}"):
            drawn(tmp_path / f"{name}.pdf")


@pytest.mark.parametrize("head", ["data:application/pdf;base64,", ""])
def test_the_apis_file_part(server, book, head):
    file = {"filename": "报告.pdf", "file_data": head + base64.b64encode(book.read_bytes()).decode(), "pages": "5-6"}
    reply = server.chat(asking("Read it.", {"type": "file", "file": file}))
    assert [shown["page"] for shown in reply.media] == [5, 6] and "5-6 of 900 of '报告.pdf'" in reply.notes[0]
    with pytest.raises(openai.NotFoundError, match="no file 'file-1'"):
        server.chat(asking("Read it.", {"type": "file", "file": {"file_id": "file-1"}}))


def test_python_sends_a_document_whole_to_another_shardchat(server, book, files):
    with shardchat.connect(server.url, no_history=True) as model:
        reply = model.ask("Read it.", book, files["clip"], pages=[2], start=2, max_frames=3)
        assert [(shown.page, shown.timestamps[:1]) for shown in reply.media] == [(2, []), (None, [2.0])]
        assert len(reply.media[1].timestamps) == 3 and "page 2 of 900 of 'book.pdf'" in reply.notes[-2]
        assert [row.media[0].page for row in model.batch([book], "Read it.", pages=7)] == [7]
        with pytest.raises(shardchat.Error, match="not a choice of pages"):
            model.ask("Read it.", book, pages=0)


@pytest.mark.slow
def test_ask_and_batch_take_pages(book, tmp_path):
    with StandIn() as other:
        flags = ["--backend", other.url, "--backend-key", "secret", "--pages"]
        reply = run_json("ask", "Read it.", "--attach", book, *flags, "5-6", here=True)
        assert [shown["page"] for shown in reply["media"]] == [5, 6]
        batch = ["batch", book.parent, "--prompt", "Read it.", "--output", tmp_path / "rows.jsonl", *flags]
        run_json(*batch, "9", here=True)
        assert json.loads((tmp_path / "rows.jsonl").read_text())["media"][0]["page"] == 9
        assert "another --pages" in refused(*batch, "8", here=True)
        assert "not a choice of pages" in refused(*batch, "6-5", here=True)


def test_the_range_box_chooses_pages(server, book):
    def pages(answer):
        return [shown["page"] for shown in answer["reply"]["media"]]

    with Tab(server) as tab:
        assert pages(tab.ask("Read it.", files=picked(book), start="5", end="6")) == [5, 6]
        assert pages(tab.ask("And these?", pages="3,900")) == [3, 900]
        assert tab.act("undo", target=tab.look()["head"])["range"]["pages"] == "3,900"
        assert pages(tab.ask("And again?")) == [5, 6]
        source = tab.look()["entries"][-1].split('<img src="')[2].partition('"')[0].replace("&amp;", "&")
        assert pdfs.number_of(Image.open(io.BytesIO(tab.http.get(source).content))) == 6
        assert "not a choice of pages" in tab.refused("send", text="?", start="6", end="5")


@pytest.mark.slow
def test_the_page_shows_the_pages_that_the_model_saw(server, person, book):
    me = person(server.url)
    me.set_range("5", "6")
    me.ask("Read it.", book)
    expect(me.questions.locator("figcaption")).to_have_text("book.pdf (5-6) · 900 pages")
    expect(me.page.locator(".saw a")).to_have_text(["Page 5", "Page 6"])
    expect(me.page.locator(".saw img").last).to_have_js_property("naturalHeight", 1400)


@pytest.mark.slow
def test_the_engine_reads_pages_on_a_cpu_and_a_follow_up_is_cached(checkpoint, book):
    with running(checkpoint("qwen2"), context=4096) as model:
        first = model.ask(question := user(book, "Read it."), tokens=2)
        assert [(shown.page, shown.width > 850) for shown in first.media] == [(1, True), (2, True)]
        second = model.ask(question, Message("assistant", (first.text,)), user("And?"), tokens=2)
        assert second.media == first.media and second.cached_tokens >= first.prompt_tokens - 8
