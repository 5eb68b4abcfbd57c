"""One question of a batch, the row that answers it, and the keys by which the two find each other."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from ...conversation import Attachment, Message, Request, Schema
from ...utils.pages import format_pages
from ..sources import encodable
from .boxes import ItemBoxes, grade_boxes
from .choices import Choices, choices_in
from .grading import Verdict, grade

Row = dict[str, Any]  # as a line of JSON Lines holds it


@dataclass(slots=True)
class Item:
    names: tuple[str, ...] = ()  # of its files as its row gives them: full paths, or such as "image 1"
    files: tuple[Attachment, ...] = ()
    prompt: str = ""  # in place of the batch's. With `messages`, the text of the last
    messages: tuple[Message[Attachment], ...] = ()  # where it brings its own. They hold all of its files
    options: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, Any] = field(default_factory=dict)  # the row's `id`, `page`, `input` and `expected`
    error: str = ""  # why it cannot be asked
    content: str = ""  # a digest of all that it holds, unless that is only a file and a prompt
    origin: str = ""  # a digest of the path of its list
    folder: str = ""  # from which its paths start
    title: str = ""  # its file's name within the folder that was named
    request_fields: dict[str, Any] = field(default_factory=dict)  # those that only OpenAI's body can set
    choices: Choices = field(default_factory=dict)  # its options, where columns gave them
    readings: dict[str, str] = field(default_factory=dict)  # the letter that its answer names, by each way to read it
    answer_kind: str = ""  # the answers of one kind are all read in the same way
    boxes: ItemBoxes | None = None
    group: str | None = None  # its value in the column of --group-by

    @property
    def file(self) -> str:
        return self.names[0] if self.names else ""

    @property
    def key(self) -> str:
        return self.content or plain_key(self.file, self.prompt)

    @property
    def is_plain_question(self) -> bool:
        """Whether a row with only its file and its prompt answers it."""
        return len(self.files) == 1 and not (self.messages or self.options or self.error)

    @property
    def label(self) -> str:
        """The label names the item in a message."""
        parts = [f"id {self.labels['id']}"] if "id" in self.labels else []
        if self.file:
            parts.append(self.file)
        if "page" in self.labels:
            parts.append(f"page {self.labels['page']}")
        return ", ".join(parts) or repr(self.prompt[:40])

    @property
    def head(self) -> Row:
        """These are the fields of its row that do not depend on an answer."""
        row: Row = {"file": self.file}
        if len(self.names) > 1:
            row["files"] = list(self.names)
        row |= self.labels
        if self.prompt:
            row["prompt"] = self.prompt
        return row

    @property
    def fingerprint(self) -> dict[str, str]:
        """This is the item's part of its row's fingerprint."""
        return {name: value for name, value in {"item": self.content, "list": self.origin}.items() if value}

    def schema(self, template: Request) -> Schema | None:
        """Returns the batch's schema, or an empty one where the item's own tells only that the answer is JSON."""
        return {} if "schema" in self.options else template.schema

    def grade(self, row: Row) -> Row:
        """Returns the row's `correct` and its `choice`, where it has an answer and one is expected."""
        if not (verdict := self.verdict(row)):
            return {}
        return {"correct": verdict.is_correct} | ({"choice": verdict.choice or ""} if self.choices else {})

    def verdict(self, row: Row) -> Verdict | None:
        if "expected" not in self.labels or not is_answer(row):
            return None
        expected = self.labels["expected"]
        placed = self.boxes.expected if self.boxes else ()
        if not self.choices and (overlaps := grade_boxes(row, expected, placed, self.prompt)) is not None:
            return Verdict(overlaps)
        return grade(str(row["text"]), expected, self.choices or choices_in(self.prompt))


def is_answer(row: Row) -> bool:
    return bool(row.get("finish_reason") and not row.get("error"))


def as_partial(row: Row) -> Row:
    """Marks a row whose answer is from only some of a document's pages."""
    pages = sorted({shown["page"] for shown in row.get("media", ()) if shown.get("page")})
    return row | {"partial": True, "pages_read": format_pages(pages)}


def fingerprint_of(row: Row) -> dict[str, str]:
    """The fingerprint is empty where the row has none, or a spreadsheet has spoilt it."""
    found = row.get("fingerprint")
    return found if isinstance(found, dict) else {}


def key_of(row: Row) -> str:
    """Returns the key of the item that a row was written for."""
    return str(fingerprint_of(row).get("item") or plain_key(row.get("file", ""), str(row.get("prompt", ""))))


def plain_key(file: str, prompt: str) -> str:
    """Returns the key of an item that has nothing but a file, and perhaps a prompt of its own."""
    return digest(encodable(file), " ".join(encodable(prompt).split()))  # a spreadsheet changes a cell's line ends


def id_key(row: Row) -> str | None:
    """This key stays the same when an item with an id is edited."""
    if row.get("id") in (None, ""):
        return None
    return digest(str(row.get("file") or ""), str(row.get("page") or ""), str(row["id"]))


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]
