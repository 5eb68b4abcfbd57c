"""Opens a task's videos through the catalogue, so that a month of footage is laid out without reading any of it."""

import base64
import os
import threading
import zlib
from array import array
from dataclasses import replace
from typing import Any

from ..conversation import Attachment
from ..errors import UserError
from ..index.catalogue import Catalogue
from ..media.loader import MediaLoader
from ..media.selection import select
from ..media.source import Media, Source
from ..media.versions import OpenedFile, Status, Version
from ..notes import Text
from ..utils.cache import UserCache
from .inputs import is_our_clip
from .listing import Statuses, status_of

FACTS = ("width", "height", "reader", "duration", "cut_off", "breaks", "created", "track")
FRAMES_VERSION = 1
ONE_FRAME = array("d", [0.0])


class Opener:
    def __init__(
        self, loader: MediaLoader, cache: UserCache, cancelled: threading.Event, statuses: Statuses | None = None
    ) -> None:
        """`statuses` are those that a listing has just read."""
        self.catalogue = Catalogue.of(cache)
        self.statuses = statuses or {}
        self._loader = loader
        self._cache = cache
        self._cancelled = cancelled

    def is_catalogued(self, file: Attachment) -> bool:
        path = os.path.abspath(file.path)
        return bool(self.catalogue.find(path, self.statuses.get(path) or status_of(path)))

    def outline(self, index: int, file: Attachment) -> Media:
        """Gives a video that may lack the times of its frames. `whole` adds those."""
        path = os.path.abspath(file.path)
        status = self.statuses.get(path) or status_of(path)  # first, so that it is never newer than what is recalled
        track = f"track {file.selection.track}"
        if status and (known := self._recall(file, path, status, track)):
            version, facts = known
            source = Source(**dict(zip(FACTS, facts, strict=False)), times=ONE_FRAME, other_tracks=tuple(facts[-1]))
            if self._is_within_limits(source, status):
                return self._selected(index, file, version, source)
        media = self._read(index, file)
        if isinstance(opened := media.attachment, OpenedFile) and not opened.is_fixed:
            whole = media.source.original
            facts = [*(getattr(whole, name) for name in FACTS), whole.other_tracks]
            self.catalogue.add(path, opened.version, is_clip=is_our_clip(file.path), **{track: facts})
        return media

    def whole(self, media: Media, keeps: bool = False) -> Media:
        """Gives a video with the times of its frames. With `keeps`, those are stored for the next time."""
        file = media.attachment
        key = ("frames", FRAMES_VERSION, media.digest)
        stored = self._cache.get(*key)
        if media.source.times is ONE_FRAME and stored and isinstance(file, OpenedFile):
            times, entries, origin, pauses, is_srgb = stored
            source = replace(media.source.original, times=_unpacked("d", times), entries=_unpacked("q", entries))
            source = replace(source, origin=origin, pauses=tuple(pauses), is_srgb=is_srgb)
            return self._selected(media.index, file, file.version, source, is_probed=True)
        if media.source.times is ONE_FRAME:
            media = self._read(media.index, file)
        if keeps and not stored and isinstance(opened := media.attachment, OpenedFile) and not opened.is_fixed:
            source = media.source.original
            facts = [source.origin, source.pauses, source.is_srgb]
            self._cache.put([_packed(source.times), _packed(source.entries), *facts], *key[:2], media.digest)
        return media

    def _read(self, index: int, file: Attachment) -> Media:
        media = self._loader.open(index, file.select(time=None), self._cancelled, user=self._cache.user)
        if media.source.kind != "video":
            raise UserError("'{name}' cannot be used: {cause}.", name=file.name, cause=Text("it is not a video"))
        return media

    def _recall(self, file: Attachment, path: str, status: Status, track: str) -> tuple[Version, list[Any]] | None:
        if (record := self.catalogue.find(path, status)) and track in record.facts:
            return replace(record.version), record.facts[track]
        # Version 0.1.0 had no catalogue, and kept the same for each file that it had searched.
        if stored := self._cache.get("video", FACTS, self._loader.identify(file), self._loader.settings.max_duration):
            digest, named, other_tracks = stored
            version = Version(digest.split()[0], status.size, status)
            facts = [*(named[name] for name in FACTS), other_tracks]
            self.catalogue.add(path, version, **{track: facts})
            return version, facts
        return None

    def _is_within_limits(self, source: Source, status: Status) -> bool:
        settings = self._loader.settings
        is_too_large = status.size > settings.max_upload and settings.is_given("max_upload")
        return source.duration <= settings.max_duration and not is_too_large

    @staticmethod
    def _selected(index: int, file: Attachment, version: Version, source: Source, is_probed: bool = False) -> Media:
        chosen = file if file.selection.time is None else file.select(time=None)
        opened = OpenedFile.of(chosen, version, source if is_probed else None)
        digest = version.digest if source.track is None else f"{version.digest} track {source.track}"
        return select(Media(index, opened, digest, source), lambda _: ())


def _packed(numbers: "array[Any]") -> str:
    return base64.b64encode(zlib.compress(numbers.tobytes())).decode()


def _unpacked(kind: str, text: str) -> "array[Any]":
    return array(kind, zlib.decompress(base64.b64decode(text)))
