"""Tells whether a file is still the one that a batch's row was made from."""

import functools
import hashlib
import os
from pathlib import Path

from ...speech.files import is_subtitles, named_for
from ..inputs import PICTURE_ENDINGS
from .formats import Row


def recorded(row: Row) -> Row:
    """A row's fingerprint. It is empty where the row has none, or a spreadsheet has spoilt it."""
    return found if isinstance(found := row.get("fingerprint"), dict) else {}


class FileFingerprints:
    """A video counts together with the subtitles beside it."""

    def __init__(self) -> None:
        self._subtitles_in = functools.cache(lambda folder: [*filter(is_subtitles, os.listdir(folder))])

    def of(self, file: str) -> Row:
        try:
            paths = self._paths(file)
            return {"status": _status(paths), "content": _content(paths)}
        except OSError:  # whoever opens it for the model says why
            return {}

    def is_current(self, file: str, row: Row, written_at: float) -> bool:
        """A file is read only if its size or its times have changed. A row whose file has gone stays as it is."""
        try:
            paths = self._paths(file)
            if not (before := recorded(row)):
                return all(path.stat().st_mtime <= written_at for path in paths)
            return before.get("status") == _status(paths) or before.get("content") == _content(paths)
        except OSError:
            return True

    def _paths(self, file: str) -> list[Path]:
        path = Path(file)
        names = [] if path.suffix.lower() in PICTURE_ENDINGS else named_for(path.name, self._subtitles_in(path.parent))
        if not path.is_file():  # reading a pipe would never end
            raise FileNotFoundError
        return [path, *(other for other in map(path.with_name, names) if other.is_file())]


def _status(paths: list[Path]) -> str:
    statuses = [(one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in map(Path.stat, paths)]
    return hashlib.sha256(repr(statuses).encode()).hexdigest()[:16]


def _content(paths: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
