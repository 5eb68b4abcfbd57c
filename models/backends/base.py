"""The one interface between the manager and whatever answers."""

import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

from ..conversation import Event, Progress, Request
from ..grounding.conventions import ModelIdentity
from ..hardware.cards import Card, Place, Usage
from ..notes import Note
from ..placement.plan import Plan
from ..settings import Settings
from ..thinking import Thinking

Sink = Callable[[Event], None]
CONTEXT_IF_UNKNOWN = 4096
SERVER_BATCH = 1024  # the largest of vLLM's defaults for --max-num-seqs


def most_requests(settings: Settings) -> int:
    """How many may be running or waiting. Another server chooses its own batch, which this must not cap."""
    batch = settings.max_batch if settings.backend == "local" else settings.given_max_batch or SERVER_BATCH
    if settings.backend == "vllm":
        batch = max([batch, *map(int, re.findall(r"--max[-_]num[-_]seqs[= ]+(\d+)", settings.vllm_args))])
    return batch + settings.max_queue


class Backend(ABC):
    """Started once and closed once. After a failure the manager makes a new one."""

    reads_files = False  # whether the model's files have to be on this machine

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.model = settings.model or ""
        self.notes: list[Note] = []
        self.plan: Plan | None = None
        self.usage: list[Usage] = []
        self.speeds: deque[float] = deque(maxlen=9)  # the tokens a second of the latest answers
        self.video_wait: tuple[float, int] | None = None  # the latest first token about an unread video, and its frames
        self.allowance: dict[Place, int] = {}  # the most that counts as free, on the cards that other models share
        self.failure = ""  # why it is beyond use, once it is

    @property
    def responsive(self) -> bool:
        """False while it is silent, but not yet given up."""
        return True

    @property
    def identity(self) -> ModelIdentity:
        return ModelIdentity(self.plan.architecture if self.plan else "", (self.model,))

    @property
    def fingerprint(self) -> str:
        """Identifies what is loaded, whatever was asked for. All answers that are stored for reuse are keyed by it."""
        return self.plan.fingerprint if self.plan else self.model

    @property
    def context(self) -> int | None:
        """The context in tokens, where it is known."""
        return self.plan.shape.context if self.plan else None

    @property
    def fitted_context(self) -> int:
        """The context to which attachments are fitted."""
        return self.safe_context

    @property
    def thinking(self) -> Thinking:
        return self.plan.thinking if self.plan else Thinking()

    @property
    def safe_context(self) -> int:
        """The context, or a cautious guess."""
        return self.context or self.settings.context or CONTEXT_IF_UNKNOWN

    @property
    def cards(self) -> list[Card]:
        """The cards, with this model's memory counted as free."""
        return [usage.card for usage in self.usage]

    @abstractmethod
    def start(self, report: Callable[[Progress], None]) -> None:
        """Returns when it is ready, or raises UserError."""

    @abstractmethod
    def submit(self, request: Request, sink: Sink) -> Callable[[], None]:
        """Returns at once, with the function that cancels. The last event for `sink` is a Reply or a UserError.

        A request counts as waiting until its first event, and from a Progress of the stage "queue" until the next.
        """

    def allow(self, allowance: dict[Place, int]) -> None:
        """Sets the allowance of a model that is loaded. Its spare caches shrink or grow to that."""
        self.allowance = allowance

    def promote(self, draft: str) -> None:  # noqa: B027 - another server is sent no prefetch
        """The prefetch for this draft stops giving way, since its question is waiting for it."""

    def forget(self, scopes: frozenset[str]) -> None:  # noqa: B027 - another server's caches are out of reach
        """Drops what is cached for these conversations, scans or users."""

    @abstractmethod
    def close(self) -> None:
        """Frees everything. Another thread may call it while `start` is still running."""
