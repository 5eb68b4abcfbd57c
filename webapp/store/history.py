"""Conversations and settings in SQLite. Every change is one transaction. docs/formats.md gives the format."""

import contextlib
import functools
import json
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from models.errors import UserError, gist
from webapp.store import migrations
from webapp.store.conversation import Conversation

DATABASE, FORMAT_VERSION = "shardchat.db", len(migrations.STEPS)
LOCK_SECONDS = 3  # how long another program's lock is waited for


class Title(NamedTuple):
    id: str
    text: str
    updated: float


def preferences_row(owner: str) -> str:
    """The name of the row of settings that is one user's own."""
    return f"generation:{owner}"


class History:
    """Without a path, the database is held in memory."""

    def __init__(self, path: Path | None, duration_of: migrations.DurationOf | None = None) -> None:
        """`duration_of` is needed to open conversations of an earlier format."""
        self._path, self._duration_of, self._lock = path, duration_of, threading.Lock()
        self._memory = None if path else sqlite3.connect(":memory:", check_same_thread=False, isolation_level=None)
        try:
            if path and not path.exists():
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                path.touch(0o600)  # SQLite gives its journal the same permissions
            with self._connection() as db:
                [(version,)] = db.execute("PRAGMA user_version")
                if version < FORMAT_VERSION:
                    _upgrade(db)
        except (sqlite3.OperationalError, OSError) as error:  # locked, full or read-only, but not damaged
            raise UserError(
                "{path} cannot be opened ({cause}). Put that right, or use another {@data_dir}.",
                path=path,
                cause=gist(error),
            ) from None
        except (sqlite3.Error, ValueError) as error:
            raise UserError(
                "{path} cannot be opened ({cause}). Restore it from a backup, or move it away to start "
                "without its conversations. The attachments are kept either way.",
                path=path,
                cause=gist(error),
            ) from None
        if version > FORMAT_VERSION:
            raise UserError(
                "{path} has format {version}, from a newer ShardChat. Upgrade, or use another {@data_dir}.",
                path=path,
                version=version,
            )

    @contextlib.contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """Opens a connection for each use, so that a reader never queues behind a writer that waits for a lock."""
        if self._memory:
            with self._lock:
                yield self._memory
            return
        assert self._path
        address = f"{self._path.absolute().as_uri()}?mode=rw"
        with contextlib.closing(sqlite3.connect(address, LOCK_SECONDS, isolation_level=None, uri=True)) as db:
            db.execute("PRAGMA secure_delete = ON")
            yield db

    @contextlib.contextmanager
    def _transaction(self, writes: bool = True) -> Iterator[sqlite3.Connection]:
        try:
            with self._connection() as db, db:
                db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield db
        except sqlite3.Error as error:
            if self._path and getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_CANTOPEN:
                os.close(os.open(self._path.parent, os.O_RDONLY))  # raises the cause, which SQLite keeps to itself
            raise UserError(
                "The server cannot use its database ({cause}). Try again once that is put right.",
                "unavailable",
                cause=gist(error),
            ) from None

    def _read(self, statement: str, *values: Any) -> list[Any]:
        with self._transaction(writes=False) as db:
            return db.execute(statement, values).fetchall()

    def titles(self, owner: str, most: int = -1, search: str = "") -> list[Title]:
        """The latest first. With `search`, only of the conversations that hold all of its words."""
        words = search.casefold().split()
        condition = "AND mentions(title, entries)" if words else ""
        query = (
            f"SELECT id, title, updated FROM conversations WHERE owner = ? {condition} ORDER BY updated DESC LIMIT ?"
        )
        with self._transaction(writes=False) as db:
            db.create_function("mentions", 2, functools.partial(_mentions, words))
            return [Title(*row) for row in db.execute(query, [owner, most])]

    def owners(self) -> dict[str, str]:
        """Gives the owner of every conversation, by its id."""
        return dict(self._read("SELECT id, owner FROM conversations"))

    def owner_of(self, conversation: str) -> str | None:
        with self._transaction(writes=False) as db:
            return _owner_of(db, conversation)

    def has_owners(self, kind: str) -> bool:
        """Whether an owner whose name begins so has conversations or settings."""
        query = (
            "SELECT 1 FROM conversations WHERE owner GLOB ? UNION ALL SELECT 1 FROM settings WHERE name GLOB ? LIMIT 1"
        )
        return bool(self._read(query, f"{kind}*", f"*:{kind}*"))

    def unchanged_since(self, moment: float) -> list[tuple[str, str]]:
        """The owner and the id of each."""
        return self._read("SELECT owner, id FROM conversations WHERE updated < ?", moment)

    def holds(self, conversation: str) -> bool:
        """Whoever its owner is."""
        return self.owner_of(conversation) is not None

    def with_running_scans(self) -> list[tuple[str, str]]:
        """The owner and the id of each. In a message's text the quotation marks would be escaped."""
        return self._read("SELECT owner, id FROM conversations WHERE instr(entries, ?)", '"state": "running"')

    def updated(self, owner: str, conversation: str) -> float | None:
        """When it last changed, or None if there is no such conversation."""
        rows = self._read("SELECT updated FROM conversations WHERE owner = ? AND id = ?", owner, conversation)
        return rows[0][0] if rows else None

    def _migrate(self, owner: str, conversation: str) -> None:
        """Migrates a conversation as it is first opened. Its videos may be read, so no transaction is held."""
        query = "SELECT entries FROM conversations WHERE owner = ? AND id = ? AND format < ?"
        for (stored,) in self._read(query, owner, conversation, FORMAT_VERSION):
            assert self._duration_of
            entries = migrations.entries_in_format_3(
                json.loads(stored), functools.partial(self._duration_of, owner, conversation)
            )
            with self._transaction() as db:
                db.execute(
                    "UPDATE conversations SET entries = ?, format = ? WHERE id = ? AND format < ?",
                    [json.dumps(entries), FORMAT_VERSION, conversation, FORMAT_VERSION],
                )

    def load(self, owner: str, conversation: str) -> Conversation | None:
        self._migrate(owner, conversation)
        with self._transaction(writes=False) as db:
            return _load(db, owner, conversation)

    @contextlib.contextmanager
    def change(self, owner: str | None, conversation: str, is_new: bool = False) -> Iterator[Conversation]:
        """Gives a conversation, and stores it as the block leaves it. One that is left empty is deleted.

        Work that has begun gives None for the owner, since it belongs to the conversation, whoever has that by now.
        """
        if owner:
            self._migrate(owner, conversation)
        with self._transaction() as db:
            holder = _owner_of(db, conversation)
            found = _load(db, holder, conversation) if holder and owner in (None, holder) else None
            if is_new and owner and not holder:
                found = Conversation(id=conversation, owner=owner)
            if found is None:
                raise GoneError("This conversation has been deleted.")
            yield found
            if found.entries:
                entries = json.dumps([entry.model_dump(mode="json") for entry in found.entries])
                db.execute(
                    "REPLACE INTO conversations (id, owner, title, updated, head, format, entries) "
                    "VALUES (?, ?, ?, ?, ?, ?, ?)",
                    [found.id, found.owner, found.title, time.time(), found.head, FORMAT_VERSION, entries],
                )
            else:
                db.execute("DELETE FROM conversations WHERE id = ?", [found.id])

    def delete_all(self, owner: str, settings: str) -> int:
        """An owner's conversations, which it counts, and the row of settings that is theirs."""
        with self._transaction() as db:
            db.execute("DELETE FROM settings WHERE name = ?", [settings])
            return db.execute("DELETE FROM conversations WHERE owner = ?", [owner]).rowcount

    def set_owner(self, conversation: str, owner: str) -> None:
        with self._transaction() as db:
            db.execute("UPDATE conversations SET owner = ? WHERE id = ?", [owner, conversation])

    def rename_settings(self, old: str, new: str) -> None:
        """Unless there is such a row already."""
        with self._transaction() as db:
            db.execute("UPDATE OR IGNORE settings SET name = ? WHERE name = ?", [new, old])

    def settings(self, name: str) -> dict[str, Any]:
        with self._transaction(writes=False) as db:
            return _settings(db, name)

    @contextlib.contextmanager
    def change_settings(self, name: str) -> Iterator[dict[str, Any]]:
        with self._transaction() as db:
            yield (values := _settings(db, name))
            db.execute("REPLACE INTO settings VALUES (?, ?)", [name, json.dumps(values)])


class GoneError(UserError):
    pass


def _upgrade(db: sqlite3.Connection) -> None:
    """All the steps or none, so that a crash leaves the old format whole."""
    with db:
        db.execute("BEGIN IMMEDIATE")
        [(version,)] = db.execute("PRAGMA user_version")  # again, since another server may have been quicker
        for step in migrations.STEPS[version:]:
            step(db)
        db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _owner_of(db: sqlite3.Connection, conversation: str) -> str | None:
    return next(
        (owner for (owner,) in db.execute("SELECT owner FROM conversations WHERE id = ?", [conversation])), None
    )


def _load(db: sqlite3.Connection, owner: str, conversation: str) -> Conversation | None:
    query = "SELECT title, updated, entries, head FROM conversations WHERE owner = ? AND id = ?"
    for title, updated, entries, head in db.execute(query, [owner, conversation]):
        return Conversation(
            id=conversation, owner=owner, title=title, updated=updated, entries=json.loads(entries), head=head
        )
    return None


def _mentions(words: list[str], title: str, stored: str) -> bool:
    """Whether each word is in the title, in a version of a message, or in a file's name."""
    texts = [title]
    with contextlib.suppress(ValueError):  # a damaged row is found by its title
        for entry in json.loads(stored):
            texts += [entry["text"], *(file["name"] for file in entry.get("files", []))]
    text = "\n".join(texts).casefold()
    return all(word in text for word in words)


def _settings(db: sqlite3.Connection, name: str) -> dict[str, Any]:
    return next((json.loads(value) for (value,) in db.execute("SELECT value FROM settings WHERE name = ?", [name])), {})
