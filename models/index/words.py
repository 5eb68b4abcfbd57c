"""Ranks texts by the words that they share with a question: a document's pages, or the lines of a scan."""

from collections.abc import Iterable, Sequence

import regex

from ..utils.pages import pages_named

UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"
IS_UNSPACED = regex.compile(UNSPACED)
WORDS = regex.compile(rf"{UNSPACED}+|[[\p{{L}}\p{{N}}\p{{M}}]--{UNSPACED}]+", regex.V1)
# These say what to do with a document, and nothing of where in it to look.
INSTRUCTIONS = (
    "according describe document explain file give page pages pdf please say says summarise summarize summary tell "
    "text transcribe"
)
WITH_NEIGHBOURS = 3  # of the best pages, since a passage may run over


class WordIndex:
    def __init__(self, texts: Iterable[str], ignored: Iterable[str] = (), characters: int = 2, **bm25: float) -> None:
        """In a script that has no spaces, each run of so many `characters` counts as a word."""
        import bm25s  # late, since few requests need them
        import Stemmer

        self._stemmer = Stemmer.Stemmer("english")
        self._ignored = {*bm25s.stopwords.STOPWORDS_EN_PLUS, *ignored}
        self._characters = characters
        self._ranker = bm25s.BM25(**bm25)
        self._ranker.index([self._terms(text) or [" "] for text in texts], show_progress=False)

    def scores(self, question: str) -> Sequence[float]:
        """Gives each text's BM25 score, which is 0 if it has none of the question's words."""
        return list(self._ranker.get_scores_from_ids(self._ranker.get_tokens_ids(self._terms(question))))

    def _terms(self, text: str) -> list[str]:
        words = [word for run in WORDS.findall(text.casefold()) for word in self._words_in(run)]
        return list(self._stemmer.stemWords([word for word in words if word not in self._ignored]))

    def _words_in(self, run: str) -> list[str]:
        if not IS_UNSPACED.match(run):
            return [run]
        return [run[at : at + self._characters] for at in range(max(1, len(run) - self._characters + 1))]


def best_pages(texts: dict[int, str], questions: Sequence[str]) -> list[int]:
    """Gives the pages that bear on the first of the questions that any page does, the best first."""
    index = WordIndex(texts.values(), INSTRUCTIONS.split())
    for question in questions:
        scores = dict(zip(texts, index.scores(question), strict=True))
        best = sorted((number for number in texts if scores[number] > 0), key=lambda number: -scores[number])
        beside = [number + step for number in best[:WITH_NEIGHBOURS] for step in (1, -1)]
        ranked = [*pages_named(question, max(texts, default=0)), *best[: 2 * WITH_NEIGHBOURS], *beside, *best]
        if found := [number for number in ranked if number in texts]:
            return found
    return []
