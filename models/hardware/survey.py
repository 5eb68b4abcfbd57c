"""Looks at the cards that this process can see."""

import contextlib
import re
import warnings
from dataclasses import replace

import torch

from ..errors import CardMaskError, UserError, gist
from . import catalogue, driver, remedies, toolchain
from . import gpus as selection
from .allocator import release_cached_memory
from .cards import Card

NO_KERNELS = re.compile(r"no kernel image|invalid device function|PTX")


def count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def uuids() -> list[str]:
    if not count():
        _refuse_unseen_cards(None)
    return [f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in range(count())]


def open_cards(gpus: list[int] | None) -> list[Card]:
    """Run a kernel on each card, then see what is left. `gpus` gives the numbers of the cards that are visible."""
    seen = count() if gpus != [] else 0
    if gpus is None and not seen:
        _refuse_unseen_cards(None)
    gpus = list(range(seen)) if gpus is None else gpus
    if seen < len(gpus):
        raise _missing(gpus, seen)
    cards = [_open_card(index, gpus) for index in range(len(gpus))]
    if ids := selection.mig_ids():
        cards = [replace(card, mig_id=mig_id) for card, mig_id in zip(cards, ids, strict=False)]
    return cards or [selection.host_card()]


def _refuse_unseen_cards(gpus: list[int] | None) -> None:
    """Called when torch finds no card, which is an error if the driver has some."""
    if found := driver.find():
        cause = "no CUDA device"
        try:
            torch.cuda.init()
        except (RuntimeError, AssertionError) as error:  # the second is from a torch without CUDA
            cause = gist(error)
        raise remedies.cards_unseen(found, gpus, torch.version.cuda, cause)


def _missing(gpus: list[int], seen: int) -> UserError:
    ids, present = selection.mig_ids(), ",".join(map(str, selection.installed()))
    if not seen and not present:
        _refuse_unseen_cards(None if ids else gpus)
    if ids and seen:
        return CardMaskError(
            "CUDA opens only {seen} of the {count} devices of CUDA_VISIBLE_DEVICES, since it limits the MIG instances "
            "of one process.[ Choose one by its place in that list, as in {@gpus:0}.]",
            seen=seen,
            count=len(gpus),
        )
    if ids:
        return CardMaskError(
            "CUDA does not know {id} of CUDA_VISIBLE_DEVICES. `nvidia-smi -L` lists the ids.", id=ids[0]
        )
    if present:
        return CardMaskError(
            "There is no GPU {gpu}: this machine has {present}.[ Correct {@gpus} or CUDA_VISIBLE_DEVICES.]",
            gpu=gpus[seen],
            present=present,
        )
    return UserError("There is no GPU {gpu}: PyTorch finds no NVIDIA card here.[ Use {@gpus:cpu}.]", gpu=gpus[seen])


def _open_card(index: int, gpus: list[int]) -> Card:
    gpu = gpus[index]
    try:
        _try_kernel(index)
        free, total = torch.cuda.mem_get_info(index)
    except RuntimeError as error:
        if NO_KERNELS.search(str(error)):
            every = {number: torch.cuda.get_device_properties(place) for place, number in enumerate(gpus)}
            capabilities = {number: (one.major, one.minor) for number, one in every.items()}
            raise remedies.no_kernels(gpu, every[gpu].name, capabilities, driver.find(), torch.version.cuda) from None
        raise UserError(  # such as a card so full that not even a context fits
            "GPU {gpu} cannot be opened ({cause}).[ Leave it out of {@gpus}.]", gpu=gpu, cause=gist(error)
        ) from None
    properties = torch.cuda.get_device_properties(index)
    fault = hindrance.cause if (hindrance := toolchain.hindrance(gpu, properties.major)) else ""
    bandwidth = round(2 * properties.memory_clock_rate * properties.memory_bus_width / 8e6, 1)  # two transfers a cycle
    card = Card(gpu, free, total, properties.name, native_bfloat16=properties.major >= 8, kernel_fault=fault)
    teraflops = next((model.teraflops for model in catalogue.sold_as(properties.name)), None)
    capability = 10 * properties.major + properties.minor
    return replace(card, bandwidth=bandwidth or None, teraflops=teraflops, capability=capability)


def _try_kernel(index: int) -> None:
    """A full card is left to the planner. torch's own warning is hidden, since its remedy forgets torchvision."""
    with contextlib.suppress(torch.OutOfMemoryError), warnings.catch_warnings(action="ignore"):
        torch.ones(1, device=torch.device("cuda", index)).add(1).item()
    release_cached_memory()
