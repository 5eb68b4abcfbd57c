"""From settings and cards to a plan: finds the model, measures it, and asks the planner."""

import functools
import threading
from dataclasses import replace

from .checkpoints.checkpoint import KERNEL_PACKAGES, UNPACKED_METHODS, Checkpoint
from .checkpoints.compressed import check_unpackable
from .errors import UserError
from .families import family_of
from .families.base import Family
from .families.footprint import measure
from .families.stock import stock_map
from .hardware.cards import Card
from .hardware.host import host_card
from .hardware.precision import choose_attention, choose_dtype
from .placement.footprint import Footprint
from .placement.manual import read_map
from .placement.plan import DeviceMap, Plan
from .placement.planner import plan_for_engine, usable
from .placement.vllm import plan_for_vllm
from .settings import Quantize, Settings
from .utils.i18n import Text

LARGE, SMALL = "Qwen/Qwen2-VL-7B-Instruct", "Qwen/Qwen2-VL-2B-Instruct"
FOR_CPU = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
_one_at_a_time = threading.Lock()  # building an empty model changes state that transformers shares between threads


def make_plan(settings: Settings, cards: list[Card], to_load: bool = False) -> tuple[Family, Plan]:
    find = functools.partial(Checkpoint.find if to_load else Checkpoint.outline, model_dir=settings.model_dir)

    def plan_for(model: str) -> tuple[Family, Plan]:
        checkpoint = find(model, settings.revision, settings.base_model)
        family = family_of(checkpoint, find(settings.language_model) if settings.language_model else None)
        with _one_at_a_time:
            return family, _plan_model(family, settings, cards)

    cards = [replace(card, free=usable(card.free, settings)) for card in cards]
    if settings.model:
        return plan_for(settings.model)
    if cards[0].gpu == "cpu":
        return plan_for(FOR_CPU)
    family, plan = plan_for(LARGE)
    if not plan.fits or (plan.quantize == "4bit" and settings.quantize == "auto"):
        family, plan = plan_for(SMALL)
        plan.notes.insert(0, Text("Qwen2-VL-7B does not fit unquantized or in 8-bit, so the 2B is chosen."))
    return family, plan


def _plan_model(family: Family, settings: Settings, cards: list[Card]) -> Plan:
    dtype, notes = choose_dtype(settings, cards, family.text_checkpoint.quantized_by)
    notes += _packing_notes(family.text_checkpoint, settings)
    notes += _origin_notes(family, settings)
    footprint = measure(family, dtype, as_stored=settings.backend == "vllm")
    if footprint.has_experts and footprint.quantized_by in ("gptq", "awq") and settings.backend != "vllm":
        raise UserError(
            "The experts of {name} are quantized with {method}, which transformers cannot run. Use --backend vllm.",
            name=family.name,
            method=footprint.quantized_by,
        )
    if settings.backend == "vllm":
        plan: Plan = plan_for_vllm(footprint, cards, settings)
    else:
        plan = plan_for_engine(footprint, cards, host_card(), settings, _maps(family, footprint, settings, cards))
        if family.batched:
            plan.attention, attention_notes = choose_attention(settings, cards, dtype, family.supports_flash)
            notes += attention_notes
    plan.model, plan.notes = family.checkpoint.source, [*family.notes, *plan.notes, *notes]
    plan.revision = family.checkpoint.commit
    plan.architecture = str(family.checkpoint.config.get("model_type", ""))
    try:
        family.check_loadable()
    except UserError as hindrance:
        plan.notes.append(hindrance.text)
    return plan


def _maps(family: Family, footprint: Footprint, settings: Settings, cards: list[Card]) -> dict[Quantize, DeviceMap]:
    """The user's map or stock's, for each quantization, where the placement asks for one."""
    if settings.placement == "manual":
        return dict.fromkeys(footprint.quantizations, read_map(settings.device_map or ""))
    if settings.placement == "accelerate" and cards[0].gpu != "cpu":
        return {one: stock_map(family, footprint.at(one), cards, one != "none") for one in footprint.quantizations}
    return {}


def _origin_notes(family: Family, settings: Settings) -> list[str]:
    """Says which commit and which base the weights come from, and refuses what would else be ignored."""
    checkpoint, notes = family.checkpoint, list[str]()
    if family.language_model and family.language_model.adapter_config is not None:
        raise UserError(
            "{name} is an adapter, and --language-model needs a whole model.", name=family.language_model.name
        )
    if checkpoint.base and settings.backend == "vllm":
        raise UserError(
            "--backend vllm takes neither an adapter nor --base-model, so it cannot run {name}. "
            "Use --backend local, or save it as a whole model with its processor.",
            name=checkpoint.name,
        )
    if settings.revision:
        notes.append(
            Text("Revision {revision} is commit {commit}.", revision=settings.revision, commit=checkpoint.commit)
        )
    if loras := family.adapter.loras:
        notes.append(
            Text("This is a LoRA adapter for {count} layers of {base}.", count=len(loras), base=checkpoint.whole.name)
        )
    return notes


def _packing_notes(checkpoint: Checkpoint, settings: Settings) -> list[str]:
    name, method = checkpoint.name, checkpoint.stored_as
    if not method:
        return []
    if method not in (methods := [*KERNEL_PACKAGES, *UNPACKED_METHODS]):
        raise UserError(
            "{name} is quantized with {method}, and only these can be planned: {methods}. "
            "Serve it with another engine, and name that with --backend URL.",
            name=name,
            method=method,
            methods=", ".join(methods),
        )
    if checkpoint.is_unpacked_at_load and settings.backend != "vllm":
        check_unpackable(checkpoint)
        return [
            Text(
                "The checkpoint is quantized ({method}), but is unpacked as it loads, and is planned as an unquantized "
                "one. --backend vllm keeps it packed.",
                method=method,
            )
        ]
    if settings.quantize not in ("auto", "none"):
        raise UserError("{name} is already quantized ({method}). Leave --quantize at auto.", name=name, method=method)
    return [Text("The checkpoint is already quantized ({method}), and is planned at that size.", method=method)]
