"""Chosen frames of a video, for work that goes through a whole file."""

import io
import threading
from collections.abc import Generator

from PIL import Image

from .loader import MediaLoader
from .source import Media, shrink

THUMBNAIL = (192, 108)


def pictures(
    loader: MediaLoader, media: Media, frames: list[int], pixels: int, cancelled: threading.Event
) -> Generator[Image.Image, None, None]:
    """In one pass through the file, decoded only a little ahead of whoever takes them."""
    size = shrink(media.source.width, media.source.height, pixels)
    arguments = (media.source, frames, size, loader.settings.video_reader)
    return loader.stream("frames", media.attachment, arguments, cancelled)


def thumbnail(picture: Image.Image) -> bytes:
    (small := picture.copy()).thumbnail(THUMBNAIL)
    small.save(data := io.BytesIO(), "JPEG", quality=70)
    return data.getvalue()
