"""Whether a thing is in a picture, from the odds of a model's first word.

A small model's yes or no depends more on the wording than on the picture, so it is first tried on drawings whose
answers are known. One that gets those right and is sure of it is taken at its word. For any other, what counts is how
far the odds of yes rise above those for a blank picture, and its no does not show that a thing is absent.
"""

import math
import random
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from PIL import Image, ImageDraw

from ..results import Reply
from .phrases import ENGLISH, is_question, is_undecided, language_of, yes_or_no

ALTERNATIVES = 20  # for the first token; the most that OpenAI's protocol allows
SURE = 2.0  # log odds
LEAST_CONTRAST = 0.5  # between right and wrong answers about the drawings, in log odds, for them to set a threshold
USUAL_RISE = math.log(8) / 2  # where the drawings set none: half the least that a thing in plain view gives
BY_WORD = 4.0  # the log odds that stand for a bare yes
SIZE = (512, 288)
Drawing = Literal["grey", "blotches", "a red circle", "a blue square"]
BLANKS: tuple[Drawing, ...] = ("grey", "blotches")
SHAPES: tuple[Drawing, ...] = ("a red circle", "a blue square")
Fault = Literal["", "language", "blanks", "example"]  # the known case whose failure makes a model useless


@dataclass(frozen=True)
class Verdict:
    odds: float | None  # the log of P(yes) / P(no), where the backend gives them
    word: bool | None  # None if the answer began with neither

    @classmethod
    def of(cls, reply: Reply) -> "Verdict":
        return cls(None if is_undecided(reply.text) else _log_odds(reply), yes_or_no(reply.text))

    @property
    def strength(self) -> float | None:
        """The log odds, or those that stand for the bare word. None if the model said neither yes nor no."""
        if self.odds is not None or self.word is None:
            return self.odds
        return BY_WORD if self.word else -BY_WORD


Ask = Callable[[list[tuple[Drawing, str]]], list[Verdict]]  # tells for some drawings whether each holds a thing


def question(thing: str) -> str:
    asked = thing if is_question(thing) else f"Does this image contain {thing.rstrip('.。')}?"
    return f"{asked} Answer with yes or no."


def _log_odds(reply: Reply) -> float | None:
    """Spaces and marks before the word are passed over. A word that is not listed is no likelier than the last one."""
    for token in reply.logprobs:
        listed = {other.token: other.logprob for other in (token, *token.top)}
        yes, no = (sum(math.exp(v) for text, v in listed.items() if yes_or_no(text) is word) for word in (True, False))
        if yes_or_no(token.token) not in (None, yes_or_no(reply.text)):  # the token only begins a longer word
            break
        if (yes or no) and len(listed) > 1 and re.search(r"\w", token.token):
            unlisted = max(math.exp(min(listed.values())), 1e-9)
            return math.log((yes or unlisted) / (no or unlisted))
        if re.search(r"\w", token.token):
            break
    return None


def draw(name: Drawing) -> Image.Image:
    if name == "blotches":
        return Image.frombytes("RGB", (6, 5), random.Random(0).randbytes(90)).resize(SIZE, Image.Resampling.BICUBIC)
    picture = Image.new("RGB", SIZE, "grey" if name == "grey" else "white")
    box = (166, 54, 346, 234)
    if name == "a red circle":
        ImageDraw.Draw(picture).ellipse(box, "red")
    elif name == "a blue square":
        ImageDraw.Draw(picture).rectangle(box, "blue")
    return picture


@dataclass(frozen=True)
class Calibration:
    """What the trial showed. The defaults take the model at its word."""

    threshold: float = 0.0  # the log odds that a frame must pass
    is_sure: bool = False  # whether the model was right about every known case, and sure of it
    is_weak: bool = False  # whether it told the known cases apart, but too faintly to go unchecked
    missed_shapes: bool = False  # whether it could not tell the drawn shapes apart
    fault: Fault = ""

    def margin(self, verdict: Verdict) -> float | None:
        """The log odds above the threshold, or None if the model said neither yes nor no."""
        return verdict.strength if verdict.odds is None else verdict.odds - self.threshold


def against_example(itself: Verdict, blanks: list[Verdict]) -> Calibration:
    """Calibrates a comparison with an example, which must be like itself and unlike the blank pictures."""
    lead = _lead([itself], blanks, around=0.0)
    if lead < LEAST_CONTRAST:
        return Calibration(fault="example")
    return Calibration(is_sure=lead > SURE)


def _lead(present: list[Verdict], absent: list[Verdict], around: float | None = None) -> float:
    """How far the weakest yes lies above the strongest no, or how far both stay clear of the log odds `around`."""
    yes = min(-math.inf if one.strength is None else one.strength for one in present)
    no = max(math.inf if one.strength is None else one.strength for one in absent)
    return yes - no if around is None else min(yes - around, around - no)


def _try_shapes(names: Sequence[str], ask: Ask) -> tuple[list[Verdict], list[Verdict]]:
    """The verdicts on each shape's own drawing, and those on the other's."""
    verdicts = ask([(drawing, name) for drawing in SHAPES for name in names])
    return verdicts[::3], verdicts[1:3]


def calibrate(thing: str, ask: Ask) -> Calibration:
    """Tests a model in the language in which the thing is named."""
    on_blanks = ask([(blank, thing) for blank in BLANKS])
    names = language_of(thing).shapes
    present, absent = _try_shapes(names or ENGLISH.shapes, ask)
    is_sure = _lead(present, absent, around=0.0) > SURE
    tells_apart = _lead(present, absent) >= LEAST_CONTRAST
    if not names and not is_sure:  # only a model that is sure is trusted in a language that cannot be tested
        return Calibration(fault="language")
    if names != ENGLISH.shapes and not tells_apart and _lead(*_try_shapes(ENGLISH.shapes, ask)) >= LEAST_CONTRAST:
        return Calibration(fault="language")
    blanks = _odds(on_blanks)
    if len(blanks) < len(BLANKS):
        if not is_sure and all(verdict.word for verdict in on_blanks):
            return Calibration(fault="blanks")
        return Calibration(is_sure=is_sure and bool(names), missed_shapes=not tells_apart)
    blank = statistics.mean(blanks)
    known = _odds(present + absent)
    if len(known) < 4 or not tells_apart:
        rise = USUAL_RISE if abs(blank) < 2 * SURE else abs(blank) / 2
        return Calibration(blank + rise, missed_shapes=True)
    if is_sure:
        return Calibration(is_sure=bool(names))
    shapes_on_blanks = _odds(ask([(drawing, name) for drawing in BLANKS for name in names]))
    if len(shapes_on_blanks) < 4:
        return Calibration(blank + USUAL_RISE)
    # The odds must rise above a blank picture's by as much as lies halfway between a shape that is there and one
    # that is not.
    halfway = statistics.mean(known) - statistics.mean(shapes_on_blanks)
    return Calibration(blank + max(0.0, halfway), is_weak=True)


def _odds(verdicts: list[Verdict]) -> list[float]:
    return [one.odds for one in verdicts if one.odds is not None]
