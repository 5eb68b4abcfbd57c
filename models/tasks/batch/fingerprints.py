"""Tells whether a file is still the one that a batch's row was made from."""

import functools
import hashlib
import os
from pathlib import Path

from ...media.kinds import PICTURE_ENDINGS
from ...speech.files import is_subtitles, named_for
from ..sources import Sources
from .formats import Row
from .item import Item
from .rows import recorded


class FileFingerprints:
    """A video counts together with the subtitles beside it. Content that has no file is part of its item's key."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._subtitles_in = functools.lru_cache(256)(lambda folder: [*filter(is_subtitles, os.listdir(folder))])
        self._content = functools.lru_cache(256)(lambda paths, _: _content(paths))  # for many questions about one file

    def of(self, item: Item) -> Row:
        try:
            status = _status(paths := self._paths(item))
            return {"status": status, "content": self._content(paths, status)}
        except OSError:  # whoever opens it for the model says why
            return {}

    def is_current(self, item: Item, row: Row, written_at: float) -> bool:
        """A file is read only if its size or its times have changed. A row whose file has gone stays as it is."""
        try:
            status = _status(paths := self._paths(item))
            if not (before := recorded(row)):
                return all(path.stat().st_mtime <= written_at for path in paths)
            return before.get("status") == status or before.get("content") == self._content(paths, status)
        except OSError:
            return True

    def _paths(self, item: Item) -> tuple[Path, ...]:
        files = (file for file in item.files if not self._sources.is_kept(file))
        own = (path for file in files for path in [frame.path for frame in file.frames] or [file.path])
        return tuple(one for path in own for one in self._with_subtitles(path))

    def _with_subtitles(self, path: Path) -> list[Path]:
        names = [] if path.suffix.lower() in PICTURE_ENDINGS else named_for(path.name, self._subtitles_in(path.parent))
        if not path.is_file():  # reading a pipe would never end
            raise FileNotFoundError
        return [path, *(other for other in map(path.with_name, names) if other.is_file())]


def _status(paths: tuple[Path, ...]) -> str:
    statuses = [(one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in map(Path.stat, paths)]
    return hashlib.sha256(repr(statuses).encode()).hexdigest()[:16]


def _content(paths: tuple[Path, ...]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
