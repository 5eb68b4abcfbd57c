"""Asks a model whether a thing is in a picture, once it has been tried on pictures whose answers are known.

A verdict is worth what that trial showed. A model that fails it gives none, and only one that is sure of its answers
can show that a thing is absent.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..conversation import Attachment, Message, Reply, Request
from ..media.source import Media
from ..notes import Note, Text
from ..settings import Generation
from . import odds
from .asker import Asker

WORD_TOKENS = 8  # enough for a yes in bold, and to tell one from an apology
FAULTS: dict[odds.Fault, Text] = {
    "language": Text("This model cannot judge pictures in the language of the question. Ask in English."),
    "blanks": Text("This model cannot judge it, since it also finds it in blank pictures."),
    "example": Text("This model cannot compare pictures, since it did not tell the example from a blank picture."),
}


class Judge:
    def __init__(
        self, asker: Asker, thing: str, generation: Generation, folder: Path, example: Media | None = None
    ) -> None:
        """`folder` takes the drawings. With an `example`, `thing` is a question about that and a second picture."""
        self._asker, self._folder = asker, folder
        generation = generation.replace(thinking="off") if generation.thinking == "on" else generation
        self.generation = generation.replace(temperature=0, max_new_tokens=WORD_TOKENS, seed=None)
        self._example = [example.attachment] if example else []
        self.key = (self.generation.model_dump(), example and example.pixels_key)  # all else that an answer depends on
        if example:
            [itself] = self._ask([("example", example.attachment, thing)])
            blanks = self._ask_about_drawings([(one, thing) for one in odds.BLANKS])
            self.calibration = odds.against_example(itself, blanks)
        else:
            self.calibration = odds.calibrate(thing, self._ask_about_drawings)
        things = [thing, odds.DECOY] if self.calibration.leans else [thing]
        self.questions = [*map(odds.question, things)]  # for each picture
        self._unclear = self._by_word = 0

    def _ask_about_drawings(self, pairs: list[tuple[odds.Drawing, str]]) -> list[odds.Verdict]:
        files = {drawing: self._folder / f"{drawing}.png" for drawing, _ in pairs}
        for drawing, file in files.items():
            odds.draw(drawing).save(file)
        return self._ask([(drawing, Attachment(files[drawing], drawing), thing) for drawing, thing in pairs])

    def _ask(self, cases: list[tuple[str, Attachment, str]]) -> list[odds.Verdict]:
        """Asks about known cases, each of which is a name, a picture and a thing."""
        asked = [
            (("drawing", name, odds.question(thing), *self.key), self.request(odds.question(thing), picture))
            for name, picture, thing in cases
        ]
        return [odds.Verdict(kept["odds"], kept["word"]) for kept in self._asker.answers(asked, self.read)]

    def request(self, question: str, picture: Attachment) -> Request:
        return Request(
            (Message("user", (*self._example, picture, question)),), self.generation, logprobs=odds.ALTERNATIVES
        )

    @staticmethod
    def read(reply: Reply) -> dict[str, Any]:
        return asdict(odds.Verdict.of(reply))

    def margin(self, answers: list[dict[str, Any]]) -> float | None:
        """From one picture's answers to the `questions`.

        Above 0 if the thing is in view, and None if they do not say.
        """
        verdicts = [odds.Verdict(kept["odds"], kept["word"]) for kept in answers]
        margin = self.calibration.margin(*verdicts)
        self._unclear += margin is None
        self._by_word += margin is not None and verdicts[0].odds is None
        return margin

    @property
    def shows_absence(self) -> bool:
        """Whether a thing is absent if the model has found it in none of the pictures so far."""
        return self.calibration.is_sure and not self._unclear

    def notes(self) -> list[str]:
        notes: list[str] = [FAULTS[self.calibration.fault]] if self.calibration.fault else []
        if self._by_word:
            notes.append(
                Note("The backend gives no odds of yes and no, so the model was taken at its word.", "no_odds")
            )
        if self._unclear:
            notes.append(
                Note("The model said neither yes nor no to {count} frames.", "no_verdict", count=self._unclear)
            )
        return notes
