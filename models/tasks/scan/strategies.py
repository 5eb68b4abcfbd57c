"""What a way of watching a window must do, and the way that describes it.

The one that finds a thing is in finder.py.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...conversation import Attachment, Cue, Frame, Message, Reply, Request
from ...errors import UserError
from ...media.windows import Sample, Segment
from ...notes import Note
from ...settings import Generation
from ...utils.units import format_time
from ..asker import Asker
from ..footage import RecordingPart
from .summary import Line, Room, in_groups
from .timeline import Match, Timeline

DESCRIBE = "Describe what happens in this video in one or two sentences."
DESCRIBE_STILL = "Nothing moves in this video. Describe the scene in one sentence."
DESCRIBE_SPEECH = "Sum up what is said, with its names and numbers. Then say in one sentence what the video shows."
SPOKEN_BYTES_PER_TOKEN = 8  # of the words in a request, for each token that its answer may have beyond the usual


@dataclass(frozen=True)
class Query:
    """One request about some of a window's frames."""

    samples: tuple[Sample, ...]
    text: str
    extra_tokens: int = 0  # that its answer may have, for the words in it


@dataclass(eq=False)
class Job:
    """A window while it is watched. Its times are the file's own, so no answer depends on the files around it."""

    part: RecordingPart
    segment: Segment
    cues: list[Cue]  # the words that begin in it, or else those that go on through it
    queries: list[Query] = field(default_factory=list)
    answers: dict[int, dict[str, Any]] = field(default_factory=dict)  # by query
    is_recheck: bool = False  # at a part of a window that is on the timeline already

    def time(self, sample: Sample) -> float:
        return round(self.part.media.source.times[sample.frame], 3)


class ScanStrategy(ABC):
    generation: Generation

    def prepare(self, part: RecordingPart) -> None:  # noqa: B027
        """Before the first of a file's windows is planned."""

    @abstractmethod
    def plan(self, job: Job) -> list[Query]: ...

    @abstractmethod
    def request(self, job: Job, query: Query, files: list[Path]) -> Request:
        """`files` hold the query's frames."""

    @abstractmethod
    def read(self, query: Query, reply: Reply) -> dict[str, Any] | None:
        """What is kept of a reply. None if the window must be planned and asked about again."""

    @abstractmethod
    def conclude(self, job: Job) -> str:
        """The window's text."""

    def finish(self, timeline: Timeline) -> None:
        """Puts on the timeline what follows from all the answers."""
        timeline.matches = self.matches()

    def matches(self) -> list[Match]:
        """Among the windows that have been concluded."""
        return []

    @abstractmethod
    def notes(self) -> list[str]: ...

    def rechecks(self) -> list[Job]:
        """Once every window has been concluded, in order of time."""
        return []

    def make_room(self, error: UserError) -> None:
        """Raises the error again, unless the next plans can avoid it."""
        raise error


class Describer(ScanStrategy):
    def __init__(self, asker: Asker, prompt: str, generation: Generation, may_lengthen: bool) -> None:
        """With `may_lengthen`, the limit on a window's text grows with what is said in the window."""
        self._may_lengthen = may_lengthen
        self.asker, self.prompt, self.generation, self.room = asker, prompt, generation, Room.of(asker)
        self._limit_key = ("frames at once", self.room.context, generation.max_pixels)
        self.frames_at_once: int | None = asker.recall(self._limit_key)  # once the model has shown that it has a limit
        self._cut_short: list[int] = []  # the limit of each window whose text stops at it

    def plan(self, job: Job) -> list[Query]:
        """A window with more frames or more words than one request holds is asked about in parts."""
        samples = job.segment.samples
        lines = [Line(format_time(cue.start), format_time(cue.end), cue.text) for cue in job.cues]
        groups = in_groups(lines, self.room.bytes // 2)
        size = self.frames_at_once or len(samples)
        if len(groups) == 1:
            return [self._query(job, samples[at : at + size], groups[0]) for at in range(0, len(samples), size)]
        count = max(len(groups), math.ceil(len(samples) / size))
        queries = []
        for number in range(count):
            first, last = (place * len(samples) // count for place in (number, number + 1))
            queries.append(
                self._query(job, samples[first : max(last, first + 1)], groups[number * len(groups) // count])
            )
        return queries

    def _query(self, job: Job, samples: tuple[Sample, ...], lines: list[Line]) -> Query:
        if not lines:
            return Query(samples, self.prompt or (DESCRIBE_STILL if job.segment.still else DESCRIBE))
        words = "\n".join(map(str, lines))
        extra = len(words.encode(errors="replace")) // SPOKEN_BYTES_PER_TOKEN if self._may_lengthen else 0
        return Query(samples, f"What is said meanwhile:\n{words}\n\n{self.prompt or DESCRIBE_SPEECH}", extra)

    def request(self, job: Job, query: Query, files: list[Path]) -> Request:
        frames = {job.time(sample): file for sample, file in zip(query.samples, files, strict=True)}
        video = Attachment(files[0], job.part.recording.file, frames=tuple(Frame(f, t) for t, f in frames.items()))
        generation = self.generation.replace(max_frames=len(frames))
        if query.extra_tokens:
            generation = generation.replace(max_new_tokens=generation.max_new_tokens + query.extra_tokens)
        return Request((Message("user", (video, query.text)),), generation)

    def read(self, query: Query, reply: Reply) -> dict[str, Any] | None:
        shown = len(reply.media[0].timestamps) if reply.media else len(query.samples)
        if 0 < shown < len({sample.frame for sample in query.samples}):
            self.frames_at_once = min(shown, self.frames_at_once or shown)
            self.asker.remember(self._limit_key, self.frames_at_once)
            return None
        return {"text": reply.text.strip(), "is_cut": reply.finish_reason == "length"}

    def make_room(self, error: UserError) -> None:
        self.room = self.room.halved(error)

    def conclude(self, job: Job) -> str:
        answers = [job.answers[number] for number in range(len(job.queries))]
        if cut := [query for query, answer in zip(job.queries, answers, strict=True) if answer["is_cut"]]:
            self._cut_short.append(self.generation.max_new_tokens + cut[0].extra_tokens)
        return " ".join(dict.fromkeys(answer["text"] for answer in answers))

    def notes(self) -> list[str]:
        note = Note(
            "The texts of {count} windows stop at {limit} tokens.[ {@max_new_tokens} allows more.]",
            "windows_cut_off",
            "missed",
            count=len(self._cut_short),
            limit=max(self._cut_short, default=0),
        )
        return [note] if self._cut_short else []
