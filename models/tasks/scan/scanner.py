"""Watches footage of any length: finds where it changes, shows the model those moments, and sums up."""

import bisect
import contextlib
import itertools
import queue
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from ...backends.run import describe
from ...conversation import Attachment, Cue, Progress, Sender
from ...errors import UserError, unavailable
from ...media.fit.notes import describe_source
from ...media.footage import recordings
from ...serving.manager import Manager
from ...settings import Generation
from ...utils.cache import UserCache
from ...utils.i18n import Text
from ...utils.scratch import Scratch
from ...utils.slots import CancelledError
from ..pace import Pace, TaskProgress
from . import footage
from .asker import Asker
from .footage import RecordingPart
from .runner import ScanRunner, WindowResult
from .strategies import Describer, Finder, Job, ScanStrategy
from .summary import summarize
from .timeline import ScanOptions, Timeline, Window
from .windows import STEP_SECONDS, Divider

FRAMES, FRAMES_ON_CPU = 20, 8  # in a window, unless --max-frames says otherwise; 20 cover 30 seconds
WINDOW_TOKENS, SUMMARY_TOKENS = 128, 384  # unless --max-new-tokens says otherwise
NOTED_FILES = 20  # the most notes on single files, of which a night may have hundreds
TICK = 0.1


class Scan:
    """Iterate over it once. `timeline` may be read at any time, and is complete when the loop ends."""

    def __init__(
        self,
        manager: Manager,
        files: list[Attachment],
        options: ScanOptions,
        generation: Generation,
        shares_backend: bool = False,
        answers: UserCache | None = None,
        sender: Sender | None = None,
    ) -> None:
        """The model's answers and the thumbnails are kept in `answers`, or else in the manager's cache."""
        if options.clock:
            recordings.check_clock(options.clock)
        if options.find and options.prompt:
            raise UserError("--find asks its own question. Give either --find or --prompt.")
        self.manager, self.files, self.options, self.shares_backend = manager, files, options, shares_backend
        self.sender = sender or Sender()
        if generation.temperature and generation.seed is None:  # a scan that resumes goes on as it began
            generation = generation.replace(seed=0)
        self.generation, self.timeline = generation, Timeline(find=options.find)
        self._cancelled, self._lock = threading.Event(), threading.Lock()
        self._events: queue.SimpleQueue[TaskProgress | WindowResult | BaseException | None] = queue.SimpleQueue()
        self._cache = manager.cache.of(self.sender.user, self.sender.scope)
        self._answers = answers or self._cache
        self.unfinished: Text | None = None  # why a scan that has ended should be run again
        self._file_notes: list[str] = []

    def cancel(self) -> None:
        """From any thread. The loop then raises CancelledError."""
        self._cancelled.set()

    def __iter__(self) -> Iterator[TaskProgress | WindowResult]:
        return self.events()

    def events(self) -> Generator[TaskProgress | WindowResult, None, None]:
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
            with Scratch() as folder, ThreadPoolExecutor(1) as ahead:
                try:
                    self._run(folder, ahead)
                finally:
                    self.cancel()
                    ahead.shutdown(cancel_futures=True)
            self._events.put(None)
        except BaseException as error:
            self._events.put(error)

    def _run(self, folder: Path, ahead: ThreadPoolExecutor) -> None:
        self._folder, self._parts = folder, self._open()
        self._looking = TaskProgress(Text("Looking for change"))
        self._changes = [ahead.submit(self._find_changes, part) for part in self._parts]
        backend = self.manager.wait_until_ready(self._cancelled, lambda step: self._events.put(TaskProgress(step.text)))
        self._asker = Asker(self.manager, backend, self._cancelled, self.shares_backend, self._answers, self.sender)
        strategy = self._strategy()
        self.timeline.run = describe(backend, self._limited(self.generation, WINDOW_TOKENS))
        self._runner = ScanRunner(self._asker, strategy, self._parts, self.timeline, folder, self._events.put)
        self._runner.run(self._divide)
        self._note(*strategy.notes())
        if not self.options.find:
            self._sum_up()
        if self._asker.cut_off:
            self.unfinished = Text(
                "The time limit (--time-limit) cut off {count:,} of the answers. "
                "They are asked for again when the scan is run again.",
                count=self._asker.cut_off,
            )
            self._note(self.unfinished)
        if cause := self._answers.cache.failure:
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

    def _open(self) -> list[RecordingPart]:
        """One bad file among several costs only its own part of the night."""
        videos, pace = [], Pace(Text("Opening the files"), len(self.files))
        for index, file in enumerate(self.files):
            self._events.put(pace.at(index) if len(self.files) > 1 else TaskProgress(pace.step))
            chosen = file.select(crop=self.options.crop or file.selection.crop)
            try:
                videos.append(footage.open_video(self.manager, index, chosen, self._cancelled, self.sender.user))
            except UserError as error:
                if not videos and index == len(self.files) - 1:
                    raise
                self._note(error.text)
        if self.options.clock:
            videos[0] = replace(videos[0], attachment=videos[0].attachment.select(clock=self.options.clock))
        self.timeline.files = recordings.lay_out(videos)
        parts, notes = footage.in_range(videos, self.timeline.files, self.options)
        self._note(*recordings.clock_notes(self.timeline.files), *notes)
        self.timeline.duration = recordings.length_of(self.timeline.files)
        self._note_on_file(*(note for part in parts for note in describe_source(part.media)))
        return parts

    def _find_changes(self, part: RecordingPart) -> list[int]:
        pace = Pace(Text("Looking for change in '{name}'", name=part.recording.file), part.end - part.start)

        def report(seconds: float) -> None:
            self._looking = pace.at(seconds)

        report(0)
        return footage.changes(self.manager, self._cache, part, self._cancelled, report)

    @staticmethod
    def _limited(generation: Generation, tokens: int) -> Generation:
        """Small models ramble, so the usual limit on an answer is lowered, unless the user has set a limit."""
        is_usual = not generation.is_given("max_new_tokens") and generation.thinking == "off"
        return generation.replace(max_new_tokens=tokens) if is_usual else generation

    def _for_requests(self, tokens: int) -> Generation:
        """The scan itself chooses the frames, and finds the words."""
        return self._limited(self.generation, tokens).replace(fps=None, max_frames=None, speech="off")

    def _strategy(self) -> ScanStrategy:
        if not self.options.find:
            return Describer(self._asker, self.options.prompt, self._for_requests(WINDOW_TOKENS))
        self._events.put(TaskProgress(Text("Trying the model on pictures whose answers are known")))
        return Finder(self._asker, self.options.find, self._for_requests(WINDOW_TOKENS), self._folder)

    def _divide(self, number: int) -> list[Job]:
        part, changes = self._parts[number], self._changes[number]
        while not changes.done():
            self._pause(self._runner.progress() if self._runner.frames_done else self._looking)
            with contextlib.suppress(TimeoutError):
                changes.exception(5 * TICK)
        most = self.generation.max_frames or (FRAMES_ON_CPU if self._asker.on_cpu else FRAMES)
        step = 1 / self.generation.fps if self.generation.fps else STEP_SECONDS
        divider = Divider(part.media.source.times, self.options.window, most, step, bool(self.options.find))
        if isinstance(error := changes.exception(), UserError) and len(self._parts) > 1:
            self._note(error.text)
            start, end = part.on_timeline(part.start), part.on_timeline(part.end)
            self._runner.add(Window(start, end, False, (), part.recording.file))
            return []
        segments, cues = list(divider.divide(changes.result(), part.start, part.end)), self._listen(part)
        starts = [cue.start for cue in cues]
        edges = [0, *(bisect.bisect_left(starts, part.on_timeline(one.start)) for one in segments[1:]), len(cues)]
        return [Job(part, one, cues[a:b]) for one, (a, b) in zip(segments, itertools.pairwise(edges), strict=True)]

    def _listen(self, part: RecordingPart) -> list[Cue]:
        """Nothing that is said tells whether a thing is in view, so a search listens only if it is told to."""
        generation, paces = self.generation, dict[str, Pace]()
        if self.options.find and generation.speech == "auto":
            generation = generation.replace(speech="subtitles")

        def report(progress: Progress) -> None:
            step = Progress(progress.stage, place := progress.done * (progress.stage == "queue")).text
            pace = paces.setdefault(step, Pace(step, 0 if place else progress.total, progress.done))
            self._events.put(pace.at(progress.done))

        transcript = self.manager.media.transcribe(
            part.attachment, generation.speech, self._cache, self._cancelled, report
        )
        cues = [Cue(part.on_timeline(cue.start), part.on_timeline(cue.end), cue.text) for cue in transcript.cues]
        self.timeline.transcript = self.timeline.transcript + cues
        self._note_on_file(*transcript.notes)
        return cues

    def _sum_up(self) -> None:
        self._events.put(TaskProgress(Text("Summing up")))
        notes = [Cue(window.start, window.end, window.text) for window in self.timeline.windows]
        notes += [replace(cue, text=f'Someone says: "{cue.text}"') for cue in self._runner.untold]
        notes.sort(key=lambda note: note.start)
        try:
            generation = self._for_requests(SUMMARY_TOKENS)
            self.timeline.summary, is_cut = summarize(self._asker, notes, self.options.prompt, generation)
            if is_cut:
                self._note(Text("The summary stops at its limit. --max-new-tokens allows more."))
        except UserError as error:
            if error.code == "unavailable":
                raise
            self._note(Text("There is no summary. {cause}", cause=error))
