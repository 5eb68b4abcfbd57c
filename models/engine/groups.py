"""Decides into how many groups the decoding requests are split. It is arithmetic, and knows nothing of CUDA.

Each group is a batch, and the cards work on different groups at once. But every group reads all the weights and costs
the host a step's launches, so a split pays only where the rows themselves take much of a step's time.
"""

from dataclasses import dataclass

from ..placement.plan import Plan
from ..placement.speed import seconds_by_card

# Both are shares of the time that a step takes for one row with an empty cache.
ROW_COST = 0.042  # on an H100, the 7B's step takes 8.2 ms for one row and 18.4 ms for 32
GROUP_COST = 0.1  # the least that one more group must save


@dataclass(frozen=True)
class Pipeline:
    shares: tuple[float, ...]  # of a step's time, for each card that has some of it
    token_cost: float  # of reading one cached token's keys and values, against reading the weights

    @classmethod
    def of(cls, plan: Plan) -> "Pipeline":
        if "cpu" in plan.assignment.values():  # the host cannot run ahead of its own work
            return cls((1.0,), 0.0)
        seconds, parts = list(seconds_by_card(plan).values()), plan.footprint.parts
        token_cost = sum(part.kv_per_token for part in parts) / sum(part.token.bytes for part in parts)
        return cls(tuple(one / sum(seconds) for one in seconds), token_cost)

    def groups(self, rows: int, cached_tokens: int) -> int:
        """The number that gives each of the rows its next token soonest."""
        of_the_rows = rows * ROW_COST + cached_tokens * self.token_cost

        def cost(groups: int) -> float:
            """A group waits for the slowest card once there are more groups than that card leaves time for."""
            return (1 + of_the_rows / groups) * max(1, groups * max(self.shares)) + GROUP_COST * (groups - 1)

        return min(range(1, max(1, min(rows, len(self.shares))) + 1), key=cost)
