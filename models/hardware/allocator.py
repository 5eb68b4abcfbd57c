"""The one way to give PyTorch's cached memory back to the driver."""

import torch


def release_cached_memory() -> None:
    """Waits for every card on which PyTorch holds memory, and then frees what no tensor uses.

    `empty_cache` waits only for the current card. With expandable segments it then unmaps the other cards' memory under
    their queued kernels, which is an illegal memory access (PyTorch issue 196258).
    """
    if not torch.cuda.is_initialized():
        return
    for index in range(torch.cuda.device_count()):
        if torch.cuda.memory_reserved(index):  # waiting for a card that is not in use would open a context on it
            torch.cuda.synchronize(index)
    torch.cuda.empty_cache()
