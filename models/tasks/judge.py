"""Asks a model whether a thing is in a picture, once it has been tried on drawings whose answers are known."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..conversation import Attachment, Message, Reply, Request
from ..media.source import Media
from ..settings import Generation
from ..utils.i18n import Text
from . import odds
from .asker import Asker

WORD_TOKENS = 4  # enough for a yes in bold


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
            self.calibration = odds.against_blanks(self._ask_about_drawings([(one, thing) for one in odds.BLANKS]))
        else:
            self.calibration = odds.calibrate(thing, self._ask_about_drawings)
        things = [thing, odds.DECOY] if self.calibration.leans else [thing]
        self.questions = [*map(odds.question, things)]  # for each picture
        self._unclear = self._by_word = 0

    def _ask_about_drawings(self, pairs: list[tuple[odds.Drawing, str]]) -> list[odds.Verdict]:
        asked: list[tuple[tuple[object, ...], Request]] = []
        for drawing, thing in pairs:
            odds.draw(drawing).save(file := self._folder / f"{drawing}.png")
            key = ("drawing", drawing, text := odds.question(thing), *self.key)
            asked.append((key, self.request(text, Attachment(file, drawing))))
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

    def notes(self) -> list[str]:
        notes: list[str] = []
        if self._by_word:
            notes.append(Text("The backend gives no odds of yes and no, so the model was taken at its word."))
        if self.calibration.says_yes_to_blanks:
            notes.append(Text("The model also finds it in blank pictures, so its matches cannot be trusted."))
        if self._unclear:
            notes.append(
                Text("The model said neither yes nor no to {count} frames, which count as no.", count=self._unclear)
            )
        return notes
