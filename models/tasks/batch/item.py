"""One question of a batch, and what tells it from every other."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from ...conversation import Attachment, Message, Request
from ..sources import encodable


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def plain_key(file: str, prompt: str) -> str:
    """Of a row that has nothing but a file, and perhaps a prompt of its own."""
    return digest(encodable(file), " ".join(encodable(prompt).split()))  # a spreadsheet changes a cell's line ends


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

    def has_schema(self, template: Request) -> bool:
        """Its own, or else the batch's."""
        return self.options.get("schema", template.schema) is not None

    @property
    def label(self) -> str:
        """For a message about it."""
        page, name = self.labels.get("page"), self.labels.get("id")
        parts = ["" if name is None else f"id {name}", self.file, f"page {page}" if page else ""]
        return ", ".join(filter(None, parts)) or repr(self.prompt[:40])
