"""What the engine asks of a drafter. A bad drafter costs time, and never changes an answer."""

from abc import ABC, abstractmethod
from typing import NamedTuple


class Draft(NamedTuple):
    tokens: list[int]
    source: str  # drafts from one source are taken to be accepted equally often
    prior: float  # the share of that source's tokens that is expected to be accepted, until some have been seen


class Drafter(ABC):
    """Guesses the next tokens of one request."""

    # The time that it takes to draft a token, as a share of a plain step's. A drafter that costs nothing is asked at
    # every step, so its guesses are scored even while they are too poor to be checked.
    cost = 0.0
    # One that knows how sure it is ends its drafts itself, and counts its passes, each of which takes `cost`.
    chooses_length = False
    passes = 0

    @abstractmethod
    def propose(self, tokens: list[int], most: int) -> Draft | None:
        """Guesses up to `most` tokens that may follow `tokens`, which are the prompt and the answer so far."""

    def close(self) -> None:  # noqa: B027 - most drafters hold nothing
        """Frees what it holds for this request. It may be asked again after that, as after a preemption."""
