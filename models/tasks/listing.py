"""Lists the videos in a folder quickly, also where a recorder has put hundreds of thousands there."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ..media.kinds import VIDEO_ENDINGS, kind_of
from ..media.versions import Status
from .inputs import is_hidden

Statuses = dict[str, Status | None]  # by path. One that cannot be read has none, and whoever opens it says why
GROWING_SECONDS = 600  # for which a file that was written is taken to be still open
SETTLED_SECONDS = 3  # after which a folder's time of change can be relied on, also where it counts in two seconds


@dataclass
class Entries:
    """What one folder holds."""

    changed: int | None = None  # its time of change, if that has settled
    videos: Statuses = field(default_factory=dict)
    growing: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    others: dict[str, bool] = field(default_factory=dict)  # whether each is worth a note, which a text is not


class Listing:
    def __init__(self, root: str, allows: Callable[[Path], bool] = lambda _: True) -> None:
        """`allows` is asked about each link and each folder."""
        self.root = root
        self._allows = allows
        self._folders: dict[str, Entries] = {}

    @property
    def passed_over(self) -> list[Path]:
        return [Path(path) for one in self._folders.values() for path in sorted(one.others) if one.others[path]]

    def read(self) -> Statuses:
        """Gives every video, with its status as it is now."""
        self._folders = {}
        return self.news()

    def news(self) -> Statuses:
        """Gives the videos that are new or have changed since the last call. An old file is taken not to change."""
        found: Statuses = {}
        before, self._folders = self._folders, {}
        waiting = [self.root]
        while waiting:
            folder = waiting.pop()
            try:
                self._folders[folder] = entries = self._look(folder, before.get(folder) or Entries(), found)
                waiting += entries.folders
            except OSError:
                found[folder] = None
        return found

    def has(self, path: str) -> bool:
        return path in self._folders.get(os.path.dirname(path), Entries()).videos

    def _look(self, folder: str, before: Entries, found: Statuses) -> Entries:
        now = time.time_ns()
        changed = os.stat(folder).st_mtime_ns
        entries, unread = before, before.growing
        if changed != before.changed:
            entries = Entries(changed if abs(now - changed) > SETTLED_SECONDS * 1e9 else None)
            with os.scandir(folder) as listed:
                for entry in listed:
                    self._sort_in(entry, entries, before)
            growing = set(before.growing)
            unread = [path for path, status in entries.videos.items() if status is None or path in growing]
        entries.growing = []
        for path in unread:
            status = status_of(path)
            if status != entries.videos[path] or status is None:
                found[path] = entries.videos[path] = status
            if status and now - status.changed < GROWING_SECONDS * 1e9:
                entries.growing.append(path)
        return entries

    def _sort_in(self, entry: os.DirEntry[str], entries: Entries, before: Entries) -> None:
        path = entry.path
        if path in before.videos:
            status = before.videos[path]
            entries.videos[path] = status if status and status.inode == entry.inode() else None
        elif is_hidden(entry.name) or ((entry.is_symlink() or entry.is_dir()) and not self._allows(Path(path))):
            return
        elif entry.is_dir(follow_symlinks=False):
            entries.folders.append(path)
        elif path[path.rfind(".") :].lower() in VIDEO_ENDINGS:
            entries.videos[path] = None
        elif before.others.get(path):
            entries.others[path] = True
        elif (kind := kind_of(Path(path))) == "video":
            entries.videos[path] = None
        else:
            entries.others[path] = kind != "text"


def status_of(path: str | Path) -> Status | None:
    try:
        return Status.of(path)
    except (OSError, ValueError):
        return None
