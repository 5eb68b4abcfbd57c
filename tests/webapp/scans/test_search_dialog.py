"""The page's search stays whole through a refusal, a question and a scan."""

import time

import pytest
from playwright.sync_api import expect

from models import limits, process
from tests.support import index_model
from tests.support.program import until
from tests.support.searching import search_server
from tests.support.tab import Tab, picked


@pytest.mark.slow
def test_a_search_outlasts_an_empty_query_a_question_and_a_scan(checkpoint, tmp_path, person):
    (media := tmp_path / "media").mkdir()
    index_model.film(media / "20261225_082000.mp4", 20, red=3.1)
    with search_server(media, checkpoint) as (server, mock):
        me = person(server.url)
        page = me.page
        dialog, words = page.locator("#search-dialog"), page.get_by_label("What to look for")
        results = dialog.locator("ol li")
        me.button("Server files").click()
        me.button("Search").click()
        with mock.lock:  # the model answers nothing meanwhile
            words.press_sequentially("a red square\n")
            expect(results.first).to_contain_text("Checking…", timeout=90_000)
            words.clear()
            words.press("Enter")
            expect(me.alert).to_have_text("Say what to look for.")
        expect(results.first).to_contain_text("Confirmed")

        results.first.get_by_label("Ask", exact=True).click()
        expect(me.thumbnails).to_have_count(1)
        me.button("Back to the search").click()
        results.first.get_by_label("More like this").click()
        expect(dialog.locator(".example")).to_contain_text("2026-12-25 08:20:0")
        words.press_sequentially("red\n")
        expect(dialog.locator(".example")).to_be_hidden()

        results.first.locator(".play").click()
        me.button("Scan this range").click()
        expect(page.locator("#scan-dialog .hint")).to_contain_text("It goes on if you close this tab")
        me.button("Start the scan").click()
        expect(page.locator(".scan")).to_be_visible()
        expect(page.locator("dialog[open]")).to_have_count(0)
        me.button("Back to the search").click()
        expect(results.first).to_contain_text("Confirmed")


@pytest.mark.slow
def test_a_long_result_is_saved_and_the_index_model_stays_while_a_tab_looks(checkpoint, tmp_path, monkeypatch):
    (media := tmp_path / "media").mkdir()
    index_model.film(media / "still.mp4", 70)
    monkeypatch.setattr(limits, "EXCERPT_SECONDS", 60)
    monkeypatch.setattr(process, "SMALL_MODEL_IDLE_SECONDS", 3)
    with search_server(media, checkpoint) as (server, _), Tab(server) as tab:
        search = tab.post("search", files=picked(media), text="red").json()["search"]
        until(lambda: not tab.post("search", search=search).json()["running"])
        [result] = tab.post("search", search=search).json()["results"]
        idle = server.state.manager.media.embedder._idle
        for _ in range(20):
            tab.post("search", search=search)
            time.sleep(0.2)
        assert idle
        assert "1:10" in result["clip"]["note"]
        saved = tab.http.get("/page/draft/clip", params={"url": result["file"]["url"], **result["clip"]})
        assert saved.headers["content-type"] == "video/mp4"
        until(lambda: not idle)
