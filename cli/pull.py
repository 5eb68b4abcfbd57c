"""`pull`: downloads a model from the hub, or brings it up to date."""

import argparse

from cli.terminal import print_json, progress_bar
from models.checkpoints.checkpoint import pull
from models.conversation import Progress
from models.errors import UserError
from models.notes import Text
from models.settings import Settings
from models.tasks.pace import TaskProgress
from models.utils.units import format_size


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    """A --revision or a --base-model that is configured for another model is not applied to this one."""
    is_configured = settings.model in (None, arguments.name)
    own = {name: value for name, value in dict(settings).items() if is_configured or name in arguments}
    index_model = own.get("index_model") if settings.is_given("index_model") else None
    drafter = settings.draft_model if "draft" in own else None
    with progress_bar() as show:

        def report(step: Progress) -> None:
            show(TaskProgress(Text("Downloading {size}", size=format_size(step.total)), step.done, step.total))

        pulled = pull(arguments.name, own.get("revision"), own.get("base_model"), report)
        for name in filter(None, [own.get("language_model"), own.get("speech_model"), index_model, drafter]):
            pulled += pull(name, None, None, report)
    if not pulled:
        raise UserError(f"{arguments.name} is a folder, so there is nothing to download. Name a hub id: owner/name.")
    if arguments.json:
        print_json({"models": [{"model": c.source, "commit": c.commit, "folder": str(c.snapshot)} for c in pulled]})
    else:
        for checkpoint in pulled:
            print(f"{checkpoint.source} is up to date in {checkpoint.snapshot}")
    return 0
