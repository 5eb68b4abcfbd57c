"""The worker process. It starts with CUDA_VISIBLE_DEVICES already set, and ends when its parent hangs up."""

import contextlib
import logging
import os
import threading
import time
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

from ..errors import UserError, gist
from ..hardware.cards import Card, Usage
from ..media.loader import MediaLoader
from ..utils.process import Channel, kill_descendants, parent_channel
from ..utils.startup import lasting_imports
from .protocol import Ask, Cancel, Fault, Forget, Heartbeat, Load, Promote, Ready

if TYPE_CHECKING:
    from .engine import Engine
    from .generic.engine import GenericEngine

HEARTBEAT_SECONDS = 0.5
GRACE_SECONDS = 5


class Worker:
    def __init__(self, channel: Channel, order: Load) -> None:
        self.channel, self.order = channel, order
        self.engine: Engine | GenericEngine | None = None
        self.cards: list[Card] = []
        self.loader = MediaLoader(order.settings)
        self.loader.fixed_folders = order.fixed_folders
        self.usage: list[Usage] = []
        self.asking_since: float | None = None  # when the driver was asked for the usage, until it answers

    def serve(self) -> None:
        for task in (self._listen, self._send_heartbeats, self._watch_cards):
            threading.Thread(target=task, daemon=True).start()
        self.loader.warm()
        try:
            engine = self._load()
            self.channel.send(Ready(engine.plan))
            engine.run()
        except UserError as refusal:
            self.channel.send(refusal)
        except Exception as error:
            logging.exception("The worker failed")
            self._abort(error)
        self.loader.close()

    def _load(self) -> "Engine | GenericEngine":
        # Imported here, after the threads have started: it takes seconds, and the parent may hang up meanwhile.
        with lasting_imports():
            from ..hardware.survey import open_cards
            from .startup import start_engine

        cards, send = open_cards(self.order.gpus), self.channel.send
        cards = [replace(card, kernel_fault=self.order.kernel_fault or card.kernel_fault) for card in cards]
        engine = start_engine(self.order.settings, cards, self.loader, lambda *event: send(event), send)
        fault = engine.plan.shares[0].card.kernel_fault  # so that the page's plans follow what the trials found
        self.cards = [replace(card, kernel_fault=card.kernel_fault or fault) for card in cards]
        self.engine = engine
        return self.engine

    def _listen(self) -> None:
        with contextlib.suppress(EOFError):
            while True:
                match self.channel.read():
                    case Ask(number, request) if self.engine:
                        self.engine.submit(number, request)
                    case Cancel(number) if self.engine:
                        self.engine.cancel(number)
                    case Promote(draft) if self.engine:
                        self.engine.promote(draft)
                    case Forget(scopes) if self.engine:
                        self.engine.forget(scopes)
        if self.engine:
            self.engine.close()
            time.sleep(GRACE_SECONDS)
        _die()

    def _send_heartbeats(self) -> None:
        """It never calls the driver, which may make a caller wait for as long as a step takes."""
        while True:
            now, starts = time.monotonic(), (self.asking_since, self.engine and self.engine.busy_since)
            self.channel.send(Heartbeat(self.usage, max(now - (start or now) for start in starts)))
            time.sleep(HEARTBEAT_SECONDS)

    def _watch_cards(self) -> None:
        while True:
            if engine := self.engine:
                from . import memory

                self.asking_since = time.monotonic()
                try:
                    self.usage = memory.usage(self.cards, engine.devices)
                except RuntimeError as error:
                    self._abort(error)
                self.asking_since = None
            time.sleep(HEARTBEAT_SECONDS)

    def _abort(self, error: Exception) -> NoReturn:
        self.channel.send(Fault(gist(error)))
        _die()


def _die() -> NoReturn:
    """Without tidying up, which a ruined CUDA context can make last for ever."""
    kill_descendants(os.getpid())
    os._exit(1)


if __name__ == "__main__":
    to_parent = parent_channel()
    with contextlib.suppress(EOFError):
        Worker(to_parent, to_parent.read()).serve()
