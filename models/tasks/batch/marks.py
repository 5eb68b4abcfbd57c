"""Puts an item's files where its messages mark their places."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from ...conversation import Attachment, Message
from ...errors import UserError
from ...protocol.reader import PLACEHOLDER, with_options

MARK = re.compile(r"\n?<(image|video)>\n?|<(?:image|img)[ _]?([1-9]\d?)>")  # MMMU numbers its marks
# In a question without files, a mark within a sentence is text: "What does <video> do in HTML?"
MEANT_MARK = re.compile(r"^<(image|video)>|<(image|video)>$|<(image|img)[ _]?\d+>", re.MULTILINE)


class UnfilledMarkError(UserError):
    """An item marks the place for something that it does not have."""


def with_files(messages: list[Message[Attachment]], files: dict[str, list[Attachment]]) -> list[Message[Attachment]]:
    """Each mark takes the next file of its kind, or the one with its number. The rest begin the first question."""
    waiting = {kind: deque(files.get(kind, []) + files.get(f"{kind}s", [])) for kind in ("image", "video", "file")}
    if not files.keys() - {"image", "video"} or "file" in files or "files" in files:  # LLaVA marks a video <image> too
        waiting["image"] = waiting["image"] or waiting["video"] or waiting["file"]
        waiting["video"] = waiting["video"] or waiting["file"]
    numbered = list(waiting["image"])

    def take(kind: str, number: int = 0) -> Attachment:
        if number > len(numbered) or not (number or waiting[kind]):
            raise UnfilledMarkError(
                "The messages have more of <{kind}> than the item has files for. If a column holds them, name it "
                "with {@column:file=COLUMN}.",
                kind=kind,
            )
        if not number:
            return waiting[kind].popleft()
        if (file := numbered[number - 1]) in waiting[kind]:
            waiting[kind].remove(file)
        return file

    def parts(message: Message[Attachment]) -> Iterator[str | Attachment]:
        for part in message.parts:
            if not isinstance(part, str):
                yield with_options(take(part.name), part.selection, part.sampling) if part.path == PLACEHOLDER else part
                continue
            end = 0
            for mark in MARK.finditer(part) if message.role == "user" else ():
                yield part[end : mark.start()]
                yield take(mark[1] or "image", int(mark[2] or 0))
                end = mark.end()
            yield part[end:]

    attached = [file for message in messages for file in message.attachments]
    has_marks = bool(files) or not attached or any(file.path == PLACEHOLDER for file in attached)
    placed = [replace(one, parts=tuple(filter(None, parts(one))) or ("",)) if has_marks else one for one in messages]
    left = [file for queue in {id(queue): queue for queue in waiting.values()}.values() for file in queue]
    first = next(place for place, message in enumerate(placed) if message.role == "user")
    placed[first] = replace(placed[first], parts=(*left, *placed[first].parts))
    return placed
