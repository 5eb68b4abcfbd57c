"""Chosen frames of a video, for work that goes through a whole file."""

import io
import threading
from collections.abc import Generator
from pathlib import Path

from PIL import Image

from ..conversation import Frame
from ..results import Kind
from .loader import MediaLoader
from .source import DecodedFrames, Media, Source, shrink

PIXELS = 1280 * 720  # in a frame that a task shows a model, unless --max-pixels says otherwise
THUMBNAIL = (192, 108)


def pictures(
    loader: MediaLoader, media: Media, frames: list[int], pixels: int, cancelled: threading.Event
) -> Generator[Image.Image, None, None]:
    """Decodes the frames in one pass through the file, only a little ahead of whoever takes them."""
    size = shrink(media.source.width, media.source.height, pixels)
    arguments = (media.source, frames, size, loader.settings.video_reader)
    return loader.stream("frames", media.attachment, arguments, cancelled)


def attached(video: Media, decoded: dict[int, Image.Image], kind: Kind) -> DecodedFrames:
    """Makes an attachment of a video's frames, given by their numbers: a shorter video, or an image of one frame."""
    file = video.attachment
    shown = tuple(decoded.values())
    width, height = shown[0].size
    times = [round(video.source.times[frame], 3) for frame in decoded]
    return DecodedFrames(
        file.path,
        file.name,
        frames=tuple(Frame(file.path, time) for time in times),
        digest=f"{video.pixels_key} {width}x{height} {kind} {list(decoded)}",
        source=Source.of_frames(width, height, times) if kind == "video" else Source(width, height, "frames"),
        pictures=shown,
    )


def as_attachment(picture: Image.Image, digest: str) -> DecodedFrames:
    """Makes an attachment of a picture that is in no file. Equal digests must mean equal pictures."""
    source = Source(*picture.size, "frames")
    return DecodedFrames(Path(), digest, frames=(Frame(Path(), 0),), digest=digest, source=source, pictures=(picture,))


def thumbnail(picture: Image.Image) -> bytes:
    small = picture.copy()
    small.thumbnail(THUMBNAIL)
    data = io.BytesIO()
    small.save(data, "JPEG", quality=70)
    return data.getvalue()
