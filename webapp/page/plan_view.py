"""What templates/plan.html needs of a plan: the one in use, its cards' activity, and the command for it."""

import json
import shlex
import statistics
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from models.conversation import Stage
from models.hardware.cards import Card, Place
from models.notes import Text
from models.placement.plan import Plan, Share
from models.serving.manager import Manager
from models.settings import Settings
from webapp.page.html import Templates

SECRET = ("backend_key", "vllm_args")  # vLLM's own flags may hold a key
PLACING = ("gpus", "placement", "attention")
GIVEN = ("max_batch", "max_upload", "max_new_tokens")  # these mean more when they are given, even at their defaults


def command_line(plan: Plan, settings: Settings, saved: Mapping[str, object]) -> str:
    """Gives this plan again. So it spells out what was chosen, and what the `saved` settings would else override."""
    settings = settings.replace(model=plan.model, dtype=plan.dtype, quantize=plan.quantize, context=plan.shape.context)

    def is_needed(name: str) -> bool:
        value = getattr(settings, name)
        if name in SECRET or (name == "device_map" and not value):
            return False
        is_spelled_out = name in PLACING or (name in GIVEN and settings.is_given(name))
        return is_spelled_out or value != Settings.model_fields[name].default or saved.get(name, value) != value

    return shlex.join(["shardchat", *settings.as_flags(filter(is_needed, Settings.model_fields))])


@dataclass(frozen=True)
class Activity:
    """What a card is doing for the requests that are running."""

    work: Text  # by the worker's own account
    percent: int | None  # of the time that the card is busy, where its driver measures that


def activities(plan: Plan, manager: Manager) -> dict[Place, Activity]:
    """Gives the activity of each card that is at work."""
    stages = {answer.stage for answer in manager.admission.running.copy()}
    percents = manager.utilization.percents() if stages else {}
    found = {}
    for share in plan.shares:
        gpu = share.card.gpu
        if work := _work(share, stages):
            found[gpu] = Activity(work, None if gpu == "cpu" or share.card.mig_id else percents.get(gpu))
    return found


def _work(share: Share, stages: Container[Stage | None]) -> Text | None:
    if None in stages and share.layers:
        return Text("Writing")
    if "encode" in stages and (share.has_vision or share.vision_copy):
        return Text("Looking")
    if "prompt" in stages and share.layers:
        return Text("Reading")
    return None


def in_use(view: Templates, managers: Sequence[Manager]) -> str:
    """Draws each loaded model's plan. Several are first drawn together on the cards, each in its colour."""
    drawings, together = [], dict[Place, list[tuple[int, Plan, Share]]]()
    cards: dict[Place, Card] = {}
    for number, manager in enumerate(managers):
        if not (backend := manager.backend) or not (plan := backend.plan):
            drawings.append(view.notes(backend.notes if backend and not number else []))
            continue
        usage = {one.card.gpu: one for one in backend.usage}
        speed = statistics.median(list(backend.speeds) or [0])
        shown = usage, speed, activities(plan, manager), backend.video_wait, number if len(managers) > 1 else None
        drawings.append(view["plan"].drawing(plan, view.t("In use"), *shown))
        for share in (share for share in plan.shares if share.planned):
            together.setdefault(share.card.gpu, []).append((number, plan, share))
            cards[share.card.gpu] = share.card
    if len({number for shares in together.values() for number, _, _ in shares}) > 1:
        drawings.insert(0, view["plan"].together([(cards[gpu], together[gpu]) for gpu in sorted(cards, key=str)]))
    return "".join(drawings)


def glance(view: Templates, manager: Manager) -> str:
    """Draws each card's layers and activity on one line, or nothing where there is no plan."""
    backend = manager.backend
    if not backend or not backend.plan:
        return ""
    return str(view["plan"].layer_strip(backend.plan, activities(backend.plan, manager)))


def exports(view: Templates, plan: Plan, settings: Settings, saved: Mapping[str, object]) -> str:
    commands = [command_line(plan, settings, saved), *plan.public_commands]
    device_map = "" if plan.commands else json.dumps(plan.device_map, indent=1)
    with_map = ""
    if device_map and settings.placement != "manual":
        with_map = command_line(plan, settings.replace(placement="manual", device_map=device_map), saved)
    return str(view["plan"].exports(plan, commands, device_map, with_map, bool(settings.vllm_args)))
