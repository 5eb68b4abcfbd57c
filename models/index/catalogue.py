"""One user's catalogue of files on the disk, which scans, searches and watches share.

It has each file's digest and what the file holds, so that an unchanged one need not be read again. It also has the
index's entries that were made from the file, so that they go once their content is in no file. The records are kept
beside the embeddings, in pages for each folder.
"""

import contextlib
import itertools
import json
import os
import threading
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..media.versions import Status, Version
from ..utils.cache import UserCache

Key = tuple[object, ...]
PAGE = 256  # records that are written together


@dataclass(slots=True)
class Record:
    """One version of a file."""

    name: str
    version: Version
    keys: list[Key] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)  # whatever its readers want remembered


@dataclass
class Folder:
    inodes: dict[str, int] = field(default_factory=dict)  # of the folder and those above it, up to its mount point
    pages: list[list[Record]] = field(default_factory=list)
    by_name: dict[str, Record] = field(default_factory=dict)  # the latest version of each file
    stored: list[bytes] = field(default_factory=list)  # each page as it was last read or written
    changed: set[int] = field(default_factory=set)


class Catalogue:
    """It stays in memory between tasks. A record that another process overwrites costs only a second reading."""

    def __init__(self, cache: UserCache) -> None:
        self._cache = cache
        self._folders: dict[str, Folder] = {}
        self._fresh: set[str] = set()  # the folders that have been compared with the store since `refresh`
        self._lock = threading.RLock()

    @classmethod
    def of(cls, cache: UserCache) -> "Catalogue":
        own = cache.cache.of(cache.user)  # since it outlasts any one conversation
        catalogue: Catalogue = own.held.setdefault("catalogue", cls(own))
        if cache.is_lasting:
            catalogue._cache = replace(own, is_lasting=True)
        return catalogue

    def refresh(self) -> None:
        """Has each folder take in what other processes have stored, when it is next used."""
        with self._lock:
            self.save()
            self._fresh.clear()

    def find(self, path: str, status: Status | None) -> Record | None:
        """Gives the record of a file that has not changed since. The path is absolute."""
        folder, name = os.path.split(path)
        with self._lock:
            record = self._folder(folder).by_name.get(name)
        return record if record and record.version.status == status else None

    def add(self, path: str, version: Version, keys: Iterable[Key] = (), **facts: Any) -> None:
        """Records that the keys are entries of this version of a file. It lasts once it is saved."""
        parent, name = os.path.split(path)
        with self._lock:
            folder = self._folder(parent)
            record = folder.by_name.get(name)
            if record is None or record.version.digest != version.digest:
                record = folder.by_name[name] = Record(name, version)
                if all(len(page) >= PAGE for page in folder.pages):
                    folder.pages.append([])
                number = next(number for number, page in enumerate(folder.pages) if len(page) < PAGE)
                folder.pages[number].append(record)
                record.facts["page"] = number
            elif record.version == version and set(keys) <= set(record.keys) and not facts:
                return
            record.version = replace(version)
            record.keys = list(dict.fromkeys([*record.keys, *keys]))
            record.facts |= facts
            folder.changed.add(record.facts["page"])

    def save(self) -> None:
        with self._lock:
            changed = {name: folder for name, folder in self._folders.items() if folder.changed}
            if changed and not changed.keys() <= set(listed := self._listed()):
                self._cache.put_bytes(_packed(sorted({*listed, *changed})), "catalogue", "folders")
            for name, folder in changed.items():
                folder.inodes = _inodes(Path(name)) or folder.inodes
                folder.stored += [b""] * (len(folder.pages) - len(folder.stored))
                for number in sorted(folder.changed):
                    rows = [
                        (one.name, one.version.digest, one.version.size, one.version.status, one.keys, one.facts)
                        for one in folder.pages[number]
                    ]
                    folder.stored[number] = _packed([folder.inodes, rows])
                    self._cache.put_bytes(folder.stored[number], "catalogue", name, number)
                folder.changed.clear()

    def remove_gone(self, known: Mapping[str, Status | None], cancelled: threading.Event, spares: bool) -> list[Key]:
        """Forgets the files that were deleted or overwritten. Returns their keys, unless a copy is left.

        `known` has statuses that were just read. With `spares`, files that have entries in the index are left alone.
        """
        self.save()
        gone: list[Record] = []
        kept: dict[str, tuple[str, Version]] = {}  # a file for each digest
        for name in self._listed():
            with self._lock:
                folder = self._folder(name)
                records = [record for page in folder.pages for record in page]
            for record in records:
                path = f"{name.rstrip(os.sep)}{os.sep}{record.name}"
                is_there = known.get(path) == record.version.status or (spares and record.keys)
                if is_there or not _is_gone(Path(path), record.version, folder.inodes, cancelled):
                    kept[record.version.digest] = path, record.version
                else:
                    gone.append(record)
                    self._remove(name, folder, record)
        for record in gone:
            if copy := kept.get(record.version.digest):
                self.add(*copy, record.keys)
        self.save()
        return [key for record in gone if record.version.digest not in kept for key in record.keys]

    def _remove(self, name: str, folder: Folder, record: Record) -> None:
        with self._lock:
            number = record.facts["page"]
            folder.pages[number] = [one for one in folder.pages[number] if one is not record]
            folder.changed.add(number)
            if folder.by_name.get(record.name) is record:
                del folder.by_name[record.name]
            if not any(folder.pages):
                for number in range(len(folder.pages)):
                    self._cache.drop_bytes("catalogue", name, number)
                self._folders[name] = Folder()
                self._cache.put_bytes(_packed([one for one in self._listed() if one != name]), "catalogue", "folders")

    def _listed(self) -> list[str]:
        return list(_unpacked(self._cache.get_bytes("catalogue", "folders")) or ())

    def _folder(self, name: str) -> Folder:
        if name not in self._fresh:
            pages = (self._cache.get_bytes("catalogue", name, number) for number in itertools.count())
            stored = [page or b"" for page in itertools.takewhile(bool, pages)]
            if name not in self._folders or self._folders[name].stored != stored:
                self._folders[name] = _read(stored)
            self._fresh.add(name)
        return self._folders[name]


def _read(stored: list[bytes]) -> Folder:
    folder = Folder(stored=stored)
    for data in stored:
        folder.inodes, rows = _unpacked(data) or (folder.inodes, [])
        page = [
            Record(name, Version(digest, size, Status(*status)), [*map(tuple, keys)], facts)
            for name, digest, size, status, keys, facts in rows
        ]
        folder.pages.append(page)
    records = sorted((one for page in folder.pages for one in page), key=lambda one: one.version.status.changed)
    folder.by_name = {record.name: record for record in records}
    return folder


def _packed(value: object) -> bytes:
    return zlib.compress(json.dumps(value).encode(), 1)


def _unpacked(data: bytes | None) -> Any:
    with contextlib.suppress(zlib.error):  # it is missing or damaged
        return json.loads(zlib.decompress(data or b""))
    return None


def _is_gone(path: Path, version: Version, inodes: dict[str, int], cancelled: threading.Event) -> bool:
    with contextlib.suppress(OSError):  # what cannot be looked at may still be there
        try:
            return Status.of(path).size != version.size or not version.is_in(path, cancelled)
        except (FileNotFoundError, NotADirectoryError):
            return _is_mounted(path, inodes)
    return False


def may_exist(path: str) -> bool:
    """Whether a file about whose folders nothing was recorded is there, or may be on a disk that is not mounted."""
    with contextlib.suppress(OSError):
        return os.path.exists(path) or not _is_mounted(Path(path), {os.sep: 0})
    return True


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
