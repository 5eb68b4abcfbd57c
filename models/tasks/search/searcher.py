"""Ranks the moments of any amount of footage by the index, and then has the model look at the best."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...conversation import Attachment, Request, Sender
from ...errors import UserError
from ...index.ranking import Peak, Ranking, rank
from ...index.rivals import as_caption
from ...index.vectors import Array, Moments
from ...media import frames
from ...media.fit.notes import describe_source
from ...media.selection import frame_at
from ...media.source import Media
from ...notes import Note, Text
from ...output import OutputFile
from ...serving.manager import Manager
from ...settings import Generation
from ...utils.time_of_day import later
from .. import export, footage
from ..asker import Asker, Question
from ..footage import RecordingPart, Videos
from ..judge import Judge
from ..opening import Opener
from ..pace import Pace
from ..phrases import is_open_question
from ..task import Task
from .indexer import Indexed, Indexer, ranking_of
from .results import Findings, SearchOptions, SearchResult

SAME_THING = "Does the second image show the same kind of thing as the first?"
COLUMNS = [name for name, field in SearchResult.model_fields.items() if not field.exclude]
OPENINGS = {".json": r'\{\s*"results": ', ".csv": ",".join(COLUMNS) + "\n"}


def output_file(path: Path, overwrite: bool) -> OutputFile:
    return export.output_file(path, overwrite, OPENINGS)


def save(findings: Findings, file: OutputFile) -> None:
    fields = findings.to_json()
    if file.path.suffix.lower() == ".json":
        file.write(export.json_text(fields))
    else:
        file.write(export.csv_text(COLUMNS, (result.values() for result in fields["results"])))


@dataclass(frozen=True)
class Ranked:
    """The results are there. From now on only their verdicts change."""


@dataclass(frozen=True)
class Candidate:
    """A result, with what the judge needs to know of it."""

    result: SearchResult
    time: float  # as the result's, and not rounded
    part: RecordingPart
    moment: Moments


class Search(Task[Ranked]):
    """`findings` may be read at any time, and is complete when the task ends."""

    def __init__(
        self,
        manager: Manager,
        videos: Videos,
        options: SearchOptions,
        example: Attachment | None,
        generation: Generation,
        shares_backend: bool = False,
        sender: Sender | None = None,
        index_of: str | None = None,
    ) -> None:
        """`example` is a picture, or a frame of a video, which the results are to be like.

        `index_of` names the user whose index serves, where that is not the sender.
        """
        options.check(has_example=example is not None)
        self.findings = Findings()
        super().__init__(manager, self.findings, videos, generation.replace(speech="off"), shares_backend, sender)
        self._cache = manager.cache.of(self.sender.user if index_of is None else index_of)
        self._options = options
        self.is_indexing = True  # and so its results may still change
        self._example = self._open_example(example) if example else None

    def expect_another(self) -> None:
        """Keeps the index model loaded for a while longer, since whoever studies the results will search again."""
        self._index.embedder.keep_loaded()

    def _open_example(self, file: Attachment) -> Media:
        media = self.manager.loader.open(0, file, self._cancelled, user=self.sender.user)
        if media.source.kind != "image" or len(media.source.pages) > 1:
            raise UserError("{@like} takes one picture, which '{name}' is not.", name=file.name)
        return media

    def _clip_spans(self) -> list[tuple[float, float]]:
        kept = (one for one in self.findings.results if one.confirmed is not False)
        return [(one.recording.start + one.start, one.recording.start + one.end) for one in kept]

    def _run(self) -> None:
        self._cache = self._index.cache = self._cache.lasting()
        self._opener = Opener(self.manager.loader, self._cache, self._cancelled, self._videos.statuses)
        with ThreadPoolExecutor(1) as meanwhile:  # since the index model takes seconds to start
            self._query = meanwhile.submit(self._embed_query)
            try:
                indexed = self._indexed()
            except BaseException:
                self.cancel()
                raise
        candidates, count = self._rank(indexed.parts, indexed.ranking)
        self.is_indexing = False
        self._events.put(Ranked())
        self._index.drop_gone(self._videos.statuses, [part.media for part in indexed.parts])
        self._cache.lasting()  # which makes lasting all that it has read
        asker = self._asker_when_ready(self.manager.cache.of(self.sender.user, self.sender.scope))
        try:
            self._confirm(asker, candidates)
        except UserError as error:
            self._note(
                Note("The model could not look at all results. {cause}", "results_unchecked", "missed", cause=error)
            )
            return
        if any(result.confirmed is not None for result in self.findings.results):
            note = Note(
                "The model looked at the best {count:,} of {total:,} moments.[ `{@scan:find}` looks at all.]",
                "best_only",
                count=len(candidates),
                total=count,
            )
            self._note(note)
        if cause := self._cache.cache.index.failure:
            note = Note(
                "The data folder cannot be written ({cause}), so the index is not kept.", "not_stored", cause=cause
            )
            self._note(note)

    def _leave_out(self, errors: list[UserError]) -> None:
        self._note(*footage.limited([Note(error.text, "file_left_out", "missed") for error in errors]))

    def _embed_query(self) -> Array:
        """Where there are both words and a picture, each counts half."""
        vectors = []
        if self._example:
            vectors.append(self._index.embed_picture(self._example))
        if self._options.text:
            vectors.extend(self._index.embed([as_caption(self._options.text)]))
        return sum(vectors[1:], vectors[0]) / len(vectors)

    def _indexed(self) -> Indexed:
        """Lays out and indexes the footage. The user's latest is kept in memory, and serves again if it is the same."""
        asked = self._options.model_dump(exclude={"text", "top"})
        latest: Indexed | None = self._cache.held.get("indexed")
        if latest and latest.videos is self._videos and latest.asked == asked and latest.is_complete:
            self._query.result()
            if latest.fingerprint == self._index.fingerprint:
                self._footage = latest.footage
                self._note(*latest.notes)
                return latest
        if latest and latest.asked == asked and not (self._options.start or self._options.end):
            self._query.result()
            if latest.fingerprint == self._index.fingerprint:  # laying out a month again takes seconds
                self._rank(latest.parts, latest.ranking)
                self.findings.results = [one for one in self.findings.results if self._is_as_it_was(one, latest)]
        indexer = Indexer(self._index, self._opener, self._query.result, latest, self._show, self._events.put)
        if not (self._options.start or self._options.end or self._options.camera):
            indexer.begin_with_the_newest(self._videos.cropped(self._options.crop))
        parts = self._open(self._options)
        self._note_on_file(*(note for part in parts for note in describe_source(part.media)))
        found, failures = indexer.index(parts)
        self._leave_out([*self._footage.left_out, *failures])
        self._index.record(part.media for part in found)
        fingerprint, notes = self._index.fingerprint, self.findings.notes
        indexed = Indexed(
            self._videos, asked, fingerprint, self._footage, [*found], ranking_of(found), notes, not failures
        )
        self._cache.held["indexed"] = indexed if indexed.fits_in_memory else None
        return indexed

    def _is_as_it_was(self, result: SearchResult, latest: Indexed) -> bool:
        path = os.path.abspath(result.path)
        return path in self._videos.statuses and self._videos.statuses[path] == latest.videos.statuses.get(path)

    def _show(self, found: dict[RecordingPart, Moments]) -> None:
        """Gives the best of what has been indexed so far."""
        self._rank([*found], ranking_of(found))

    def _rank(self, parts: list[RecordingPart], ranking: Ranking) -> tuple[list[Candidate], int]:
        peaks, count = rank(ranking, self._query.result(), self._options.top)
        candidates = [_candidate(peak, parts[peak.span], ranking.spans[peak.span].moments) for peak in peaks]
        self.findings.results = [one.result for one in candidates]
        return candidates, count

    def _confirm(self, asker: Asker, candidates: list[Candidate]) -> None:
        """Asks about the words if there are any, and else whether a frame is like the example."""
        text = self._options.text
        if is_open_question(text):
            text = f"Does this image help to answer '{text}'?"
        example = None if text else self._example
        judge = Judge(asker, self._index, text or SAME_THING, self._generation, self._events.put, example)
        if not judge.calibration.fault:
            self._ask(asker, judge, candidates)
        self._note(*judge.notes())
        results = self.findings.results
        if judge.calibration.missed_shapes and not any(result.confirmed for result in results):
            for result in results:
                result.confirmed = None
            self._note(
                Note("This model failed on drawings whose answers are known, so it rejects nothing.", "unsure_model")
            )
        elif not judge.calibration.is_sure and any(result.confirmed is False for result in results):
            self._note(
                Note("This model is not sure of its answers, so a rejected result may be right.", "unsure_model")
            )

    def _ask(self, asker: Asker, judge: Judge, candidates: list[Candidate]) -> None:
        pace = Pace(Text("Confirming"), len(candidates), at_once=asker.width)
        answered: list[Candidate] = []

        def request(candidate: Candidate) -> Request:
            video = self._opener.whole(candidate.part.media)
            frame = frame_at(video.source, candidate.time)
            pixels = self._generation.max_pixels or frames.PIXELS
            [picture] = frames.pictures(self.manager.loader, video, [frame], pixels, self._cancelled)
            return judge.request(frames.attached(video, {frame: picture}, "image"))

        def record(candidate: Candidate, answer: dict[str, Any]) -> None:
            index_agrees = judge.ask_index(lambda _: candidate.moment)
            if judgement := judge.decide(answer, index_agrees(candidate.time)):
                candidate.result.confirmed = judgement.is_found
            answered.append(candidate)
            self._events.put(pace.at(len(answered)))

        self._events.put(pace.at(0))
        asker.ask(
            Question(
                (one.part.media.pixels_key, one.time, judge.question, *judge.key),
                functools.partial(request, one),
                judge.read,
                functools.partial(record, one),
            )
            for one in candidates
        )


def _candidate(peak: Peak, part: RecordingPart, moments: Moments) -> Candidate:
    recording = part.recording
    result = SearchResult(
        file=recording.file,
        camera=recording.camera,
        time=round(peak.time, 3),
        start=round(peak.start, 3),
        end=round(peak.end, 3),
        clock=later(recording.clock, peak.time),
        score=round(min(max(peak.similarity, 0.0), 1.0), 4),
        recording=recording,
        path=part.media.attachment.path,
    )
    number = moments.number_at(peak.time)
    return Candidate(result, peak.time, part, moments[number : number + 1])
