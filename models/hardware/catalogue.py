"""NVIDIA's cards by name, for planning without them. The figures are those of the published specifications."""

import difflib
import functools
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
    teraflops: float  # of dense products in 16 bits with sums in 32, or in 32 bits where there are no tensor cores
    capability: int  # 86 for compute capability 8.6
    has_ecc: bool = False

    @property
    def total(self) -> int:
        return int(self.gigabytes * GIB * (ECC_SHARE if self.has_ecc else 1))


CARDS = [
    CardModel("GTX 1080", 8, 320, 9, 61),
    CardModel("GTX 1080 Ti", 11, 484, 11, 61),
    CardModel("RTX 2060", 6, 336, 26, 75),
    CardModel("RTX 2060", 12, 336, 26, 75),
    CardModel("RTX 2070", 8, 448, 30, 75),
    CardModel("RTX 2080", 8, 448, 40, 75),
    CardModel("RTX 2080 Ti", 11, 616, 54, 75),
    CardModel("RTX 2080 Ti", 22, 616, 54, 75),  # refitted with more memory
    CardModel("Titan RTX", 24, 672, 130, 75),
    CardModel("RTX 3060", 12, 360, 25, 86),
    CardModel("RTX 3060", 8, 240, 25, 86),
    CardModel("RTX 3060 Ti", 8, 448, 32, 86),
    CardModel("RTX 3070", 8, 448, 41, 86),
    CardModel("RTX 3070 Ti", 8, 608, 43, 86),
    CardModel("RTX 3080", 10, 760, 60, 86),
    CardModel("RTX 3080", 12, 912, 60, 86),
    CardModel("RTX 3080", 20, 760, 60, 86),  # refitted with more memory
    CardModel("RTX 3080 Ti", 12, 912, 68, 86),
    CardModel("RTX 3090", 24, 936, 71, 86),
    CardModel("RTX 3090 Ti", 24, 1008, 80, 86),
    CardModel("RTX 4060", 8, 272, 30, 89),
    CardModel("RTX 4060 Ti", 8, 288, 44, 89),
    CardModel("RTX 4060 Ti", 16, 288, 44, 89),
    CardModel("RTX 4070", 12, 504, 58, 89),
    CardModel("RTX 4070 Super", 12, 504, 71, 89),
    CardModel("RTX 4070 Ti", 12, 504, 80, 89),
    CardModel("RTX 4070 Ti Super", 16, 672, 88, 89),
    CardModel("RTX 4080", 16, 717, 97, 89),
    CardModel("RTX 4080 Super", 16, 736, 104, 89),
    CardModel("RTX 4090", 24, 1008, 165, 89),
    CardModel("RTX 4090", 48, 1008, 165, 89),  # refitted with more memory
    CardModel("RTX 4090 D", 24, 1008, 147, 89),
    CardModel("RTX 4090 D", 48, 1008, 147, 89),  # refitted with more memory
    CardModel("RTX 5060", 8, 448, 38, 120),
    CardModel("RTX 5060 Ti", 8, 448, 47, 120),
    CardModel("RTX 5060 Ti", 16, 448, 47, 120),
    CardModel("RTX 5070", 12, 672, 62, 120),
    CardModel("RTX 5070 Ti", 16, 896, 88, 120),
    CardModel("RTX 5080", 16, 960, 113, 120),
    CardModel("RTX 5090", 32, 1792, 210, 120),
    CardModel("Quadro RTX 8000", 48, 672, 130, 75),
    CardModel("RTX A4000", 16, 448, 77, 86),
    CardModel("RTX A4500", 20, 640, 95, 86),
    CardModel("RTX A5000", 24, 768, 111, 86),
    CardModel("RTX A6000", 48, 768, 155, 86),
    CardModel("RTX 4000 Ada", 20, 360, 107, 89),
    CardModel("RTX 5000 Ada", 32, 576, 261, 89),
    CardModel("RTX 6000 Ada", 48, 960, 364, 89),
    CardModel("RTX PRO 6000", 96, 1792, 504, 120),
    CardModel("P40", 24, 346, 12, 61, has_ecc=True),
    CardModel("P100", 16, 732, 19, 60),
    CardModel("P100", 12, 549, 19, 60),
    CardModel("V100", 16, 900, 112, 70),
    CardModel("V100", 32, 900, 112, 70),
    CardModel("T4", 16, 320, 65, 75, has_ecc=True),
    CardModel("A10", 24, 600, 125, 86, has_ecc=True),
    CardModel("A10G", 24, 600, 70, 86, has_ecc=True),
    CardModel("A30", 24, 933, 165, 80),
    CardModel("A40", 48, 696, 150, 86, has_ecc=True),
    CardModel("A100", 40, 1555, 312, 80),
    CardModel("A100", 80, 2039, 312, 80),
    CardModel("A100 PCIe", 40, 1555, 312, 80),
    CardModel("A100 PCIe", 80, 1935, 312, 80),
    CardModel("A800", 40, 1555, 312, 80),
    CardModel("A800", 80, 2039, 312, 80),
    CardModel("L4", 24, 300, 121, 89, has_ecc=True),
    CardModel("L20", 48, 864, 120, 89, has_ecc=True),
    CardModel("L40", 48, 864, 181, 89, has_ecc=True),
    CardModel("L40S", 48, 864, 362, 89, has_ecc=True),
    CardModel("H20", 96, 4000, 148, 90),
    CardModel("H100", 80, 3350, 989, 90),
    CardModel("H100 PCIe", 80, 2000, 756, 90),
    CardModel("H100 NVL", 94, 3900, 835, 90),
    CardModel("H800", 80, 3350, 989, 90),
    CardModel("H200", 141, 4800, 989, 90),
    CardModel("B200", 180, 8000, 2250, 100),
]
# The other size of these cards is rare, so the name alone means this one.
USUAL_SIZES = {"RTX 2080 Ti": 11, "RTX 3060": 12, "RTX 4090": 24, "RTX 4090 D": 24}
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


@functools.cache
def _by_key() -> dict[str, list[CardModel]]:
    by_key: dict[str, list[CardModel]] = {}
    for card in CARDS:
        by_key.setdefault(_key(card.name), []).append(card)
    return by_key


def _read_name(typed: str) -> tuple[str, int | None]:
    """Gives a name's key, and the gigabytes that it states."""
    text = unicodedata.normalize("NFKC", typed).lower()
    if _key(text) not in _by_key() and (sizes := list(SIZE.finditer(text))):  # an A10G is not 10 GB
        stated = sizes[-1]
        return _key(f"{text[: stated.start()]} {text[stated.end() :]}"), int(stated[1])
    return _key(text), None


def sold_as(typed: str) -> list[CardModel]:
    """Gives the cards of every size that have a name, or none if it is unknown."""
    key, _ = _read_name(typed)
    return _by_key().get(key) or _by_key().get(key.replace("pcie", ""), [])


def find(typed: str) -> CardModel:
    """Finds a card as people or nvidia-smi name it: `3090`, `rtx3090`, `4060 Ti 16GB`, `NVIDIA A100-SXM4-80GB`."""
    key, size = _read_name(typed)
    if not (sold := sold_as(typed)):
        nearest = difflib.get_close_matches(key[:40], _by_key(), 3, cutoff=0)
        raise UserError(
            "'{text}' is not a card that ShardChat knows. The nearest names are {names}. "
            "For any other, give what is free on it and its bandwidth in GB/s, as in 23GiB@936. "
            "Put commas between cards, as in 2x3090,3060.",
            text=typed.strip()[:80],
            names=", ".join(_by_key()[other][0].name for other in nearest),
        )
    size = size or USUAL_SIZES.get(sold[0].name)
    if len(chosen := [card for card in sold if size in (None, card.gigabytes)]) != 1:
        choices = ", ".join(f"'{card.name} {card.gigabytes}GB'" for card in sold)
        raise UserError("Which {name} is it? Give one of these: {choices}.", name=sold[0].name, choices=choices)
    return chosen[0]
