"""Ranks a document's pages for a question, by the words of its text layer."""

import re
from collections.abc import Sequence

import numpy as np
import regex

UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"
WORDS = regex.compile(rf"{UNSPACED}+|[[\p{{L}}\p{{N}}\p{{M}}]--{UNSPACED}]+", regex.V1)
NAMED_PAGE = re.compile(r"\b(?:page|p\.)\s*(\d{1,6})\b|第\s*(\d{1,6})\s*页", re.I)
# These say what to do with a document, and nothing of where in it to look.
INSTRUCTIONS = (
    "according describe document explain file give page pages pdf please say says summarise summarize summary tell "
    "text transcribe"
)
WITH_NEIGHBOURS = 3  # of the best pages, since a passage may run over


def by_words(texts: dict[int, str], questions: Sequence[str]) -> list[int]:
    """The numbers of the pages that bear on the first of the questions that any page does, the best first."""
    import bm25s  # late, since few requests need them
    import Stemmer

    stemmer = Stemmer.Stemmer("english")
    unwanted = {*bm25s.stopwords.STOPWORDS_EN_PLUS, *INSTRUCTIONS.split()}

    def terms(text: str) -> list[str]:
        words = [term for word in WORDS.findall(text.casefold()) for term in _terms_of(word)]
        return list(stemmer.stemWords([word for word in words if word not in unwanted]))

    numbers, ranker = list(texts), bm25s.BM25()
    ranker.index([terms(text) or [" "] for text in texts.values()], show_progress=False)
    for question in questions:
        scores = ranker.get_scores(asked) if (asked := terms(question)) else np.zeros(len(numbers))
        best = [numbers[place] for place in np.argsort(-scores, kind="stable") if scores[place] > 0]
        beside = [number + step for number in best[:WITH_NEIGHBOURS] for step in (1, -1)]
        ranked = [*named(question), *best[: 2 * WITH_NEIGHBOURS], *beside, *best]
        if found := [number for number in ranked if number in texts]:
            return found
    return []


def named(question: str) -> list[int]:
    return [int(found[1] or found[2]) for found in NAMED_PAGE.finditer(question)]


def _terms_of(word: str) -> list[str]:
    """In a script that has no spaces, each two neighbouring characters count as a word."""
    return [word[at : at + 2] for at in range(max(1, len(word) - 1))] if regex.match(UNSPACED, word) else [word]
