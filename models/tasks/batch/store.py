"""The database of a batch, so that a long list costs no memory.

The rows last from run to run, and the output is written from them. The items last for one run. An item's place is its
order among the inputs, and it is done once it is linked to a row.
"""

import contextlib
import json
import pickle
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import UserError
from .item import Item, Row, digest, id_key, plain_key

PAGE = 128  # entries that are read at once
ROWS = """
PRAGMA kept.journal_mode = WAL;
PRAGMA kept.synchronous = NORMAL;
PRAGMA kept.secure_delete = ON;
CREATE TABLE IF NOT EXISTS kept.rows (number INTEGER PRIMARY KEY, row TEXT, cells TEXT);
CREATE TABLE IF NOT EXISTS kept.written (state TEXT);
"""
ITEMS = """
PRAGMA locking_mode = EXCLUSIVE;  -- of files that are attached later too, whose logs then need no shared memory
CREATE TABLE items (
    place INTEGER PRIMARY KEY, key TEXT UNIQUE, copies INTEGER DEFAULT 0, plain_key TEXT, id_key TEXT,
    file TEXT, system TEXT, item BLOB, row INTEGER UNIQUE);
CREATE INDEX by_plain_key ON items (plain_key, row) WHERE plain_key IS NOT NULL;
CREATE INDEX by_id_key ON items (id_key) WHERE id_key IS NOT NULL;
"""
# Pending items are grouped by their file where they share it, and else by their system prompt. `lead` is the place of a
# group's first item. Groups with one system prompt follow each other.
GROUPING = (
    """CREATE TABLE members AS SELECT place, lead, min(lead) OVER (PARTITION BY system) AS turn FROM (
        SELECT place, system, min(place) OVER (PARTITION BY iif(sharing > 1, file, coalesce(system, place))) AS lead
        FROM (SELECT place, file, system, count(file) OVER (PARTITION BY file) AS sharing FROM items WHERE row IS NULL)
    )""",
    "CREATE INDEX by_lead ON members (lead, place)",
    "CREATE TABLE leads AS SELECT lead, count(*) AS size FROM members GROUP BY lead ORDER BY min(turn), lead",
)


class StoredRow(NamedTuple):
    number: int
    row: Row
    cells: dict[str, str]  # what a CSV shows besides the row's fields or in their place, such as a user's columns


class Store:
    """Two threads may use it. Its caller keeps other processes out, so it does without SQLite's locks."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", uri=True, check_same_thread=False)
        self._database.executescript(ITEMS)
        self._lock = threading.Lock()

    def open_rows(self, path: Path | None) -> dict[str, Any]:
        """Opens the rows' file, or a temporary one, and returns the state that was committed to it, if it is sound."""
        self.close_rows()
        self._run("ATTACH ? AS kept", f"{path.as_uri()}?vfs=unix-none" if path else "")
        for statement in ROWS.splitlines():
            self._run(statement)
        if self._value("PRAGMA kept.quick_check(1)") != "ok":
            return {}
        return dict(json.loads(self._value("SELECT state FROM written") or "{}"))

    def close_rows(self) -> None:
        if self._database.in_transaction:
            self._run("COMMIT")
        with contextlib.suppress(sqlite3.Error):  # none are open
            self._database.execute("DETACH kept")

    def close(self) -> None:
        """Whatever has changed since `commit` is undone."""
        with self._lock:
            self._database.close()

    def commit(self, state: dict[str, Any]) -> None:
        """Makes the rows last, together with the state of the output that has been written from them."""
        self._run("REPLACE INTO written (rowid, state) VALUES (1, ?)", json.dumps(state))
        self._run("COMMIT")

    def add_item(self, item: Item, file: str | None, system: str | None) -> None:
        """A file that is named twice is asked about once. A dataset's item that comes twice counts twice.

        `file` and `system` stand for what its prompt may share with others.
        """
        if copy := self._value("UPDATE items SET copies = copies + 1 WHERE key = ? RETURNING copies", item.key):
            if not item.content or "page" in item.labels:
                return
            item.content = digest(item.key, copy)
        plain = plain_key(item.file, item.prompt) if item.content and item.is_plain_question else None
        values = (item.key, plain, id_key(item.head), file, system, pickle.dumps(item))
        self._run("INSERT INTO items (key, plain_key, id_key, file, system, item) VALUES (?, ?, ?, ?, ?, ?)", *values)

    def replace_item(self, place: int, item: Item) -> None:
        """The item's keys stay as they were."""
        self._run("UPDATE items SET item = ? WHERE place = ?", pickle.dumps(item), place)

    def item(self, place: int) -> Item:
        item: Item = pickle.loads(self._value("SELECT item FROM items WHERE place = ?", place))
        return item

    def items(self, is_done: bool | None = None) -> Iterator[tuple[int, Item]]:
        statement = "SELECT place, item FROM items WHERE place > ? AND coalesce(? = (row IS NOT NULL), true)"
        return ((place, pickle.loads(item)) for place, item in self._pages(statement, is_done))

    def count(self) -> int:
        return int(self._value("SELECT count(*) FROM items"))

    def count_done(self) -> int:
        return int(self._value("SELECT count(row) FROM items"))

    def has_item(self, key: str | None) -> bool:
        """Whether an item has this as its key or its id's key."""
        return bool(self._value("SELECT 1 FROM items WHERE key = ?1 OR id_key = ?1 LIMIT 1", key))

    def pending_place(self, key: str) -> int | None:
        """Finds an item without a row that has this key, or that asks just this of its file and only adds labels."""
        own = "SELECT place FROM items WHERE key = ?1 AND +row IS NULL"
        labelled = "SELECT place FROM items INDEXED BY by_plain_key WHERE plain_key = ?1 AND row IS NULL"
        place: int | None = self._value(f"{own} UNION ALL {labelled} LIMIT 1", key)
        return place

    def link(self, place: int, number: int | None) -> None:
        self._run("UPDATE items SET row = ? WHERE place = ?", number, place)

    def groups(self) -> Iterator[tuple[int, int]]:
        """Gives the lead and the size of each group of pending items. It is called once."""
        for statement in GROUPING:
            self._run(statement)
        return ((lead, size) for _, lead, size in self._pages("SELECT rowid, lead, size FROM leads WHERE rowid > ?"))

    def followers(self, lead: int) -> Iterator[int]:
        statement = "SELECT place FROM members WHERE place > max(?1, ?2) AND lead = ?2"
        return (place for (place,) in self._pages(statement, lead))

    def put_row(self, row: Row, cells: dict[str, str], number: int | None = None) -> int:
        """Adds a row or replaces the one with this number, and returns its number."""
        values = (number, json.dumps(row), json.dumps(cells))
        return int(self._value("REPLACE INTO rows VALUES (?, ?, ?) RETURNING number", *values))

    def drop_row(self, number: int) -> None:
        self._run("DELETE FROM rows WHERE number = ?", number)

    def row_at(self, place: int) -> Row | None:
        found = self._value("SELECT rows.row FROM items JOIN rows ON number = items.row WHERE place = ?", place)
        return json.loads(found) if found else None

    def unlinked_rows(self) -> Iterator[StoredRow]:
        is_linked = "EXISTS (SELECT 1 FROM items WHERE items.row = number)"
        found = self._pages(f"SELECT number, row, cells FROM rows WHERE number > ? AND NOT {is_linked}")
        return (StoredRow(number, json.loads(row), json.loads(cells)) for number, row, cells in found)

    def rows_in_order(self) -> Iterator[StoredRow]:
        """Rows that answer none of this run's items come first."""
        yield from self.unlinked_rows()
        linked = (
            "SELECT place, number, rows.row, cells FROM items CROSS JOIN rows ON number = items.row WHERE place > ?"
        )
        for _, number, row, cells in self._pages(linked):
            yield StoredRow(number, json.loads(row), json.loads(cells))

    def _run(self, statement: str, *values: object) -> list[Any]:
        try:
            with self._lock:
                return self._database.execute(statement, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise UserError(
                "The batch cannot store its work ({cause}). Make room beside the output, or set TMPDIR.",
                cause=str(error),
            ) from None

    def _value(self, statement: str, *values: object) -> Any:
        found = self._run(statement, *values)
        return found[0][0] if found else None

    def _pages(self, statement: str, *values: object) -> Iterator[Any]:
        """The statement's first column rises, and its first value is the one after which to go on."""
        after = 0
        while found := self._run(f"{statement} ORDER BY 1 LIMIT {PAGE}", after, *values):
            yield from found
            after = found[-1][0]
