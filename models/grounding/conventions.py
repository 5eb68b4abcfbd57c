"""What a model's coordinates count. The generations of Qwen differ, and nothing in an answer tells them apart."""

import math
import re
from dataclasses import dataclass

SIDE, FEWEST_PIXELS = 28, 56 * 56  # Qwen2.5-VL's processor makes each side a multiple of SIDE


@dataclass(frozen=True)
class Convention:
    name: str
    architectures: str  # a pattern for the config's `model_type`
    served_names: str  # a pattern for a name in lower case, with letters and digits alone
    counts_pixels: bool = False  # of the resized picture. The others count from 0 to 1000 along each side

    def extent(self, width: int, height: int) -> tuple[int, int]:
        """The coordinates of the lower right corner of a picture that the processor got at this size."""
        if not self.counts_pixels:
            return 1000, 1000
        columns, rows = round(width / SIDE), round(height / SIDE)
        if columns * rows * SIDE**2 < FEWEST_PIXELS and (width % SIDE or height % SIDE):
            scale = math.sqrt(FEWEST_PIXELS / (width * height))
            columns, rows = math.ceil(width * scale / SIDE), math.ceil(height * scale / SIDE)
        return columns * SIDE, rows * SIDE


CONVENTIONS = (
    Convention("Qwen2.5-VL", r"qwen2_5_(vl|omni)", r"qwen2p?5(\d+b)?(vl|omni)", counts_pixels=True),
    Convention("Qwen2-VL", r"qwen2_vl", r"qwen2(\d+b)?vl|qvq72b"),
    Convention("Qwen3-VL", r"qwen3_(vl|omni)", r"qwen3(vl|omni)"),
    Convention("Qwen3.5", r"qwen3_5", r"qwen3p?[56](?!b)"),
)


@dataclass(frozen=True)
class ModelIdentity:
    """What a backend knows of its model. The architecture also tells a fine-tune, whatever that is called."""

    architecture: str = ""
    names: tuple[str, ...] = ()  # for another server's model, whose architecture is not known

    @property
    def convention(self) -> Convention | None:
        if self.architecture:
            return next((one for one in CONVENTIONS if re.match(one.architectures, self.architecture)), None)
        parts = [part for name in self.names for part in reversed(name.lower().split("/"))]
        plain = [re.sub(r"[^a-z0-9]", "", part) for part in parts]
        return next((one for name in plain for one in CONVENTIONS if re.search(one.served_names, name)), None)
