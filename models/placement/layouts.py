"""Tensor and pipeline layouts for vLLM: which are valid for a model, and how each would fill the cards."""

import heapq
import math
from dataclasses import dataclass

from ..hardware.cards import Card
from ..notes import Text
from .footprint import Cuts, Footprint, Shape
from .plan import Share

ALIKE = 0.85  # cards whose free memory is within this share of each other's


@dataclass(frozen=True)
class Layout:
    context: int
    tensor: int
    stages: list[int]  # each one's layers
    shares: list[Share]  # in the order of vLLM's ranks
    sequences: int  # for how many the recurrent layers keep a state

    @property
    def fits(self) -> bool:
        return all(share.fits for share in self.shares)

    @property
    def pairs_like_cards(self) -> bool:
        """The cards of one stage each take an equal part, so the smallest sets the size for all."""
        free = [share.card.free for share in self.shares]
        groups = (free[start : start + self.tensor] for start in range(0, len(free), self.tensor))
        return all(min(group) >= ALIKE * max(group) for group in groups)


def in_rank_order(cards: list[Card]) -> list[Card]:
    """Puts like cards side by side, since neighbours share a stage."""
    free = [card.free for card in cards]
    return cards if min(free) >= ALIKE * max(free) else sorted(cards, key=lambda card: -card.free)


def usable_share(cards: list[Card], reserve: int) -> float:
    """vLLM takes the same share of every card's whole memory, and refuses to start unless that much is free."""
    return max(0.01, math.floor(100 * min(0.92, *((card.free - reserve) / card.total for card in cards))) / 100)


def lay_out(footprint: Footprint, shape: Shape, cuts: Cuts, cards: list[Card], tensor: int, reserve: int) -> Layout:
    """Every stage holds the tower; the first has the embedding, and the last the head or a copy of a tied one."""
    parts, count, usable = footprint.parts, len(cards) // tensor, usable_share(cards, reserve)
    layers = [part for part in parts if part.role == "layer"]
    embedding = sum(part.weights for part in parts if part.role == "embedding")
    head = sum(part.weights or embedding * (count > 1) for part in parts if part.role == "head")
    tower = footprint.vision_weights // (tensor if cuts.cuts_tower(tensor) else 1)
    weights = max(part.weights for part in layers) // tensor
    kv_cache = [(part.kv_per_token * shape.context + part.window) // min(tensor, cuts.kv_heads) for part in layers]
    states = [part.state * shape.batch // tensor for part in layers]
    working = max(part.working.at(shape) for part in parts)
    fixed = [tower + (embedding * (stage == 0) + head * (stage == count - 1)) // tensor for stage in range(count)]
    rooms = [
        usable * min(card.total for card in cards[stage * tensor : (stage + 1) * tensor]) - fixed[stage] - working
        for stage in range(count)
    ]
    stages = _apportion(len(layers), rooms, cuts.first_layers)
    shares = []
    for rank, card in enumerate(cards):
        stage = rank // tensor
        first, held = sum(stages[:stage]), stages[stage]
        cache = sum(kv_cache[first : first + held]) + sum(states[first : first + held])
        share = Share(card, card.free - int(usable * card.total), fixed[stage] + held * weights, cache, working)
        fraction = f" (1/{tensor})" if tensor > 1 else ""
        share.holds = [Text("layers {numbers}", numbers=f"{first}-{first + held - 1}{fraction}")]
        share.layers = list(range(first, first + held))
        share.has_vision = bool(tower)
        shares.append(share)
    return Layout(shape.context, tensor, stages, shares, shape.batch)


def _apportion(layers: int, rooms: list[float], first: int) -> list[int]:
    """Gives each stage one layer, and shares the rest so that the fullest stage is as empty as can be."""
    counts = [first] + [1] * (len(rooms) - 1)
    fullness = [((counts[stage] + 1) / max(room, 1), stage) for stage, room in enumerate(rooms)]
    heapq.heapify(fullness)
    for _ in range(layers - sum(counts)):
        stage = fullness[0][1]
        counts[stage] += 1
        heapq.heapreplace(fullness, ((counts[stage] + 1) / max(rooms[stage], 1), stage))
    return counts
