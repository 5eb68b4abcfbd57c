"""Decides where one more model goes while others are loaded, and which of those leave. It is arithmetic alone."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..hardware.cards import Card, Place

LINGER_SECONDS = 1.0  # after its last answer, in which a user's next request may still find the model loaded
SHORTEST_TURN, LONGEST_TURN = 10.0, 120.0  # seconds for which a busy model stays while another waits
LOADS_IN_A_TURN = 2  # so that at most a third of the time goes on loading
Memory = Mapping[Place, int]


@dataclass(frozen=True)
class Resident:
    """A model that is loaded."""

    claims: Memory  # what its plan needs of each card, whether or not it has taken that yet
    idle_seconds: float = 0.0  # 0 while it has requests
    loaded_seconds: float = 0.0  # since it became ready
    load_seconds: float = 0.0  # that its load took

    def may_leave(self, waited: float) -> bool:
        """A busy model leaves once another has waited out its turn."""
        turn = min(max(LOADS_IN_A_TURN * self.load_seconds, SHORTEST_TURN), LONGEST_TURN)
        return self.idle_seconds >= LINGER_SECONDS or min(waited, self.loaded_seconds) >= turn


@dataclass(frozen=True)
class Newcomer:
    """A model that is to be loaded."""

    cards: Sequence[Card]  # that it may use, as they would be with no model loaded
    fits: Callable[[tuple[Card, ...]], bool]  # whether it would run on these with the precision and context of all
    rivals: int = 0  # how many other models on offer may use any of those cards
    waited: float = 0.0
    is_first: bool = True  # among those that wait. No other may have a model unloaded


@dataclass(frozen=True)
class Decision:
    leaving: tuple[Resident, ...]
    cards: tuple[Card, ...]  # the newcomer's, each with what it may take as its free memory


def decide(newcomer: Newcomer, residents: Sequence[Resident]) -> Decision | None:
    """Unloads as few models as will do, those that have been idle longest first. None means that it has to wait."""
    places = {card.gpu for card in newcomer.cards}
    near = [one for one in residents if places & one.claims.keys()]
    movable = [one for one in near if newcomer.is_first and one.may_leave(newcomer.waited)]
    movable.sort(key=lambda one: -one.idle_seconds)

    def cards_without(leaving: Sequence[Resident]) -> tuple[Card, ...] | None:
        staying = [one for one in near if all(one is not gone for gone in leaving)]
        return next(filter(newcomer.fits, _card_sets(newcomer, staying)), None)

    count = next((count for count in range(len(movable) + 1) if cards_without(movable[:count])), None)
    if count is None:
        return None
    leaving = movable[:count]
    for spared in reversed(leaving[:-1]):  # a small one may have gone in vain, since a large one had to go anyway
        fewer = [one for one in leaving if one is not spared]
        if cards_without(fewer):
            leaving = fewer
    cards = cards_without(leaving)
    assert cards
    return Decision(tuple(leaving), cards)


def _card_sets(newcomer: Newcomer, staying: Sequence[Resident]) -> Iterator[tuple[Card, ...]]:
    """Gives the newcomer's share of the cards, and then ever more. Cards that hold no model come first."""
    claimed = _claimed(staying)
    left = [replace(card, free=max(0, card.free - claimed[card.gpu])) for card in newcomer.cards]
    ranked = sorted((card for card in left if card.free), key=lambda card: (card.gpu in claimed, -card.free))
    vacant = sum(card.gpu not in claimed for card in ranked)
    share = max(1, min(vacant or len(ranked), len(left) // (newcomer.rivals + 1)))
    for count in range(share, len(ranked) + 1):
        yield tuple(card for card in left if card in ranked[:count])


def _claimed(residents: Sequence[Resident]) -> Counter[Place]:
    claimed = Counter[Place]()
    for one in residents:
        claimed.update(one.claims)
    return claimed


def allowances(cards: Sequence[Card], residents: Sequence[Resident]) -> list[dict[Place, int]]:
    """Shares out what no plan needs of each card, for caches. A model that has a card to itself has no limit there."""
    claimed = _claimed(residents)
    users = Counter(place for one in residents for place in one.claims)
    spare = {
        card.gpu: max(0, card.free - claimed[card.gpu]) // users[card.gpu] for card in cards if users[card.gpu] > 1
    }
    return [{place: size + spare[place] for place, size in one.claims.items() if place in spare} for one in residents]
