"""A conversation's messages as HTML, of which a tab is sent only those that it lacks."""

import hashlib
from collections import defaultdict
from typing import Any

from pydantic import BaseModel, NonNegativeInt

from models.selection import Selection
from webapp.page import seen
from webapp.page.html import Templates
from webapp.page.labels import frame_address
from webapp.store.conversation import Conversation, Entry, File

PICTURE_EDGE = 1400  # at which a page can be read
CHANGING = 2  # the last question and its answer, whose buttons change with the next message


class Prefix(BaseModel):
    """The first messages of a conversation, as a tab has them."""

    count: NonNegativeInt = 0
    digest: str = ""

    @classmethod
    def of(cls, messages: list[str]) -> "Prefix":
        return cls(count=len(messages), digest=hashlib.sha256("".join(messages).encode(errors="replace")).hexdigest())


def changes(view: Templates, stored: Conversation, path: list[Entry], busy: bool, had: Prefix) -> dict[str, Any]:
    """`entries` replace the tab's messages from number `first` on. It gives `prefix` back with its next look."""
    messages = _messages(view, stored, path, busy)
    first = had.count if Prefix.of(messages[: had.count]) == had else 0
    return {"first": first, "entries": messages[first:], "prefix": Prefix.of(messages[:-CHANGING]).model_dump()}


def _messages(view: Templates, stored: Conversation, path: list[Entry], busy: bool) -> list[str]:
    folder, files = f"{view.root_path}/files/{stored.id}", [file for entry in path for file in entry.files]
    scan_requests, versions = {entry.parent for entry in path if entry.scan}, defaultdict(list)
    for entry in stored.entries:
        versions[entry.parent, entry.role].append(entry.id)

    def picture(file: File, chosen: Selection) -> str:
        part = {"page": chosen.pages, "time": chosen.time, "crop": chosen.crop, "track": file.selection.track}
        return frame_address(f"{folder}/{file.id}", **part, edge=PICTURE_EDGE)

    return [
        view["conversation"].message(
            entry,
            seen.with_frames(entry, path, files),
            folder,
            versions[entry.parent, entry.role],
            is_last=entry is path[-1] and not busy,
            is_editable=entry.role == "user" and entry.id not in scan_requests,
            picture=picture,
        )
        for entry in path
    ]
