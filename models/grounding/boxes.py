"""Gives a reply its boxes, and says whatever had to be assumed."""

import itertools
from typing import Any

from ..conversation import Request
from ..notes import Note
from ..results import Box, Reply, Shown
from ..selection import Crop
from ..utils.units import format_time
from .conventions import Convention, ModelIdentity
from .syntax import Mark, find_marks
from .targets import Targets, question_of

OVERSHOOT = 0.1  # of a side: a coordinate this far outside is moved to the edge, and one further out is a mistake
UNKNOWN_MODEL = Note(
    "The answer's coordinates are not given as boxes, since the model's name does not tell how it counts them.",
    "boxes_unread",
)


def add_boxes(reply: Reply, request: Request, model: ModelIdentity) -> None:
    """The reply's text is what the model wrote after any prefix."""
    if not reply.media or not reply.text:
        return
    text = request.prefix + (reply.marked_text or reply.text)
    if not reply.boxes and not (marks := find_marks(text, question_of(request).text)):
        return
    targets = Targets(request, reply.media, text)
    notes = [] if reply.boxes else _read(reply, marks, targets, model, request)  # another ShardChat has read them
    for shown in reply.media:
        if not targets.is_plain(shown) and any(box.is_on(shown) for box in reply.boxes):
            name = _name(shown, request)
            notes.append(
                Note(
                    "The model saw several pictures. Boxes were taken to be on '{name}'.",
                    "boxes_picture_guessed",
                    name=name,
                )
            )
    reply.notes += [note for note in dict.fromkeys(notes) if note not in reply.notes]


def _read(reply: Reply, marks: list[Mark], targets: Targets, model: ModelIdentity, request: Request) -> list[Note]:
    convention = model.convention
    if not convention:
        return [UNKNOWN_MODEL] if model.names and not model.architecture else []
    notes, outside = [], 0
    for mark in marks:
        shown = targets.of(mark)
        if not (box := _as_box(mark, shown, convention)):
            outside += 1
            continue
        reply.boxes.append(box)
        if mark.time is None and len(shown.timestamps) > 1:
            notes.append(
                Note(
                    "The model did not say which frame of '{name}' it marked, so the first was taken, at {time}.",
                    "boxes_frame_guessed",
                    name=_name(shown, request),
                    time=format_time(shown.timestamps[0]),
                )
            )
    reply.boxes = list(dict.fromkeys(reply.boxes))  # a model that is stuck repeats itself
    if outside:
        notes.append(
            Note(
                "Boxes that lie outside the picture were left out: {count}.", "boxes_left_out", "missed", count=outside
            )
        )
    if not model.architecture:
        notes.append(
            Note(
                "Going by the model's name, its coordinates were read as {model}'s.",
                "boxes_convention",
                "routine",
                model=convention.name,
            )
        )
    return notes


def _name(shown: Shown, request: Request) -> str:
    name = request.attachments[shown.index].name
    return f"{name} #{shown.page}" if shown.page else name


def _as_box(mark: Mark, shown: Shown, convention: Convention) -> Box | None:
    are_fractions = max(mark.numbers) <= 1 and any(number % 1 for number in mark.numbers)
    shares = _shares(mark.numbers, (1, 1) if are_fractions else convention.extent(shown.width, shown.height))
    if not all(-OVERSHOOT <= share <= 1 + OVERSHOOT for share in shares):
        return None
    time = min(shown.timestamps, key=lambda time: abs(time - (mark.time or 0)), default=None)
    return _box(mark.label, shares, shown, time)


def _shares(numbers: tuple[float, ...], extent: tuple[int, int]) -> list[float]:
    """Turns coordinates into shares of the width and of the height, in turn."""
    return [number / extent[place % 2] for place, number in enumerate(numbers)]


def _box(label: str, shares: list[float], shown: Shown, time: float | None) -> Box:
    origin = shown.origin
    part = origin.part if origin else Crop(0, 0, shown.width, shown.height)
    xs = [part.x + round(min(max(share, 0), 1) * part.width) for share in shares[::2]]
    ys = [part.y + round(min(max(share, 0), 1) * part.height) for share in shares[1::2]]
    if origin and time is None:
        time = origin.time
    if len(xs) == 1:
        return Box(index=shown.index, label=label, point=(xs[0], ys[0]), page=shown.page, time=time)
    around = (min(xs), min(ys), max(xs), max(ys))
    quad = tuple(zip(xs, ys, strict=True)) if len(xs) == 4 else None
    return Box(index=shown.index, label=label, box=around, quad=quad, page=shown.page, time=time)


def relayed(boxes: list[dict[str, Any]], sent: list[Shown]) -> list[Box]:
    """Another ShardChat's boxes, which are in the pixels of what it was sent: whole files, or else our views."""
    result = []
    for box in map(Box.model_validate, boxes):
        if not any(shown.origin for shown in sent):
            result.append(box)
        elif box.index < len(sent):
            shown = sent[box.index]
            numbers = tuple(itertools.chain(*box.quad)) if box.quad else box.box or box.point or ()
            start = shown.timestamps[0] if shown.timestamps else 0  # the clip that was sent counts from its own start
            time = min(shown.timestamps, key=lambda time: abs(time - start - (box.time or 0)), default=None)
            result.append(_box(box.label, _shares(numbers, (shown.width, shown.height)), shown, time))
    return result
