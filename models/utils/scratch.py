"""Temporary folders that do not outlast a kill. Each is locked while it is in use, and `sweep` removes the others."""

import contextlib
import os
import shutil
import tempfile
import weakref
from pathlib import Path

from filelock import FileLock

PREFIX, LOCK, READY = "shardchat-", ".lock", ".scratch"


class Scratch(contextlib.AbstractContextManager[Path]):
    """The folder is removed by `close`, by the end of a `with` block, or when this object goes."""

    def __init__(self, parent: Path | None = None, hidden: bool = False) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="." * hidden + PREFIX, dir=parent))
        lock = FileLock(self.path / LOCK, thread_local=False)
        self.close = weakref.finalize(self, _remove, self.path, lock)
        lock.acquire()
        (self.path / READY).touch()  # only now may a sweep judge the folder by its lock

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *error: object) -> None:
        self.close()


def sweep(parent: Path | None = None) -> None:
    """Removes the folders of this user's processes that have ended."""
    with contextlib.suppress(OSError):
        for folder in Path(parent or tempfile.gettempdir()).glob(f"*{PREFIX}*"):
            with contextlib.suppress(OSError):  # which a lock that is held raises too
                if folder.lstat().st_uid == os.getuid() and not folder.is_symlink() and (folder / READY).exists():
                    (lock := FileLock(folder / LOCK)).acquire(blocking=False)
                    _remove(folder, lock)


def _remove(folder: Path, lock: FileLock) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    lock.release()
