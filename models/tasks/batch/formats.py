"""A batch's rows as JSON Lines or CSV, and back again from a file that a kill cut off or a spreadsheet saved."""

import codecs
import contextlib
import csv
import io
import json
from typing import Any

from ...conversation import Reply
from ...utils.i18n import Text
from ..tables import as_text, from_text

Row = dict[str, Any]
NEEDED_COLUMNS = ("file", "text", "finish_reason", "error")
LONGEST_CELL = 2**31 - 1


class ForeignFileError(Exception):
    """Why a file is not a batch's output, as a Text."""


class JsonLines:
    """A record is a row as a format stores it. Here the two are alike."""

    def parse(self, data: bytes) -> list[Row]:
        lines = data.removeprefix(codecs.BOM_UTF8).rstrip(b"\0 \r\n").split(b"\n")  # a power cut may leave zeros
        records: list[Row] = []
        for number, line in enumerate(lines, start=1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except ValueError:
                if number == len(lines) and (records or b'{"file": "'.startswith(line[:10])):
                    break  # it was cut off
                record = None
            is_row = isinstance(record, dict) and isinstance(record.get("file"), str)
            if not is_row or not (record.get("error") or {"text", "finish_reason"} <= record.keys()):
                raise ForeignFileError(Text("line {number} is not a row of a batch", number=number))
            records.append(record)
        return records

    def header(self, records: list[Row]) -> bytes:
        return b""

    def fits(self, record: Row) -> bool:
        return True

    def line(self, record: Row) -> bytes:
        return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"

    def record(self, row: Row) -> Row:
        return row

    def row(self, record: Row) -> Row:
        return record


class Csv:
    """A record holds the cells' text. Columns that someone has added or moved are kept."""

    def __init__(self) -> None:
        self.blank = Reply().to_json([])
        self.columns, self.delimiter = ["file", *self.blank, "fingerprint", "error"], ","

    def parse(self, data: bytes) -> list[Row]:
        if self.header([]).startswith(data):
            return []
        try:  # an incremental decoder leaves out a character that is cut off
            text = codecs.getincrementaldecoder("utf-8-sig")().decode(data).rstrip("\0")
        except UnicodeError:
            raise ForeignFileError(Text('it is not in UTF-8, which a spreadsheet calls "CSV UTF-8"')) from None
        self.delimiter = max(",;\t", key=text.partition("\n")[0].count)  # a spreadsheet's depends on the country
        csv.field_size_limit(LONGEST_CELL)
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=self.delimiter, strict=True)
        lines: list[list[str]] = []
        try:
            lines.extend(reader)
            if len(lines) > 1 and not text.endswith("\n") and len(lines[-1]) < len(lines[0]):
                lines.pop()  # it was cut off. The last column is "error", so a row that reaches it has its answer
        except csv.Error as error:
            if "end of data" not in str(error):  # which is a cut inside a quoted cell
                raise ForeignFileError(Text("line {number} is not a row of a batch", number=reader.line_num)) from None
        if missing := [name for name in NEEDED_COLUMNS if not lines or name not in lines[0]]:
            raise ForeignFileError(Text("it has no column '{name}'", name=missing[0]))
        self.columns = lines[0] + [""] * (max(map(len, lines)) - len(lines[0]))
        return [dict(zip(self._keys(), cells, strict=False)) for cells in lines[1:] if any(cells)]

    def _keys(self) -> list[str]:
        """The columns' names, made distinct: columns that someone has added may have the same name, or none."""
        return [name + "\0" * self.columns[:place].count(name) for place, name in enumerate(self.columns)]

    def header(self, records: list[Row]) -> bytes:
        """With a column for every field of the records. Excel needs the byte order mark to read UTF-8."""
        known = set(self._keys())
        place = self.columns.index("error")
        self.columns[place:place] = dict.fromkeys(name for record in records for name in record if name not in known)
        return codecs.BOM_UTF8 + self._join(self.columns)

    def fits(self, record: Row) -> bool:
        return record.keys() <= set(self.columns)

    def line(self, record: Row) -> bytes:
        return self._join([record.get(name, "") for name in self._keys()])

    def _join(self, cells: list[str]) -> bytes:
        csv.writer(text := io.StringIO(), delimiter=self.delimiter).writerow(cells)
        return text.getvalue().encode(errors="backslashreplace")

    def record(self, row: Row) -> Row:
        return {
            name: as_text(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for name, value in row.items()
        }

    def row(self, record: Row) -> Row:
        row: Row = {name: from_text(record[name]) for name in ("file", "prompt", "error") if record.get(name)}
        blanks: Row = self.blank | {"fingerprint": {}}
        for name, blank in blanks.items() if "error" not in row else ():
            row[name] = from_text(record.get(name, "")) if isinstance(blank, str) else blank
            if not isinstance(blank, str):
                with contextlib.suppress(KeyError, ValueError):  # a spreadsheet may have written a number its own way
                    row[name] = json.loads(record[name])
        return row


FORMATS: dict[str, type[JsonLines | Csv]] = {".jsonl": JsonLines, ".csv": Csv}
