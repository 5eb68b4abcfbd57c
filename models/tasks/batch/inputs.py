"""What a batch is to ask about: the files in folders, files that are named, and the lines of lists."""

import functools
import json
import mimetypes
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ...errors import UserError
from ...utils.i18n import Text
from ..inputs import PICTURE_ENDINGS, VIDEO_ENDINGS, files_in

ENDINGS = PICTURE_ENDINGS | VIDEO_ENDINGS | {".pdf"}
Key = tuple[str, str]  # a row's file, and its own prompt if it has one


def encodable(text: str) -> str:
    """With escapes for the bytes of a file's name that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def key_of(file: str, prompt: str) -> Key:
    return encodable(file), " ".join(encodable(prompt).split())  # a spreadsheet changes a cell's line ends


@dataclass(frozen=True, slots=True)
class Item:
    file: str  # a full path, so that it means the same from any working folder
    prompt: str = ""  # in place of the batch's
    error: str = ""  # why a list's line names no file

    @property
    def key(self) -> Key:
        return key_of(self.file, self.prompt)


class Inputs:
    """Each file once for each prompt, in the order given."""

    def __init__(self, paths: Iterable[Path], output: Path | None) -> None:
        self.notes: list[str] = []
        self._real_folder: Callable[[str], str] = functools.cache(os.path.realpath)
        items: dict[Key, Item] = {}
        passed_over = []
        for path in paths:
            try:
                path.stat()
            except OSError as error:
                raise UserError("'{name}' cannot be read: {cause}.", name=path, cause=error.strerror) from None
            if path.is_dir():
                found: Iterable[Item] = (Item(self._full(file)) for file in files_in(path, ENDINGS))
            elif _is_other_kind(path) or (output and os.path.realpath(path) == os.path.realpath(output)):
                passed_over.append(path.name)
                continue
            else:
                found = self._listed(path) if path.suffix.lower() == ".jsonl" else [Item(self._full(path))]
            items.update((item.key, item) for item in found)
        self.items = list(items.values())
        if all(item.error for item in self.items):
            raise UserError(
                self.items[0].error
                if self.items
                else Text("No picture, video or PDF was found. Hidden files and the output itself are passed over.")
            )
        if passed_over:
            self.notes.append(
                Text(
                    "Named files that are no picture, video or PDF were passed over: {count}, such as '{name}'.",
                    count=len(passed_over),
                    name=passed_over[0],
                )
            )

    def _full(self, path: Path) -> str:
        """A link to a file keeps its own name, beside which its caption belongs."""
        return os.path.join(self._real_folder(os.path.dirname(path)), path.name)

    def _listed(self, path: Path) -> Iterator[Item]:
        try:
            text = path.read_text(encoding="utf-8-sig")
        except OSError as error:
            raise UserError("'{name}' cannot be read: {cause}.", name=path, cause=error.strerror) from None
        except UnicodeError:
            raise UserError("'{name}' is not in UTF-8. Save it as UTF-8.", name=path) from None
        for number, line in enumerate(text.split("\n"), start=1):
            try:
                if line.strip():
                    file, prompt = _entry(line)
                    yield Item(self._full(path.parent / os.path.expanduser(file)), prompt)
            except (ValueError, RecursionError):
                problem = Text(
                    "Line {number} of '{name}' is not JSON such as \"a.jpg\" or {example}.",
                    number=number,
                    name=encodable(path.name),
                    example='{"file": "a.jpg", "prompt": "What is it?"}',
                )
                yield Item(f"{self._full(path)}:{number}", error=problem)


def _entry(line: str) -> tuple[str, str]:
    entry = json.loads(line)
    file, prompt = (entry.get("file"), entry.get("prompt") or "") if isinstance(entry, dict) else (entry, "")
    if not (isinstance(file, str) and isinstance(prompt, str) and file) or b"\0" in os.fsencode(file):
        raise ValueError(line)
    return file, prompt if prompt.strip() else ""


def _is_other_kind(path: Path) -> bool:
    """Such as the captions that `photos/*` takes in. A file with an unknown ending is worth opening."""
    if path.name.startswith("._") or path.name == ".DS_Store":
        return True
    ending = path.suffix.lower()
    kind = mimetypes.guess_type(f"file{ending}")[0] or ""
    return ending not in ENDINGS | {".jsonl"} and kind.startswith(("text/", "application/json"))
