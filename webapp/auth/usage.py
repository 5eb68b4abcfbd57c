"""Tokens and card time by user, day and model. Its own thread writes them, so that no request waits for the disk."""

import logging
import threading
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass, replace
from datetime import date
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from models.errors import UserError
from models.utils.lru import Lru
from webapp.auth.access import ANONYMOUS
from webapp.auth.database import Database

if TYPE_CHECKING:
    from models.serving.answer import Answer

WRITE_AGAIN_SECONDS = 2
COUNT_SECONDS = 1  # between two counts of what is running, which is the most that a kill can lose
REMEMBERED_REQUESTS = 10_000
ADD = """
    INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (user, day, model) DO UPDATE SET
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
    model: str = ""  # empty in a total, and for the time before models were told apart

    def add(self, other: "DailyUsage") -> None:
        self.requests += other.requests
        self.prompt_tokens += other.prompt_tokens
        self.completion_tokens += other.completion_tokens
        self.seconds += other.seconds


def rows(database: Database, since: str = "") -> list[DailyUsage]:
    """Gives the usage since a day, the latest day first."""
    with database.transaction(writes=False) as db:
        found = [DailyUsage(*row) for row in db.execute("SELECT * FROM usage WHERE day >= ?", [since])]
    found.sort(key=lambda row: (row.user, row.model))
    return [replace(row, seconds=round(row.seconds, 6)) for row in sorted(found, key=lambda row: row.day, reverse=True)]


def totals(days: Iterable[DailyUsage]) -> tuple[list[DailyUsage], DailyUsage]:
    """Adds up the days for each user, the busiest first, and for everyone."""
    users: dict[str, DailyUsage] = {}
    everyone = DailyUsage("", "")
    for row in days:
        users.setdefault(row.user, DailyUsage(row.user, "")).add(row)
        everyone.add(row)
    return sorted(users.values(), key=lambda one: -one.seconds), everyone


class Recorder:
    def __init__(self, database: Database, unfinished: Callable[[], Iterable["Answer"]]) -> None:
        self.database = database
        self._unfinished = unfinished
        self._counted: WeakKeyDictionary[Answer, tuple[int, int, float]] = WeakKeyDictionary()
        self._counted_requests = Lru[bool](REMEMBERED_REQUESTS)
        self._unwritten: dict[tuple[str, str, str], DailyUsage] = {}
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def record(self, answer: "Answer") -> None:
        """Adds what an answer has spent since it was last recorded.

        All the answers that one HTTP request or one scan asks for are one request, and a prefetch is none.
        """
        sender = answer.request.sender
        with self._changed:
            spent = (answer.spent.prompt_tokens, answer.spent.completion_tokens, answer.card_seconds)
            before = self._counted.get(answer, (0, 0, 0.0))
            if spent == before:
                return
            self._counted[answer] = spent
            is_new = not answer.request.is_prefetch and not self._counted_requests.get(sender.request_id)
            self._counted_requests.put(sender.request_id, True)
            more = (spent[0] - before[0], spent[1] - before[1], spent[2] - before[2])
            model = answer.model.names[-1] if answer.model.names else ""
            self._add(DailyUsage(sender.name or ANONYMOUS, date.today().isoformat(), int(is_new), *more, model))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _add(self, row: DailyUsage) -> None:
        with self._changed:
            empty = DailyUsage(row.user, row.day, model=row.model)
            self._unwritten.setdefault((row.user, row.day, row.model), empty).add(row)
            self._changed.notify()

    def _keep_writing(self) -> None:
        is_last = has_failed = False
        while not is_last:
            with self._changed:
                if has_failed:
                    self._changed.wait_for(lambda: self._closed, WRITE_AGAIN_SECONDS)
                self._changed.wait_for(lambda: self._unwritten or self._closed, COUNT_SECONDS)
                for answer in self._unfinished():
                    self.record(answer)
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
