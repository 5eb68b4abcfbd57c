"""From settings and cards to a plan: finds the model, measures it, and asks the planner."""

import contextlib
import functools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..checkpoints.catalogue import DRAFTERS
from ..checkpoints.checkpoint import Checkpoint
from ..errors import UserError
from ..hardware.cards import Card, hints
from ..hardware.host import Host
from ..hardware.precision import choose_attention, choose_dtype
from ..notes import Note
from ..placement import speed
from ..placement.drafter import LONGEST_CONTEXT, with_drafter
from ..placement.footprint import Footprint
from ..placement.map_text import read_map
from ..placement.plan import DeviceMap, Plan
from ..placement.planner import plan_for_engine, usable
from ..placement.vllm import plan_for_vllm
from ..settings import Quantize, Scenario, Settings
from . import remarks
from .model import Model

if TYPE_CHECKING:
    from ..families.base import Family

LARGE, SMALL = "Qwen/Qwen2-VL-7B-Instruct", "Qwen/Qwen2-VL-2B-Instruct"
FOR_CPU = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
USUAL = Scenario()


def make_plan(settings: Settings, cards: list[Card], to_load: bool = False) -> tuple["Family", Plan]:
    """Plans from the model's own files, for this machine."""
    model, plan = Planning(Host.here(), USUAL.video, to_load).plan(settings, cards)
    return model.family, plan


def preview(settings: Settings, cards: list[Card], scenario: Scenario = USUAL, releases: int = 0) -> Plan:
    """Gives a plan to look at, which for a listed model imports no torch.

    `releases` is the host memory that the model in use would give back.
    """
    host = Host.here(releases) if scenario.host_memory is None else Host.imagined(scenario.host_memory)
    reads_a_map = settings.placement in ("manual", "accelerate")
    return Planning(host, scenario.video, quick=not (reads_a_map or settings.revision)).plan(settings, cards)[1]


def find_drafter(settings: Settings, to_load: bool) -> Model:
    find = Checkpoint.find if to_load else Checkpoint.outline
    drafter = Model(find(settings.draft, model_dir=settings.model_dir))
    if not (drafter.family.batched and drafter.family.causal):
        raise UserError(
            "{model} is of a kind that cannot draft.[ Give {@draft} another model.]", model=drafter.checkpoint.name
        )
    return drafter


@dataclass(frozen=True)
class Planning:
    host: Host
    video_seconds: float
    to_load: bool = False
    quick: bool = False

    def plan(self, settings: Settings, cards: list[Card]) -> tuple[Model, Plan]:
        model, plan = self._without_drafter(settings, cards)
        if not plan.fits or settings.draft == "off" or plan.offloaded_bytes:
            return model, plan
        if not settings.draft_model:
            plan.notes += self._name_a_drafter(plan, settings)
        elif settings.backend == "vllm":
            plan.notes.append(Note("{@draft} names a model, which only {@backend:local} uses.", "draft_unused"))
        elif not model.family.most_drafted:
            name = model.checkpoint.name
            plan.notes.append(
                Note("{model} cannot check drafted tokens, so {@draft} does nothing.", "draft_unused", model=name)
            )
        else:
            plan = self._add_drafter(model, plan, find_drafter(settings, self.to_load), settings)
        return model, plan

    def _add_drafter(self, model: Model, plan: Plan, drafter: Model, settings: Settings) -> Plan:
        """Room is never made by a lower precision, since that would change the answers."""
        from ..families.vocabularies import check_same_tokenizer

        check_same_tokenizer(model.family, drafter.family)

        def plan_again(cards: list[Card]) -> Plan:
            same = settings.replace(dtype=plan.dtype, quantize=plan.quantize, offload="none")
            moved = self._plan_model(model, same, cards)
            if settings.quantize == "auto" and plan.quantize != "none":
                said = Note("Quantized to {quantize}, as it is without a drafter.", "quantized", quantize=plan.quantize)
                moved.notes.insert(0, said)
            return moved

        return with_drafter(plan, functools.partial(self._plan_drafter, drafter, plan, settings), plan_again)

    def _plan_drafter(self, drafter: Model, plan: Plan, settings: Settings, card: Card) -> Plan:
        alone = settings.replace(
            context=min(plan.shape.context, drafter.limit, LONGEST_CONTEXT),
            quantize="auto",
            offload="none",
            placement="single",
            device_map=None,
            revision=None,
            max_batch=1,
            draft="off",
        )
        return self._plan_model(drafter, alone, [card])

    def _name_a_drafter(self, plan: Plan, settings: Settings) -> list[Note]:
        """Names a listed model that would fit in what is left. On a CPU a drafter gains too little to be advised."""
        if not (name := DRAFTERS.get(plan.model)) or plan.on_cpu or not plan.shape.drafts:
            return []
        with contextlib.suppress(UserError):
            drafter = Model(Checkpoint.outline(name, model_dir=settings.model_dir), quick=True)
            if with_drafter(plan, functools.partial(self._plan_drafter, drafter, plan, settings)).fits:
                return [
                    Note(
                        "There is room for a drafter, which speeds up one user's answers[: `{@draft:{name}}`].",
                        "drafter_fits",
                        name=name,
                    )
                ]
        return []

    def _without_drafter(self, settings: Settings, cards: list[Card]) -> tuple[Model, Plan]:
        find = functools.partial(Checkpoint.find if self.to_load else Checkpoint.outline, model_dir=settings.model_dir)

        def plan_for(name: str, settings: Settings = settings) -> tuple[Model, Plan]:
            checkpoint = find(name, settings.revision, settings.base_model)
            model = Model(checkpoint, find(settings.language_model) if settings.language_model else None, self.quick)
            plan = self._plan_model(model, settings, cards)
            plan.notes += typed_sizes
            return model, plan

        typed_sizes = hints(cards)
        cards = [replace(card, free=usable(card.free, settings)) for card in cards]
        if settings.model:
            return plan_for(settings.model)
        if cards[0].gpu == "cpu":
            return plan_for(FOR_CPU)
        model, plan = plan_for(LARGE)
        is_squeezed = plan.quantize == "4bit" and settings.quantize == "auto"
        if not plan.fits or (is_squeezed and not plan_for(LARGE, settings.replace(quantize="8bit"))[1].fits):
            model, plan = plan_for(SMALL)
            plan.notes.insert(
                0, Note("Qwen2-VL-7B does not fit unquantized or in 8-bit, so the 2B is chosen.", "smaller_model")
            )
        return model, plan

    def _plan_model(self, model: Model, settings: Settings, cards: list[Card]) -> Plan:
        """An old card that gets no layers must not cost the others their precision or their kernels."""

        def abilities(card: Card) -> tuple[bool, bool]:
            return card.native_bfloat16, not card.kernel_fault

        ablest = [card for card in cards if abilities(card) == max(map(abilities, cards))]
        if ablest != cards and settings.backend != "vllm":
            plan = self._plan_as_for(ablest, model, settings, cards)
            if plan.fits and set(plan.assignment.values()) <= {card.gpu for card in ablest}:
                return plan
        return self._plan_as_for(cards, model, settings, cards)

    def _plan_as_for(self, deciding: list[Card], model: Model, settings: Settings, cards: list[Card]) -> Plan:
        """The `deciding` cards choose the precision, and whether the kernels run."""
        for_vllm, method = settings.backend == "vllm", model.text_checkpoint.stored_as
        fault = next(filter(None, (card.kernel_fault for card in deciding)), "")
        wants_kernels = settings.kernels == "auto" and not for_vllm
        kernels = wants_kernels and not fault
        remarks.check_quantized(model, settings)
        is_left_to_others = for_vllm or model.is_left_to_a_library(kernels)
        dtype, notes = choose_dtype(settings, deciding, method if is_left_to_others else "")
        footprint = model.footprint(dtype, kernels, for_vllm)
        notes += remarks.origin(model, settings)
        if for_vllm:
            plan: Plan = plan_for_vllm(footprint, cards, settings)
        else:
            remarks.check_experts(model, footprint)
            plan = self._for_engine(model, footprint, settings, cards)
        if footprint.batched and not for_vllm:
            used = [share.card for share in plan.shares if share.holds and share.card in cards] or cards
            plan.attention, attention_notes = choose_attention(settings, used, dtype, footprint.supports_flash)
            notes += attention_notes
        notes += remarks.packing(model, plan, for_vllm)
        if wants_kernels and fault and (footprint.batched or plan.quantize == "8bit" or method):
            notes.append(remarks.no_kernels(fault, cards[0].gpu == "cpu"))
        plan.model = model.checkpoint.source
        plan.revision = model.checkpoint.commit
        plan.architecture = str(model.checkpoint.config.get("model_type", ""))
        if not (footprint.batched or for_vllm):
            plan.notes.insert(0, remarks.no_family(plan))
        plan.notes += [*notes, *model.hindrances()]
        return plan

    def _for_engine(self, model: Model, footprint: Footprint, settings: Settings, cards: list[Card]) -> Plan:
        if settings.draft == "off":
            footprint = replace(footprint, drafts=0)
        plan = plan_for_engine(footprint, cards, self.host.card, settings, _maps(model, footprint, settings, cards))
        if plan.fits:
            speed.estimate(plan, self.host, self.video_seconds)
        return plan


def _maps(model: Model, footprint: Footprint, settings: Settings, cards: list[Card]) -> dict[Quantize, DeviceMap]:
    """The user's map or stock's, for each quantization, where the placement asks for one."""
    if settings.placement == "manual":
        return dict.fromkeys(footprint.quantizations, read_map(settings.device_map or ""))
    if settings.placement == "accelerate" and cards[0].gpu != "cpu":
        return {one: model.stock_map(footprint.at(one), cards, one != "none") for one in footprint.quantizations}
    return {}
