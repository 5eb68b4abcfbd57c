"""Estimates how fast a plan writes for one user, by adding up what one token takes on each card.

The constants are fitted to the 7B's plain path on an H100, in docs/benchmarks.md: the first two to its speed in
bfloat16, the third to that in 4 bits, and the fourth to stock's. The time of a crossing is assumed.
"""

from collections import defaultdict

from ..hardware.cards import Place
from .footprint import TokenCost
from .plan import Plan

BANDWIDTH_REACHED = 0.9  # of a card's bandwidth, by the kernels that read weights
KERNEL_SECONDS = 3e-6  # for each kernel in a CUDA graph, beyond its bytes
NF4_PRODUCT_SECONDS = 14e-6  # the same, for one of bitsandbytes' 4-bit products
LAUNCH_SECONDS = 22e-6  # for the host to issue a kernel that is in no graph
CROSSING_SECONDS = 50e-6  # for a token's hidden state to pass to another card
USUAL_BANDWIDTH = 900  # GB/s. It stands for unknown cards, where only their shares of the time are wanted


def seconds(cost: TokenCost, bandwidth: float | None) -> float:
    reading = cost.bytes / ((bandwidth or USUAL_BANDWIDTH) * 1e9 * BANDWIDTH_REACHED)
    return reading + cost.kernels * KERNEL_SECONDS + cost.nf4_products * NF4_PRODUCT_SECONDS


def seconds_by_card(plan: Plan) -> dict[Place, float]:
    """Estimates the time that one token takes on each card that has a part in it."""
    bandwidths, found = (
        {share.card.gpu: share.card.bandwidth for share in plan.shares},
        defaultdict[Place, float](float),
    )
    for part in (part for part in plan.footprint.parts if part.token.bytes):
        place = plan.assignment[part.name]
        found[place] += seconds(part.token, bandwidths[place])
    return found


def tokens_per_second(plan: Plan) -> float | None:
    """Estimates the speed after a short prompt. It is None if a card's bandwidth is not known, as a CPU's is not."""
    by_card = seconds_by_card(plan)
    if not by_card or not all(share.card.bandwidth for share in plan.shares if share.card.gpu in by_card):
        return None
    on_the_cards = sum(by_card.values()) + CROSSING_SECONDS * (len(by_card) - 1)
    on_the_host = 0 if plan.graphs else LAUNCH_SECONDS * sum(part.token.kernels for part in plan.footprint.parts)
    return round(1 / max(on_the_cards, on_the_host), 1)
