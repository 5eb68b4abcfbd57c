"""A batch's items and its output's records, in a temporary database, so that memory does not grow with a list."""

import pickle
import sqlite3
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...errors import UserError
from .formats import Row
from .item import Item, digest, plain_key

PAGE = 128  # entries that are read at once
SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE items (place INTEGER PRIMARY KEY, key TEXT UNIQUE, plain TEXT, named TEXT, shares TEXT, system TEXT,
                    item BLOB, is_done INTEGER DEFAULT 0);
CREATE INDEX by_plain ON items (plain) WHERE plain IS NOT NULL;
CREATE INDEX by_name ON items (named) WHERE named IS NOT NULL;
CREATE TABLE records (number INTEGER PRIMARY KEY, place INTEGER, record BLOB);
CREATE INDEX by_place ON records (place);
CREATE TABLE copies (key TEXT PRIMARY KEY, count INTEGER);
"""
# Pending items go by their file where they share it, and else by their system prompt. `lead` is the group's first.
GROUPS = """
CREATE TABLE turns AS SELECT place, lead, min(lead) OVER (PARTITION BY system) AS run FROM (
    SELECT place, system, min(place) OVER (PARTITION BY iif(sharing > 1, shares, coalesce(system, place))) AS lead
    FROM (
        SELECT place, shares, system, count(shares) OVER (PARTITION BY shares) AS sharing
        FROM items WHERE NOT is_done))
"""


class Group(NamedTuple):
    lead: int  # the place of its first item
    size: int


class Ledger:
    """An item's place is its order among the inputs. Two threads may use it."""

    def __init__(self) -> None:
        self._database, self._lock = sqlite3.connect("", check_same_thread=False), threading.Lock()
        self._database.executescript(SCHEMA)

    def _run(self, statement: str, *values: object) -> list[Any]:
        try:
            with self._lock:
                return self._database.execute(statement, values).fetchall()
        except sqlite3.OperationalError as error:
            raise UserError("The temporary folder cannot be used ({cause}). Set TMPDIR.", cause=str(error)) from None

    def _pages(self, statement: str, *values: object) -> Iterator[Any]:
        """The statement's first column rises, and its first value is the one after which to go on."""
        after = 0
        while found := self._run(f"{statement} ORDER BY 1 LIMIT {PAGE}", after, *values):
            yield from found
            after = found[-1][0]

    def close(self) -> None:
        with self._lock:
            self._database.close()

    # Items.

    def add_item(self, item: Item, shares: str | None, system: str | None) -> None:
        """A file that is named twice is asked about once. A dataset's item that comes twice counts twice."""
        if self.place_of(item.key):
            if not item.content or "page" in item.labels:
                return
            statement = "INSERT INTO copies VALUES (?, 1) ON CONFLICT DO UPDATE SET count = count + 1 RETURNING count"
            item.content = digest(item.key, self._run(statement, item.key)[0][0])
        plain = plain_key(item.file, item.prompt) if item.content and item.is_plain_question else None
        values = (item.key, plain, name_of(item.labels | {"file": item.file}), shares, system, pickle.dumps(item))
        self._run("INSERT INTO items (key, plain, named, shares, system, item) VALUES (?, ?, ?, ?, ?, ?)", *values)

    def place_of(self, key: str) -> int | None:
        return next((place for (place,) in self._run("SELECT place FROM items WHERE key = ?", key)), None)

    def open_place_of(self, plain: str) -> int | None:
        """Of an item that has no answer yet, and asks just this of its file."""
        found = self._run("SELECT place FROM items WHERE plain = ? AND NOT is_done LIMIT 1", plain)
        return found[0][0] if found else None

    def has_name(self, name: str | None) -> bool:
        return bool(self._run("SELECT 1 FROM items WHERE named = ? LIMIT 1", name))

    def item(self, place: int) -> Item:
        item: Item = pickle.loads(self._run("SELECT item FROM items WHERE place = ?", place)[0][0])
        return item

    def items(self, is_done: bool | None = None) -> Iterator[tuple[int, Item]]:
        found = self._pages("SELECT place, item FROM items WHERE place > ? AND is_done = coalesce(?, is_done)", is_done)
        return ((place, pickle.loads(item)) for place, item in found)

    def count(self, is_done: bool | None = None) -> int:
        [(count,)] = self._run("SELECT count(*) FROM items WHERE is_done = coalesce(?, is_done)", is_done)
        return int(count)

    def mark(self, place: int, is_done: bool) -> None:
        self._run("UPDATE items SET is_done = ? WHERE place = ?", is_done, place)

    def is_done(self, place: int) -> bool:
        return bool(self._run("SELECT is_done FROM items WHERE place = ?", place)[0][0])

    def groups(self) -> Iterator[Group]:
        """Of the items that are not done, with those of one system prompt together. It is called once."""
        self._run(GROUPS)
        self._run("CREATE INDEX by_lead ON turns (lead, place)")
        self._run(
            "CREATE TABLE leads AS SELECT lead, count(*) AS size FROM turns GROUP BY lead ORDER BY min(run), lead"
        )
        return (Group(*found[1:]) for found in self._pages("SELECT rowid, lead, size FROM leads WHERE rowid > ?"))

    def followers(self, lead: int) -> Iterator[int]:
        return (
            place for (place,) in self._pages("SELECT place FROM turns WHERE place > max(?1, ?2) AND lead = ?2", lead)
        )

    # Records. One that answers none of this run's items has no place.

    def add_record(self, record: Row, place: int | None = None) -> None:
        self._run("INSERT INTO records (place, record) VALUES (?, ?)", place, pickle.dumps(record))

    def set_record(self, number: int, record: Row, place: int) -> None:
        """Makes a record the only one of its place."""
        self._run("UPDATE records SET place = NULL WHERE place = ?", place)
        self._run("UPDATE records SET place = ?, record = ? WHERE number = ?", place, pickle.dumps(record), number)

    def drop_record(self, number: int) -> None:
        self._run("DELETE FROM records WHERE number = ?", number)

    def drop_all_records(self) -> None:
        self._run("DELETE FROM records")

    def record_at(self, place: int) -> Row:
        record: Row = pickle.loads(self._run("SELECT record FROM records WHERE place = ? LIMIT 1", place)[0][0])
        return record

    def records(self) -> Iterator[tuple[int, int | None, Row]]:
        """As they are in the output, each with its number and its place."""
        found = self._pages("SELECT number, place, record FROM records WHERE number > ?")
        return ((number, place, pickle.loads(record)) for number, place, record in found)

    def records_in_order(self) -> Iterator[Row]:
        """Those that have no place come first."""
        for statement in (
            "number, record FROM records WHERE number > ? AND place IS NULL",
            "place, record FROM records WHERE place > ?",
        ):
            yield from (pickle.loads(record) for _, record in self._pages(f"SELECT {statement}"))

    def is_in_order(self) -> bool:
        steps = "SELECT coalesce(place, 0) - lag(coalesce(place, 0)) OVER (ORDER BY number) AS step FROM records"
        return not self._run(f"SELECT 1 FROM ({steps}) WHERE step < 0 LIMIT 1")


def name_of(row: Row) -> str | None:
    """What stays the same when an item with an id is edited."""
    return (
        None
        if row.get("id") in (None, "")
        else digest(*(str(row.get(name) or "") for name in ("file", "page")), str(row["id"]))
    )
