"""What commit 4d57413 stored opens whole: its conversations, its search index, its outputs and its backup."""

import contextlib
import json
import re
import shutil
import sqlite3
import tarfile
import time
from pathlib import Path

import pytest

from models.errors import UserError
from models.index.embedder import Embedder
from models.output import OutputFile
from models.tasks.batch.markdown import OPENING
from models.tasks.scan import formats
from models.tasks.scan.timeline import Timeline
from models.tasks.search import searcher
from models.tasks.search.results import Findings
from models.utils.cache import Cache
from tests.support.program import run_json
from tests.support.released import DATA, as_then
from tests.support.tab import Tab
from tests.support.watchman import Watchman

ARCHIVE, WRITTEN_IN = DATA / "format3.tar.xz", "/tmp/example"


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as tar:
        tar.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("is_restored", [False, True])
def test_the_conversations_open_whole_also_from_the_backup(serve, admin, is_restored):
    if is_restored:
        shutil.rmtree("data")
        with tarfile.open("outputs/backup.tar") as tar:
            tar.extractall("data", filter="data")
    server = serve()
    for conversation, exported in json.loads(Path("exports.json").read_text()).items():
        with Tab(server, conversation=conversation) as tab:
            tab.http.auth = ("ann", "secret")
            assert as_then(tab.exported(), exported) == exported
            seen = tab.look()
            links = re.findall(r'"(/files/\w+/[\w.]+)"', "".join(seen["entries"]))
            windows = tab.post("scan", scan=seen["head"]).json()["windows"]
            links += [f"/files/{conversation}/{window['picture']}" for window in windows]
            assert {tab.http.get(link).status_code for link in links} == {200}
    admin("backup", "outputs/backup.tar")


@pytest.mark.slow
def test_the_index_is_used_and_still_loses_a_deleted_video(tmp_path, monkeypatch):
    def entries():
        with contextlib.closing(sqlite3.connect("data/cache/index/cache.db")) as db:
            return set(db.execute("SELECT key FROM Cache"))

    for store in Path("data/cache").rglob("cache.db"):  # as if it had been written today, and here
        with contextlib.closing(sqlite3.connect(store)) as db, db:
            db.execute("UPDATE Cache SET expire_time = ?", [time.time() + 9999])
    with contextlib.closing(Cache(Path("data/cache"))) as cache:
        listed = json.dumps(cache.of("").get("indexed videos")).replace(WRITTEN_IN, str(tmp_path))
        cache.of("").put(json.loads(listed), "indexed videos")
    embedded, embed, before = [], Embedder.embed, entries()
    monkeypatch.setattr(
        Embedder, "embed", lambda self, items, *rest: embedded.extend(items) or embed(self, items, *rest)
    )
    Path("footage/blue.mp4").unlink()
    with Watchman() as server:
        flags = ["--index-model", "siglip", "--backend", server.url, "--data-dir", "data"]
        [best] = run_json("search", "red", "footage", "--top", 1, *flags, here=True)["results"]
    then = json.loads(Path("outputs/search.json").read_text())["results"][0]
    assert (best["file"], best["score"]) == (then["file"], pytest.approx(then["score"], abs=0.01))
    assert all(isinstance(item, str) for item in embedded) and len(before - entries()) == 1


@pytest.mark.parametrize("name", ["answers.csv", "answers.jsonl"])
def test_a_batch_resumes(tmp_path, name):
    path = Path("outputs", name)
    path.write_bytes(before := path.read_bytes().replace(WRITTEN_IN.encode(), bytes(tmp_path)))
    with Watchman() as server:
        flags = ["--output", path, "--backend", server.url, "--data-dir", "data"]
        assert run_json("batch", "photos", "--prompt", "What?", *flags, here=True)["resumed"] == 2
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", ["scan.md", "scan.srt", "scan.vtt", "scan.html", "search.json", "pages.md"])
def test_a_sealed_output_is_known_until_it_is_edited(name):
    path = Path("outputs", name)
    make = {"scan": formats.output_file, "search": searcher.output_file}.get(path.stem)
    file = make(path, False) if make else OutputFile(path, OPENING)
    assert file.is_unedited()
    path.write_text(path.read_text().replace("red", "pink"))
    with pytest.raises(UserError, match="--overwrite"):
        file.check()


@pytest.mark.parametrize("name", ["scan.csv", "scan.json", "search.csv"])
def test_an_output_without_a_checksum_is_kept_once_and_replaced(name):
    before, path = Path("outputs", name).read_bytes(), Path("outputs", name)
    for count in (1, 0):
        if path.stem == "scan":
            file = formats.output_file(path, False)
            assert len(file.notes) == count
            formats.save(Timeline(), bytes, file)
        else:
            file = searcher.output_file(path, False)
            assert len(file.notes) == count
            searcher.save(Findings(), file)
    assert [copy.read_bytes() for copy in Path("outputs").glob("*.before-*")] == [before]
