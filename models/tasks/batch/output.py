"""A batch's output file. It is only ever added to or replaced whole, so a kill loses no finished row."""

import contextlib
import itertools
import json
import os
import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ...errors import UserError
from ...output import replacing, writing
from .formats import FORMATS, ForeignFileError, Row


class Output(contextlib.ExitStack):
    """A hidden file beside it says what its rows were asked. Another is locked while a batch writes."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        super().__init__()
        if path.suffix.lower() not in FORMATS:
            raise UserError("--output must end in .jsonl or .csv, which '{name}' does not.", name=path.name)
        self.name, self.path = str(path), Path(os.path.realpath(path))
        self.format = FORMATS[path.suffix.lower()]()
        self.records: list[Row] = []
        self.asked: dict[str, Any] = {}
        self.overwrite, self.written_at = overwrite, 0.0
        self.is_whole = False  # whether it was found with its last line ended
        self._companion = self.path.with_name(f".{self.path.name}.shardchat")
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
                "Another batch is writing '{name}'. Wait for it, or give another --output.", name=self.name
            ) from None
        self.callback(self._companion.with_suffix(".lock").unlink, missing_ok=True)
        with contextlib.suppress(FileNotFoundError, ValueError):
            self.asked = json.loads(self._companion.read_bytes())

    def _read(self) -> None:
        try:
            with contextlib.suppress(FileNotFoundError), self.path.open("r+b") as file:
                self.records = self.format.parse(data := file.read())
                self.is_whole = data.endswith(b"\n")
                self.written_at = os.fstat(file.fileno()).st_mtime
        except ForeignFileError as error:
            if self.overwrite:
                return self.start_again()
            raise UserError(
                "'{name}' is there already and cannot be resumed: {cause}. It is left as it is. "
                "Give another --output, or replace it with --overwrite.",
                name=self.name,
                cause=error,
            ) from None

    def start_again(self) -> None:
        """The file stays as it is until there is something to write."""
        self.format, self.records, self.is_whole = type(self.format)(), [], False

    def keep_copy(self) -> str:
        """Of the file as it is, under a name that is free. Returns that name."""
        names = (f"{self.path.stem}.before-{number}{self.path.suffix}" for number in itertools.count(1))
        copy = next(path for path in map(self.path.with_name, names) if not os.path.lexists(path))
        with writing(copy), replacing(copy) as file:
            shutil.copymode(self.path, file.name)
            file.write(self.path.read_bytes())
        return copy.name

    def remember(self, asked: dict[str, Any]) -> None:
        if asked != self.asked:
            with writing(self.name), replacing(self._companion) as file:
                file.write(json.dumps(asked, indent=2).encode())
            self.asked = asked

    def add(self, row: Row) -> None:
        record = self.format.record(row)
        if not self.format.fits(record):
            return self.replace([*self.records, record])
        with writing(self.name), self.path.open("ab") as file:
            file.write(self.format.line(record))
        return self.records.append(record)

    def replace(self, records: list[Row]) -> None:
        with writing(self.name), replacing(self.path) as file:
            file.write(self.format.header(records))
            file.writelines(map(self.format.line, records))
        self.records = records
