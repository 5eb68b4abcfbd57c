"""Small JPEGs of attachments and of the frames that a model saw. Any browser can show them, whatever the file was."""

import bisect
import hashlib
import threading
from dataclasses import replace
from pathlib import Path

from PIL import Image, ImageOps

from models.conversation import Attachment, Shown
from models.media import budget
from models.media.library import Library
from models.media.source import Media, View
from webapp.history import File, Strip

PREVIEW_EDGE = 720
CELL = (192, 108)
MOST_IN_STRIP = 48


def _view(media: Media, edge: int, frames: tuple[int, ...]) -> View:
    return View(media, "image", *budget.shrink(media.source.width, media.source.height, None, edge), 0, frames)


def describe(library: Library, attachment: Attachment) -> File:
    """Also where a file that cannot be read is refused, before it joins a conversation."""
    media = library.open(0, attachment, threading.Event())
    is_video = media.source.kind == "video"
    frames = (budget.span(media)[0],) if is_video else ()
    for picture in library.frames(_view(media, PREVIEW_EDGE, frames), threading.Event()):
        picture.save(attachment.path.with_suffix(".jpg"), quality=85)
    file = attachment if is_video else replace(attachment, start=None, end=None)
    return File(id=file.path.name, name=file.name, kind=media.source.kind, start=file.start, end=file.end)


def strip(library: Library, attachment: Attachment, shown: Shown) -> Strip:
    total = len(shown.timestamps)
    count = min(total, MOST_IN_STRIP)
    times = [shown.timestamps[round(i * (total - 1) / max(count - 1, 1))] for i in range(count)]
    name = hashlib.sha256(repr(times).encode()).hexdigest()[:12]
    path: Path = attachment.path.with_suffix(f".{name}.jpg")
    if not path.exists():  # a follow-up saw the same frames
        media = library.open(0, attachment, threading.Event())
        frames = tuple(bisect.bisect_left(media.source.times, time - 0.00051) for time in times)  # they are rounded
        sheet = Image.new("RGB", (CELL[0] * count, CELL[1]))
        for number, picture in enumerate(library.frames(_view(media, CELL[0], frames), threading.Event())):
            sheet.paste(ImageOps.pad(picture, CELL), (CELL[0] * number, 0))
        sheet.save(path, quality=80)
    return Strip(file=attachment.path.name, picture=path.name, times=times, total=total)
