"""Shows the model the frames of a scan's windows, and puts each window on the timeline once it is answered."""

import base64
import bisect
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from ...conversation import Cue, Reply
from ...errors import UserError
from ...media import frames as video_frames
from ...notes import Text
from ..asker import Asker, Question
from ..footage import RecordingPart
from ..pace import Pace, TaskProgress
from .strategies import Job, Query, ScanStrategy
from .timeline import Timeline, Window

PIXELS = 1280 * 720  # in a frame, unless --max-pixels says otherwise
MATCHING_SHARE = 0.05  # of the time, at most, goes into drawing the matches so far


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
        leave_out: Callable[[RecordingPart, UserError], None],
    ) -> None:
        """`folder` holds the frames of the requests that are under way. `leave_out` is told of a file that fails."""
        self._asker, self._strategy, self._parts, self._folder, self._emit = asker, strategy, parts, folder, emit
        self.timeline, self.frames_done, self._leave_out = timeline, 0, leave_out
        self._jobs: dict[RecordingPart, list[Job]] = {}  # of the parts that have been divided
        self._finished: set[Job] = set()
        self._frames, self._seconds = 0, 0.0  # of those parts
        self._all_seconds, self._match_at = sum(part.end - part.start for part in parts), 0.0
        self._pace = Pace(Text("Watching"), 0, at_once=asker.width)
        self._lock = threading.RLock()

    def run(self, divide: Callable[[RecordingPart], list[Job]]) -> None:
        self._watch(divide)
        for job in self._strategy.rechecks():
            self._jobs[job.part].append(job)
            self._frames += len(job.segment.samples)
        self._watch(divide)
        self._strategy.finish(self.timeline)

    def _watch(self, divide: Callable[[RecordingPart], list[Job]]) -> None:
        """A second round is for a model that took less than it got."""
        while len(self._jobs) < len(self._parts) or len(self._finished) < sum(map(len, self._jobs.values())):
            try:
                self._asker.ask(self._questions(divide))
            except UserError as error:
                self._strategy.make_room(error)

    def _questions(self, divide: Callable[[RecordingPart], list[Job]]) -> Iterator[Question]:
        """Runs in the pool's thread, only as far ahead as the backend has room."""
        for part in self._parts:
            try:
                if part not in self._jobs:
                    jobs = divide(part)
                    self._strategy.prepare(part)
                    self._jobs[part] = jobs
                    self._frames += sum(len(job.segment.samples) for job in self._jobs[part])
                    self._seconds += part.end - part.start
                if wanted := self._unanswered(part):
                    yield from self._with_frames(part, wanted)
            except UserError as error:
                if len(self._parts) == 1 or error.code == "unavailable":
                    raise
                self._give_up(part, error)

    def _unanswered(self, part: RecordingPart) -> list[tuple[Job, int]]:
        """Each as a window and the number of its query. A window whose answers are all stored is finished here."""
        wanted: list[tuple[Job, int]] = []
        for job in (job for job in self._jobs[part] if job not in self._finished):
            job.queries = self._strategy.plan(job)
            recalled = (self._asker.recall(self._key(job, query)) for query in job.queries)
            job.answers = {index: answer for index, answer in enumerate(recalled) if answer is not None}
            wanted += [(job, index) for index in range(len(job.queries)) if index not in job.answers]
            if len(job.answers) == len(job.queries):
                self._pace.done_before += len(job.segment.samples)
                self._finish(job)
        self._emit(self.progress())
        return wanted

    def _give_up(self, part: RecordingPart, error: UserError) -> None:
        """What is left of a file that has been deleted or damaged goes on the timeline as windows with no frames."""
        self._leave_out(part, error)
        with self._lock:
            jobs = [job for job in self._jobs.get(part, []) if job not in self._finished]
            spans = [(job.segment.start, job.segment.end) for job in jobs if not job.is_recheck]
            for start, end in spans if part in self._jobs else [(part.start, part.end)]:
                self._add(Window(part.on_timeline(start), part.on_timeline(end), False, (), part.recording.file))
            self._finished.update(jobs)
            self._jobs.setdefault(part, [])

    def _key(self, job: Job, query: Query) -> tuple[object, ...]:
        frames = [(sample.frame, job.time(sample)) for sample in query.samples]
        return job.part.media.pixels_key, frames, query.text, self._strategy.generation.model_dump()

    def _with_frames(self, part: RecordingPart, wanted: list[tuple[Job, int]]) -> Iterator[Question]:
        frames = sorted({sample.frame for job, index in wanted for sample in job.queries[index].samples})
        loader, cancelled = self._asker.manager.loader, self._asker.cancelled
        pixels, latest = self._strategy.generation.max_pixels or PIXELS, (-1, Image.Image())
        with contextlib.closing(video_frames.pictures(loader, part.media, frames, pixels, cancelled)) as read:
            numbered = zip(frames, read, strict=True)
            for job, index in wanted:
                query, files, thumbnail = job.queries[index], [], b""
                for place, sample in enumerate(query.samples):
                    latest = latest if latest[0] == sample.frame else next(numbered)
                    files.append(self._folder / f"{id(job)} {index} {place}.jpg")
                    latest[1].save(files[-1], quality=95, subsampling=0)
                    thumbnail = video_frames.thumbnail(latest[1]) if place == len(query.samples) // 2 else thumbnail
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
        times = tuple(dict.fromkeys(part.on_timeline(job.time(sample)) for sample in segment.samples))
        with self._lock:
            if job in self._finished:  # its file was given up while this answer was under way
                return
            text = self._strategy.conclude(job)
            self._finished.add(job)
            self.frames_done += len(segment.samples)
            if (now := time.monotonic()) >= self._match_at:
                timeline.matches = self._strategy.matches()
                self._match_at = now + (time.monotonic() - now) / MATCHING_SHARE
            if job.is_recheck:
                return
            start, end = part.on_timeline(segment.start), part.on_timeline(segment.end)
            self._add(window := Window(start, end, segment.still, times, part.recording.file, text))
        thumbnail = max(answer.get("thumbnail", "") for answer in job.answers.values())
        job.answers = {}
        self._emit(WindowResult(window, base64.b64decode(thumbnail)))

    def _add(self, window: Window) -> None:
        bisect.insort(self.timeline.windows, window, key=lambda one: one.start)

    def progress(self) -> TaskProgress:
        """Counted in frames. Files that have not been divided yet are taken to be as busy as those that have."""
        self._pace.total = self._frames * self._all_seconds / (self._seconds or 1)
        return self._pace.at(self.frames_done)


def on_timeline(part: RecordingPart, cue: Cue) -> Cue:
    return replace(cue, start=part.on_timeline(cue.start), end=part.on_timeline(cue.end))


def _read(strategy: ScanStrategy, query: Query, thumbnail: bytes, reply: Reply) -> dict[str, Any] | None:
    kept = strategy.read(query, reply)
    return kept and kept | {"thumbnail": base64.b64encode(thumbnail).decode()}
