"""Where an answer's boxes and points lie on the pictures that they are on. templates/boxes.html draws them."""

import itertools
from dataclasses import dataclass

from models.conversation import Box, Origin, Reply
from models.selection import Selection
from models.utils.units import format_time
from webapp.store.conversation import File

COLOURS = 8  # as in static/boxes.css
MOST_FRAMES = 12  # of one video


@dataclass(frozen=True)
class Shape:
    box: Box
    classes: str
    style: str


@dataclass(frozen=True)
class Figure:
    file: File
    selection: Selection  # the one picture, page or frame
    caption: str
    style: str
    shapes: list[Shape]


def figures(reply: Reply | None, files: list[File]) -> tuple[list[Figure], int]:
    """Gives an answer's figures, and how many frames are left out. `files` are the request's, in order."""
    if not reply or not reply.boxes:
        return [], 0
    colours = dict(zip(dict.fromkeys(box.label for box in reply.boxes), itertools.cycle(range(COLOURS))))
    found, left_out = [], 0
    for shown in reply.media:
        boxes = [box for box in reply.boxes if box.is_on(shown)]
        if not boxes or not (origin := shown.origin):
            continue
        file, times = files[shown.index], list(dict.fromkeys(box.time for box in boxes))
        left_out += max(0, len(times) - MOST_FRAMES)
        for time in times[:MOST_FRAMES]:
            selection = Selection(time=time, pages=str(shown.page or ""), crop=origin.crop)
            caption = file.name + (f" #{shown.page}" if shown.page else "")
            caption += "" if time is None else f" · {format_time(time)}"
            shapes = [_shape(box, origin, colours[box.label]) for box in boxes if box.time == time]
            found.append(Figure(file, selection, caption, f"--shape:{origin.part[2] / origin.part[3]:.5f}", shapes))
    return found, left_out


def _shape(box: Box, origin: Origin, colour: int) -> Shape:
    part, corners = origin.part, box.box or 2 * (box.point or (0, 0))
    left, top, right, bottom = (100 * (at - part[n % 2]) / part[2 + n % 2] for n, at in enumerate(corners))
    style = f"left:{left:.2f}%;top:{top:.2f}%;width:{right - left:.2f}%;height:{bottom - top:.2f}%"
    classes = ["point" if box.point else "quad" if box.quad else "box", f"colour{colour}"]
    if top < 8:  # these two keep the label within the picture
        classes.append("at-top")
    if left > 60:
        classes.append("at-right")
    return Shape(box, " ".join(classes), style)
