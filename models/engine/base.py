"""What the two engines share: how a request's files are fitted, how its place is told, and how it fails."""

import functools
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..conversation import Event, Message, Progress, Request
from ..errors import UserError, gist
from ..families.base import Family
from ..media.fit.fitter import Prompt, Room, fit, open_files
from ..media.loader import MediaLoader
from ..media.source import Media
from ..placement.plan import Plan
from ..settings import Settings
from ..utils.fair_queue import FairQueue, QueueKey
from .output.completion import Completion, OutputModel

CPU_FRAMES, CPU_PIXELS = 8, 512 * 512
Emit = Callable[[int, Event], None]
log = logging.getLogger(__name__)


@dataclass(eq=False)
class BaseSequence:
    """One request inside an engine."""

    number: int
    request: Request
    completion: Completion
    cancelled: threading.Event = field(default_factory=threading.Event, kw_only=True)
    prompt: Prompt = field(default_factory=lambda: Prompt([], [], [], []), kw_only=True)

    @property
    def queue_key(self) -> QueueKey:
        return self.request.queue_key

    @property
    def output_ids(self) -> list[int]:
        return self.completion.ids


class BaseEngine(OutputModel):
    def __init__(
        self, family: Family, plan: Plan, generation_config: Any, settings: Settings, loader: MediaLoader, emit: Emit
    ) -> None:
        super().__init__(family, plan, generation_config)
        self.settings, self.loader, self.emit = settings, loader, emit
        self.drafting: Any = None  # what gives requests their drafters, where the engine verifies drafts
        self.busy_since: float | None = None  # when the step at hand began

    def new_completion(self, number: int, request: Request) -> Completion:
        return Completion(self, request, functools.partial(self.emit, number))

    def fit_request(self, sequence: BaseSequence, room: Room) -> tuple[Request, Any, Prompt]:
        """Gives the request as the model takes it, the family as it is set for that request, and the prompt."""
        request = sequence.completion.prepare()
        family = self.family.for_request(request)
        report = functools.partial(self.emit, sequence.number)
        words = sequence.completion.words
        words.choose(request, family, self.plan.shape.context)
        while True:
            with_words = words.added_to(request)
            messages = open_files(family, with_words, self.loader, sequence.cancelled, report)
            try:
                return with_words, *self.fit_messages(family, messages, request, room)
            except UserError as refusal:
                words.shorten(refusal)

    def fit_messages(
        self, family: Any, messages: list[Message[Media]], request: Request, room: Room
    ) -> tuple[Any, Prompt]:
        return family, fit(family, messages, request.generation, room, request.scorer)

    def room(self, context: int, picture_tokens: int) -> Room:
        if self.plan.on_cpu:
            return Room(context, picture_tokens, CPU_FRAMES, CPU_PIXELS, on_cpu=True)
        return Room(context, picture_tokens)

    def tell_places(self, waiting: FairQueue[Any]) -> None:
        for sequence, place in waiting.new_places():
            self.emit(sequence.number, Progress("queue", place))

    def explain(self, error: Exception) -> UserError:
        if isinstance(error, UserError):
            return error
        log.error("A request failed", exc_info=error)
        return UserError("The request failed inside the engine ({cause}).", "unavailable", cause=gist(error))
