"""What to run on some cards: the largest listed models that take video and fit them."""

import math
from array import array
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from .checkpoints.catalogue import MODELS
from .checkpoints.checkpoint import Checkpoint
from .conversation import Attachment
from .errors import UserError
from .families import family_of
from .families.base import Family
from .hardware.cards import Card
from .media.fit.budget import FIRST_SHARE, Bounds
from .media.source import Media, Source
from .placement.plan import Plan
from .planning import make_plan
from .settings import Dtype, Quantize, Settings
from .utils.i18n import Text, two_sentences

MOST = 8
HOUR = 3600
# Frames are counted for a video that is longer than any context holds.
LONG_VIDEO = Source(1280, 720, "pyav", array("d", (frame / 2 for frame in range(2 * HOUR))), duration=HOUR)
NOTES: list[str] = [
    Text("The largest come first. Quantization costs some quality, and 4-bit more than 8-bit."),
    Text("Frames are about how many the context holds of a long 720p video."),
]


@dataclass(frozen=True)
class Suggestion:
    model: str
    parameters: int
    dtype: Dtype
    quantize: Quantize
    context: int
    frames: int

    @property
    def precision(self) -> str:
        return self.dtype if self.quantize == "none" else self.quantize


@dataclass(frozen=True)
class Suggestions:
    best: list[Suggestion]
    refusal: str = ""  # why there are none

    @property
    def notes(self) -> list[str]:
        return NOTES if self.best else [self.refusal]

    def to_json(self) -> dict[str, Any]:
        return {"suggestions": [*map(asdict, self.best)], "notes": [*map(str, self.notes)]}


def suggest(settings: Settings, cards: list[Card]) -> Suggestions:
    """Each model is planned under the settings, such as a demanded context, except those that name a model."""
    if settings.placement == "manual":
        raise UserError("A device map is for one model, so no others can be suggested with it. Leave it out.")
    settings = settings.replace(revision=None, base_model=None, language_model=None)
    found: list[Suggestion] = []
    unfit: list[tuple[int, str]] = []
    refusal = ""
    for model in MODELS:
        try:
            if family_of(Checkpoint.outline(model)).sees != "everything":
                continue
            family, plan = make_plan(settings.replace(model=model), cards)
        except UserError as error:  # such as 4 bits for a mixture of experts
            refusal = refusal or error.text
            continue
        parameters = sum(weight.numel() for weight in family.skeleton.parameters())
        if plan.fits:
            frames = _frames(family, plan, settings)
            found.append(Suggestion(model, parameters, plan.dtype, plan.quantize, plan.shape.context, frames))
        else:
            unfit.append((parameters, plan.refusal))
    if not found:
        return Suggestions([], two_sentences(Text("No listed model fits."), min(unfit)[1] if unfit else refusal))
    # Of two that are about one size, the newer comes first, which is the later in the list.
    found.sort(key=lambda one: round(4 * math.log2(one.parameters)))
    return Suggestions(found[::-1][:MOST])


def _frames(family: Family, plan: Plan, settings: Settings) -> int:
    """By the family's own rule. The times that some models write between frames are not counted."""
    media = Media(0, Attachment(Path(), ""), "", LONG_VIDEO)
    bounds = Bounds(int(plan.shape.context * FIRST_SHARE), plan.shape.picture, settings.max_pixels)
    return len(family.view(media, bounds).frames)
