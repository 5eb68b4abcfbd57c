"""Owns the process that turns pictures and texts into vectors."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from PIL import Image

from ..notes import Text
from ..settings import Settings
from ..side_process import Report, SideProcess

if TYPE_CHECKING:  # so that importing the package does not import numpy
    from .vectors import Array


@dataclass(frozen=True)
class Job:
    model: str
    model_dir: str | None
    items: Sequence[str] | Sequence[Image.Image]
    kernels: bool = True  # whether the model may take the CPU's fast path


@dataclass(frozen=True)
class Embedded:
    vectors: "Array"  # [items, width], each of length 1
    fingerprint: str  # of the model's files
    scale: float  # which makes a logit of the product of two vectors


class Embedder(SideProcess):
    def __init__(self) -> None:
        super().__init__("models.index.worker", Text("The index model"))

    def embed(
        self,
        items: Sequence[str] | Sequence[Image.Image],
        settings: Settings,
        user: str,
        cancelled: threading.Event,
        report: Report,
    ) -> Embedded:
        with self.slot.take(cancelled, user=user):
            job = Job(settings.index_model, settings.model_dir, items, settings.kernels == "auto")
            embedded: Embedded = self.call(job, settings.hang_timeout, cancelled, report)
        return embedded
