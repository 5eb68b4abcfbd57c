"""What is done about a model without loading it: getting it onto the disk, and telling what it is."""

from collections.abc import Callable

from ..checkpoints import disk
from ..checkpoints.checkpoint import Checkpoint, fetch_all
from ..checkpoints.fingerprint import files_fingerprint
from ..conversation import Progress
from ..hardware import gpus
from ..hardware.cards import Card
from ..settings import Settings


def fetch_model(
    settings: Settings, cards: Callable[[Settings], list[Card]], report: Callable[[Progress], None]
) -> None:
    """Returns once all the model's files are on this machine, or raises UserError."""
    from ..planning import preview  # late, since importing shardchat must not import numpy

    if not (model := settings.model):
        model = preview(settings, cards(settings)).model
    checkpoint = Checkpoint.find(model, settings.revision, settings.base_model, settings.model_dir)
    named = settings.language_model
    language_model = Checkpoint.find(named, model_dir=settings.model_dir) if named else None
    folders = fetch_all(checkpoint, language_model, report)
    if settings.draft_model and settings.backend == "local":
        folders += fetch_all(Checkpoint.find(settings.draft_model, model_dir=settings.model_dir), None, report)
    for folder in [*folders, *filter(None, [checkpoint.folder])]:
        disk.check_whole(folder)


def planned_fingerprint(settings: Settings) -> str:
    """The fingerprint that a model on this machine would have now, found without loading anything."""
    from ..planning import make_plan

    family, plan = make_plan(settings, gpus.survey(settings), to_load=True)
    plan.files = files_fingerprint(family.checkpoint, family.language_model)
    return plan.fingerprint if plan.fits else ""
