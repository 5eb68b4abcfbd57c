"""Runs a watch: its feeds, its notifications, its clips and its additions to the index, each in threads of its own."""

import contextlib
import functools
import hashlib
import json
import logging
import shutil
import threading
import time
from collections.abc import Callable, Generator
from pathlib import Path

from ...errors import UserError, unavailable
from ...media import frames
from ...notes import Note
from ...serving.manager import Manager
from ...settings import WATCH, Generation
from ...utils.scratch import Scratch
from ...utils.slots import CancelledError
from ..clips import PAD_SECONDS, ClipOptions
from .camera import Camera, Pieces, clock_at
from .event_clips import EventClips
from .feeds import LIVE_PATIENCE, Context, StreamFeed
from .folder_feed import FolderFeed
from .indexing import Indexing
from .lookout import Lookout
from .notifier import Notifier
from .options import Event, WatchOptions
from .store import Store

READER = "reader"  # the target that `events` delivers to
TICK = 0.2
TIDY_SECONDS = 5.0
log = logging.getLogger("shardchat")


class Watch:
    def __init__(
        self,
        manager: Manager,
        options: WatchOptions,
        generation: Generation,
        warn: Callable[[Note], None],
        is_shown: bool = False,
    ) -> None:
        """One that `is_shown` in the page keeps pictures, and outwaits a model that fails to load."""
        self._sources = options.sources()
        self.options = options.replace(clips=ClipOptions(clips=options.clips).prepared().clips)
        self.feeds: list[StreamFeed | FolderFeed] = []
        self.failure: UserError | None = None
        self._manager = manager
        self._is_shown = is_shown
        self._said: set[str] = set()
        self._say = warn
        self._stopped = threading.Event()
        self._threads: list[threading.Thread] = []
        self._closing = contextlib.ExitStack()
        self.clips = EventClips(manager.loader, self._stopped, warn)
        self._indexing = Indexing(manager, self._stopped, self._warn)
        self._notifiers = [Notifier(url, number, warn) for number, url in enumerate(dict.fromkeys(options.notify), 1)]
        self._lookout = Lookout(manager, options.things, generation, self._stopped, self._warn)
        shown = (generation.max_pixels or frames.PIXELS, is_shown)
        self._context = Context(
            self._stopped, self._spawn, self._make_camera, self._indexing.add, shown, options.buffer
        )

    @property
    def cameras(self) -> list[Camera]:
        return [camera for feed in self.feeds for camera in feed.cameras]

    def start(self) -> None:
        """Returns once every source is being watched, and raises whatever is wrong with one."""
        cache = self._manager.cache
        root = cache.folder.parent / WATCH if cache.folder else self._closing.enter_context(Scratch())
        targets = [READER, *(notifier.target for notifier in self._notifiers)]
        try:
            for source in self._sources:
                key = hashlib.sha256(json.dumps([source.identity, sorted(self.options.things)]).encode()).hexdigest()
                store = self._closing.enter_context(contextlib.closing(Store(root / key[:16], source.name, targets)))
                self._account_for_a_kill(store)
                self.feeds.append((FolderFeed if source.folder else StreamFeed)(source, store, self._context))
            for feed in self.feeds:
                feed.wait_until_begun()
            if not self._is_shown:
                self._lookout.prepare()
        except BaseException:
            self.close()
            raise
        for notifier in self._notifiers:
            self._repeat(TICK, functools.partial(notifier.send_due, [feed.store for feed in self.feeds], self._stopped))
        self._repeat(TICK, lambda: self.clips.write_due(self.cameras))
        self._repeat(1.0, self._check_cameras)
        self._repeat(TIDY_SECONDS, lambda: self._tidy(root))
        self._spawn(self._indexing.run)
        if self._is_shown:
            self._spawn(self._prepare_quietly)

    def events(self) -> Generator[Event, None, None]:
        """Gives each event once, a match as soon as its clip has a first version."""
        waiting = "SELECT * FROM deliveries JOIN events USING (id) WHERE target = ? ORDER BY id LIMIT 1"
        while not self._stopped.wait(TICK):
            for store in [feed.store for feed in self.feeds]:
                while not self._stopped.is_set() and (rows := store.run(waiting, READER)) and rows[0]["clip_stage"]:
                    store.run("DELETE FROM deliveries WHERE id = ? AND target = ?", rows[0]["id"], READER)
                    yield Event.model_validate_json(rows[0]["event"])
        if self.failure:
            raise self.failure

    def close(self) -> None:
        self._stopped.set()
        deadline = time.monotonic() + 5  # a notification may hang for longer
        for thread in list(self._threads):
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))
        self._closing.close()

    def _make_camera(self, name: str, store: Store, pieces: Pieces, patience: float) -> Camera:
        """The page plays a stream's events after its buffer has moved on, so it needs their clips."""
        options = self.options
        if self._is_shown and not options.clips and patience == LIVE_PATIENCE:
            options = options.replace(clips=ClipOptions(clips=store.folder / "clips").prepared().clips)
        return Camera(name, store, self._lookout, options, pieces, patience)

    def _spawn(self, work: Callable[[], object]) -> None:
        def run() -> None:
            try:
                work()
            except CancelledError:
                pass
            except Exception as error:  # a watch that went on without one of its threads would be silent
                if not self._stopped.is_set():
                    if not isinstance(error, UserError):
                        log.exception("The watch failed")
                    self.failure = unavailable(error)
                    self._stopped.set()

        self._threads.append(thread := threading.Thread(target=run, daemon=True))
        thread.start()

    def _repeat(self, seconds: float, work: Callable[[], object]) -> None:
        def run() -> None:
            while not self._stopped.wait(seconds):
                work()

        self._spawn(run)

    def _warn(self, note: Note) -> None:
        if note not in self._said and len(self._said) < 100:
            self._said.add(note)
            self._say(note)

    def _check_cameras(self) -> None:
        for camera in self.cameras:
            camera.check()

    def _prepare_quietly(self) -> None:
        with contextlib.suppress(UserError):  # the server says why, and each frame tries again
            self._lookout.prepare()

    def _account_for_a_kill(self, store: Store) -> None:
        """A notification that was under way may have arrived, so it is not sent again. Its time is told as a gap."""
        for row in store.run("SELECT DISTINCT start, event FROM deliveries JOIN events USING (id) WHERE is_under_way"):
            lost = Event.model_validate_json(row["event"])
            if lost.event == "match":
                text = "The watch ended while it was telling of this moment, which may not have arrived."
                start, end = row["start"] - PAD_SECONDS, row["start"] + PAD_SECONDS
                gap = Event(event="behind", camera=lost.camera, clock=clock_at(start), until=clock_at(end), text=text)
                store.tell(gap, start, end)
        store.run("DELETE FROM deliveries WHERE is_under_way AND id IN (SELECT id FROM events WHERE kind = 'match')")
        store.run("UPDATE deliveries SET is_under_way = 0")

    def _tidy(self, root: Path) -> None:
        """Also removes what watches that no longer run have left."""
        before = time.time() - self._manager.cache.kept_seconds
        for feed in self.feeds:
            feed.store.forget(before, keeps_pictures=self._is_shown)
        for folder in set(root.glob("[0-9a-f]" * 16)) - {feed.store.folder for feed in self.feeds}:
            with contextlib.suppress(OSError, ValueError):
                if max(path.stat().st_mtime for path in folder.iterdir()) < before:
                    shutil.rmtree(folder)
