"""Tokens and card time by user and day. A thread of its own writes them, so that no request waits for the disk."""

import logging
import threading
from dataclasses import astuple, dataclass
from datetime import date

from models.errors import UserError
from webapp.auth.database import Database

WRITE_AGAIN_SECONDS = 2
ADD = """
    INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (user, day) DO UPDATE SET
    requests = requests + excluded.requests, prompt_tokens = prompt_tokens + excluded.prompt_tokens,
    completion_tokens = completion_tokens + excluded.completion_tokens, seconds = seconds + excluded.seconds
"""
log = logging.getLogger("shardchat")


@dataclass
class DailyUsage:
    user: str
    day: str  # in the server's time zone
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0.0


def rows(database: Database, since: str = "") -> list[DailyUsage]:
    """Gives the usage since a day, the latest day first."""
    query = (
        "SELECT user, day, requests, prompt_tokens, completion_tokens, round(seconds, 6) FROM usage"
        " WHERE day >= ? ORDER BY day DESC, user"
    )
    with database.transaction(writes=False) as db:
        return [DailyUsage(*row) for row in db.execute(query, [since])]


class Recorder:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._unwritten: dict[tuple[str, str], DailyUsage] = {}
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def record(self, user: str, prompt_tokens: int, completion_tokens: int, seconds: float) -> None:
        self._add(DailyUsage(user, date.today().isoformat(), 1, prompt_tokens, completion_tokens, seconds))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _add(self, row: DailyUsage) -> None:
        with self._changed:
            total = self._unwritten.setdefault((row.user, row.day), DailyUsage(row.user, row.day))
            total.requests += row.requests
            total.prompt_tokens += row.prompt_tokens
            total.completion_tokens += row.completion_tokens
            total.seconds += row.seconds
            self._changed.notify()

    def _keep_writing(self) -> None:
        is_last = has_failed = False
        while not is_last:
            with self._changed:
                if has_failed:
                    self._changed.wait_for(lambda: self._closed, WRITE_AGAIN_SECONDS)
                self._changed.wait_for(lambda: self._unwritten or self._closed)
                taken, self._unwritten, is_last = list(self._unwritten.values()), {}, self._closed
            try:
                if taken:
                    with self.database.transaction() as db:
                        db.executemany(ADD, map(astuple, taken))
                has_failed = False
            except UserError as error:
                if not has_failed:
                    log.warning("Usage cannot be saved yet: %s", error)
                has_failed = True
                for row in taken:
                    self._add(row)
