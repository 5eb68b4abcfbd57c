"""From settings and cards to a plan: finds the model, measures it, and asks the planner."""

import functools
from dataclasses import replace

from models.checkpoint import Checkpoint
from models.errors import UserError
from models.families import family_of
from models.families.base import Family
from models.placement import manual
from models.placement.cards import Card, host_card
from models.placement.footprint import measure
from models.placement.plan import Assignment, Plan
from models.placement.planner import LADDER, Planner
from models.placement.precision import choose_attention, choose_dtype
from models.placement.stock import stock_map
from models.settings import Quantize, Settings
from models.units import format_size

LARGE, SMALL = "Qwen/Qwen2-VL-7B-Instruct", "Qwen/Qwen2-VL-2B-Instruct"
FOR_CPU = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def make_plan(settings: Settings, cards: list[Card]) -> tuple[Family, Plan]:
    if settings.max_memory:  # the cap is on what we take, and the reserve is not taken
        cards = [replace(card, free=min(card.free, settings.max_memory + settings.reserve)) for card in cards]
    if settings.model:
        return _plan_model(settings.model, settings, cards)
    if cards[0].gpu == "cpu":
        return _plan_model(FOR_CPU, settings, cards)
    family, plan = _plan_model(LARGE, settings, cards)
    if not plan.fits or (plan.quantize == "4bit" and settings.quantize == "auto"):
        family, plan = _plan_model(SMALL, settings, cards)
        plan.notes.insert(0, "Qwen2-VL-7B does not fit unquantized or in 8-bit, so the 2B is chosen.")
    return family, plan


def _plan_model(model: str, settings: Settings, cards: list[Card]) -> tuple[Family, Plan]:
    language_model = Checkpoint.find(settings.language_model) if settings.language_model else None
    family = family_of(Checkpoint.find(model), language_model)
    dtype, notes = choose_dtype(settings, family, cards)
    attention, attention_notes = choose_attention(settings, family, cards, dtype)
    footprint = functools.cache(functools.partial(measure, family, dtype))
    ladder = LADDER
    if method := family.checkpoint.quantized_by:
        if settings.quantize not in ("auto", "none"):
            raise UserError(f"{family.checkpoint.name} is already quantized ({method}). Leave --quantize at auto.")
        ladder = ("none",)
        notes.append(f"The checkpoint is already quantized ({method}), and is planned at that size.")
    places = [card.gpu for card in cards]

    @functools.cache
    def given(quantize: Quantize) -> tuple[Assignment, list[str]]:
        if settings.placement == "manual":
            written = manual.read_map(settings.device_map or "")
        else:
            written = stock_map(family, footprint(quantize), cards, quantize != "none")
        return manual.correct(written, footprint(quantize), family.renames, places)

    planner = Planner(model, dtype, footprint, cards, settings, ladder=ladder)
    if settings.placement == "manual" or (settings.placement == "accelerate" and places != ["cpu"]):
        first: Quantize = "none" if settings.quantize == "auto" else settings.quantize
        planner = replace(planner, given=given)
        if "cpu" in given(first)[0].values() and places != ["cpu"]:
            if first != "none":
                raise UserError("bitsandbytes cannot split a model between GPUs and the CPU. Use --placement balanced.")
            planner = replace(planner, cards=[*cards, host_card()], ladder=("none",))
    plan = replace(planner, name=family.checkpoint.name).plan()
    if settings.placement == "accelerate" and (spill := _on_host(plan)):
        notes.append(f'Stock device_map="auto" sends {format_size(spill)} of the weights to the CPU.')
    plan.model, plan.attention, plan.notes = model, attention, plan.notes + notes + attention_notes
    return family, plan


def _on_host(plan: Plan) -> int:
    return 0 if plan.on_cpu else sum(share.weights for share in plan.shares if share.card.gpu == "cpu")
