"""people.db, which is made when there is first something to keep. docs/formats.md gives the format."""

import asyncio
import contextlib
import logging
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Generic, TypeVar

from models.errors import UserError, gist

FILE, FORMAT_VERSION = "people.db", 2
LOCK_SECONDS = 3
USAGE = (
    "usage (user TEXT, day TEXT, requests INTEGER, prompt_tokens INTEGER, completion_tokens INTEGER, seconds REAL,"
    " model TEXT NOT NULL DEFAULT '', PRIMARY KEY (user, day, model))"
)
TABLES = (
    "accounts (owner TEXT PRIMARY KEY, name TEXT NOT NULL, password TEXT, created REAL NOT NULL)",
    "keys (id TEXT PRIMARY KEY, owner TEXT NOT NULL, hash TEXT NOT NULL)",
    "sessions (id TEXT PRIMARY KEY, name TEXT NOT NULL, seal TEXT NOT NULL, expires REAL NOT NULL)",
    "flags (name TEXT PRIMARY KEY)",
    USAGE,
)
Value = TypeVar("Value")
SETTLED_SECONDS = 2  # a file that is newer may change again without its time changing
REFRESH_LOCK_SECONDS = 0.1
RETRY_SECONDS = 0.5
log = logging.getLogger("shardchat")


class Database:
    def __init__(self, folder: Path, must_exist: Callable[[], bool] = lambda: False) -> None:
        """While `must_exist` says so, a file that has gone is not made again: an empty one would open the server."""
        self.path, self._must_exist = folder.expanduser().absolute() / FILE, must_exist

    @contextlib.contextmanager
    def transaction(self, writes: bool = True, lock_seconds: float = LOCK_SECONDS) -> Iterator[sqlite3.Connection]:
        """Where there is no file yet, reading finds empty tables."""
        try:
            if writes and self._must_exist() and not self.path.stat().st_size:
                raise sqlite3.OperationalError("it is empty")
            if writes and not self.path.exists():
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self.path.touch(0o600)  # SQLite gives its journal the same permissions
            is_there = writes or (self.path.exists() and self.path.stat().st_size)
            address = f"{self.path.as_uri()}?mode=rw" if is_there else ":memory:"
            with contextlib.closing(sqlite3.connect(address, lock_seconds, isolation_level=None, uri=True)) as db, db:
                db.execute("PRAGMA secure_delete = ON")
                db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                _prepare(db, writes)
                yield db
        except (sqlite3.Error, OSError) as error:
            cause = getattr(error, "strerror", None) or gist(error)
            raise UserError(
                "{file} in the data folder cannot be used ({cause}).", "unavailable", file=FILE, cause=cause
            ) from None


def _prepare(db: sqlite3.Connection, writes: bool) -> None:
    """Only a writer upgrades the file, since a reader may have no right to."""
    [(version,)] = db.execute("PRAGMA user_version")
    if version > FORMAT_VERSION:
        raise UserError(
            "{path} has format {version}, from a newer ShardChat.[ Upgrade, or use another {@data_dir}.]",
            "unavailable",
            path=FILE,
            version=version,
        )
    if not version:
        for table in TABLES:
            db.execute(f"CREATE TABLE {table}")
        db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    elif version == 1 and writes:
        db.execute("ALTER TABLE usage RENAME TO old_usage")
        db.execute(f"CREATE TABLE {USAGE}")
        db.execute("INSERT INTO usage SELECT *, '' FROM old_usage")
        db.execute("DROP TABLE old_usage")
        db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


class CachedRead(Generic[Value]):
    """Keeps what was read for as long as the file stays the same, so that a request costs one `stat`."""

    def __init__(self, database: Database, read: Callable[[sqlite3.Connection], Value]) -> None:
        self._database, self._read = database, read
        self._reader = ThreadPoolExecutor(1)  # its own, since the event loop's may all be waiting for decoders
        self._seen: tuple[int, ...] | None = None
        self._failing, self._read_at = False, 0.0
        with database.transaction(writes=False) as db:
            self.value = read(db)

    async def get(self) -> Value:
        """While the file is missing, locked or damaged, what was last read stands. So losing it opens no server."""
        if (stamp := self._stamp()) and stamp != self._seen:
            await asyncio.wrap_future(self._reader.submit(self._refresh, time.monotonic()))
        return self.value

    def _stamp(self) -> tuple[int, ...] | None:
        try:
            status = self._database.path.stat()
        except OSError:
            return None
        return (status.st_ino, status.st_size, status.st_mtime_ns) if status.st_size else None

    def _refresh(self, asked_at: float) -> None:
        if asked_at < self._read_at or not (stamp := self._stamp()):
            return
        self._read_at = time.monotonic()
        is_settled = abs(time.time() - stamp[-1] / 1e9) > SETTLED_SECONDS
        try:
            with self._database.transaction(writes=False, lock_seconds=REFRESH_LOCK_SECONDS) as db:
                self.value = self._read(db)
        except UserError as error:
            if not self._failing:
                log.warning("%s The accounts stay as they were last read.", error)
            self._failing, self._read_at = True, time.monotonic() + RETRY_SECONDS
        else:
            self._seen, self._failing = stamp if is_settled else None, False
