"""Carries out the sharing of the cards among several models: measures them, and has models leave or shrink."""

import contextlib
import functools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ..backends.base import Backend
from ..backends.fetching import fetch_model
from ..conversation import Progress
from ..errors import UserError
from ..hardware import gpus
from ..hardware.cards import Card, Place
from ..placement import sharing
from ..placement.plan import Plan
from ..placement.sharing import Decision, Newcomer, Resident
from ..settings import Settings
from .admission import TICK
from .supervisor import Placed, Report, Room, Supervisor

SETTLING_SECONDS = 1.2  # after which every worker has told of the cards as they now are
SHRINKING_SECONDS = 10  # that a newcomer waits for the others' caches to go
OF_THE_CHOICE = ("quantized", "context_lowered", "smaller_model")  # notes that a plan with those demanded lacks


class Residency(Room):
    def __init__(self, supervisors: Callable[[], Sequence[Supervisor]]) -> None:
        self._supervisors = supervisors
        self._waiting: list[Supervisor] = []  # the first came first
        self._empty: dict[Place, Card] = {}  # the cards without any model, as they were last measured
        self._changed_at = 0.0  # when a model last came or left
        self._loading = threading.Lock()  # one model loads at a time, so that each finds the memory that it was given

    @contextlib.contextmanager
    def room_for(self, newcomer: Supervisor, settings: Settings, report: Report) -> Iterator[Placed]:
        """Waits until the model can be loaded, which is done within the context. `report` raises to end the wait."""
        if settings.is_remote or len(self._supervisors()) < 2:
            yield Placed(settings)
            return
        with self._between_loads(report):  # since a model that is half loaded would pass for another program
            if any(backend.usage or not backend.plan.on_cpu for _, backend, _ in self._residents() if backend.plan):
                time.sleep(max(0, self._changed_at + SETTLING_SECONDS - time.monotonic()))
            cards = self.cards(settings)
            settings, alone = self._plan_alone(settings, cards, newcomer.caps_context)
        fetch_model(settings.replace(model=alone.model), self.cards, report)  # first, since that may fail
        same = settings.replace(
            model=alone.model, dtype=alone.dtype, quantize=alone.quantize, context=alone.shape.context
        )
        fits = functools.cache(functools.partial(_fits, same, alone, tuple(cards)))
        wish = Newcomer(cards, fits, self._rivals(newcomer, cards))
        with self._turn(newcomer, wish, report) as given:
            try:
                if given == tuple(cards):
                    yield Placed(settings)
                else:
                    places = ",".join(str(card.gpu) for card in given)
                    notes = [note for note in alone.notes if note.code in OF_THE_CHOICE]
                    yield Placed(same.replace(gpus=places), {card.gpu: card.free for card in given}, notes)
            finally:
                self._share_out(cards)

    def cards(self, settings: Settings) -> list[Card]:
        """The cards that `settings` names, as they would be with no model loaded."""
        backends = [backend for _, backend, _ in self._residents()]
        seen = {usage.card.gpu: (backend, usage) for backend in backends for usage in backend.usage}
        held = Counter[Place]()
        for backend in backends:
            held.update(_held(backend))
        named = gpus.select(settings.gpus)
        if named is None and any(backend.settings.gpus == "all" and backend.usage for backend in backends):
            named = sorted(place for place in seen if place != "cpu")
        measured = [seen[gpu][1].card for gpu in named] if named and set(named) <= set(seen) else gpus.survey(settings)

        def emptied(card: Card) -> Card:
            backend, usage = seen.get(card.gpu, (None, None))
            counted = _held(backend)[card.gpu] if backend else 0  # its own figure counts its memory as free
            card = usage.card if usage else card
            return replace(card, free=min(card.total, card.free + held[card.gpu] - counted))

        return [*map(emptied, measured)]

    def _plan_alone(self, settings: Settings, cards: list[Card], caps_context: bool) -> tuple[Settings, Plan]:
        """Refuses a model that would not fit even if all the others left."""
        from ..planning import preview  # late, since importing shardchat must not import numpy

        plans = [one.occupant.plan for one in self._supervisors() if one.occupant]
        releases = sum(plan.offloaded_bytes for plan in plans if plan)
        if caps_context and settings.context:
            limit = preview(settings.without("context"), cards).footprint.limit
            settings = settings.replace(context=min(settings.context, limit))
        plan = preview(settings, cards, releases=releases)
        if not plan.fits:
            raise UserError(plan.refusal, "unavailable")
        return settings, plan

    def _rivals(self, newcomer: Supervisor, cards: list[Card]) -> int:
        places = {card.gpu for card in cards}
        others = [one.settings for one in self._supervisors() if one is not newcomer and not one.settings.is_remote]
        return sum(other.gpus == "all" or not places.isdisjoint(gpus.select(other.gpus) or ()) for other in others)

    @contextlib.contextmanager
    def _turn(self, newcomer: Supervisor, wish: Newcomer, report: Report) -> Iterator[tuple[Card, ...]]:
        began = time.monotonic()
        self._waiting.append(newcomer)
        try:
            while True:
                with self._between_loads(report):
                    residents = self._residents()
                    now = replace(wish, waited=time.monotonic() - began, is_first=self._waiting[0] is newcomer)
                    if decision := sharing.decide(now, [resident for _, _, resident in residents]):
                        self._make_room(decision, residents, report)
                        yield decision.cards
                        return
                report(Progress("turn"))
                time.sleep(TICK)
        finally:
            self._waiting.remove(newcomer)

    @contextlib.contextmanager
    def _between_loads(self, report: Report) -> Iterator[None]:
        while not self._loading.acquire(timeout=TICK):
            report(Progress("turn"))
        try:
            yield
        finally:
            self._loading.release()

    def _residents(self) -> list[tuple[Supervisor, Backend, Resident]]:
        found = []
        for one in self._supervisors():
            if (backend := one.occupant) and backend.plan:
                loaded_seconds = time.monotonic() - one.ready_at
                found.append(
                    (one, backend, Resident(_claims(backend), one.idle_seconds, loaded_seconds, one.load_seconds))
                )
        return found

    def _make_room(
        self, decision: Decision, residents: list[tuple[Supervisor, Backend, Resident]], report: Report
    ) -> None:
        """Those that leave finish their running answers first. Those that stay give up their spare caches."""
        places = {card.gpu for card in decision.cards}
        leaving, shrinking = [], []
        for supervisor, backend, resident in residents:
            if any(resident is one for one in decision.leaving):
                supervisor.make_way(backend)
                leaving.append((supervisor, backend))
            elif shared := {place: size for place, size in resident.claims.items() if place in places}:
                backend.allow(backend.allowance | shared)
                shrinking.append((backend, shared))
        while any(supervisor.occupant is backend for supervisor, backend in leaving):
            report(Progress("turn"))
            time.sleep(TICK)
        deadline = time.monotonic() + SHRINKING_SECONDS
        while time.monotonic() < deadline and any(_exceeds(backend, limits) for backend, limits in shrinking):
            time.sleep(TICK)

    def share_out_again(self) -> None:
        """Lets the models that stay use what one has left, unless a newcomer is being given that."""
        if self._loading.acquire(blocking=False):
            try:
                self._share_out([])
            finally:
                self._loading.release()

    def _share_out(self, cards: list[Card]) -> None:
        self._changed_at = time.monotonic()
        self._empty |= {card.gpu: card for card in cards}
        residents = self._residents()
        allowed = sharing.allowances([*self._empty.values()], [resident for _, _, resident in residents])
        for (_, backend, _), allowance in zip(residents, allowed, strict=True):
            backend.allow(allowance)


def _fits(settings: Settings, alone: Plan, every: tuple[Card, ...], cards: tuple[Card, ...]) -> bool:
    from ..planning import preview

    if cards == every:
        return True
    if settings.backend == "vllm" and not set(cards) <= set(every):  # it takes a share of each whole card
        return False
    if settings.placement in ("manual", "accelerate") and len(cards) < len(every):
        return False
    with contextlib.suppress(UserError):
        plan = preview(settings, list(cards))
        return plan.fits and plan.offloaded_bytes <= alone.offloaded_bytes
    return False


def _claims(backend: Backend) -> dict[Place, int]:
    """The reserve stands for the worker's own context on a card."""
    plan = backend.plan
    assert plan
    shares = [share for share in plan.shares if share.planned]
    return {share.card.gpu: share.card.total if plan.commands else share.planned + share.reserve for share in shares}


def _held(backend: Backend) -> Counter[Place]:
    """What a model takes just now, with its worker's context. vLLM does not tell that, nor anything for the host."""
    plan = backend.plan
    assert plan
    guessed = {share.card.gpu: share.card.free if plan.commands else share.weights for share in plan.shares}
    return Counter(guessed | {usage.card.gpu: usage.held + backend.settings.reserve for usage in backend.usage})


def _exceeds(backend: Backend, limits: dict[Place, int]) -> bool:
    return not backend.failure and any(usage.held > limits.get(usage.card.gpu, usage.held) for usage in backend.usage)
