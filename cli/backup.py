"""`backup`: one tar archive that unpacks into a data folder. The server may go on running."""

import argparse
import contextlib
import itertools
import os
import re
import signal
import sqlite3
import tarfile
from pathlib import Path
from typing import Any

from cli import flags
from cli.terminal import print_json
from models.errors import UserError, gist
from models.output import check_replaceable, replacing
from models.settings import Serving, Settings
from models.utils.units import format_size
from webapp.store.files import OWN_FOLDERS, SAVED_FILES

LOCK_SECONDS, MEMBERS_CHECKED = 30, 100
MEMBER = re.compile(r"files(/[0-9a-f]{32}(/.+)?)?|(shardchat|people)\.db")
COMPRESSION = {".gz": "gz", ".tgz": "gz", ".bz2": "bz2", ".xz": "xz"}
UNFINISHED = re.compile(r".*\.(part|json\.[0-9a-f]{8})")  # files that are renamed once they are written


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    data = Serving.parse(flags.given(arguments, Serving)).data_dir.expanduser().resolve()
    target = Path(arguments.file).expanduser().resolve()
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the unfinished archive is removed
    try:
        _write(data, target, arguments.overwrite)
    except (OSError, sqlite3.Error) as error:
        raise UserError(f"The backup of {data} to {target} failed ({gist(error)}). Nothing was written.") from None
    finally:
        signal.signal(signal.SIGTERM, previous)
    if arguments.json:
        print_json({"file": str(target), "bytes": target.stat().st_size})
    else:
        print(f"Wrote {target} ({format_size(target.stat().st_size)}). It unpacks into an empty data folder.")
    return 0


def _write(data: Path, target: Path, overwrite: bool) -> None:
    if not (databases := [data / name for name in sorted(os.listdir(data)) if name.endswith(".db")]):
        raise UserError(f"{data} holds no database, so there is nothing to back up. Check --data-dir.")
    if target in databases or any(target.is_relative_to(data / name) for name in OWN_FOLDERS):
        raise UserError(f"{target} is part of the data folder. Write the backup somewhere else.")
    if target.exists() and not target.is_file():
        raise UserError(f"{target} is not a file. Name the archive itself, such as backup.tar.")
    if not target.parent.is_dir():
        raise UserError(f"There is no folder {target.parent}. Make it first.")
    check_replaceable(target, lambda path: _is_a_backup(path, {one.name for one in databases}), overwrite)
    mode: Any = f"w:{COMPRESSION.get(target.suffix.lower(), '')}"
    with replacing(target) as file:
        os.chmod(file.name, 0o600)
        with tarfile.open(fileobj=file, mode=mode) as tar:
            archive = Archive(tar, data)
            archive.add_changes(data / SAVED_FILES)  # the long part, so that the databases are taken late
            for database in databases:
                archive.add_database(database, Path(file.name).with_name(database.name))
            archive.add_changes(data / SAVED_FILES)  # what the databases have come to refer to meanwhile


def _is_a_backup(path: Path, databases: set[str]) -> bool:
    """Judges an archive by its first members, since reading a compressed archive through takes long."""
    with contextlib.suppress(tarfile.TarError, EOFError), tarfile.open(path) as tar:
        names = [member.name for member in itertools.islice(tar, MEMBERS_CHECKED)]
        return bool(names) and all(name in databases or MEMBER.fullmatch(name) for name in names)
    return False


class Archive:
    def __init__(self, tar: tarfile.TarFile, data: Path) -> None:
        self.tar, self.data = tar, data
        self._added: dict[Path, tuple[int, ...]] = {}  # each path's inode, size and time
        self._first_name: dict[tuple[int, ...], str] = {}  # a video that is attached twice is stored once

    def add_database(self, database: Path, copy: Path) -> None:
        with (
            contextlib.closing(sqlite3.connect(f"{database.as_uri()}?mode=rw", LOCK_SECONDS, uri=True)) as source,
            contextlib.closing(sqlite3.connect(copy)) as target,
        ):
            source.execute("BEGIN")
            source.execute("SELECT count(*) FROM sqlite_master")  # takes the lock, for which `backup` waits for ever
            source.backup(target)
        entry = self._entry(database, database.stat())
        with copy.open("rb") as file:
            entry.size = copy.stat().st_size
            self.tar.addfile(entry, file)

    def add_changes(self, path: Path) -> None:
        """Adds what is new or changed under a path. In unpacking, the later of two versions wins."""
        with contextlib.suppress(FileNotFoundError):  # a user has just deleted it
            if not path.is_dir():
                return None if UNFINISHED.fullmatch(path.name) else self._add_file(path)
            if path not in self._added:
                entry, self._added[path] = self._entry(path, path.stat()), ()
                entry.type, entry.mode = tarfile.DIRTYPE, 0o700
                self.tar.addfile(entry)
            for inner in sorted(path.iterdir()):
                self.add_changes(inner)
        return None

    def _add_file(self, path: Path) -> None:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if self._added.get(path) == (version := (status.st_ino, status.st_size, status.st_mtime_ns)):
                return
            entry, self._added[path] = self._entry(path, status), version
            if (first := self._first_name.setdefault(version, entry.name)) == entry.name:
                entry.size = status.st_size
            else:
                entry.type, entry.linkname = tarfile.LNKTYPE, first
            self.tar.addfile(entry, file)

    def _entry(self, path: Path, status: os.stat_result) -> tarfile.TarInfo:
        entry = tarfile.TarInfo(path.relative_to(self.data).as_posix())
        entry.mode, entry.mtime, entry.uid, entry.gid = 0o600, int(status.st_mtime), status.st_uid, status.st_gid
        return entry
