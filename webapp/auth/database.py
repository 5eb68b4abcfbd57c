"""people.db, which is made when there is first something to keep. docs/formats.md gives the format."""

import contextlib
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path

from models.errors import UserError, gist

FILE, FORMAT_VERSION = "people.db", 1
LOCK_SECONDS = 3
TABLES = (
    "accounts (owner TEXT PRIMARY KEY, name TEXT NOT NULL, password TEXT, created REAL NOT NULL)",
    "keys (id TEXT PRIMARY KEY, owner TEXT NOT NULL, hash TEXT NOT NULL)",
    "sessions (id TEXT PRIMARY KEY, name TEXT NOT NULL, seal TEXT NOT NULL, expires REAL NOT NULL)",
    "flags (name TEXT PRIMARY KEY)",
    "usage (user TEXT, day TEXT, requests INTEGER, prompt_tokens INTEGER, completion_tokens INTEGER, seconds REAL,"
    " PRIMARY KEY (user, day))",
)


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
                _prepare(db)
                yield db
        except (sqlite3.Error, OSError) as error:
            cause = getattr(error, "strerror", None) or gist(error)
            raise UserError(
                "{file} in the data folder cannot be used ({cause}).", "unavailable", file=FILE, cause=cause
            ) from None


def _prepare(db: sqlite3.Connection) -> None:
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
