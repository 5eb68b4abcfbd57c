"""Gives each card one contiguous run of whole blocks, so that the tightest card has the most room."""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..hardware.cards import Card, relative_speeds, roomiest
from .footprint import Footprint, Part, Shape
from .plan import Assignment

Table = NDArray[np.float64]  # [i, j] describes the run of units from i up to, not including, j
EVENNESS = 1e-3  # so little that it only decides between splits of the same speed


@dataclass(frozen=True)
class Runs:
    units: list[list[Part]]
    cost: Table
    layers: Table
    read: Table  # the bytes that a token reads


def split(footprint: Footprint, shape: Shape, cards: list[Card], reserve: int) -> Assignment:
    """The best split, whether or not it fits.

    As many cards as can get a layer, the roomiest first. A card that has no room for one changes nothing for the rest.
    """
    runs = _tabulate(footprint, shape)
    one_layer = max(part.held(shape) for part in runs.units[1])

    def best_order(chosen: list[Card], least_layers: int) -> tuple[list[Card], float, int]:
        order, room = chosen, _best_room(runs, chosen, reserve, least_layers)
        for other in _other_orders(chosen):
            other_room = _best_room(runs, other, reserve, least_layers)
            if other_room > room + one_layer or room < 0 <= other_room:
                order, room = other, other_room
        return order, room, least_layers

    order, room, least_layers = anyhow = best_order(cards, 0)
    if room >= 0:
        with_layers = (best_order(roomiest(cards, count), 1) for count in range(len(cards), 0, -1))
        order, room, least_layers = next((found for found in with_layers if found[1] >= 0), anyhow)
    unevenness = [np.where(_rooms(runs, card, reserve, least_layers) >= room, runs.layers**2, np.inf) for card in order]
    return _assignment(runs, order, _cheapest(unevenness)[1])


def split_by_speed(footprint: Footprint, shape: Shape, cards: list[Card], reserve: int) -> Assignment | None:
    """Finds the split that fits and in which a token takes least time. Like cards share their layers evenly."""
    runs, speeds = _tabulate(footprint, shape), relative_speeds(cards)
    ranked = sorted(cards, key=lambda card: (-speeds[card.gpu], -card.free))

    def costs(card: Card) -> Table:
        time = runs.read / runs.read[0, -1] / speeds[card.gpu]
        return np.where(
            _rooms(runs, card, reserve, 0) >= 0, time + EVENNESS * (runs.layers / runs.layers[0, -1]) ** 2, np.inf
        )

    # The head is read for every token and the embedding is not, so a slow card does least harm at the front.
    orders = [cards, ranked, [ranked[0], *ranked[:0:-1]], ranked[::-1]]
    options = [(*_cheapest([*map(costs, order)]), order) for order in orders]
    cost, bounds, order = min(options, key=lambda option: round(option[0], 9))
    return _assignment(runs, order, bounds) if cost < np.inf else None


def _assignment(runs: Runs, cards: list[Card], bounds: list[int]) -> Assignment:
    return {
        part.name: card.gpu
        for card, (start, end) in zip(cards, itertools.pairwise(bounds), strict=True)
        for unit in runs.units[start:end]
        for part in unit
    }


def _tabulate(footprint: Footprint, shape: Shape) -> Runs:
    units: list[list[Part]] = [[]]  # the first holds the vision side, the embedding, and whatever is tied to it
    for part in footprint.parts:
        if part.tied_to or part.role not in ("layer", "norm", "head"):
            units[0].append(part)
        elif part.role == "norm":
            units[-1].append(part)
        else:
            units.append([part])
    held = np.cumsum([0] + [sum(p.held(shape) for p in unit) for unit in units])
    layers = np.cumsum([0] + [sum(p.role == "layer" for p in unit) for unit in units])
    peaks = np.array([max(p.peak(shape) for p in unit) for unit in units])
    cost = (held[None, :] - held[:, None]).astype(np.float64)
    for start in range(len(units)):
        cost[start, start + 1 :] += np.maximum.accumulate(peaks[start:])
    read = np.cumsum([0.0] + [sum(p.token.bytes for p in unit) for unit in units])
    return Runs(units, cost, (layers[None, :] - layers[:, None]).astype(np.float64), read[None, :] - read[:, None])


def _other_orders(cards: list[Card]) -> list[list[Card]]:
    """The heavy parts are at the two ends of the model, so try the roomiest cards there."""
    ranked = sorted(cards, key=lambda card: -card.free)
    if ranked[0].free == ranked[-1].free:
        return []
    return [ranked, ranked[::-1], [ranked[0], *ranked[2:], ranked[1]]]


def _rooms(runs: Runs, card: Card, reserve: int, least_layers: int) -> Table:
    rooms = card.free - reserve - runs.cost
    np.fill_diagonal(rooms, np.inf)  # a card that holds nothing is never the tightest
    rooms[(runs.layers < least_layers) | np.tri(len(rooms), k=-1, dtype=bool)] = -np.inf
    return rooms


def _best_room(runs: Runs, cards: list[Card], reserve: int, least_layers: int) -> float:
    best = _rooms(runs, cards[0], reserve, least_layers)[0]
    for card in cards[1:]:
        best = np.minimum(best[:, None], _rooms(runs, card, reserve, least_layers)).max(axis=0)
    return float(best[-1])


def _cheapest(costs: list[Table]) -> tuple[float, list[int]]:
    """The least sum of the cards' costs, given in the cards' order, and the bounds of the runs that have it."""
    total = np.full(len(costs[0]), np.inf)
    total[0] = 0
    starts = []
    for cost in costs:
        options = total[:, None] + cost
        starts.append(options.argmin(axis=0))
        total = options.min(axis=0)
    bounds = [len(total) - 1]
    for start in reversed(starts):
        bounds.append(int(start[bounds[-1]]))
    return float(total[-1]), bounds[::-1]
