"""Sums up a timeline of any length in any context, by summing up parts of it and then their summaries."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...conversation import Cue, Message, Request
from ...errors import UserError
from ...settings import Generation
from ...utils.units import format_time
from .asker import Asker

BYTES_PER_TOKEN = 2.5  # on the low side. Where even that is too many, the room is halved until the backend takes it
MOST_TOKENS, LEAST_BYTES = 6000, 48
INSTRUCTION = "These are notes on a video, with their times.\n\n{notes}\n\n{request}"
SUM_UP = "Sum up what happens in a few sentences, in order, with the times of the events."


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


def as_line(note: Cue) -> str:
    return f"[{format_time(note.start)}-{format_time(note.end)}] {' '.join(note.text.split())}"


def summarize(asker: Asker, notes: list[Cue], prompt: str, generation: Generation) -> tuple[str, bool]:
    """The summary, and whether it stops at its limit.

    `notes` are in order of time. `prompt` is what was asked of each window, if the user chose that.
    """
    room, wanted = Room.of(asker), f"{SUM_UP} Keep to this, in its language: {prompt}" if prompt else SUM_UP
    notes, is_cut = [note for note in notes if note.text.strip()], False
    while len(notes) > 1:
        try:
            notes, is_cut = _next_level(asker, notes, wanted, generation, room)
        except UserError as error:
            room = room.halved(error)
    return notes[0].text if notes else "", is_cut


def _next_level(
    asker: Asker, notes: list[Cue], wanted: str, generation: Generation, room: Room
) -> tuple[list[Cue], bool]:
    """Each level has at most half as much text as the one below it, however much the model writes."""
    groups = list(_groups([piece for note in notes for piece in _pieces(note, room.bytes // 2)], room.bytes))
    longest = min(generation.max_new_tokens, room.context // 4)
    if len(groups) > 1 and generation.thinking == "off":
        longest = min(longest, max(8, room.bytes // 20))
    generation = generation.replace(max_new_tokens=longest)
    texts = [INSTRUCTION.format(notes="\n".join(map(as_line, group)), request=wanted) for group in groups]
    asked = [
        (("summary", text, generation.model_dump()), Request((Message("user", (text,)),), generation)) for text in texts
    ]
    answers = list(asker.answers(asked, lambda reply: [reply.text.strip(), reply.finish_reason == "length"]))
    summaries = [_cut(text, room.bytes // 4) if len(groups) > 1 else text for text, _ in answers]
    level = [Cue(group[0].start, max(n.end for n in group), one) for group, one in zip(groups, summaries, strict=True)]
    return level, any(is_cut for _, is_cut in answers)


def _cut(text: str, size: int) -> str:
    return text.encode(errors="replace")[:size].decode(errors="ignore")


def _pieces(note: Cue, size: int) -> Iterator[Cue]:
    rest = note.text
    while piece := _cut(rest, size):
        yield replace(note, text=piece)
        rest = rest[len(piece) :]


def _groups(notes: list[Cue], size: int) -> Iterator[list[Cue]]:
    group: list[Cue] = []
    used = 0
    for note in notes:
        length = len(as_line(note).encode()) + 1
        if len(group) > 1 and used + length > size:
            yield group
            group, used = [], 0
        group.append(note)
        used += length
    yield group
