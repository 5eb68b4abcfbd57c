"""Turns pictures and texts into vectors, in a helper process that is given pixels, never a user's file."""

import functools
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from PIL import Image

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.disk import GENERATING
from ..checkpoints.fingerprint import files_fingerprint
from ..conversation import Progress
from ..errors import UserError
from ..hardware import gpus
from ..notes import Text
from ..process import OnReport, SmallModel, lasting_imports, report_to_parent
from ..settings import Settings
from ..utils.units import GIB

if TYPE_CHECKING:  # so that importing the package does not import numpy
    from .vectors import Array

Items = Sequence[str] | Sequence[Image.Image]
ROOM_ON_A_CARD = 3 * GIB  # for the default model in float32, a batch of pictures and a CUDA context
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Embedded:
    vectors: "Array"  # [items, width], each of length 1
    fingerprint: str  # of the model's files
    scale: float  # which makes a logit of the product of two vectors


class Embedder(SmallModel):
    """It runs on the CPU, and has a twin for a card that has room beside the large model."""

    def __init__(self) -> None:
        super().__init__("models.index.embedder", Text("The index model"))
        self.roomy_cards: Callable[[], list[int]] = list  # the roomiest first
        self._twins: dict[int, OnACard] = {}

    def on_a_card(self) -> "Embedder":
        for gpu in self.roomy_cards()[:1]:
            if not self._twins.setdefault(gpu, OnACard(gpu, self)).has_failed:
                return self._twins[gpu]
        return self

    def close(self) -> None:
        super().close()
        for twin in list(self._twins.values()):
            twin.close()

    def keep_loaded(self) -> None:
        """Starts the idle time anew, if the model is loaded."""
        if self._idle:
            self.warm()

    def embed(
        self, items: Items, settings: Settings, user: str, cancelled: threading.Event, report: OnReport
    ) -> Embedded:
        with self.slot.take(cancelled, user=user):
            embedded: Embedded = self.call(
                "embed",
                settings.index_model,
                settings.model_dir,
                settings.kernels == "auto",
                items,
                hang_timeout=settings.hang_timeout,
                cancelled=cancelled,
                on_report=report,
            )
        return embedded


class OnACard(Embedder):
    """Whatever goes wrong on the card, as when another program has filled it, the CPU takes over."""

    def __init__(self, gpu: int, on_the_cpu: Embedder) -> None:
        super().__init__()
        self.env = self.env | gpus.environment([gpu])
        self.has_failed = False
        self._on_the_cpu = on_the_cpu

    def embed(
        self, items: Items, settings: Settings, user: str, cancelled: threading.Event, report: OnReport
    ) -> Embedded:
        try:
            if not self.has_failed:
                return super().embed(items, settings, user, cancelled, report)
        except UserError as error:
            log.warning("The index model goes on on the CPU. %s", error)
            self.has_failed = True
            self._idle_seconds = 0
            self.keep_loaded()  # which now ends its helper, and so frees the card
        return self._on_the_cpu.embed(items, settings, user, cancelled, report)


def embed(name: str, model_dir: str | None, kernels: bool, items: Items) -> Embedded:
    """Runs in the helper. `kernels` says whether the model may take the CPU's fast path."""
    model, processor, fingerprint = _load(name, model_dir, kernels)
    import torch

    with torch.inference_mode():
        if isinstance(items[0], str):
            # SigLIP was trained on lower case, padded to its full length, and reads the last position.
            length = model.config.text_config.max_position_embeddings
            texts = [str(one).lower() for one in items]
            ids = processor.tokenizer(
                texts, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
            )
            output = model.get_text_features(input_ids=ids["input_ids"].to(model.device))
        else:
            pixels = processor.image_processor(list(items), return_tensors="pt")
            output = model.get_image_features(**pixels.to(model.device))
        vectors = torch.nn.functional.normalize(output.pooler_output, dim=-1).cpu().numpy()
        return Embedded(vectors, fingerprint, float(model.logit_scale.exp()))


@functools.lru_cache(1)
@lasting_imports()
def _load(name: str, model_dir: str | None, kernels: bool) -> tuple[Any, Any, str]:
    """Returns the model, its processor and its fingerprint."""
    report_to_parent(Progress("index_model"))  # before the imports, which take seconds
    import torch
    import transformers

    from ..cpu.install import speed_up

    checkpoint = Checkpoint.find(name, model_dir=model_dir)
    if not {"text_config", "vision_config"} <= checkpoint.config.keys() or _can_generate(checkpoint.config):
        raise UserError("{model} is not an image-text embedding model, such as SigLIP[ ({@index_model})].", model=name)
    folder = checkpoint.fetch(lambda progress: report_to_parent(replace(progress, stage="index_model")))
    report_to_parent(Progress("index_model"))
    options = {"trust_remote_code": False, "dtype": "float32", "use_kernels": False}
    model, info = transformers.AutoModel.from_pretrained(folder, output_loading_info=True, **options)
    if info["missing_keys"]:
        raise UserError("{model} lacks some of its weights. Download it again.", model=name)
    processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    if torch.cuda.is_available():
        model.to("cuda")
    elif kernels and hasattr(model, "vision_model"):
        for note in speed_up([model.vision_model], model.dtype):
            log.warning("%s: %s", name, note)
    return model.eval(), processor, files_fingerprint(checkpoint)


def _can_generate(config: dict[str, Any]) -> bool:
    return any(name.endswith(GENERATING) for name in config.get("architectures") or ())
