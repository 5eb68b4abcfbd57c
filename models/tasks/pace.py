"""How far a task is, and how long the rest will take."""

import threading
import time
from dataclasses import dataclass

from ..conversation import Progress
from ..notes import Text
from ..utils.units import format_time

SETTLING_SECONDS = 2.0  # a rate that was measured over less is not worth showing


@dataclass(frozen=True)
class TaskProgress:
    step: Text
    done: float = 0
    total: float = 0
    seconds_left: float | None = None

    @property
    def text(self) -> Text:
        if not self.total:
            return self.step
        text = Text("{stage}: {percent}%", stage=self.step, percent=int(100 * self.done / self.total))
        if self.seconds_left is None:
            return text
        return Text("{progress}, about {time} left", progress=text, time=format_time(self.seconds_left + 0.999))


class Pace:
    """The pace of one step, measured between its advances.

    So neither the start-up before the first advance counts, nor work that an earlier run had done.
    """

    def __init__(self, step: Text, total: float, done_before: float = 0, at_once: int = 1) -> None:
        """`at_once` pieces of work run side by side, and may then end in bursts."""
        self.step = step
        self.total = total
        self.done_before = done_before
        self._at_once = at_once
        self._began = time.monotonic()
        self._first: list[tuple[float, float]] = []  # the time and the work at each advance of the first burst
        self._advances = 0
        self.worked = 0.0
        self._rate: float | None = None
        self._lock = threading.Lock()

    def at(self, done: float) -> TaskProgress:
        with self._lock:
            if done - self.done_before > self.worked:
                self._advance(time.monotonic(), done - self.done_before)
            left = max(0, self.total - done) / self._rate if self._rate else None
        return TaskProgress(self.step, done, self.total, left)

    def _advance(self, now: float, worked: float) -> None:
        """Measures from the same place in the first burst, since the rate within a burst says nothing."""
        if self._advances < self._at_once:
            self._first.append((now, worked))
            since, worked_then = self._first[0]
            least_seconds = max(SETTLING_SECONDS, since - self._began)  # longer than a burst can be from the next
        else:
            since, worked_then = self._first[self._advances % self._at_once]
            least_seconds = SETTLING_SECONDS
        if now - since >= least_seconds:
            self._rate = (worked - worked_then) / (now - since)
        self._advances += 1
        self.worked = worked


class StagePaces:
    """Adds the time left to the progress of each stage, such as listening or reading the prompt."""

    def __init__(self) -> None:
        self._paces: dict[str, Pace] = {}

    def at(self, progress: Progress) -> TaskProgress:
        if progress.stage == "queue" or not progress.total:
            return TaskProgress(progress.text)
        pace = self._paces.get(progress.stage)
        if pace is None or pace.total != progress.total or progress.done < pace.worked:  # it has begun on another file
            pace = self._paces[progress.stage] = Pace(Progress(progress.stage).text, progress.total)
        return pace.at(progress.done)
