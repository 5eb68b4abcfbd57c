"""Small copies of attachments, and of the frames that a model saw. Any browser can show them, whatever the file was."""

import hashlib
import io
import threading
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from PIL import Image, ImageOps

from models.conversation import Attachment
from models.media.fit import budget
from models.media.loader import MediaLoader
from models.media.selection import frame_at, span
from models.media.source import Media, View, shrink
from models.results import Shown
from webapp.store.conversation import Strip, new_id

PREVIEW_EDGE = 720
CELL = (192, 108)
MOST_IN_STRIP = 48
MOST_IN_COPY = 1800  # frames; the browser waits while the copy is made
MILLISECOND = Fraction(1, 1000)


def _view(media: Media, edge: int, frames: tuple[int, ...]) -> View:
    return View(media, "image", *shrink(media.source.width, media.source.height, None, edge), 0, frames)


def first(loader: MediaLoader, attachment: Attachment, edge: int = PREVIEW_EDGE) -> bytes:
    """A JPEG of the first frame or page that an attachment's selection holds, with its crop."""
    media = loader.open(0, attachment, threading.Event())
    frames = (span(media)[0],) if media.source.kind == "video" else ()
    [picture] = loader.frames(_view(media, edge, frames), threading.Event())
    picture.save(data := io.BytesIO(), "JPEG", quality=85)
    return data.getvalue()


def write_playable(loader: MediaLoader, original: Path, target: Path) -> None:
    """A silent MP4 whose clock starts at 0, of an animation or of a short clip that a browser cannot play."""
    media = loader.open(0, Attachment(original, original.name), threading.Event())
    count = len(media.source.times)
    if not count or (count > MOST_IN_COPY and media.source.reader != "pillow"):
        return
    view = _view(
        media, PREVIEW_EDGE, tuple(range(count)) if count <= MOST_IN_COPY else budget.spread(media, MOST_IN_COPY)
    )
    with av.open(data := io.BytesIO(), "w", format="mp4") as container:
        stream: Any = container.add_stream("libx264", options={"preset": "veryfast", "bf": "0"})
        stream.width, stream.height = (side + side % 2 for side in (view.width, view.height))  # H.264 needs even sizes
        stream.time_base = stream.codec_context.time_base = MILLISECOND
        stamp = -1
        for time, picture in zip(view.timestamps, loader.frames(view, threading.Event()), strict=True):
            frame = av.VideoFrame.from_image(picture)
            frame.pts, frame.time_base = (stamp := max(round(time / MILLISECOND), stamp + 1)), MILLISECOND
            container.mux(stream.encode(frame))
        frame.pts = max(round(media.source.duration / MILLISECOND), stamp + 1)  # so that the last frame lasts
        container.mux([*stream.encode(frame), *stream.encode()])
    (draft := target.with_suffix(f".{new_id()}")).write_bytes(data.getvalue())
    draft.replace(target)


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
