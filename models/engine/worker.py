"""The worker: the helper process that owns the GPUs. It starts with CUDA_VISIBLE_DEVICES already set."""

import contextlib
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..hardware.cards import Card, Usage
from ..media.loader import MediaLoader
from ..placement.plan import Plan
from ..process import abort, on_hangup, report_to_parent
from ..settings import Settings
from ..utils.startup import lasting_imports

if TYPE_CHECKING:
    from .engine import Engine
    from .generic.engine import GenericEngine

HEARTBEAT_SECONDS = 0.5


@dataclass
class Heartbeat:
    usage: list[Usage]
    step_seconds: float  # how long the engine has been at its present step, or the driver has not answered


class Worker:
    """It reports heartbeats, the progress of its load, and `(number, event)` for each event of a request."""

    def __init__(self) -> None:
        self.engine: Engine | GenericEngine | None = None
        self._usage: list[Usage] = []
        self._asking_since: float | None = None  # when the driver was asked for the usage, until it answers
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def load(self, settings: Settings, gpus: list[int] | None, kernel_fault: str, fixed_folders: list[Path]) -> Plan:
        """`kernel_fault` says what became of an earlier worker that tried the kernels."""
        loader = MediaLoader(settings)
        loader.fixed_folders = fixed_folders
        loader.warm()
        with lasting_imports():  # here, since the server imports this module too
            from ..hardware.survey import open_cards
            from .startup import start_engine

        cards = [replace(card, kernel_fault=kernel_fault or card.kernel_fault) for card in open_cards(gpus)]
        engine = self.engine = start_engine(
            settings, cards, loader, lambda *event: report_to_parent(event), report_to_parent
        )
        fault = engine.plan.shares[0].card.kernel_fault  # so that the page's plans follow what the trials found
        cards = [replace(card, kernel_fault=card.kernel_fault or fault) for card in cards]
        threading.Thread(target=self._watch_cards, args=(cards, engine), daemon=True).start()
        on_hangup(engine.close)
        return engine.plan

    def run(self) -> None:
        assert self.engine
        with contextlib.closing(self.engine.loader):
            self.engine.run()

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
