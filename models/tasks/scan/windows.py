"""Shows the model the frames of a scan's windows, and puts each window on the timeline once it is answered."""

import base64
import bisect
import contextlib
import functools
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from ...conversation import Cue, Request
from ...errors import UserError
from ...media import frames
from ...media.windows import Sample, Segment
from ...notes import Note, Text
from ...results import Reply
from ...settings import Generation
from ..asker import Asker, Question
from ..footage import RecordingPart
from ..pace import Pace, TaskProgress
from .timeline import Match, Timeline, Window, WindowResult

MATCHING_SHARE = 0.05  # of the time, at most, goes into drawing the matches so far


@dataclass(frozen=True)
class Query:
    """One request about some of a window's frames."""

    samples: tuple[Sample, ...]
    text: str
    extra_tokens: int = 0  # that its answer may have, for the words in it


@dataclass(eq=False)
class PendingWindow:
    """A window while it is asked about. Its times are the file's own, so no answer depends on the files around it."""

    part: RecordingPart
    segment: Segment
    cues: list[Cue]  # the words that begin in it, or else those that go on through it
    queries: list[Query] = field(default_factory=list)
    answers: dict[int, dict[str, Any]] = field(default_factory=dict)  # by query

    def time(self, sample: Sample) -> float:
        return round(self.part.media.source.times[sample.frame], 3)


class Strategy(ABC):
    """What is asked about each window, and what is made of the answers."""

    generation: Generation

    @abstractmethod
    def plan(self, window: PendingWindow) -> list[Query]: ...

    @abstractmethod
    def request(self, part: RecordingPart, query: Query, pictures: dict[int, Image.Image]) -> Request:
        """`pictures` has the query's frames, by their numbers."""

    @abstractmethod
    def read(self, query: Query, reply: Reply) -> dict[str, Any] | None:
        """Returns what is kept of a reply, or None if the window must be planned and asked about again."""

    @abstractmethod
    def conclude(self, window: PendingWindow) -> str:
        """Takes in a window's answers, and returns its text."""

    @abstractmethod
    def finish(self, timeline: Timeline) -> list[Note]:
        """Puts on the timeline what follows from all the answers, and returns the notes on that."""

    def matches(self) -> list[Match]:
        """The matches among the windows that have been concluded."""
        return []

    def make_room(self, error: UserError) -> None:
        """Raises the error again, unless the next plans can avoid it."""
        raise error


class WindowQueue:
    """Takes a scan's windows from their files through the model to the timeline."""

    def __init__(
        self,
        asker: Asker,
        strategy: Strategy,
        parts: list[RecordingPart],
        timeline: Timeline,
        divide: Callable[[RecordingPart], list[PendingWindow]],
        emit: Callable[[TaskProgress | WindowResult], None],
        leave_out: Callable[[str, UserError], None],
    ) -> None:
        """`leave_out` is given the name of a file that fails."""
        self._asker = asker
        self._strategy = strategy
        self._parts = parts
        self._timeline = timeline
        self._divide = divide
        self._emit = emit
        self._leave_out = leave_out
        self._windows: dict[RecordingPart, list[PendingWindow]] = {}  # of the parts that have been divided
        self._frames = 0  # of those parts
        self._seconds = 0.0
        self._all_seconds = sum(part.end - part.start for part in parts)
        self._finished: set[PendingWindow] = set()
        self.frames_done = 0
        self._next_matching = 0.0
        self._pace = Pace(Text("Watching"), 0, at_once=asker.width)
        self._lock = threading.RLock()

    def run(self) -> None:
        """A further pass is for a model that took less than it was given."""
        while len(self._windows) < len(self._parts) or len(self._finished) < sum(map(len, self._windows.values())):
            try:
                self._asker.ask(self._questions())
            except UserError as error:
                self._strategy.make_room(error)
        self._draw_matches()

    def _questions(self) -> Iterator[Question]:
        """Runs in the asker's thread, only as far ahead as the backend has room."""
        for part in self._parts:
            try:
                if part not in self._windows:
                    self._windows[part] = self._divide(part)
                    self._frames += sum(len(window.segment.samples) for window in self._windows[part])
                    self._seconds += part.end - part.start
                if wanted := self._unanswered(part):
                    yield from self._with_frames(part, wanted)
            except UserError as error:
                if len(self._parts) == 1 or error.code == "unavailable":
                    raise
                self._give_up(part, error)

    def _unanswered(self, part: RecordingPart) -> list[tuple[PendingWindow, int]]:
        """Lists the queries whose frames must be decoded. A window whose answers are all stored is finished here."""
        wanted: list[tuple[PendingWindow, int]] = []
        for window in self._windows[part]:
            if window in self._finished:
                continue
            window.queries = self._strategy.plan(window)
            recalled = (self._asker.recall(self._key(window, query)) for query in window.queries)
            window.answers = {number: answer for number, answer in enumerate(recalled) if answer is not None}
            wanted += [(window, number) for number in range(len(window.queries)) if number not in window.answers]
            if len(window.answers) == len(window.queries):
                self._pace.done_before += len(window.segment.samples)
                self._finish(window)
        self._emit(self.progress())
        return wanted

    def _give_up(self, part: RecordingPart, error: UserError) -> None:
        """What is left of a file that has been deleted or damaged goes on the timeline as windows with no frames."""
        self._leave_out(part.recording.file, error)
        with self._lock:
            if part not in self._windows:
                self._add(part, part.start, part.end)
            for window in self._windows.setdefault(part, []):
                if window not in self._finished:
                    self._add(part, window.segment.start, window.segment.end)
                self._finished.add(window)

    def _key(self, window: PendingWindow, query: Query) -> tuple[object, ...]:
        shown = [(sample.frame, window.time(sample)) for sample in query.samples]
        return window.part.media.pixels_key, shown, query.text, self._strategy.generation.model_dump()

    def _with_frames(self, part: RecordingPart, wanted: list[tuple[PendingWindow, int]]) -> Iterator[Question]:
        """The file is decoded in one pass, since each query begins at or after the last frame of the one before."""
        numbers = sorted({sample.frame for window, number in wanted for sample in window.queries[number].samples})
        pixels = self._strategy.generation.max_pixels or frames.PIXELS
        decoded = frames.pictures(self._asker.manager.loader, part.media, numbers, pixels, self._asker.cancelled)
        with contextlib.closing(decoded):
            pictures: dict[int, Image.Image] = {}
            for window, number in wanted:
                query = window.queries[number]
                own = dict.fromkeys(sample.frame for sample in query.samples)
                pictures = {frame: pictures.get(frame) or next(decoded) for frame in own}
                thumbnail = b""
                if number == len(window.queries) // 2:
                    thumbnail = frames.thumbnail(pictures[query.samples[len(query.samples) // 2].frame])
                yield Question(
                    self._key(window, query),
                    self._strategy.request(part, query, pictures),
                    functools.partial(self._read, query, thumbnail),
                    functools.partial(self._answered, window, number),
                )

    def _read(self, query: Query, thumbnail: bytes, reply: Reply) -> dict[str, Any] | None:
        kept = self._strategy.read(query, reply)
        return kept and kept | {"thumbnail": base64.b64encode(thumbnail).decode()}

    def _answered(self, window: PendingWindow, number: int, answer: Any) -> None:
        if answer is not None:
            window.answers[number] = answer
            if len(window.answers) == len(window.queries):
                self._finish(window)
        self._emit(self.progress())

    def _finish(self, window: PendingWindow) -> None:
        part = window.part
        segment = window.segment
        times = tuple(dict.fromkeys(part.on_timeline(window.time(sample)) for sample in segment.samples))
        with self._lock:
            if window in self._finished:  # its file was given up while this answer was under way
                return
            text = self._strategy.conclude(window)
            self._finished.add(window)
            self.frames_done += len(segment.samples)
            if time.monotonic() >= self._next_matching:
                self._draw_matches()
            added = self._add(part, segment.start, segment.end, segment.still, times, text)
        thumbnail = max(answer.get("thumbnail", "") for answer in window.answers.values())
        window.answers = {}
        self._emit(WindowResult(added, base64.b64decode(thumbnail)))

    def _draw_matches(self) -> None:
        began = time.monotonic()
        self._timeline.matches = self._timeline.in_order_of_time(map(self._timeline.located, self._strategy.matches()))
        self._next_matching = began + (time.monotonic() - began) / MATCHING_SHARE

    def _add(
        self,
        part: RecordingPart,
        start: float,
        end: float,
        still: bool = False,
        timestamps: tuple[float, ...] = (),
        text: str = "",
    ) -> Window:
        start, end = part.on_timeline(start), part.on_timeline(end)
        window = Window(start=start, end=end, still=still, timestamps=timestamps, file=part.recording.file, text=text)
        window = self._timeline.located(window)
        bisect.insort(self._timeline.windows, window, key=lambda one: one.start)
        return window

    def progress(self) -> TaskProgress:
        """Counts in frames. Files that have not been divided yet are taken to be as busy as those that have."""
        self._pace.total = self._frames * self._all_seconds / (self._seconds or 1)
        return self._pace.at(self.frames_done)
