"""Sums up a timeline of any length in any context, by summing up parts of it and then their summaries."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...conversation import Cue, Message, Request
from ...errors import UserError
from ...settings import Generation
from ...utils.time_of_day import readable
from ...utils.units import format_time
from ..asker import Asker
from .coverage_text import describe_coverage
from .timeline import Timeline

BYTES_PER_TOKEN = 2.5  # on the low side. Where even that is too many, the room is halved until the backend takes it
MOST_TOKENS, LEAST_BYTES = 6000, 48
INSTRUCTION = "These are notes on a video, with their times.\n\n{notes}\n\n{request}"
SUM_UP = "Sum up what happens in a few sentences, in order, with the times of the events."
SUM_UP_SPEECH = "Sum up what is said and shown, in order, with the times. Leave out no topic. Use up to {words} words."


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
class Line:
    """A line for the model. Its times are written out: as times of day, where those are known."""

    start: str
    end: str
    text: str
    camera: str = ""

    @classmethod
    def of(cls, cue: Cue, timeline: Timeline) -> "Line":
        first, last = timeline.clocks(cue.start, cue.end)
        start, end = readable(first, with_date=True) or format_time(cue.start), readable(last) or format_time(cue.end)
        return cls(start, end, cue.text, timeline.camera_at(cue.start))

    def __str__(self) -> str:
        return f"[{self.start}-{self.end}{f', camera {self.camera}' * bool(self.camera)}] {' '.join(self.text.split())}"


def summarize(
    asker: Asker, timeline: Timeline, cues: list[Cue], prompt: str, generation: Generation
) -> tuple[str, bool]:
    """The summary, and whether it stops at its limit.

    `prompt` is what was asked of each window, if the user chose it.
    """
    room = Room.of(asker)
    longest = min(generation.max_new_tokens, room.context // 4)
    wanted = SUM_UP_SPEECH.format(words=longest // 2) if timeline.transcript else SUM_UP
    if prompt:
        wanted += f" Keep to this, in its language: {prompt}"
    notes = [Line.of(cue, timeline) for cue in timeline.in_order_of_time(cues) if cue.text.strip()]
    coverage, is_cut = describe_coverage(timeline), False
    while len(notes) > 1:
        try:
            notes, is_cut = _next_level(asker, notes, wanted, _cut(coverage, room.bytes // 3), generation, room)
        except UserError as error:
            room = room.halved(error)
    return notes[0].text if notes else "", is_cut


def _next_level(
    asker: Asker, notes: list[Line], wanted: str, coverage: str, generation: Generation, room: Room
) -> tuple[list[Line], bool]:
    """Each level has at most half as much text as the one below it. Only the last is told of the `coverage`."""
    groups = in_groups(notes, room.bytes)
    if generation.thinking == "off":
        longest = min(generation.max_new_tokens, room.context // 4)
        longest = min(longest, max(8, room.bytes // 20)) if len(groups) > 1 else longest
        generation = generation.replace(max_new_tokens=longest)
    request = f"{coverage}\n\n{wanted}" if coverage and len(groups) == 1 else wanted
    texts = [INSTRUCTION.format(notes="\n".join(map(str, group)), request=request) for group in groups]
    asked = [
        (("summary", text, generation.model_dump()), Request((Message("user", (text,)),), generation)) for text in texts
    ]
    answers = list(asker.answers(asked, lambda reply: [reply.text.strip(), reply.finish_reason == "length"]))
    summaries = [_cut(text, room.bytes // 4) if len(groups) > 1 else text for text, _ in answers]
    level = [Line(group[0].start, group[-1].end, text) for group, text in zip(groups, summaries, strict=True)]
    return level, any(is_cut for _, is_cut in answers)


def in_groups(notes: list[Line], size: int) -> list[list[Line]]:
    """Divides notes into groups of about `size` bytes, and loses no text. No notes make one empty group."""
    return list(_groups([piece for note in notes for piece in _pieces(note, size // 2)], size))


def _cut(text: str, size: int) -> str:
    return text.encode(errors="replace")[:size].decode(errors="ignore")


def _pieces(note: Line, size: int) -> Iterator[Line]:
    rest = note.text
    while piece := _cut(rest, size):
        yield replace(note, text=piece)
        rest = rest[len(piece) :]


def _groups(notes: list[Line], size: int) -> Iterator[list[Line]]:
    group: list[Line] = []
    used = 0
    for note in notes:
        length = len(str(note).encode(errors="replace")) + 1
        if len(group) > 1 and used + length > size:
            yield group
            group, used = [], 0
        group.append(note)
        used += length
    yield group
