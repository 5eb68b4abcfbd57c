"""The stored format, tested on a data folder that the first release wrote."""

import contextlib
import json
import re
import shutil
import sqlite3

import pytest

from models.errors import UserError
from models.selection import Selection
from tests.support.program import until
from tests.support.released import DATA
from webapp.http.language import Translator
from webapp.store import migrations
from webapp.store.conversation import Entry
from webapp.store.history import FORMAT_VERSION, History

FORMAT_1 = DATA / "format1"
CHINESE = Translator("zh")


@pytest.fixture
def database(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "data") / "shardchat.db"


def query(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


def test_format_1_opens_whole_and_only_for_its_owner_and_is_migrated_once(database):
    measured = []
    rows = query(database, "SELECT id, owner, title, updated, entries FROM conversations")
    history = History(database, lambda *where: measured.append(where) or 3.0)
    assert len(rows) == 2 and history.settings("applied")["gpus"] == "1,2" and not measured
    for conversation, owner, title, updated, entries in 2 * rows:
        opened = history.load(owner, conversation).path()
        assert history.titles(owner) == [(conversation, title, updated)]
        assert history.load("user:bob", conversation) is None
        for old, entry in zip(json.loads(entries), opened, strict=True):
            kept = set(old) - {"files", "focus"}
            assert entry.model_dump(mode="json", include=kept, exclude_unset=True) == {key: old[key] for key in kept}
            files = [(one.id, one.name, one.kind, one.selection.start, one.selection.end) for one in entry.files]
            assert files == [(one["id"], one["name"], one["kind"], one["start"], one["end"]) for one in old["files"]]
            assert all(one.duration == 3 for one in entry.files if one.kind == "video")
    assert len(measured) == 1 and query(database, "PRAGMA user_version") == [(FORMAT_VERSION,)]


def test_format_2_gives_each_file_its_selection():
    video = {"id": "1", "name": "a.mp4", "kind": "video", "start": 1.0, "end": None, "duration": 6.0, "offset": None}
    video |= {"crop": [1, 2, 3, 4], "clock": "09:00:00", "clock_source": "user", "omitted": None}
    book = {"id": "2", "name": "a.pdf", "kind": "image", "pages": 9, "page_range": "5-6"}
    [was] = [old for old in migrations.REWORDED if old.startswith("No more")]
    stored = [
        {"role": "user", "text": "", "files": [video, book]},
        {"role": "assistant", "text": "", "notes": [{"template": was, "values": {}}]},
        {"role": "assistant", "text": "", "scan": {"files": [video], "options": {}, "generation": {}}},
    ]
    question, answer, scan = map(Entry.model_validate, migrations.entries_in_format_3(stored, None))
    chosen = Selection(start=1, crop=(1, 2, 3, 4), clock="09:00:00")
    assert [file.selection for file in question.files] == [chosen, Selection(pages="5-6")]
    assert scan.scan.files[0].selection == Selection(clock="09:00:00") and CHINESE(answer.notes[0]).endswith("。")


def test_a_conversation_of_format_1_shows_goes_on_and_is_exported_as_before(database, serve, script):
    server = serve(auth=["ann:secret"])
    server.http.auth, conversation = ("ann", "secret"), server.state.saved.history.titles("user:ann")[0][0]

    def post(route, language="en", **body):
        return server.http.post(
            route, json={"conversation": conversation, **body}, headers={"accept-language": language}
        ).json()

    page = "".join(post("/page/look", "zh")["entries"])
    assert "从“8点20.mp4”中采样了 4 帧，尺寸 84x56，从 0:01 到 0:02。" in page
    assert {server.http.get(url).status_code for url in re.findall(r"/files/[\w/.]+", page)} == {200}
    export = json.loads(post("/page/act", kind="export", target="json")["text"])
    assert (export["version"], export["messages"][0]["files"]) == (
        1,
        [{"name": "8点20.mp4", "kind": "video", "start": 1}],
    )
    assert export["messages"][1]["reply"]["notes"] == ["Sampled 4 frames of '8点20.mp4' at 84x56, from 0:01 to 0:02."]
    post("/page/act", kind="send", text="And now?")
    until(lambda: "You said: And now? (8点20.mp4) (it's.jpg)" in post("/page/look")["entries"][-1])
    assert (script.requests[0].generation.system, script.backends[0].settings.gpus) == ("Be brief.", "1,2")


def test_an_upgrade_that_fails_leaves_format_1_as_it_was(database, monkeypatch):
    before = query(database, "SELECT * FROM conversations")
    monkeypatch.setattr(migrations, "with_template", lambda note: int(note))
    with pytest.raises(UserError, match="cannot be opened"):
        History(database)
    assert (query(database, "SELECT * FROM conversations"), query(database, "PRAGMA user_version")) == (before, [(1,)])


@pytest.mark.parametrize(
    "sentence",
    [
        "Sampled 8 frames of 'it's {a} at 1x1.mp4' at 84x56, from 0:00 to 1:02:03.",
        "This model takes one picture, so it was shown the middle frame of 'a.mp4', at 0:03.",
        "This model takes one picture, so it was shown only the latest, 'a.png'.",
        "'a.mp4' is cut off at 0:19, and was used up to there.",
        "'a.mp4' was dropped with them.",
        "Earlier attachments were sampled again, more coarsely, to make room.",
        "The conversation outgrew the context of 32,768 tokens: 2 earlier messages were dropped.",
        "The answer stopped at the end of the context, 4,096 tokens.",
        "The request reached its time limit of 0.5 seconds (--time-limit).",
        "A card ran out of memory, so the caches were freed and the request was tried again with less.",
    ],
)
def test_every_note_that_was_stored_as_a_sentence_still_shows_in_both_languages(sentence):
    note, unknown = map(migrations.with_template, [sentence, "Some {other} words."])
    assert note == sentence and CHINESE(note).endswith("。") and CHINESE(unknown) == "Some {other} words."


def test_a_newer_or_damaged_file_is_refused_and_left_alone(database, tmp_path):
    (damaged := tmp_path / "damaged").write_bytes(b"junk" * 500)
    query(database, f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    for path, said in ((database, "newer ShardChat"), (damaged, "cannot be opened")):
        before = path.read_bytes()
        with pytest.raises(UserError, match=said):
            History(path)
        assert path.read_bytes() == before
