"""An answer's boxes and points, drawn over the pictures that they are on."""

import itertools
from html import escape

from models.conversation import Box, Origin, Reply
from models.utils.units import format_time
from webapp.http.language import Translator
from webapp.page import viewer
from webapp.store.conversation import File

COLOURS = 8  # as in static/boxes.css
TALLEST = 440  # CSS pixels
MOST_FRAMES = 12
EDGE = 1280


def draw(reply: Reply, files: list[File], folder: str, t: Translator) -> str:
    """`files` are the attachments that the answer's request had, in order."""
    colours = dict(zip(dict.fromkeys(box.label for box in reply.boxes), itertools.cycle(range(COLOURS))))
    figures = []
    for shown in reply.media:
        boxes = [box for box in reply.boxes if box.is_on(shown)]
        if not boxes or not shown.origin:
            continue
        file, times = files[shown.index], list(dict.fromkeys(box.time for box in boxes))
        for time in times[:MOST_FRAMES]:
            shapes = "".join(_shape(box, shown.origin, colours[box.label]) for box in boxes if box.time == time)
            figures.append(_figure(file, shown.origin, shown.page, time, folder, shapes))
        if len(times) > MOST_FRAMES:
            rest = t("Boxes on {count} more frames are in the JSON export.", count=len(times) - MOST_FRAMES)
            figures.append(f"<p>{rest}</p>")
    return f'<section class="boxes" aria-label="{t("Boxes")}">{"".join(figures)}</section>' if figures else ""


def _figure(file: File, origin: Origin, page: int | None, time: float | None, folder: str, shapes: str) -> str:
    name = escape(file.name) + (f" #{page}" if page else "")
    name += "" if time is None else f" · {format_time(time)}"
    address = escape(viewer.frame_address(f"/{file.id}", page=page, time=time, crop=origin.crop, edge=EDGE))
    _, _, width, height = origin.part
    style = f"aspect-ratio:{width}/{height};width:{max(1, TALLEST * width // height)}px"
    return (
        f'<figure><div class="marked" style="{style}"><img src="{folder}{address}" alt="{name}" '
        f'loading="lazy">{shapes}</div><figcaption>{name}</figcaption></figure>'
    )


def _shape(box: Box, origin: Origin, colour: int) -> str:
    part, corners = origin.part, box.box or 2 * (box.point or (0, 0))
    left, top, right, bottom = (100 * (at - part[n % 2]) / part[2 + n % 2] for n, at in enumerate(corners))
    style = f"left:{left:.2f}%;top:{top:.2f}%;width:{right - left:.2f}%;height:{bottom - top:.2f}%"
    classes = ["point" if box.point else "quad" if box.quad else "box", f"colour{colour}"]
    classes += ["at-top"] * (top < 8) + ["at-right"] * (left > 60)  # so that the label stays within the picture
    label = f'<span dir="auto">{escape(box.label)}</span>' * bool(box.label)
    return f'<div class="{" ".join(classes)}" style="{style}" title="{escape(box.label)}">{_outline(box)}{label}</div>'


def _outline(box: Box) -> str:
    if not box.quad or not box.box:
        return ""
    left, top, right, bottom = box.box
    points = " ".join(f"{x},{y}" for x, y in box.quad)
    return (
        f'<svg viewBox="{left} {top} {right - left} {bottom - top}" preserveAspectRatio="none">'
        f'<polygon points="{points}"/></svg>'
    )
