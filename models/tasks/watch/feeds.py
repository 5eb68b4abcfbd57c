"""Brings footage to a camera through a helper process, and keeps a stream connected."""

import contextlib
import itertools
import queue
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import UserError
from ...media.decode.live import Poll, segment_start
from ...process import ON_THE_CPU, Helper, HelperError
from .camera import Camera, Pieces
from .options import Source
from .store import Store, StoreError

HANG_SECONDS = 30.0
RECONNECT_PAUSES = (0.5, 5.0)
LIVE_PATIENCE = 10.0
INDEXED_BUFFER = 600.0  # a shorter buffer is gone before anyone searches it


@dataclass
class Context:
    """What the feeds of one watch share."""

    stopped: threading.Event
    spawn: Callable[..., None]
    make_camera: Callable[[str, Store, Pieces, float], Camera]
    index: Callable[[str, Path, list[float] | None], None]  # takes a camera, a finished file, and any known changes
    follower_options: tuple[int, bool]
    buffer: float


class Follower:
    """A helper process, which is started again if it crashes or hangs."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.helper: Helper | None = None

    def polls(self, *call: Any) -> Iterator[Poll]:
        try:
            if not self.helper:
                self.helper = Helper("models.media.decode.live", ON_THE_CPU, "Follower")
                self.helper.call("configure", *self._context.follower_options, timeout=HANG_SECONDS)
            yield from self.helper.stream(*call, timeout=HANG_SECONDS, cancelled=self._context.stopped)
        except HelperError:
            self.close()
            raise UserError("its decoder crashed or hung") from None

    def close(self) -> None:
        if helper := self.helper:
            self.helper = None
            helper.close()


class StreamFeed:
    def __init__(self, source: Source, store: Store, context: Context) -> None:
        self.source = source
        self.store = store
        self.folder = store.folder / (re.sub(r"[^\w-]+", "_", source.name)[:40])
        self.folder.mkdir(exist_ok=True)
        self.camera = context.make_camera(source.name, store, self._pieces, LIVE_PATIENCE)
        self.cameras = [self.camera]
        self._context = context
        self._changes: list[float] = []  # in the segments that are not indexed yet
        self._indexed_until = 0.0
        self._first: queue.SimpleQueue[UserError | None] = queue.SimpleQueue()
        if self.camera.time:
            self.camera.go_offline("the watch was not running")
        context.spawn(self._run)

    def wait_until_begun(self) -> None:
        """A camera that has worked before may be away for now. A new one has a wrong address."""
        if (error := self._first.get()) and (self.store.is_new or error.code == "forbidden"):
            raise UserError("The stream '{name}' cannot be watched: {cause}.", name=self.source.name, cause=error)

    def _run(self) -> None:
        context = self._context
        call = ("stream", self.source.url, self.folder, min(max(4, context.buffer / 15), 60), context.buffer)
        pause = RECONNECT_PAUSES[0]
        has_begun = False
        with contextlib.closing(Follower(context)) as follower:
            while not context.stopped.is_set():
                try:
                    for poll in follower.polls(*call):
                        if not has_begun:
                            self._first.put(None)
                            self.store.begin()
                            has_begun = True
                        pause = RECONNECT_PAUSES[0]
                        self.camera.see(poll, is_live=True)
                        self._index_finished(poll)
                except StoreError:
                    raise
                except UserError as error:
                    if not has_begun:
                        self._first.put(error)
                        if self.store.is_new:
                            return
                    self.camera.go_offline(str(error))
                    context.stopped.wait(pause)
                    pause = min(1.5 * pause, RECONNECT_PAUSES[1])

    def _index_finished(self, poll: Poll) -> None:
        if self._context.buffer < INDEXED_BUFFER:
            return
        self._changes += poll.changes
        if not self._indexed_until or poll.time - self._indexed_until > 90:
            begun = self._indexed_until or poll.time - 1
            pieces = [piece for piece in self._pieces("", begun, poll.time) if piece[1] >= begun]
            for (path, start), (_, end) in itertools.pairwise(pieces):
                self._context.index(self.camera.name, path, [at - start for at in self._changes if start <= at < end])
            self._indexed_until = pieces[-1][1] if pieces else begun
            self._changes = [at for at in self._changes if at >= self._indexed_until]

    def _pieces(self, _: str, start: float, end: float) -> list[tuple[Path, float]]:
        found = sorted(((path, segment_start(path)) for path in self.folder.glob("*.mkv")), key=lambda one: one[1])
        first = max((at for _, at in found if at <= start), default=start)
        return [(path, at) for path, at in found if first <= at < end]
