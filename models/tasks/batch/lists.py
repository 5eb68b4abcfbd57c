"""Reads a batch's list, an entry at a time: JSON Lines, a JSON array, Parquet, or CSV as a spreadsheet saves it."""

import ast
import contextlib
import csv
import itertools
import json
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

import chardet
import ijson

from ...errors import UserError, gist
from ...notes import Note
from ...utils.encodings import ENCODINGS, UNICODE
from ..sources import encodable
from .columns import QUESTION_KEYS
from .keys import canonical

ENDINGS = frozenset({".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"})
LONGEST_CELL = 2**31 - 1
SAMPLE_BYTES = 2**20
TITLE_LINES = 20  # within which a table's header is looked for
PARQUET_ROWS = 32  # that become Python's values at once. Each may hold pictures
STRUCTURED = {  # the columns whose cells are JSON
    *("files", "images", "videos", "messages", "conversations", "history", "body"),
    *("crop", "schema", "logprobs", "top_logprobs"),
}
Entry = dict[str, Any] | UserError  # an item's keys, or why they cannot be read


class ListFile:
    def __init__(self, path: Path, named: Iterable[str] = ()) -> None:
        """A table's header is known by a usual column, or by one that is `named`."""
        self._known = {*QUESTION_KEYS, "text", *(canonical(one) for name in named for one in (name, *name.split(",")))}
        self.path = path
        self.name = encodable(path.name)
        self.notes: list[Note] = []

    def entries(self) -> Generator[tuple[int, Entry], None, None]:
        """Gives each entry with the number of its line, or of its place in an array."""
        try:
            if self.path.suffix.lower() == ".parquet":
                yield from enumerate(self._parquet(), start=1)
                return
            with self._open() as file:
                if self.path.suffix.lower() in (".csv", ".tsv"):
                    yield from self._table(file)
                else:
                    is_array = file.read(4096).lstrip().startswith("[")
                    file.seek(0)
                    yield from self._array(file) if is_array else self._lines(file)
        except OSError as error:
            raise UserError("'{name}' cannot be read: {cause}.", name=self.path, cause=error.strerror) from None
        except UnicodeError:
            raise UserError("'{name}' is not in UTF-8. Save it as UTF-8.", name=self.path) from None

    def _parquet(self) -> Iterator[Entry]:
        import pyarrow.parquet  # late, since most batches do without it

        with self.path.open("rb") as file:
            try:
                table = pyarrow.parquet.ParquetFile(file, buffer_size=SAMPLE_BYTES, pre_buffer=False)
                classes = _class_names(table.schema_arrow.metadata or {})
                for group in range(table.num_row_groups):
                    for rows in table.iter_batches(PARQUET_ROWS, row_groups=[group], use_threads=False):
                        for row in rows.to_pylist(maps_as_pydicts="lossy"):
                            yield row | {key: names.get(row.get(key)) for key, names in classes.items()}
            except (pyarrow.ArrowException, OSError) as error:
                raise UserError(
                    "'{name}' is not a whole Parquet file ({cause}). Download it again, with Git LFS if it is from a "
                    "repository.",
                    name=self.name,
                    cause=gist(error),
                ) from None

    def _open(self) -> TextIO:
        with self.path.open("rb") as file:
            found = chardet.detect(file.read(SAMPLE_BYTES), max_bytes=SAMPLE_BYTES, include_encodings=ENCODINGS)
        encoding = str(found["encoding"] or "utf-8").lower()
        if encoding not in UNICODE:
            note = Note(
                "'{name}' is not in UTF-8, and was read as {encoding}.", "encoding", name=self.name, encoding=encoding
            )
            self.notes = [note]
        return self.path.open(encoding="utf-8-sig" if encoding in ("ascii", "utf-8") else encoding, newline="")

    def _lines(self, file: TextIO) -> Iterator[tuple[int, Entry]]:
        for number, line in enumerate(file, start=1):
            if line := line.strip().strip("\ufeff\x1a"):
                try:
                    value = json.loads(line)
                except (ValueError, RecursionError):
                    value = None
                yield number, self._entry(number, value)

    def _array(self, file: TextIO) -> Iterator[tuple[int, Entry]]:
        as_utf8 = SimpleNamespace(read=lambda size: file.read(size).encode())
        number = 0
        try:
            for number, value in enumerate(ijson.items(as_utf8, "item", use_float=True), start=1):
                yield number, self._entry(number, value)
        except ijson.JSONError as error:
            raise UserError(
                "'{name}' is not valid JSON after its item {number} ({cause}).",
                name=self.name,
                number=number,
                cause=gist(error),
            ) from None

    def _entry(self, number: int, value: object) -> Entry:
        if isinstance(value, str):
            return {"file": value}
        if isinstance(value, dict):
            return value
        return UserError(
            "Line {number} of '{name}' is not JSON such as \"a.jpg\" or {example}.",
            number=number,
            name=self.name,
            example='{"file": "a.jpg", "prompt": "What is it?"}',
        )

    def _table(self, file: TextIO) -> Iterator[tuple[int, Entry]]:
        csv.field_size_limit(LONGEST_CELL)
        above, delimiter, header = self._header(file)
        if twice := next((name for name in header if name and header.count(name) > 1), ""):
            raise UserError("'{name}' has two columns called '{column}'.", name=self.name, column=twice)
        reader = csv.reader(file, delimiter=delimiter, strict=True, skipinitialspace=True)
        try:
            for cells in (cells for cells in reader if any(map(str.strip, cells))):
                number = above + reader.line_num
                if any(map(str.strip, cells[len(header) :])):
                    why = UserError(
                        "Line {number} of '{name}' has more cells than the header.", number=number, name=self.name
                    )
                    yield number, why
                elif [cell.strip() for cell in cells] != header:
                    named = (
                        (name or f"column {place}", cell)
                        for place, (name, cell) in enumerate(zip(header, cells, strict=False), 1)
                    )
                    yield number, {name: _value(name, cell) for name, cell in named if cell.strip()}
        except csv.Error as error:
            raise UserError(
                "'{name}' is not valid CSV at line {number} ({cause}).",
                name=self.name,
                number=above + reader.line_num,
                cause=gist(error),
            ) from None

    def _header(self, file: TextIO) -> tuple[int, str, list[str]]:
        """Finds the header's line, its delimiter, which depends on the spreadsheet's country, and its names."""
        lines = 0
        for number, line in enumerate(itertools.islice(file, TITLE_LINES), start=1):
            lines += bool(line.strip())
            delimiter = max(",;\t|", key=line.count)
            names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            if not self._known.isdisjoint(map(canonical, names)):
                return number, delimiter, names
        if not lines:
            return 0, ",", []
        raise UserError(
            "'{name}' has no column called file, files, prompt or messages. Name its columns, as with "
            "{@column:prompt=COLUMN}.",
            name=self.name,
        )


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[Any, str]]:
    """Hugging Face stores a class as a number, and the classes' names in the file's metadata."""
    features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    labels = {key: one for key, one in features.items() if isinstance(one, dict) and one.get("_type") == "ClassLabel"}
    return {key: dict(enumerate(one["names"])) for key, one in labels.items()}


def _value(name: str, cell: str) -> Any:
    """A list is written as JSON, or as pandas writes one."""
    if (key := canonical(name)) in STRUCTURED or (key in ("pages", "stop") and cell.lstrip().startswith("[")):
        for parse in (json.loads, ast.literal_eval, lambda text: json.loads(text.lower())):
            with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
                return parse(cell.strip())
    return cell.replace("\r\n", "\n").strip()
