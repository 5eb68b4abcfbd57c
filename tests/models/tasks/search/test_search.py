"""`search`, through the command line, Python and the page, with a tiny index model and a mock that sees red."""

import csv
import functools
import json
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect
from shardchat.models.index import embedder, index
from shardchat.models.media.loader import MediaLoader

import shardchat
from models.index.embedder import Embedder
from models.index.ranking import Ranking, Span, rank
from models.index.vectors import PLACE, Moments
from models.serving.manager import make_backend
from models.utils.cache import Cache
from tests.support import index_model, program
from tests.support.program import until
from tests.support.scripted import InProcess
from tests.support.tab import Tab, picked
from tests.support.watchman import Watchman


@pytest.fixture(scope="module")
def recorder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search") / "recorder"
    for camera, starts in {"gate": {"red": 9.1, "blue": 21.1}, "porch": {"green": 5.1}}.items():
        (folder / camera).mkdir(parents=True)
        index_model.film(folder / camera / "20261225_082000.mp4", 30, **starts)
    return folder


@pytest.fixture(scope="module")
def model(checkpoint, tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    with Watchman() as server, shardchat.connect(server.url, index_model=checkpoint("siglip"), data_dir=data) as model:
        model.server, model.data = server, data
        yield model


@pytest.fixture
def embedded(monkeypatch):
    """The pictures that the index model is given."""
    pictures = []

    def count(embed, self, items, *rest):
        pictures.extend(item for item in items if not isinstance(item, str))
        return embed(self, items, *rest)

    for kind in (Embedder, embedder.Embedder):  # the package has its own copy of the modules
        monkeypatch.setattr(
            kind,
            "embed",
            functools.partialmethod(lambda self, *rest, embed: count(embed, self, *rest), embed=kind.embed),
        )
    return pictures


@pytest.mark.slow
def test_words_and_pictures_find_their_moment_and_the_model_has_the_last_word(model, recorder, tmp_path):
    found = model.search("a red square", recorder, top=3, clips=tmp_path / "clips", output=tmp_path / "found.csv")
    best = found.results[0]
    assert (best.file, best.camera, best.clock[:18]) == ("gate/20261225_082000.mp4", "gate", "2026-12-25T08:20:0")
    assert best.start <= 9.2 <= best.time < 11.1 <= best.end + 0.2 < 13
    assert [one.confirmed for one in found.results] == [True, False, False]
    assert [one.score for one in found.results] == sorted((one.score for one in found.results), reverse=True)
    assert any(note.startswith("The model looked at the best 3 of ") for note in found.notes)
    assert [clip.name for clip in (tmp_path / "clips").iterdir()] == ["2026-12-25_08-20-09_gate.mp4"]
    assert next(csv.DictReader((tmp_path / "found.csv").open(encoding="utf-8-sig")))["confirmed"] == "True"
    assert model.search("红", recorder).results[0].time == best.time
    assert model.search("", recorder, like=index_model.scene(index_model.COLOURS["green"])).results[0].camera == "porch"
    assert {one.file for one in model.search("red", recorder, camera="porch").results} == {"porch/20261225_082000.mp4"}
    ranged = model.search("blue", recorder, start="@8:20:15", end="@8:20:25").results
    assert 21 <= ranged[0].time < 23.2 and all(15 <= one.start <= one.time <= one.end <= 25 for one in ranged)


def test_what_is_indexed_is_not_opened_again_and_what_is_damaged_is_rebuilt(
    model, recorder, embedded, monkeypatch, checkpoint
):
    first = model.search("red", recorder, top=2)
    embedded.clear()
    with monkeypatch.context() as patch:
        patch.setattr(MediaLoader, "open", None)
        assert model.search("red", recorder, top=2) == first and not embedded
    with Cache(model.data / "cache").index._using(create=False) as disk:
        for key in list(disk):
            disk[key] = disk[key][:-9]
    with shardchat.connect(model.server.url, index_model=checkpoint("siglip"), data_dir=model.data) as later:
        assert later.search("red", recorder, top=2) == first and embedded


def test_a_bad_video_is_a_note_and_a_deleted_one_takes_its_index_with_it(model, recorder, tmp_path):
    def entries():
        with Cache(model.data / "cache").index._using(create=False) as disk:
            return len(disk)

    shutil.copy(recorder / "gate/20261225_082000.mp4", tmp_path / "a.mp4")
    index_model.film(tmp_path / "b.mp4", 8, blue=2)
    (tmp_path / "c.mp4").write_bytes(b"not a video")
    found = model.search("red", tmp_path)
    assert found.results[0].file == "a.mp4" and any("'c.mp4' cannot be used" in note for note in found.notes)
    before = entries()
    (tmp_path / "b.mp4").unlink()
    model.search("red", tmp_path)
    assert entries() == before - 1


def test_indexing_resumes_from_the_pieces_that_were_stored(model, tmp_path, embedded, monkeypatch):
    monkeypatch.setattr(index, "PIECE", 2)
    video, counting = index_model.film(tmp_path / "a.mp4", 30, red=3, blue=13, green=23), embedder.Embedder.embed

    def failing(self, items, *rest):
        if len(embedded) >= 4:
            raise KeyboardInterrupt
        return counting(self, items, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(embedder.Embedder, "embed", failing)
        model.search("red", video)
    note = model.search("red", video).notes[-1]
    assert f"of {len(embedded)} moments" in note and len(embedded) > 4


@pytest.mark.slow
def test_the_command_prints_the_contract_and_two_index_models_never_mix(recorder, checkpoint, tmp_path, embedded):
    index_model.scene(index_model.COLOURS["blue"]).save(like := tmp_path / "like.png")
    with Watchman() as server:
        flags = ["--backend", server.url, "--data-dir", tmp_path, "--index-model"]
        output = ["--output", tmp_path / "found.json"]
        found = program.run_json(
            "search", "red", "--top", 2, recorder, *output, *flags, checkpoint("siglip"), here=True
        )
        assert list(found["results"][0]) == ["file", "camera", "time", "start", "end", "clock", "score", "confirmed"]
        assert json.loads(output[1].read_text()) == found and (count := len(embedded))
        other = index_model.siglip(tmp_path / "other", seed=1)
        done = program.run("search", recorder, "--like", like, *output, *flags, other, here=True)
        assert "08:20:2" in done.stdout.splitlines()[0] and len(embedded) == 2 * count + 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["search", " ", "{video}"], "The query is empty"),
        (["search", "red"], "Name a video"),
        (["search", "red", "{video}", "--top", "0"], "--top"),
        (["search", "", "{video}", "--like", "{notes}"], "'notes.json' cannot be used"),
        (["search", "", "{video}", "--like", "{video}"], "--like takes one picture"),
        (["search", "red", "{video}", "--output", "{notes}"], "--overwrite"),
        (["scan", "{video}", "--find", "When does the car leave?"], "use `search` or `ask`"),
        (["scan", "{video}", "--find", "汽车什么时候离开"], "use `search` or `ask`"),
    ],
)
def test_a_mistake_is_named_before_anything_is_asked(recorder, tmp_path, arguments, cause):
    (notes := tmp_path / "notes.json").write_text("mine")
    words = [word.format(video=recorder / "gate/20261225_082000.mp4", notes=notes) for word in arguments]
    assert cause in program.refused(*words, "--backend", "http://127.0.0.1:9", "--data-dir", tmp_path, here=True)


def test_neighbouring_moments_are_one_result_but_never_across_files():
    def span(*scores):
        places = np.array([(n, n + 0.5, n, n + 1) for n in range(len(scores))], PLACE)
        return Span(Moments.of(places, np.array([[score, 0.1] for score in scores])), 0, len(scores))

    peaks, count = rank(
        Ranking([span(0, 0.8, 0.9, 0, 0, 0, 0.7), span(0.75, 0, 0, 0)]), np.array([1.0, 0], np.float32), 3
    )
    assert count == 11 and [peak[:4] for peak in peaks] == [(0, 2.5, 1, 3), (1, 0.5, 0, 1), (0, 6.5, 6, 7)]


@pytest.mark.slow
def test_the_page_searches_plays_and_asks_and_each_user_has_their_own(recorder, checkpoint, tmp_path, person, embedded):
    flags = {"media_dir": (recorder,), "index_model": str(checkpoint("siglip"))}
    with Watchman() as mock, InProcess(tmp_path, make_backend, backend=mock.url, **flags) as server:
        page = person(server.url).page
        page.get_by_role("button", name="Server files").click()
        page.locator("[data-tool=searchPicked]").click()
        page.get_by_label("What to look for").fill("a red square")
        page.keyboard.press("Enter")
        first = page.locator("#search-dialog ol li").first
        expect(first).to_contain_text("Confirmed", timeout=90_000)
        expect(first).to_contain_text("2026-12-25 08:20:0")
        until(lambda: first.locator("img").evaluate("image => image.naturalWidth"))
        first.locator(".play").click()
        until(lambda: page.locator("#viewer video").evaluate("video => !video.paused && video.currentTime > 9"))
        page.keyboard.press("Escape")
        with page.expect_download() as download:
            first.get_by_label("Save a clip").click()
        assert download.value.suggested_filename.endswith(".mp4")
        page.locator("#search-dialog ol li", has_text="porch").first.get_by_label("More like this").click()
        expect(first).to_contain_text("porch")
        first.get_by_label("Ask", exact=True).click()
        expect(page.locator(".preview .chip")).to_be_visible()

        with Tab(server, "b") as tab, Tab(server, "c") as stranger:
            embedded.clear()
            search = tab.post("search", files=picked(recorder), text="red").json()["search"]
            assert "interrupted" in stranger.post("search", search=search).json()["problem"]
            until(lambda: not tab.post("search", search=search).json()["running"])
            assert embedded, "another user's index would show in the time"
            assert tab.post("search", files=picked(recorder), text=" ").json() == {"problem": "Say what to look for."}
