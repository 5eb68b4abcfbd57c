"""Shows the model the best frame of each result, and records its verdict."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ...index.index import Index
from ...index.opinion import Support
from ...index.vectors import Moments
from ...media.source import Media
from ...notes import Note, Text
from ...settings import Generation
from ..asker import Asker, Question
from ..footage import RecordingPart
from ..judge import Judge
from ..pace import Pace, TaskProgress
from ..phrases import is_open_question
from ..second_opinion import SecondOpinion
from .results import Result

SAME_THING = "Does the second image show the same kind of thing as the first?"
Candidate = tuple[Result, tuple[RecordingPart, Moments]]


class Verifier:
    def __init__(
        self, asker: Asker, index: Index, text: str, example: Media | None, generation: Generation, folder: Path
    ) -> None:
        """With words, the model is asked about those. With only an example, it compares the two pictures."""
        thing = f"Does this image help to answer '{text}'?" if is_open_question(text) else text
        self._asker = asker
        self._judge = Judge(asker, thing or SAME_THING, generation, folder, None if text else example)
        self._doubts: list[str] = []
        self._second = SecondOpinion(index, self._judge, thing)

    @property
    def notes(self) -> list[str]:
        return [*self._judge.notes(), *self._second.notes, *self._doubts]

    def confirm(self, candidates: Sequence[Candidate], report: Callable[[TaskProgress], None]) -> None:
        """Gives each result its verdict. One that the model cannot judge keeps None."""
        if self._judge.calibration.fault:
            return
        self._ask(candidates, report)
        calibration, results = self._judge.calibration, [result for result, _ in candidates]
        if calibration.missed_shapes and not any(result.confirmed for result in results):
            for result in results:
                result.confirmed = None
            self._doubts.append(
                Note("This model failed on drawings whose answers are known, so it rejects nothing.", "unsure_model")
            )
        elif not calibration.is_sure and any(result.confirmed is False for result in results):
            self._doubts.append(
                Note("This model is not sure of its answers, so a rejected result may be right.", "unsure_model")
            )

    def _ask(self, candidates: Sequence[Candidate], report: Callable[[TaskProgress], None]) -> None:
        judge, pace = self._judge, Pace(Text("Confirming"), len(candidates), at_once=self._asker.width)
        supports = [self._support(result, moments) for result, (_, moments) in candidates]
        answers: list[dict[int, Any]] = [{} for _ in candidates]

        def answered(number: int, place: int, answer: Any) -> None:
            answers[number][place] = answer
            if len(answers[number]) == len(judge.questions):
                margin = judge.margin([answer for _, answer in sorted(answers[number].items())])
                if margin is not None:
                    candidates[number][0].confirmed = margin > 0 and supports[number] == Support.FULL
                report(pace.at(sum(len(one) == len(judge.questions) for one in answers)))

        def questions() -> Iterator[Question]:
            for number, (result, (part, _)) in enumerate(candidates):
                frame = part.media.attachment.select(start=None, end=None, time=result.time)
                for place, question in enumerate(judge.questions):
                    key = (part.media.pixels_key, result.time, question, *judge.key)
                    if (kept := self._asker.recall(key)) is not None:
                        answered(number, place, kept)
                    else:
                        done = functools.partial(answered, number, place)
                        yield Question(key, judge.request(question, frame), judge.read, done)

        report(pace.at(0))
        self._asker.ask(questions())

    def _support(self, result: Result, moments: Moments) -> Support:
        number = moments.number_at(result.time)
        return self._second.on(lambda _: moments[number : number + 1])(result.time)
