"""The worker: the helper process that owns the GPUs. It starts with CUDA_VISIBLE_DEVICES already set."""

import contextlib
import functools
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..conversation import Attachment, Request
from ..errors import UserError
from ..hardware.cards import Card, Place, Usage
from ..media.loader import MediaLoader
from ..media.source import Media
from ..placement.plan import Plan
from ..process import abort, lasting_imports, on_hangup, report_to_parent
from ..settings import Settings

if TYPE_CHECKING:
    from .engine import Engine
    from .generic.engine import GenericEngine

HEARTBEAT_SECONDS = 0.5


@dataclass
class Heartbeat:
    usage: list[Usage]
    step_seconds: float  # how long the engine has been at its present step, or the driver has not answered


@dataclass
class ScorerCall:
    """Calls a request's scorer, which stays in the server with the cache and the index model."""

    number: int
    files: dict[int, Attachment]


class Worker:
    """It reports heartbeats, its load's progress, calls of scorers, and `(number, event)` for each request's events."""

    def __init__(self) -> None:
        self.engine: Engine | GenericEngine | None = None
        self._scoring: dict[int, Future[list[Media]]] = {}  # by request
        self._usage: list[Usage] = []
        self._asking_since: float | None = None  # when the driver was asked for the usage, until it answers
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def load(self, settings: Settings, gpus: list[int] | None, kernel_fault: str, allowance: dict[Place, int]) -> Plan:
        """`kernel_fault` says what became of an earlier worker that tried the kernels."""
        loader = MediaLoader(settings)
        loader.warm()
        with lasting_imports():  # here, since the server imports this module too
            from ..hardware.survey import open_cards
            from .startup import start_engine

        cards = [replace(card, kernel_fault=kernel_fault or card.kernel_fault) for card in open_cards(gpus)]
        allowed = [replace(card, free=min(card.free, allowance.get(card.gpu, card.free))) for card in cards]
        engine = self.engine = start_engine(
            settings, allowed, loader, lambda *event: report_to_parent(event), report_to_parent
        )
        if allowance:
            engine.allow(allowance)
        fault = engine.plan.shares[0].card.kernel_fault  # so that the page's plans follow what the trials found
        cards = [replace(card, kernel_fault=card.kernel_fault or fault) for card in cards]
        threading.Thread(target=self._watch_cards, args=(cards, engine), daemon=True).start()
        on_hangup(engine.close)
        return engine.plan

    def run(self) -> None:
        assert self.engine
        with contextlib.closing(self.engine.loader):
            self.engine.run()

    def submit(self, number: int, request: Request, has_scorer: bool) -> None:
        assert self.engine
        self.engine.submit(
            number, replace(request, scorer=functools.partial(self._score, number) if has_scorer else None)
        )

    def _score(self, number: int, files: dict[int, Attachment]) -> list[Media]:
        result = self._scoring[number] = Future()
        report_to_parent(ScorerCall(number, files))
        return result.result()

    def scored(self, number: int, result: list[Media] | UserError) -> None:
        waiting = self._scoring.pop(number)
        if isinstance(result, UserError):
            waiting.set_exception(result)
        else:
            waiting.set_result(result)

    def _send_heartbeats(self) -> None:
        """This thread never calls the driver, which may make a caller wait for as long as a step takes."""
        while True:
            now = time.monotonic()
            starts = (self._asking_since, self.engine and self.engine.busy_since)
            report_to_parent(Heartbeat(self._usage, max(now - (start or now) for start in starts)))
            time.sleep(HEARTBEAT_SECONDS)

    def _watch_cards(self, cards: list[Card], engine: "Engine | GenericEngine") -> None:
        from . import memory

        while True:
            self._asking_since = time.monotonic()
            try:
                self._usage = memory.usage(cards, engine.devices)
            except RuntimeError as error:
                abort(error)
            self._asking_since = None
            time.sleep(HEARTBEAT_SECONDS)
