"""Ranks the moments of any amount of footage by the index, and then has the model look at the best."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...conversation import Attachment, Progress, Request, Sender
from ...errors import UserError
from ...index.index import IndexModelError
from ...index.ranking import Peak, Span, rank
from ...index.rivals import as_caption
from ...index.vectors import Array, Moments
from ...media import frames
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
from ..pace import Pace
from ..phrases import is_open_question
from ..task import Task
from .indexed import forget_deleted, remembering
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
    ) -> None:
        """`example` is a picture, or a frame of a video, which the results are to be like."""
        options.check(has_example=example is not None)
        self.findings = Findings()
        super().__init__(manager, self.findings, generation.replace(speech="off"), shares_backend, sender)
        self._videos = videos
        self._options = options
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
        open_video = remembering(self._open_video, self.manager.loader, self._cache)
        parts = self._open(self._videos, self._options, open_video)
        self._leave_out(self._footage.left_out)
        query = self._query()
        indexed = self._indexed(parts)
        spans = [Span(moments, part.start, part.end) for part, moments in indexed]
        peaks, count = rank(spans, query, self._options.top)
        candidates = [_candidate(peak, *indexed[peak.span]) for peak in peaks]
        self.findings.results = [one.result for one in candidates]
        self._events.put(Ranked())
        paths = {part.media.pixels_key: str(part.media.attachment.path.absolute()) for part, _ in indexed}
        forget_deleted(self._index, paths)
        asker = self._asker_when_ready(self._cache)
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
                count=len(peaks),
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

    def _query(self) -> Array:
        """Where there are both words and a picture, each counts half."""
        vectors = []
        if self._example:
            vectors.append(self._index.embed_picture(self._example))
        if self._options.text:
            vectors.extend(self._index.embed([as_caption(self._options.text)]))
        return sum(vectors[1:], vectors[0]) / len(vectors)

    def _indexed(self, parts: list[RecordingPart]) -> list[tuple[RecordingPart, Moments]]:
        found = {part: self._index.stored(part.media.pixels_key) for part in parts}
        new = [part for part, moments in found.items() if moments is None]
        pace = Pace(Text("Indexing"), sum(part.end - part.start for part in new))
        done = 0.0
        failures: list[UserError] = []
        for part in new:
            self._index.report = functools.partial(self._report_within, pace, done, part.end - part.start)
            try:
                found[part] = self._index.of_video(self._open_video(0, part.in_range.attachment))
            except UserError as error:
                if isinstance(error, IndexModelError) or error.code == "unavailable":
                    raise
                failures.append(error)
            done += part.end - part.start
        self._index.report = self._report
        if len(failures) == len(parts):
            raise failures[-1]
        self._leave_out(failures)
        return [(part, moments) for part, moments in found.items() if moments is not None]

    def _report_within(self, pace: Pace, before: float, seconds: float, progress: Progress) -> None:
        """One bar serves all the files. A file's change pass, which is far quicker than indexing, does not move it."""
        if progress.stage == "index":
            self._events.put(pace.at(before + seconds * progress.done / (progress.total or 1)))
        elif progress.stage == "change" and before:
            self._events.put(pace.at(before))
        else:
            self._report(progress)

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
            video = self._open_video(0, candidate.part.media.attachment)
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
    )
    number = moments.number_at(peak.time)
    return Candidate(result, peak.time, part, moments[number : number + 1])
