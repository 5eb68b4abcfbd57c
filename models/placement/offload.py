"""Decides how many layers keep their experts in host memory, under --offload experts."""

import bisect
from collections.abc import Callable

from ..hardware.cards import Card
from ..notes import Note, Text
from ..utils.units import GIB, format_size
from .footprint import Footprint
from .plan import Plan, host_share

HOST_RESERVE = 2 * GIB  # for the worker, the decoders and the cache of features
LONGER_CHUNKS = 4  # times the usual length, since all the offloaded experts cross to the card for each chunk


def as_few_as_fit(footprint: Footprint, lay_out: Callable[[Footprint], Plan], host: Card) -> Plan:
    """Gives the plan with the fewest layers offloaded, or if none fits the cards, the one that comes nearest.

    A card takes in one layer's experts while it runs another's, if it has the room. Chunks are made longer where that
    takes no more memory than those two layers do.
    """
    every = footprint.layers_with_experts
    usual, longer = (lay_out(footprint.offloading(every, 2, factor)) for factor in (1, LONGER_CHUNKS))
    extra = max(long.working - short.working for long, short in zip(longer.shares, usual.shares, strict=True))
    if longer.fits and extra <= usual.footprint.staging_memory(usual.shape):
        way = 2, LONGER_CHUNKS
    else:
        way = (2 if usual.fits else 1), 1
    too_few = bisect.bisect(range(1, every), False, key=lambda count: lay_out(footprint.offloading(count, *way)).fits)
    plan = lay_out(footprint.offloading(too_few + 1, *way))
    plan.shares.append(host_share(plan.footprint, host, min(HOST_RESERVE, plan.offloaded_bytes)))
    return plan


def say_offloaded(plan: Plan) -> Note:
    return Note(
        "The experts of {count} layers ({size}) stay in host memory. The CPU runs them for an answer's tokens, and "
        "they are sent to the cards for a prompt. No tokens are drafted.",
        "offloaded",
        count=sum(bool(part.offloaded) for part in plan.footprint.parts),
        size=format_size(plan.offloaded_bytes),
    )


def say_unused(footprint: Footprint) -> Note:
    if footprint.layers_with_experts:
        return Note("The CPU runs layers of the model already, so {@offload} does nothing.", "offload_unused")
    return Note(
        "{model} has no experts that can be offloaded, so {@offload} does nothing.",
        "offload_unused",
        model=footprint.name,
    )


def advise(plan: Plan) -> Text:
    return Text(
        "[ With `{@offload:experts}` it fits these cards, and takes {size} of host memory.]",
        size=format_size(plan.offloaded_bytes),
    )


def advise_more_memory(least: Plan) -> Text | None:
    """Says what the host lacks, if that is all that keeps the smallest offloaded plan from fitting."""
    *cards, host = least.shares
    if not (least.offloaded_bytes and all(share.fits for share in cards)):
        return None
    return Text(
        "[ With `{@offload:experts}` it would fit these cards, if the host had {size} free.]",
        size=format_size(host.planned + host.reserve),
    )
