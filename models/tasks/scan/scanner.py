"""Watches footage of any length: finds where it changes, and shows the model those moments."""

import bisect
import itertools
import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

from ...backends.run import describe
from ...conversation import Cue, Sender
from ...errors import UserError
from ...media import frames
from ...media.changes import find_changes
from ...media.fit.notes import describe_source
from ...media.footage import recordings
from ...media.selection import frame_at
from ...media.windows import STEP_SECONDS, Divider
from ...notes import Note, Text
from ...output import OutputFile
from ...serving.manager import Manager
from ...settings import Generation
from ...utils.cache import UserCache
from ...utils.slots import CancelledError
from ..asker import Asker
from ..clips import ClipOptions
from ..footage import RecordingPart, Videos
from ..judge import Judge
from ..pace import Pace, TaskProgress
from ..task import Task
from . import formats
from .describer import Describer, limited
from .finder import Finder
from .timeline import Match, ScanOptions, Speech, Timeline, Window, WindowResult
from .windows import PendingWindow, Strategy, WindowQueue

FRAMES, FRAMES_ON_CPU = 20, 8  # in a window, unless --max-frames says otherwise; 20 cover 30 seconds
PIXELS_UNDER_WAY = 16 * FRAMES * frames.PIXELS  # in the requests that have been sent, which hold them in memory
TICK = 0.25


class Scan(Task[WindowResult]):
    """`timeline` may be read at any time, and is complete when the task ends."""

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
        options.check()
        if generation.temperature and generation.seed is None:  # a scan that resumes goes on as it began
            generation = generation.replace(seed=0)
        self.timeline = Timeline(find=options.find)
        super().__init__(manager, self.timeline, videos, generation, shares_backend, sender)
        self.waits_for_model = False  # whether it outwaits a model that has failed to load
        self.unfinished: Text | None = None  # why a scan that has ended should be run again
        self._options = options
        self._answers = answers or self._cache
        self._thumbnails: dict[Window | Match, bytes] = {}

    def run(self, report: Callable[[TaskProgress], None], clips: ClipOptions, file: OutputFile | None) -> None:
        """A report's pictures are made here, since it may be saved after the decoders have been closed."""
        super().run(report, clips, file)
        if file and file.path.suffix.lower() == ".html":
            self._thumbnails |= {match: self.thumbnail(match) for match in self.timeline.matches}

    def save(self, file: OutputFile) -> None:
        formats.save(self.timeline, self.thumbnail, file)

    def thumbnail(self, stretch: Window | Match) -> bytes:
        """Gives a JPEG of a window that was kept, or of a match's best frame. It is empty if there is none."""
        if isinstance(stretch, Window) or stretch in self._thumbnails:
            return self._thumbnails.get(stretch, b"")
        recording, time = self.timeline.locate(stretch.best or stretch.start)
        if not (video := self._media.get(recording.start)):
            return b""
        frame, pixels = frame_at(video.source, time), math.prod(frames.THUMBNAIL)
        try:
            [picture] = frames.pictures(self.manager.loader, video, [frame], pixels, threading.Event())
        except UserError:  # the recorder has deleted the file
            return b""
        return frames.thumbnail(picture)

    def _keep(self, event: WindowResult, file: OutputFile | None) -> None:
        if file and file.path.suffix.lower() == ".html":
            self._thumbnails[event.window] = event.thumbnail

    def _clip_spans(self) -> list[tuple[float, float]]:
        return [(match.start, match.end) for match in self.timeline.matches]

    def _run(self) -> None:
        parts = self._with_frames(self._open(self._options))
        self._opener.catalogue.remove_gone(self._videos.statuses, self._cancelled, spares=True)
        self._note_on_file(*(note for part in parts for note in describe_source(part.media)))
        self.timeline.files = recordings.distinct(self._footage.recordings)
        self.timeline.duration = recordings.length_of(self._footage.recordings)
        for error in self._footage.left_out:
            self._leave_out(str(error.text.values.get("name", "")), error)
        self._looking = TaskProgress(Text("Looking for change"))
        with ThreadPoolExecutor(1) as ahead:
            try:
                self._changes = {part: ahead.submit(self._find_changes, part) for part in parts}
                self._watch(parts)
            finally:
                self.cancel()
                ahead.shutdown(cancel_futures=True)

    def _with_frames(self, parts: list[RecordingPart]) -> list[RecordingPart]:
        """Opens the parts for their frames. One that has been damaged or deleted just now is left out."""
        opened = []
        for part in parts:
            try:
                opened.append(replace(part, media=self._opener.whole(part.media, keeps=True)))
            except UserError as error:
                self._footage.left_out.append(error)
        if not opened:
            raise self._footage.left_out[-1]
        self._media = {part.recording.start: part.media for part in opened}
        return opened

    def _watch(self, parts: list[RecordingPart]) -> None:
        asker = self._asker_when_ready(self._answers, self.waits_for_model)
        self._most_frames = self._generation.max_frames or (FRAMES_ON_CPU if asker.on_cpu else FRAMES)
        strategy = self._strategy(asker, parts)
        self.timeline.run = describe(asker.backend, limited(self._generation))
        self._queue = WindowQueue(
            asker, strategy, parts, self.timeline, self._divide, self._events.put, self._leave_out
        )
        self._queue.run()
        self._note(*strategy.finish(self.timeline))
        if asker.cut_off:
            self.unfinished = Note(
                "The time limit[ ({@time_limit})] cut off {count:,} of the answers. They are asked for again when the "
                "scan is run again.",
                "time_limit",
                "missed",
                count=asker.cut_off,
            )
            self._note(self.unfinished)
        if cause := self._answers.cache.failure:
            self._note(
                Note("The data folder cannot be written ({cause}), so a scan cannot resume.", "not_stored", cause=cause)
            )

    def _strategy(self, asker: Asker, parts: list[RecordingPart]) -> Strategy:
        """The scan itself chooses the frames, and finds the words, so the requests leave both out."""
        generation = self._generation.replace(fps=None, max_frames=None, sampling="even", speech="off")
        if self._options.find:
            judge = Judge(asker, self._index, self._options.find, generation, self._events.put)
            return Finder(judge, self.timeline.coverage.breaks)
        largest = max(part.media.source.width * part.media.source.height for part in parts)
        in_window = self._most_frames * min(largest, generation.max_pixels or frames.PIXELS)
        asker.width = min(asker.width, max(1, PIXELS_UNDER_WAY // in_window))
        return Describer(asker, self._options.prompt, generation, self._events.put)

    def _leave_out(self, name: str, error: UserError) -> None:
        self.timeline.left_out = [*self.timeline.left_out, name]
        self._note(Note(error.text, "file_left_out", "missed"))

    def _find_changes(self, part: RecordingPart) -> list[int]:
        pace = Pace(Text("Looking for change in '{name}'", name=part.recording.file), part.end - part.start)

        def report(seconds: float) -> None:
            self._looking = pace.at(seconds)

        report(0)
        found = find_changes(self.manager.loader, self._cache, part.in_range, self._cancelled, report)
        return [frame for frame in found if part.media.source.times[frame] < part.end]

    def _divide(self, part: RecordingPart) -> list[PendingWindow]:
        while not wait([self._changes[part]], TICK).done:
            self._events.put(self._queue.progress() if self._queue.frames_done else self._looking)
            if self._cancelled.is_set():
                raise CancelledError
        finds = bool(self._options.find)
        step = 1 / self._generation.fps if self._generation.fps else STEP_SECONDS
        divider = Divider(part.media.source.times, self._options.window, self._most_frames, step, shows_endings=finds)
        segments = list(divider.divide(self._changes[part].result(), part.start, part.end))
        cues = self._listen(part)
        if not finds:
            segments = divider.with_speech(segments, cues)
        starts = [cue.start for cue in cues]
        edges = [0, *(bisect.bisect_left(starts, one.start) for one in segments[1:]), len(cues)]
        windows = []
        for segment, (first, last) in zip(segments, itertools.pairwise(edges), strict=True):
            going_on = [cue for cue in cues[max(0, first - 1) : first] if cue.end > segment.start and not segment.still]
            windows.append(PendingWindow(part, segment, cues[first:last] or going_on))
        return windows

    def _listen(self, part: RecordingPart) -> list[Cue]:
        """Nothing that is said tells whether a thing is in view, so `--find` listens only if it is told to."""
        if part.recording.track is not None:  # the sound goes with the file's main track
            return []
        speech = self._generation.speech
        if self._options.find and speech == "auto":
            speech = "subtitles"
        video = part.in_range.attachment
        transcript = self.manager.media.transcribe(video, speech, self._cache, self._cancelled, self._report)
        said = [
            Speech(start=part.on_timeline(cue.start), end=part.on_timeline(cue.end), text=cue.text)
            for cue in transcript.cues
        ]
        if said:
            self.timeline.transcript = [*self.timeline.transcript, *map(self.timeline.located, said)]
        self._note_on_file(*transcript.notes)
        return transcript.cues
