"""Actions on stored conversations, without a browser."""

import contextlib
import errno
import os
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from models.errors import UserError
from models.settings import Generation, Serving, Settings
from tests.support.program import until
from webapp import jobs
from webapp.auth.access import NOBODY
from webapp.chat.answer import AnswerJob
from webapp.chat.chats import Attempt, Chats
from webapp.media.drafts import Draft, DraftFile, RangeFields
from webapp.state import AppState
from webapp.store import files as stored_files
from webapp.store import history

ANN = "user:ann"


class Opened:
    """A data folder in use, and one conversation of Ann's."""

    def __init__(self, folder, script, owner=ANN):
        self.state, self.owner, self.id = AppState(Settings(), Serving(data_dir=folder), script), owner, ""
        self.state.manager.apply(Settings()).result()
        self.chats = Chats(self.state)

    def send(self, text, *paths, wait=True, replaces="", **typed):
        files = [
            DraftFile(path=self.state.uploads.offer(self.owner, path, path.name), name=path.name) for path in paths
        ]
        draft = Draft(text=text, files=files, range=RangeFields(**typed))
        self.chats.send(attempt := Attempt(self.owner, self.id), draft, Generation(), replaces)
        self.id = attempt.conversation
        if wait:
            self.wait()

    def wait(self):
        until(lambda: not self.chats.writing(self.owner, self.id))

    @property
    def stored(self):
        return self.state.store(self.owner).history.load(self.owner, self.id)

    @property
    def texts(self):
        return [entry.text for entry in self.stored.path()]

    @property
    def files(self):
        return sorted(path for path in self.state.folder.glob("*/*/*/*") if not path.suffix)

    def close(self):
        self.chats.close()
        self.state.close()


@pytest.fixture
def start(script, tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda **how: stack.enter_context(contextlib.closing(Opened(tmp_path / "data", script, **how)))


@pytest.fixture
def ann(start):
    return start()


def make_old(folder):
    for path in folder.rglob("*"):
        os.utime(path, (0, time.time() - 2 * stored_files.EXPIRY_SECONDS))


@pytest.mark.parametrize("mishap", ["moved away", "an older backup"])
def test_attachments_outlast_the_loss_of_the_database(start, files, mishap, caplog):
    ann = start()
    ann.send("One", files["photo"])
    database, first = ann.state.folder / "shardchat.db", ann.id
    backup = database.read_bytes()
    ann.send("Two", files["other"])
    ann.id = ""
    ann.send("Three", files["wide"])
    ann.close()
    database.unlink() if mishap == "moved away" else database.write_bytes(backup)
    make_old(ann.state.folder)
    ann = start()
    ann.chats.sweep()
    ann.id = "" if mishap == "moved away" else first
    ann.send("Four")
    ann.chats.undo(ANN, ann.id, ann.stored.head)
    assert len(ann.files) == 3 and "They are kept" in caplog.text


def test_old_uploads_and_unsaved_conversations_go(start, files, monkeypatch):
    guest = start(owner=NOBODY)
    guest.send("Hi", files["photo"])
    old = guest.state.uploads.offer(ANN, files["other"], "a.png")
    make_old(guest.state.folder)
    new = guest.state.uploads.offer(ANN, files["other"], "a.png")
    guest.chats.sweep()
    assert (old.exists(), new.exists(), len(guest.files)) == (False, True, 1), "its tab is still open"
    monkeypatch.setattr("webapp.chat.chats.EXPIRY_SECONDS", 0)
    guest.chats.sweep()
    assert (guest.stored, guest.files) == (None, [])


def test_an_unsaved_answer_that_nobody_watches_is_cancelled(start):
    guest = start(owner=NOBODY)
    guest.send("slowly", wait=False)
    guest.chats.keep_open(NOBODY, guest.id, seconds=0)
    guest.wait()
    assert guest.stored.path()[-1].reply.finish_reason == "cancelled"


def test_a_stale_action_is_refused_or_applied_to_what_is_stored(ann):
    ann.send("One")
    seen = ann.stored.head
    ann.send("Two")
    for stale in (
        lambda: ann.chats.undo(ANN, ann.id, seen),
        lambda: ann.chats.retry(Attempt(ANN, ann.id), seen, Generation()),
    ):
        with pytest.raises(UserError, match="another tab"):
            stale()
    ann.chats.rename(ANN, ann.id, "Renamed")
    assert (ann.stored.title, ann.texts) == ("Renamed", ["One", "You said: One", "Two", "You said: Two"])


def test_of_questions_sent_at_once_one_is_answered_and_the_rest_are_refused(ann, script):
    ann.send("One")

    def send(number):
        with contextlib.suppress(UserError):
            return ann.send(f"slowly {number}", wait=False) or number

    with ThreadPoolExecutor(4) as threads:
        [taken] = filter(None, threads.map(send, range(1, 5)))
    script.finish.set()
    ann.wait()
    assert len(ann.stored.entries) == 4 and ann.texts[2] == f"slowly {taken}"


def test_an_edit_is_stored_before_its_answer_and_a_shutdown_stores_the_text_so_far(ann, files):
    ann.send("One", files["photo"])
    ann.send("Two")
    ann.send("slowly", wait=False, replaces=ann.stored.entries[0].id)
    assert ann.texts == ["slowly"] and len(ann.stored.entries) == 5 and len(ann.files) == 1
    until(lambda: ann.chats.writing(ANN, ann.id).pieces)
    ann.chats.close()
    assert ann.texts[1].startswith("You said: slowly")


def test_undo_removes_one_version_and_only_its_own_files(ann, files):
    ann.send("One", files["clip"])
    asked = ann.stored.entries[0].id
    edited = ann.chats.draft_of(ANN, ann.id, asked).model_copy(update={"range": RangeFields(start="1")})
    ann.chats.send(Attempt(ANN, ann.id), edited, Generation(), replaces=asked)
    ann.wait()
    draft = ann.chats.undo(ANN, ann.id, ann.stored.head)
    assert (draft.text, draft.range.start, ann.texts[0], len(ann.files)) == ("One", "1", "One", 1)
    draft = ann.chats.undo(ANN, ann.id, ann.stored.head)
    assert (ann.stored, ann.files, draft.files[0].path.read_bytes()) == (None, [], files["clip"].read_bytes())


def test_deleting_stops_the_answer_which_does_not_bring_the_conversation_back(ann, files):
    ann.send("slowly", files["clip"], wait=False)
    ann.chats.delete(ANN, ann.id)
    ann.wait()
    assert ann.stored is None and not [path for path in ann.state.folder.glob("*/**/*") if path.is_file()]


def test_a_refusal_that_no_tab_takes_back_stays_with_its_question(ann):
    ann.send("fail No room.")
    assert (ann.texts, ann.stored.path()[-1].error) == (["fail No room.", ""], "No room.")


def test_a_time_range_without_a_video_is_refused(ann, files):
    with pytest.raises(UserError, match="needs a video"):
        ann.send("?", files["photo"], start="3")
    assert ann.files == [] and ann.state.saved.history.titles(ANN) == []


def test_only_ones_own_files_can_be_sent(ann, files):
    bobs, own = (ann.state.uploads.offer(owner, files["photo"], "a.png") for owner in ("user:bob", ANN))
    for path in (
        bobs,
        files["photo"],
        ann.state.folder / "shardchat.db",
        own.parent / ".." / bobs.parent.name / bobs.name,
    ):
        with pytest.raises(UserError, match="not one of your uploads"):
            ann.chats.send(Attempt(ANN, ""), Draft(files=[DraftFile(path=path, name="a.png")]), Generation())


def test_an_answer_that_ends_while_the_database_is_locked_is_saved_afterwards(ann, script, monkeypatch):
    monkeypatch.setattr(history, "LOCK_SECONDS", 0.01)
    monkeypatch.setattr(jobs, "SAVE_AGAIN_SECONDS", 0.01)
    ann.send("slowly", wait=False)
    with contextlib.closing(sqlite3.connect(ann.state.folder / "shardchat.db", isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        script.finish.set()
        assert "database is locked" in until(lambda: ann.chats.writing(ANN, ann.id).unsaved)
    ann.wait()
    assert ann.texts[1].startswith("You said: slowly")


def test_an_answer_that_fails_unexpectedly_is_stored_with_its_text_so_far(ann, monkeypatch):
    add = AnswerJob._add

    def failing(job, delta):
        add(job, delta)
        raise KeyError("/a/secret/path")

    with monkeypatch.context() as patch:
        patch.setattr(AnswerJob, "_add", failing)
        ann.send("Hello there")
    answer = ann.stored.path()[-1]
    assert answer.text == "You said: Hello there"
    assert "KeyError" in answer.error and "secret" not in answer.error
    ann.send("And now?")
    assert ann.texts[-1] == "You said: And now?"


def test_a_full_disk_leaves_the_upload_to_be_sent_again(ann, files, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    draft = Draft(
        text="Hi", files=[DraftFile(path=ann.state.uploads.offer(ANN, files["photo"], "a.png"), name="a.png")]
    )
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("pathlib.Path.write_bytes", full)
        ann.chats.send(Attempt(ANN, ""), draft, Generation())
    assert ann.files == []
    ann.chats.send(Attempt(ANN, ""), draft, Generation())
    assert len(ann.files) == 1


@pytest.mark.parametrize("shared", [False, True])
def test_what_is_stored_is_its_owners_alone_in_a_folder_that_was_there(start, tmp_path, shared):
    (folder := tmp_path / "data").mkdir(mode=0o755)
    if shared:
        (folder / "thesis.tex").touch()
    start()
    open_to_others = {path.name for path in (folder, *folder.iterdir()) if path.stat().st_mode & 0o077}
    assert open_to_others == ({"data", "thesis.tex"} if shared else set())
