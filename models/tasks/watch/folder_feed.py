"""Follows a recorder's folder: finds its new and growing files, and brings each to its camera."""

import contextlib
import math
import os
import time
import zlib
from datetime import datetime
from pathlib import Path
from typing import Any

from ...conversation import Attachment
from ...errors import UserError
from ...media.footage.cameras import Paths, Placed, name_when_alone
from ...media.footage.overlaps import grouped
from ...utils.time_of_day import from_iso, has_date, nearest
from ..inputs import is_our_clip
from ..listing import Listing, Statuses, status_of
from .camera import Camera
from .feeds import Context, Follower
from .options import Source
from .store import Store, StoreError

FILE_PATIENCE = 60.0
LIST_SECONDS, RELIST_SECONDS = 0.5, 600.0  # between two looks for new files, and for old ones that were rewritten
UNREADABLE_SECONDS = 30.0  # for which a file that cannot be read may still be being written
LEAST_SILENCE = 30.0  # of a recorder that is then taken to have stopped, or twice its last file if that is longer
SETTLED_SECONDS = 5.0  # for which a file has not grown before it is indexed
NAMES_COMPARED = 500


class FolderFeed:
    """The files that are there at the first start are passed over, except that each camera's newest may grow."""

    def __init__(self, source: Source, store: Store, context: Context) -> None:
        assert source.folder
        self.source = source
        self.store = store
        self.folder = source.folder
        self._context = context
        self._listing = Listing(str(source.folder))
        self._recorders: dict[str, Recorder] = {}
        self._recent: dict[str, str] = {}  # the latest paths, by which cameras are told apart, each with its camera
        found = self._listing.read()
        if str(self.folder) in found:
            raise UserError("'{name}' cannot be read.", name=self.folder)
        known = {os.fsdecode(path): status for path, status in store.run("SELECT path, status FROM files")}
        old = {path: status for path, status in found.items() if store.is_new or known.get(path) == _key(status)}
        if store.is_new:
            with store.transaction() as database:
                rows = ((os.fsencode(path), _key(status)) for path, status in old.items())
                database.executemany("REPLACE INTO files (path, status) VALUES (?, ?)", rows)
            store.begin()
        latest = {camera: (path, start) for path, camera, start in self._place(old, NAMES_COMPARED)}
        for camera, (path, start) in latest.items():
            self._recorder(camera).add(path, start, is_old=True)
        self._take({path: status for path, status in found.items() if path not in old})
        for camera, path in store.run("SELECT camera, path FROM files WHERE seconds > 0 ORDER BY start DESC LIMIT 100"):
            context.index(camera, Path(os.fsdecode(path)), None)  # in case a kill came before that
        context.spawn(self._run)

    @property
    def cameras(self) -> list[Camera]:
        return [recorder.camera for recorder in list(self._recorders.values())]

    def wait_until_begun(self) -> None:
        pass

    def _run(self) -> None:
        relist_at = time.monotonic() + RELIST_SECONDS
        while not self._context.stopped.wait(LIST_SECONDS):
            is_thorough = time.monotonic() > relist_at
            found = self._listing.read() if is_thorough else self._listing.news()
            if str(self.folder) in found:
                for camera in self.cameras or [self._recorder(self.source.name).camera]:
                    camera.go_offline("its folder cannot be read")
                continue
            known = "SELECT 1 FROM files WHERE path = ? AND status = ?"
            self._take(
                {path: one for path, one in found.items() if not self.store.run(known, os.fsencode(path), _key(one))}
            )
            if is_thorough:
                relist_at = time.monotonic() + RELIST_SECONDS
                for (path,) in self.store.run("SELECT path FROM files") if found else ():
                    if os.fsdecode(path) not in found:
                        self.store.run("DELETE FROM files WHERE path = ?", path)
            for name, recorder in self._recorders.items():
                if recorder.is_silent and name in self._recent.values():
                    recorder.camera.go_offline("its recorder has written nothing new")

    def _take(self, found: Statuses) -> None:
        """A file that was renamed is known by its status, and keeps its row."""
        for path, status in found.items():
            for (earlier,) in self.store.run("SELECT path FROM files WHERE status = ?", _key(status)) if status else ():
                if not self._listing.has(os.fsdecode(earlier)):
                    self.store.run("UPDATE OR REPLACE files SET path = ? WHERE path = ?", os.fsencode(path), earlier)
        new = {path: status for path, status in found.items() if not is_our_clip(Path(path))}
        for path, camera, start in self._place(new, len(new)):
            self._recorder(camera).add(path, start)

    def _place(self, found: Statuses, most: int) -> list[tuple[str, str, float | None]]:
        """Gives the latest files in the order of recording, each with its camera and any start that its name tells."""
        written = {path: status.modified / 1e9 for path, status in found.items() if status and status.size}
        paths = sorted(written, key=lambda path: (written[path], path))[-most:]
        if not paths:
            return []
        files = [Attachment(Path(path), os.path.basename(path)) for path in dict.fromkeys([*self._recent, *paths])]
        placed = []
        for one in Paths(list(enumerate(files))).arrange(may_reorder=False)[0]:
            path = str(one.file.path)
            self._recent[path] = camera = self._name(one)
            if path in written:
                moment = from_iso(one.clock) if one.clock else None
                if moment and not has_date(moment):
                    moment = nearest(moment, datetime.fromtimestamp(written[path]))
                placed.append((path, camera, moment.timestamp() if moment else None))
        by_camera = grouped(self._recent, self._recent.__getitem__)
        self._recent = {path: camera for camera, own in by_camera.items() for path in own[-20:]}
        return sorted(placed, key=lambda one: one[2] or written[one[0]])

    def _name(self, one: Placed) -> str:
        """A camera that is alone so far gets the name that it will have among others."""
        camera = one.camera or name_when_alone(os.path.relpath(one.file.path, self.folder))
        name = "/".join(filter(None, [self.source.name if self.source.is_named or not camera else "", camera]))
        return os.fsencode(name).decode(errors="replace")

    def _recorder(self, name: str) -> "Recorder":
        if name not in self._recorders:
            camera = self._context.make_camera(name, self.store, self._pieces, FILE_PATIENCE)
            self._recorders[name] = Recorder(camera, self._context)
        return self._recorders[name]

    def _pieces(self, camera: str, start: float, end: float) -> list[tuple[Path, float]]:
        within = (
            "SELECT path, start FROM files WHERE camera = ? AND start < ? AND start + seconds + 5 > ? ORDER BY start"
        )
        return [(Path(os.fsdecode(path)), at) for path, at in self.store.run(within, camera, end, start)]


class Recorder:
    """Takes one camera's files in turn."""

    def __init__(self, camera: Camera, context: Context) -> None:
        self.camera = camera
        self._context = context
        self._store = camera.store
        self._follower = Follower(context)
        self._waiting: dict[str, tuple[float | None, bool]] = {}
        self._reading = ""
        self._unreadable: dict[str, tuple[float, float, str]] = {}  # since when, its start, and why
        self._unindexed: dict[str, list[float] | None] = {}  # each file's changes, if it was watched from its start
        self._silence = LEAST_SILENCE
        self._added_at = self._followed_at = time.monotonic()
        context.spawn(self._run)

    @property
    def is_silent(self) -> bool:
        since = max(self._added_at, self.camera.polled_at)
        return not self._waiting and not self._reading and time.monotonic() - since > self._silence

    def add(self, path: str, start: float | None, is_old: bool = False) -> None:
        """An old file only shows the scene, unless it grows."""
        self._added_at = time.monotonic()
        self._waiting.setdefault(path, (start, is_old))
        if path != self._reading and (helper := self._follower.helper):
            helper.tell("move_on")

    def _run(self) -> None:
        with contextlib.closing(self._follower):
            while not self._context.stopped.wait(0 if self._waiting else 0.1):
                for path in list(self._waiting)[:1]:
                    self._reading = path
                    self._follow(path, *self._waiting.pop(path))
                    self._reading = ""
                for path in [path for path in self._unindexed if path not in self._waiting]:
                    if (
                        path != next(reversed(self._unindexed))
                        or time.monotonic() - self._followed_at > SETTLED_SECONDS
                    ):
                        self._context.index(self.camera.name, Path(path), self._unindexed.pop(path))
                for path, (since, start, cause) in list(self._unreadable.items()):
                    if time.monotonic() - since > UNREADABLE_SECONDS:
                        del self._unreadable[path]
                        self._give_up(path, start, cause)

    def _follow(self, path: str, named_start: float | None, is_old: bool) -> None:
        camera, key = self.camera, os.fsencode(path)
        if not (status := status_of(path)):
            return
        mark = _mark(path)
        rows = self._store.run("SELECT * FROM files WHERE path = ?", key)
        known = rows[0] if rows and rows[0]["start"] is not None and rows[0]["mark"] in (mark, None) else None
        if rows and rows[0]["status"] == _key(status) and not is_old:  # it was only renamed
            self._context.index(camera.name, Path(path), None)
            return
        after = known["seconds"] if known else math.inf if is_old else -1.0
        start = known["start"] if known else named_start
        self._unreadable.pop(path, None)
        changes = self._unindexed.pop(path, None) if known else None if is_old else []
        try:
            if start is None:  # the file ends when it was last written
                [length] = self._follower.polls("length", Path(path))
                start = status.modified / 1e9 - length.time
            if not known and not is_old and camera.time and start - camera.time > LEAST_SILENCE / 2:
                self._silence = math.inf  # a recorder that leaves gaps records only on motion
            elif not known:
                self._silence = LEAST_SILENCE
            self._store.run(
                "REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?)",
                key,
                _key(status) if is_old else None,
                camera.name,
                start,
                max(0, after) if known else 0,
                mark,
            )
            for poll in self._follower.polls("file", Path(path), start, after, bool(self._waiting)):
                if poll.time > start + after + 0.5 or poll.picture or not (known or is_old):
                    camera.see(poll, is_live=False)
                camera.preview = poll.preview or camera.preview
                seconds = min(poll.time, camera.accounted_until if camera.has_untold_gap else math.inf) - start
                self._store.run("UPDATE files SET seconds = ? WHERE path = ?", max(0, seconds), key)
                self._silence = max(self._silence, 2 * (poll.time - start) + LEAST_SILENCE / 2)
                if changes is not None:
                    changes += [at - start for at in poll.changes]
        except StoreError:
            raise
        except UserError as error:
            if not is_old:
                self._unreadable[path] = time.monotonic(), start or status.modified / 1e9, str(error)
            return
        camera.check(is_last=True)  # since a file that is done is not watched again after a kill
        self._store.run("UPDATE files SET status = ? WHERE path = ?", _key(status), key)
        if not is_old:
            self._unindexed[path] = changes
            self._followed_at = time.monotonic()
        if not is_old and (known or status_of(path) != status) and self._silence < math.inf:
            self._silence = LEAST_SILENCE  # since this recorder's files grow as it records

    def _give_up(self, path: str, start: float, cause: str) -> None:
        if status := status_of(path):
            name = os.fsencode(os.path.basename(path)).decode(errors="replace")
            self.camera.skip(
                start, min(max(start, status.modified / 1e9), start + 3600), f"'{name}' cannot be read: {cause}."
            )
            self.camera.check(is_last=True)
            self._store.run("REPLACE INTO files (path, status) VALUES (?, ?)", os.fsencode(path), _key(status))


def _key(status: Any) -> str:
    """It stays the same when a file is renamed, or its disk is mounted again."""
    return f"{status.size} {status.modified}" if status else ""


def _mark(path: str) -> int | None:
    """Tells a file that has grown from another of the same name. A recorder may correct a header at the end."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(4096)
        return zlib.crc32(data) if len(data := file.read(4096)) == 4096 else None
    return None
