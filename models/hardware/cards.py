"""A card, real or imagined."""

import contextlib
import re
import unicodedata
from dataclasses import dataclass, replace
from typing import Literal

from ..errors import UserError
from ..notes import Note, Text
from ..utils.units import GIB, format_size, parse_size
from . import catalogue

Place = int | Literal["cpu"]
MOST_CARDS = 64
AMPERE = 80  # its compute capability
ALIKE = 0.9  # a card with this share of another's bandwidth counts as being as fast
LONGEST_LIST = 2000  # characters
NUMERALS = "一二三四五六七八九"
COUNTS = (
    {numeral: value for value, numeral in enumerate(NUMERALS, 1)}
    | {"single": 1, "dual": 2, "triple": 3, "quad": 4}
    | {"单": 1, "两": 2, "兩": 2, "双": 2, "雙": 2}
)
IN_WORDS = rf"[{NUMERALS}]?十[{NUMERALS}]?|(?!quadro)(?:{'|'.join(COUNTS)})"
MEASURE_WORD = "(?:[张張块塊个個片路]卡?|卡)"
UNIT = r"[kmgt]?i?b\b|[gmt]\b"
SEPARATOR = re.compile(r"[,;+&、和与加\n]|\band\b")
LONGEST_GROUP = 10  # words
GROUP = re.compile(
    rf"(?:(?P<count>\d{{1,3}}(?=\s*(?:[x×*]|{MEASURE_WORD})|\s+(?!{UNIT}|@))|{IN_WORDS})\s*(?:[x×*]|{MEASURE_WORD})?\s*)?"
    r"(?P<card>[^@*×]*?)"
    rf"(?:\s*(?<![rg]t)[x×*]\s*(?P<times>\d{{1,2}}){MEASURE_WORD}?"
    rf"|\s*(?P<pieces>(?<![a-z\d])\d{{1,2}}|{IN_WORDS})\s*{MEASURE_WORD})?"
    r"(?:\s*@\s*(?P<bandwidth>\d{1,6}(?:\.\d+)?)\s*(?:gb/?s)?)?",
    re.IGNORECASE,
)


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
    bandwidth: float | None = None  # of its memory in GB/s, if that is known
    teraflops: float | None = None  # of its products in 16 bits, likewise
    capability: int = 0  # 86 for compute capability 8.6, likewise


@dataclass(frozen=True)
class Usage:
    """A card while a model is loaded on it."""

    card: Card  # whose `free` is what would be free without that model
    ours: int
    held: int = 0  # by its allocator, which keeps more than its tensors take


def label(place: Place) -> str:
    return "CPU" if place == "cpu" else f"GPU {place}"


def relative_speeds(cards: list[Card]) -> dict[Place, float]:
    """Each card's bandwidth against the fastest's. Cards that are about as fast as one another get the same figure.

    A card whose speed is not known counts as one of the fastest.
    """
    leaders: list[float] = []
    for bandwidth in sorted((card.bandwidth for card in cards if card.bandwidth), reverse=True):
        if not leaders or bandwidth < ALIKE * leaders[-1]:
            leaders.append(bandwidth)
    return {
        card.gpu: min(one for one in leaders if one >= card.bandwidth) / leaders[0] if card.bandwidth else 1.0
        for card in cards
    }


def fastest(cards: list[Card]) -> list[Card]:
    speeds = relative_speeds(cards)
    return [card for card in cards if speeds[card.gpu] == 1]


def roomiest(cards: list[Card], count: int) -> list[Card]:
    """The `count` cards with the most free memory, in the order given."""
    chosen = sorted(cards, key=lambda card: -card.free)[:count]
    return [card for card in cards if card in chosen]


def imagined(text: str) -> list[Card]:
    """Cards by name, `2x3090,3060`, or by what is free on each, `4x48GiB`, which may have a bandwidth: `23GiB@936`."""
    unreadable = UserError("'{text}' is not a list of cards such as 2x3090,3060 or 24GiB,2x8GiB.", text=text[:80])
    if len(text) > LONGEST_LIST:
        raise unreadable
    cards: list[Card] = []
    for typed in SEPARATOR.split(unicodedata.normalize("NFKC", text)):
        cards += _parted_by_spaces(typed.split(), unreadable) or _group(typed.strip(), unreadable)
    if not 0 < len(cards) <= MOST_CARDS:
        raise UserError("Name between 1 and {most} cards.", most=MOST_CARDS)
    return [replace(card, gpu=gpu) for gpu, card in enumerate(cards)]


def _group(typed: str, unreadable: UserError) -> list[Card]:
    """Reads one kind of card, with its count."""
    group = GROUP.fullmatch(typed)
    if not group or not re.search(r"\d|titan", group["card"].lower()):
        raise unreadable
    counts = [_count(count) for count in group.group("count", "times", "pieces") if count] or [1]
    if len(counts) > 1:
        raise unreadable
    card = _imagined_card(group["card"])
    if group["bandwidth"]:
        if not (bandwidth := float(group["bandwidth"])):
            raise UserError("A card's bandwidth is in GB/s, and above 0, as in 23GiB@936.")
        card = replace(card, bandwidth=bandwidth)
    return [card] * min(counts[0], MOST_CARDS + 1)


def _parted_by_spaces(words: list[str], unreadable: UserError) -> list[Card]:
    """Reads words as one group after another, each as long as can be. Gives none unless every word has its place.

    Names and bare sizes do not mix here, since the 12GB of `3090 12GB` is no second card.
    """
    cards: list[Card] = []
    while words:
        for end in range(min(len(words), LONGEST_GROUP), 0, -1):
            with contextlib.suppress(UserError):
                cards += _group(" ".join(words[:end]), unreadable)
                words = words[end:]
                break
        else:
            return []
    return cards if len({bool(card.name) for card in cards}) == 1 else []


def _count(text: str) -> int:
    """The number that digits or a word stand for: `2`, `dual`, `双`, `十六`."""
    if "十" in text:
        tens, ones = text.split("十")
        return 10 * COUNTS.get(tens, 1) + COUNTS.get(ones, 0)
    return COUNTS.get(text.casefold()) or int(text)


def _imagined_card(text: str) -> Card:
    try:
        return Card(0, size := parse_size(text), size)
    except ValueError:
        model = catalogue.find(text)
    is_new = model.capability >= AMPERE
    return Card(
        0,
        catalogue.usually_free(model.total),
        model.total,
        model.name,
        native_bfloat16=is_new,
        kernel_fault="" if is_new else Text("the {name} is older than Ampere", name=model.name),
        bandwidth=model.bandwidth,
        teraflops=model.teraflops,
        capability=model.capability,
    )


def hints(cards: list[Card]) -> list[Note]:
    """Warns of imagined cards that were given by the size on their box, in place of what is free."""
    on_a_box = {card.gigabytes * GIB for card in catalogue.CARDS}
    sizes = dict.fromkeys(card.free for card in cards if not card.name and card.gpu != "cpu" and card.free in on_a_box)
    return [
        Note(
            "This takes {size} to be free. A card of that size has about {free} free: give that, or the card's name.",
            "card_size",
            size=format_size(size),
            free=format_size(catalogue.usually_free(size)),
        )
        for size in sizes
    ]
