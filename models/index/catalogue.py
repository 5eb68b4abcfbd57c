"""Records which files the index's entries were made from, so that they go once their content is in no file.

The records are kept beside the embeddings, with an entry for each folder of videos.
"""

import contextlib
import json
import os
import threading
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ..media.versions import Status, Version
from ..utils.cache import UserCache

Key = tuple[object, ...]
_locks = weakref.WeakValueDictionary[str, Any]()  # by user


@dataclass
class Record:
    name: str
    version: Version
    keys: list[Key]


@dataclass
class Folder:
    inodes: dict[str, int]  # of the folder and those above it, which end with its mount point
    records: list[Record]


_FOLDER = TypeAdapter(Folder)


class Catalogue:
    def __init__(self, cache: UserCache, cancelled: threading.Event) -> None:
        self._cache = cache.cache.of(cache.user)  # since it outlasts any one conversation
        self._cancelled = cancelled
        self._lock = _locks.setdefault(cache.user, threading.RLock())

    def add(self, entries: Iterable[tuple[Path, Version, Key]]) -> None:
        """Records that each key is an entry of that version of that file."""
        by_folder: dict[str, list[Record]] = defaultdict(list)
        for path, version, key in entries:
            by_folder[os.path.dirname(os.path.abspath(path))].append(Record(path.name, version, [key]))
        with self._lock:
            if not by_folder.keys() <= set(known := self._folders()):
                self._put(sorted({*known, *by_folder}), "folders")
            for name, records in by_folder.items():
                with self._change(name) as folder:
                    folder.inodes = _inodes(Path(name)) or folder.inodes
                    folder.records = _merged([*folder.records, *records])

    def remove_gone(self) -> list[Key]:
        """Forgets the files that were deleted or overwritten. Returns their keys, unless a copy is left."""
        gone: list[Record] = []
        kept: dict[str, tuple[Path, Version]] = {}  # a file for each digest
        with self._lock:
            in_use = []
            for name in (before := self._folders()):
                with self._change(name) as folder:
                    records, folder.records = folder.records, []
                    for record in records:
                        if self._is_gone(path := Path(name, record.name), record.version, folder):
                            gone.append(record)
                        else:
                            folder.records.append(record)
                            kept[record.version.digest] = path, record.version
                if folder.records:
                    in_use.append(name)
            if in_use != before:
                self._put(in_use, "folders")
            self.add((*kept[one.version.digest], key) for one in gone if one.version.digest in kept for key in one.keys)
        return [key for one in gone if one.version.digest not in kept for key in one.keys]

    def _is_gone(self, path: Path, version: Version, folder: Folder) -> bool:
        with contextlib.suppress(OSError):  # what cannot be looked at may still be there
            try:
                return Status.of(path).size != version.size or not version.is_in(path, self._cancelled)
            except (FileNotFoundError, NotADirectoryError):
                return _is_mounted(path, folder.inodes)
        return False

    def _folders(self) -> list[str]:
        return list(self._get("folders") or [])

    @contextlib.contextmanager
    def _change(self, name: str) -> Iterator[Folder]:
        folder = _FOLDER.validate_python(self._get("folder", name) or {"inodes": {}, "records": []})
        before = _FOLDER.dump_python(folder)
        yield folder
        if not folder.records:
            self._cache.drop_bytes("catalogue", "folder", name)
        elif (after := _FOLDER.dump_python(folder)) != before:
            self._put(after, "folder", name)

    def _get(self, *key: object) -> Any:
        with contextlib.suppress(zlib.error):  # it is missing or damaged
            return json.loads(zlib.decompress(self._cache.get_bytes("catalogue", *key) or b""))
        return None

    def _put(self, value: object, *key: object) -> None:
        self._cache.put_bytes(zlib.compress(json.dumps(value).encode(), 1), "catalogue", *key)


def may_exist(path: str) -> bool:
    """Whether a file about whose folders nothing was recorded is there, or may be on a disk that is not mounted."""
    with contextlib.suppress(OSError):
        return os.path.exists(path) or not _is_mounted(Path(path), {os.sep: 0})
    return True


def _merged(records: Sequence[Record]) -> list[Record]:
    """Gives one record for each version of a file, with all of its keys."""
    merged: dict[tuple[str, str], Record] = {}
    for record in records:
        known = merged.setdefault((record.name, record.version.digest), record)
        known.keys = list(dict.fromkeys([*known.keys, *record.keys]))
    return list(merged.values())


def _inodes(folder: Path) -> dict[str, int]:
    inodes = {}
    with contextlib.suppress(OSError):
        for one in (folder, *folder.parents):
            inodes[str(one)] = one.stat().st_ino
            if _is_mount_point(one):
                break
    return inodes


def _is_mount_point(path: Path | str) -> bool:
    return os.path.ismount(os.path.realpath(path))


def _is_mounted(path: Path, inodes: dict[str, int]) -> bool:
    """Whether the disk of a missing file is there. One that is not leaves no folder, or another that is empty."""
    nearest = next(folder for folder in path.parents if folder.is_dir())
    if not inodes or not _is_mount_point([*inodes][-1]):
        return False
    if any(folder.is_symlink() and not folder.exists() for folder in path.parents):
        return False
    return inodes.get(str(nearest)) == nearest.stat().st_ino or any(nearest.iterdir())
