"""A batch's output file. It is only ever added to or replaced whole, so a kill loses no finished row.

Whenever it is replaced by a file that lacks an answer or an edit of its own, a copy of it is kept first.
"""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ...errors import UserError
from ...notes import Note
from ...output import keep_copy, replacing, writing
from .formats import FORMATS, ForeignFileError, Row
from .ledger import Ledger


class Output(contextlib.ExitStack):
    """A hidden file beside it says what its rows were asked. Another is locked while a batch writes."""

    def __init__(self, path: Path, name: str, overwrite: bool, ledger: Ledger) -> None:
        """Its records are read into the `ledger`. `name` is what the user calls it."""
        super().__init__()
        if path.suffix.lower() not in FORMATS:
            raise UserError(
                "{@output} must end in .jsonl or .csv, which '{name}' does not. Markdown needs {@each_page}.",
                name=path.name,
            )
        self.name, self.path, self._ledger = name, Path(os.path.realpath(path)), ledger
        self.format = FORMATS[path.suffix.lower()]()
        self.asked: dict[str, Any] = {}
        self.overwrite, self.written_at = overwrite, 0.0
        self.is_whole = False  # whether it was found with its last line ended
        self._holds_more = False  # whether the file has answers that the ledger lacks
        self._checksum = 0  # of the file, as it was read or written here
        self._companion = self.path.with_name(f".{self.path.name.removeprefix('.')}.shardchat")
        with contextlib.ExitStack() as undo, writing(self.name):
            undo.callback(self.close)
            self._lock()
            self._read()
            undo.pop_all()

    def _lock(self) -> None:
        self.path.parent.stat()  # the lock would make a folder that is missing
        try:
            self.enter_context(
                FileLock(self._companion.with_suffix(".lock"), thread_local=False).acquire(blocking=False)
            )
        except Timeout:
            raise UserError(
                "Another batch is writing '{name}'. Wait for it, or give another {@output}.", name=self.name
            ) from None
        self.callback(self._companion.with_suffix(".lock").unlink, missing_ok=True)
        with contextlib.suppress(FileNotFoundError, ValueError):
            self.asked = json.loads(self._companion.read_bytes())

    def _read(self) -> None:
        try:
            with contextlib.suppress(FileNotFoundError), self.path.open("r+b") as file:
                for record in self.format.parse(file):
                    self._ledger.add_record(record)
                status = os.fstat(file.fileno())
                self.is_whole = os.pread(file.fileno(), 1, max(0, status.st_size - 1)) == b"\n"
                self.written_at = status.st_mtime
                self._holds_more = self.is_whole and self.format.has_remainder  # a slip in editing, and not a kill
                self._checksum = self._checksum_on_disk()
        except ForeignFileError as error:
            if self.overwrite:
                return self.start_again()
            raise UserError(
                "'{name}' is there already and cannot be resumed: {cause}. It is left as it is. Give another "
                "{@output}, or replace it with {@overwrite}.",
                name=self.name,
                cause=error,
            ) from None

    def start_again(self) -> None:
        """The file stays as it is until there is something to write."""
        self.format.start_again()
        self._ledger.drop_all_records()
        self.is_whole = False
        self._holds_more = True

    def drop(self, number: int, row: Row) -> None:
        """Takes a row out of the ledger, and so out of the file when that is next written anew."""
        self._ledger.drop_record(number)
        self._holds_more |= not row.get("error") or bool(row.get("text"))

    @property
    def is_behind(self) -> bool:
        """Whether the file must be written anew before it holds just the ledger's records."""
        return self._holds_more or not self.is_whole

    def was_changed(self) -> bool:
        """Whether someone else has saved or deleted the file since it was last read or written here."""
        with writing(self.name):
            return not self.path.exists() or self._checksum != self._checksum_on_disk()

    def remember(self, asked: dict[str, Any]) -> None:
        if asked != self.asked:
            with writing(self.name), replacing(self._companion) as file:
                file.write(json.dumps(asked, indent=2).encode())
            self.asked = asked

    def add(self, row: Row, place: int, has_schema: bool) -> list[str]:
        """Appends a row, and returns the notes."""
        record = self.format.record(row) | (self.format.answer_record(row) if has_schema else {})
        self._ledger.add_record(record, place)
        if not self.format.fits(record) or not self.path.exists():
            return self.rewrite()
        with writing(self.name), self.path.open("ab") as file:
            file.write(line := self.format.line(record))
        self._checksum = zlib.crc32(line, self._checksum)
        return []

    def rewrite(self, in_order: bool = False) -> list[str]:
        """Replaces the file by the ledger's records, and returns the notes."""

        def records() -> Iterator[Row]:
            return self._ledger.records_in_order() if in_order else (one for _, _, one in self._ledger.records())

        with writing(self.name):
            notes = self._keep_what_would_go()
            with replacing(self.path) as file:
                file.write(self.format.header(records()))
                file.writelines(map(self.format.line, records()))
            self._checksum = self._checksum_on_disk()
        self._holds_more = False
        return notes

    def _keep_what_would_go(self) -> list[str]:
        if not self.path.exists() or not self.path.stat().st_size:
            return []
        if not self._holds_more and not self.was_changed():
            return []
        note = Note(
            "Answers or edits were taken out of '{name}'. They are kept in '{copy}'.",
            "output_kept",
            name=self.name,
            copy=keep_copy(self.path).name,
        )
        return [note]

    def _checksum_on_disk(self) -> int:
        checksum = 0
        with self.path.open("rb") as file:
            for line in file:
                checksum = zlib.crc32(line, checksum)
        return checksum
