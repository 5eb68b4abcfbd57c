"""Results that are slow to work out, such as transcripts, kept under a hash of all that they depend on.

Each entry belongs to one user, and to a scope: the conversation or the scan with which it is to be deleted. What a user
asks outside the page has the user for its scope. What is worked out for a file that has not been sent yet has a
provisional scope, which it keeps only until a question uses it.

An entry expires some time after its last use, for which it has to be written again now and then. That would cost too
much for the index of a month of footage. So those entries are lasting: they all expire with their user's lease.
"""

import contextlib
import functools
import hashlib
import json
import logging
import shutil
import sqlite3
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import diskcache

from ..notes import Note
from .lru import Lru
from .units import GIB, MIB

DAY = 24 * 3600
KEPT_SECONDS = 30 * DAY  # since an entry was last used
PROVISIONAL, PROVISIONAL_SECONDS = "draft-", 6 * 3600  # how such a scope begins, and how long its entries last
KEPT_ON_DISK, KEPT_IN_MEMORY = GIB, 64 * MIB
INDEX, INDEX_ON_DISK = "index", 16 * GIB  # a folder within the cache's, for embeddings. A million moments take 0.8 GB
LOCK_SECONDS = 10
READ_AT_ONCE = 256  # entries, for which the store stays locked
LEASES = "leases"  # the entry that has, by tag, when lasting entries were last used
HELD_SECONDS = 3600  # for which what is held in memory for a user outlasts its last use
# With SQLite's defaults, a deleted entry's text would stay in free pages and in the write-ahead log.
LEAVING_NO_TRACE = {"sqlite_secure_delete": 1, "sqlite_journal_mode": "truncate", "sqlite_mmap_size": 0}
# SQLite's codes for a file that it cannot make sense of. A missing table or an unknown format is a plain error.
DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT)
Entry = str | bytes
log = logging.getLogger("shardchat")


class Cache:
    """Processes may share the folder. Without one, or while it cannot be used, entries last as long as this object."""

    def __init__(self, folder: Path | None = None, kept_seconds: float = KEPT_SECONDS, is_index: bool = False) -> None:
        self.folder, self.kept_seconds, self._limit = folder, kept_seconds, INDEX_ON_DISK if is_index else KEPT_ON_DISK
        self.index: Cache = self if is_index else Cache(folder and folder / INDEX, kept_seconds, is_index=True)
        self.failure = ""  # why the latest entry did not reach the folder
        self.restarted_at = -1.0  # when the folder's store was last found damaged
        self._disk: diskcache.Cache | None = None
        self._memory: Lru[tuple[Entry, str]] = Lru(KEPT_IN_MEMORY)  # each entry's text and tag
        self._forgotten_at: Lru[float] = Lru(10_000)  # by scope
        self._held: dict[str, tuple[float, dict[str, Any]]] = {}  # by user, each with the time of its last use
        self._to_keep: set[str] = set()  # entries that were read as lasting ones, and are yet to be made so
        self._lock = threading.Lock()

    def of(self, user: str, scope: str = "") -> "UserCache":
        return UserCache(self, user, scope or user)

    def forget(self, scopes: Collection[str]) -> bool:
        """Deletes their entries, and any that work which has already begun would add. Returns whether it could."""
        tags = {*map(_tag, scopes)}
        for scope in scopes:
            self._forgotten_at.put(scope, time.monotonic())
            self._held.pop(scope, None)
        with self._using(create=False) as disk:
            self._memory.discard(lambda entry: entry[1] in tags)
            for tag in tags if disk is not None else ():
                disk.evict(tag)
        if self.index is not self and not self.index.forget(scopes):
            self.failure = self.index.failure
        return not self.failure

    def close(self) -> None:
        """Once it returns, nothing more is written to the folder."""
        with self._lock:
            if self._disk is not None:
                self._disk.close()
            self.folder = self._disk = None
        if self.index is not self:
            self.index.close()

    def sweep(self) -> None:
        unused_since = time.monotonic() - min(HELD_SECONDS, self.kept_seconds)
        self._held = {user: held for user, held in list(self._held.items()) if held[0] > unused_since}
        with self._using(create=False) as disk:
            if disk is not None:
                disk.expire()
                self._end_leases(disk)
        if self.index is not self:
            self.index.sweep()

    def _renew(self, view: "UserCache") -> None:
        with self._using(create=True) as disk, disk.transact() if disk is not None else contextlib.nullcontext():
            if disk is not None:
                disk.set(LEASES, json.dumps(_leases(disk) | {_tag(view.scope): time.time()}))
                while self._to_keep:
                    disk.touch(self._to_keep.pop(), expire=None)
                self._end_leases(disk)

    def _end_leases(self, disk: diskcache.Cache) -> None:
        leases = _leases(disk)
        if ended := [tag for tag, used in leases.items() if used + self.kept_seconds < time.time()]:
            for tag in ended:
                disk.evict(tag)
            disk.set(LEASES, json.dumps({tag: used for tag, used in leases.items() if tag not in ended}))

    def _get(self, view: "UserCache", *names: str) -> list[Entry | None]:
        """Several entries are read in one transaction, since locking the file costs more than reading one."""
        rows = [(None, 0.0, "")] * len(names)
        with self._using(create=False) as disk:
            if disk is not None:
                with disk.transact() if len(names) > 1 else contextlib.nullcontext():
                    rows = [disk.get(name, expire_time=True, tag=True) for name in names]
        return [self._use(view, name, *row) for name, row in zip(names, rows, strict=True)]

    def _use(self, view: "UserCache", name: str, text: Entry | None, expires: float, tag: str) -> Entry | None:
        """An entry that is used is kept longer. One with a provisional scope, or just its user, takes the reader's."""
        if text is None:
            text, tag = self._memory.get(name) or (None, "")
        if view.is_lasting and self.index is self and tag == _tag(view.scope):
            if expires:
                self._to_keep.add(name)
            return text
        is_ageing = expires and expires - time.time() < 0.95 * self.kept_seconds
        is_unclaimed = (tag or "").startswith(PROVISIONAL) or tag == _tag(view.user) != _tag(view.scope)
        if text and (is_ageing or is_unclaimed) and not view.scope.startswith(PROVISIONAL):
            self._put(view, name, text)
        return text

    def _put(self, view: "UserCache", name: str, text: Entry) -> None:
        with self._using(create=True) as disk:
            if (self._forgotten_at.get(view.scope) or 0) > view.opened_at:
                return
            if disk is not None:
                seconds = PROVISIONAL_SECONDS if view.scope.startswith(PROVISIONAL) else KEPT_SECONDS
                is_lasting = view.is_lasting and self.index is self
                disk.set(name, text, None if is_lasting else min(seconds, self.kept_seconds), tag=_tag(view.scope))
                return
        self._memory.put(name, (text, _tag(view.scope)), len(text))

    def _drop(self, name: str) -> bool:
        with self._using(create=False) as disk:
            return disk is not None and bool(disk.delete(name))
        return False

    @contextlib.contextmanager
    def _using(self, create: bool) -> Iterator[Any]:
        """Gives the folder's cache, or None. An error in the block ends only the block, and sets `failure`."""
        with self._lock:
            self.failure = ""
            with self._noting_errors():
                self._connect(create)
            if self._disk is None and not self.failure:  # a store that was damaged is empty now
                with self._noting_errors():
                    self._connect(create)
            with self._noting_errors():
                yield self._disk

    def _connect(self, create: bool) -> None:
        if self.folder and self._disk is None and (create or self.folder.exists()):
            self._disk = _open(self.folder, self._limit)

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, diskcache.Timeout) as error:
            self._disk = None
            if self.folder and _is_damage(error) and _clear(self.folder):
                self.restarted_at = time.monotonic()
                log.warning("%s was damaged, and starts again empty.", self.folder / diskcache.core.DBNAME)
            else:
                self.failure = str(getattr(error, "strerror", None) or error or "it is locked")


@dataclass(frozen=True)
class UserCache:
    """One user's entries, for one piece of work. Keys and values are whatever JSON can hold."""

    cache: Cache
    user: str
    scope: str
    opened_at: float = field(default_factory=time.monotonic)
    is_lasting: bool = False  # whether the index's entries that it reads and writes are lasting ones

    def lasting(self) -> "UserCache":
        """Gives a view whose entries in the index last until its lease ends, and renews that lease."""
        view = replace(self, is_lasting=True)
        self.cache.index._renew(view)
        return view

    @property
    def held(self) -> dict[str, Any]:
        """What stays in memory between the user's tasks, until it is unused or the user is forgotten."""
        _, held = self.cache._held.get(self.user, (0, {}))
        self.cache._held[self.user] = time.monotonic(), held
        return held

    @property
    def notes(self) -> list[Note]:
        """The notes on the stores that have started again since this work began."""
        notes: list[Note] = []
        if self.cache.restarted_at > self.opened_at:
            notes.append(
                Note("The cache of answers and transcripts was damaged, and has started again empty.", "cache_damaged")
            )
        if self.cache.index.restarted_at > self.opened_at:
            notes.append(Note("The search index was damaged, and has started again empty.", "cache_damaged"))
        return notes

    def get(self, *key: object) -> Any:
        """Returns None if there is no such entry, or if it is damaged."""
        with contextlib.suppress(ValueError):
            return json.loads(self.cache._get(self, _hash([self.user, *key]))[0] or "null")
        return None

    def put(self, value: Any, *key: object) -> None:
        self.cache._put(self, _hash([self.user, *key]), json.dumps(value))

    def get_bytes(self, *key: object) -> bytes | None:
        """Reads from the index's own store, which has more room."""
        return next(self.get_each([key]))

    def get_each(self, keys: Sequence[tuple[object, ...]]) -> Iterator[bytes | None]:
        """Gives what `get_bytes` would for each of the keys."""
        for at in range(0, len(keys), READ_AT_ONCE):
            names = (_hash([self.user, *key]) for key in keys[at : at + READ_AT_ONCE])
            yield from (found if isinstance(found, bytes) else None for found in self.cache.index._get(self, *names))

    def put_bytes(self, value: bytes, *key: object) -> None:
        self.cache.index._put(self, _hash([self.user, *key]), value)

    def drop_bytes(self, *key: object) -> bool:
        """Deletes an entry of the index, and returns whether there was one."""
        return self.cache.index._drop(_hash([self.user, *key]))


def _open(folder: Path, limit: int) -> diskcache.Cache:
    if folder.name == INDEX:
        folder.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    for loose in folder.glob("[0-9a-f]" * 64 + ".json*"):  # the first format's entries, which name no owner
        loose.unlink(missing_ok=True)
    return diskcache.Cache(str(folder), LOCK_SECONDS, size_limit=limit, tag_index=1, **LEAVING_NO_TRACE)


def _leases(disk: diskcache.Cache) -> dict[str, float]:
    with contextlib.suppress(ValueError, TypeError):  # they are missing or damaged
        return dict(json.loads(disk.get(LEASES)))
    return {}


def _is_damage(error: Exception) -> bool:
    if isinstance(error, sqlite3.DatabaseError):  # text that cannot be decoded has no code
        return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF in DAMAGE_CODES
    return False


def _clear(folder: Path) -> bool:
    """Deletes one store's database and the files of its large entries, and nothing else in its folder."""
    for entries in folder.glob("[0-9a-f][0-9a-f]"):
        shutil.rmtree(entries, ignore_errors=True)
    try:
        for path in folder.glob(f"{diskcache.core.DBNAME}*"):
            path.unlink(missing_ok=True)
    except OSError:
        return False
    return True


@functools.lru_cache(256)
def _tag(scope: str) -> str:
    return (PROVISIONAL if scope.startswith(PROVISIONAL) else "") + _hash(scope)


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
