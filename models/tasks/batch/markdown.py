"""Joins the answers for the pages into Markdown: one file for all documents, or a folder with one for each."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...errors import UserError
from ...output import OutputFile, sealed, writing
from ..export import escape_markdown
from .item import Item, Row

OPENING = "<!-- "
FENCED = re.compile(r"\A```(?:markdown|md)?[ \t]*\n((?:(?!^```).)*)\n```\Z", re.DOTALL | re.MULTILINE)


class Markdown:
    """The rows go to a hidden output, from which the batch resumes."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self._path = path
        self._overwrite = overwrite
        self._is_folder = path.is_dir() or not path.suffix
        if self._is_folder:
            with writing(path):
                path.mkdir(parents=True, exist_ok=True)
        elif path.suffix.lower() != ".md":
            raise UserError(
                "{@output} must be a folder or end in .md, .jsonl or .csv, which '{name}' does not.", name=path.name
            )
        self.rows_file = path / ".pages.jsonl" if self._is_folder else path.with_name(f".{path.name}.jsonl")
        self._files: dict[str, OutputFile] = {}  # by document
        self._changing: set[Path] = set()

    def check(self, items: Iterable[tuple[Item, bool]]) -> None:
        """Each item comes with whether it is to be asked. A file that has been edited is in the way only then."""
        taken: set[str] = set()
        for item, is_pending in items:
            if item.file not in self._files:
                path = self._free_name(item, taken) if self._is_folder else self._path
                self._files[item.file] = OutputFile(path, OPENING, self._overwrite)
            file = self._files[item.file]
            if is_pending and file.path not in self._changing:
                self._changing.add(file.path)
                if file.path.parent.exists():
                    file.check()

    def _free_name(self, item: Item, taken: set[str]) -> Path:
        title = Path(item.title or Path(item.file).name or "text")
        stems = itertools.chain([title.with_suffix(""), title], (f"{title} {number}" for number in itertools.count(2)))
        name = next(f"{stem}.md" for stem in stems if f"{stem}.md".casefold() not in taken)
        taken.add(name.casefold())
        return self._path / name

    def write(self, rows: Iterable[tuple[Item, Row]]) -> None:
        """Writes the files from all rows, which come in order."""
        has_headings = not self._is_folder and len(self._files) > 1
        for file, pages in itertools.groupby(rows, lambda pair: self._files[pair[0].file]):
            if file.path in self._changing or self._overwrite or not file.path.exists() or file.is_unedited():
                with writing(file.path):
                    file.path.parent.mkdir(parents=True, exist_ok=True)
                file.write(sealed("\n\n".join(_blocks(pages, has_headings)) + "\n"))


def _blocks(pages: Iterable[tuple[Item, Row]], has_headings: bool) -> Iterator[str]:
    latest = None
    for item, row in pages:
        number = item.labels.get("page", 1)
        yield f"<!-- page {number} -->"
        if has_headings and latest != item.file:
            latest = item.file
            yield f"# {escape_markdown(item.title or Path(item.file).name)}"
        if row.get("error"):
            what = f"Page {number}" if "page" in item.labels else "This file"
            yield f"> **{what} could not be read.** {escape_markdown(row['error'])}"
            continue
        text = FENCED.sub(r"\1", row["text"].strip())
        if len(re.findall("^```", text, re.MULTILINE)) % 2:
            text += "\n```"  # else it would swallow the next page
        yield text
        if row["finish_reason"] == "length":
            yield f"> **Page {number} is cut off here,** at the limit on an answer (`--max-new-tokens`)."
