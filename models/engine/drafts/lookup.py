"""The drafters that need no weights: they find what comes next in a text, or in the answer's grammar."""

from collections.abc import Callable

import numpy as np

from .base import Draft, Drafter

LONGEST_MATCH = 6  # tokens at the answer's end that are compared
# How often the token after a match is right, until that has been counted, by the match's length.
IN_THE_CONVERSATION = {2: 0.1, 3: 0.2, 4: 0.35, 5: 0.45, 6: 0.6}
IN_A_PREDICTION = {1: 0.3, 2: 0.6, 3: 0.8, 4: 0.9, 5: 0.9, 6: 0.95}
IN_A_PAGE = {1: 0.05, 2: 0.3, 3: 0.5, 4: 0.7, 5: 0.8, 6: 0.85}
PREDICTION = "prediction"  # how the sources of its drafts begin
FORCED = 0.95  # a model may spell the forced text in other tokens


def longest_matches(text: np.ndarray, ending: list[int]) -> tuple[np.ndarray, int]:
    """The places in `text` that follow the longest match of the ending's last tokens, and that match's length."""
    places, length = np.flatnonzero(text[:-1] == ending[-1]) + 1, 1
    for token in ending[-2::-1]:
        inside = places[places > length]
        if not len(longer := inside[text[inside - length - 1] == token]):
            break
        places, length = longer, length + 1
    return places, length if len(places) else 0


class ConversationLookup(Drafter):
    """Goes on as the conversation did where its last tokens stood before. A picture's tokens are never drafted."""

    def __init__(self, keys: np.ndarray) -> None:
        """`keys` is the sequence's own array, which grows with the answer, and is negative for features."""
        self._keys = keys

    def propose(self, tokens: list[int], most: int) -> Draft | None:
        text = self._keys[: len(tokens)]
        places, length = longest_matches(text, tokens[-LONGEST_MATCH:])
        if length not in IN_THE_CONVERSATION:
            return None
        following = np.resize(text[places[-1] :][:most], most)  # a match near the end repeats itself
        draft = following[: np.argmax(np.append(following < 0, True))]
        return Draft(draft.tolist(), f"conversation {length}", IN_THE_CONVERSATION[length])


class TextLookup(Drafter):
    """Follows a text that the answer is expected to resemble, and finds its place again after each departure."""

    def __init__(self, text: list[int], answer_start: int, source: str, priors: dict[int, float]) -> None:
        self._text, self._answer_start = np.array(text, np.int64), answer_start
        self._source, self._priors = source, priors
        self._place = 0  # of the token that was last expected

    def propose(self, tokens: list[int], most: int) -> Draft | None:
        written = len(tokens) - self._answer_start
        places, length = longest_matches(self._text, tokens[-max(1, min(written, LONGEST_MATCH)) :])
        if not length:
            return None
        later = places[places >= self._place]
        self._place = int(later[0] if len(later) else places[-1])
        if self._place == length == written:  # the answer is the text so far
            length = LONGEST_MATCH
        draft = self._text[self._place : self._place + most]
        return Draft(draft.tolist(), f"{self._source} {length}", self._priors[length])


class ForcedTokens(Drafter):
    """Drafts the tokens that a schema or a tool's call leaves no choice about."""

    def __init__(self, forced: Callable[[], list[int]]) -> None:
        self._forced = forced

    def propose(self, tokens: list[int], most: int) -> Draft | None:
        return Draft(self._forced()[:most], "grammar", FORCED)
