"""Watches footage of any length: finds where it changes, shows the model those moments, and sums up."""

import bisect
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from ...backends.run import describe
from ...conversation import Cue, Sender
from ...errors import UserError
from ...media.changes import find_changes
from ...media.fit.notes import describe_source
from ...media.footage import recordings
from ...media.windows import STEP_SECONDS, Divider
from ...notes import Note, Text
from ...serving.manager import Manager
from ...settings import Generation
from ...utils.cache import UserCache
from ...utils.slots import CancelledError
from .. import footage
from ..asker import Asker
from ..footage import RecordingPart, Videos
from ..judge import Judge
from ..pace import Pace, TaskProgress
from ..second_opinion import SecondOpinion
from ..task import Task
from .finder import Finder
from .runner import ScanRunner, WindowResult, on_timeline
from .strategies import Describer, Job, ScanStrategy
from .summary import summarize
from .timeline import ScanOptions, Timeline

FRAMES, FRAMES_ON_CPU = 20, 8  # in a window, unless --max-frames says otherwise; 20 cover 30 seconds
WINDOW_TOKENS, SUMMARY_TOKENS = 128, 384  # unless --max-new-tokens says otherwise
SPOKEN_BYTES_PER_SUMMARY_TOKEN, LONGEST_SUMMARY = 50, 2048  # an hour's talk adds about 1,000 tokens
TICK = 0.25


class Scan(Task[WindowResult]):
    """`timeline` may be read at any time, and is complete when the loop ends."""

    def __init__(
        self,
        manager: Manager,
        videos: Videos,
        options: ScanOptions,
        generation: Generation,
        shares_backend: bool = False,
        answers: UserCache | None = None,
        sender: Sender | None = None,
    ) -> None:
        """The model's answers and the thumbnails are kept in `answers`, or else in the manager's cache."""
        super().__init__(manager, sender)
        options.check()
        self.videos, self.options, self.shares_backend = videos, options, shares_backend
        if generation.temperature and generation.seed is None:  # a scan that resumes goes on as it began
            generation = generation.replace(seed=0)
        self.generation, self.timeline = generation, Timeline(find=options.find)
        self.waits_for_model = False  # whether it outwaits a model that has failed to load
        self.unfinished: Text | None = None  # why a scan that has ended should be run again
        self._answers, self._lock = answers or self._cache, threading.Lock()
        self._file_notes: list[str] = []

    def _run(self, folder: Path) -> None:
        parts = self._open()
        self._looking = TaskProgress(Text("Looking for change"))
        with ThreadPoolExecutor(1) as ahead:
            try:
                self._changes = {part: ahead.submit(self._find_changes, part) for part in parts}
                self._watch(parts, folder)
            finally:
                self.cancel()
                ahead.shutdown(cancel_futures=True)

    def _watch(self, parts: list[RecordingPart], folder: Path) -> None:
        backend = self.manager.wait_until_ready(self._cancelled, self._report, self.waits_for_model)
        self._asker = Asker(self.manager, backend, self._cancelled, self.shares_backend, self._answers, self.sender)
        strategy = self._strategy(folder)
        self.timeline.run = describe(backend, self._limited(WINDOW_TOKENS))
        self._runner = ScanRunner(
            self._asker, strategy, parts, self.timeline, folder, self._events.put, self._leave_out
        )
        self._runner.run(self._divide)
        self._note(*strategy.notes())
        if not self.options.find:
            self._sum_up()
        if self._asker.cut_off:
            self.unfinished = Note(
                "The time limit[ ({@time_limit})] cut off {count:,} of the answers. They are asked for again when the "
                "scan is run again.",
                "time_limit",
                "missed",
                count=self._asker.cut_off,
            )
            self._note(self.unfinished)
        if cause := self._answers.cache.failure:
            self._note(
                Note("The data folder cannot be written ({cause}), so a scan cannot resume.", "not_stored", cause=cause)
            )

    def _note(self, *notes: str) -> None:
        with self._lock:
            self.timeline.notes = list(dict.fromkeys([*self.timeline.notes, *notes]))

    def _note_on_file(self, *notes: str) -> None:
        self._file_notes += notes
        self._note(*footage.limited(self._file_notes))

    def _leave_out(self, part: RecordingPart, error: UserError) -> None:
        self.timeline.left_out = [*self.timeline.left_out, part.recording.file]
        self._note(error.text)

    def _open(self) -> list[RecordingPart]:
        options, timeline = self.options, self.timeline
        opener = footage.opener(self.manager, self._cancelled, self.sender.user)
        self.footage = found = footage.open_footage(
            self.videos.cropped(options.crop), opener, options.camera, options.clock, self._events.put
        )
        timeline.files = recordings.distinct(found.recordings)
        timeline.duration = recordings.length_of(found.recordings)
        timeline.left_out = [str(error.text.values.get("name", "")) for error in found.left_out]
        parts, notes = found.parts(options.start, options.end)
        self._note(*(error.text for error in found.left_out), *found.notes, *notes)
        self._note_on_file(*(note for part in parts for note in describe_source(part.media)))
        return parts

    def _find_changes(self, part: RecordingPart) -> list[int]:
        pace = Pace(Text("Looking for change in '{name}'", name=part.recording.file), part.end - part.start)

        def report(seconds: float) -> None:
            self._looking = pace.at(seconds)

        report(0)
        found = find_changes(self.manager.loader, self._cache, part.in_range, self._cancelled, report)
        return [frame for frame in found if part.media.source.times[frame] < part.end]

    @property
    def _sets_limits(self) -> bool:
        """Small models ramble, so a scan sets its own limits on answers, unless the user has set one."""
        return not self.generation.is_given("max_new_tokens") and self.generation.thinking == "off"

    def _limited(self, tokens: int) -> Generation:
        return self.generation.replace(max_new_tokens=tokens) if self._sets_limits else self.generation

    def _for_requests(self, tokens: int) -> Generation:
        """The scan itself chooses the frames, and finds the words."""
        return self._limited(tokens).replace(fps=None, max_frames=None, sampling="even", speech="off")

    def _strategy(self, folder: Path) -> ScanStrategy:
        generation = self._for_requests(WINDOW_TOKENS)
        if not self.options.find:
            return Describer(self._asker, self.options.prompt, generation, self._sets_limits)
        self._events.put(TaskProgress(Text("Trying the model on pictures whose answers are known")))
        judge = Judge(self._asker, self.options.find, generation, folder)
        index = self.manager.media.index(self._cache, self._cancelled, self._report)
        return Finder(judge, self.timeline.coverage.breaks, SecondOpinion(index, judge, self.options.find))

    def _divide(self, part: RecordingPart) -> list[Job]:
        while not wait([self._changes[part]], TICK).done:
            self._events.put(self._runner.progress() if self._runner.frames_done else self._looking)
            if self._cancelled.is_set():
                raise CancelledError
        most = self.generation.max_frames or (FRAMES_ON_CPU if self._asker.on_cpu else FRAMES)
        step = 1 / self.generation.fps if self.generation.fps else STEP_SECONDS
        divider = Divider(part.media.source.times, self.options.window, most, step, bool(self.options.find))
        segments, cues = list(divider.divide(self._changes[part].result(), part.start, part.end)), self._listen(part)
        if not self.options.find:
            segments = divider.with_speech(segments, cues)
        starts = [cue.start for cue in cues]
        edges = [0, *(bisect.bisect_left(starts, one.start) for one in segments[1:]), len(cues)]
        jobs = []
        for segment, (first, last) in zip(segments, itertools.pairwise(edges), strict=True):
            going_on = [cue for cue in cues[max(0, first - 1) : first] if cue.end > segment.start and not segment.still]
            jobs.append(Job(part, segment, cues[first:last] or going_on))
        return jobs

    def _listen(self, part: RecordingPart) -> list[Cue]:
        """Nothing that is said tells whether a thing is in view, so a search listens only if it is told to."""
        if part.recording.track is not None:  # the sound goes with the file's main track
            return []
        speech = "subtitles" if self.options.find and self.generation.speech == "auto" else self.generation.speech
        video = part.in_range.attachment
        transcript = self.manager.media.transcribe(video, speech, self._cache, self._cancelled, self._report)
        if transcript.cues:
            self.timeline.transcript = self.timeline.transcript + [on_timeline(part, cue) for cue in transcript.cues]
        self._note_on_file(*transcript.notes)
        return transcript.cues

    def _sum_up(self) -> None:
        self._events.put(TaskProgress(Text("Summing up")))
        cues = [Cue(window.start, window.end, window.text) for window in self.timeline.windows]
        spoken = sum(len(cue.text.encode(errors="replace")) for cue in self.timeline.transcript)
        try:
            generation = self._for_requests(
                min(SUMMARY_TOKENS + spoken // SPOKEN_BYTES_PER_SUMMARY_TOKEN, LONGEST_SUMMARY)
            )
            self.timeline.summary, is_cut = summarize(self._asker, self.timeline, cues, self.options.prompt, generation)
            if is_cut:
                self._note(
                    Note(
                        "The summary stops at its limit.[ {@max_new_tokens} allows more.]", "summary_cut_off", "missed"
                    )
                )
        except UserError as error:
            if error.code == "unavailable":
                raise
            self._note(Note("There is no summary. {cause}", "no_summary", "missed", cause=error))
