"""Describes each window of a scan, and sums them up in any context, by summing up parts and then their summaries."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from ...conversation import Message, Request
from ...errors import UserError
from ...media import frames
from ...media.footage.coverage import Gap
from ...media.windows import Sample
from ...notes import Note, Text
from ...results import Reply
from ...settings import Generation
from ...utils.time_of_day import readable
from ...utils.units import format_time
from ..asker import Asker
from ..footage import RecordingPart
from ..pace import TaskProgress
from .timeline import Timeline, Window, say_times
from .windows import PendingWindow, Query, Strategy

DESCRIBE = "Describe what happens in this video in one or two sentences."
DESCRIBE_STILL = "Nothing moves in this video. Describe the scene in one sentence."
DESCRIBE_SPEECH = "Sum up what is said, with its names and numbers. Then say in one sentence what the video shows."
INSTRUCTION = "These are notes on a video, with their times.\n\n{notes}\n\n{request}"
SUM_UP = "Sum up what happens in a few sentences, in order, with the times of the events."
SUM_UP_SPEECH = "Sum up what is said and shown, in order, with the times. Leave out no topic. Use up to {words} words."
UNKNOWN = "What happened while nothing was recorded is not known. If asked about such a time, say that."

# Small models ramble, so a scan sets its own limits on answers, unless the user has set one.
WINDOW_TOKENS = 128
SUMMARY_TOKENS = 384
LONGEST_SUMMARY = 2048
SPOKEN_BYTES_PER_TOKEN = 8  # of the words in a request, for each token that its answer may have beyond the usual
SPOKEN_BYTES_PER_SUMMARY_TOKEN = 50  # an hour's talk adds about 1,000 tokens

BYTES_PER_TOKEN = 2.5  # on the low side. Where even that is too many, the room is halved until the backend takes it
MOST_TOKENS = 6000
LEAST_BYTES = 48
MOST_GAPS, MOST_CAMERAS, MOST_FILES = 12, 16, 5


@dataclass(frozen=True)
class Room:
    """How much text goes into one request."""

    context: int
    bytes: int

    @classmethod
    def of(cls, asker: Asker) -> "Room":
        context = asker.manager.context
        return cls(context, int(min(context // 2, MOST_TOKENS) * BYTES_PER_TOKEN))

    def halved(self, error: UserError) -> "Room":
        """Raises the error again, unless less text may mend it."""
        if error.code != "context_length_exceeded" or self.bytes // 2 < LEAST_BYTES:
            raise error
        return replace(self, bytes=self.bytes // 2)


@dataclass(frozen=True)
class TimedText:
    """A line for the model. Its times are written out: as times of day, where those are known."""

    start: str
    end: str
    text: str
    camera: str = ""

    @classmethod
    def of(cls, window: Window) -> "TimedText":
        start = readable(window.clock_start, with_date=True) or format_time(window.start)
        end = readable(window.clock_end) or format_time(window.end)
        return cls(start, end, window.text, window.camera)

    def __str__(self) -> str:
        camera = f", camera {self.camera}" if self.camera else ""
        return f"[{self.start}-{self.end}{camera}] {' '.join(self.text.split())}"


def sets_limits(generation: Generation) -> bool:
    return not generation.is_given("max_new_tokens") and generation.thinking == "off"


def limited(generation: Generation, tokens: int = WINDOW_TOKENS) -> Generation:
    return generation.replace(max_new_tokens=tokens) if sets_limits(generation) else generation


class Describer(Strategy):
    def __init__(
        self, asker: Asker, prompt: str, generation: Generation, report: Callable[[TaskProgress], None]
    ) -> None:
        """`prompt` is what the user asks of each window, if anything."""
        self._asker = asker
        self._prompt = prompt
        self._asked = generation
        self._report = report
        self.generation = limited(generation)
        self._room = Room.of(asker)
        self._limit_key = ("frames at once", self._room.context, generation.max_pixels)
        self._frames_at_once: int | None = asker.recall(self._limit_key)  # once the model has shown a limit
        self._cut_short: list[int] = []  # the limit of each window whose text stops at it

    def plan(self, window: PendingWindow) -> list[Query]:
        """A window with more frames or more words than one request holds is asked about in parts."""
        samples = window.segment.samples
        lines = [TimedText(format_time(cue.start), format_time(cue.end), cue.text) for cue in window.cues]
        groups = _in_groups(lines, self._room.bytes // 2)
        size = self._frames_at_once or len(samples)
        if len(groups) == 1:
            return [self._query(window, samples[at : at + size], groups[0]) for at in range(0, len(samples), size)]
        count = max(len(groups), math.ceil(len(samples) / size))
        queries = []
        for number in range(count):
            first, last = (place * len(samples) // count for place in (number, number + 1))
            own = samples[first : max(last, first + 1)]
            queries.append(self._query(window, own, groups[number * len(groups) // count]))
        return queries

    def _query(self, window: PendingWindow, samples: tuple[Sample, ...], lines: list[TimedText]) -> Query:
        if not lines:
            return Query(samples, self._prompt or (DESCRIBE_STILL if window.segment.still else DESCRIBE))
        words = "\n".join(map(str, lines))
        extra = _size(words) // SPOKEN_BYTES_PER_TOKEN if sets_limits(self._asked) else 0
        return Query(samples, f"What is said meanwhile:\n{words}\n\n{self._prompt or DESCRIBE_SPEECH}", extra)

    def request(self, part: RecordingPart, query: Query, pictures: dict[int, Image.Image]) -> Request:
        generation = self.generation.replace(max_frames=len(pictures))
        if query.extra_tokens:
            generation = generation.replace(max_new_tokens=generation.max_new_tokens + query.extra_tokens)
        video = frames.attached(part.media, pictures, "video")
        return Request((Message("user", (video, query.text)),), generation)

    def read(self, query: Query, reply: Reply) -> dict[str, Any] | None:
        shown = len(reply.media[0].timestamps) if reply.media else len(query.samples)
        if 0 < shown < len({sample.frame for sample in query.samples}):
            self._frames_at_once = min(shown, self._frames_at_once or shown)
            self._asker.remember(self._limit_key, self._frames_at_once)
            return None
        return {"text": reply.text.strip(), "is_cut": reply.finish_reason == "length"}

    def make_room(self, error: UserError) -> None:
        self._room = self._room.halved(error)

    def conclude(self, window: PendingWindow) -> str:
        answers = [window.answers[number] for number in range(len(window.queries))]
        if cut := [query for query, answer in zip(window.queries, answers, strict=True) if answer["is_cut"]]:
            self._cut_short.append(self.generation.max_new_tokens + cut[0].extra_tokens)
        return " ".join(dict.fromkeys(answer["text"] for answer in answers))

    def finish(self, timeline: Timeline) -> list[Note]:
        notes = []
        if self._cut_short:
            note = Note(
                "The texts of {count} windows stop at {limit} tokens.[ {@max_new_tokens} allows more.]",
                "windows_cut_off",
                "missed",
                count=len(self._cut_short),
                limit=max(self._cut_short),
            )
            notes.append(note)
        self._report(TaskProgress(Text("Summing up")))
        try:
            timeline.summary, is_cut = self._summarize(timeline)
        except UserError as error:
            if error.code == "unavailable":
                raise
            return [*notes, Note("There is no summary. {cause}", "no_summary", "missed", cause=error)]
        if not timeline.summary:
            cause = Text("The model wrote nothing.")
            notes.append(Note("There is no summary. {cause}", "no_summary", "missed", cause=cause))
        if is_cut:
            notes.append(
                Note("The summary stops at its limit.[ {@max_new_tokens} allows more.]", "summary_cut_off", "missed")
            )
        return notes

    def _summarize(self, timeline: Timeline) -> tuple[str, bool]:
        """Returns the summary, and whether it stops at its limit."""
        spoken = sum(_size(cue.text) for cue in timeline.transcript)
        tokens = min(SUMMARY_TOKENS + spoken // SPOKEN_BYTES_PER_SUMMARY_TOKEN, LONGEST_SUMMARY)
        generation = limited(self._asked, tokens)
        room = Room.of(self._asker)
        longest = min(generation.max_new_tokens, room.context // 4)
        wanted = SUM_UP_SPEECH.format(words=longest // 2) if timeline.transcript else SUM_UP
        if self._prompt:
            wanted += f" Keep to this, in its language: {self._prompt}"
        lines = [TimedText.of(window) for window in timeline.in_order_of_time(timeline.windows) if window.text.strip()]
        coverage = describe_coverage(timeline)
        is_cut = False
        while len(lines) > 1:
            try:
                lines, is_cut = self._next_level(lines, wanted, _cut(coverage, room.bytes // 3), generation, room)
            except UserError as error:
                room = room.halved(error)
        return lines[0].text if lines else "", is_cut

    def _next_level(
        self, lines: list[TimedText], wanted: str, coverage: str, generation: Generation, room: Room
    ) -> tuple[list[TimedText], bool]:
        """Each level has at most half as much text as the one below it. Only the last is told of the `coverage`."""
        groups = _in_groups(lines, room.bytes)
        if generation.thinking == "off":
            longest = min(generation.max_new_tokens, room.context // 4)
            if len(groups) > 1:
                longest = min(longest, max(8, room.bytes // 20))
            generation = generation.replace(max_new_tokens=longest)
        request = f"{coverage}\n\n{wanted}" if coverage and len(groups) == 1 else wanted
        texts = [INSTRUCTION.format(notes="\n".join(map(str, group)), request=request) for group in groups]
        asked = [
            (("summary", text, generation.model_dump()), Request((Message("user", (text,)),), generation))
            for text in texts
        ]
        answers = self._asker.answers(asked, lambda reply: [reply.text.strip(), reply.finish_reason == "length"])
        summaries = [_cut(text, room.bytes // 4) if len(groups) > 1 else text for text, _ in answers]
        level = [TimedText(group[0].start, group[-1].end, text) for group, text in zip(groups, summaries, strict=True)]
        return level, any(is_cut for _, is_cut in answers)


def say_gap(gap: Gap) -> str:
    by_camera = f" by {gap.camera}" if gap.camera else ""
    return f"Nothing was recorded{by_camera} from {say_times(gap.start, gap.end)}."


def describe_coverage(timeline: Timeline, most_gaps: int = MOST_GAPS) -> str:
    """Tells a model what a scan could not have seen: when each camera was not recording, and the files left out."""
    coverage = timeline.coverage
    unnamed = "The other footage" if len(coverage.cameras) > 1 else "The footage"
    lines = []
    for camera in coverage.cameras[:MOST_CAMERAS]:
        if spans := coverage.spans(camera):
            which = f"The camera {camera}" if camera else unnamed
            lines.append(f"{which} runs from {say_times(spans[0][0], spans[-1][1])}, and has nothing before or after.")
        elif camera:
            lines.append(f"One camera is {camera}.")
    longest = sorted(coverage.gaps, key=lambda gap: gap.start - gap.end)[:most_gaps]
    lines += map(say_gap, sorted(longest, key=lambda gap: gap.start))
    if more := len(coverage.gaps) - len(longest):
        lines.append(f"There are {more} shorter gaps too.")
    if names := timeline.left_out:
        listed = names if len(names) <= MOST_FILES else [*names[:MOST_FILES], "…"]
        lines.append(f"These files could not be watched: {', '.join(listed)}.")
    if coverage.gaps or names:
        lines.append(UNKNOWN)
    return "\n".join(lines)


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))


def _cut(text: str, size: int) -> str:
    return text.encode(errors="replace")[:size].decode(errors="ignore")


def _in_groups(lines: list[TimedText], size: int) -> list[list[TimedText]]:
    """Divides lines into groups of about `size` bytes, and loses no text. No lines make one empty group."""
    groups: list[list[TimedText]] = [[]]
    used = 0
    for piece in _pieces(lines, size // 2):
        length = _size(str(piece)) + 1
        if len(groups[-1]) > 1 and used + length > size:
            groups.append([])
            used = 0
        groups[-1].append(piece)
        used += length
    return groups


def _pieces(lines: list[TimedText], size: int) -> Iterator[TimedText]:
    for line in lines:
        rest = line.text
        while piece := _cut(rest, size):
            yield replace(line, text=piece)
            rest = rest[len(piece) :]
