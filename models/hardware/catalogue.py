"""NVIDIA's cards by name, for planning without them. Sizes and bandwidths are those of the published specifications."""

import difflib
import re
import unicodedata
from typing import NamedTuple

from ..errors import UserError
from ..utils.units import GIB

ECC_SHARE = 15 / 16  # of GDDR memory that is left with error correction on, as it is in a data centre


class CardModel(NamedTuple):
    name: str
    gigabytes: int
    bandwidth: float  # GB/s
    is_ampere_or_newer: bool = True
    has_ecc: bool = False

    @property
    def total(self) -> int:
        return int(self.gigabytes * GIB * (ECC_SHARE if self.has_ecc else 1))


CARDS = [
    CardModel("GTX 1080", 8, 320, False),
    CardModel("GTX 1080 Ti", 11, 484, False),
    CardModel("RTX 2060", 6, 336, False),
    CardModel("RTX 2060", 12, 336, False),
    CardModel("RTX 2070", 8, 448, False),
    CardModel("RTX 2080", 8, 448, False),
    CardModel("RTX 2080 Ti", 11, 616, False),
    CardModel("Titan RTX", 24, 672, False),
    CardModel("RTX 3060", 12, 360),
    CardModel("RTX 3060", 8, 240),
    CardModel("RTX 3060 Ti", 8, 448),
    CardModel("RTX 3070", 8, 448),
    CardModel("RTX 3070 Ti", 8, 608),
    CardModel("RTX 3080", 10, 760),
    CardModel("RTX 3080", 12, 912),
    CardModel("RTX 3080 Ti", 12, 912),
    CardModel("RTX 3090", 24, 936),
    CardModel("RTX 3090 Ti", 24, 1008),
    CardModel("RTX 4060", 8, 272),
    CardModel("RTX 4060 Ti", 8, 288),
    CardModel("RTX 4060 Ti", 16, 288),
    CardModel("RTX 4070", 12, 504),
    CardModel("RTX 4070 Super", 12, 504),
    CardModel("RTX 4070 Ti", 12, 504),
    CardModel("RTX 4070 Ti Super", 16, 672),
    CardModel("RTX 4080", 16, 717),
    CardModel("RTX 4080 Super", 16, 736),
    CardModel("RTX 4090", 24, 1008),
    CardModel("RTX 4090 D", 24, 1008),
    CardModel("RTX 5060", 8, 448),
    CardModel("RTX 5060 Ti", 8, 448),
    CardModel("RTX 5060 Ti", 16, 448),
    CardModel("RTX 5070", 12, 672),
    CardModel("RTX 5070 Ti", 16, 896),
    CardModel("RTX 5080", 16, 960),
    CardModel("RTX 5090", 32, 1792),
    CardModel("Quadro RTX 8000", 48, 672, False),
    CardModel("RTX A4000", 16, 448),
    CardModel("RTX A4500", 20, 640),
    CardModel("RTX A5000", 24, 768),
    CardModel("RTX A6000", 48, 768),
    CardModel("RTX 4000 Ada", 20, 360),
    CardModel("RTX 5000 Ada", 32, 576),
    CardModel("RTX 6000 Ada", 48, 960),
    CardModel("RTX PRO 6000", 96, 1792),
    CardModel("P40", 24, 346, False, has_ecc=True),
    CardModel("P100", 16, 732, False),
    CardModel("P100", 12, 549, False),
    CardModel("V100", 16, 900, False),
    CardModel("V100", 32, 900, False),
    CardModel("T4", 16, 320, False, has_ecc=True),
    CardModel("A10", 24, 600, has_ecc=True),
    CardModel("A10G", 24, 600, has_ecc=True),
    CardModel("A30", 24, 933),
    CardModel("A40", 48, 696, has_ecc=True),
    CardModel("A100", 40, 1555),
    CardModel("A100", 80, 2039),
    CardModel("A100 PCIe", 40, 1555),
    CardModel("A100 PCIe", 80, 1935),
    CardModel("A800", 40, 1555),
    CardModel("A800", 80, 2039),
    CardModel("L4", 24, 300, has_ecc=True),
    CardModel("L20", 48, 864, has_ecc=True),
    CardModel("L40", 48, 864, has_ecc=True),
    CardModel("L40S", 48, 864, has_ecc=True),
    CardModel("H20", 96, 4000),
    CardModel("H100", 80, 3350),
    CardModel("H100 PCIe", 80, 2000),
    CardModel("H100 NVL", 94, 3900),
    CardModel("H800", 80, 3350),
    CardModel("H200", 141, 4800),
    CardModel("B200", 180, 8000),
]
USUAL_SIZES = {"RTX 3060": 12}  # its other size is rare, so the name alone means this one
# Only what is known to say nothing about a card is passed over. Any other character makes its name unknown.
FILLER = re.compile(
    r"nvidia|geforce|tesla|quadro|[rg]tx|generation|blackwell|sxm\d?|hbm\d?e?|英伟达|显卡|显存|的|版|[\s_()'\"®-]"
)
SIZE = re.compile(r"(?<![\d.])(\d{1,3})\s*g(?:i?b)?(?![a-z])")


def usually_free(total: int) -> int:
    """Less what the driver keeps, and a CUDA context."""
    return int(total * 0.985 - 0.45 * GIB)


def _key(name: str) -> str:
    return FILLER.sub("", name.lower())


def find(typed: str) -> CardModel:
    """Finds a card as people or nvidia-smi name it: `3090`, `rtx3090`, `4060 Ti 16GB`, `NVIDIA A100-SXM4-80GB`."""
    text, by_key = unicodedata.normalize("NFKC", typed).lower(), dict[str, list[CardModel]]()
    for card in CARDS:
        by_key.setdefault(_key(card.name), []).append(card)
    size = None
    if _key(text) not in by_key and (stated := SIZE.search(text)):  # an A10G is not 10 GB
        size, text = int(stated[1]), text.replace(stated[0], " ", 1)
    if not (sold := by_key.get(_key(text)) or by_key.get(_key(text).replace("pcie", ""))):
        nearest = difflib.get_close_matches(_key(text)[:40], by_key, 3, cutoff=0)
        raise UserError(
            "'{text}' is not a card that ShardChat knows. The nearest names are {names}. "
            "For any other, give what is free on it and its bandwidth in GB/s, as in 23GiB@936.",
            text=typed.strip()[:80],
            names=", ".join(by_key[key][0].name for key in nearest),
        )
    size = size or USUAL_SIZES.get(sold[0].name)
    if len(chosen := [card for card in sold if size in (None, card.gigabytes)]) != 1:
        choices = ", ".join(f"'{card.name} {card.gigabytes}GB'" for card in sold)
        raise UserError("Which {name} is it? Give one of these: {choices}.", name=sold[0].name, choices=choices)
    return chosen[0]
