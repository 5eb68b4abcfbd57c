"""Whether an answer is the expected one. docs/batch.md states the rule."""

import contextlib
import json
import re
import unicodedata
from typing import Any

LETTER = r"[(\[]?([A-J])[)\]]?"
ALONE = re.compile(rf"{LETTER}[.:]?", re.I)
LEADING = re.compile(r"(?:[(\[]([A-J])[)\]][.:]?|([A-J])(?:[):]|\.(?![A-Za-z]\.)|\s*\n))\s*(.*)", re.DOTALL)
# "A" and "I" are words too, so they count only where no other word follows as it would follow those.
DECLARED = re.compile(
    r"(?i:answer|option|choice|答案|选项|选)(?i:\s|is\b|would be|[:是为择]|option|choice)*"
    r"(?:[(\[]([A-Ja-j])[)\]]|(?<![A-Za-z])(?:([B-HJ])(?![A-Za-z0-9'])"
    r"|([AI])(?![A-Za-z0-9'])(?! (?!because|since|as\b|is\b)[a-z])|([a-j])(?=[.)]|\Z)))"
)
BRACKETED = re.compile(r"\(([A-J])\)")
ANOTHER = re.compile(r"\s*(?:,|/|or\b|and\b|或|和|、)\s*\(?[A-J]\b(?! [a-z])")


def is_correct(answer: str, expected: Any) -> bool:
    """A list is of answers of which any will do, unless the answer is that list in JSON."""
    if _is_same_json(answer, expected):
        return True
    if isinstance(expected, list):
        return any(is_correct(answer, one) for one in expected)
    wanted = _plain(expected if isinstance(expected, str) else json.dumps(expected))
    if _squeezed(said := _plain(answer)) == _squeezed(wanted):
        return True
    if found := ALONE.fullmatch(wanted):
        return letter_of(said) == found[1].upper()
    if found := LEADING.fullmatch(wanted):
        is_same_words = _squeezed(said) == _squeezed(found[3])
        return is_same_words or letter_of(said) == (found[1] or found[2])
    return False


def letter_of(answer: str) -> str:
    """The one option that an answer chooses, or empty."""
    if found := ALONE.fullmatch(answer):
        return found[1].upper()
    declared = list(DECLARED.finditer(answer))
    final = [one for one in declared if one[0].lower().startswith(("answer", "答案"))][-1:]
    if not final and (found := LEADING.match(answer)):
        return "" if ANOTHER.match(found[3]) else found[1] or found[2]
    named = final or declared or list(BRACKETED.finditer(answer))
    letters = {one[one.lastindex or 0].upper() for one in named}
    is_hedged = any(ANOTHER.match(answer, one.end()) for one in named)
    return letters.pop() if len(letters) == 1 and not is_hedged else ""


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("**", "").strip()


def _squeezed(text: str) -> str:
    """Removes spaces, except between two digits, and a final full stop."""
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(re.sub(r"[.。]\Z", "", text.casefold()).split()))


def _is_same_json(answer: str, expected: Any) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        wanted = json.loads(expected) if isinstance(expected, str) and expected.lstrip()[:1] in "[{" else expected
        said = json.loads(answer.strip().removesuffix("."))
        return bool(said == wanted) and isinstance(said, bool) == isinstance(wanted, bool)
    return False
