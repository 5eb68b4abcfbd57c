"""Whether a thing is in a picture, from the odds of a model's first word.

A small model's yes or no depends more on the wording than on the picture, so it is first tried on drawings whose
answers are known. One that gets those right and is sure of it is taken at its word. For any other, what counts is how
far the odds of yes rise above those for a blank picture.
"""

import math
import random
import re
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from PIL import Image, ImageDraw

from ..conversation import Reply

ALTERNATIVES = 20  # for the first token; the most that OpenAI's protocol allows
WORDS = {"yes": r"yes\b|是|有|对", "no": r"no\b|否|不|没"}
OPEN_QUESTION = re.compile(
    r"^\W*((at|in|on|for|from) )?(when|where|who|whose|what|which|why|how)\b(?!-)"
    r"|什么|何时|几点|哪|谁|为何|多少|多久|怎么|如何",
    re.I,
)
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


@dataclass(frozen=True)
class Verdict:
    odds: float | None  # the log of P(yes) / P(no), where the backend gives them
    word: bool | None  # None if the answer began with neither

    @classmethod
    def of(cls, reply: Reply) -> "Verdict":
        return cls(_log_odds(reply), {"yes": True, "no": False}.get(_word(reply.text)))


def question(thing: str) -> str:
    asked = thing if thing.endswith(("?", "？")) else f"Does this image contain {thing.rstrip('.。')}?"
    return f"{asked} Answer with yes or no."


def is_open_question(text: str) -> bool:
    """Whether it asks for more than a yes or a no."""
    return bool(OPEN_QUESTION.search(text))


def _word(text: str) -> str:
    return next((word for word, pattern in WORDS.items() if re.match(rf"[\W_Ġ]*({pattern})", text, re.I)), "")


def _log_odds(reply: Reply) -> float | None:
    """Spaces and marks before the word are passed over. A word that is not listed is no likelier than the last one."""
    for token in reply.logprobs:
        listed = {other.token: other.logprob for other in (token, *token.top)}
        yes, no = (sum(math.exp(odds) for text, odds in listed.items() if _word(text) == word) for word in WORDS)
        if (yes or no) and len(listed) > 1 and (_word(token.token) or re.search(r"\w", token.token)):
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
    says_yes_to_blanks: bool = False  # without odds, so that nothing can be done about it

    def margin(self, verdict: Verdict, decoy: Verdict | None = None) -> float | None:
        """In log odds, above 0 if the thing is in view. None if the model said neither yes nor no."""
        if verdict.odds is None:
            return None if verdict.word is None else BY_WORD if verdict.word else -BY_WORD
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


def against_blanks(verdicts: list[Verdict]) -> Calibration:
    """For a question that cannot be tried on shapes, from its answers for the blank pictures."""
    if len(known := [one.odds for one in verdicts if one.odds is not None]) < len(verdicts):
        return Calibration(says_yes_to_blanks=all(verdict.word for verdict in verdicts))
    return Calibration() if (blank := statistics.mean(known)) < -SURE else Calibration(blank, LEAST_CONTRAST)


def calibrate(thing: str, ask: Callable[[list[tuple[Drawing, str]]], list[Verdict]]) -> Calibration:
    """`ask` tells for some drawings whether each holds a thing."""
    found: dict[tuple[Drawing, str], Verdict] = {}

    def odds(pairs: Iterable[tuple[Drawing, str]]) -> list[float]:
        wanted = list(pairs)
        found.update(zip(new := [pair for pair in wanted if pair not in found], ask(new), strict=True))
        return [value for pair in wanted if (value := found[pair].odds) is not None]

    on_blanks = odds((blank, thing) for blank in BLANKS)
    if len(on_blanks) < len(BLANKS):
        return Calibration(says_yes_to_blanks=all(verdict.word for verdict in found.values()))
    blank = statistics.mean(on_blanks)
    known = odds((drawing, shape) for drawing in SHAPES for shape in SHAPES)
    if len(known) < 4 or min(known[0], known[3]) - max(known[1], known[2]) < LEAST_CONTRAST:
        return Calibration(blank, USUAL_RISE) if abs(blank) < 2 * SURE else Calibration(blank, abs(blank) / 2)
    if min(known[0], known[3]) > SURE and max(known[1], known[2]) < -SURE:
        return Calibration()
    shapes_on_blanks = odds((drawing, shape) for drawing in BLANKS for shape in SHAPES)
    decoys = odds((drawing, DECOY) for drawing in BLANKS + SHAPES)
    if len(shapes_on_blanks + decoys) < 8:
        return Calibration(blank, USUAL_RISE)
    # The bar is halfway between a shape that is there and one that is not.
    decoy_blank = statistics.mean(decoys[:2])
    halfway = statistics.mean(known) - statistics.mean(shapes_on_blanks)
    corrected = _corrected(halfway, statistics.mean(decoys[2:]) - decoy_blank)
    return Calibration(blank, max(0.0, UNCORRECTED_SHARE * halfway), decoy_blank, corrected)
