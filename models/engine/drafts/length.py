"""Chooses whose draft is checked, and how long it is. It goes by counts, so a question always takes the same steps."""

import itertools
import math
import operator
from collections import Counter
from dataclasses import dataclass, field

from .base import Draft, Drafter

MEMORY = 0.9  # what is left of a source's counts after each further token of its that is scored
PRIOR_WEIGHT = 2.0  # in tokens
LEAST_GAIN = 1.03  # a draft has to promise so many times the tokens a second
LONGEST_PAUSE = 512  # tokens between two tries of a drafter that costs time and has not been paying
# A drafter that chooses its drafts' length may lose so many plain steps' time: at first, for each token of the answer,
# and at most of what it has gained before.
FIRST_CREDIT, CREDIT_PER_TOKEN, MOST_CREDIT = 1.5, 0.015, 8.0
# These turn a drafter's own odds into a length. They were tuned on SmolVLM2-256M's drafts for the 500M, which are right
# more often than it expects.
LEAST_ODDS, ODDS_FOR_DRAFTING, ODDS_FOR_CHECKING = 0.15, 0.5, 0.7


@dataclass(frozen=True)
class Costs:
    """What checking a draft adds to a plain step, as shares of that step's time."""

    per_token: float
    per_draft: float = 0.03  # its tokens are sampled in turn, with a wait for each


@dataclass
class Acceptance:
    """How often a source's next token was right, given that those before it were."""

    right: float
    scored: float = PRIOR_WEIGHT

    @property
    def rate(self) -> float:
        return self.right / self.scored

    def score(self, guessed: list[int], written: list[int]) -> None:
        for guess, token in zip(guessed, written, strict=False):
            self.right = MEMORY * self.right + (guess == token)
            self.scored = MEMORY * self.scored + 1
            if guess != token:
                return


def best_length(rate: float, most: int, costs: Costs, drafting: float = 0.0) -> tuple[int, float]:
    """The length that gives the most tokens for its time, which may be 0, and how many times a plain step's that is."""
    best, tokens = (0, LEAST_GAIN), 1.0
    for length in range(1, most + 1):
        tokens += rate**length
        gain = tokens / (1 + costs.per_draft + length * (costs.per_token + drafting))
        if gain > best[1]:
            best = length, gain
    return best


@dataclass
class Calibration:
    """Raises the odds of a drafter that is right far more often than it expects to be."""

    surplus: float = 0.0  # of its right guesses over its odds
    doubt: float = PRIOR_WEIGHT  # the most that this could have been
    count: int = 0

    def score(self, odds: float, was_right: bool) -> None:
        self.surplus += was_right - odds
        self.doubt += 1 - odds
        self.count += 1

    def corrected(self, odds: float) -> float:
        return odds + (1 - odds) * max(0.0, self.surplus / self.doubt) ** 2


def is_worth_another(odds: list[float], costs: Costs, drafting: float) -> bool:
    """Whether a draft goes on after tokens to which its drafter gave these odds."""
    return not odds or math.prod(odds) >= LEAST_ODDS + ODDS_FOR_DRAFTING * (drafting + costs.per_token)


def worth_checking(odds: list[float], costs: Costs) -> int:
    """How many of the tokens to which their drafter gave these odds are likely enough to pay for their rows."""
    return sum(
        all_right >= ODDS_FOR_CHECKING * costs.per_token for all_right in itertools.accumulate(odds, operator.mul)
    )


@dataclass
class Speculation:
    """One request's drafters, with what is known of them. At most one of them costs time."""

    drafters: list[Drafter]
    costs: Costs
    _drafted: Counter[str] = field(default_factory=Counter)  # by source
    _accepted: Counter[str] = field(default_factory=Counter)
    _acceptance: dict[str, Acceptance] = field(default_factory=dict)
    _unscored: list[Draft] = field(default_factory=list)
    _proposed_at: int = 0
    _costly_source: str = ""
    _pause: int = 4
    _retry_at: int = 0
    _credit: float = FIRST_CREDIT
    _on_credit: list[int] = field(default_factory=list)  # the latest draft, if its drafter chose its length

    def next_draft(self, tokens: list[int], most: int) -> Draft | None:
        """The draft to check after `tokens`, if any is worth it."""
        for earlier in self._unscored:
            self._acceptance[earlier.source].score(earlier.tokens, tokens[self._proposed_at :])
        self._settle(tokens[self._proposed_at :] if self._proposed_at else [])
        self._unscored, self._proposed_at = [], len(tokens)
        best, best_gain = None, LEAST_GAIN
        for drafter in sorted(self.drafters, key=lambda one: one.cost):
            if drafter.chooses_length:
                return self._draft_on_credit(drafter, tokens, most, best_gain) or best
            wanted = self._worth_drafting(drafter, len(tokens), most, best_gain) if drafter.cost else most
            if not wanted or not (draft := drafter.propose(tokens, wanted)) or not draft.tokens:
                continue
            self._unscored.append(draft)
            self._costly_source = draft.source if drafter.cost else self._costly_source
            acceptance = self._acceptance.setdefault(draft.source, Acceptance(PRIOR_WEIGHT * draft.prior))
            length, gain = best_length(acceptance.rate, min(most, len(draft.tokens)), self.costs)
            if gain > best_gain:
                best, best_gain = draft._replace(tokens=draft.tokens[:length]), gain
        return best

    def _settle(self, written: list[int]) -> None:
        """Credits the steps that the latest draft saved."""
        saved = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, self._on_credit, written)))
        self._credit = min(MOST_CREDIT, self._credit + saved + CREDIT_PER_TOKEN * len(written))
        self._on_credit = []

    def _draft_on_credit(self, drafter: Drafter, tokens: list[int], most: int, to_beat: float) -> Draft | None:
        """Asks the drafter while its drafts have saved about as much time as they took, unless a free one is better."""
        acceptance = self._acceptance.get(self._costly_source)
        expected = best_length(acceptance.rate, most, self.costs, drafter.cost)[1] if acceptance else LEAST_GAIN
        most = min(most, math.ceil(self._credit / (drafter.cost + self.costs.per_token)))
        if most < 1 or expected < to_beat:
            return None
        passes = drafter.passes
        draft = drafter.propose(tokens, most)
        self._credit -= drafter.cost * (drafter.passes - passes)
        if not draft or not draft.tokens:
            return None
        self._credit -= self.costs.per_draft + self.costs.per_token * len(draft.tokens)
        self._on_credit, self._costly_source = draft.tokens, draft.source
        self._unscored.append(draft)
        self._acceptance.setdefault(draft.source, Acceptance(PRIOR_WEIGHT * draft.prior))
        return draft

    def _worth_drafting(self, drafter: Drafter, position: int, most: int, to_beat: float) -> int:
        """How many tokens to ask of a drafter that costs time. One that does not pay is tried ever more rarely."""
        if (acceptance := self._acceptance.get(self._costly_source)) is None:
            return min(most, 2) if to_beat == LEAST_GAIN else 0
        length, gain = best_length(acceptance.rate, most, self.costs, drafter.cost)
        if length:
            self._retry_at = position + self._pause
            return length if gain > to_beat else 0
        if position < self._retry_at:
            return 0
        self._pause = min(2 * self._pause, LONGEST_PAUSE)
        self._retry_at = position + self._pause
        return min(most, 1)

    def count(self, draft: Draft, drafted: int = 0, accepted: int = 0) -> None:
        self._drafted[draft.source] += drafted
        self._accepted[draft.source] += accepted

    def counts(self, prefix: str = "") -> tuple[int, int]:
        """The tokens that were checked, and those that were accepted, of the sources whose names begin so."""
        sources = [source for source in self._drafted if source.startswith(prefix)]
        return sum(self._drafted[one] for one in sources), sum(self._accepted[one] for one in sources)

    def close(self) -> None:
        for drafter in self.drafters:
            drafter.close()
