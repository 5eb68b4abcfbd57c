"""Tells when an answer has fallen into a loop, which a model would otherwise write to its limit."""

import re
from collections import deque

from ...notes import Note

LOOP_TOKENS = 400  # an answer is in a loop once so many tokens say one thing, to the letter, again and again
TABLE_TOKENS = 4000  # the same for a table or a run of numbers, whose rows may well be all alike
LEAST_REPEATS = 5
CHECK_EVERY = 16  # tokens
LONGEST_TOKEN = 8  # characters. Another server may send many tokens in one piece
CELLS = re.compile(r"[|\t&]|</?t[dhr]\b|<\w+cel>|\S[,;]\S.*\n|\n.*\S[,;]\S")
NUMBERS = re.compile(r"(?=.*\d)(?=.*[\s,;])[\W\d]+", re.DOTALL)
LOOPED = Note(
    "The model kept repeating the same words, so the answer was ended there. Ask in another way[, or raise "
    "{@repetition_penalty} or {@temperature}].",
    "looped",
)


class LoopDetector:
    def __init__(self) -> None:
        self.found = False
        self._tokens: deque[str] = deque(maxlen=TABLE_TOKENS)
        self._unchecked = 0

    def add(self, text: str) -> None:
        """Takes what one token adds to the reasoning, the answer or a tool's arguments."""
        for start in range(0, len(text), LONGEST_TOKEN):
            self._tokens.append(text[start : start + LONGEST_TOKEN])
            self._unchecked += 1
        if self._unchecked >= CHECK_EVERY:
            self._unchecked = 0
            self.found = self.found or self._is_looping()

    def _is_looping(self) -> bool:
        repeated = self._repeated(LOOP_TOKENS)
        if repeated and (CELLS.search(2 * repeated) or NUMBERS.fullmatch(repeated)):
            repeated = self._repeated(TABLE_TOKENS)
        return bool(repeated)

    def _repeated(self, tokens: int) -> str:
        """The text that the last so many tokens repeat, or "" if they do not."""
        if len(self._tokens) < tokens:
            return ""
        text = "".join(list(self._tokens)[-tokens:])
        period = text.find(text[: len(text) // 2], 1)
        is_periodic = 0 < period <= len(text) // LEAST_REPEATS and text[period:] == text[:-period]
        return text[:period] if is_periodic else ""
