"""The one way to give PyTorch's cached memory back to the driver.

`empty_cache` waits only for the current card. With expandable segments it then unmaps the other cards' memory under
their queued kernels, which is an illegal memory access (PyTorch issue 196258).
"""

import contextlib
from collections.abc import Iterator

import torch


def release_cached_memory() -> None:
    """Waits for the cards, and then frees what no tensor uses."""
    _wait_for_cards()
    torch.cuda.empty_cache()  # noqa: TID251


@contextlib.contextmanager
def guarding_empty_cache() -> Iterator[None]:
    """Within this context, a library's own calls wait for the cards too. accelerate makes some as it loads."""
    unguarded = torch.cuda.empty_cache  # noqa: TID251

    def guarded() -> None:
        _wait_for_cards()
        unguarded()

    torch.cuda.empty_cache = guarded  # noqa: TID251
    try:
        yield
    finally:
        torch.cuda.empty_cache = unguarded  # noqa: TID251


def _wait_for_cards() -> None:
    for index in range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ():
        if torch.cuda.memory_reserved(index):  # waiting for a card that is not in use would open a context on it
            torch.cuda.synchronize(index)
