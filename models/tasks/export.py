"""What the outputs of scans, searches and batches share: the choice of a file, and text for CSV, JSON and Markdown."""

import csv
import html
import io
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..errors import UserError
from ..output import OutputFile

BYTE_ORDER_MARK = "\ufeff"  # Excel needs it to read UTF-8
FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def output_file(path: Path, overwrite: bool, openings: Mapping[str, str]) -> OutputFile:
    """Checks that the file may be written. `openings` has each ending, with a pattern for how our own file begins."""
    ending = path.suffix.lower()
    if ending not in openings:
        raise UserError("{@output} must end in one of {endings}.", endings=", ".join(openings))
    file = OutputFile(path, openings[ending], overwrite)
    file.check()
    return file


def json_text(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def csv_text(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """Writes a whole table, in which no text can be taken for a formula."""
    safe = ([as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return BYTE_ORDER_MARK + csv_line(header) + "".join(map(csv_line, safe))


def csv_line(cells: Iterable[object], delimiter: str = ",") -> str:
    line = io.StringIO()
    csv.writer(line, delimiter=delimiter).writerow(cells)
    return line.getvalue()


def as_text(cell: str) -> str:
    """Puts an apostrophe before whatever a spreadsheet would take for a formula."""
    return f"'{cell}" if cell.lstrip().startswith(FORMULA_STARTS) or cell.startswith(("\t", "\r")) else cell


def from_text(cell: str) -> str:
    """Undoes `as_text`."""
    return cell[1:] if as_text(cell[1:]) == cell else cell


def escape_markdown(text: str) -> str:
    """Puts a text on one line, with nothing in it that Markdown would make a link, a picture, HTML or a heading."""
    line = html.escape(" ".join(text.split()), quote=False)
    return re.sub(r"[\\`*\[\]]|^[#>+-]|(?<!\w)_|_(?!\w)", r"\\\g<0>", line)
