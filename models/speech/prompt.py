"""Puts each video's words into a request, as text after the video, and into the reply."""

import bisect
import itertools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from ..conversation import Attachment, Cue, Reply, Request, Spoken, Transcript
from ..utils.i18n import Text
from ..utils.units import format_time

SHARE = 1 / 3  # of the context, for the words of all videos together
SHARE_WITH_QUESTIONS = 2 / 3  # for those words and the text that came with the videos
HEADING = "\nWords spoken in the video:\n"


@dataclass(frozen=True)
class Transcribed:
    """A request with the words in it."""

    request: Request
    words: list[Spoken]
    notes: list[str]

    def add_to(self, reply: Reply) -> None:
        """The words of a video that was dropped to make room went with it."""
        shown = {one.index for one in reply.media}
        reply.transcript = [one for one in self.words if one.index in shown]
        reply.notes = [*reply.notes, *self.notes]


def add_transcripts(request: Request, transcripts: list[Transcript], context: int) -> Transcribed:
    """There is a transcript for each attachment. Turns without files change nothing here, so the KV cache holds."""
    asked = sum(_tokens(one.text) for one in request.with_system() if one.attachments or one.role == "system")
    room = int(min(context * SHARE, context * SHARE_WITH_QUESTIONS - asked))
    counts = _share_out([transcript.cues for transcript in transcripts], room)
    kept = [transcript.cues[:count] for transcript, count in zip(transcripts, counts, strict=True)]
    notes = []
    for file, transcript, count in zip(request.attachments, transcripts, counts, strict=True):
        notes += transcript.notes
        if count < len(transcript.cues):
            notes.append(
                Text(
                    "The words of '{name}' from {start} on were left out, since the context has no room for them. "
                    "Ask about a shorter time range.",
                    name=file.name,
                    start=format_time(transcript.cues[count].start),
                )
            )
    pending = iter(kept)

    def with_words(file: Attachment) -> list[Attachment | str]:
        return [file, HEADING + as_text(cues)] if (cues := next(pending)) else [file]

    messages: Any = tuple(message.convert(with_words) for message in request.messages)
    words = [Spoken(index, cue.start, cue.end, cue.text) for index, cues in enumerate(kept) for cue in cues]
    return Transcribed(replace(request, messages=messages, transcribed=True), words, notes)


def as_text(cues: Iterable[Cue | Spoken]) -> str:
    return "".join(f"[{format_time(cue.start)}-{format_time(math.ceil(cue.end))}] {cue.text}\n" for cue in cues)


def _share_out(videos: list[list[Cue]], room: int) -> list[int]:
    """How many cues of each video fit. They get equal shares, and what the short ones leave goes to the rest."""
    totals = {}  # by video: the tokens of its heading, and then up to each cue
    for index, cues in enumerate(videos):
        if cues:
            running = itertools.accumulate((_tokens(as_text([cue])) for cue in cues), initial=_tokens(HEADING))
            totals[index] = list(itertools.takewhile(room.__ge__, running))
    counts = [0] * len(videos)
    for served, index in enumerate(sorted(totals, key=lambda index: totals[index][-1:])):
        counts[index] = max(0, bisect.bisect(totals[index], room // (len(totals) - served)) - 1)
        room -= totals[index][counts[index]] if counts[index] else 0
    return counts


def _tokens(text: str) -> int:
    """An estimate on the high side, since the model's tokenizer is in another process or on another machine."""
    letters, others = len(re.findall("[A-Za-z ]", text)), len(text.encode(errors="replace"))
    marks = len(text.encode("ascii", errors="ignore")) - letters
    return math.ceil(letters / 3.5 + marks + (others - letters - marks) / 2)
