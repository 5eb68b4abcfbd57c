"""The data folder and its files: fresh uploads, which expire, and the attachments of conversations."""

import contextlib
import hashlib
import os
import secrets
import shutil
import time
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from pathlib import Path

from models.errors import UserError
from models.settings import CACHE, WATCH
from models.utils import scratch
from models.utils.lru import Lru
from webapp.store.history import DATABASE, GoneError, History

EXPIRY_SECONDS = 6 * 3600
SAVED_FILES, UNSAVED_FILES, UPLOADS = "files", "unsaved", "uploads"
FILE_FOLDERS = (SAVED_FILES, UNSAVED_FILES, UPLOADS)
OWN_FOLDERS = (*FILE_FOLDERS, CACHE, WATCH)


def _duplicate(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:  # a file system without hard links, or another one
        shutil.copyfile(source, target)


def _remove_old(folder: Path, pattern: str, keep: Container[str] = ()) -> None:
    for path in folder.glob(pattern):
        with contextlib.suppress(OSError):
            if path.name not in keep and time.time() - path.stat().st_mtime > EXPIRY_SECONDS:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _hashed(owner: str) -> str:
    return hashlib.sha256(owner.encode()).hexdigest()[:32]


def not_yours() -> UserError:
    return UserError("That file is not one of your uploads, or has expired. Attach it again.", "forbidden")


class Uploads:
    """Gradio's upload folder. Each upload has a folder of its own there, whose name tells its owner."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._claimed: Lru[Path] = Lru(1000)

    def folder_for(self, owner: str, origin: str, token: str) -> Path:
        return self.folder / f"{_hashed(owner)}-{origin}-{token}"

    def _place(self, owner: str, name: str, conversation: str = "") -> Path:
        return self.folder_for(owner, conversation, secrets.token_hex(16)) / Path(name).name

    def claim(self, owner: str, path: str) -> str:
        """Moves a file from where Gradio put it, a place that it shares with every upload of the same content."""
        source, target = Path(path), self._place(owner, path)
        target.parent.mkdir()
        try:
            source.rename(target)
        except FileNotFoundError:  # its twin came at the same moment, and was moved first
            _duplicate(self._claimed.get(source) or source, target)
        self._claimed.put(source, target)
        return str(target)

    def offer(self, owner: str, source: Path, name: str, conversation: str = "") -> Path:
        """Makes a file of ours look as if `owner` had just uploaded it. It may come out of a `conversation`."""
        _duplicate(source, target := self._place(owner, "file" + Path(name).suffix[:16], conversation))
        return target

    @staticmethod
    def offer_beside(offered: Path, ending: str, source: Path) -> None:
        _duplicate(source, offered.with_suffix(ending))

    def offered_from(self, owner: str, conversation: str) -> set[Path]:
        return set(self.folder.glob(f"{_hashed(owner)}-{conversation}-*/*")) if conversation else set()

    def owns(self, owner: str, path: Path) -> bool:
        is_inside = path.parent.parent == self.folder and ".." not in path.parts
        return is_inside and path.parent.name.startswith(f"{_hashed(owner)}-")

    def check(self, owner: str, path: str) -> None:
        if not self.owns(owner, Path(path)):
            raise not_yours()

    def discard(self, owner: str, paths: Iterable[Path]) -> None:
        for path in paths:
            if self.owns(owner, path):
                shutil.rmtree(path.parent, ignore_errors=True)

    def discard_all(self, owner: str) -> None:
        self.discard(owner, list(self.folder.glob("*/*")))

    def sweep(self) -> None:
        scratch.sweep(self.folder)
        _remove_old(self.folder, "*")


class Attachments:
    """One folder for each conversation, inside one for its first owner. No user chooses any part of a path.

    A folder never moves, since answers and scans hold paths into it. The database alone says whose it is.
    """

    def __init__(self, folder: Path, owner_of: Callable[[str], str | None] = lambda _: None) -> None:
        """`owner_of` gives a conversation's owner. Conversations that cannot change hands do without it."""
        self.root, self._owner_of = folder, owner_of

    def folder(self, owner: str, conversation: str) -> Path:
        own, holder = self.root / _hashed(owner) / conversation, self._owner_of(conversation)
        if holder not in (None, owner):
            raise GoneError("This conversation has been deleted.")
        if holder is None or own.exists():
            return own
        return next(self.root.glob(f"*/{conversation}"), own)

    def owns(self, owner: str, path: Path) -> bool:
        if path.parent.parent.parent != self.root or ".." in path.parts:
            return False
        with contextlib.suppress(GoneError):
            return path.parent == self.folder(owner, path.parent.name)
        return False

    def keep(self, owner: str, conversation: str, file: str, source: Path | None, preview: bytes) -> None:
        """With no `source`, only the preview is kept."""
        target = self.folder(owner, conversation) / file
        target.parent.mkdir(parents=True, exist_ok=True)
        if source:
            _duplicate(source, target)
        target.with_suffix(".jpg").write_bytes(preview)

    def keep_beside(self, owner: str, conversation: str, name: str, source: Path) -> None:
        _duplicate(source, self.folder(owner, conversation) / name)

    def remove(self, owner: str, conversation: str, files: Container[str]) -> None:
        """Removes files with their previews, which have a file's name before the first dot."""
        folder = self.folder(owner, conversation)
        for path in folder.glob("*"):
            if path.name.partition(".")[0] in files:
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it holds others
            folder.rmdir()

    def remove_all(self, conversation: str) -> None:
        for folder in list(self.root.glob(f"*/{conversation}")):
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(folder)

    def scopes(self, owner: str = "", conversation: str = "*") -> set[str]:
        """The ids of conversations and of their scans, by the names of their files. With no owner, everyone's."""
        folders = list(self.root.glob(f"{_hashed(owner) if owner else '*'}/{conversation}"))
        return {path.name.partition(".")[0] for folder in folders for path in (folder, *folder.glob("*.json"))}

    def remove_owner(self, owner: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.root / _hashed(owner))

    def conversations(self) -> set[str]:
        return {path.name for path in self.root.glob("*/*")}

    def sweep(self, keep: Container[str]) -> None:
        """Removes old unsaved conversations' files. A saved one's are wanted even if the database has lost it."""
        _remove_old(self.root, "*/*", keep)


@dataclass(frozen=True)
class Store:
    history: History
    attachments: Attachments
    lasts: bool  # or else a conversation ends with the tab that shows it


def make_private(folder: Path, other_database: str) -> None:
    """Closes ShardChat's files to the machine's other users. A folder that holds other things too stays as it is."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name in FILE_FOLDERS:
        (folder / name).mkdir(mode=0o700, exist_ok=True)
    present = list(folder.iterdir())
    ours = [path for path in present if path.name in OWN_FOLDERS or path.name.startswith((DATABASE, other_database))]
    for path in [*ours, folder] if ours == present else ours:
        with contextlib.suppress(PermissionError):  # it belongs to another user, as a container's volume may
            path.chmod(path.stat().st_mode & 0o700)
