"""From settings and cards to a plan: finds the model, measures it, and asks the planner."""

import contextlib
import functools
import threading
from dataclasses import replace
from typing import Any

from .checkpoints.catalogue import DRAFTERS
from .checkpoints.checkpoint import KERNEL_PACKAGES, Checkpoint
from .checkpoints.formats import COMPRESSED_METHODS, unknown_variant
from .errors import UserError
from .families import family_of
from .families.base import Family
from .families.footprint import measure
from .families.stock import stock_map
from .families.storage import has_experts, is_left_to_a_library, storage_of
from .families.vocabularies import check_same_tokenizer
from .hardware.cards import Card, hints
from .hardware.host import host_card
from .hardware.precision import choose_attention, choose_dtype
from .notes import Note, Text
from .placement.drafter import LONGEST_CONTEXT, with_drafter
from .placement.footprint import Footprint
from .placement.map_text import read_map
from .placement.plan import DeviceMap, Plan
from .placement.planner import plan_for_engine, usable
from .placement.vllm import plan_for_vllm
from .settings import Quantize, Settings

LARGE, SMALL = "Qwen/Qwen2-VL-7B-Instruct", "Qwen/Qwen2-VL-2B-Instruct"
FOR_CPU = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
_one_at_a_time = threading.Lock()  # building an empty model changes state that transformers shares between threads


def make_plan(settings: Settings, cards: list[Card], to_load: bool = False) -> tuple[Family, Plan]:
    family, plan = _plan_without_drafter(settings, cards, to_load)
    if not plan.fits or settings.draft == "off":
        return family, plan
    if not settings.draft_model:
        plan.notes += _name_a_drafter(plan, settings)
    elif settings.backend == "vllm":
        plan.notes.append(Note("{@draft} names a model, which only {@backend:local} uses.", "draft_unused"))
    elif not family.most_drafted:
        plan.notes.append(
            Note("{model} cannot check drafted tokens, so {@draft} does nothing.", "draft_unused", model=family.name)
        )
    else:
        plan = _add_drafter(family, plan, find_drafter(settings, to_load), settings)
    return family, plan


def find_drafter(settings: Settings, to_load: bool) -> Family:
    find = Checkpoint.find if to_load else Checkpoint.outline
    drafter = family_of(find(settings.draft, model_dir=settings.model_dir))
    if not (drafter.batched and drafter.causal):
        raise UserError("{model} is of a kind that cannot draft.[ Give {@draft} another model.]", model=drafter.name)
    return drafter


def _add_drafter(family: Family, plan: Plan, drafter: Family, settings: Settings) -> Plan:
    """Room is never made by a lower precision, since that would change the answers."""
    check_same_tokenizer(family, drafter)

    def plan_again(cards: list[Card]) -> Plan:
        moved = _plan_model(family, settings.replace(dtype=plan.dtype, quantize=plan.quantize), cards)
        if settings.quantize == "auto" and plan.quantize != "none":
            moved.notes.insert(
                0, Note("Quantized to {quantize}, as it is without a drafter.", "quantized", quantize=plan.quantize)
            )
        return moved

    with _one_at_a_time:
        return with_drafter(plan, functools.partial(_plan_drafter, drafter, plan, settings), plan_again)


def _plan_drafter(drafter: Family, plan: Plan, settings: Settings, card: Card) -> Plan:
    alone = settings.replace(
        context=min(plan.shape.context, drafter.limit, LONGEST_CONTEXT),
        quantize="auto",
        placement="single",
        device_map=None,
        revision=None,
        max_batch=1,
        draft="off",
    )
    return _plan_model(drafter, alone, [card])


def _name_a_drafter(plan: Plan, settings: Settings) -> list[Note]:
    """Names a listed model that would fit in what is left. On a CPU a drafter gains too little to be advised."""
    if not (name := DRAFTERS.get(plan.model)) or plan.on_cpu or not plan.shape.drafts:
        return []
    with contextlib.suppress(UserError), _one_at_a_time:
        drafter = family_of(Checkpoint.outline(name, model_dir=settings.model_dir))
        if with_drafter(plan, functools.partial(_plan_drafter, drafter, plan, settings)).fits:
            return [
                Note(
                    "There is room for a drafter, which speeds up one user's answers[: `{@draft:{name}}`].",
                    "drafter_fits",
                    name=name,
                )
            ]
    return []


def _plan_without_drafter(settings: Settings, cards: list[Card], to_load: bool) -> tuple[Family, Plan]:
    find = functools.partial(Checkpoint.find if to_load else Checkpoint.outline, model_dir=settings.model_dir)

    def plan_for(model: str, settings: Settings = settings) -> tuple[Family, Plan]:
        checkpoint = find(model, settings.revision, settings.base_model)
        family = family_of(checkpoint, find(settings.language_model) if settings.language_model else None)
        with _one_at_a_time:
            plan = _plan_model(family, settings, cards)
        plan.notes += typed_sizes
        return family, plan

    typed_sizes = hints(cards)
    cards = [replace(card, free=usable(card.free, settings)) for card in cards]
    if settings.model:
        return plan_for(settings.model)
    if cards[0].gpu == "cpu":
        return plan_for(FOR_CPU)
    family, plan = plan_for(LARGE)
    is_squeezed = plan.quantize == "4bit" and settings.quantize == "auto"
    if not plan.fits or (is_squeezed and not plan_for(LARGE, settings.replace(quantize="8bit"))[1].fits):
        family, plan = plan_for(SMALL)
        plan.notes.insert(
            0, Note("Qwen2-VL-7B does not fit unquantized or in 8-bit, so the 2B is chosen.", "smaller_model")
        )
    return family, plan


def _plan_model(family: Family, settings: Settings, cards: list[Card]) -> Plan:
    """An old card that gets no layers must not cost the others their precision or their kernels."""

    def abilities(card: Card) -> tuple[bool, bool]:
        return card.native_bfloat16, not card.kernel_fault

    ablest = [card for card in cards if abilities(card) == max(map(abilities, cards))]
    if ablest != cards and settings.backend != "vllm":
        plan = _plan_as_for(ablest, family, settings, cards)
        if plan.fits and set(plan.assignment.values()) <= {card.gpu for card in ablest}:
            return plan
    return _plan_as_for(cards, family, settings, cards)


def _plan_as_for(deciding: list[Card], family: Family, settings: Settings, cards: list[Card]) -> Plan:
    """The `deciding` cards choose the precision, and whether the kernels run."""
    for_vllm, on_cpu = settings.backend == "vllm", cards[0].gpu == "cpu"
    fault = next(filter(None, (card.kernel_fault for card in deciding)), "")
    wants_kernels = settings.kernels == "auto" and not for_vllm
    kernels = wants_kernels and not fault
    _check_quantized(family, settings, kernels)
    is_left_to_others = for_vllm or is_left_to_a_library(family, kernels)
    dtype, notes = choose_dtype(settings, deciding, family.text_checkpoint.stored_as if is_left_to_others else "")
    notes += _origin_notes(family, settings)
    footprint = measure(family, dtype, kernels, for_vllm)
    if settings.draft != "off" and not for_vllm:
        footprint = replace(footprint, drafts=family.most_drafted)
    if for_vllm:
        plan: Plan = plan_for_vllm(footprint, cards, settings)
    else:
        plan = plan_for_engine(footprint, cards, host_card(), settings, _maps(family, footprint, settings, cards))
        if family.batched:
            used = [share.card for share in plan.shares if share.holds and share.card in cards] or cards
            plan.attention, attention_notes = choose_attention(settings, used, dtype, family.supports_flash)
            notes += attention_notes
    notes += _packing_notes(family, plan, for_vllm)
    if wants_kernels and fault and (family.batched or plan.quantize == "8bit" or family.text_checkpoint.stored_as):
        notes.append(_say_no_kernels(fault, on_cpu))
    plan.model, plan.notes = family.checkpoint.source, [*family.notes, *plan.notes, *notes]
    plan.revision = family.checkpoint.commit
    plan.architecture = str(family.checkpoint.config.get("model_type", ""))
    try:
        family.check_loadable()
    except UserError as hindrance:
        plan.notes.append(Note(hindrance.text, "hindrance"))
    return plan


def _say_no_kernels(fault: str, on_cpu: bool) -> Note:
    if on_cpu:
        return Note("Decoding runs without the CPU's kernels, which is slower: {cause}.", "no_kernels", cause=fault)
    return Note(
        "Decoding runs without the Triton kernels, which is slower: {cause}.[ `{@doctor}` names the remedy.]",
        "no_kernels",
        cause=fault,
    )


def _maps(family: Family, footprint: Footprint, settings: Settings, cards: list[Card]) -> dict[Quantize, DeviceMap]:
    """The user's map or stock's, for each quantization, where the placement asks for one."""
    if settings.placement == "manual":
        return dict.fromkeys(footprint.quantizations, read_map(settings.device_map or ""))
    if settings.placement == "accelerate" and cards[0].gpu != "cpu":
        return {one: stock_map(family, footprint.at(one), cards, one != "none") for one in footprint.quantizations}
    return {}


def _origin_notes(family: Family, settings: Settings) -> list[Note]:
    """Says which commit and which base the weights come from, and refuses what would else be ignored."""
    checkpoint, notes = family.checkpoint, list[Note]()
    if family.language_model and family.language_model.adapter_config is not None:
        raise UserError(
            "{name} is an adapter, and {@language_model} needs a whole model.", name=family.language_model.name
        )
    if checkpoint.base and settings.backend == "vllm":
        raise UserError(
            "{@backend:vllm} takes neither an adapter nor {@base_model}, so it cannot run {name}.[ Use "
            "{@backend:local}, or save it as a whole model with its processor.]",
            name=checkpoint.name,
        )
    if settings.revision:
        notes.append(
            Note(
                "Revision {revision} is commit {commit}.",
                "revision",
                "routine",
                revision=settings.revision,
                commit=checkpoint.commit,
            )
        )
    if loras := family.adapter.loras:
        notes.append(
            Note(
                "This is a LoRA adapter for {count} layers of {base}.",
                "adapter",
                "routine",
                count=len(loras),
                base=checkpoint.whole.name,
            )
        )
    return notes


def _check_quantized(family: Family, settings: Settings, kernels: bool) -> None:
    """Refuses a quantized checkpoint that cannot be run, or not as the settings ask."""
    checkpoint = family.text_checkpoint
    if not (method := checkpoint.stored_as):
        return
    values: dict[str, Any] = {"name": checkpoint.name, "method": method}
    if method not in (methods := [*KERNEL_PACKAGES, *COMPRESSED_METHODS]):
        raise UserError(
            "{name} is quantized with {method}, and only these can be planned: {methods}.[ Serve it with another "
            "engine, and name that with {@backend:URL}.]",
            methods=", ".join(methods),
            **values,
        )
    is_local, is_compressed = settings.backend != "vllm", method in COMPRESSED_METHODS
    if settings.quantize not in ("auto", "none") and not (is_local and is_compressed):
        raise UserError("{name} is already quantized ({method}).[ Leave {@quantize} at auto.]", **values)
    if is_local and is_compressed and (variant := unknown_variant(checkpoint.quantization_config)):
        raise UserError(
            "{name} is quantized with {method} ({variant}), which cannot be unpacked here.[ Use {@backend:vllm}.]",
            variant=variant,
            **values,
        )
    if is_local and method != "bitsandbytes" and is_left_to_a_library(family, kernels) and has_experts(family):
        raise UserError(
            "The experts of {name} are quantized with {method}, which transformers cannot run.[ Use {@backend:vllm}.]",
            **values,
        )


def _packing_notes(family: Family, plan: Plan, for_vllm: bool) -> list[Note]:
    """Says whether a quantized checkpoint stays packed, and who reads it."""
    if not (method := family.text_checkpoint.stored_as):
        return []
    packed = Note(
        "The checkpoint is already quantized ({method}), and is planned at that size.",
        "prequantized",
        "routine",
        method=method,
    )
    if for_vllm or method == "bitsandbytes":
        return [packed]
    if is_left_to_a_library(family, plan.kernels):
        variant = unknown_variant(family.text_checkpoint.quantization_config)
        unread = Note(
            "No kernel of ours reads its layout ({variant}), so gptqmodel runs it.", "slow_kernel", variant=variant
        )
        return [packed, unread if variant else Note("gptqmodel runs it, since our kernels cannot.", "slow_kernel")]
    storage = storage_of(family, plan.quantize, plan.kernels)
    if plan.quantize != "none":
        return [
            Note(
                "The checkpoint ({method}) is unpacked as it loads, and rounded a second time.",
                "unpacked",
                method=method,
            )
        ]
    if not storage.formats:
        cause = Text("no kernel reads its layout") if plan.kernels else Text("the kernels do not run")
        return [
            Note(
                "The checkpoint is quantized ({method}), but is unpacked as it loads, since {cause}. It is planned as "
                "an unquantized one.[ {@backend:vllm} keeps it packed.]",
                "unpacked",
                method=method,
                cause=cause,
            )
        ]
    rest = Note(
        "No kernel reads {count} of its matrices, so those are unpacked as they load.",
        "unpacked",
        count=storage.unpacked,
    )
    return [packed, rest] if storage.unpacked else [packed]
