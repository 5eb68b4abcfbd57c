"""A card, real or imagined."""

import re
from dataclasses import dataclass
from typing import Literal

from ..errors import UserError
from ..utils.units import parse_size

Place = int | Literal["cpu"]
MOST_CARDS = 64


@dataclass(frozen=True)
class Card:
    gpu: Place  # numbered as nvidia-smi does
    free: int
    total: int
    name: str = ""
    native_bfloat16: bool = True  # Ampere or newer, which is also what flash-attn needs
    has_peers: bool = True  # direct copies to and from the other cards work, or have not been tested
    mig_id: str = ""  # how CUDA_VISIBLE_DEVICES names it, where that has MIG instances; `gpu` is then its place there
    kernel_fault: str = ""  # why the engine's Triton kernels cannot run on it, as far as that is known


@dataclass(frozen=True)
class Usage:
    """A card while a model is loaded on it."""

    card: Card  # whose `free` is what would be free without that model
    ours: int


def label(place: Place) -> str:
    return "CPU" if place == "cpu" else f"GPU {place}"


def imagined(text: str) -> list[Card]:
    """Cards from `4x48GiB` or `24GiB,2x8GiB`: what is free on each."""
    sizes: list[int] = []
    for group in re.split(r"[,，+]", text):
        count, _, size = re.sub(r"[X×*]", "x", group).rpartition("x")
        try:
            sizes += [parse_size(size)] * min(int(count or 1), MOST_CARDS + 1)
        except ValueError:
            raise UserError("'{text}' is not a list of cards such as 4x48GiB or 24GiB,2x8GiB.", text=text) from None
    if not 0 < len(sizes) <= MOST_CARDS:
        raise UserError("Name between 1 and {most} cards.", most=MOST_CARDS)
    return [Card(gpu, size, size) for gpu, size in enumerate(sizes)]
