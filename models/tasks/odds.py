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

from ..conversation import Reply
from .languages import ENGLISH, language_of
from .phrases import is_question, is_undecided, yes_or_no

ALTERNATIVES = 20  # for the first token; the most that OpenAI's protocol allows
DECOY = "a giraffe"  # seldom in view, so its odds tell how ready the model is to say yes to one frame
SURE = 2.0  # log odds
LEAST_CONTRAST = 0.5  # between right and wrong answers about the drawings, in log odds, for them to set the bar
PLAIN_RISE = math.log(8)  # the least that small models show for a thing in plain view
USUAL_RISE = PLAIN_RISE / 2  # the bar where the drawings set none
UNCORRECTED_SHARE = 0.75  # of the drawings' bar, which a rise must reach before the decoy may help it
LEAST_CALIBRATED_SCORE = 0.55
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
    picture, box = Image.new("RGB", SIZE, "grey" if name == "grey" else "white"), (166, 54, 346, 234)
    if name == "a red circle":
        ImageDraw.Draw(picture).ellipse(box, "red")
    elif name == "a blue square":
        ImageDraw.Draw(picture).rectangle(box, "blue")
    return picture


@dataclass(frozen=True)
class Calibration:
    """A rise is log odds above those for a blank picture. The defaults take the model at its word."""

    blank: float = 0.0  # the thing's log odds on a blank picture
    least_rise: float = 0.0
    decoy_blank: float | None = None  # given if each frame is to be asked about the decoy too
    least_corrected_rise: float = 0.0
    is_sure: bool = False  # whether the model was right about every known case, and sure of it
    missed_shapes: bool = False  # whether it could not tell the drawn shapes apart
    fault: Fault = ""

    def margin(self, verdict: Verdict, decoy: Verdict | None = None) -> float | None:
        """In log odds, above 0 if the thing is in view. None if the model said neither yes nor no."""
        if verdict.odds is None:
            return verdict.strength
        rise = verdict.odds - self.blank
        if self.decoy_blank is None or decoy is None or decoy.odds is None:
            return rise - self.least_rise
        corrected = _corrected(rise, decoy.odds - self.decoy_blank)
        return min(rise - self.least_rise, corrected - self.least_corrected_rise)

    def bar(self, usual: float, highest: float) -> float:
        """The margin that a frame must pass, given the median of its footage's still scenes, and the highest.

        Where the thing plainly comes and goes, the footage itself shows what its absence and its presence look like.
        """
        comes_and_goes = self.leans and usual < 0 and highest - usual > PLAIN_RISE
        return min(max(0.0, (usual + highest) / 2), PLAIN_RISE / 2) if comes_and_goes else 0.0

    @property
    def takes_its_word(self) -> bool:
        return not self.least_rise and self.decoy_blank is None

    @property
    def leans(self) -> bool:
        """Whether its odds were usable, but too unsure to stand without the decoy."""
        return self.decoy_blank is not None

    @property
    def least_score(self) -> float:
        """Of a match. One that only touches a calibrated bar is within the calibration's error."""
        return 0.5 if self.decoy_blank is None else LEAST_CALIBRATED_SCORE


def _corrected(rise: float, decoy_rise: float) -> float:
    """The mean of two comparisons: with a blank picture, and with the decoy on the same picture."""
    return rise - decoy_rise / 2


def against_example(itself: Verdict, blanks: list[Verdict]) -> Calibration:
    """Calibrates a comparison with an example, which must be like itself and unlike the blank pictures."""
    if (lead := _lead([itself], blanks, around=0.0)) < LEAST_CONTRAST:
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
    if len(blanks := _odds(on_blanks)) < len(BLANKS):
        if not is_sure and all(verdict.word for verdict in on_blanks):
            return Calibration(fault="blanks")
        return Calibration(is_sure=is_sure and bool(names), missed_shapes=not tells_apart)
    blank, known = statistics.mean(blanks), _odds(present + absent)
    if len(known) < 4 or not tells_apart:
        return Calibration(blank, USUAL_RISE if abs(blank) < 2 * SURE else abs(blank) / 2, missed_shapes=True)
    if is_sure:
        return Calibration(is_sure=bool(names))
    shapes_on_blanks = _odds(ask([(drawing, name) for drawing in BLANKS for name in names]))
    decoys = _odds(ask([(drawing, DECOY) for drawing in BLANKS + SHAPES]))
    if len(shapes_on_blanks + decoys) < 8:
        return Calibration(blank, USUAL_RISE)
    # The bar is halfway between a shape that is there and one that is not.
    decoy_blank = statistics.mean(decoys[:2])
    halfway = statistics.mean(known) - statistics.mean(shapes_on_blanks)
    corrected = _corrected(halfway, statistics.mean(decoys[2:]) - decoy_blank)
    return Calibration(blank, max(0.0, UNCORRECTED_SHARE * halfway), decoy_blank, corrected)


def _odds(verdicts: list[Verdict]) -> list[float]:
    return [one.odds for one in verdicts if one.odds is not None]
