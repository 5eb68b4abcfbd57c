"""Ranks the moments of any amount of footage by the index, and then has the model look at the best."""

import functools
from dataclasses import dataclass
from pathlib import Path

from ...conversation import Attachment, Progress, Sender
from ...errors import UserError
from ...index.index import IndexModelError
from ...index.opinion import as_caption
from ...index.vectors import Array, Moments
from ...media.fit.notes import describe_source
from ...media.source import Media
from ...notes import Note, Text
from ...serving.manager import Manager
from ...settings import Generation
from .. import footage
from ..asker import Asker
from ..footage import RecordingPart, Videos
from ..pace import Pace, TaskProgress
from ..task import Task
from .known_files import remembering
from .ranking import Peak, Span, rank
from .results import Findings, Result, SearchOptions
from .upkeep import forget_deleted
from .verifier import Verifier


@dataclass(frozen=True)
class Ranked:
    """The results are there. From now on only their verdicts change."""


class Search(Task[Ranked]):
    """`findings` may be read at any time, and is complete when the loop ends."""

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
        super().__init__(manager, sender)
        options.check(has_example=example is not None)
        self.videos, self.options, self._shares_backend = videos, options, shares_backend
        self.generation, self.findings = generation.replace(speech="off"), Findings()
        self._index = manager.media.index(self._cache, self._cancelled, self._report)
        self._open_video = footage.opener(manager, self._cancelled, self.sender.user)
        self._example = self._open_example(example) if example else None

    def _open_example(self, file: Attachment) -> Media:
        media = self.manager.loader.open(0, file, self._cancelled, user=self.sender.user)
        if media.source.kind != "image" or len(media.source.pages) > 1:
            raise UserError("{@like} takes one picture, which '{name}' is not.", name=file.name)
        return media

    def _run(self, folder: Path) -> None:
        parts, query = self._open(), self._query()
        indexed = self._indexed(parts)
        spans = [Span(moments, part.start, part.end) for part, moments in indexed]
        peaks, count = rank(spans, query, self.options.top)
        self.findings.results = [_result(indexed[peak.span][0], peak) for peak in peaks]
        self._events.put(Ranked())
        paths = {part.media.pixels_key: str(part.media.attachment.path.absolute()) for part, _ in indexed}
        forget_deleted(self._index, paths)
        backend = self.manager.wait_until_ready(self._cancelled, self._report)
        asker = Asker(self.manager, backend, self._cancelled, self._shares_backend, self._cache, self.sender)
        try:
            self._confirm(asker, [indexed[peak.span] for peak in peaks], folder)
        except UserError as error:
            self.findings.notes.append(
                Note(
                    "The model could not look at all results. {cause}", "results_unchecked", "missed", cause=error.text
                )
            )
            return
        note = Note(
            "The model looked at the best {count:,} of {total:,} moments.[ `{@scan:find}` looks at all.]",
            "best_only",
            count=len(peaks),
            total=count,
        )
        if any(result.confirmed is not None for result in self.findings.results):
            self.findings.notes.append(note)
        if cause := self._cache.cache.index.failure:
            note = Note(
                "The data folder cannot be written ({cause}), so the index is not kept.", "not_stored", cause=cause
            )
            self.findings.notes.append(note)

    def _open(self) -> list[RecordingPart]:
        options, opener = self.options, remembering(self._open_video, self.manager.loader, self._cache)
        videos = self.videos.cropped(options.crop)
        self.footage = found = footage.open_footage(videos, opener, options.camera, options.clock, self._events.put)
        parts, notes = found.parts(options.start, options.end)
        on_files = [*(error.text for error in found.left_out), *(n for p in parts for n in describe_source(p.media))]
        self.findings.notes += [*footage.limited(on_files), *found.notes, *notes]
        return parts

    def _query(self) -> Array:
        """With both words and a picture, each counts half."""
        vectors = [self._index.embed_picture(self._example)] if self._example else []
        vectors += list(self._index.embed([as_caption(self.options.text)])) if self.options.text else []
        return sum(vectors[1:], vectors[0]) / len(vectors)

    def _indexed(self, parts: list[RecordingPart]) -> list[tuple[RecordingPart, Moments]]:
        found = {part: self._index.stored(part.media.pixels_key) for part in parts}
        new = [part for part, moments in found.items() if moments is None]
        pace, done = Pace(Text("Indexing"), sum(part.end - part.start for part in new)), 0.0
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
        self.findings.notes += footage.limited([error.text for error in failures])
        return [(part, moments) for part, moments in found.items() if moments is not None]

    def _report_within(self, pace: Pace, before: float, seconds: float, progress: Progress) -> None:
        """One bar serves all the files. A file's change pass, which is far quicker than indexing, does not move it."""
        if progress.stage == "index":
            self._events.put(pace.at(before + seconds * progress.done / (progress.total or 1)))
        elif progress.stage == "change" and before:
            self._events.put(pace.at(before))
        else:
            self._report(progress)

    def _confirm(self, asker: Asker, sources: list[tuple[RecordingPart, Moments]], folder: Path) -> None:
        self._events.put(TaskProgress(Text("Trying the model on pictures whose answers are known")))
        verifier = Verifier(asker, self._index, self.options.text, self._example, self.generation, folder)
        verifier.confirm(list(zip(self.findings.results, sources, strict=True)), self._events.put)
        self.findings.notes += verifier.notes


def _result(part: RecordingPart, peak: Peak) -> Result:
    return Result(part.recording, peak.time, peak.start, peak.end, min(max(peak.similarity, 0.0), 1.0))
