"""Ranges of pages, as people write and read them."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable

from ..notes import Text

LONGEST = 1000  # characters
NUMBERS = r"\d{1,6}(?: ?(?:-|to|through|到|至) ?\d{1,6})?"
LIST = rf"{NUMBERS}(?:(?:, and |, ?| and | or | ?& ?|、|和){NUMBERS})*"
NAMED = re.compile(
    rf"\b(?:pages|pp\.?) ?({LIST})\b|\b(?:page|pg?\.?) ?#?({NUMBERS})\b"
    rf"|\b(\d{{1,6}})(?:st|nd|rd|th) page\b|第 ?({LIST}) ?[页頁]"
)
HAN_DIGITS = "一二三四五六七八九"
RANGE = re.compile(r"([1-9]\d{0,8})?(-)?([1-9]\d{0,8})?")


def parse_pages(text: str) -> str:
    """`5`, `5-6` or `1,3,7-`, checked and without spaces. Pages count from 1."""
    plain = re.sub("[–—~]", "-", unicodedata.normalize("NFKC", text[: LONGEST + 1])).replace("、", ",")
    plain = re.sub(r"\s*([,-])\s*", r"\1", plain.strip())
    if len(text) > LONGEST or not all(_range(part, 10**9) for part in plain.split(",")):
        raise ValueError(Text("'{text}' is not a choice of pages such as 5, 5-6 or 1,3,7-", text=text[:80]))
    return plain


def _range(part: str, count: int) -> range:
    """Gives an empty range for text that is no range."""
    found = RANGE.fullmatch(part)
    if not found or not (found[1] or found[3]) or (found[3] and not found[2]):
        return range(0)
    first = int(found[1] or 1)
    return range(first, min(int(found[3] or count) if found[2] else first, count) + 1)


def chosen_pages(pages: str, count: int) -> list[range]:
    """Gives the pages, of `count`, that a parsed choice names, in order and each once. No choice means all."""
    chosen: list[range] = []
    for one in sorted((_range(part, count) for part in (pages or "1-").split(",")), key=lambda one: one.start):
        if new := range(max(one.start, chosen[-1].stop if chosen else 1), one.stop):
            chosen.append(new)
    return chosen


def format_pages(numbers: Iterable[int]) -> str:
    """`1, 3, 7-9`."""
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in group] for _, group in groups]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def pages_named(sentence: str, count: int) -> list[int]:
    """Gives the pages, of `count`, that a sentence names, as in "page five", "pp. 3-4 and 7" or "第5页"."""
    text = re.sub("[–—~]", "-", " ".join(unicodedata.normalize("NFKC", sentence).lower().split()))
    text = text.replace("last page", f"page {count}").replace("最后一页", f"第{count}页")
    if re.search("page|[页頁]", text):
        words = _number_words()
        text = re.sub(rf"(?<![a-z])(?:{'|'.join(words)})(?![a-z])", lambda found: words[found[0]], text)
    pages: list[int] = []
    for found in NAMED.finditer(text):
        for numbers in re.findall(NUMBERS, found[found.lastindex or 0]):
            ends = [int(number) for number in re.findall(r"\d+", numbers)]
            pages += range(max(ends[0], 1), min(ends[-1], count) + 1)
    return list(dict.fromkeys(pages))


@functools.cache
def _number_words() -> dict[str, str]:
    """Gives the digits for each English and Chinese number below 100. A longer word comes before one that it holds."""
    from num2words import num2words  # late, since few requests need it

    words = {}
    for number in range(99, 0, -1):
        tens, ones = (HAN_DIGITS[digit - 1] if digit else "" for digit in divmod(number, 10))
        words[f"{tens.replace('一', '')}十{ones}" if tens else ones] = str(number)
        words[num2words(number)] = str(number)
        words[num2words(number, to="ordinal")] = f"{number}th"
    return words
