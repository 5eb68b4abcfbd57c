"""Remembers what each video holds, so that a month of indexed footage is searched without opening any of it."""

from array import array
from dataclasses import replace

from ...conversation import Attachment
from ...media.loader import MediaLoader
from ...media.selection import select
from ...media.source import Media, Source
from ...media.versions import OpenedFile, Status, Version
from ...utils.cache import UserCache
from ..footage import Opener

FACTS = ("width", "height", "reader", "duration", "cut_off", "breaks", "created", "track")


def remembering(open_video: Opener, loader: MediaLoader, cache: UserCache) -> Opener:
    """A video that it gives may lack the times of its frames. To read frames, open its attachment again."""

    def recall(index: int, file: Attachment) -> Media:
        status = _status(file)  # first, so that it is never newer than what is recalled
        key = ("video", FACTS, loader.identify(file), loader.settings.max_duration)
        if status is None or (known := cache.get(*key)) is None:
            whole = (media := open_video(index, file)).source.original
            cache.put([media.digest, {name: getattr(whole, name) for name in FACTS}, whole.other_tracks], *key)
            return media
        digest, facts, other_tracks = known
        source = replace(Source(**facts), times=array("d", [0.0]), other_tracks=tuple(other_tracks))
        opened = OpenedFile.of(file.select(time=None), Version(digest.split()[0], status.size, status))
        return select(Media(index, opened, digest, source), lambda _: ())

    return recall


def _status(file: Attachment) -> Status | None:
    try:
        return Status.of(file.path)
    except OSError:  # whoever opens it says why
        return None
