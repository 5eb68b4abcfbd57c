"""What a way of watching a window must do, and the way that describes it.

The one that finds a thing is in finder.py.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...conversation import Attachment, Cue, Frame, Message, Reply, Request
from ...errors import UserError
from ...media.windows import Sample, Segment
from ...settings import Generation
from ...utils.i18n import Text
from ..asker import Asker
from ..footage import RecordingPart
from .summary import Room, as_line
from .timeline import Match

DESCRIBE = "Describe what happens in this video in one or two sentences."
DESCRIBE_STILL = "Nothing moves in this video. Describe the scene in one sentence."


@dataclass(frozen=True)
class Query:
    """One request about some of a window's frames."""

    samples: tuple[Sample, ...]
    text: str


@dataclass(eq=False)
class Job:
    """A window while it is watched. Its times are the file's own, so no answer depends on the files around it."""

    part: RecordingPart
    segment: Segment
    cues: list[Cue]  # the words that begin in it
    queries: list[Query] = field(default_factory=list)
    answers: dict[int, dict[str, Any]] = field(default_factory=dict)  # by query
    untold: list[Cue] = field(default_factory=list)  # the words for which its request has no room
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

    def conclude(self, job: Job) -> str:
        answers = [job.answers[number] for number in range(len(job.queries))]
        self._cut_short += any(answer["is_cut"] for answer in answers)
        return " ".join(dict.fromkeys(answer["text"] for answer in answers))

    def notes(self) -> list[str]:
        note = Text(
            "The texts of {count} windows stop at {limit} tokens. --max-new-tokens allows more.",
            count=self._cut_short,
            limit=self.generation.max_new_tokens,
        )
        return [note] if self._cut_short else []
