"""Looks for a thing in each frame of a scan, and joins the frames that have it into matches."""

import math
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from PIL import Image

from ...conversation import Request
from ...media import frames
from ...notes import Note
from ...results import Reply
from ...utils.units import format_time
from ..footage import RecordingPart
from ..judge import Judge
from .timeline import Match, Timeline
from .windows import PendingWindow, Query, Strategy

NOTED_TIMES = 50


class Detection(NamedTuple):
    """The stretch of the timeline that a frame stands for, and the frame's score and time."""

    start: float
    end: float
    score: float
    time: float


class Finder(Strategy):
    def __init__(self, judge: Judge, breaks: Container[float]) -> None:
        """No match runs across one of the `breaks`."""
        self._judge = judge
        self._breaks = breaks
        self.generation = judge.generation
        self._index_agrees: dict[RecordingPart, Callable[[float], bool]] = {}
        self._found: list[Detection] = []
        self._overruled: list[Detection] = []

    def plan(self, window: PendingWindow) -> list[Query]:
        part = window.part
        if part not in self._index_agrees:
            self._index_agrees[part] = self._judge.ask_index(lambda index: index.of_video(part.in_range))
        samples = window.segment.samples
        if self._judge.calibration.fault:  # only the window's thumbnail is wanted, which comes with a request
            samples = (samples[len(samples) // 2],)
        return [Query((sample,), self._judge.question) for sample in samples]

    def request(self, part: RecordingPart, query: Query, pictures: dict[int, Image.Image]) -> Request:
        return self._judge.request(frames.attached(part.media, pictures, "image"))

    def read(self, query: Query, reply: Reply) -> dict[str, Any]:
        return self._judge.read(reply)

    def conclude(self, window: PendingWindow) -> str:
        part = window.part
        for number, sample in enumerate(window.segment.samples):
            index_agrees = self._index_agrees[part](window.time(sample))
            judgement = self._judge.decide(window.answers.get(number, {}), index_agrees)
            if judgement is None:
                continue
            start, end, time = map(part.on_timeline, (sample.start, sample.end, window.time(sample)))
            detection = Detection(start, end, judgement.score, time)
            if judgement.is_found:
                self._found.append(detection)
            elif judgement.is_overruled:
                self._overruled.append(detection)
        return ""

    def matches(self) -> list[Match]:
        joined = _joined(self._found, self._breaks)
        return [Match(start=one.start, end=one.end, score=round(one.score, 3), best=one.time) for one in joined]

    def finish(self, timeline: Timeline) -> list[Note]:
        """Records how much it means that there is no match, and where the thing is then likeliest to be."""
        judge = self._judge
        if not timeline.matches and not judge.shows_absence:
            timeline.inconclusive = True
            timeline.nearest = judge.nearest(list(self._index_agrees))
        notes = judge.notes()
        if timeline.inconclusive and not judge.calibration.fault:
            note = Note(
                "This model is not sure of its answers, and can miss a thing in plain view. "
                "That it found nothing does not show that the thing is absent.",
                "unsure_model",
            )
            notes.append(note)
        if timeline.nearest:
            times = _listed(timeline.nearest)
            notes.append(Note("The index's nearest moments are worth a look: {times}", "index_moments", times=times))
        if timeline.matches and judge.calibration.fault:
            notes.append(
                Note("The index found these matches alone. It can miss a thing, or take another for it.", "index_alone")
            )
        if self._overruled:
            note = Note(
                "These are not matches, since this model leans towards yes and the index did not agree: {times}",
                "not_matches",
                times=_listed([one.start for one in _joined(self._overruled, self._breaks)]),
            )
            notes.append(note)
        return notes


def _joined(detections: list[Detection], breaks: Container[float]) -> list[Detection]:
    """Joins the detections that touch, except across one of the `breaks`."""
    runs: list[list[Detection]] = []
    reached = -math.inf
    for one in sorted(detections):
        if one.start > reached or (one.start in breaks and one.start != runs[-1][0].start):
            runs.append([])
        runs[-1].append(one)
        reached = max(reached, one.end)
    return [_best(run)._replace(start=run[0].start, end=max(one.end for one in run)) for run in runs]


def _best(run: list[Detection]) -> Detection:
    """Among frames of equal score the middle one is best, since a thing is only coming or going at the ends."""
    score = max(one.score for one in run)
    equals = [one for one in run if one.score == score]
    return equals[len(equals) // 2]


def _listed(times: list[float]) -> str:
    listed = ", ".join(map(format_time, times[:NOTED_TIMES]))
    return f"{listed}, …" if len(times) > NOTED_TIMES else listed
