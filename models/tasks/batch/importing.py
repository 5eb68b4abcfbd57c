"""Reads the rows of an output that has been edited or cut off, or that an earlier release wrote."""

import codecs
import contextlib
import csv
import itertools
import json
from collections.abc import Iterator
from typing import BinaryIO

from ...notes import Text
from ...results import Reply
from ..export import from_text
from .item import Row
from .lists import LONGEST_CELL

COLUMNS = ("file", *Reply().to_json(), "fingerprint", "error")  # those that a new CSV begins with
NEEDED_COLUMNS = ("file", "text", "finish_reason", "error")
TEXT_COLUMNS = (*NEEDED_COLUMNS, "id", "page", "prompt", "reasoning", "pages_read")
JSON_COLUMNS = {*COLUMNS, "logprobs", "partial"} - {*TEXT_COLUMNS}


class ForeignFileError(Exception):
    """A file is not a batch's output, for the reason that the error's Text gives."""


class Import:
    """Gives each whole row, with its cells as they were saved. Only the last one may be cut off."""

    def __init__(self, file: BinaryIO) -> None:
        self.columns: list[str] = []
        self.delimiter = ","
        self.has_unread_text = False  # whether the last lines are no row, by a slip in editing
        self._file = file
        self._is_line_ended = True

    def _lines(self) -> Iterator[str]:
        decoder = codecs.getincrementaldecoder("utf-8-sig")()  # it leaves out a character that is cut off
        for raw in itertools.chain.from_iterable(chunk.splitlines(keepends=True) for chunk in self._file):
            try:
                line = decoder.decode(raw).rstrip("\0")  # a power cut may leave zeros
            except UnicodeError:
                raise ForeignFileError(Text('it is not in UTF-8, which a spreadsheet calls "CSV UTF-8"')) from None
            self._is_line_ended = line.endswith(("\n", "\r"))
            yield line

    def json_lines(self) -> Iterator[tuple[Row, dict[str, str]]]:
        has_rows = False
        cut_at = 0
        for number, line in enumerate(self._lines(), start=1):
            if not (line := line.strip("\ufeff\0 \t\r\n")):
                continue
            if cut_at:
                raise _not_a_row(cut_at)
            try:
                row = json.loads(line)
            except ValueError:
                if not (has_rows or '{"file": "'.startswith(line[:10])):
                    raise _not_a_row(number) from None
                cut_at = number
                self.has_unread_text = self._is_line_ended
                continue
            is_row = isinstance(row, dict) and isinstance(row.get("file"), str)
            if not is_row or not (row.get("error") or {"text", "finish_reason"} <= row.keys()):
                raise _not_a_row(number)
            has_rows = True
            yield row, {}

    def table(self) -> Iterator[tuple[Row, dict[str, str]]]:
        lines = self._lines()
        header = next(lines, "")
        if ",".join(COLUMNS).startswith(header):
            return  # our header is cut off
        self.delimiter = max(",;\t", key=header.count)  # a spreadsheet's depends on the country
        csv.field_size_limit(LONGEST_CELL)
        reader = csv.reader(itertools.chain([header], lines), delimiter=self.delimiter, strict=True)
        try:
            names = next(reader, [])
            if missing := [name for name in NEEDED_COLUMNS if name not in names]:
                raise ForeignFileError(Text("it has no column '{name}'", name=missing[0]))
            self._add_columns(names)
            for cells in filter(any, reader):
                if not self._is_line_ended and len(cells) < len(names):
                    return  # it was cut off. The last column is "error", so a row that reaches it has its answer
                self._add_columns([""] * (len(cells) - len(self.columns)))
                saved = {name: cell for name, cell in zip(self.columns, cells, strict=False) if cell}
                yield _row_from(saved), saved
        except csv.Error as error:
            if "end of data" not in str(error) or reader.line_num == 1:  # else it ends inside a quoted cell
                raise _not_a_row(reader.line_num) from None
            self.has_unread_text = self._is_line_ended

    def _add_columns(self, names: list[str]) -> None:
        """A user's columns may have the same name, or none. Zeros at their ends tell them apart."""
        for name in names:
            while name in self.columns:
                name += "\0"
            self.columns.append(name)


def _row_from(cells: dict[str, str]) -> Row:
    row: Row = {"file": ""} if "error" in cells else {"file": "", "text": ""}
    for name, cell in cells.items():
        if name in TEXT_COLUMNS:
            row[name] = from_text(cell)
        elif name in JSON_COLUMNS:
            with contextlib.suppress(ValueError):  # a spreadsheet may have written a number its own way
                row[name] = json.loads(cell.lower() if name == "partial" else cell)
    return row


def _not_a_row(number: int) -> ForeignFileError:
    return ForeignFileError(Text("line {number} is not a row of a batch", number=number))


def was_cut_off(row: Row) -> bool:
    """The first release kept an answer that the time limit had cut off, and said so only in a note."""
    return "fingerprint" not in row and row["finish_reason"] == "length" and "(--time-limit)" in str(row.get("notes"))


def lacked_pages(row: Row) -> bool:
    """The first release had no `partial`, and said so only in a note."""
    return "fingerprint" not in row and "No more fit at a readable size" in str(row.get("notes"))
