"""Watches footage of any length: finds where it changes, shows the model those moments, and sums up."""

import base64
import bisect
import contextlib
import functools
import itertools
import queue
import tempfile
import threading
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from ..conversation import Attachment, Cue, Progress, Reply, Sender
from ..errors import UserError, unavailable
from ..manager import Manager
from ..media import recordings
from ..media.notes import describe_source
from ..settings import Generation
from ..utils.cache import Cache
from ..utils.i18n import Text
from ..utils.slots import CancelledError
from . import footage
from .asker import Asker, Question
from .footage import Reel
from .pace import Pace, TaskProgress
from .summary import summarize
from .timeline import ScanOptions, Timeline, Window
from .watchers import Describer, Finder, Job, Look, Watcher
from .windows import STEP_SECONDS, Divider

FRAMES, FRAMES_ON_CPU = 20, 8  # in a window, unless --max-frames says otherwise; 20 cover 30 seconds
PIXELS = 1280 * 720  # in a frame, unless --max-pixels says otherwise
WINDOW_TOKENS, SUMMARY_TOKENS = 128, 384  # unless --max-new-tokens says otherwise
NOTED_FILES = 20  # the most notes on single files, of which a night may have hundreds
TICK = 0.1


@dataclass(frozen=True)
class Watched:
    window: Window
    thumbnail: bytes  # a small JPEG


class Scan:
    """Iterate over it once. `timeline` may be read at any time, and is complete when the loop ends."""

    def __init__(
        self,
        manager: Manager,
        files: list[Attachment],
        options: ScanOptions,
        generation: Generation,
        shares_backend: bool = False,
        answers: Cache | None = None,
        clocks: Mapping[int, str] | None = None,
        sender: Sender | None = None,
    ) -> None:
        """The model's answers and the thumbnails are kept in `answers`, or else in the manager's cache.

        `clocks` are the times of day that the user gave for single files, by their index.
        """
        if options.clock:
            recordings.check_clock(options.clock)
        if options.find and options.prompt:
            raise UserError("--find asks its own question. Give either --find or --prompt.")
        self.manager, self.files, self.options, self.shares_backend = manager, files, options, shares_backend
        self.sender = sender or Sender()
        self.generation, self.timeline = generation, Timeline(find=options.find)
        self._cancelled, self._lock = threading.Event(), threading.Lock()
        self._events: queue.SimpleQueue[TaskProgress | Watched | BaseException | None] = queue.SimpleQueue()
        self._jobs: dict[int, list[Job]] = {}  # by reel, once it has been divided
        self._finished: set[Job] = set()
        self._answers = answers or manager.cache
        self._file_notes: list[str] = []
        self._clocks = dict(clocks or {})

    def cancel(self) -> None:
        """From any thread. The loop then raises CancelledError."""
        self._cancelled.set()

    def __iter__(self) -> Iterator[TaskProgress | Watched]:
        return self.events()

    def events(self) -> Generator[TaskProgress | Watched, None, None]:
        """Closing it stops the scan."""
        (thread := threading.Thread(target=self._work, daemon=True)).start()
        try:
            while event := self._events.get():
                if isinstance(event, BaseException):
                    raise unavailable(event) if isinstance(event, OSError) else event
                yield event
        finally:
            self.cancel()
            thread.join()

    def _work(self) -> None:
        try:
            with (
                tempfile.TemporaryDirectory(prefix="shardchat-", ignore_cleanup_errors=True) as folder,
                ThreadPoolExecutor(1) as ahead,
            ):
                try:
                    self._run(Path(folder), ahead)
                finally:
                    self.cancel()
                    ahead.shutdown(cancel_futures=True)
            self._events.put(None)
        except BaseException as error:
            self._events.put(error)

    def _run(self, folder: Path, ahead: ThreadPoolExecutor) -> None:
        self._folder, self._reels = folder, self._open()
        self._looking = TaskProgress(Text("Looking for change"))
        self._changes = [ahead.submit(self._find_changes, reel) for reel in self._reels]
        while self.manager.state in ("loading", "switching", "restarting"):
            self._pause(TaskProgress(self.manager.progress.text))
        if self.manager.state == "failed":
            raise UserError(self.manager.error, "unavailable")
        self._asker = Asker(self.manager, self._cancelled, self.shares_backend, self._answers, self.sender)
        watcher = self._watcher()
        self._pace, self._frames_done = Pace(Text("Watching"), 0), 0
        while not self._is_watched():  # again only if the model takes less at once than it was given
            try:
                self._asker.ask(self._questions(watcher))
            except UserError as error:
                watcher.make_room(error)
        self._note(*watcher.notes())
        if not self.options.find:
            self._sum_up()
        if cause := self._answers.failure:
            self._note(Text("The data folder cannot be written ({cause}), so a scan cannot resume.", cause=cause))

    def _pause(self, progress: TaskProgress) -> None:
        self._events.put(progress)
        if self._cancelled.wait(TICK):
            raise CancelledError

    def _note(self, *notes: str) -> None:
        with self._lock:
            self.timeline.notes = list(dict.fromkeys([*self.timeline.notes, *notes]))

    def _note_on_file(self, *notes: str) -> None:
        self._file_notes += notes
        self._note(*self._file_notes[:NOTED_FILES])
        if len(self._file_notes) > NOTED_FILES:
            self._note(Text("Further notes on single files are left out."))

    def _open(self) -> list[Reel]:
        """One bad file among several costs only its own part of the night."""
        videos, pace = [], Pace(Text("Opening the files"), len(self.files))
        for index, file in enumerate(self.files):
            self._events.put(pace.at(index) if len(self.files) > 1 else TaskProgress(pace.step))
            chosen = replace(file, crop=self.options.crop)
            try:
                videos.append(footage.open_video(self.manager, index, chosen, self._cancelled))
            except UserError as error:
                if not videos and index == len(self.files) - 1:
                    raise
                self._note(error.text)
        first = {videos[0].index: self.options.clock} if self.options.clock else {}
        self.timeline.files = recordings.lay_out(videos, self._clocks | first)
        reels, notes = footage.in_range(videos, self.timeline.files, self.options)
        self._note(*recordings.clock_notes(self.timeline.files), *notes)
        self.timeline.duration = self.timeline.files[-1].end
        self._note_on_file(*(note for reel in reels for note in describe_source(reel.media)))
        return reels

    def _find_changes(self, reel: Reel) -> list[int]:
        pace = Pace(Text("Looking for change in '{name}'", name=reel.recording.file), reel.end - reel.start)

        def report(seconds: float) -> None:
            self._looking = pace.at(seconds)

        report(0)
        return footage.changes(self.manager, reel, self._cancelled, report)

    def _limited(self, tokens: int) -> Generation:
        """Small models ramble, so the usual limit on an answer is lowered, unless the user has set another."""
        is_usual = self.generation.max_new_tokens == Generation().max_new_tokens and self.generation.thinking == "off"
        generation = self.generation.replace(fps=None, max_frames=None, speech="off")
        return generation.replace(max_new_tokens=tokens) if is_usual else generation

    def _watcher(self) -> Watcher:
        if not self.options.find:
            return Describer(self._asker, self.options.prompt, self._limited(WINDOW_TOKENS))
        self._events.put(TaskProgress(Text("Trying the model on pictures whose answers are known")))
        return Finder(self._asker, self.options.find, self._limited(WINDOW_TOKENS), self._folder)

    def _is_watched(self) -> bool:
        is_divided = len(self._jobs) == len(self._reels)
        return is_divided and all(job in self._finished for jobs in self._jobs.values() for job in jobs)

    def _divide(self, reel: Reel, changes: Future[list[int]]) -> list[Job]:
        while not changes.done():
            self._pause(self._looking if not self._frames_done else self._progress())
            with contextlib.suppress(TimeoutError):
                changes.exception(5 * TICK)
        most = self.generation.max_frames or (FRAMES_ON_CPU if self._asker.on_cpu else FRAMES)
        step = 1 / self.generation.fps if self.generation.fps else STEP_SECONDS
        divider = Divider(reel.media.source.times, self.options.window, most, step, bool(self.options.find))
        if isinstance(error := changes.exception(), UserError) and len(self._reels) > 1:
            self._note(error.text)
            with self._lock:
                self._add(
                    Window(reel.on_timeline(reel.start), reel.on_timeline(reel.end), False, (), reel.recording.file)
                )
            return []
        stretches, cues = list(divider.divide(changes.result(), reel.start, reel.end)), self._listen(reel)
        starts = [cue.start for cue in cues]
        edges = [0, *(bisect.bisect_left(starts, reel.on_timeline(one.start)) for one in stretches[1:]), len(cues)]
        return [Job(reel, one, cues[a:b]) for one, (a, b) in zip(stretches, itertools.pairwise(edges), strict=True)]

    def _listen(self, reel: Reel) -> list[Cue]:
        """Nothing that is said tells whether a thing is in view, so a search listens only if it is told to."""
        generation, paces = self.generation, dict[str, Pace]()
        if self.options.find and generation.speech == "auto":
            generation = generation.replace(speech="subtitles")

        def report(progress: Progress) -> None:
            step = Progress(progress.stage, place := progress.done * (progress.stage == "queue")).text
            pace = paces.setdefault(step, Pace(step, 0 if place else progress.total, progress.done))
            self._events.put(pace.at(progress.done))

        heard = self.manager.transcribe(reel.attachment, generation, self._cancelled, report)
        cues = [Cue(reel.on_timeline(cue.start), reel.on_timeline(cue.end), cue.text) for cue in heard.cues]
        self.timeline.transcript = self.timeline.transcript + cues
        self._note_on_file(*heard.notes)
        return cues

    def _questions(self, watcher: Watcher) -> Iterator[Question]:
        """Runs in the pool's thread, only as far ahead as the backend has room."""
        for number, (reel, changes) in enumerate(zip(self._reels, self._changes, strict=True)):
            if number not in self._jobs:
                self._jobs[number] = self._divide(reel, changes)
            wanted: list[tuple[Job, int]] = []
            for job in (job for job in self._jobs[number] if job not in self._finished):
                job.looks = watcher.plan(job)
                recalled = (self._asker.recall(self._key(watcher, job, look)) for look in job.looks)
                job.answers = {index: answer for index, answer in enumerate(recalled) if answer is not None}
                wanted += [(job, index) for index in range(len(job.looks)) if index not in job.answers]
                if len(job.answers) == len(job.looks):
                    self._pace.done_before += len(job.stretch.moments)
                    self._finish(watcher, job)
            self._events.put(self._progress())
            if wanted:
                yield from self._with_frames(watcher, reel, wanted)

    def _key(self, watcher: Watcher, job: Job, look: Look) -> tuple[object, ...]:
        frames = [(moment.frame, job.time(moment)) for moment in look.moments]
        return job.reel.media.pixels_key, frames, look.text, watcher.generation.model_dump()

    def _with_frames(self, watcher: Watcher, reel: Reel, wanted: list[tuple[Job, int]]) -> Iterator[Question]:
        frames = sorted({moment.frame for job, index in wanted for moment in job.looks[index].moments})
        pixels, latest = self.generation.max_pixels or PIXELS, (-1, Image.Image())
        with contextlib.closing(footage.pictures(self.manager, reel.media, frames, pixels, self._cancelled)) as read:
            numbered = zip(frames, read, strict=True)
            for job, index in wanted:
                look, files, thumbnail = job.looks[index], [], b""
                for place, moment in enumerate(look.moments):
                    latest = latest if latest[0] == moment.frame else next(numbered)
                    files.append(self._folder / f"{reel.recording.index} {job.stretch.start} {index} {place}.jpg")
                    latest[1].save(files[-1], quality=95, subsampling=0)
                    thumbnail = footage.thumbnail(latest[1]) if place == len(look.moments) // 2 else thumbnail
                yield Question(
                    self._key(watcher, job, look),
                    watcher.request(job, look, files),
                    functools.partial(_read, watcher, look, thumbnail if index == len(job.looks) // 2 else b""),
                    functools.partial(self._answered, watcher, job, index, files),
                )

    def _answered(self, watcher: Watcher, job: Job, index: int, files: list[Path], answer: Any) -> None:
        for file in files:
            file.unlink()
        if answer is not None:
            job.answers[index] = answer
            if len(job.answers) == len(job.looks):
                self._finish(watcher, job)
        self._events.put(self._progress())

    def _finish(self, watcher: Watcher, job: Job) -> None:
        reel, stretch, timeline = job.reel, job.stretch, self.timeline
        times = tuple(dict.fromkeys(map(job.time, stretch.moments)))
        with self._lock:
            text, timeline.matches = watcher.conclude(job)
            start, end = reel.on_timeline(stretch.start), reel.on_timeline(stretch.end)
            self._add(window := Window(start, end, stretch.still, times, reel.recording.file, text))
            self._finished.add(job)
            self._frames_done += len(stretch.moments)
        thumbnail = max(answer.get("thumbnail", "") for answer in job.answers.values())
        job.answers = {}
        self._events.put(Watched(window, base64.b64decode(thumbnail)))

    def _add(self, window: Window) -> None:
        """The list is replaced, not changed, since another thread may be reading it."""
        windows = self.timeline.windows
        place = bisect.bisect(windows, window.start, key=lambda one: one.start)
        self.timeline.windows = [*windows[:place], window, *windows[place:]]

    def _progress(self) -> TaskProgress:
        """Counted in frames. Files that have not been divided yet are taken to be as busy as those that have."""
        divided = dict(self._jobs)
        frames = sum(len(job.stretch.moments) for jobs in divided.values() for job in jobs)
        lengths = [reel.end - reel.start for reel in self._reels]
        self._pace.total = frames * sum(lengths) / sum(lengths[number] for number in divided)
        return self._pace.at(self._frames_done)

    def _sum_up(self) -> None:
        self._events.put(TaskProgress(Text("Summing up")))
        notes = [Cue(window.start, window.end, window.text) for window in self.timeline.windows]
        untold = [cue for jobs in self._jobs.values() for job in jobs for cue in job.untold]
        notes += [replace(cue, text=f'Someone says: "{cue.text}"') for cue in untold]
        notes.sort(key=lambda note: note.start)
        try:
            self.timeline.summary = summarize(self._asker, notes, self.options.prompt, self._limited(SUMMARY_TOKENS))
        except UserError as error:
            if error.code == "unavailable":
                raise
            self._note(Text("There is no summary. {cause}", cause=error))


def _read(watcher: Watcher, look: Look, thumbnail: bytes, reply: Reply) -> dict[str, Any] | None:
    kept = watcher.read(look, reply)
    return kept and kept | {"thumbnail": base64.b64encode(thumbnail).decode()}
