"""The planner: a pure function of a model's footprint, the cards' free memory and the settings."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from ..errors import UserError
from ..hardware.cards import Card, fastest, label, roomiest
from ..notes import Note, Text, listed, option_name, two_sentences
from ..settings import Quantize, Settings
from ..utils.units import format_size
from . import manual, offload
from .footprint import Footprint, Shape
from .plan import Assignment, DeviceMap, Plan, Share, tally
from .split import split, split_by_speed

LONGEST_DEFAULT = 32_768
BEFORE_QUANTIZING = 8_192
SHORTEST = 2_048
CONTEXT_STEP = 256
CONTEXT_FOR_GRAPHS = 1 / 8  # the most of the context that is given up to make room for CUDA graphs
FRAGMENTATION = 0.05  # of --max-memory, which is left out of the plan


class _Attempt(Protocol):
    @property
    def fits(self) -> bool: ...


Attempt = TypeVar("Attempt", bound=_Attempt)


def usable(free: int, settings: Settings) -> int:
    """A card's free memory under --max-memory. The cap is on what we take, and the reserve is not taken."""
    return min(free, int(settings.max_memory * (1 - FRAGMENTATION)) + settings.reserve) if settings.max_memory else free


def plan_for_engine(
    footprint: Footprint, cards: list[Card], host: Card, settings: Settings, maps: Mapping[Quantize, DeviceMap]
) -> Plan:
    """`maps` is empty, or has a map made elsewhere for each quantization. Only that can give the `host` whole parts."""
    if settings.quantize not in ("auto", *footprint.quantizations):
        raise UserError(
            "{@quantize:{quantize}} cannot shrink {name}: most of its weights are experts. {remedy}",
            quantize=settings.quantize,
            name=footprint.name,
            remedy=Text("Choose a dense model[, or leave out {@quantize}]."),
        )
    places = [card.gpu for card in cards]
    given = {quantize: manual.correct(one, footprint.at(quantize), places) for quantize, one in maps.items()}
    planner = Planner(footprint, cards, host, settings, given)
    first = "none" if settings.quantize == "auto" else settings.quantize
    if given and "cpu" in given[first][0].values() and places != ["cpu"]:
        if first != "none":
            raise UserError("bitsandbytes cannot split a model between GPUs and the CPU.[ Use {@placement:balanced}.]")
        planner = replace(planner, cards=[*cards, host], footprint=footprint.at("none"))
    plan = planner.plan()
    spill = (
        0 if plan.on_cpu else sum(part.weights for part in plan.footprint.parts if plan.assignment[part.name] == "cpu")
    )
    if spill and settings.placement == "accelerate":
        plan.notes.append(
            Note('Stock device_map="auto" sends {size} of the weights to the CPU.', "on_cpu", size=format_size(spill))
        )
    return plan


@dataclass(frozen=True)
class Planner:
    footprint: Footprint
    cards: list[Card]
    host: Card
    settings: Settings
    given: Mapping[Quantize, tuple[Assignment, list[Note]]]  # the corrected maps, each with its notes

    def plan(self) -> Plan:
        demanded, limit = self.settings.context, self.footprint.limit
        check_context(demanded, limit, self.footprint.name)
        wanted = demanded or min(limit, LONGEST_DEFAULT)
        choices = self._automatic if self.settings.quantize == "auto" else (self.settings.quantize,)
        for quantize in choices:
            is_first_loss = quantize == "none" and len(choices) > 1 and not self.footprint.packed_bits
            floor = BEFORE_QUANTIZING if is_first_loss else SHORTEST
            if plan := self._longest(quantize, wanted, demanded or min(wanted, floor)):
                plan = self._with_drafts(plan)
                self._add_vision_copies(plan)
                plan.notes += self._explain(plan, wanted)
                plan.longest_context = self._longest_context(plan)
                return plan
        plan = self._place(choices[0], wanted)
        plan.refusal = two_sentences(self._shortfall(plan), self._remedy(wanted))
        if advice := self._advise_offloading(wanted):
            plan.refusal = Text("{refusal}{advice}", refusal=plan.refusal, advice=advice)
        return plan

    def _longest_context(self, plan: Plan) -> int:
        """How far --context could be raised."""
        context = plan.shape.context
        if context < LONGEST_DEFAULT or context == self.footprint.limit:
            return context
        longest = longest_fitting(lambda at: self._place(plan.quantize, at, plan.graphs), self.footprint.limit, context)
        return longest.shape.context if longest else context

    @property
    def _can_offload(self) -> bool:
        return bool(self.footprint.layers_with_experts) and all(card.gpu != "cpu" for card in self.cards)

    @property
    def _automatic(self) -> tuple[Quantize, ...]:
        """What --quantize auto tries, in order. A packed checkpoint is quantized again only to fewer bits."""
        bits = self.footprint.packed_bits
        passed_over = {"8bit": bool(bits) or self._is_8_bit_slow, "4bit": bits == 4}
        return tuple(one for one in self.footprint.quantizations if not passed_over.get(one))

    @property
    def _is_8_bit_slow(self) -> bool:
        """Without its kernel, a card unpacks every matrix for every token. bitsandbytes has a 4-bit kernel."""
        has_4_bit_kernel = "4bit" in self.footprint.quantized and not self.footprint.has_experts
        return not self.footprint.kernels and self.cards[0].gpu != "cpu" and has_4_bit_kernel

    def _longest(self, quantize: Quantize, wanted: int, floor: int) -> Plan | None:
        """Plans the longest context, with CUDA graphs unless they are impossible or would cost too much of it."""
        plain = longest_fitting(lambda context: self._place(quantize, context), wanted, floor)
        if (
            not plain
            or self.settings.graphs == "off"
            or not self.footprint.batched
            or "cpu" in plain.assignment.values()
        ):
            return plain
        if not (cause := plain.footprint.uncapturable):
            longest = plain.shape.context
            least = max(floor, longest - int(longest * CONTEXT_FOR_GRAPHS) // CONTEXT_STEP * CONTEXT_STEP)
            if plan := longest_fitting(lambda context: self._place(quantize, context, graphs=True), longest, least):
                return plan
            size = format_size(plain.footprint.graph_memory(plain.shape))
            cause = Text("there is no room for their {size} on each card[; a lower {@context} makes some]", size=size)
        plain.notes.append(
            Note("Decoding runs without CUDA graphs, which is slower: {cause}.", "no_graphs", cause=cause)
        )
        return plain

    def _with_drafts(self, plain: Plan) -> Plan:
        """Adds as much drafting as fits beside a plan's precision, context and graphs, on the cards that it uses.

        With offloaded experts a draft would save nothing, since the CPU would read each of its tokens' own.
        """
        most = self.footprint.drafts
        has_head = bool(self.footprint.draft_head) and self.settings.draft == "auto"
        if not most or plain.offloaded_bytes:
            return plain
        lengths = [most >> halvings for halvings in range(most.bit_length())]  # so that the rows stay a power of two
        options = itertools.product([True, False] if has_head else [False], lengths)
        footprints = (self.footprint.at(plain.quantize).drafting(drafts, head) for head, drafts in options)
        plans = (self._lay_out(one, plain.quantize, plain.shape.context, plain.graphs) for one in footprints)
        places = set(plain.assignment.values())
        is_bound = self.settings.placement == "fewest" or self._slow_cards  # else every card is welcome
        plan = next(
            (one for one in plans if one.fits and (not is_bound or {*one.assignment.values()} <= places)), plain
        )
        plan.notes = plain.notes
        if not plan.shape.drafts:
            plan.notes.append(
                Note("There is no room to draft tokens, which is slower.[ A lower {@context} makes some.]", "no_drafts")
            )
        elif has_head and not plan.footprint.draft_head:
            plan.notes.append(
                Note(
                    "There is no room for the checkpoint's draft head, which is slower.[ A lower {@context} makes "
                    "some.]",
                    "no_draft_head",
                )
            )
        elif plan.shape.drafts < most:
            plan.notes.append(
                Note(
                    "Drafts are shortened from {most} tokens to {count}, to fit.",
                    "drafts_shortened",
                    most=most,
                    count=plan.shape.drafts,
                )
            )
        return plan

    def _place(self, quantize: Quantize, context: int, graphs: bool = False) -> Plan:
        """Plans without drafts. If the settings allow it, the experts that do not fit go to the host."""
        footprint = self.footprint.at(quantize).drafting(0, False)
        lay_out = functools.partial(self._lay_out, quantize=quantize, context=context, graphs=graphs)
        plan = lay_out(footprint)
        if plan.fits or self.settings.offload == "none" or not self._can_offload:
            return plan
        return offload.as_few_as_fit(footprint, lay_out, self.host)

    def _lay_out(self, footprint: Footprint, quantize: Quantize, context: int, graphs: bool) -> Plan:
        reserve = self.settings.reserve
        shape = footprint.shape(context, self.settings.max_pixels, self.settings.max_batch)
        for_graphs = footprint.graph_memory(shape) if graphs else 0
        set_aside = reserve + for_graphs + footprint.staging_memory(shape)

        def plan_for(assignment: Assignment, notes: list[Note]) -> Plan:
            cards = [card for card in self.cards if card.gpu != "cpu" or "cpu" in assignment.values()]
            shares = tally(footprint, shape, assignment, cards, reserve, for_graphs)
            return Plan(
                footprint.name,
                footprint.dtype,
                quantize,
                footprint,
                shape,
                assignment,
                shares,
                graphs=graphs,
                notes=list(notes),
            )

        if self.given:
            return plan_for(*self.given[quantize])
        if self._slow_cards:
            plan = plan_for(split(footprint, shape, fastest(self._cards_with_room), set_aside), [])
            if plan.fits:
                return plan
            able = [card for card in self._cards_with_room if card not in self._slow_cards or self._can_run(card)]
            if assignment := split_by_speed(footprint, shape, able, set_aside):
                return plan_for(assignment, [])
        for cards in self._card_sets():
            if (plan := plan_for(split(footprint, shape, cards, set_aside), [])).fits:
                break
        return plan

    @functools.cached_property
    def _cards_with_room(self) -> list[Card]:
        """The cards that could hold a layer. The speed of a full card must not decide what the others get."""
        forms = map(self.footprint.at, self.footprint.quantizations)
        layer = min(part.weights for form in forms for part in form.parts if part.role == "layer")
        return [card for card in self.cards if card.free - self.settings.reserve >= layer]

    @property
    def _slow_cards(self) -> list[Card]:
        """The cards that --placement auto gives layers only if the others cannot hold them all."""
        fast = fastest(self._cards_with_room) if self.settings.placement == "auto" else self.cards
        return [card for card in self._cards_with_room if card not in fast]

    def _card_sets(self) -> list[list[Card]]:
        every = len(self.cards)
        counts = {"single": [1], "fewest": list(range(1, every + 1))}.get(self.settings.placement, [every])
        return [roomiest(self.cards, count) for count in counts]

    def _add_vision_copies(self, plan: Plan) -> None:
        """Cards that are in use or too slow for layers get a copy of the tower, if it fits, to share the frames."""
        vision = [part for part in plan.footprint.parts if part.is_vision]
        homes = {plan.assignment[part.name] for part in vision}
        if self.given or not plan.footprint.takes_video:
            return
        size, work = plan.footprint.vision_weights, max(part.peak(plan.shape) for part in vision)
        for index, share in enumerate(plan.shares):
            grown = replace(share, vision_copy=size, working=size + max(share.working, work + share.set_aside))
            is_in_use = share.card.gpu in plan.assignment.values()
            if (is_in_use or self._can_help(share.card)) and share.card.gpu not in homes and grown.room >= size // 2:
                plan.shares[index] = replace(grown, holds=share.holds or [Text("vision")])

    def _can_help(self, card: Card) -> bool:
        """Whether a card without layers can run the tower as the others do."""
        lacks_kernels = card.kernel_fault and self.footprint.kernels and self.footprint.quantized_by
        return card in self._slow_cards and self._has_dtype(card) and not lacks_kernels

    def _can_run(self, card: Card) -> bool:
        """Whether a card can run layers in the precision, and with the kernels, that the others have."""
        return self._has_dtype(card) and not (card.kernel_fault and self.footprint.kernels)

    def _has_dtype(self, card: Card) -> bool:
        return card.native_bfloat16 or self.footprint.dtype != "bfloat16"

    def _explain(self, plan: Plan, wanted: int) -> list[Note]:
        notes: list[Note] = []
        if plan.quantize != "none" and self.settings.quantize == "auto":
            notes.append(self._say_quantized(plan.quantize, self.settings.context or min(wanted, BEFORE_QUANTIZING)))
        if plan.shape.context < wanted:
            notes.append(say_lowered(wanted, plan.shape.context))
        with_layers = {plan.assignment[part.name] for part in plan.footprint.parts if part.role == "layer"}
        if slow := [s for s in plan.shares if s.card in self._slow_cards and s.card.gpu not in with_layers]:
            notes.append(
                Note(
                    "No layers go to {cards}, since the faster cards hold them all, and each layer on a slower card "
                    "would slow every token.[ For more room for caches, use {@placement:balanced}.]",
                    "cards_unused",
                    cards=_names(slow),
                )
            )
        idle = [share for share in plan.shares if not share.holds and share not in slow]
        if idle and self.settings.placement in ("auto", "balanced"):
            notes.append(
                Note("Left unused, for want of room or of layers: {cards}.", "cards_unused", cards=_names(idle))
            )
        if copies := [share for share in plan.shares if share.vision_copy]:
            notes.append(
                Note(
                    "Copies of the vision tower ({size} each, counted as working memory) share out a video's frames: "
                    "{cards}.",
                    "tower_copies",
                    "routine",
                    size=format_size(copies[0].vision_copy),
                    cards=_names(copies),
                )
            )
        if not plan.on_cpu and "cpu" in plan.assignment.values():
            notes.append(Note("Part of the model runs on the CPU, as the map asks, which is slow.", "on_cpu"))
        if plan.offloaded_bytes:
            notes.append(offload.say_offloaded(plan))
        elif self.settings.offload != "none" and not self._can_offload:
            notes.append(offload.say_unused(self.footprint))
        if plan.footprint.vision_weights and (plan.footprint.chunked or plan.footprint.batched):
            size = format_size(feature_cache_bytes(plan.footprint, plan.shape))
            notes.append(
                Note(
                    "Vision features are cached in up to {size} of host memory.", "feature_cache", "routine", size=size
                )
            )
        return notes

    def _say_quantized(self, quantize: Quantize, context: int) -> Note:
        values = {"quantize": quantize, "size": format_size(_need(self._place("none", context))), "context": context}
        if self._is_8_bit_slow:
            return Note(
                "Quantized to {quantize}: unquantized it needs {size} at {context:,} tokens, "
                "and without the Triton kernels 8-bit is several times slower.",
                "quantized",
                **values,
            )
        return Note(
            "Quantized to {quantize}, the least that fits: unquantized it needs {size} at {context:,} tokens.",
            "quantized",
            **values,
        )

    def _advise_offloading(self, wanted: int) -> Text | None:
        if self.settings.offload != "none" or not self._can_offload:
            return None
        planner = replace(self, settings=self.settings.replace(offload="experts"))
        choices = self._automatic if self.settings.quantize == "auto" else (self.settings.quantize,)
        floor = self.settings.context or min(wanted, SHORTEST)
        plans = filter(None, (planner._longest(quantize, wanted, floor) for quantize in choices))
        if plan := next(plans, None):
            return offload.advise(plan)
        return offload.advise_more_memory(planner._place(choices[-1], floor))

    def _shortfall(self, plan: Plan) -> str:
        if plan.offloaded_bytes:
            return say_overfull(
                self.footprint.name, plan.shape.context, [share for share in plan.shares if share.holds]
            )
        used = [share for share in plan.shares if share.holds]
        offered = used if self.settings.placement == "single" else plan.shares
        free = sum(share.card.free for share in offered)
        if _need(plan) > free and not self.given:
            return Text(
                "{name} needs {size} at {context:,} tokens, and {free} is free ({cards}).",
                name=self.footprint.name,
                size=format_size(_need(plan)),
                context=plan.shape.context,
                free=format_size(free),
                cards=_names(offered),
            )
        return say_overfull(self.footprint.name, plan.shape.context, used)

    def _remedy(self, wanted: int) -> str:
        """The smallest change of settings that fits, or else the hardware that it would take."""
        floor = min(wanted, SHORTEST)
        balanced = replace(
            self,
            given={},
            cards=[card for card in self.cards if card.gpu != "cpu"] or self.cards,
            settings=self.settings.replace(placement="balanced"),
        )
        for planner, prefix in ((self, []), (balanced, [option_name("placement", "balanced")])):
            for quantize in self._automatic:
                if plan := planner._longest(quantize, wanted, floor):
                    flags = list(prefix)
                    if self.settings.quantize not in ("auto", quantize):
                        flags.append(option_name("quantize", quantize))
                    if plan.shape.context < wanted:
                        flags.append(option_name("context", plan.shape.context))
                    return Text("[It fits with `{flags}`.]", flags=listed(flags, " "))
        least = balanced._place(self._automatic[-1], floor)
        remedy = Text(
            "At its smallest (quantization {quantize}, {context:,} tokens) it needs {size}.",
            quantize=least.quantize,
            context=floor,
            size=format_size(_need(least)),
        )
        if least.offloaded_bytes:
            return Text("{remedy} Choose a smaller model, or free some memory.", remedy=remedy)
        if (largest := max(balanced.cards, key=lambda card: card.free)).gpu != "cpu":
            fewest = math.ceil(_need(least) / max(largest.free, 1))
            for count in range(max(1, fewest - len(self.cards)), min(2 * fewest, 64) + 1):
                more = replace(balanced, cards=[replace(largest, gpu=gpu) for gpu in range(count)])
                if more._place(least.quantize, floor).fits:
                    return Text(
                        "{remedy} That takes {count} cards with {free} free each.",
                        remedy=remedy,
                        count=count,
                        free=format_size(largest.free),
                    )
        return Text("{remedy} Choose a smaller model, or free some memory.", remedy=remedy)


def check_context(demanded: int | None, limit: int, name: str) -> None:
    if demanded and demanded > limit:
        raise UserError(
            "{@context:{demanded}} is past the limit of {name}, {limit:,} tokens.",
            demanded=demanded,
            name=name,
            limit=limit,
        )


def longest_fitting(at: Callable[[int], Attempt], wanted: int, floor: int) -> Attempt | None:
    """What `at` makes of the longest context between the two that fits."""
    if (attempt := at(wanted)).fits:
        return attempt
    contexts = range(floor, wanted, CONTEXT_STEP)
    if not contexts or not at(floor).fits:  # the commonest outcome on a small card, which needs no search
        return None
    too_long = bisect.bisect(contexts, False, lo=1, key=lambda context: not at(context).fits)
    return at(contexts[too_long - 1])


def say_lowered(wanted: int, context: int) -> Note:
    return Note(
        "The context is lowered from {wanted:,} to {context:,} tokens, to fit.",
        "context_lowered",
        wanted=wanted,
        context=context,
    )


def say_overfull(name: str, context: int, shares: list[Share]) -> str:
    worst = min(shares, key=lambda share: share.room)
    return Text(
        "{name} does not fit at {context:,} tokens: {card} would need {size} and has {free} free.",
        name=name,
        context=context,
        card=Text("the host") if worst.card.gpu == "cpu" and len(shares) > 1 else label(worst.card.gpu),
        size=format_size(worst.planned + worst.reserve),
        free=format_size(worst.card.free),
    )


def feature_cache_bytes(footprint: Footprint, shape: Shape) -> int:
    """Enough for four contexts of 32-bit features, and so for one of the widest kind, Qwen3-VL's, twice over."""
    return 4 * shape.context * footprint.width * 4


def _need(plan: Plan) -> int:
    return sum(share.planned + share.reserve for share in plan.shares if share.holds)


def _names(shares: list[Share]) -> str:
    return ", ".join(label(share.card.gpu) for share in shares)
