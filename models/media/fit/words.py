"""Fits the words of a request's videos to a context, as text after each video, and lists them in the reply."""

import bisect
import itertools
import math
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ...conversation import Attachment, Cue, Request
from ...errors import UserError
from ...notes import Note
from ...results import Reply, Spoken
from ...utils.units import format_time
from ..windows import STEP_SECONDS
from .fitter import PromptFormat

# Of the context, for the words of all videos together: beside pictures that always change, and beside still ones.
LEAST_SHARE, MOST_SHARE = 1 / 3, 0.7  # the latter includes the text that came with the videos
MOST_COUNTED_SHARE = 0.8  # for the words by the model's own count, which may be far above the estimate
SHORTENING = 0.75  # the factor by which the words are cut, each time that they are found to be too many
LEAST_SHORTENED_SHARE = 1 / 8  # words that take less are not what made a prompt too long
LINE_SECONDS = 30  # of words under one time, where a time for each cue would crowd words out
HEADING = "\nWords spoken in the video:\n"
CUT_SHORT = "(The words from {start} on are left out.)\n"


class Words:
    """The words of one request's videos, of which the model is given as many as fit."""

    def __init__(self) -> None:
        self._files: list[Attachment] = []
        self._counts: list[int] = []  # of each file's cues that are given
        self._texts: list[str] = []  # that follow each file
        self._context = 0

    def choose(self, request: Request, model: PromptFormat, context: int) -> None:
        """Words that need more than their least share get more of the context the stiller their videos are."""
        self._files = request.attachments
        self._context = context
        videos = {index: file for index, file in enumerate(self._files) if file.cues}
        if not videos:
            return
        if request.scorer and not self._all_fit(_room(request, self._files, context)):
            for media in request.scorer(videos):
                self._files[media.index] = media.attachment
        self._fill(_room(request, self._files, context))
        while model.count_tokens(model.as_plain_text("".join(self._texts))) > context * MOST_COUNTED_SHARE:
            self.shorten(UserError("The context has no room for the words of the videos.", "context_length_exceeded"))

    def shorten(self, refusal: UserError) -> None:
        """Gives fewer words if they may be why a prompt was refused. Otherwise it raises the refusal."""
        tokens = _tokens("".join(self._texts))
        if refusal.code != "context_length_exceeded" or tokens <= self._context * LEAST_SHORTENED_SHARE:
            raise refusal
        self._fill(int(tokens * SHORTENING))

    def added_to(self, request: Request) -> Request:
        if not self._texts:
            return request
        pairs = zip(self._files, self._texts, strict=True)
        pending: Iterator[list[str | Attachment]] = ([file, text] if text else [file] for file, text in pairs)
        return replace(request, messages=tuple(one.convert(lambda _: next(pending)) for one in request.messages))

    def account_for(self, reply: Reply) -> None:
        """Lists in the reply the cues that the model was given, and says where any were left out."""
        shown = {one.index for one in reply.media}  # the words of a video that was dropped to make room went with it
        left_out: list[Note] = []
        for index, count in enumerate(self._counts):
            file = self._files[index]
            if index in shown:
                reply.transcript += [Spoken(index=index, **vars(cue)) for cue in file.cues[:count]]
            if count < len(file.cues):
                left_out.append(
                    Note(
                        "The words of '{name}' from {start} on were left out, since the context has no room for them. "
                        "Ask about a shorter time range.[ A scan (`{@scan:prompt}`) asks about all of them.]",
                        "words_left_out",
                        "missed",
                        name=file.name,
                        start=format_time(file.cues[count].start),
                    )
                )
        reply.notes = [*left_out, *reply.notes]

    def _all_fit(self, room: int) -> bool:
        return _share_out(self._files, room, 0) == [len(file.cues) for file in self._files]

    def _fill(self, room: int) -> None:
        seconds = 0 if self._all_fit(room) else LINE_SECONDS
        self._counts = _share_out(self._files, room, seconds)
        self._texts = [_text(file.cues, count, seconds) for file, count in zip(self._files, self._counts, strict=True)]


def _room(request: Request, files: list[Attachment], context: int) -> int:
    """Gives the tokens for all the words. Turns without files change nothing here, so the KV cache holds."""
    asked = sum(_tokens(one.text) for one in request.with_system() if one.attachments or one.role == "system")
    stillness = statistics.mean(map(_stillness, files))
    share = LEAST_SHARE + (MOST_SHARE - LEAST_SHARE) * stillness
    return int(min(context * share, context * MOST_SHARE - asked))


def _stillness(file: Attachment) -> float:
    """Gives the share of a video's speech during which its picture needs no new frame. It is 0 for any other file."""
    if not file.cues or file.scores is None:
        return 0.0
    changing = sum(event[-1] - event[0] + STEP_SECONDS for event in file.scores.events)
    return max(0.0, 1 - changing / max(file.cues[-1].end - file.cues[0].start, STEP_SECONDS))


def _text(cues: Sequence[Cue], count: int, seconds: float) -> str:
    """Gives the text that follows a file: its first `count` cues, and where they stop if there are more."""
    text = "".join(_pieces(cues[:count], seconds))
    if count < len(cues):
        text += CUT_SHORT.format(start=format_time(cues[count].start))
    return HEADING + text if count else ""


def as_text(cues: Iterable[Cue | Spoken]) -> str:
    return "".join(f"[{format_time(cue.start)}-{format_time(math.ceil(cue.end))}] {cue.text}\n" for cue in cues)


def _pieces(cues: Sequence[Cue], seconds: float) -> Iterator[str]:
    """Gives a piece of text for each cue. Cues that begin within `seconds` share a line, which has their times once."""
    line: list[Cue] = []
    for cue, following in itertools.zip_longest(cues, cues[1:]):
        line.append(cue)
        if following is None or not 0 <= following.start - line[0].start < seconds:
            pieces = [as_text([replace(line[0], end=cue.end)])[:-1], *(f" {one.text}" for one in line[1:])]
            pieces[-1] += "\n"
            yield from pieces
            line = []


def _share_out(files: list[Attachment], room: int, seconds: float) -> list[int]:
    """Counts the cues of each video that fit. Videos get equal shares, and what short ones leave goes to the rest."""
    totals = {}  # by video: the tokens of its heading, and then up to each cue
    for index, cues in enumerate(file.cues for file in files):
        if cues:
            running = itertools.accumulate(map(_tokens, _pieces(cues, seconds)), initial=_tokens(HEADING + CUT_SHORT))
            totals[index] = list(itertools.takewhile(room.__ge__, running))
    counts = [0] * len(files)
    for served, index in enumerate(sorted(totals, key=lambda index: totals[index][-1:])):
        counts[index] = max(0, bisect.bisect(totals[index], room // (len(totals) - served)) - 1)
        room -= totals[index][counts[index]] if counts[index] else 0
    return counts


def _tokens(text: str) -> int:
    """Estimates on the high side, so that the same words are chosen whichever backend runs the model."""
    letters = len(re.findall("[A-Za-z ]", text))
    others = len(text.encode(errors="replace"))
    marks = len(text.encode("ascii", errors="ignore")) - letters
    return math.ceil(letters / 3.5 + marks + (others - letters - marks) / 2)
