"""What templates/plan.html needs of a plan: the one in use, and the command that gives it again."""

import json
import shlex
import statistics
from collections.abc import Mapping

from models.notes import flag
from models.placement.plan import Plan
from models.serving.manager import Manager
from models.settings import Settings
from webapp.page.html import Templates

SECRET = ("backend_key", "vllm_args")  # vLLM's own flags may hold a key
PLACING = ("gpus", "placement", "attention")
GIVEN = ("max_batch", "max_upload", "max_new_tokens")  # these mean more when they are given, even at their defaults


def command_line(plan: Plan, settings: Settings, saved: Mapping[str, object]) -> str:
    """Gives this plan again. So it spells out what was chosen, and what the `saved` settings would else override."""
    words, chosen = ["shardchat"], {"dtype": plan.dtype, "quantize": plan.quantize, "context": plan.shape.context}
    settings = settings.replace(model=plan.model, **chosen)
    for name, field in Settings.model_fields.items():
        value = getattr(settings, name)
        is_needed = name in PLACING or saved.get(name, value) != value or (name in GIVEN and settings.is_given(name))
        if (value == field.default and not is_needed) or name in SECRET or (name == "device_map" and not value):
            continue
        if field.title == "SIZE":
            value = f"{value >> 20}MiB" if value % 2**20 == 0 else f"{value}B"
        text = "device_map.json" if name == "device_map" else "" if value is None else str(value)
        words += (
            [flag(name)] if value is True else [f"{flag(name)}={text}"] if text.startswith("-") else [flag(name), text]
        )
    return shlex.join(words)


def in_use(view: Templates, manager: Manager) -> str:
    backend = manager.backend
    if backend and backend.plan:
        usage, speeds = {one.card.gpu: one for one in backend.usage}, list(backend.speeds)
        return str(view["plan"].drawing(backend.plan, view.t("In use"), usage, speeds and statistics.median(speeds)))
    return view.notes(backend.notes if backend else [])


def exports(view: Templates, plan: Plan, settings: Settings, saved: Mapping[str, object]) -> str:
    commands = [command_line(plan, settings, saved), *plan.public_commands]
    device_map = "" if plan.commands else json.dumps(plan.device_map, indent=1)
    return str(view["plan"].exports(plan, commands, device_map, bool(settings.vllm_args)))
