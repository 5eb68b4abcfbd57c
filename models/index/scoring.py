"""Scores a file's frames or pages for a request: by where the picture changes, or by nearness to the question."""

import itertools
import time

import numpy as np

from .. import limits
from ..conversation import Attachment, Progress, Request, Scores
from ..errors import UserError
from ..media.changes import find_departures, is_busy, stored_changes
from ..media.loader import Report
from ..media.selection import span
from ..media.source import Media
from ..media.windows import bursts
from ..notes import Note
from ..utils.pages import chosen_pages, format_pages, pages_named
from . import words
from .index import Index, IndexModelError

MOST_NEAREST = 1024
TIME_SHARE = 0.5  # of the time limit that a pass may take
TRIAL_SECONDS = 5.0  # for which it runs before that is judged


class TooSlowError(Exception):
    pass


class PassTimer:
    """Passes progress on, and gives a pass up early if at its pace it would leave the answer no time."""

    def __init__(self, sink: Report, time_limit: float) -> None:
        self._sink = sink
        self._seconds = time_limit * TIME_SHARE
        self._first = Progress("start")
        self._since = 0.0

    def report(self, progress: Progress) -> None:
        before = time.monotonic()
        self._sink(progress)
        self._since += time.monotonic() - before  # a prefetch pauses there
        if progress.stage != self._first.stage or progress.done <= self._first.done:
            self._first = progress
            self._since = time.monotonic()
        elif progress.stage in ("change", "index") and (spent := time.monotonic() - self._since) > TRIAL_SECONDS:
            share = (progress.done - self._first.done) / (progress.total - self._first.done)
            if spent > share * self._seconds:
                raise TooSlowError


class FileScorer:
    def __init__(self, index: Index, request: Request) -> None:
        self.notes: list[Note] = []
        self._index = index
        asked = (one.text.strip() for one in reversed(request.messages) if one.role == "user")
        self._questions = [text for text in asked if text]  # the latest first
        self._by_question = request.generation.sampling == "question" and bool(self._questions)

    def is_quick(self, media: Media) -> bool:
        return (
            bool(media.source.times) and not self._by_question and stored_changes(self._index.cache, media) is not None
        )

    def score(self, media: Media) -> Scores:
        name = media.attachment.name
        try:
            if media.source.page_count:
                return self._in_document(media)
            return (self._by_question and self._near_question(media)) or self._events(media)
        except IndexModelError as error:
            self.notes.append(_say_no_index(name, error))
        except TooSlowError:
            note = Note(
                "Looking through all of '{name}' would take too much of the time limit[ ({@time_limit})], so its "
                "frames or pages were chosen without that. Ask about a part of it[, or scan it first (`{@scan}`)].",
                "not_looked_through",
                name=name,
            )
            self.notes.append(note)
        return Scores()

    def _events(self, media: Media) -> Scores:
        index, frames, times = self._index, span(media), media.source.times
        if stored_changes(index.cache, media) is None:
            index.report(Progress("decode"))
            if is_busy(index.loader, index.cache, media, index.cancelled):
                return Scores(events=((times[frames.start], times[frames[-1]]),))
        events = tuple(map(tuple, bursts([media.source.times[frame] for frame in index.changes_in(media)])))
        return Scores(events, tuple(find_departures(index.loader, index.cache, media, events, index.cancelled)))

    def _near_question(self, media: Media) -> Scores | None:
        try:
            [query] = self._index.embed(self._questions[:1])
            moments, frames = self._index.of_video(media), span(media)
        except IndexModelError as error:
            self.notes.append(_say_no_index(media.attachment.name, error))
            return None
        places = moments.places[np.argsort(-moments.similarities(query), kind="stable")]
        times = places["time"][(frames.start <= places["frame"]) & (places["frame"] < frames.stop)]
        return Scores(nearest=tuple(times[:MOST_NEAREST].tolist())) if len(times) else None

    def _in_document(self, media: Media) -> Scores:
        if not self._questions:
            return Scores()
        chosen = chosen_pages(media.attachment.selection.pages, media.source.page_count)
        numbers = list(itertools.islice(itertools.chain.from_iterable(chosen), limits.PAGES_SEARCHED))
        texts = self._texts(media, numbers)
        if 2 * sum(bool(text.strip()) for text in texts.values()) > len(numbers):
            best = words.best_pages(texts, self._questions)
        else:
            named = pages_named(self._questions[0], media.source.page_count)
            best = [number for number in named if number in numbers] or self._by_looks(media, numbers)
        return Scores(pages=tuple(dict.fromkeys([*best, *numbers]))[: limits.PAGES_SHOWN] if best else ())

    def _texts(self, media: Media, numbers: list[int]) -> dict[int, str]:
        if media.source.reader != "pdfium":
            return {}
        index, key = self._index, ("page texts", media.digest, numbers)
        if (texts := index.cache.get(*key)) is None:
            index.report(Progress("decode"))
            texts = list(index.loader.stream("pdf_texts", media.attachment, (numbers,), index.cancelled))
            index.cache.put(texts, *key)
        return dict(zip(numbers, texts, strict=True))

    def _by_looks(self, media: Media, numbers: list[int]) -> list[int]:
        index, each = self._index, list[Media]()
        [query] = index.embed(self._questions[:1])
        for at in range(0, len(numbers), limits.PAGES_SHOWN):
            part: Attachment = media.attachment.select(pages=format_pages(numbers[at : at + limits.PAGES_SHOWN]))
            each += index.loader.open(0, part, index.cancelled, user=index.cache.user).page_by_page()
        order = np.argsort(-index.of_pages(each).similarities(query), kind="stable")
        return [each[place].source.pages[0].number for place in order]


def _say_no_index(name: str, error: UserError) -> Note:
    return Note(
        "The question could not choose what was shown of '{name}'. {cause}", "no_index", name=name, cause=error.text
    )
