"""Fair turns at another server, which answers in the order of arrival. Our own engine takes turns by itself."""

import time
from collections import Counter
from collections.abc import Collection

from ..utils.fair_queue import RoundRobin
from .answer import Answer

STUCK_SECONDS = 0.5  # without a first token, after which a request is taken to be in the server's queue


class Admission:
    """What the server's batch cannot hold waits here.

    That batch may be unknown, or too large for the server's KV cache. So if a user is left waiting at the server,
    the requests of busier users that have not begun there are taken back, and sent again once that user's have.
    """

    def __init__(self) -> None:
        self.round_robin = RoundRobin()

    def decide(self, sent: Collection[Answer], waiting: list[Answer], batch: int) -> tuple[list[Answer], list[Answer]]:
        """Which to send, and which to take back. `sent` is in the order of arrival."""
        lengths = Counter(one.queue_key for one in (*sent, *waiting))
        now, unbegun = time.monotonic(), [one for one in sent if not one.has_begun]
        stuck = [one for one in unbegun if one.stage == "prompt" and now - one.stage_since > STUCK_SECONDS]
        shortest = min(((one.queue_key.low_priority, lengths[one.queue_key]) for one in stuck), default=None)
        ranks, firsts, in_the_way = Counter(one.queue_key for one in sent if one.has_begun), set(), set()
        for one in (*unbegun, *waiting):
            if shortest and (one.queue_key.low_priority, ranks[one.queue_key]) >= shortest and one.queue_key in firsts:
                in_the_way.add(one)
            firsts.add(one.queue_key)  # a line's first may be in the middle of a long prompt, and always goes on
            ranks[one.queue_key] += 1
        send = self.round_robin.in_order(one for one in waiting if one not in in_the_way)[: max(0, batch - len(sent))]
        for one in send:
            self.round_robin.count_turn(one.queue_key)
        return send, [one for one in unbegun if one in in_the_way and one.stage == "prompt"]
