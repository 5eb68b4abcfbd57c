"""What the cards hold now, and what to say when one runs out."""

import re
from dataclasses import replace

import torch

from ..errors import UserError
from ..hardware.cards import Card, Place, Usage, label
from ..placement.plan import Plan
from ..utils.units import format_size

Devices = dict[Place, torch.device]
# How the cards' libraries begin their errors. Further on, such words may be a file's name.
CARD_ERROR = re.compile(r"(CUDA (driver )?error|cuDNN error|Triton Error \[CUDA\]):|CU(BLAS|DNN)_STATUS_")


def usage(cards: list[Card], devices: Devices) -> list[Usage]:
    """Measures each card's memory. It raises after a CUDA fault, which is how one shows while nothing runs."""
    found = []
    for card in cards:
        if (device := devices[card.gpu]).type == "cuda":
            sizes = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
            found.append(Usage(replace(card, free=free_without_us(device)), *sizes))
    return found


def free_without_us(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def tokens_that_fit(plan: Plan, devices: Devices) -> int:
    """Counts the tokens of KV cache that fit in what is free now, beside half of the planned working memory."""
    tokens = plan.shape.context
    for share in plan.shares:
        if share.kv_cache > share.states and share.card.gpu != "cpu":
            room = torch.cuda.mem_get_info(devices[share.card.gpu])[0] - (share.working - share.set_aside) // 2
            tokens = min(tokens, (room - share.states) * plan.shape.context // (share.kv_cache - share.states))
    return max(tokens, 0)


def out_of_memory(error: BaseException, devices: Devices) -> UserError:
    """PyTorch numbers the cards as this process sees them; users know them as nvidia-smi does."""
    named = re.search(r"GPU (\d+)", str(error))
    cards = {device.index: place for place, device in devices.items() if device.type == "cuda"}
    index = int(named[1]) if named else next(iter(cards))
    return UserError(
        "{card} ran out of memory, with {free} free. Another program has probably taken some: try again later[, or "
        "load with a lower {@context} or a higher {@reserve}].",
        "unavailable",
        card=label(cards[index]),
        free=format_size(torch.cuda.mem_get_info(index)[0]),
    )


def is_fault(error: BaseException) -> bool:
    """Whether the CUDA context is ruined, so that only a new process can go on."""
    if isinstance(error, torch.AcceleratorError):
        return True
    return isinstance(error, RuntimeError) and bool(CARD_ERROR.match(str(error)))
