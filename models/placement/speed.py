"""Estimates how soon and how fast a plan answers one user, by adding up what each card has to do.

The times of kernels and launches are fitted to the 7B's plain path on an H100, in docs/benchmarks.md. The shares of
the bandwidth are estimated from the compiled kernels, and the host's figures are from the benchmarks' two cores. The
rest is assumed.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from ..hardware.cards import Card, Place
from ..hardware.host import Host
from .footprint import Part, TokenCost
from .plan import Plan

KERNEL_SECONDS = 2.45e-6  # for each kernel in a CUDA graph, beyond its bytes
NF4_PRODUCT_SECONDS = 9.6e-6  # the same, for one of bitsandbytes' 4-bit products
LAUNCH_SECONDS = 22e-6  # for the host to issue a kernel that is in no graph
CROSSING_SECONDS = 50e-6  # for a token's hidden state to pass to another card
USUAL_BANDWIDTH = 900  # GB/s. It stands for unknown cards, where only their shares of the time are wanted
TERAFLOPS_FOR_BANDWIDTH = 71 / 936  # a 3090's, for a card of which only the bandwidth is known
FASTEST_GEFORCE = 210  # teraflops. Those cards sum at half speed, and so come nearer to their peak than faster ones
PRODUCTS_ON_GEFORCE, PRODUCTS_ELSEWHERE = 0.85, 0.6  # the share of the peak that a prompt reaches
TOWER_SHARE = 0.8  # of that, in the tower with its narrower products
HOST_REACHED = 0.6  # of the host's bandwidth, by a token's experts
HOST_TRIP_SECONDS = 300e-6  # for a token to go to the CPU and back, in one layer
PCIE_BYTES = 16e9  # a second, between what its third and fourth generations give over 16 lanes
DECODING_SECONDS = 40 / 240  # of one core, for each second of 1080p at 30 frames
SEEK_SECONDS = 0.35  # the same for a frame that is sought, with those since its keyframe
SCALING_SECONDS = 2.6e-3  # the same, to bring a frame to its size
CORES_REACHED = 0.75  # of the cores' time, by the decoders
VIDEO_SHARE = 0.8  # of the context, which a first video may take
QUESTION_TOKENS = 32


class Reached(NamedTuple):
    """The shares of a card's bandwidth at which the kernels read weights."""

    plain: float
    in_8_bits: float
    in_4_bits: float


ON_3090, ON_4090 = Reached(0.88, 0.85, 0.65), Reached(0.90, 0.88, 0.80)
ON_A800, ON_H100 = Reached(0.85, 0.65, 0.45), Reached(0.80, 0.65, 0.40)
BY_CAPABILITY = {80: ON_A800, 86: ON_3090, 89: ON_4090, 90: ON_H100, 100: ON_H100, 120: ON_4090}


def reached(card: Card) -> Reached:
    """A card of another or an unknown generation goes by its bandwidth."""
    bandwidth = card.bandwidth or USUAL_BANDWIDTH
    return BY_CAPABILITY.get(card.capability, ON_H100 if bandwidth > 2500 else ON_A800 if bandwidth > 1200 else ON_3090)


def seconds(cost: TokenCost, card: Card) -> float:
    sizes = cost.bytes - cost.in_8_bits - cost.in_4_bits, cost.in_8_bits, cost.in_4_bits
    at_full_speed = sum(size / share for size, share in zip(sizes, reached(card), strict=True))
    reading = at_full_speed / ((card.bandwidth or USUAL_BANDWIDTH) * 1e9)
    return reading + cost.kernels * KERNEL_SECONDS + cost.nf4_products * NF4_PRODUCT_SECONDS


def seconds_by_card(plan: Plan) -> dict[Place, float]:
    """Estimates the time that one token takes on each card that has a part in it."""
    cards = _cards(plan)
    found = defaultdict[Place, float](float)
    for part in (part for part in plan.footprint.parts if part.token.bytes):
        place = plan.assignment[part.name]
        found[place] += seconds(part.token, cards[place])
    return found


def estimate(plan: Plan, host: Host, video_seconds: float) -> None:
    """Gives a plan its estimates, unless a card's bandwidth is not known, as a CPU's is not."""
    by_card, cards = seconds_by_card(plan), _cards(plan)
    if not by_card or not all(cards[place].bandwidth for place in by_card):
        return
    on_the_cards = sum(by_card.values()) + CROSSING_SECONDS * (len(by_card) - 1)
    launching = 0 if plan.graphs else LAUNCH_SECONDS * sum(part.token.kernels for part in plan.footprint.parts)
    token = max(on_the_cards, launching) + sum(_on_the_host(part, host) for part in plan.footprint.parts)
    plan.tokens_per_second = round(1 / token, 1)
    plan.first_token_seconds = round(_reading_seconds(plan, host, video_seconds) + token, 2)
    plan.video_seconds = video_seconds


def sampled(plan: Plan, video_seconds: float) -> tuple[int, int]:
    """About how many frames and tokens a plan's model takes of a video."""
    return plan.footprint.video.sample(video_seconds, int(plan.shape.context * VIDEO_SHARE))


def _cards(plan: Plan) -> dict[Place, Card]:
    return {share.card.gpu: share.card for share in plan.shares}


def _on_the_host(part: Part, host: Host) -> float:
    if not part.offloaded:
        return 0
    return HOST_TRIP_SECONDS + part.offloaded.chosen_bytes / (host.bandwidth * 1e9 * HOST_REACHED)


def _operations_a_second(card: Card) -> float:
    teraflops = card.teraflops or (card.bandwidth or USUAL_BANDWIDTH) * TERAFLOPS_FOR_BANDWIDTH
    return teraflops * 1e12 * (PRODUCTS_ON_GEFORCE if teraflops <= FASTEST_GEFORCE else PRODUCTS_ELSEWHERE)


def _reading_seconds(plan: Plan, host: Host, video_seconds: float) -> float:
    """The time from a video's file to the end of its prompt. The tower and the prompt share the cards."""
    frames, features = sampled(plan, video_seconds)
    tokens = features + QUESTION_TOKENS
    chunks = math.ceil(tokens / plan.shape.chunk)
    decoding = min(video_seconds * DECODING_SECONDS, frames * SEEK_SECONDS) + frames * SCALING_SECONDS
    decoding /= max(1, min(frames, host.cores) * CORES_REACHED)
    on_the_cards = _tower_seconds(plan, features) + _overlapped(_stage_seconds(plan, tokens, chunks), chunks)
    return _overlapped([decoding, on_the_cards], chunks if plan.footprint.takes_video else 1)


def _overlapped(stages: list[float], chunks: int) -> float:
    """The time of a pipeline: its slowest stage, and one chunk's way through the others."""
    return max(stages) + (sum(stages) - max(stages)) / chunks


def _tower_seconds(plan: Plan, features: int) -> float:
    operations = features * sum(part.prompt.per_token for part in plan.footprint.parts if part.is_vision)
    with_towers = [share.card for share in plan.shares if share.has_vision or share.vision_copy]
    return operations / (TOWER_SHARE * sum(map(_operations_a_second, with_towers))) if operations else 0


def _stage_seconds(plan: Plan, tokens: int, chunks: int) -> list[float]:
    """Each card's time for a prompt. Offloaded experts cross to it while it works."""
    stages = []
    for share in plan.shares:
        layers = [p for p in plan.footprint.parts if p.role == "layer" and plan.assignment[p.name] == share.card.gpu]
        costs = [layer.prompt for layer in layers]
        operations = sum(cost.per_token + cost.per_key * min(tokens / 2, cost.window or tokens) for cost in costs)
        moving = chunks * sum(cost.per_chunk for cost in costs) / ((share.card.bandwidth or USUAL_BANDWIDTH) * 1e9)
        crossing = chunks * sum(layer.offloaded.weights for layer in layers if layer.offloaded) / PCIE_BYTES
        stages.append(max(tokens * operations / _operations_a_second(share.card) + moving, crossing))
    return stages
