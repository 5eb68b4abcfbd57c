"""Finds reasoning that has only its closing tag, because another server's template wrote the opening one."""

import re

from ..engine.output.reasoning import TAGS
from ..utils.marks import unfinished

QUOTES = ("`", '"', "'", "“", "‘", "「")
THINKS = re.compile(r"think|reason|qwq|qvq|(?<![a-z0-9])r1\b|glm-?4\.\dv|mimo|minimax-m")
NEVER_THINKS = re.compile(r"instruct|qwen-?2|smolvlm|llava|gemma-?3|gpt-")


def named_as(kind: re.Pattern[str], names: tuple[str, ...]) -> bool:
    return any(kind.search(name.rstrip("/").rpartition("/")[2].lower()) for name in names)


class UnopenedBlock:
    """Passes a text on as it comes, and from its start again, with the opening tag, once a lone closing tag shows."""

    def __init__(self, is_expected: bool, is_held: bool) -> None:
        self.is_held = is_held  # whether the text waits for the tag, or for its own end
        self.is_found = False
        self.is_expected, self._is_settled = is_expected, False
        self._text, self._passed = "", 0

    def settle(self) -> str:
        """Stops looking, and returns the text that was held."""
        held, self._text, self._is_settled = self._text[self._passed :], "", True
        return held

    def add(self, new: str, final: bool) -> str:
        if self._is_settled:
            return new
        text = self._text = self._text + new
        if text.lstrip().startswith(tuple(TAGS)):
            return self.settle()
        for opening, closing in TAGS.items():
            before, found, after = text.partition(closing)
            if found and (after or final):
                rest = self.settle()
                self.is_found = opening not in before and (self.is_expected or not _is_mentioned(before, after))
                return opening + text if self.is_found else rest
        if final:
            return self.settle()
        start = self._passed
        if not self.is_held:
            self._passed = max(start, unfinished(text, TAGS.values()))
        return text[start : self._passed]


def _is_mentioned(before: str, after: str) -> bool:
    """Whether the tag between these texts is part of an answer: in quotes, in code, in JSON or within a sentence."""
    is_in_code = before.count("```") % 2 == 1 or before.lstrip().startswith(("{", "[{", '["'))
    if is_in_code or after.startswith("\n"):
        return is_in_code
    return (before.endswith(QUOTES) and after.startswith((*QUOTES, "”", "’", "」"))) or (
        before.endswith(" ") and not after[:1].isalnum() and not before.rstrip().endswith((".", "!", "?"))
    )
