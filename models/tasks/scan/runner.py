"""Shows the model the frames of a scan's windows, and puts each window on the timeline once it is answered."""

import base64
import bisect
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from ...conversation import Cue, Reply
from ...errors import UserError
from ...utils.i18n import Text
from ..pace import Pace, TaskProgress
from . import footage
from .asker import Asker, Question
from .footage import RecordingPart
from .strategies import Job, Query, ScanStrategy
from .timeline import Timeline, Window

PIXELS = 1280 * 720  # in a frame, unless --max-pixels says otherwise


@dataclass(frozen=True)
class WindowResult:
    window: Window
    thumbnail: bytes  # a small JPEG


class ScanRunner:
    def __init__(
        self,
        asker: Asker,
        strategy: ScanStrategy,
        parts: list[RecordingPart],
        timeline: Timeline,
        folder: Path,
        emit: Callable[[TaskProgress | WindowResult], None],
    ) -> None:
        """`folder` holds the frames of the requests that are under way."""
        self._asker, self._strategy, self._parts, self._folder, self._emit = asker, strategy, parts, folder, emit
        self.timeline, self.frames_done = timeline, 0
        self._jobs: dict[int, list[Job]] = {}  # by reel, once it has been divided
        self._finished: set[Job] = set()
        self._pace, self._lock = Pace(Text("Watching"), 0), threading.RLock()

    def run(self, divide: Callable[[int], list[Job]]) -> None:
        """`divide` gives a reel's windows, by its number."""
        self._watch(divide)
        for job in self._strategy.rechecks():
            self._jobs[next(number for number, part in enumerate(self._parts) if part is job.part)].append(job)
        self._watch(divide)

    def _watch(self, divide: Callable[[int], list[Job]]) -> None:
        """A second round is for a model that took less than it got."""
        while len(self._jobs) < len(self._parts) or len(self._finished) < sum(map(len, self._jobs.values())):
            try:
                self._asker.ask(self._questions(divide))
            except UserError as error:
                self._strategy.make_room(error)

    @property
    def untold(self) -> list[Cue]:
        """The words for which their windows' requests had no room."""
        return [cue for jobs in self._jobs.values() for job in jobs for cue in job.untold]

    def _questions(self, divide: Callable[[int], list[Job]]) -> Iterator[Question]:
        """Runs in the pool's thread, only as far ahead as the backend has room."""
        for number, part in enumerate(self._parts):
            if number not in self._jobs:
                self._jobs[number] = divide(number)
            wanted: list[tuple[Job, int]] = []
            for job in (job for job in self._jobs[number] if job not in self._finished):
                job.queries = self._strategy.plan(job)
                recalled = (self._asker.recall(self._key(job, query)) for query in job.queries)
                job.answers = {index: answer for index, answer in enumerate(recalled) if answer is not None}
                wanted += [(job, index) for index in range(len(job.queries)) if index not in job.answers]
                if len(job.answers) == len(job.queries):
                    self._pace.done_before += len(job.segment.samples)
                    self._finish(job)
            self._emit(self.progress())
            if wanted:
                yield from self._with_frames(part, wanted)

    def _key(self, job: Job, query: Query) -> tuple[object, ...]:
        frames = [(sample.frame, job.time(sample)) for sample in query.samples]
        return job.part.media.pixels_key, frames, query.text, self._strategy.generation.model_dump()

    def _with_frames(self, part: RecordingPart, wanted: list[tuple[Job, int]]) -> Iterator[Question]:
        frames = sorted({sample.frame for job, index in wanted for sample in job.queries[index].samples})
        manager, cancelled = self._asker.manager, self._asker.cancelled
        pixels, latest = self._strategy.generation.max_pixels or PIXELS, (-1, Image.Image())
        with contextlib.closing(footage.pictures(manager, part.media, frames, pixels, cancelled)) as read:
            numbered = zip(frames, read, strict=True)
            for job, index in wanted:
                query, files, thumbnail = job.queries[index], [], b""
                for place, sample in enumerate(query.samples):
                    latest = latest if latest[0] == sample.frame else next(numbered)
                    files.append(self._folder / f"{part.recording.index} {job.segment.start} {index} {place}.jpg")
                    latest[1].save(files[-1], quality=95, subsampling=0)
                    thumbnail = footage.thumbnail(latest[1]) if place == len(query.samples) // 2 else thumbnail
                yield Question(
                    self._key(job, query),
                    self._strategy.request(job, query, files),
                    functools.partial(
                        _read, self._strategy, query, thumbnail if index == len(job.queries) // 2 else b""
                    ),
                    functools.partial(self._answered, job, index, files),
                )

    def _answered(self, job: Job, index: int, files: list[Path], answer: Any) -> None:
        for file in files:
            file.unlink()
        if answer is not None:
            job.answers[index] = answer
            if len(job.answers) == len(job.queries):
                self._finish(job)
        self._emit(self.progress())

    def _finish(self, job: Job) -> None:
        part, segment, timeline = job.part, job.segment, self.timeline
        times = tuple(dict.fromkeys(map(job.time, segment.samples)))
        with self._lock:
            text, timeline.matches = self._strategy.conclude(job)
            self._finished.add(job)
            self.frames_done += len(segment.samples)
            if job.is_recheck:
                return
            start, end = part.on_timeline(segment.start), part.on_timeline(segment.end)
            self.add(window := Window(start, end, segment.still, times, part.recording.file, text))
        thumbnail = max(answer.get("thumbnail", "") for answer in job.answers.values())
        job.answers = {}
        self._emit(WindowResult(window, base64.b64decode(thumbnail)))

    def add(self, window: Window) -> None:
        """The list is replaced, not changed, since another thread may be reading it."""
        with self._lock:
            windows = self.timeline.windows
            place = bisect.bisect(windows, window.start, key=lambda one: one.start)
            self.timeline.windows = [*windows[:place], window, *windows[place:]]

    def progress(self) -> TaskProgress:
        """Counted in frames. Files that have not been divided yet are taken to be as busy as those that have."""
        divided = dict(self._jobs)
        frames = sum(len(job.segment.samples) for jobs in divided.values() for job in jobs)
        lengths = [part.end - part.start for part in self._parts]
        self._pace.total = frames * sum(lengths) / sum(lengths[number] for number in divided)
        return self._pace.at(self.frames_done)


def _read(strategy: ScanStrategy, query: Query, thumbnail: bytes, reply: Reply) -> dict[str, Any] | None:
    kept = strategy.read(query, reply)
    return kept and kept | {"thumbnail": base64.b64encode(thumbnail).decode()}
