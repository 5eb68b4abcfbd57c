"""A batch's output file. It is only ever added to or replaced whole, so a kill loses no finished row."""

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import UserError
from .batch_formats import FORMATS, ForeignFileError, Row


class Output(contextlib.ExitStack):
    """A hidden file beside it says what its rows were asked, and is locked while a batch writes."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        if path.suffix.lower() not in FORMATS:
            raise UserError("--output must end in .jsonl or .csv, which '{name}' does not.", name=path.name)
        self.name, self.path = str(path), Path(os.path.realpath(path))
        self.format = FORMATS[path.suffix.lower()]()
        self.records: list[Row] = []
        self.asked: dict[str, Any] = {}
        self.is_whole = False  # whether it was found with its last line ended
        self._companion = self.path.with_name(f".{self.path.name}.shardchat")
        with contextlib.ExitStack() as undo, self._writing():
            undo.callback(self.close)
            self._lock()
            self._read()
            undo.pop_all()

    def _lock(self) -> None:
        self._locked = self.enter_context(open(self._companion, "a+b", buffering=0))  # noqa: SIM115
        try:
            if sys.platform != "win32":
                import fcntl

                fcntl.flock(self._locked, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                "Another batch is writing '{name}'. Wait for it, or give another --output.", name=self.name
            ) from None
        except OSError:  # some network file systems have no locks
            pass
        self.callback(self._leave_nothing_empty)
        self._locked.seek(0)
        with contextlib.suppress(ValueError):
            self.asked = json.loads(self._locked.read())

    def _leave_nothing_empty(self) -> None:
        with contextlib.suppress(OSError):
            if not self._companion.stat().st_size:
                self._companion.unlink()

    def _read(self) -> None:
        try:
            with contextlib.suppress(FileNotFoundError), self.path.open("r+b") as file:
                self.records = self.format.parse(data := file.read())
                self.is_whole = data.endswith(b"\n")
        except ForeignFileError as error:
            raise UserError(
                "'{name}' is there already and cannot be resumed: {cause}. It is left as it is. Give another --output.",
                name=self.name,
                cause=error,
            ) from None

    def remember(self, asked: dict[str, Any]) -> None:
        if asked != self.asked:
            with self._writing():
                self._locked.truncate(0)
                self._locked.write(json.dumps(asked, indent=2).encode())
            self.asked = asked

    def add(self, row: Row) -> None:
        record = self.format.record(row)
        if not self.format.fits(record):
            return self.replace([*self.records, record])
        with self._writing(), self.path.open("ab") as file:
            file.write(self.format.line(record))
        return self.records.append(record)

    def replace(self, records: list[Row]) -> None:
        unfinished = self.path.with_name(f".{self.path.name}.new")
        with self._writing():
            try:
                with unfinished.open("wb") as file:
                    with contextlib.suppress(OSError):
                        shutil.copymode(self.path, unfinished)
                    file.write(self.format.header(records))
                    file.writelines(map(self.format.line, records))
                    file.flush()
                    os.fsync(file.fileno())
                unfinished.replace(self.path)
            finally:
                unfinished.unlink(missing_ok=True)
        self.records = records

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = error.strerror or str(error).rstrip(".")
            raise UserError("'{name}' cannot be written: {cause}.", name=self.name, cause=cause) from None
