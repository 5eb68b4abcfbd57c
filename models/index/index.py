"""One user's index. A video's part of it is kept by its content and by the index model, and is made in pieces."""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from ..conversation import Progress
from ..errors import UserError
from ..media.changes import find_changes
from ..media.decode import change
from ..media.frames import pictures
from ..media.loader import MediaLoader, Report
from ..media.selection import span, span_seconds
from ..media.source import Media, View, shrink
from ..media.versions import OpenedFile, Status
from ..media.windows import Divider
from ..utils.cache import UserCache
from .catalogue import Catalogue, Key, may_exist
from .embedder import Embedded, Embedder
from .vectors import PLACE, Array, Moments

VERSION = 1  # of the choice of moments, and of their format
PIXELS = 512 * 512  # of a frame, before the model's processor shrinks it further
BATCH, PIECE = 8, 32  # pictures that are embedded at once, and that are stored at once
WINDOW_SECONDS, WINDOW_FRAMES = 30, 20  # as in a scan, so that both look at the same frames


class IndexModelError(UserError):
    """The fault is the index model's, and no file's."""


@dataclass
class Index:
    embedder: Embedder
    loader: MediaLoader
    cache: UserCache
    cancelled: threading.Event
    report: Report
    fingerprint: str = ""  # of the model, once it has answered
    scale: float = 1.0
    is_bulk: bool = False  # whether its pictures are many, and so are worth a card

    def embed(self, items: Sequence[str] | Sequence[Image.Image]) -> Array:
        try:
            batches = (items[at : at + BATCH] for at in range(0, len(items), BATCH))
            return np.concatenate([self._checked(batch).vectors for batch in batches])
        except UserError as error:
            raise IndexModelError(error.text, error.code) from None

    def _checked(self, items: Sequence[str] | Sequence[Image.Image]) -> Embedded:
        embedder = self.embedder.on_a_card() if self.is_bulk else self.embedder
        found = embedder.embed(items, self.loader.settings, self.cache.user, self.cancelled, self.report)
        if self.fingerprint not in ("", found.fingerprint):
            raise UserError("The index model was changed meanwhile. Start again.", "unavailable")
        self.fingerprint, self.scale = found.fingerprint, found.scale
        return found

    def embed_picture(self, media: Media) -> Array:
        return self.embed([self._picture(media)])[0]

    def _picture(self, media: Media) -> Image.Image:
        size = shrink(media.source.width, media.source.height, PIXELS)
        [picture] = self.loader.frames(View(media, "image", *size, 0, ()), self.cancelled)
        return picture

    def embed_known(self, texts: Sequence[str]) -> Moments:
        """Embeds texts of our own, whose vectors all users share."""
        shared = self.cache.cache.of("")
        if (found := Moments.from_bytes(shared.get_bytes(*(key := self._key("texts", *texts))))) is None:
            found = Moments.of(np.zeros(len(texts), PLACE), self.embed(texts))
            shared.put_bytes(found.to_bytes(), *key)
        return found

    def _key(self, *what: object) -> tuple[object, ...]:
        assert self.fingerprint, "the query is embedded first"
        return "index", VERSION, change.VERSION, self.fingerprint, *what

    def stored(self, pixels_key: str) -> Moments | None:
        """Gives the stored moments of a whole video, which need not be opened for this."""
        return self.all_stored([pixels_key])[pixels_key]

    def all_stored(self, pixels_keys: Sequence[str]) -> dict[str, Moments | None]:
        found = self.cache.get_each([self._key(one) for one in pixels_keys])
        return dict(zip(pixels_keys, map(Moments.from_bytes, found), strict=True))

    def record(self, videos: Iterable[Media]) -> None:
        """Notes where whole videos are now."""
        catalogue = Catalogue.of(self.cache)
        for media in videos:
            self._record_entry(catalogue, media, self._key(media.pixels_key))
        catalogue.save()

    def drop_gone(self, known: Mapping[str, Status | None], searched: Sequence[Media] = ()) -> None:
        """Deletes the entries of files that were deleted or overwritten. `known` has statuses that were just read."""
        gone = Catalogue.of(self.cache).remove_gone(known, self.cancelled, spares=False)
        for key in [*gone, *map(self._key, self._gone_from_earlier_list(searched))]:
            self.cache.drop_bytes(*key)
            self._drop_pieces(key)

    def _gone_from_earlier_list(self, searched: Sequence[Media]) -> list[str]:
        """Version 0.1.0 kept only a list of paths. A video leaves it by being searched, or gone."""
        before: dict[str, list[str]] = self.cache.get("indexed videos") or {}
        if not before or not searched:
            return []
        digests = {os.path.abspath(media.attachment.path): media.digest.split()[0] for media in searched}
        keys = {media.pixels_key for media in searched}

        def may_hold(path: str, key: str) -> bool:
            return digests[path] == key.split()[0] if path in digests else may_exist(path)

        left = {key: paths for key, paths in before.items() if key not in keys}
        kept = {key: paths for key, paths in left.items() if any(may_hold(path, key) for path in paths)}
        if kept != before:
            self.cache.put(kept, "indexed videos")
        return [key for key in left if key not in kept]

    @staticmethod
    def _record_entry(catalogue: Catalogue, media: Media, key: Key) -> None:
        """An upload needs no record, since its entries go with its conversation."""
        file = media.attachment
        if isinstance(file, OpenedFile) and not file.is_fixed:
            catalogue.add(os.path.abspath(file.path), file.version, [key])

    def _begin_entry(self, media: Media, key: Key) -> None:
        self._record_entry(catalogue := Catalogue.of(self.cache), media, key)
        catalogue.save()

    def add_still(self, media: Media, like: Moments) -> Moments:
        """Indexes a video in which nothing changes by the last moment of the one before it, with no decoding."""
        middle = len(media.source.times) // 2
        places = np.array([(middle, media.source.times[middle], 0, media.source.duration)], PLACE)
        moments = Moments(places, like.codes[-1:], like.scales[-1:])
        self._begin_entry(media, key := self._key(media.pixels_key))
        self.cache.put_bytes(moments.to_bytes(), *key)
        return moments

    def of_video(self, media: Media) -> Moments:
        """Gives a video's moments, which cover the selected range, and may cover more."""
        if found := self.stored(media.pixels_key):
            return found
        frames, times = span(media), media.source.times
        part = (frames.start, frames.stop) if len(frames) < len(times) else ()
        key = self._key(media.pixels_key, *part)
        self._begin_entry(media, key)
        if found := Moments.from_bytes(self.cache.get_bytes(*key)):
            return found
        start, seconds = times[frames.start], span_seconds(media)

        self._report_change(seconds, 0)
        changed = self.changes_in(media)
        segments = Divider(times, WINDOW_SECONDS, WINDOW_FRAMES, shows_endings=True).divide(
            changed, start, start + seconds
        )
        samples = [sample for segment in segments for sample in segment.samples]
        places = np.array([(one.frame, times[one.frame], one.start, one.end) for one in samples], PLACE)
        return self._build(key, places, lambda wanted: pictures(self.loader, media, wanted, PIXELS, self.cancelled))

    def changes_in(self, media: Media) -> list[int]:
        report = functools.partial(self._report_change, span_seconds(media))
        return find_changes(self.loader, self.cache, media, self.cancelled, report)

    def _report_change(self, seconds: float, done: float) -> None:
        self.report(Progress("change", int(done), int(seconds) + 1))

    def of_pages(self, pages: Sequence[Media]) -> Moments:
        """Each page's `frame` is its place among these."""
        key = self._key(*(page.pixels_key for page in pages))
        self._begin_entry(pages[0], key)
        places = np.array([(number, 0, 0, 0) for number in range(len(pages))], PLACE)
        found = Moments.from_bytes(self.cache.get_bytes(*key))
        return found or self._build(key, places, lambda wanted: (self._picture(pages[number]) for number in wanted))

    def _build(
        self, key: tuple[object, ...], places: Array, read: Callable[[list[int]], Generator[Image.Image, None, None]]
    ) -> Moments:
        """Pieces that an earlier run has stored are kept. Once all are there, they become one entry."""
        starts = range(0, len(places), PIECE)
        pieces = {at: found for at in starts if (found := Moments.from_bytes(self.cache.get_bytes(*key, "piece", at)))}
        missing = [at for at in starts if at not in pieces]
        done = sum(len(piece.places) for piece in pieces.values())
        with contextlib.closing(read([int(n) for at in missing for n in places["frame"][at : at + PIECE]])) as shown:
            for at in missing:
                own, vectors = places[at : at + PIECE], []
                for first in range(0, len(own), BATCH):
                    self.report(Progress("index", done + first, len(places)))
                    vectors.append(self.embed(list(itertools.islice(shown, min(BATCH, len(own) - first)))))
                pieces[at], done = Moments.of(own, np.concatenate(vectors)), done + len(own)
                if done < len(places):
                    self.cache.put_bytes(pieces[at].to_bytes(), *key, "piece", at)
        self.cache.put_bytes((whole := Moments.joined([pieces[at] for at in starts])).to_bytes(), *key)
        self._drop_pieces(key)
        return whole

    def _drop_pieces(self, key: Key) -> None:
        at = 0
        while self.cache.drop_bytes(*key, "piece", at):
            at += PIECE
