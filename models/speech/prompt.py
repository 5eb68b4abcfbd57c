"""Puts each video's words into a request, as text after the video, and into the reply."""

import bisect
import itertools
import math
import re
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from ..conversation import Attachment, Cue, Event, Reply, Request, Spoken, Submit, Transcript
from ..errors import InterestWantedError
from ..media.windows import STEP_SECONDS
from ..utils.i18n import Omission
from ..utils.units import format_time

# Of the context, for the words of all videos together: beside pictures that always change, and beside still ones.
LEAST_SHARE, MOST_SHARE = 1 / 3, 0.7  # the latter includes the text that came with the videos
LINE_SECONDS = 30  # of words under one time, where a time for each cue would crowd words out
HEADING = "\nWords spoken in the video:\n"
CUT_SHORT = "(The words from {start} on are left out.)\n"


def with_transcripts(submit: Submit, transcripts: list[Transcript], context: int) -> Submit:
    """A `submit` that adds the words, of which there is a transcript for each attachment.

    Where they need more than their least share, it first sends the request back to learn how much its videos change.
    """

    def submit_with_words(request: Request, sink: Callable[[Event], None]) -> Callable[[], None]:
        files, videos = request.attachments, [transcript.cues for transcript in transcripts]
        room = _room(request, videos, context)
        is_brief = _share_out(videos, room, 0) != [*map(len, videos)]
        if is_brief and request.offers_interest:
            (wanted := InterestWantedError("")).numbers = tuple(n for n, cues in enumerate(videos) if cues)
            sink(wanted)
            return lambda: None
        seconds = LINE_SECONDS if is_brief else 0
        counts = _share_out(videos, room, seconds)

        def put(event: Event) -> None:
            if isinstance(event, Reply):
                _account_for(files, transcripts, counts, event)
            sink(event)

        texts = (_words(cues, count, seconds) for cues, count in zip(videos, counts, strict=True))
        messages: Any = tuple(one.convert(lambda file: [file, *next(texts)]) for one in request.messages)
        return submit(replace(request, messages=messages, transcribed=True), put)

    return submit_with_words


def _room(request: Request, videos: list[list[Cue]], context: int) -> int:
    """The tokens for all the words. Turns without files change nothing here, so the KV cache holds."""
    asked = sum(_tokens(one.text) for one in request.with_system() if one.attachments or one.role == "system")
    stillness = statistics.mean(map(_stillness, request.attachments, videos))
    share = LEAST_SHARE + (MOST_SHARE - LEAST_SHARE) * stillness
    return int(min(context * share, context * MOST_SHARE - asked))


def _stillness(file: Attachment, cues: list[Cue]) -> float:
    """The share of a video's speech during which its picture needs no new frame. It is 0 for any other file."""
    if not cues or file.interest is None:
        return 0.0
    changing = sum(event[-1] - event[0] + STEP_SECONDS for event in file.interest.events)
    return max(0.0, 1 - changing / max(cues[-1].end - cues[0].start, STEP_SECONDS))


def _words(cues: list[Cue], count: int, seconds: float) -> list[str]:
    """The parts that follow a file: its first `count` cues, and where they stop if there are more."""
    text = "".join(_pieces(cues[:count], seconds))
    if count < len(cues):
        text += CUT_SHORT.format(start=format_time(cues[count].start))
    return [HEADING + text] if count else []


def _account_for(files: list[Attachment], transcripts: list[Transcript], counts: list[int], reply: Reply) -> None:
    shown = {one.index for one in reply.media}  # the words of a video that was dropped to make room went with it
    for index, (file, transcript, count) in enumerate(zip(files, transcripts, counts, strict=True)):
        if index in shown:
            reply.transcript += [Spoken(index, cue.start, cue.end, cue.text) for cue in transcript.cues[:count]]
        reply.notes = [*reply.notes, *transcript.notes]
        if count < len(transcript.cues):
            reply.notes.append(
                Omission(
                    "The words of '{name}' from {start} on were left out, since the context has no room for them. "
                    "A scan (`scan --prompt`) asks about all of them. Or ask about a shorter time range.",
                    name=file.name,
                    start=format_time(transcript.cues[count].start),
                )
            )


def as_text(cues: Iterable[Cue | Spoken]) -> str:
    return "".join(f"[{format_time(cue.start)}-{format_time(math.ceil(cue.end))}] {cue.text}\n" for cue in cues)


def _pieces(cues: list[Cue], seconds: float) -> Iterator[str]:
    """A piece of text for each cue. Cues that begin within `seconds` share a line, which has their times once."""
    line: list[Cue] = []
    for cue, following in itertools.zip_longest(cues, cues[1:]):
        line.append(cue)
        if following is None or not 0 <= following.start - line[0].start < seconds:
            pieces = [as_text([replace(line[0], end=cue.end)])[:-1], *(f" {one.text}" for one in line[1:])]
            pieces[-1] += "\n"
            yield from pieces
            line = []


def _share_out(videos: list[list[Cue]], room: int, seconds: float) -> list[int]:
    """How many cues of each video fit. They get equal shares, and what the short ones leave goes to the rest."""
    totals = {}  # by video: the tokens of its heading, and then up to each cue
    for index, cues in enumerate(videos):
        if cues:
            running = itertools.accumulate(map(_tokens, _pieces(cues, seconds)), initial=_tokens(HEADING + CUT_SHORT))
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
