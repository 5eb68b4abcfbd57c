"""The files of a scan, one after another on a timeline: where each changes, and its frames."""

import io
import threading
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image

from ...conversation import Attachment
from ...errors import UserError
from ...media.decode import change
from ...media.footage.recordings import Recording
from ...media.footage.time_range import divide
from ...media.selection import span
from ...media.source import Media, shrink
from ...serving.manager import Manager
from ...utils.cache import UserCache
from ...utils.i18n import Text
from ..inputs import VIDEO_ENDINGS, files_in
from .timeline import ScanOptions

THUMBNAIL = (192, 108)


@dataclass(frozen=True)
class RecordingPart:
    """The part of one file that is to be watched. `start` and `end` are the file's own times."""

    media: Media
    recording: Recording
    start: float
    end: float

    def on_timeline(self, time: float) -> float:
        return round(self.recording.start + time, 3)

    @property
    def attachment(self) -> Attachment:
        return self.media.attachment.select(start=self.start, end=self.end)


def in_range(
    videos: list[Media], placed: list[Recording], options: ScanOptions
) -> tuple[list[RecordingPart], list[Text]]:
    """Those parts of the files that both the time range and their own selections hold, and how the range was read."""
    divided, parts = divide(placed, options.start, options.end), []
    for media, recording, times in zip(videos, placed, divided.parts, strict=True):
        own, length = media.attachment.selection, recording.end - recording.start
        if times and (start := max(times[0] or 0.0, own.start or 0.0)) < (
            end := min(times[1] or length, own.end or length, length)
        ):
            parts.append(RecordingPart(media, recording, start, end))
    if not parts:
        raise UserError("The time range holds nothing of the parts that were chosen.")
    return parts, divided.notes


def open_video(manager: Manager, index: int, file: Attachment, cancelled: threading.Event, user: str) -> Media:
    media = manager.loader.open(index, file.select(time=None), cancelled, user=user)
    if media.source.kind != "video":
        raise UserError("'{name}' cannot be used: {cause}.", name=file.name, cause=Text("it is not a video"))
    return media


def changes(
    manager: Manager, cache: UserCache, part: RecordingPart, cancelled: threading.Event, report: Callable[[float], None]
) -> list[int]:
    """The frames that differ from what came before. `report` is told how many seconds have been looked through."""
    media = part.media
    frames_in_range = span(replace(media, attachment=part.attachment))
    key = ("changes", change.VERSION, media.pixels_key, frames_in_range.start, frames_in_range.stop)
    if (found := cache.get(*key)) is None:
        found = []
        for reached, frames in manager.loader.stream(
            "changes", media.attachment, (media.source, frames_in_range), cancelled
        ):
            found += frames
            report(max(0.0, media.source.times[reached] - part.start))
        cache.put(found, *key)
    return [frame for frame in found if media.source.times[frame] < part.end]


def pictures(
    manager: Manager, media: Media, frames: list[int], pixels: int, cancelled: threading.Event
) -> Generator[Image.Image, None, None]:
    """In one pass through the file, decoded only a little ahead of whoever takes them."""
    size = shrink(media.source.width, media.source.height, pixels)
    arguments = (media.source, frames, size, manager.settings.video_reader)
    return manager.loader.stream("frames", media.attachment, arguments, cancelled)


def thumbnail(picture: Image.Image) -> bytes:
    (small := picture.copy()).thumbnail(THUMBNAIL)
    small.save(data := io.BytesIO(), "JPEG", quality=70)
    return data.getvalue()


def videos_in(paths: list[Path]) -> list[Attachment]:
    """Files in the order given, and a folder's videos in the order of their names."""
    videos = []
    for path in paths:
        if not path.is_dir():
            videos.append(Attachment(path, path.name))
        elif found := [Attachment(file, str(file.relative_to(path))) for file in files_in(path, VIDEO_ENDINGS)]:
            videos += found
        else:
            raise UserError("There is no video in {folder}.", folder=path)
        if not path.exists():
            raise UserError("'{name}' cannot be used: {cause}.", name=path.name, cause=Text("there is no such file"))
    return videos
