"""Boxes in a batch: ms-swift's `objects`, which fill an item's marks, and the overlap by which boxes are graded."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from ...conversation import Attachment, Message
from ...errors import UserError
from ...grounding.conventions import Convention
from ...grounding.syntax import BARE, NUMBER, SMALLEST_BARE, find_marks
from ...media.decode import pictures
from ...media.source import shrink
from ...protocol.reader import refusing_bad_values

Numbers = tuple[float, ...]
OBJECT_MARK = re.compile(r"<ref-object>|<bbox>")
ASKS_FOR_A_BOX = re.compile(r"box|locat|coordinat|where|find|detect|框|坐标", re.IGNORECASE)
LEAST_OVERLAP = 0.5  # of the intersection over the union, as RefCOCO counts
PINNED_PIXELS = 1280 * 28 * 28  # unless --max-pixels is given


class Objects(BaseModel):
    ref: list[str] = []
    bbox: list[tuple[float, float] | tuple[float, float, float, float]] = []
    bbox_type: Literal["real", "norm1"] | None = None
    image_id: list[int] = []


class PlacedBox(NamedTuple):
    picture: int  # which of the item's files it is on
    size: tuple[int, int]  # of that picture
    shares: Numbers  # of the width and of the height, in turn

    def within(self, extent: tuple[int, int]) -> list[int]:
        return [round(share * extent[place % 2]) for place, share in enumerate(self.shares)]


@dataclass(frozen=True)
class ItemBoxes:
    asked: tuple[PlacedBox, ...] = ()  # for the <bbox> in the messages, which are written once the model is known
    expected: tuple[PlacedBox, ...] = ()


def fill_objects(
    given: object, messages: Sequence[Message[Attachment]], answer: str
) -> tuple[list[Message[Attachment]], str, ItemBoxes]:
    """Puts each `ref` in place of its mark. The answer also gets its boxes, in the original's pixels."""
    with refusing_bad_values("objects"):
        objects = Objects.model_validate({key: value for key, value in dict(given).items() if value is not None})  # type: ignore[call-overload]
    asked = "".join(message.text for message in messages)
    for mark, values in (("<ref-object>", objects.ref), ("<bbox>", objects.bbox)):
        if (asked + answer).count(mark) > len(values):
            raise UserError("The messages have more of {mark} than 'objects' has values for.", mark=mark)
    files = [file for message in messages for file in message.attachments]
    boxes = [_placed(objects, number, files) for number in range(len(objects.bbox))]
    count = asked.count("<bbox>")
    kept = ItemBoxes(tuple(boxes[:count]), tuple(boxes[count : count + answer.count("<bbox>")]))
    *filled, last = _filled([*messages, Message("assistant", (answer,))], "<ref-object>", objects.ref)
    [last] = _filled([last], "<bbox>", [str(box.within(box.size)) for box in kept.expected])
    return filled, last.text, kept


def _placed(objects: Objects, number: int, files: list[Attachment]) -> PlacedBox:
    picture = objects.image_id[number] if number < len(objects.image_id) else 0
    try:
        source = pictures.probe(files[picture].path)
    except (IndexError, OSError, UserError):
        source = None
    if not source:
        raise UserError("A box of 'objects' is on picture {number}, which cannot be read.", number=picture + 1)
    size = (source.width, source.height)
    extent = (1, 1) if objects.bbox_type == "norm1" else size
    return PlacedBox(picture, size, tuple(value / extent[at % 2] for at, value in enumerate(objects.bbox[number])))


def _filled(messages: Sequence[Message[Attachment]], mark: str, texts: Sequence[str]) -> list[Message[Attachment]]:
    waiting = iter(texts)

    def fill(part: str | Attachment) -> str | Attachment:
        return re.sub(mark, lambda _: next(waiting), part) if isinstance(part, str) else part

    return [replace(message, parts=tuple(map(fill, message.parts))) for message in messages]


def with_boxes(
    messages: Sequence[Message[Attachment]], boxes: Sequence[PlacedBox], convention: Convention | None, most: int | None
) -> tuple[Message[Attachment], ...]:
    """Writes the boxes as the model counts. If it counts pixels, their pictures get a fixed size of `most` pixels."""
    extents = {box.picture: (1000, 1000) for box in boxes}
    files = [file for message in messages for file in message.attachments]
    if convention and convention.counts_pixels:
        extents = {box.picture: convention.extent(*shrink(*box.size, most or PINNED_PIXELS)) for box in boxes}
        for picture, size in extents.items():
            files[picture] = replace(files[picture], sampling=replace(files[picture].sampling, size=size))
    waiting = iter(files)
    filled = _filled(messages, "<bbox>", [str(box.within(extents[box.picture])) for box in boxes])
    return tuple(message.with_attachments(waiting) for message in filled)


def grade_boxes(row: Mapping[str, Any], expected: Any, placed: Sequence[PlacedBox], question: str) -> bool | None:
    """Gives None where no box is expected. A reply's `boxes` are in the original's pixels, and its text is as written.

    Boxes of `objects` are in pixels, and those in a model's syntax count as it does. Bare numbers may be either.
    """
    written = _boxes_in(str(row["text"]))
    in_pixels = [tuple(box["box"]) for box in row.get("boxes") or () if box.get("box")]
    if placed and all(len(box.shares) == 4 for box in placed):
        if in_pixels or not written:
            return _match([box.within(box.size) for box in placed], in_pixels)
        in_thousandths = [box.within((1000, 1000)) for box in placed]
        return _match(in_thousandths, written) or _match([box.within(box.size) for box in placed], written)
    text = expected if isinstance(expected, str) else json.dumps(expected)
    if marked := [mark.numbers for mark in find_marks(text, "") if len(mark.numbers) == 4]:
        return _match(marked, written)
    bare = _boxes_in(text) if not BARE.sub("", text).strip("[], .\n") else []
    is_asked_for = row.get("file") or ASKS_FOR_A_BOX.search(question)
    if bare and is_asked_for and all(map(_is_box, bare)):
        return _match(bare, written) or _match(bare, in_pixels)
    return None


def _boxes_in(text: str) -> list[Numbers]:
    found = [mark.numbers for mark in find_marks(text, "")]
    found = found or [tuple(map(float, re.findall(NUMBER, bare[0]))) for bare in BARE.finditer(text)]
    return list(dict.fromkeys(numbers for numbers in found if len(numbers) == 4))


def _is_box(numbers: Numbers) -> bool:
    left, top, right, bottom = numbers
    return 0 <= left < right and 0 <= top < bottom and not 1 < max(numbers) < SMALLEST_BARE


def _match(wanted: Sequence[Sequence[float]], given: Sequence[Sequence[float]]) -> bool:
    """Whether each wanted box has a given one of its own, and none is left over."""
    left = list(given)
    for box in wanted:
        best = max(left, key=lambda other: _overlap(box, other), default=None)
        if best is None or _overlap(box, best) < LEAST_OVERLAP:
            return False
        left.remove(best)
    return not left


def _overlap(one: Sequence[float], other: Sequence[float]) -> float:
    def area(left: float, top: float, right: float, bottom: float) -> float:
        return max(0, right - left) * max(0, bottom - top)

    shared = area(max(one[0], other[0]), max(one[1], other[1]), min(one[2], other[2]), min(one[3], other[3]))
    return shared / (area(*one) + area(*other) - shared) if shared else 0
