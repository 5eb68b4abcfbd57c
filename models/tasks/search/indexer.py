"""Indexes a search's footage: several files at once, the newest first, and with results along the way."""

import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import psutil

from ...conversation import Attachment, Progress
from ...errors import UserError
from ...index.index import Index, IndexModelError
from ...index.ranking import Ranking, Span
from ...index.vectors import Moments
from ...media.footage import cameras
from ...media.footage.cameras import Placed
from ...media.footage.recordings import Recording
from ...notes import Note, Text
from ...process import CORES
from ..footage import OPENED_TO_CHECK, Footage, RecordingPart, Videos
from ..listing import status_of
from ..opening import Opener
from ..pace import Pace, TaskProgress

FILES_AT_ONCE = min(max(2, CORES // 2), 8)  # each has a decoder with several threads
SHOWING_SHARE = 0.05  # of the time, at most, goes into ranking what there is so far
HELD_SHARE = 0.25  # of the host's memory, at most, holds one user's embeddings between searches
BULK_SECONDS = 300  # of footage to index, from which the index model is worth starting on a card
Found = dict[RecordingPart, Moments]
Report = Callable[[Progress], None]


@dataclass(frozen=True)
class Indexed:
    """Footage that is ready for any query."""

    videos: Videos
    asked: dict[str, Any]  # the options that chose its parts
    fingerprint: str
    footage: Footage
    parts: list[RecordingPart]
    ranking: Ranking
    notes: list[Note]
    is_complete: bool

    @property
    def fits_in_memory(self) -> bool:
        size = sum(span.moments.codes.nbytes for span in self.ranking.spans)
        return size <= HELD_SHARE * psutil.virtual_memory().total


def ranking_of(found: Found) -> Ranking:
    return Ranking([Span(moments, part.start, part.end) for part, moments in found.items()])


class Indexer:
    def __init__(
        self,
        index: Index,
        opener: Opener,
        until_ready: Callable[[], object],
        latest: Indexed | None,
        show: Callable[[Found], None],
        report: Callable[[TaskProgress], None],
    ) -> None:
        """`until_ready` returns once the index model has answered. What the `latest` search read is not read again."""
        self._index = index
        self._opener = opener
        self._until_ready = until_ready
        self._latest = latest
        self._show = show
        self._report = report

    def begin_with_the_newest(self, videos: Videos) -> None:
        """Many new files take hours just to open. So each is indexed as it is opened, before all are laid out."""
        files = [(index, file) for index, file in enumerate(videos.files) if isinstance(file, Attachment)]
        if sum(not self._opener.is_catalogued(file) for _, file in files) <= OPENED_TO_CHECK:
            return
        self._until_ready()
        self._index.is_bulk = True
        placed, _ = cameras.Paths(files).arrange(may_reorder=False)
        placed.sort(
            key=lambda one: (self._opener.is_catalogued(one.file), one.clock, self._written_at(one.file)), reverse=True
        )
        self._work([(1, functools.partial(self._open_and_index, one)) for one in placed], {})

    def index(self, parts: list[RecordingPart]) -> tuple[Found, list[UserError]]:
        """Gives the moments of the parts, in their order, and why any are left out."""
        self._until_ready()
        held: dict[str, Moments | None] = {}
        if (latest := self._latest) and latest.fingerprint == self._index.fingerprint:
            pairs = zip(latest.parts, latest.ranking.spans, strict=True)
            held = {one.media.pixels_key: span.moments for one, span in pairs if one.is_whole}
        keys = [part.media.pixels_key for part in parts]
        stored = held | self._index.all_stored([key for key in keys if key not in held])
        found = {part: moments for part, key in zip(parts, keys, strict=True) if (moments := stored[key])}
        new = [part for part in parts if part not in found]
        new.sort(key=lambda part: (part.recording.clock, self._written_at(part.media.attachment)), reverse=True)
        jobs = [(part.end - part.start, functools.partial(self._index_part, part)) for part in new]
        self._index.is_bulk = sum(seconds for seconds, _ in jobs) >= BULK_SECONDS
        failures = self._work(jobs, found)
        self._index.is_bulk = False
        if not found:
            raise failures[-1]
        return {part: found[part] for part in parts if part in found}, failures

    def _written_at(self, file: Attachment) -> int:
        status = self._opener.statuses.get(os.path.abspath(file.path)) or status_of(file.path)
        return status.modified if status else 0

    def _open_and_index(self, one: Placed, report: Report) -> tuple[RecordingPart, Moments]:
        media = self._opener.outline(one.index, one.file)
        length = media.source.duration
        recording = Recording(one.file.name, 0, length, one.index, one.clock, camera=one.camera)
        part, moments = self._index_part(RecordingPart(media, recording, 0, length), report)
        return replace(part, media=self._opener.outline(one.index, one.file)), moments  # which is lighter now

    def _index_part(self, part: RecordingPart, report: Report) -> tuple[RecordingPart, Moments]:
        index = replace(self._index, report=report)
        return part, index.stored(part.media.pixels_key) or index.of_video(self._opener.whole(part.in_range))

    def _work(self, jobs: Sequence[tuple[float, Callable[[Report], Any]]], found: Found) -> list[UserError]:
        """Runs jobs in their order, each with its weight in the one bar, and adds what they give to `found`."""
        pace = Pace(Text("Indexing"), sum(weight for weight, _ in jobs), at_once=FILES_AT_ONCE)
        done = 0.0
        lock = threading.Lock()

        def run(weight: float, job: Callable[[Report], Any]) -> Any:
            counted = 0.0

            def count(share: float) -> None:
                nonlocal done, counted
                with lock:
                    done += weight * share - counted
                    counted = weight * share
                    self._report(pace.at(done))

            def report(progress: Progress) -> None:
                if progress.stage == "index":
                    count(progress.done / (progress.total or 1))
                elif progress.stage != "change" or not done:
                    self._index.report(progress)

            try:
                return job(report)
            finally:
                count(1)

        failures: list[UserError] = []
        waiting = iter(jobs)
        running: set[Any] = set()
        show_at = 0.0
        with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
            try:
                while True:
                    running |= {pool.submit(run, *job) for job in islice(waiting, FILES_AT_ONCE - len(running))}
                    if not running:
                        return failures
                    if found and (began := time.monotonic()) >= show_at:
                        self._show(found)
                        show_at = began + (time.monotonic() - began) / SHOWING_SHARE
                    ended, running = wait(running, return_when=FIRST_COMPLETED)
                    for future in ended:
                        error = future.exception()
                        if isinstance(error, UserError) and not _stops_all(error):
                            failures.append(error)
                        else:
                            found.update([future.result()])
            except BaseException:
                self._index.cancelled.set()
                raise


def _stops_all(error: UserError) -> bool:
    return isinstance(error, IndexModelError) or error.code == "unavailable"
