"""An answer's text as it is written, in a file of its conversation, so that a kill loses none that was shown."""

import contextlib
import json
import logging
from pathlib import Path

from filelock import FileLock

from models.errors import UserError
from models.notes import Text
from webapp.store.conversation import Conversation, Entry
from webapp.store.files import Store

ENDING = ".answer"
CUT_OFF = Text("This answer was cut off, because the server stopped while it was being written.")
log = logging.getLogger("shardchat")


class Journal:
    """Each line is JSON: the whole entry, or a piece of its text or its reasoning. An answer goes on without it."""

    def __init__(self, folder: Path, entry: Entry) -> None:
        self.path = folder / f"{entry.id}{ENDING}"
        self._lock = _lock_of(self.path)
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            self.path.touch()
        self.record(entry.model_copy(update={"error": CUT_OFF}))

    def record(self, entry: Entry) -> None:
        self._write({"entry": entry.model_dump(mode="json")})

    def add(self, text: str, is_reasoning: bool) -> None:
        self._write({"reasoning" if is_reasoning else "text": text})

    def _write(self, line: dict[str, object]) -> None:
        with contextlib.suppress(OSError), self.path.open("r+b") as file:  # which does not bring a deleted file back
            file.seek(0, 2)
            file.write(json.dumps(line).encode() + b"\n")

    def close(self, is_stored: bool) -> None:
        if is_stored:
            _remove(self.path)
        self._lock.release()


def recover(store: Store) -> None:
    """Stores the answers of a server that has ended. Those of one that still runs are locked."""
    journals = list(store.attachments.root.glob(f"*/*/*{ENDING}"))
    owners = store.history.owners() if journals else {}
    for path in (path for path in journals if path.parent.name in owners):
        try:
            with _lock_of(path).acquire(blocking=False):
                with store.history.change(owners[path.parent.name], path.parent.name) as stored:
                    known = {entry.id for entry in stored.entries}
                    if (entry := _read(path)) and entry.parent in known and entry.id not in known:
                        _put_back(stored, entry)
                _remove(path)
        except (OSError, ValueError, UserError) as error:
            log.warning("An answer that was cut off in conversation %s is not stored yet: %s", path.parent.name, error)


def _put_back(stored: Conversation, answer: Entry) -> None:
    """Adds a recovered answer. If the conversation has gone on since, the later turns stay on show."""
    questions = [entry.id for entry in stored.path() if entry.role == "user"]
    if questions[-1:] == [answer.parent]:
        stored.add(answer)
    else:
        stored.entries.insert(stored.entries.index(stored.entry(answer.parent)) + 1, answer)


def _read(path: Path) -> Entry | None:
    entry = None
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError):  # a full disk may have cut it short
            fields = json.loads(line)
            if entry := Entry.model_validate(fields["entry"]) if "entry" in fields else entry:
                entry.text += fields.get("text", "")
                entry.reasoning += fields.get("reasoning", "")
    return entry


def _lock_of(path: Path) -> FileLock:
    return FileLock(path.with_suffix(".lock"), thread_local=False)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.with_suffix(".lock").unlink(missing_ok=True)
        path.unlink()
        path.parent.rmdir()  # unless it holds attachments
