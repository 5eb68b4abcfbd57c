"""What to run on some cards: the listed models that take video and fit them, by their size and their speed."""

import math
from array import array
from dataclasses import replace
from pathlib import Path

from .checkpoints.catalogue import MODELS
from .checkpoints.checkpoint import Checkpoint
from .conversation import Attachment
from .errors import UserError
from .families import family_of
from .families.base import Family
from .hardware.cards import Card, hints
from .media.fit.budget import FIRST_SHARE, Bounds
from .media.source import Media, Source
from .notes import Note, Text, two_sentences
from .placement.plan import Plan
from .planning import make_plan
from .results import Suggestion, Suggestions
from .settings import Settings

MOST = 8
COMFORTABLE = 30  # tokens a second, at which more speed is no longer worth a smaller model
SLOWNESS = 1.5  # below that, half the speed counts as much as this many halvings of the parameters
HOUR = 3600
# Frames are counted for a video that is longer than any context holds.
LONG_VIDEO = Source(1280, 720, "pyav", array("d", (frame / 2 for frame in range(2 * HOUR))), duration=HOUR)
NOTES = [
    Note(
        "Larger models come first, unless they would write slowly. Quantization costs some quality, and 4-bit more.",
        "suggestions",
    ),
    Note("Frames are about how many the context holds of a long 720p video.", "suggestions"),
]


def merit(parameters: int, tokens_per_second: float | None) -> int:
    """Counts in quarters of a doubling of the parameters, so that models of about one size are equal."""
    slowness = math.log2(COMFORTABLE / min(tokens_per_second or COMFORTABLE, COMFORTABLE))
    return round(4 * (math.log2(parameters) - SLOWNESS * slowness))


def suggest(settings: Settings, cards: list[Card]) -> Suggestions:
    """Each model is planned under the settings, such as a demanded context, except those that name a model."""
    if settings.placement == "manual":
        raise UserError("A device map is for one model, so no others can be suggested with it. Leave it out.")
    settings = settings.replace(revision=None, base_model=None, language_model=None)
    if settings.draft_model:
        settings = settings.replace(draft="auto")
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
            suggestion = Suggestion(
                model=model,
                parameters=parameters,
                dtype=plan.dtype,
                quantize=plan.quantize,
                context=plan.shape.context,
                frames=_frames(family, plan, settings),
                tokens_per_second=plan.tokens_per_second,
            )
            found.append(suggestion)
        else:
            unfit.append((parameters, plan.refusal))
    if not found:
        why = two_sentences(Text("No listed model fits."), min(unfit)[1] if unfit else refusal)
        return Suggestions(suggestions=[], notes=[Note(why, "suggestions")])
    found.reverse()  # of two that are equal, the newer comes first, which is later in the list
    found.sort(key=lambda one: -merit(one.parameters, one.tokens_per_second))
    speed = Note("Tokens a second are an estimate, for one user.", "suggestions")
    if found[0].tokens_per_second is None:
        speed = Note("For speeds, name the cards, as in 2x3090,3060.", "suggestions")
    return Suggestions(suggestions=found[:MOST], notes=[*NOTES, speed, *map(Note.of, hints(cards))])


def _frames(family: Family, plan: Plan, settings: Settings) -> int:
    """Counts frames by the family's own rule, with room for the times that some models write between the frames."""
    media, room = Media(0, Attachment(Path(), ""), "", LONG_VIDEO), int(plan.shape.context * FIRST_SHARE)

    bounds = Bounds(room, plan.shape.picture, settings.max_pixels)
    while True:  # as the fitter narrows in on a view
        view = family.view(media, bounds)
        cost = view.tokens + int(len(view.frames) * family.tokens_between_frames)
        if cost <= room or view.tokens > bounds.tokens:
            return len(view.frames)
        bounds = replace(bounds, tokens=min(view.tokens - 1, view.tokens * room // cost))
