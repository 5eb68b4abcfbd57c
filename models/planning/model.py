"""A model as planning sees it. Its family, and so torch, is imported only for what has not been measured ahead."""

import functools
import threading
from typing import TYPE_CHECKING

from ..checkpoints.checkpoint import Checkpoint
from ..errors import UserError
from ..hardware.cards import Card
from ..notes import Note
from ..placement.footprint import Footprint
from ..placement.plan import DeviceMap
from ..settings import Dtype
from . import measurements

if TYPE_CHECKING:
    from ..families.base import Family

_one_at_a_time = threading.RLock()  # building an empty model changes state that transformers shares between threads


class Model:
    def __init__(self, checkpoint: Checkpoint, language_model: Checkpoint | None = None, quick: bool = False) -> None:
        """`quick` allows the measurements of listed models, which are not enough to load by or to read a map with."""
        self.checkpoint = checkpoint
        self.language_model = language_model
        self.text_checkpoint = language_model or checkpoint
        self._measured = measurements.measured(checkpoint) if quick and not language_model else {}

    @functools.cached_property
    def family(self) -> "Family":
        from ..families import family_of

        return family_of(self.checkpoint, self.language_model)

    @property
    def limit(self) -> int:
        return next(iter(self._measured.values())).limit if self._measured else self.family.limit

    def footprint(self, dtype: Dtype, kernels: bool, for_vllm: bool) -> Footprint:
        if (dtype, kernels) in self._measured and not for_vllm:
            return self._measured[dtype, kernels]
        from ..families.footprint import measure

        with _one_at_a_time:
            return measure(self.family, dtype, kernels, for_vllm)

    def is_left_to_a_library(self, kernels: bool) -> bool:
        if not self.text_checkpoint.stored_as or (self._measured and kernels):
            return False
        from ..families.storage import is_left_to_a_library

        with _one_at_a_time:
            return is_left_to_a_library(self.family, kernels)

    def stock_map(self, footprint: Footprint, cards: list[Card], quantized: bool) -> DeviceMap:
        from ..families.stock import stock_map

        with _one_at_a_time:
            return stock_map(self.family, footprint, cards, quantized)

    def hindrances(self) -> list[Note]:
        """Says what would keep a model that can be planned from loading."""
        try:
            if not self._measured:
                self.family.check_loadable()
        except UserError as hindrance:
            return [Note(hindrance.text, "hindrance")]
        return []
