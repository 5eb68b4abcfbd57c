"""One note reaches each front end in that front end's terms, and keeps its level on the way."""

import json
import re

import httpx
import pytest

import shardchat
from models.notes import Note
from tests.support import clips, pdfs
from tests.support.program import asking, part, run
from tests.support.scripted import InProcess, Script, Scripted
from tests.support.tab import Tab
from webapp.http.language import Translator
from webapp.store.notes import read_notes, write_notes

SMALL_PRINT = Note(
    "At {width}x{height}, small print in '{name}' may be unreadable. A larger [{@context} or ]{@max_pixels} gives a "
    "page more room.",
    "small_print",
    width=28,
    height=28,
    name="a.pdf",
)
CUT_OFF = Note("The JSON was cut off before its end.[ Allow a longer answer ({@max_new_tokens}).]", "cut", "missed")


class Noting(Scripted):
    def _answer(self, request, sink, cancelled):
        reply = super()._answer(request, sink, cancelled)
        reply.notes += [SMALL_PRINT, CUT_OFF]
        return reply


@pytest.fixture
def server(tmp_path):
    with InProcess(tmp_path / "data", lambda settings, loader: Noting(settings, Script(), loader)) as server:
        yield server


@pytest.fixture
def clip(tmp_path):
    return clips.clip(tmp_path / "clip.mp4")


def test_the_api_names_the_fields_of_each_route_and_gives_codes_and_levels(server, clip):
    reply = server.chat(asking("What?", part(clip, "video")))
    assert "Allow a longer answer (`max_tokens`)." in reply.notes[0]
    assert reply.notes[-1].endswith("A larger `max_pixels` gives a page more room.")
    levels = [(one["code"], one["level"]) for one in reply.note_details]
    assert levels == [("cut", "missed"), ("frames_sampled", "routine"), ("small_print", "warning")]
    response = server.client.responses.create(model="any", input="What?")
    assert "(`max_output_tokens`)" in response.notes[0]


def test_an_error_advises_the_context_only_where_it_can_be_raised(server):
    long = "fail Shorten it[, or raise {@context}]."
    refusal = httpx.post(f"{server.url}/v1/chat/completions", json={"messages": [asking(long)]}, trust_env=False)
    assert refusal.json()["error"]["message"] == "Shorten it."
    with Tab(server) as tab:
        tab.ask(long)
        assert "Shorten it, or raise “Context”." in tab.look()["entries"][-1]


def test_the_page_does_not_advise_the_context_to_one_who_may_not_change_it(serve):
    with Tab(serve(lock_settings=True)) as tab:
        tab.ask("fail Shorten it[, or raise {@context}].[ Raise {@temperature}.]")
        assert "Shorten it. Raise “Temperature”." in tab.look()["entries"][-1]


@pytest.mark.parametrize(("language", "label"), [("en", "“Most pixels”"), ("zh", Translator("zh")("Most pixels"))])
def test_the_page_names_labels_and_folds_by_level_after_storing(server, clip, language, label):
    with Tab(server, language=language) as tab:
        tab.ask("What?", files=[tab.upload(clip)])
        shown, folded = tab.look()["entries"][-1].split('<div class="routine">')
    notes = shown[shown.index('<ul class="notes">') :].partition("</ul>")[0]
    assert label in notes and "--" not in notes
    assert "clip.mp4" not in notes and "clip.mp4" in folded


def test_python_names_keywords_and_does_not_advise_on_another_servers_context(server, clip):
    with shardchat.connect(server.url) as model:
        notes = model.ask("What?", clip).notes
    assert "Allow a longer answer (`max_new_tokens`)." in notes[0]
    assert notes[-1].endswith("A larger `max_pixels` gives a page more room.")
    assert sum("Sampled" in note for note in notes) == 1


def test_the_terminal_prints_what_another_shardchat_missed_and_keeps_the_routine(server, clip):
    ask = ("ask", "What?", "--attach", clip, "--backend", server.url)
    printed = run(*ask, here=True).stderr
    assert "(--max-new-tokens)" in printed and "A larger --max-pixels gives" in printed
    assert "Sampled" not in printed and "Another server answers" not in printed
    assert run(*ask, "--verbose", here=True).stderr.count("Sampled") == 1


def test_the_pages_shown_are_routine_only_if_none_is_missing(server, tmp_path):
    for count, level in [(2, "routine"), (200, "missed")]:
        book = part(pdfs.pdf(tmp_path / f"{count}.pdf", count))
        details = server.chat(asking("What?", book)).note_details
        assert [one["level"] for one in details if one["code"] == "pages_shown"] == [level]


def as_released(template, **values):
    return {"template": template, "values": values}


def test_notes_that_a_release_stored_get_their_levels_their_labels_and_their_chinese():
    pages = as_released("The model was shown pages {pages} of {count} of '{name}'.", pages="1-2", count=9, name="a")
    more = as_released("No more fit at a readable size. Choose other pages with --pages.")
    gone = as_released("'{name}' has {count} sound tracks, and only the main one was heard.", name="a", count=2)
    notes = read_notes([pages, gone, pages, more])
    assert [note.level for note in notes] == ["routine", "warning", "missed", "missed"]
    assert [note.level for note in read_notes(json.loads(json.dumps(write_notes(notes))))][-1] == "missed"
    assert Translator("en")(notes[-1]).endswith("Choose other pages with “Pages”.")
    assert not any(re.search("[a-z]{3}", Translator("zh")(note)) for note in notes)
