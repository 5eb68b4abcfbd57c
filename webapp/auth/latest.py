"""Keeps what was read from people.db for as long as the file stays the same, so that a request costs one `stat`."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from models.errors import UserError
from webapp.auth.database import Database

Value = TypeVar("Value")
SETTLED_SECONDS = 2  # a file that is newer may change again without its time changing
LOCK_SECONDS, RETRY_SECONDS = 0.1, 0.5
log = logging.getLogger("shardchat")


class Latest(Generic[Value]):
    def __init__(self, database: Database, read: Callable[[sqlite3.Connection], Value]) -> None:
        self._database, self._read = database, read
        self._reader = ThreadPoolExecutor(1)  # its own, since the event loop's may all be waiting for decoders
        self._seen: tuple[int, ...] | None = None
        self._failing, self._read_at = False, 0.0
        with database.transaction(writes=False) as db:
            self.value = read(db)

    async def get(self) -> Value:
        """While the file is missing, locked or damaged, what was last read stands. So losing it opens no server."""
        if (stamp := self._stamp()) and stamp != self._seen:
            await asyncio.wrap_future(self._reader.submit(self._refresh, time.monotonic()))
        return self.value

    def _stamp(self) -> tuple[int, ...] | None:
        try:
            status = self._database.path.stat()
        except OSError:
            return None
        return (status.st_ino, status.st_size, status.st_mtime_ns) if status.st_size else None

    def _refresh(self, asked_at: float) -> None:
        if asked_at < self._read_at or not (stamp := self._stamp()):
            return
        self._read_at = time.monotonic()
        is_settled = abs(time.time() - stamp[-1] / 1e9) > SETTLED_SECONDS
        try:
            with self._database.transaction(writes=False, lock_seconds=LOCK_SECONDS) as db:
                self.value = self._read(db)
        except UserError as error:
            if not self._failing:
                log.warning("%s The accounts stay as they were last read.", error)
            self._failing, self._read_at = True, time.monotonic() + RETRY_SECONDS
        else:
            self._seen, self._failing = stamp if is_settled else None, False
