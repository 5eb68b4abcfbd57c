"""A batch's output, which is written from the rows in its store: a line as each comes, and in order at the end.

The store knows the checksum of what it last wrote. Any other file, whether edited, cut off or from an earlier release,
is imported into a new store. Before an answer or an edit leaves the output, a copy of the file is kept.
"""

import contextlib
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ...conversation import Schema
from ...errors import UserError
from ...notes import Note
from ...output import keep_copy, replacing, writing
from ..export import BYTE_ORDER_MARK, as_text, csv_line
from .importing import COLUMNS, ForeignFileError, Import
from .item import Row
from .store import Store, StoredRow

ENDINGS = (".jsonl", ".csv")
FIELDS_OF_A_FAILURE = ("file", "files", "id", "page", "prompt", "input", "expected", "fingerprint", "error")
BESIDE_TEXT = ("expected", "choice", "correct", "partial", "pages_read")


class Output(contextlib.ExitStack):
    """Hidden files beside it hold the flags that its rows were asked with, the store, and a running batch's lock."""

    def __init__(self, path: Path, name: str, overwrite: bool, store: Store, notes: list[Note]) -> None:
        """`name` is what the user calls the output. Any copy that is kept is told of in `notes`."""
        super().__init__()
        if path.suffix.lower() not in ENDINGS:
            raise UserError(
                "{@output} must end in .jsonl or .csv, which '{name}' does not. Markdown needs {@each_page}.",
                name=path.name,
            )
        self.path = Path(os.path.realpath(path))
        self.name = name
        self.overwrite = overwrite
        self.store = store
        self._notes = notes
        self.flags: dict[str, Any] = {}
        self._is_table = path.suffix.lower() == ".csv"
        self._flags_file = self.path.with_name(f".{self.path.name.removeprefix('.')}.shardchat")
        self._store_file = self._flags_file.with_suffix(".rows")
        self._is_stored = False  # whether the store holds what the file did, as of its last commit
        self._loses_work = False  # whether the file has answers or edits that the store lacks
        self.reset_columns()
        with contextlib.ExitStack() as undo, writing(name):
            undo.callback(self.close)
            self._lock()
            self._open()
            undo.pop_all()

    def _lock(self) -> None:
        self.path.parent.stat()  # the lock would make a folder that is missing
        lock = self._flags_file.with_suffix(".lock")
        try:
            self.enter_context(FileLock(lock, thread_local=False).acquire(blocking=False))
        except Timeout:
            raise UserError(
                "Another batch is writing '{name}'. Wait for it, or give another {@output}.", name=self.name
            ) from None
        self.callback(lock.unlink, missing_ok=True)

    def _open(self) -> None:
        with contextlib.suppress(FileNotFoundError, ValueError):
            self.flags = json.loads(self._flags_file.read_bytes())
        self.written_at = self.path.stat().st_mtime if self.path.exists() else 0.0
        self._checksum = self._checksum_on_disk()
        self.callback(self._close_store)
        with contextlib.suppress(UserError):
            state = self.store.open_rows(self._store_file)
            if state and state["checksum"] == self._checksum:
                self._columns = state["columns"]
                self._delimiter = state["delimiter"]
                self._is_stored = True
                return
        self.store.close_rows()
        self._delete_store()
        self._store_file.touch(mode=0o600)  # the output may be private too
        self.store.open_rows(self._store_file)
        if self._checksum is not None:
            self._import()

    def _close_store(self) -> None:
        self.store.close()
        if not self._is_stored:
            self._delete_store()

    def _delete_store(self) -> None:
        for ending in ("", "-wal"):
            Path(f"{self._store_file}{ending}").unlink(missing_ok=True)

    def _import(self) -> None:
        with self.path.open("r+b") as file:  # one that cannot be written is refused now
            found = Import(file)
            try:
                for row, cells in found.table() if self._is_table else found.json_lines():
                    self.store.put_row(row, cells)
            except ForeignFileError as error:
                if not self.overwrite:
                    raise UserError(
                        "'{name}' is there already and cannot be resumed: {cause}. It is left as it is. "
                        "Give another {@output}, or replace it with {@overwrite}.",
                        name=self.name,
                        cause=error,
                    ) from None
                for stored in self.store.unlinked_rows():
                    self.store.drop_row(stored.number)
                self._loses_work = True
                return
        self._columns = found.columns or self._columns
        self._delimiter = found.delimiter
        self._loses_work = found.has_unread_text

    def reset_columns(self) -> None:
        self._columns = list(COLUMNS)
        self._delimiter = ","

    def record_flags(self, flags: dict[str, Any]) -> None:
        if flags != self.flags:
            with writing(self.name), replacing(self._flags_file) as file:
                file.write(json.dumps(flags, indent=2).encode())
            self.flags = flags

    def put(self, row: Row, schema: Schema | None, earlier: StoredRow | None = None) -> StoredRow:
        """Stores a row, perhaps in place of an earlier one. With a schema, each field of its answer gets a column."""
        cells = earlier.cells if earlier else {}
        if self._is_table and schema is not None:
            cells = _cells(_answer_fields(row, schema)) | cells
        for name in [*row, *cells] if self._is_table else ():
            if name not in self._columns:
                self._columns.insert(self._columns.index(_column_after(name)), name)
        return StoredRow(self.store.put_row(row, cells, earlier.number if earlier else None), row, cells)

    def regrade(self, stored: StoredRow, grade: Row) -> StoredRow:
        """Gives the row with this grade. The one that it had may be a user's edit, so the file is copied first."""
        shown = _cells(stored.row) | stored.cells
        changed = [name for name, cell in _cells(grade).items() if shown.get(name, cell).lower() != cell.lower()]
        self._loses_work |= bool(changed)
        cells = {name: cell for name, cell in stored.cells.items() if name not in changed}
        return StoredRow(stored.number, stored.row | grade, cells)

    def drop(self, stored: StoredRow) -> None:
        """The row leaves the file when that is next written."""
        self.store.drop_row(stored.number)
        if any(value != "" for name, value in (stored.row | stored.cells).items() if name not in FIELDS_OF_A_FAILURE):
            self._loses_work = True

    def append(self, place: int, row: Row, schema: Schema | None) -> None:
        """Stores an item's new row, and adds it to the file."""
        column_count = len(self._columns)
        stored = self.put(row, schema)
        self.store.link(place, stored.number)
        if len(self._columns) > column_count or not self.path.exists():
            self.write()
            return
        line = self._line(stored)
        with writing(self.name), self.path.open("ab") as file:
            file.write(line)
        self._commit(zlib.crc32(line, self._checksum or 0))

    def write(self) -> None:
        """Replaces the file by all rows in order, unless it holds just those."""
        checksum = _checksum(self._lines())
        with writing(self.name):
            on_disk = self._checksum_on_disk()
            if on_disk != checksum:
                if on_disk and (self._loses_work or on_disk != self._checksum):
                    self._keep_copy()
                with replacing(self.path) as file:
                    file.writelines(self._lines())
        self._loses_work = False
        self._commit(checksum)

    def _keep_copy(self) -> None:
        note = Note(
            "Answers or edits were taken out of '{name}'. They are kept in '{copy}'.",
            "output_kept",
            name=self.name,
            copy=keep_copy(self.path).name,
        )
        self._notes.append(note)

    def _commit(self, checksum: int) -> None:
        self.store.commit({"checksum": checksum, "columns": self._columns, "delimiter": self._delimiter})
        self._checksum = checksum
        self._is_stored = True

    def _checksum_on_disk(self) -> int | None:
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            return _checksum(file)
        return None

    def _lines(self) -> Iterator[bytes]:
        if self._is_table:
            names = (name.rstrip("\0") for name in self._columns)
            yield _encode(BYTE_ORDER_MARK + csv_line(names, self._delimiter))
        yield from map(self._line, self.store.rows_in_order())

    def _line(self, stored: StoredRow) -> bytes:
        if not self._is_table:
            return _encode(json.dumps(stored.row, ensure_ascii=False) + "\n")
        cells = _cells(stored.row) | stored.cells
        return _encode(csv_line([cells.get(name, "") for name in self._columns], self._delimiter))


def _cells(fields: Row) -> dict[str, str]:
    return {
        name: as_text(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in fields.items()
    }


def _answer_fields(row: Row, schema: Schema) -> Row:
    """Each property of the schema is a field, even if the answer lacks it."""
    fields = dict.fromkeys(schema.get("properties", ()))
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        answer = json.loads(row.get("text", ""))
        if isinstance(answer, dict):
            fields |= answer
    return {f"answer.{name}": "" if value is None else value for name, value in fields.items()}


def _column_after(name: str) -> str:
    """Says before which column a new one goes. What a reader looks for goes beside the text."""
    if name in ("id", "page"):
        return "text"
    return "finish_reason" if name in BESIDE_TEXT or name.startswith("answer.") else "error"


def _encode(line: str) -> bytes:
    return line.encode(errors="backslashreplace")  # a file's name may not be UTF-8


def _checksum(lines: Iterable[bytes]) -> int:
    checksum = 0
    for line in lines:
        checksum = zlib.crc32(line, checksum)
    return checksum
