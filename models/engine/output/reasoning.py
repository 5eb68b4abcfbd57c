"""Tells a model's reasoning from its answer, in text that arrives in pieces."""

from ...utils.marks import unfinished

TAGS = {
    "<think>": "</think>",  # Qwen's, and most others'
    "<|channel>thought": "<channel|>",  # Gemma 4's
    "◁think▷": "◁/think▷",  # Kimi-VL's
}


def _left_open(prompt_end: str, tag: str) -> bool:
    """A template puts the tag at a line's start or end, or after a marker. A user's sentence may end in one too."""
    before, found, after = prompt_end.rpartition(tag)
    return bool(found) and not after.strip() and (bool(after) or before.endswith(("\n", ">")))


class ReasoningParser:
    """Reasoning is a block that the prompt leaves open, or that the text begins with. Any later tag is plain text."""

    def __init__(self, prompt_end: str = "", has_begun: bool = False) -> None:
        """An answer that `has_begun`, with a prefix, has no reasoning."""
        self._closing = next((TAGS[tag] for tag in TAGS if not has_begun and _left_open(prompt_end, tag)), "")
        self.answer_mark = ""  # begins the answer even where the block has not been closed
        self._at_start, self._has_reasoned, self._held = not has_begun, False, ""

    @property
    def is_answering(self) -> bool:
        return not self._at_start and not self._closing

    @property
    def is_reasoning(self) -> bool:
        return bool(self._closing)

    def add(self, new: str, final: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that are now certain. Reasoning has no white space at either end."""
        text, self._held = self._held + new, ""
        if self._at_start:
            text = text.lstrip()
            if opening := next((tag for tag in TAGS if text.startswith(tag)), ""):
                text, self._closing = text.removeprefix(opening), TAGS[opening]
            elif not final and any(tag.startswith(text) for tag in TAGS):
                self._held = text
                return "", ""
            self._at_start = False
        if not self._closing:
            return "", text
        text = text if self._has_reasoned else text.lstrip()
        reasoning, closed, answer = text.partition(self._closing)
        if self.answer_mark and (at := reasoning.find(self.answer_mark)) >= 0:
            reasoning, closed, answer = text[:at], self.answer_mark, text[at:].lstrip("\n")
        if not closed and not final:
            reasoning = text[: unfinished(text, [self._closing, self.answer_mark])]
            self._held = text[len(reasoning.rstrip()) :]
        self._closing = "" if closed else self._closing
        self._has_reasoned |= bool(reasoning.strip())
        return reasoning.rstrip(), answer
