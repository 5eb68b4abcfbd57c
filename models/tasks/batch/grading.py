"""Whether an answer is the expected one. docs/batch.md states the rules."""

import contextlib
import functools
import json
import re
from fractions import Fraction
from typing import Any, NamedTuple

from num2words import num2words

from .choices import (
    ANY_LETTER,
    LONE,
    Choices,
    chosen,
    plain,
    readings,
    several_letters,
    split_letter,
    squeezed,
)

THOUGHT = re.compile(r"\A.*</think>\s*", re.DOTALL)
WRAPPERS = (
    re.compile(r"<answer>((?:(?!<answer>).)*?)(?:</answer>|\Z)", re.DOTALL | re.IGNORECASE),
    re.compile(r"<\|begin_of_box\|>(.{0,1000}?)<\|end_of_box\|>", re.DOTALL),
    re.compile(r"\\(?:boxed|fbox) ?\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}"),
    re.compile(r"""[{,]\s*["'](?:final_)?answer["']\s*:\s*("[^"]*"|'[^']*'|[^\s,}]+)""", re.IGNORECASE),
)
DECLARED = re.compile(r"(?:\banswer(?: is\b| would be\b|\s*:)|答案\s*[是为:])[\s:]*(.+)", re.IGNORECASE)
LEAD_IN = re.compile(
    r"\A(?:(?:so|thus|therefore),? )?(?:it is|it's|that is|this is|there (?:is|are)|是) ?", re.IGNORECASE
)
YES_OR_NO = re.compile(r"(yes|no|true|false)[,.!;]", re.IGNORECASE)
QUOTES = "\"'“”‘’「」*_ \n"
DECIMAL = r"[-+]?(?:(?:\d{1,3}(?:,\d{3}){1,10}|\d{1,40})(?:\.\d{0,40})?|\.\d{1,40})(?:e[-+]?\d{1,2})?"
QUANTITY = re.compile(rf"[$€£¥]?({DECIMAL})(?: ?/ ?({DECIMAL}))? ?([%°]|[^\W\d]+(?: [^\W\d]+){{0,4}})?[.。]?")
LATEX_FRACTION = re.compile(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}")
NO_UNIT = re.compile(r"\b(or|and|to|not|times|pi|[kbxy]|dozen|hundred|thousand|\w+illion)\b|[万亿千百π或]")


class Verdict(NamedTuple):
    is_correct: bool
    choice: str | None = None  # the option that was read, where one was wanted. It is empty if none could be


def grade(answer: str, expected: Any, choices: Choices) -> Verdict:
    """A list is of answers of which any will do, unless the answer is that list in JSON."""
    if not choices and _is_same_json(answer, expected):
        return Verdict(True)
    if isinstance(expected, list):
        return max((grade(answer, one, choices) for one in expected), key=lambda one: one[0], default=Verdict(False))
    said = _unwrapped(answer)
    wanted = _unwrapped(expected if isinstance(expected, str) else json.dumps(expected))
    if not choices and (lone := LONE.fullmatch(wanted)) and lone[1].upper() in ANY_LETTER:
        choices = ANY_LETTER
    ways = readings(wanted, choices)
    if letter := ways.get("letter") or ways.get("text"):
        choice = chosen(said, choices)
        return Verdict(choice == letter, choice)
    finals = _finals(said)
    if letters := ways.get("letters"):
        choice = next(filter(None, (several_letters(one, choices) for one in finals)), "") or chosen(said, choices)
        return Verdict(choice == letters, choice)
    return Verdict(any(_is_same(one, wanted) for one in finals))


def _unwrapped(text: str) -> str:
    """Takes the answer out of the marks that models are trained to put around it. The last one counts."""
    text = THOUGHT.sub("", text)
    for wrapper in WRAPPERS:
        text = next(reversed(wrapper.findall(text)), text)
    return _unquoted(plain(text))


def _unquoted(text: str) -> str:
    inner = re.sub(r"[.。]\Z", "", text.strip())
    return inner.strip(QUOTES) or text if inner[:1] in QUOTES and inner[-1:] in QUOTES else text.strip()


def _finals(text: str) -> list[str]:
    """Gives the whole answer, and the part of it that is meant as the result, with and without words that lead in."""
    lines = text.splitlines() or [""]
    if declared := DECLARED.findall(text):
        final = re.split(r"(?<=\w\w)\. (?=[A-Z])|(?<=\d)\. |,? because ", declared[-1])[0]
    elif first_word := YES_OR_NO.match(text):
        final = first_word[1]
    else:
        is_explained = len(lines) > 2 and not lines[1].strip() and len(lines[-1].split()) > 4
        final = lines[0] if is_explained else lines[-1]
    return [text, _unquoted(final), _unquoted(LEAD_IN.sub("", final.strip()))]


def _is_same(said: str, wanted: str) -> bool:
    if squeezed(said) == squeezed(wanted) or _is_same_json(said, wanted) or _is_same_number(said, wanted):
        return True
    # "(B) Paris" or "B. Paris" is given by either half alone. "E. coli" has no halves.
    letter, words = split_letter(wanted)
    if not letter or (wanted[1] == "." and words[0].islower()):
        return False
    lone = LONE.fullmatch(said)
    is_same_letter = bool(lone and lone[1].upper() == letter)
    said_letter, said_words = split_letter(said)
    return is_same_letter or (said_letter in ("", letter) and squeezed(said_words) == squeezed(words))


def _is_same_number(said: str, wanted: str) -> bool:
    """A unit counts only if both have one. An expected number with leading zeros is a code, and no number."""
    one, other = _quantity(said), _quantity(wanted)
    if not one or not other or re.match(r"0\d", wanted):
        return False
    (value, unit), (wanted_value, wanted_unit) = one, other
    if unit and wanted_unit:
        return one == other
    as_shares = (value / 100 if unit == "%" else value, wanted_value / 100 if wanted_unit == "%" else wanted_value)
    return value == wanted_value or as_shares[0] == as_shares[1]


def _quantity(text: str) -> tuple[Fraction, str] | None:
    first, space, rest = text.casefold().rstrip(".。").partition(" ")
    text = LATEX_FRACTION.sub(r"\1/\2", _number_words().get(first, first) + space + rest)
    found = QUANTITY.fullmatch(text)
    if not found or NO_UNIT.search(found[3] or ""):
        return None
    above, below = (Fraction(number.replace(",", "").rstrip(".")) for number in (found[1], found[2] or "1"))
    return (above / below, found[3] or "") if below else None


@functools.cache
def _number_words() -> dict[str, str]:
    return {num2words(number): str(number) for number in range(100)}


def _is_same_json(answer: str, expected: Any) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        wanted = json.loads(expected) if isinstance(expected, str) and expected.lstrip()[:1] in "[{" else expected
        said = json.loads(re.sub(r"\A(```)?json|```\Z", "", answer.strip().removesuffix(".")))
        return bool(said == wanted) and isinstance(said, bool) == isinstance(wanted, bool)
    return False
