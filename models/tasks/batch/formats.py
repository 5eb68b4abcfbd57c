"""A batch's rows as JSON Lines or CSV, and back again from a file that a kill cut off or a spreadsheet saved."""

import codecs
import contextlib
import csv
import io
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from ...conversation import Reply, Schema
from ...notes import Text
from ..export import as_text, from_text

Row = dict[str, Any]
NEEDED_COLUMNS = ("file", "text", "finish_reason", "error")
LONGEST_CELL = 2**31 - 1


class ForeignFileError(Exception):
    """Why a file is not a batch's output, as a Text."""


class JsonLines:
    """A record is a row as a format stores it. Here the two are alike."""

    has_remainder = False  # whether the file that was parsed ends in something that is no whole row

    def parse(self, file: BinaryIO) -> Iterator[Row]:
        has_rows, cut_at = False, 0
        for number, raw in enumerate(file, start=1):
            line = raw.removeprefix(codecs.BOM_UTF8).rstrip(b"\0 \r\n")  # a power cut may leave zeros
            if not line.strip():
                continue
            if cut_at:
                raise _not_a_row(cut_at)
            try:
                record = json.loads(line)
            except ValueError:
                if not (has_rows or b'{"file": "'.startswith(line[:10])):
                    raise _not_a_row(number) from None
                cut_at = number  # which only the last line may be
                self.has_remainder = True
                continue
            is_row = isinstance(record, dict) and isinstance(record.get("file"), str)
            if not is_row or not (record.get("error") or {"text", "finish_reason"} <= record.keys()):
                raise _not_a_row(number)
            has_rows = True
            yield record

    def start_again(self) -> None:
        pass

    def expect(self, schema: Schema | None) -> None:
        pass

    def answer_record(self, row: Row) -> Row:
        return {}

    def header(self, records: Iterable[Row]) -> bytes:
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

    has_remainder = False

    def __init__(self) -> None:
        self.blank, self._expected = Reply().to_json([]), list[str]()
        self.start_again()

    def start_again(self) -> None:
        self.columns, self.delimiter = ["file", *self.blank, "fingerprint", "error"], ","

    def expect(self, schema: Schema | None) -> None:
        """Each field of the answers' schema has a column, even if no answer fills it."""
        self._expected = [f"answer.{name}" for name in (schema or {}).get("properties", ())]

    def parse(self, file: BinaryIO) -> Iterator[Row]:
        if (opening := self.header([])).startswith(file.read(len(opening) + 1)):
            return
        file.seek(0)
        lines = Lines(file)
        csv.field_size_limit(LONGEST_CELL)
        try:
            first = next(lines, "")
            self.delimiter = max(",;\t", key=first.count)  # a spreadsheet's depends on the country
            reader = csv.reader(itertools.chain([first], lines), delimiter=self.delimiter, strict=True)
            self.columns = names = next(reader, [])
            if missing := [name for name in NEEDED_COLUMNS if name not in names]:
                raise ForeignFileError(Text("it has no column '{name}'", name=missing[0]))
            keys = self._keys()
            for cells in filter(any, reader):
                if not lines.is_ended and len(cells) < len(names):
                    return  # it was cut off. The last column is "error", so a row that reaches it has its answer
                if len(cells) > len(keys):
                    self.columns = self.columns + [""] * (len(cells) - len(keys))
                    keys = self._keys()
                yield dict(zip(keys, cells, strict=False))
        except UnicodeError:
            raise ForeignFileError(Text('it is not in UTF-8, which a spreadsheet calls "CSV UTF-8"')) from None
        except csv.Error as error:
            if "end of data" not in str(error) or reader.line_num == 1:  # else it is cut off inside a quoted cell
                raise _not_a_row(reader.line_num) from None
            self.has_remainder = True

    def _keys(self) -> list[str]:
        """The columns' names, made distinct: columns that someone has added may have the same name, or none."""
        return [name + "\0" * self.columns[:place].count(name) for place, name in enumerate(self.columns)]

    def header(self, records: Iterable[Row]) -> bytes:
        """With a column for every field of the records. Excel needs the byte order mark to read UTF-8."""
        known = set(self._keys())
        for name in itertools.chain(self._expected, (name for record in records for name in record)):
            if name not in known:
                known.add(name)
                self.columns.insert(self._place_for(name), name)
        return codecs.BOM_UTF8 + self._join(self.columns)

    def _place_for(self, name: str) -> int:
        """What a reader looks for goes beside the text."""
        if name in ("id", "page"):
            return self.columns.index("text")
        is_beside_text = name in ("expected", "correct", "partial", "pages_read") or name.startswith("answer.")
        return self.columns.index("finish_reason" if is_beside_text else "error")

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

    def answer_record(self, row: Row) -> Row:
        """A column for each field of an answer in JSON."""
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(answer := json.loads(row.get("text", "")), dict):
                return self.record({f"answer.{name}": "" if value is None else value for name, value in answer.items()})
        return {}

    def row(self, record: Row) -> Row:
        row: Row = {
            name: from_text(record[name]) for name in ("file", "id", "page", "prompt", "error") if record.get(name)
        }
        blanks: Row = {} if "error" in row else self.blank | {"fingerprint": {}}
        blanks |= {name: {} for name in ("fingerprint", "logprobs") if record.get(name)}
        for name, blank in blanks.items():
            row[name] = from_text(record.get(name, "")) if isinstance(blank, str) else blank
            if not isinstance(blank, str):
                with contextlib.suppress(KeyError, ValueError):  # a spreadsheet may have written a number its own way
                    row[name] = json.loads(record[name])
        return row


class Lines(Iterator[str]):
    """A file's lines as text. An incremental decoder leaves out a character that is cut off."""

    def __init__(self, file: BinaryIO) -> None:
        self._lines = (line for raw in file for line in raw.splitlines(keepends=True))
        self._decoder, self.is_ended = codecs.getincrementaldecoder("utf-8-sig")(), True

    def __next__(self) -> str:
        line = self._decoder.decode(next(self._lines)).rstrip("\0")
        self.is_ended = line.endswith(("\n", "\r"))
        return line


def _not_a_row(number: int) -> ForeignFileError:
    return ForeignFileError(Text("line {number} is not a row of a batch", number=number))


FORMATS: dict[str, type[JsonLines | Csv]] = {".jsonl": JsonLines, ".csv": Csv}
