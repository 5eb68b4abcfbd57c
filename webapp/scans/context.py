"""A scan as the text that later questions in its conversation draw on."""

import math
import re
from collections import Counter
from dataclasses import dataclass

from models.tasks.scan.formats import span
from models.tasks.scan.timeline import Timeline
from models.utils.i18n import Text
from models.utils.units import format_time
from webapp.store.conversation import StoredScan

SHARE = 0.3  # of the context, for all the scans of a conversation
BYTES_PER_TOKEN = 3
TERMS = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # a word, or one character where words have no spaces
GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples spread evenly, however many are taken


@dataclass(frozen=True)
class Line:
    start: float
    text: str
    rank: int  # the highest is kept first: a match, then change or speech, then stillness


def as_context(timeline: Timeline, asked: StoredScan, question: str, tokens: int) -> tuple[str, list[Text]]:
    """The text, in about so many tokens at most, and the notes that say what it lacks."""
    notes = []
    if asked.state != "finished":
        notes.append(Text("The scan is not finished, so the model was told only what it has found so far."))
    whole = _opening(timeline, asked)
    opening = _shortened(whole, tokens if not timeline.windows else tokens * 2 // 3)
    if opening != whole:
        notes.append(Text("The scan's summary is too long for the context, so the model was given only its beginning."))
    lines, gaps = _lines(timeline, asked), _text("Only some lines of the timeline follow.")
    kept = _most_useful(lines, question, tokens - _tokens(opening) - _tokens(gaps))
    if len(kept) < len(lines):
        opening += "\n" + gaps
        notes.append(
            Text(
                "The scan's timeline is too long for the context, so the model was given {count:,} of its {total:,} "
                "lines, chosen for this question.",
                count=len(kept),
                total=len(lines),
            )
        )
    return "\n".join([opening, *(line.text for line in sorted(kept, key=lambda line: line.start))]), notes


def _tokens(text: str) -> int:
    """On the high side, for a line. Most tokenizers take each digit of a time alone."""
    digits = len(re.findall(r"[\d:]", text))
    return 1 + digits + (len(text.encode(errors="replace")) - digits) // BYTES_PER_TOKEN


def _shortened(text: str, tokens: int) -> str:
    while text and (count := _tokens(text)) > tokens:
        text = text[: len(text) * max(tokens, 0) // count]
    return text


def _text(template: str, **values: object) -> str:
    """A sentence for the model to read, which is not translated."""
    return template.format(**values)


def _opening(timeline: Timeline, asked: StoredScan) -> str:
    parts = [_text("I scanned the footage, which is {length} long.", length=format_time(timeline.duration))]
    if asked.state != "finished":
        parts.append(_text("The scan is not finished."))
    if asked.options.find:
        parts.append(f"Looked for: {asked.options.find}")
        parts.append(f"Stretches in which it is in view: {len(timeline.matches)}")
    if timeline.summary:
        parts.append(f"Summary: {timeline.summary}")
    return "\n".join(parts)


def _lines(timeline: Timeline, asked: StoredScan) -> list[Line]:
    def line(start: float, end: float, text: str, rank: int) -> Line:
        return Line(start, f"{span(timeline, start, end)}: {' '.join(text.split())}", rank)

    return [
        *(line(one.start, one.end, f"In view: {asked.options.find}", 2) for one in timeline.matches),
        *(line(one.start, one.end, one.text, 0 if one.still else 1) for one in timeline.windows if one.text),
        *(line(one.start, one.end, f'Said: "{one.text}"', 1) for one in timeline.transcript),
    ]


def _most_useful(lines: list[Line], question: str, tokens: int) -> list[Line]:
    """First the lines that share rare words with the question. Among equals, it spreads them over the whole time."""
    wanted = set(TERMS.findall(question.casefold()))
    shared = [wanted.intersection(TERMS.findall(line.text.casefold())) for line in lines]
    counts = Counter(term for terms in shared for term in terms)

    def usefulness(number: int) -> tuple[int, int, float]:
        relevance = sum(math.log(len(lines) / counts[term]) for term in shared[number])
        return int(relevance), lines[number].rank, number * GOLDEN_RATIO % 1

    kept = []
    for number in sorted(range(len(lines)), key=usefulness, reverse=True):
        if (cost := _tokens(lines[number].text)) <= tokens:
            kept.append(lines[number])
            tokens -= cost
    return kept
