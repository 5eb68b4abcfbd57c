"""What a watch knows of one source. It outlasts a kill, so that nothing is told twice and nothing is passed over."""

import contextlib
import sqlite3
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ...errors import UserError
from .options import Event

KEPT_EVENTS = 1000
SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA wal_autocheckpoint = 8;
PRAGMA journal_size_limit = 65536;
PRAGMA secure_delete = ON;
PRAGMA foreign_keys = ON;
-- Times are seconds since the epoch. A match is open while its thing is in view.
-- `clip_stage` is 0 before its clip is written, 1 after a first version, and 2 after the last or without one.
CREATE TABLE IF NOT EXISTS events (
    id INTEGER PRIMARY KEY AUTOINCREMENT, camera TEXT, kind TEXT, find TEXT, start REAL, end REAL, is_open INTEGER,
    clip_stage INTEGER, told_at REAL, event TEXT, picture BLOB);
-- Where an event has yet to go. One that `is_under_way` after a kill may or may not have arrived.
CREATE TABLE IF NOT EXISTS deliveries (
    id INTEGER REFERENCES events ON DELETE CASCADE, target TEXT, due REAL DEFAULT 0, is_under_way INTEGER DEFAULT 0);
CREATE TABLE IF NOT EXISTS watched (id INTEGER PRIMARY KEY, camera TEXT, start REAL, end REAL);
-- A folder's files. Each has been watched up to `seconds`, and to its end if its `status` is still the same.
CREATE TABLE IF NOT EXISTS files (
    path BLOB PRIMARY KEY, status TEXT, camera TEXT, start REAL, seconds REAL DEFAULT 0, mark INTEGER) WITHOUT ROWID;
"""


class Store:
    """Any thread may use it, and no other process."""

    def __init__(self, folder: Path, name: str, targets: Sequence[str]) -> None:
        self.folder = folder
        self._targets = targets
        self._lock = threading.RLock()
        self._held = FileLock(folder / ".lock", thread_local=False)
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._held.acquire(blocking=False)
            self._database = sqlite3.connect(folder / "watch.db", check_same_thread=False)
            self._database.row_factory = sqlite3.Row
            self._database.executescript(SCHEMA)
        except Timeout:
            raise UserError("'{name}' is being watched for the same things already.", name=name) from None
        except (OSError, sqlite3.Error) as error:
            raise self._failed(error) from None
        self.is_new = not self.run("PRAGMA user_version")[0][0]
        self.run(f"DELETE FROM deliveries WHERE target NOT IN ({','.join('?' * len(targets))})", *targets)

    def run(self, statement: str, *values: object) -> list[sqlite3.Row]:
        with self.transaction() as database:
            return database.execute(statement, values).fetchall()

    @contextlib.contextmanager
    def transaction(self) -> Any:
        try:
            with self._lock, self._database:
                yield self._database
        except sqlite3.Error as error:
            raise self._failed(error) from None

    def _failed(self, error: Exception) -> "StoreError":
        return StoreError(
            "The watch cannot use {folder} ({cause}). Make room there, or delete it to start from now.",
            folder=self.folder,
            cause=str(error),
        )

    def begin(self) -> None:
        """From now on, a start is a restart."""
        self.run("PRAGMA user_version = 1")

    def tell(self, event: Event, start: float, end: float, picture: bytes | None = None) -> None:
        is_match = event.event == "match"
        values = (event.camera, event.event, event.find, start, end, is_match, 0 if event.clip else 2, time.time())
        with self.transaction() as database:
            added = database.execute(
                "INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (*values, event.model_dump_json(), picture),
            )
            pairs = [(added.lastrowid, target) for target in self._targets]
            database.executemany("INSERT INTO deliveries (id, target) VALUES (?, ?)", pairs)

    def forget(self, before: float, keeps_pictures: bool) -> None:
        is_old = "NOT is_open AND id NOT IN (SELECT id FROM deliveries) AND id <= (SELECT max(id) FROM events) - ?"
        deleting = f"DELETE FROM events WHERE told_at < ? OR ({is_old}) RETURNING json_extract(event, '$.clip')"
        for (clip,) in self.run(deleting, before, KEPT_EVENTS):
            if clip and Path(clip).is_relative_to(self.folder):  # and so not in a folder of the user's
                Path(clip).unlink(missing_ok=True)
        self.run("DELETE FROM watched WHERE id <= (SELECT max(id) FROM watched) - ?", KEPT_EVENTS)
        if not keeps_pictures:
            self.run(
                "UPDATE events SET picture = NULL WHERE picture NOT NULL AND id NOT IN (SELECT id FROM deliveries)"
            )

    def close(self) -> None:
        with self._lock:
            self._database.close()
        self._held.release()


class StoreError(UserError):
    """It ends the watch, which could no longer keep its promises."""
