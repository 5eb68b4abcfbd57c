"""Decides whether a path is under --media-dir. Nothing else of the server's disk may be listed, read or served."""

import os
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit

from models.errors import UserError


class MediaDirs:
    def __init__(self, folders: Iterable[Path]) -> None:
        self.roots = list(dict.fromkeys(map(_root, folders)))
        self._private: list[Path] = []

    def keep_private(self, paths: Iterable[Path]) -> None:
        """These stay closed even if they lie under a media folder."""
        self._private += map(_real, paths)

    def allows(self, path: Path) -> bool:
        """Judges a path by where it leads once every link and `..` is followed, whether or not anything is there."""
        return self._holds(os.path.realpath(path))

    def _holds(self, real: str) -> bool:
        return _is_within(real, self.roots) and not _is_within(real, self._private)

    def find(self, url: str, name: str) -> Path:
        """The real path of the file or folder that a `file://` URL names. Ask again before each use.

        A refusal calls it `name`, and tells nothing about what exists outside the folders.
        """
        if (path := path_of(url)) is None or not self._holds(real := os.path.realpath(path)):
            raise UserError("'{name}' is not under a {@media_dir} folder of this server.", "forbidden", name=name)
        if not os.path.exists(real):
            raise UserError(
                "'{name}' is no longer where it was on the server. It has been moved, renamed or deleted.", name=name
            )
        return Path(real)


def path_of(url: str) -> Path | None:
    """Returns None unless the URL is a `file://` URL of this machine."""
    try:
        parts = urlsplit(url)
        path = os.fsdecode(unquote_to_bytes(parts.path))
    except ValueError:
        return None
    is_local = parts.scheme == "file" and parts.netloc in ("", "localhost")
    return Path(path) if is_local and path.startswith("/") and "\0" not in path else None


def _is_within(real: str, folders: list[Path]) -> bool:
    """Compares texts, since pathlib would take seconds over a month's files."""
    return f"{real}/".startswith(tuple(f"{str(folder).rstrip('/')}/" for folder in folders))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises for a loop of links


def _root(folder: Path) -> Path:
    try:
        os.scandir(root := _real(folder.expanduser())).close()
    except OSError as error:
        raise UserError("{@media_dir:{folder}} cannot be used: {cause}.", folder=folder, cause=error.strerror) from None
    return root
