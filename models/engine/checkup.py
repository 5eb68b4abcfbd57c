"""The tests behind `doctor`. Each runs in a process of its own, since a broken extension can crash one."""

import importlib
import itertools
import re
from dataclasses import replace
from typing import Any

import torch

from ..errors import InconclusiveError, gist
from ..hardware import toolchain
from ..hardware.survey import count, open_cards
from ..notes import Text
from ..utils.units import MIB
from .kernels import KernelError, on_trial
from .transfer import CPU, Transfers, activate

NO_MEMORY = re.compile(r"out of memory|ALLOC_FAILED|annot allocate memory")


def hardware(gpus: list[int] | None) -> dict[str, Any]:
    cards = [card for card in open_cards(gpus) if card.gpu != "cpu"]
    size = min([MIB, *(card.free // 8 for card in cards)]) or 1
    copies = []
    for (source, one), (target, other) in itertools.permutations(enumerate(cards), 2):
        route = [torch.device("cuda", source), torch.device("cuda", target)]
        copy: dict[str, Any] = {"from": one.gpu, "to": other.gpu}
        copy["peer_access"] = torch.cuda.can_device_access_peer(source, target)
        copy["direct"] = _carries(Transfers(), route, size)
        copies.append((copy, route))
    chain = [torch.device("cuda", index) for index in range(len(cards))]
    chain_works = len(cards) < 3 or _carries(Transfers(), chain, size)
    for copy, route in copies:  # only after every direct copy: one through the host can mask their fault
        copy["through_host"] = _carries(Transfers(through_host=True), route, size)
    if not chain_works or not all(copy["peer_access"] and copy["direct"] for copy, _ in copies):
        cards = [replace(card, has_peers=False) for card in cards]
    return {"cards": cards, "copies": [copy for copy, _ in copies], "chain": chain_works, "cuda": torch.version.cuda}


def _carries(transfers: Transfers, route: list[torch.device], size: int) -> bool:
    try:
        return transfers.carries(route, size)
    except RuntimeError:
        return False


def graphs() -> list[str]:
    """Says for each card why a small CUDA graph cannot be replayed on it, or "" if it can."""
    return [_graph_fault(torch.device("cuda", index)) for index in range(count())]


def _graph_fault(device: torch.device) -> str:
    try:
        activate(device)
        matrix, graph = torch.eye(8, device=device), torch.cuda.CUDAGraph()
        matrix @ matrix  # cuBLAS cannot be set up within a capture
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
            square = matrix @ matrix
        matrix.mul_(3)
        graph.replay()
        return "" if torch.equal(square, matrix @ matrix) else Text("it gave a wrong result")
    except RuntimeError as error:
        return _fault(error)


def kernels(gpus: list[int]) -> list[toolchain.Hindrance | None]:
    """Says for each card what keeps the engine's Triton kernels from running on it."""
    return [_kernel_hindrance(gpu, torch.device("cuda", index)) for index, gpu in enumerate(gpus)]


def _kernel_hindrance(gpu: int, device: torch.device) -> toolchain.Hindrance | None:
    if found := toolchain.hindrance(gpu, torch.cuda.get_device_properties(device).major):
        return found
    try:
        with on_trial():
            from .kernels.trials import try_card

            try_card(device, torch.bfloat16)
    except torch.OutOfMemoryError:  # a full card is a problem of its own
        return None
    except KernelError as error:
        return toolchain.failed_trial(error.args[0])
    return None


def extension(module: str) -> str:
    """Why a compiled package does not work against this torch, or "" if it does. Importing is not proof."""
    device = torch.device("cuda", 0) if count() else CPU
    try:
        package = importlib.import_module(module)
        if module == "bitsandbytes":
            package.functional.int8_vectorwise_quant(torch.ones(8, 8, dtype=torch.float16, device=device))
        elif module == "torchvision":
            package.ops.nms(torch.zeros(1, 4), torch.zeros(1), 0.5)
        elif module == "flash_attn" and device != CPU:
            from .attention import flash_fault

            return flash_fault([torch.device("cuda", index) for index in range(count())], torch.float16)
    except Exception as error:
        return _fault(error)
    return ""


def _fault(error: Exception) -> str:
    """What went wrong in a test. A full card or a full host says nothing about the thing that was tested."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or NO_MEMORY.search(str(error)):
        raise InconclusiveError("{cause}", cause=gist(error))
    return gist(error)
