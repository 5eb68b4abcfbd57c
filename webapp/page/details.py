"""The details under an answer: what the model was given, where its boxes lie, and the settings that made it.

Wherever there are `files`, they are those of the conversation, in order.
"""

import itertools
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from models.notes import flag
from models.results import Box, Origin, Reply, Shown, Spoken
from models.selection import Selection
from models.utils.units import format_time
from webapp.store.conversation import Entry, File, Strip

COLOURS = 8  # as in static/boxes.css
MOST_FRAMES = 12  # of one video
NOT_FLAGS = ("version", "time")


class ShownPage(NamedTuple):
    shown: Shown
    selection: Selection  # that page alone, with any crop


def with_frames(entry: Entry, path: list[Entry], files: list[File]) -> list[File]:
    """Gives the files that an answer's request had, which end with any frames or pages that were added."""
    if not entry.frames:
        return files
    earlier = itertools.takewhile(lambda one: one is not entry, path)
    return [*(file for one in earlier for file in one.files), *entry.frames]


def pictures(entry: Entry, files: list[File]) -> list[File]:
    """Gives the pictures and single frames that the model was shown. `files` are from `with_frames`."""
    media = entry.reply.media if entry.reply else []
    return [files[shown.index] for shown in media if not shown.page and files[shown.index].kind == "image"]


def seen(entry: Entry) -> list[tuple[object, ...]]:
    """Gives a value that two answers share if the model was shown the same for both."""
    media = entry.reply.media if entry.reply else []
    return [(shown.index, shown.page, shown.timestamps, entry.frames) for shown in media]


def strips(entry: Entry, files: list[File]) -> list[tuple[Strip, File]]:
    videos = {file.id: file for file in files if file.kind == "video"}
    return [(strip, videos[strip.file]) for strip in entry.strips if strip.file in videos]


def pages(entry: Entry, files: list[File]) -> Iterator[tuple[File, list[ShownPage]]]:
    of_documents = (shown for shown in (entry.reply.media if entry.reply else []) if shown.page)
    for index, group in itertools.groupby(of_documents, lambda shown: shown.index):
        crop = files[index].selection.crop
        yield files[index], [ShownPage(shown, Selection(pages=str(shown.page), crop=crop)) for shown in group]


def transcripts(entry: Entry, files: list[File]) -> Iterator[tuple[File, list[Spoken]]]:
    for index, cues in itertools.groupby(entry.reply.transcript if entry.reply else [], lambda cue: cue.index):
        yield files[index], list(cues)


@dataclass(frozen=True)
class Shape:
    box: Box
    classes: str
    style: str


@dataclass(frozen=True)
class Figure:
    """A picture with an answer's boxes and points on it, as templates/boxes.html draws it."""

    file: File
    selection: Selection  # the one picture, page or frame
    caption: str
    style: str
    shapes: list[Shape]


def box_figures(reply: Reply | None, files: list[File]) -> tuple[list[Figure], int]:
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


def run_as_text(run: dict[str, Any]) -> str:
    return "\n".join(f"{key}: {value}" for key, value in run_settings(run).items())


def run_as_flags(run: dict[str, Any]) -> str:
    return shlex.join(f"{flag(key)}={value}" for key, value in run_settings(run).items() if key not in NOT_FLAGS)


def run_settings(run: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in run.items() if value not in (None, "")}
