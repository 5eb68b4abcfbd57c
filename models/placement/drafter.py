"""Finds room for a smaller model that drafts. It has a plan of its own, on one card."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ..hardware.cards import Card, label
from ..notes import Note, Text
from ..results import PlanSummary
from ..utils.units import format_size
from . import speed
from .plan import Plan, Share

LONGEST_CONTEXT = 16_384  # a drafter sees few frames, so this is nearly all for text


@dataclass(kw_only=True)
class DraftedPlan(Plan):
    """A plan in which one card's working memory includes all that the drafter's plan takes."""

    drafter: Plan

    def summary(self) -> PlanSummary:
        return super().summary().model_copy(update={"drafter": self.drafter.summary()})


def with_drafter(
    plan: Plan, plan_drafter: Callable[[Card], Plan], plan_again: Callable[[list[Card]], Plan] | None = None
) -> Plan:
    """The plan with the drafter in it, or with a refusal. A card that holds no layers is the first choice.

    If no card has enough left, `plan_again` moves layers away from one, or lowers the context.
    """
    with_layers = {plan.assignment[part.name] for part in plan.footprint.parts if part.role == "layer"}
    shares = sorted(_offered(plan), key=lambda share: (share.card.gpu in with_layers, -share.room))
    attempts = []
    for share in shares:
        attempts.append(drafter := plan_drafter(share.card))
        if plan.shape.drafts and drafter.fits and _need(drafter, plan) <= share.room:
            return _joined(plan, drafter)
    for drafter in attempts:
        moved = _making_room(plan, drafter, plan_again) if plan_again and drafter.fits else None
        if moved and moved.fits and moved.shape.drafts:
            return _joined(moved, drafter)
    refusal = Text(
        "The drafter {drafter} needs {size} on one card, and {model} leaves at most {left}.[ Leave out {@draft}, name "
        "a smaller model, or lower {@context}.]",
        drafter=attempts[0].footprint.name,
        size=format_size(_need(attempts[0], plan)),
        model=plan.footprint.name,
        left=format_size(max(0, *(share.room for share in shares))),
    )
    return replace(plan, refusal=refusal)


def token_cost(drafter: Plan, plan: Plan) -> float:
    """The time that a drafted token takes, as a share of the model's own."""
    if plan.on_cpu:
        return _token_bytes(drafter) / _token_bytes(plan)
    return sum(speed.seconds_by_card(drafter).values()) / sum(speed.seconds_by_card(plan).values())


def _offered(plan: Plan) -> list[Share]:
    """The host takes a drafter only where it runs the whole model."""
    return [share for share in plan.shares if share.card.gpu != "cpu" or plan.on_cpu]


def _token_bytes(plan: Plan) -> int:
    return sum(part.token.bytes for part in plan.footprint.parts)


def _need(drafter: Plan, plan: Plan) -> int:
    """A recurrent drafter keeps a state for each drafted token. `states` is the size of two."""
    [share] = drafter.shares
    return share.planned + share.states // 2 * plan.shape.drafts


def _making_room(plan: Plan, drafter: Plan, plan_again: Callable[[list[Card]], Plan]) -> Plan:
    card = drafter.shares[0].card
    smaller = replace(card, free=card.free - _need(drafter, plan))
    moved = plan_again([smaller if share.card == card else share.card for share in _offered(plan)])
    moved.shares = [replace(share, card=card) if share.card == smaller else share for share in moved.shares]
    return moved


def _joined(plan: Plan, drafter: Plan) -> Plan:
    gpu, size = drafter.shares[0].card.gpu, _need(drafter, plan)

    def with_its_memory(share: Share) -> Share:
        return replace(share, working=share.working + size, holds=[*share.holds, Text("drafter")])

    note = Note(
        "{drafter} drafts on {card}, where its {size} are counted as working memory.",
        "drafter",
        "routine",
        drafter=drafter.footprint.name,
        card=label(gpu),
        size=format_size(size),
    )
    shares = [with_its_memory(share) if share.card.gpu == gpu else share for share in plan.shares]
    return DraftedPlan(**vars(replace(plan, shares=shares, notes=[*plan.notes, note])), drafter=drafter)
