"""Small copies of attachments, and of the frames that a model saw. Any browser can show them, whatever the file was."""

import hashlib
import io
import threading
from pathlib import Path

from PIL import Image, ImageOps

from models.conversation import Attachment
from models.media.loader import MediaLoader
from models.media.selection import frame_at, span
from models.media.source import Media, View, shrink
from models.results import Shown
from webapp.store.conversation import Strip

PREVIEW_EDGE = 720
CELL = (192, 108)
MOST_IN_STRIP = 48


def _view(media: Media, edge: int, frames: tuple[int, ...]) -> View:
    return View(media, "image", *shrink(media.source.width, media.source.height, None, edge), 0, frames)


def first(loader: MediaLoader, attachment: Attachment, edge: int = PREVIEW_EDGE) -> bytes:
    """A JPEG of the first frame or page that an attachment's selection holds, with its crop."""
    media = loader.open(0, attachment, threading.Event())
    frames = (span(media)[0],) if media.source.kind == "video" else ()
    [picture] = loader.frames(_view(media, edge, frames), threading.Event())
    picture.save(data := io.BytesIO(), "JPEG", quality=85)
    return data.getvalue()


def strip(loader: MediaLoader, attachment: Attachment, shown: Shown, home: Path) -> Strip:
    """`home` is the attachment's place in its conversation's folder, even if its content is elsewhere."""
    total = len(shown.timestamps)
    count = min(total, MOST_IN_STRIP)
    times = [shown.timestamps[round(i * (total - 1) / max(count - 1, 1))] for i in range(count)]
    name = hashlib.sha256(repr(times).encode()).hexdigest()[:12]
    path = home.with_suffix(f".{name}.jpg")
    if not path.exists():  # a follow-up saw the same frames
        media = loader.open(0, attachment, threading.Event())
        frames = tuple(frame_at(media.source, time) for time in times)
        sheet = Image.new("RGB", (CELL[0] * count, CELL[1]))
        for number, picture in enumerate(loader.frames(_view(media, CELL[0], frames), threading.Event())):
            sheet.paste(ImageOps.pad(picture, CELL), (CELL[0] * number, 0))
        sheet.save(path, quality=80)
    return Strip(file=home.name, picture=path.name, times=times, total=total)
