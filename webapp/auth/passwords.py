"""Checks secrets against their hashes off the event loop, and slows those who guess."""

import asyncio
import contextlib
import hmac
import secrets
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from argon2.exceptions import InvalidHashError, VerificationError

from models.errors import UserError
from models.utils.lru import Lru
from webapp.auth.accounts import HASHER

FREE_FAILURES = 5
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 2.0  # seconds between two tries, doubling
FORGET_SECONDS = 600
MOST_WAITING = 4
REMEMBERED = 10_000
Found = TypeVar("Found")


class Verifier:
    """Once a hash's secret is known, a quick keyed digest of it, held only in memory, stands in for the hash."""

    def __init__(self) -> None:
        self._key, self._hashing = secrets.token_bytes(32), ThreadPoolExecutor(1)
        self._right: Lru[bytes] = Lru(REMEMBERED)

    def _digest(self, secret: str) -> bytes:
        return hmac.digest(self._key, secret.encode(), "sha256")

    def is_known(self, hashed: str, secret: str) -> bool:
        """Whether this secret has been found right before. That costs no hashing."""
        return hmac.compare_digest(self._right.get(hashed) or b"", self._digest(secret))

    async def verify(self, hashed: str, secret: str) -> bool:
        def hash_it() -> None:
            with contextlib.suppress(VerificationError, InvalidHashError):
                if self._right.get(hashed) is None and HASHER.verify(hashed, secret):
                    self._right.put(hashed, self._digest(secret))

        if self._right.get(hashed) is None:
            await asyncio.wrap_future(self._hashing.submit(hash_it))
        return self.is_known(hashed, secret)


@dataclass
class Tries:
    failures: int = 0
    failed_at: float = 0.0
    waiting: int = 0
    one_at_a_time: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def pause(self) -> float:
        """How much longer the next try must wait."""
        if self.failures < FREE_FAILURES:
            return 0.0
        seconds = min(LONGEST_PAUSE, FIRST_PAUSE * 2.0 ** min(self.failures - FREE_FAILURES, 10))
        return self.failed_at + seconds - time.monotonic()


class Throttle:
    """Spaces out the tries for a name after a few have failed. A right password waits too, or waiting would tell.

    A browser or an address from which a user has signed in is counted by itself, so strangers cannot hold it up.
    """

    def __init__(self) -> None:
        self._tries: dict[str, Tries] = {}
        self._familiar: Lru[Tries] = Lru(REMEMBERED)

    async def attempt(self, name: str, source: str, check: Callable[[], Awaitable[Found | None]]) -> Found | None:
        """`name` is empty for one that nobody has."""
        familiar = self._familiar.get((name, source))
        tries = familiar or self._tries.setdefault(name, Tries())
        tries.waiting += 1
        try:
            async with tries.one_at_a_time:
                if tries.pause > 0:
                    if tries.waiting > MOST_WAITING:
                        raise UserError(
                            "Too many wrong passwords or keys were tried. Try again in a few seconds.", "busy"
                        )
                    await asyncio.sleep(tries.pause)
                if (found := await check()) is None:
                    is_recent = time.monotonic() - tries.failed_at < FORGET_SECONDS
                    tries.failures, tries.failed_at = tries.failures * is_recent + 1, time.monotonic()
                elif not familiar:
                    self._familiar.put((name, source), Tries())
                return found
        finally:
            tries.waiting -= 1
