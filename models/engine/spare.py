"""Lets KV caches take the memory that is spare, and makes them give it back when another program needs it."""

import time

import psutil

from ..hardware.allocator import release_cached_memory
from ..hardware.cards import Place
from ..placement.plan import Plan
from ..placement.planner import usable
from ..settings import Settings
from .memory import Devices, free_without_us
from .prefix_cache import Capacity, PrefixCache

MEASURE_SECONDS = 0.5  # between two looks at the cards' free memory
# The shares of spare memory that caches may take. A card's fragments, and a full host kills programs without warning.
SPARE_ON_A_CARD, SPARE_ON_THE_HOST = 0.9, 0.25


class SpareMemory:
    def __init__(self, cache: PrefixCache, plan: Plan, devices: Devices, settings: Settings) -> None:
        self.cache, self.plan, self.devices, self.settings = cache, plan, devices, settings
        self.planned = planned_capacity(plan)
        self._allowance: dict[Place, int] = {}
        self._measured_at = 0.0
        self._ceiling: Capacity | None = None

    @property
    def in_use(self) -> bool:
        return self.cache.holds_more_than(self.planned)

    def follow(self, at_once: bool = False) -> None:
        """Fit the cache's capacity to what is free now."""
        if at_once or time.monotonic() - self._measured_at >= MEASURE_SECONDS:
            self._measured_at = time.monotonic()
            capacity = cache_capacity(self.plan, self.devices, self.settings, self.cache.held, self._allowance)
            if self.cache.resize(Capacity(*map(min, capacity, self._ceiling or capacity))) and not self.plan.on_cpu:
                release_cached_memory()

    def allow(self, allowance: dict[Place, int]) -> None:
        """Another model is to have the rest, so it gets that now, and need not first run short."""
        self._allowance = allowance
        self.follow(at_once=True)
        if not self.plan.on_cpu:
            release_cached_memory()

    def back_off(self) -> None:
        """An allocation failed, whatever the cards report. Hold a quarter less than now, until `reset`."""
        pairs = zip(self.planned, self.cache.held, strict=True)
        self._ceiling = self.cache.capacity = Capacity(*(max(planned, held * 3 // 4) for planned, held in pairs))

    def reset(self) -> None:
        self._ceiling = None


def planned_capacity(plan: Plan) -> Capacity:
    has_states = any(share.states for share in plan.shares)
    return Capacity(plan.shape.context, 1) if has_states else Capacity(plan.shape.context)


def cache_capacity(
    plan: Plan, devices: Devices, settings: Settings, held: Capacity, allowance: dict[Place, int]
) -> Capacity:
    """What caches may hold now: what is planned, and what is spare on the tightest card. States get half of that."""
    planned, tokens, sequences = planned_capacity(plan), [], []
    for share in (share for share in plan.shares if share.kv_cache):
        per_token, device = (share.kv_cache - share.states) // planned.tokens, devices[share.card.gpu]
        if device.type == "cuda":
            free = usable(free_without_us(device), settings)
            free = min(free, allowance.get(share.card.gpu, free))
            spare = (free - share.reserve - share.planned) * SPARE_ON_A_CARD
        else:
            free = psutil.virtual_memory().available + held.tokens * per_token + held.sequences * share.states
            spare = (free - share.reserve - share.kv_cache - share.working) * SPARE_ON_THE_HOST
        spare = max(0, int(spare)) // (2 if per_token and share.states else 1)
        tokens += [int(spare // per_token)] if per_token else []
        sequences += [int(spare // share.states)] if share.states else []
    return Capacity(planned.tokens + min(tokens, default=0), planned.sequences + min(sequences, default=0))
