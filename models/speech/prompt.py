"""Puts each video's words into a request, as text after the video, and into the reply."""

import bisect
import itertools
import math
import re
import statistics
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from ..conversation import Attachment, Cue, Event, Reply, Request, Spoken, Submit, Transcript
from ..errors import InterestWantedError, UserError, unavailable
from ..media.windows import STEP_SECONDS
from ..notes import Note
from ..utils.units import format_time

# Of the context, for the words of all videos together: beside pictures that always change, and beside still ones.
LEAST_SHARE, MOST_SHARE = 1 / 3, 0.7  # the latter includes the text that came with the videos
MOST_COUNTED_SHARE = 0.8  # for the words by the model's own count, which may be far above the estimate
RETRY_FACTOR = 0.75  # by which the words are shortened when a backend refuses them
LEAST_RETRIED_SHARE = 1 / 8  # words that take less are not what made a prompt too long
LINE_SECONDS = 30  # of words under one time, where a time for each cue would crowd words out
HEADING = "\nWords spoken in the video:\n"
CUT_SHORT = "(The words from {start} on are left out.)\n"


def with_transcripts(submit: Submit, transcripts: list[Transcript], context: int) -> Submit:
    """Wraps `submit` so that it adds the words. There is a transcript for each attachment."""
    return lambda request, sink: TranscribedRequest(submit, request, sink, transcripts, context).begin()


class TranscribedRequest:
    """One request's way to the backend, with as many words as the backend takes.

    Where the words need more than their least share, it first sends the request back to learn how still its videos are.
    """

    def __init__(
        self,
        submit: Submit,
        request: Request,
        sink: Callable[[Event], None],
        transcripts: list[Transcript],
        context: int,
    ) -> None:
        self._submit, self._request, self._sink = submit, request, sink
        self._transcripts, self._context = transcripts, context
        self._videos = [transcript.cues for transcript in transcripts]
        self._counts: list[int] = []  # of each video's cues in the latest attempt
        self._tokens = 0  # of those cues, by the estimate
        self._stop: Callable[[], None] = lambda: None
        self._is_cancelled = False
        self._sending = threading.Lock()  # so that `_stop` is the latest attempt's

    def begin(self) -> Callable[[], None]:
        room = _room(self._request, self._videos, self._context)
        if self._request.offers_interest and not self._all_fit(room):
            wanted = InterestWantedError("")
            wanted.numbers = tuple(number for number, cues in enumerate(self._videos) if cues)
            self._sink(wanted)
        else:
            self._send(room)
        return self._cancel

    def _all_fit(self, room: int) -> bool:
        return _share_out(self._videos, room, 0) == [*map(len, self._videos)]

    def _send(self, room: int) -> None:
        seconds = 0 if self._all_fit(room) else LINE_SECONDS
        self._counts = _share_out(self._videos, room, seconds)
        texts = [_words(cues, count, seconds) for cues, count in zip(self._videos, self._counts, strict=True)]
        words, pending = "".join(itertools.chain(*texts)), iter(texts)
        self._tokens = _tokens(words)
        messages: Any = tuple(one.convert(lambda file: [file, *next(pending)]) for one in self._request.messages)
        most = int(self._context * MOST_COUNTED_SHARE)
        request = replace(self._request, messages=messages, transcribed=True, words=words, most_word_tokens=most)
        with self._sending:
            self._stop = self._submit(request, self._receive)
        if self._is_cancelled:
            self._stop()

    def _send_fewer(self) -> None:
        try:
            self._send(int(self._tokens * RETRY_FACTOR))
        except Exception as error:
            self._sink(unavailable(error))

    def _receive(self, event: Event) -> None:
        is_too_long = isinstance(event, UserError) and event.code == "context_length_exceeded"
        if is_too_long and self._tokens > self._context * LEAST_RETRIED_SHARE:
            threading.Thread(target=self._send_fewer, daemon=True).start()
            return
        if isinstance(event, Reply):
            _account_for(self._request.attachments, self._transcripts, self._counts, event)
        self._sink(event)

    def _cancel(self) -> None:
        self._is_cancelled = True
        self._stop()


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
                Note(
                    "The words of '{name}' from {start} on were left out, since the context has no room for them. Ask "
                    "about a shorter time range.[ A scan (`{@scan:prompt}`) asks about all of them.]",
                    "words_left_out",
                    "missed",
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
