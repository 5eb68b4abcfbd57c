"""Much footage is indexed from its newest file back, on a card that has room, and without its tab."""

import contextlib
import sqlite3
import threading

import pytest

import shardchat
from models.index.index import Index
from models.tasks.search import indexer
from models.utils.cache import DAY
from tests.support import index_model, program
from tests.support.program import until
from tests.support.searching import search_server
from tests.support.tab import Tab, picked
from tests.support.watchman import Watchman
from webapp.scans import searches

pytestmark = pytest.mark.slow


def recorder(folder, count):
    folder.mkdir()
    for minute in range(count):
        index_model.film(folder / f"20261225_08{minute:02}00.mp4", 4 + minute / 5, red=1)
    return folder


@pytest.mark.parametrize("count", [4, 26])  # the latter are too many to open first
def test_the_newest_is_shown_first_and_the_rest_is_indexed_after_the_tab_has_gone(
    count, checkpoint, tmp_path, monkeypatch
):
    media = recorder(tmp_path / "media", count)
    indexed, may_go_on, of_video = [], threading.Event(), Index.of_video

    def only_the_first_at_once(self, video):
        assert not indexed or may_go_on.wait(90)
        indexed.append(video.attachment.name)
        return of_video(self, video)

    monkeypatch.setattr(Index, "of_video", only_the_first_at_once)
    monkeypatch.setattr(indexer, "FILES_AT_ONCE", 1)
    monkeypatch.setattr(searches, "UNWATCHED_SECONDS", 0)
    names = sorted((path.name for path in media.iterdir()), reverse=True)
    with search_server(media, checkpoint) as (server, _):
        with Tab(server) as tab:
            search = tab.post("search", files=picked(media), text="red").json()["search"]
            so_far = until(lambda: tab.post("search", search=search).json()["results"])
        assert {one["file"]["name"] for one in so_far} == {names[0]}
        may_go_on.set()
        until(lambda: len(indexed) == count)
    assert indexed == names


def test_a_search_two_days_later_writes_no_embeddings(checkpoint, tmp_path):
    media = recorder(tmp_path / "media", 3)
    index = tmp_path / "data/cache/index/cache.db"

    def search_and_age():
        flags = ["--backend", server.url, "--index-model", checkpoint("siglip"), "--data-dir", tmp_path / "data"]
        program.run_json("search", "red", media, *flags, here=True)
        with contextlib.closing(sqlite3.connect(index)) as database, database:
            stored = database.execute("SELECT key, store_time, expire_time FROM Cache WHERE typeof(value) = 'blob'")
            stored = set(stored)
            database.execute("UPDATE Cache SET expire_time = expire_time - ?", [2 * DAY])
        return stored

    with Watchman() as server:
        assert len(first := search_and_age()) >= 3 and search_and_age() == first


@pytest.mark.parametrize(("free", "processes"), [("8GiB", 2), ("2GiB", 1)])
def test_the_index_model_takes_a_card_only_where_the_plan_has_room(
    free, processes, rig, checkpoint, tmp_path, monkeypatch
):
    cards = rig("24GiB", free=free)
    for name, value in cards.env.items():
        monkeypatch.setenv(name, value)
    video = index_model.film(tmp_path / "long.mp4", indexer.BULK_SECONDS + 1, red=100.1)
    with shardchat.load(checkpoint("qwen2-2"), index_model=checkpoint("siglip"), no_history=True) as model:
        [best] = model.search("a red square", video, top=1).results
    assert 100 <= best.time < 102.2
    assert sum(report["launches"] > 0 for report in cards.reports()) == processes
