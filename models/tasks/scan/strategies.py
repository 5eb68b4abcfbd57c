"""The two ways of watching a window: describing it, and looking for a thing in each of its frames."""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ...conversation import Attachment, Cue, Frame, Message, Reply, Request
from ...errors import UserError
from ...settings import Generation
from ...utils.i18n import Text
from ...utils.units import format_time
from . import odds
from .asker import Asker
from .footage import RecordingPart
from .summary import Room, as_line
from .timeline import Match, joined
from .windows import Sample, Segment, either_side

DESCRIBE = "Describe what happens in this video in one or two sentences."
DESCRIBE_STILL = "Nothing moves in this video. Describe the scene in one sentence."
WORD_TOKENS = 4  # enough for a yes in bold
NOTED_GLIMPSES = 50


@dataclass(frozen=True)
class Query:
    """One request about some of a window's frames."""

    samples: tuple[Sample, ...]
    text: str


@dataclass(eq=False)
class Job:
    """A window while it is watched."""

    part: RecordingPart
    segment: Segment
    cues: list[Cue]  # the words that begin in it, on the timeline
    queries: list[Query] = field(default_factory=list)
    answers: dict[int, dict[str, Any]] = field(default_factory=dict)  # by look
    untold: list[Cue] = field(default_factory=list)  # the words for which its request has no room
    is_recheck: bool = False  # at a part of a window that is on the timeline already

    def time(self, sample: Sample) -> float:
        return self.part.on_timeline(self.part.media.source.times[sample.frame])


class ScanStrategy(ABC):
    generation: Generation

    @abstractmethod
    def plan(self, job: Job) -> list[Query]: ...

    @abstractmethod
    def request(self, job: Job, query: Query, files: list[Path]) -> Request:
        """`files` hold the look's frames."""

    @abstractmethod
    def read(self, query: Query, reply: Reply) -> dict[str, Any] | None:
        """What is kept of a reply. None if the window must be planned and asked about again."""

    @abstractmethod
    def conclude(self, job: Job) -> tuple[str, list[Match]]:
        """The window's text, and all the matches so far."""

    @abstractmethod
    def notes(self) -> list[str]: ...

    def rechecks(self) -> list[Job]:
        """Once every window has been concluded, in order of time."""
        return []

    def make_room(self, error: UserError) -> None:
        """Raises the error again, unless the next plans can avoid it."""
        raise error


class Describer(ScanStrategy):
    def __init__(self, asker: Asker, prompt: str, generation: Generation) -> None:
        self.asker, self.prompt, self.generation, self.room = asker, prompt, generation, Room.of(asker)
        self._limit_key = ("frames at once", self.room.context, generation.max_pixels)
        self.frames_at_once: int | None = asker.recall(self._limit_key)  # once the model has shown that it has a limit
        self._cut_short = 0

    def plan(self, job: Job) -> list[Query]:
        samples, text = job.segment.samples, self.prompt or (DESCRIBE_STILL if job.segment.still else DESCRIBE)
        lines, used = [], 0
        for cue in job.cues:
            if (used := used + len(as_line(cue).encode())) <= self.room.bytes // 4:
                lines.append(as_line(cue))
        job.untold = job.cues[len(lines) :]
        if lines:
            text = "\n".join(["What is said meanwhile:", *lines, "", text])
        size = self.frames_at_once or len(samples)
        return [Query(samples[start : start + size], text) for start in range(0, len(samples), size)]

    def request(self, job: Job, query: Query, files: list[Path]) -> Request:
        frames = {job.time(sample): file for sample, file in zip(query.samples, files, strict=True)}
        video = Attachment(files[0], job.part.recording.file, frames=tuple(Frame(f, t) for t, f in frames.items()))
        return Request((Message("user", (video, query.text)),), self.generation.replace(max_frames=len(frames)))

    def read(self, query: Query, reply: Reply) -> dict[str, Any] | None:
        shown = len(reply.media[0].timestamps) if reply.media else len(query.samples)
        if 0 < shown < len({sample.frame for sample in query.samples}):
            self.frames_at_once = min(shown, self.frames_at_once or shown)
            self.asker.remember(self._limit_key, self.frames_at_once)
            return None
        return {"text": reply.text.strip(), "is_cut": reply.finish_reason == "length"}

    def make_room(self, error: UserError) -> None:
        self.room = self.room.halved(error)

    def conclude(self, job: Job) -> tuple[str, list[Match]]:
        answers = [job.answers[number] for number in range(len(job.queries))]
        self._cut_short += any(answer["is_cut"] for answer in answers)
        return " ".join(dict.fromkeys(answer["text"] for answer in answers)), []

    def notes(self) -> list[str]:
        note = Text(
            "The texts of {count} windows stop at {limit} tokens. --max-new-tokens allows more.",
            count=self._cut_short,
            limit=self.generation.max_new_tokens,
        )
        return [note] if self._cut_short else []


class Finder(ScanStrategy):
    def __init__(self, asker: Asker, thing: str, generation: Generation, folder: Path) -> None:
        self.asker, self.thing, self._folder = asker, thing, folder
        generation = generation.replace(thinking="off") if generation.thinking == "on" else generation
        self.generation = generation.replace(temperature=0, max_new_tokens=WORD_TOKENS, seed=None)
        self.calibration = odds.calibrate(thing, self._ask_about_drawings)
        self._unclear = self._by_word = 0
        self._margins: list[tuple[float, float, float]] = []  # each frame's, after the start and end of its segment
        self._stills: list[float] = []  # the margins of the still scenes
        self._highest, self._bar = -math.inf, 0.0
        self._matches: list[Match] = []
        self._sightings: dict[
            tuple[float, float], tuple[RecordingPart, Sample]
        ] = {}  # the frames that may match, by segment
        self._glimpses: list[float] = []  # the starts of the matches that a second look did not bear out

    def _ask_about_drawings(self, pairs: list[tuple[odds.Drawing, str]]) -> list[odds.Verdict]:
        asked: list[tuple[tuple[object, ...], Request]] = []
        for drawing, thing in pairs:
            odds.draw(drawing).save(file := self._folder / f"{drawing}.png")
            text = odds.question(thing)
            asked.append((("drawing", drawing, text, self.generation.model_dump()), self._about(file, drawing, text)))
        return [_verdict(kept) for kept in self.asker.answers(asked, lambda reply: asdict(odds.Verdict.of(reply)))]

    def _about(self, file: Path, name: str, text: str) -> Request:
        return Request((Message("user", (Attachment(file, name), text)),), self.generation, logprobs=odds.ALTERNATIVES)

    def plan(self, job: Job) -> list[Query]:
        things = [self.thing] if self.calibration.decoy_blank is None else [self.thing, odds.DECOY]
        return [Query((sample,), odds.question(thing)) for sample in job.segment.samples for thing in things]

    def request(self, job: Job, query: Query, files: list[Path]) -> Request:
        return self._about(files[0], job.part.recording.file, query.text)

    def read(self, query: Query, reply: Reply) -> dict[str, Any]:
        return asdict(odds.Verdict.of(reply))

    def conclude(self, job: Job) -> tuple[str, list[Match]]:
        if not job.is_recheck:
            self._add_window(job)
        elif not any(margin > self._bar for _, margin in self._judge(job)):
            self._glimpses.append(start := job.part.on_timeline(job.segment.start))
            self._matches = [match for match in self._matches if match.start != start]
        return "", self._sure_enough()

    def _sure_enough(self) -> list[Match]:
        return [match for match in self._matches if match.score >= self.calibration.least_score]

    def _judge(self, job: Job) -> Iterator[tuple[Sample, float]]:
        """The margin of each frame to which the model said yes or no."""
        each = len(job.queries) // len(job.segment.samples)
        for number, sample in enumerate(job.segment.samples):
            verdicts = [_verdict(job.answers[query]) for query in range(number * each, (number + 1) * each)]
            if (margin := self.calibration.margin(*verdicts)) is None:
                self._unclear += 1
            else:
                self._by_word += verdicts[0].odds is None
                yield sample, margin

    def _add_window(self, job: Job) -> None:
        known = len(self._margins)
        for sample, margin in self._judge(job):
            start, end = job.part.on_timeline(sample.start), job.part.on_timeline(sample.end)
            self._highest = max(self._highest, margin)
            self._stills += [margin] * job.segment.still
            self._margins.append((start, end, margin))
            if margin > 0:
                self._sightings[start, end] = job.part, sample
        if (bar := self.calibration.bar(statistics.median(self._stills or [0]), self._highest)) != self._bar:
            self._bar, self._matches, known = bar, [], 0
        above = [(start, end, margin - bar) for start, end, margin in self._margins[known:] if margin > bar]
        found = [Match(start, end, round(1 / (1 + math.exp(-margin)), 3)) for start, end, margin in above]
        self._matches = joined(self._matches + found)

    def rechecks(self) -> list[Job]:
        """An unsure model takes a blur or half a thing for something else, so one frame is not enough for a match."""
        if self.calibration.takes_its_word:
            return []
        lone = filter(None, (self._sightings.get((match.start, match.end)) for match in self._sure_enough()))
        return [Job(part, either_side(sample, part.media.source), [], is_recheck=True) for part, sample in lone]

    def notes(self) -> list[str]:
        notes: list[str] = []
        if self._by_word:
            notes.append(Text("The backend gives no odds of yes and no, so the model was taken at its word."))
        if self.calibration.says_yes_to_blanks:
            notes.append(Text("The model also finds it in blank pictures, so its matches cannot be trusted."))
        if self._glimpses:
            times = [format_time(time) for time in sorted(self._glimpses)]
            notes.append(
                Text(
                    "These are not matches, since the model saw it in one frame but not just before or after: {times}",
                    times=", ".join(times[:NOTED_GLIMPSES] + ["…"] * (len(times) > NOTED_GLIMPSES)),
                )
            )
        if self._unclear:
            notes.append(
                Text("The model said neither yes nor no to {count} frames, which count as no.", count=self._unclear)
            )
        return notes


def _verdict(kept: dict[str, Any]) -> odds.Verdict:
    return odds.Verdict(kept["odds"], kept["word"])
