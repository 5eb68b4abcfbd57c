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
from ...media.fit import budget
from ...media.footage.recordings import Recording
from ...media.footage.time_range import select
from ...media.source import Media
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
        return replace(self.media.attachment, start=self.start, end=self.end)


def in_range(
    videos: list[Media], placed: list[Recording], options: ScanOptions
) -> tuple[list[RecordingPart], list[Text]]:
    """Those parts of the files that the time range holds, and the notes on how it was read."""
    selection, parts = select(placed, options.start, options.end), []
    for media, recording, part in zip(videos, placed, selection.parts, strict=True):
        if part:
            end = recording.end - recording.start
            parts.append(RecordingPart(media, recording, part[0] or 0.0, min(part[1] or end, end)))
    return parts, selection.notes


def open_video(manager: Manager, index: int, file: Attachment, cancelled: threading.Event, user: str) -> Media:
    media = manager.loader.open(index, replace(file, start=None, end=None), cancelled, user=user)
    if media.source.kind != "video":
        raise UserError("'{name}' cannot be used: {cause}.", name=file.name, cause=Text("it is not a video"))
    return media


def changes(
    manager: Manager, cache: UserCache, part: RecordingPart, cancelled: threading.Event, report: Callable[[float], None]
) -> list[int]:
    """The frames that differ from what came before. `report` is told how many seconds have been looked through."""
    media = part.media
    span = budget.span(replace(media, attachment=part.attachment))
    key = ("changes", change.VERSION, media.pixels_key, span.start, span.stop)
    if (found := cache.get(*key)) is None:
        found = []
        for reached, frames in manager.loader.stream("changes", media.attachment, (media.source, span), cancelled):
            found += frames
            report(max(0.0, media.source.times[reached] - part.start))
        cache.put(found, *key)
    return [frame for frame in found if media.source.times[frame] < part.end]


def pictures(
    manager: Manager, media: Media, frames: list[int], pixels: int, cancelled: threading.Event
) -> Generator[Image.Image, None, None]:
    """In one pass through the file, decoded only a little ahead of whoever takes them."""
    size = budget.shrink(media.source.width, media.source.height, pixels)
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
