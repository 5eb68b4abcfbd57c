"""From settings to an engine that is ready to run: plan, load, test the kernels, warm up."""

import gc
import importlib
from collections.abc import Callable
from dataclasses import replace

import torch

from ..checkpoints.checkpoint import fetch_all
from ..conversation import Event, Progress
from ..cpu.install import speed_up
from ..errors import UserError
from ..families.base import Family
from ..families.generic import Generic
from ..families.storage import is_left_to_a_library
from ..families.vocabularies import check_same_tokenizer
from ..hardware.allocator import release_cached_memory
from ..hardware.cards import Card
from ..media.loader import MediaLoader
from ..notes import Note
from ..placement.drafter import DraftedPlan
from ..placement.plan import Plan
from ..planning import find_drafter, make_plan, remarks
from ..settings import Settings
from . import kernels, memory
from .drafts.model import SmallModel
from .engine import Engine
from .fluency import check_fluency
from .generic.engine import GenericEngine
from .generic.proof import prove
from .generic.runner import GenericRunner
from .kernels import KernelError, on_trial
from .loading import loader
from .runner import ModelRunner
from .warmup import warm_up

Report = Callable[[Progress], None]


def start_engine(
    settings: Settings, cards: list[Card], media: MediaLoader, emit: Callable[[int, Event], None], report: Report
) -> Engine | GenericEngine:
    """Plans and loads the model. If the kernels fail it does both again, since that may change the precision."""
    try:
        runner = _make_runner(*_plan(settings, cards, report), settings, cards, report)
    except KernelError as error:
        cards, runner = [replace(card, kernel_fault=error.args[0]) for card in cards], None
    if runner is None:  # outside the handler, whose traceback holds the first model
        gc.collect()
        release_cached_memory()
        runner = _make_runner(*_plan(settings, cards, report), settings, cards, report)
    if isinstance(runner, GenericRunner):
        return GenericEngine(runner, settings, media, emit)
    drafter = _load_drafter(runner, settings, cards, report)
    engine = Engine(runner, settings, media, emit)
    if drafter and engine.drafting:
        engine.drafting.small_model = SmallModel(drafter, runner.plan, media)
    return engine


def _load_drafter(runner: ModelRunner, settings: Settings, cards: list[Card], report: Report) -> ModelRunner | None:
    """A drafter that does not load costs only its drafts."""
    if not isinstance(plan := runner.plan, DraftedPlan):
        return None
    family = find_drafter(settings, to_load=True).family
    try:
        drafter = _make_runner(family, plan.drafter, settings, cards, report)
    except (UserError, KernelError) as error:
        cause = error.text if isinstance(error, UserError) else error.args[0]
        plan.notes.append(
            Note("The drafter did not load, so answers come without it. {cause}", "no_drafter", cause=cause)
        )
    else:
        assert isinstance(drafter, ModelRunner)
        check_same_tokenizer(runner.family, family)
        return drafter
    gc.collect()  # outside the handler, whose traceback holds the model
    release_cached_memory()
    return None


def _make_runner(
    family: Family, plan: Plan, settings: Settings, cards: list[Card], report: Report
) -> ModelRunner | GenericRunner:
    devices = loader.devices_of(cards)
    has_kernels = plan.kernels and (family.batched or plan.quantize == "8bit" or bool(plan.footprint.quantized_by))
    try:
        if has_kernels and not plan.on_cpu:
            _try_cards(plan, [devices[gpu] for gpu in dict.fromkeys(plan.assignment.values()) if gpu != "cpu"], report)
        loaded = loader.load(family, plan, settings, devices, report)
        runner = GenericRunner(loaded, family) if isinstance(family, Generic) else ModelRunner(loaded)
        check_fluency(runner)  # on the plain path, to which the kernels are then held
        if plan.on_cpu and settings.kernels == "auto":
            _speed_up_cpu(loaded)
        if plan.offloaded_bytes and settings.kernels == "auto" and family.layer_style:
            _speed_up_offloaded(loaded)
        if has_kernels:
            _install_kernels(runner, report)
        if isinstance(runner, GenericRunner):
            prove(runner)
        else:
            warm_up(runner, report)
    except torch.OutOfMemoryError as error:
        raise memory.out_of_memory(error, devices) from None
    return runner


def _plan(settings: Settings, cards: list[Card], report: Report) -> tuple[Family, Plan]:
    """It may plan again after the download, since only the files tell what stays packed, and of a draft head."""
    family, plan = make_plan(settings, cards, to_load=True)
    is_packed = family.text_checkpoint.stored_as and not is_left_to_a_library(family, plan.kernels)
    if plan.fits and (is_packed or plan.footprint.draft_head) and not family.weights:
        fetch_all(family.checkpoint, family.language_model, report)
        family, plan = make_plan(settings, cards, to_load=True)
    if not plan.fits:
        raise UserError(plan.refusal)
    if isinstance(plan, DraftedPlan):  # its tokenizer is compared before any weights are downloaded
        drafter = find_drafter(settings, to_load=True).family
        for one in (family, drafter):
            one.text_checkpoint.fetch_files(report)
        check_same_tokenizer(family, drafter)
    return family, plan


def _try_cards(plan: Plan, devices: list[torch.device], report: Report) -> None:
    report(Progress("kernels"))
    with on_trial():
        from .kernels.trials import try_card

        for device in devices:
            try_card(device, getattr(torch, plan.dtype))
    report(Progress("start"))


def _speed_up_cpu(loaded: loader.Loaded) -> None:
    """Only a family's own tower has its weights packed: another model's code may read them directly."""
    family, find = loaded.family, loaded.model.get_submodule
    towers = [part for tower in loaded.towers for part in tower.modules.values() if isinstance(part, torch.nn.Module)]
    decoder = [find(name) for name in family.stacks]
    packable = [find(family.vision_blocks)] if family.batched and family.vision_blocks else []
    loaded.plan.notes += speed_up(towers, getattr(torch, loaded.plan.dtype), decoder, packable)


def _speed_up_offloaded(loaded: loader.Loaded) -> None:
    try:
        with on_trial():
            from .kernels.cpu.install import install_for_offloaded

            install_for_offloaded(loaded)
    except KernelError as error:
        loaded.plan.notes.append(remarks.no_kernels(error.args[0], on_cpu=True))


def _install_kernels(runner: ModelRunner | GenericRunner, report: Report) -> None:
    on_cpu = runner.loaded.plan.on_cpu
    report(Progress("kernels"))
    with on_trial():
        install = importlib.import_module(".cpu.install" if on_cpu else ".install", kernels.__name__).install

        if isinstance(runner, GenericRunner):
            install(runner.loaded, None, report)
        else:
            can_batch = runner.family.causal if on_cpu else runner.can_batch_attention
            runner.batched = install(runner.loaded, runner.layout if can_batch else None, report)
    if not on_cpu:
        gc.collect()
        release_cached_memory()
