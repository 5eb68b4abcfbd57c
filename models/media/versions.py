"""Tells whether a file still has the content that it was opened with, under which all work on it is stored."""

import contextlib
import hashlib
import os
import threading
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import NamedTuple, Self

from ..conversation import Attachment
from ..utils.slots import CancelledError
from .source import Source, UnreadableError

BLOCK = 1 << 22
ATTACHMENT_FIELDS = [one.name for one in fields(Attachment)]


class Status(NamedTuple):
    """A status changes whenever a file is written, and also when it is only touched or linked."""

    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, path: Path | str) -> Self:
        status = os.stat(path)
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass
class Version:
    digest: str  # of the file's first `size` bytes, which were all that it had
    size: int
    status: Status  # at which the file was last known to begin with those bytes

    @classmethod
    def read(cls, path: Path, cancelled: threading.Event) -> Self:
        status = Status.of(path)
        return cls(_digest(path, status.size, cancelled), status.size, status)

    def is_in(self, path: Path, cancelled: threading.Event) -> bool:
        """Whether the file still begins with this content. One that a recorder is adding to is read only once."""
        now, before = Status.of(path), self.status
        keeps_growing = now.inode == before.inode and now.size > before.size > self.size
        if now != before and not keeps_growing and _digest(path, self.size, cancelled) != self.digest:
            return False
        self.status = now
        return True


@dataclass(frozen=True)
class OpenedFile(Attachment):
    """An attachment that stands for one version of its file. No loader, in any process, reads another through it."""

    version: Version = field(kw_only=True, compare=False)
    source: Source | None = field(kw_only=True, compare=False, repr=False)  # of the whole file, if it has been probed
    is_fixed: bool = field(kw_only=True, compare=False)  # it is moved and linked, as an upload is, but never written

    @classmethod
    def of(cls, file: Attachment, version: Version, source: Source | None = None, is_fixed: bool = False) -> Self:
        given = {name: getattr(file, name) for name in ATTACHMENT_FIELDS}
        return cls(**given, version=version, source=source, is_fixed=is_fixed)


def check_unchanged(file: Attachment, cancelled: threading.Event) -> None:
    """Refuses an opened file that now has other content. A decoder may read on in one that has been deleted."""
    with contextlib.suppress(OSError):
        if isinstance(file, OpenedFile) and not file.is_fixed and not file.version.is_in(file.path, cancelled):
            raise UnreadableError("it was changed while it was being read; try again")


def _digest(path: Path, size: int, cancelled: threading.Event) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(min(BLOCK, size - file.tell())):
            if cancelled.is_set():
                raise CancelledError
            digest.update(block)
    return digest.hexdigest()
