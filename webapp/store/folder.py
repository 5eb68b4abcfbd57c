"""The data folder: the names of what it holds, and the two stores of conversations in it."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from models.settings import CACHE
from webapp.store.files import Attachments
from webapp.store.history import DATABASE, History

SAVED_FILES, UNSAVED_FILES, UPLOADS = "files", "unsaved", "uploads"
FILE_FOLDERS = (SAVED_FILES, UNSAVED_FILES, UPLOADS)
OWN_FOLDERS = (*FILE_FOLDERS, CACHE)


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
    for path in [*ours, *[folder] * (ours == present)]:
        with contextlib.suppress(PermissionError):  # it belongs to another user, as a container's volume may
            path.chmod(path.stat().st_mode & 0o700)
