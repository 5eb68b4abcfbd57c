"""Gets the next model onto the disk while the present one goes on answering."""

from collections.abc import Callable

from ..checkpoints import disk
from ..checkpoints.checkpoint import Checkpoint, fetch_all
from ..conversation import Progress
from ..hardware.cards import Card
from ..settings import Settings


def fetch_model(
    settings: Settings, cards: Callable[[Settings], list[Card]], report: Callable[[Progress], None]
) -> None:
    """Returns once all the model's files are on this machine, or raises UserError."""
    if not (model := settings.model):
        from ..planning import make_plan  # imports torch

        model = make_plan(settings, cards(settings))[1].model
    checkpoint = Checkpoint.find(model, settings.revision, settings.base_model, settings.model_dir)
    named = settings.language_model
    language_model = Checkpoint.find(named, model_dir=settings.model_dir) if named else None
    folders = fetch_all(checkpoint, language_model, report)
    for folder in [*folders, *filter(None, [checkpoint.folder])]:
        disk.check_whole(folder)
