"""Adds each file that a watch has finished to the index, by the changes that were found in it as it was recorded."""

import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ...conversation import Attachment
from ...errors import UserError
from ...index.index import IndexModelError
from ...index.vectors import Moments
from ...media.changes import store_changes
from ...notes import Note
from ...serving.manager import Manager
from ..listing import status_of
from ..opening import Opener

TIDY_SECONDS = 600.0  # between two looks for the files that a recorder has deleted


class Indexing:
    def __init__(self, manager: Manager, stopped: threading.Event, warn: Callable[[Note], None]) -> None:
        self._manager = manager
        self._stopped = stopped
        self._warn = warn
        self._index = manager.media.index(manager.cache.of(""), stopped, lambda _: None)
        self._index.is_bulk = True
        self._finished: queue.SimpleQueue[tuple[str, Path, list[float] | None]] = queue.SimpleQueue()
        self._stills: dict[str, Moments] = {}  # each camera's last file, if nothing changed in it

    def add(self, camera: str, path: Path, changes: list[float] | None) -> None:
        """`changes` are in the file's own seconds, and are None unless all of it was watched."""
        self._finished.put((camera, path, changes))

    def run(self) -> None:
        tidy_at = 0.0
        while not self._stopped.is_set():
            try:
                self._add(*self._finished.get(timeout=0.5))
            except IndexModelError as error:
                self._warn(Note("New footage is not being indexed. {cause}", "no_index", cause=error))
            except (queue.Empty, UserError):  # a file may have been deleted or rewritten meanwhile
                continue
            if self._finished.empty() and time.monotonic() > tidy_at:
                self._index.drop_gone({})
                tidy_at = time.monotonic() + TIDY_SECONDS

    def _add(self, camera: str, path: Path, changes: list[float] | None) -> None:
        """A still file after a still one costs neither decoding nor the index model."""
        index = self._index
        index.cache = self._manager.cache.of("").lasting()
        opener = Opener(self._manager.loader, index.cache, self._stopped)
        opener.catalogue.refresh()
        before = self._stills.pop(camera, None)
        if (record := opener.catalogue.find(str(path), status_of(path))) and record.keys:
            return
        media = opener.whole(opener.outline(0, Attachment(path, path.name)))
        if changes is not None:
            store_changes(index.cache, media, changes)
        if not index.fingerprint:
            index.embed(["a"])  # which tells the model's fingerprint
        moments = index.add_still(media, before) if before and changes == [] else index.of_video(media)
        index.record([media])
        if changes == []:
            self._stills[camera] = moments
