"""How far a task is, and how long the rest will take."""

import time
from dataclasses import dataclass

from ..utils.i18n import Text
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
    """The pace of one step. Work that an earlier run had done does not count towards it."""

    def __init__(self, step: Text, total: float, done_before: float = 0) -> None:
        self.step, self.total, self.done_before = step, total, done_before
        self._began = time.monotonic()

    def at(self, done: float) -> TaskProgress:
        seconds, worked = time.monotonic() - self._began, done - self.done_before
        is_known = worked > 0 and seconds >= SETTLING_SECONDS
        return TaskProgress(self.step, done, self.total, seconds * (self.total - done) / worked if is_known else None)
