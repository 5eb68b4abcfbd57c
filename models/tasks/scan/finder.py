"""The way of watching that looks for a thing in each frame, and draws matches from the answers."""

import bisect
import math
import statistics
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...conversation import Attachment, Reply, Request
from ...index.opinion import Support
from ...media.windows import Sample, either_side
from ...notes import Note
from ...utils.units import format_time
from ..footage import RecordingPart
from ..judge import Judge
from ..second_opinion import SecondOpinion
from .strategies import Job, Query, ScanStrategy
from .timeline import Match, Timeline, joined

NOTED_TIMES = 50
INDEX_MARGIN = 0.4  # for a frame that only the index has judged, which gives a score of 0.6


class Sighting(NamedTuple):
    """A frame that may match. Its times are on the timeline."""

    start: float
    end: float
    margin: float
    part: RecordingPart
    sample: Sample
    support: Support


class Finder(ScanStrategy):
    def __init__(self, judge: Judge, breaks: Container[float], second: SecondOpinion) -> None:
        """No match runs across one of the `breaks`."""
        self._judge, self._breaks, self.generation = judge, breaks, judge.generation
        self._second, self._supports = second, dict[RecordingPart, Callable[[float], Support]]()
        self._sightings: list[Sighting] = []
        self._stills: list[float] = []  # the margins of the still scenes
        self._highest = -math.inf
        self._second_looks: dict[float, float] = {}  # the best margin around a lone frame, by its match's start
        self._nearest: list[float] = []

    def prepare(self, part: RecordingPart) -> None:
        self._supports[part] = self._second.on(lambda index: index.of_video(part.in_range))

    def plan(self, job: Job) -> list[Query]:
        samples = job.segment.samples
        if self._judge.calibration.fault:  # only the window's thumbnail is wanted, which comes with a request
            samples = (samples[len(samples) // 2],)
        return [Query((sample,), question) for sample in samples for question in self._judge.questions]

    def request(self, job: Job, query: Query, files: list[Path]) -> Request:
        return self._judge.request(query.text, Attachment(files[0], job.part.recording.file))

    def read(self, query: Query, reply: Reply) -> dict[str, Any]:
        return self._judge.read(reply)

    def conclude(self, job: Job) -> str:
        """It only keeps the margins. The bar moves as the scan goes on, so matches are drawn when they are wanted."""
        part = job.part
        if job.is_recheck:
            margins = (margin for _, margin in self._margins(job))
            self._second_looks[part.on_timeline(job.segment.start)] = max(margins, default=-math.inf)
            return ""
        for sample, margin in self._margins(job):
            self._highest = max(self._highest, margin)
            self._stills += [margin] * job.segment.still
            if margin > 0:
                start, end = part.on_timeline(sample.start), part.on_timeline(sample.end)
                support = self._supports[part](job.time(sample))
                self._sightings.append(Sighting(start, end, margin, part, sample, support))
        return ""

    def _margins(self, job: Job) -> Iterator[tuple[Sample, float]]:
        """The margin of each frame to which the model said yes or no. One that cannot judge leaves all to the index."""
        if self._judge.calibration.fault:
            yield from ((sample, INDEX_MARGIN) for sample in job.segment.samples)
            return
        each = len(self._judge.questions)
        for number, sample in enumerate(job.segment.samples):
            answers = [job.answers[query] for query in range(number * each, (number + 1) * each)]
            if (margin := self._judge.margin(answers)) is not None:
                yield sample, margin

    @property
    def _bar(self) -> float:
        return self._judge.calibration.bar(statistics.median(self._stills or [0]), self._highest)

    def _glimpses(self, bar: float) -> set[float]:
        """The starts of the matches that a second look did not bear out."""
        return {start for start, margin in self._second_looks.items() if margin <= bar}

    def matches(self) -> list[Match]:
        found = self._joined(Support.PARTLY)
        peaks = sorted(one.start for one in self._above_bar if one.support == Support.FULL)
        return [match for match in found if _holds_any(match, peaks)]

    @property
    def _above_bar(self) -> list[Sighting]:
        bar = self._bar
        return [one for one in self._sightings if one.margin > bar]

    def _joined(self, support: Support) -> list[Match]:
        bar, least = self._bar, self._judge.calibration.least_score
        above = (one for one in self._above_bar if one.support >= support)
        found = (Match(one.start, one.end, round(1 / (1 + math.exp(bar - one.margin)), 3)) for one in above)
        glimpses = self._glimpses(bar)
        return [match for match in joined(found, self._breaks) if match.score >= least and match.start not in glimpses]

    def rechecks(self) -> list[Job]:
        """An unsure model takes a blur or half a thing for something else, so one frame is not enough for a match."""
        if self._judge.calibration.takes_its_word:
            return []
        by_times = {(one.start, one.end): one for one in self._sightings}
        lone = filter(None, (by_times.get((match.start, match.end)) for match in self.matches()))
        return [Job(one.part, either_side(one.sample, one.part.media.source), [], is_recheck=True) for one in lone]

    def finish(self, timeline: Timeline) -> None:
        """Also records how much it means that there is no match, and where the thing is then likeliest to be."""
        super().finish(timeline)
        if not timeline.matches and not self._judge.shows_absence:
            timeline.inconclusive = True
            timeline.nearest = self._nearest = self._second.nearest(self._supports)

    def notes(self) -> list[str]:
        notes = [*self._judge.notes(), *self._second.notes]
        has_matches, has_fault = bool(self.matches()), bool(self._judge.calibration.fault)
        if not has_matches and not has_fault and not self._judge.shows_absence:
            notes.append(
                Note(
                    "This model is not sure of its answers, and can miss a thing in plain view. "
                    "That it found nothing does not show that the thing is absent.",
                    "unsure_model",
                )
            )
        if self._nearest:
            notes.append(
                Note(
                    "The index's nearest moments are worth a look: {times}",
                    "index_moments",
                    times=_listed(self._nearest),
                )
            )
        if has_fault and has_matches:
            notes.append(
                Note("The index found these matches alone. It can miss a thing, or take another for it.", "index_alone")
            )
        if has_fault:
            return notes
        if glimpses := sorted(self._glimpses(self._bar)):
            notes.append(
                Note(
                    "These are not matches, since the model saw it in one frame but not just before or after: {times}",
                    "not_matches",
                    times=_listed(glimpses),
                )
            )
        kept = sorted([*glimpses, *(match.start for match in self.matches())])
        if doubted := [match.start for match in self._joined(Support.NONE) if not _holds_any(match, kept)]:
            notes.append(
                Note(
                    "These are not matches, since this model leans towards yes and the index did not agree: {times}",
                    "not_matches",
                    times=_listed(doubted),
                )
            )
        return notes


def _holds_any(match: Match, times: list[float]) -> bool:
    return bisect.bisect_left(times, match.start) < bisect.bisect_left(times, match.end)


def _listed(times: list[float]) -> str:
    return ", ".join([*map(format_time, times[:NOTED_TIMES]), *["…"] * (len(times) > NOTED_TIMES)])
