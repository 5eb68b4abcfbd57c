"""The stored format. The rows here are format 1 as it was written, and must always open."""

import contextlib
import json
import sqlite3

import pytest

from models.errors import UserError
from webapp.history import FORMAT_VERSION, History

SHOWN = {"index": 0, "kind": "video", "width": 112, "height": 84, "timestamps": [1.0, 2.0], "tokens": 12}
REPLY = {
    "text": "",
    "finish_reason": "length",
    "prompt_tokens": 30,
    "completion_tokens": 2,
    "cached_tokens": 0,
    "notes": ["A note."],
    "media": [SHOWN],
    "first_token_seconds": 0.5,
    "tokens_per_second": 20.0,
}
CLIP = {"id": "ab", "name": "8点20.mp4", "kind": "video", "start": 1.0, "end": None}
STRIP = {"file": "ab", "picture": "ab.cd.jpg", "times": [1.0, 2.0], "total": 2}
ENTRIES = [
    {"role": "user", "text": "描述一下", "files": [CLIP], "reply": None, "strips": []},
    {"role": "assistant", "text": "Stripes.", "files": [], "reply": REPLY, "strips": [STRIP]},
]


def stored(path, version):
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute("CREATE TABLE conversations (id TEXT PRIMARY KEY, owner, title, updated, entries)")
        db.execute("CREATE TABLE settings (name TEXT PRIMARY KEY, value)")
        db.execute("INSERT INTO conversations VALUES ('01', 'user:ann', 'A clip', 1.0, ?)", [json.dumps(ENTRIES)])
        db.execute("""INSERT INTO settings VALUES ('applied', '{"gpus": "1,2"}')""")
        db.execute(f"PRAGMA user_version = {version}")
    return path


def test_format_1_opens_whole_and_only_for_its_owner(tmp_path):
    history = History(stored(tmp_path / "db", 1))
    assert history.titles("user:ann") == [("01", "A clip")] and history.settings() == {"gpus": "1,2"}
    assert [entry.model_dump(mode="json") for entry in history.load("user:ann", "01").entries] == ENTRIES
    assert history.titles("user:bob") == [] and history.load("user:bob", "01") is None


def test_a_newer_or_damaged_file_is_refused_and_left_alone(tmp_path):
    (damaged := tmp_path / "damaged").write_bytes(b"junk" * 500)
    for path, said in ((stored(tmp_path / "db", FORMAT_VERSION + 1), "newer ShardChat"), (damaged, "cannot be opened")):
        before = path.read_bytes()
        with pytest.raises(UserError, match=said):
            History(path)
        assert path.read_bytes() == before
