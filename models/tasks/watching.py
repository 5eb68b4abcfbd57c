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

from ..conversation import Cue, Reply
from ..errors import UserError
from ..utils.i18n import Text
from . import footage
from .asker import Asker, Question
from .footage import Reel
from .pace import Pace, TaskProgress
from .timeline import Timeline, Window
from .watchers import Job, Look, Watcher

PIXELS = 1280 * 720  # in a frame, unless --max-pixels says otherwise


@dataclass(frozen=True)
class Watched:
    window: Window
    thumbnail: bytes  # a small JPEG


class Watching:
    def __init__(
        self,
        asker: Asker,
        watcher: Watcher,
        reels: list[Reel],
        timeline: Timeline,
        folder: Path,
        emit: Callable[[TaskProgress | Watched], None],
    ) -> None:
        """`folder` holds the frames of the requests that are under way."""
        self._asker, self._watcher, self._reels, self._folder, self._emit = asker, watcher, reels, folder, emit
        self.timeline, self.frames_done = timeline, 0
        self._jobs: dict[int, list[Job]] = {}  # by reel, once it has been divided
        self._finished: set[Job] = set()
        self._pace, self._lock = Pace(Text("Watching"), 0), threading.RLock()

    def run(self, divide: Callable[[int], list[Job]]) -> None:
        """`divide` gives a reel's windows, by its number."""
        self._watch(divide)
        for job in self._watcher.second_looks():
            self._jobs[next(number for number, reel in enumerate(self._reels) if reel is job.reel)].append(job)
        self._watch(divide)

    def _watch(self, divide: Callable[[int], list[Job]]) -> None:
        """A second round is for a model that took less than it got."""
        while len(self._jobs) < len(self._reels) or len(self._finished) < sum(map(len, self._jobs.values())):
            try:
                self._asker.ask(self._questions(divide))
            except UserError as error:
                self._watcher.make_room(error)

    @property
    def untold(self) -> list[Cue]:
        """The words for which their windows' requests had no room."""
        return [cue for jobs in self._jobs.values() for job in jobs for cue in job.untold]

    def _questions(self, divide: Callable[[int], list[Job]]) -> Iterator[Question]:
        """Runs in the pool's thread, only as far ahead as the backend has room."""
        for number, reel in enumerate(self._reels):
            if number not in self._jobs:
                self._jobs[number] = divide(number)
            wanted: list[tuple[Job, int]] = []
            for job in (job for job in self._jobs[number] if job not in self._finished):
                job.looks = self._watcher.plan(job)
                recalled = (self._asker.recall(self._key(job, look)) for look in job.looks)
                job.answers = {index: answer for index, answer in enumerate(recalled) if answer is not None}
                wanted += [(job, index) for index in range(len(job.looks)) if index not in job.answers]
                if len(job.answers) == len(job.looks):
                    self._pace.done_before += len(job.stretch.moments)
                    self._finish(job)
            self._emit(self.progress())
            if wanted:
                yield from self._with_frames(reel, wanted)

    def _key(self, job: Job, look: Look) -> tuple[object, ...]:
        frames = [(moment.frame, job.time(moment)) for moment in look.moments]
        return job.reel.media.pixels_key, frames, look.text, self._watcher.generation.model_dump()

    def _with_frames(self, reel: Reel, wanted: list[tuple[Job, int]]) -> Iterator[Question]:
        frames = sorted({moment.frame for job, index in wanted for moment in job.looks[index].moments})
        manager, cancelled = self._asker.manager, self._asker.cancelled
        pixels, latest = self._watcher.generation.max_pixels or PIXELS, (-1, Image.Image())
        with contextlib.closing(footage.pictures(manager, reel.media, frames, pixels, cancelled)) as read:
            numbered = zip(frames, read, strict=True)
            for job, index in wanted:
                look, files, thumbnail = job.looks[index], [], b""
                for place, moment in enumerate(look.moments):
                    latest = latest if latest[0] == moment.frame else next(numbered)
                    files.append(self._folder / f"{reel.recording.index} {job.stretch.start} {index} {place}.jpg")
                    latest[1].save(files[-1], quality=95, subsampling=0)
                    thumbnail = footage.thumbnail(latest[1]) if place == len(look.moments) // 2 else thumbnail
                yield Question(
                    self._key(job, look),
                    self._watcher.request(job, look, files),
                    functools.partial(_read, self._watcher, look, thumbnail if index == len(job.looks) // 2 else b""),
                    functools.partial(self._answered, job, index, files),
                )

    def _answered(self, job: Job, index: int, files: list[Path], answer: Any) -> None:
        for file in files:
            file.unlink()
        if answer is not None:
            job.answers[index] = answer
            if len(job.answers) == len(job.looks):
                self._finish(job)
        self._emit(self.progress())

    def _finish(self, job: Job) -> None:
        reel, stretch, timeline = job.reel, job.stretch, self.timeline
        times = tuple(dict.fromkeys(map(job.time, stretch.moments)))
        with self._lock:
            text, timeline.matches = self._watcher.conclude(job)
            self._finished.add(job)
            self.frames_done += len(stretch.moments)
            if job.is_second_look:
                return
            start, end = reel.on_timeline(stretch.start), reel.on_timeline(stretch.end)
            self.add(window := Window(start, end, stretch.still, times, reel.recording.file, text))
        thumbnail = max(answer.get("thumbnail", "") for answer in job.answers.values())
        job.answers = {}
        self._emit(Watched(window, base64.b64decode(thumbnail)))

    def add(self, window: Window) -> None:
        """The list is replaced, not changed, since another thread may be reading it."""
        with self._lock:
            windows = self.timeline.windows
            place = bisect.bisect(windows, window.start, key=lambda one: one.start)
            self.timeline.windows = [*windows[:place], window, *windows[place:]]

    def progress(self) -> TaskProgress:
        """Counted in frames. Files that have not been divided yet are taken to be as busy as those that have."""
        divided = dict(self._jobs)
        frames = sum(len(job.stretch.moments) for jobs in divided.values() for job in jobs)
        lengths = [reel.end - reel.start for reel in self._reels]
        self._pace.total = frames * sum(lengths) / sum(lengths[number] for number in divided)
        return self._pace.at(self.frames_done)


def _read(watcher: Watcher, look: Look, thumbnail: bytes, reply: Reply) -> dict[str, Any] | None:
    kept = watcher.read(look, reply)
    return kept and kept | {"thumbnail": base64.b64encode(thumbnail).decode()}
