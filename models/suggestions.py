"""What to run on some cards: the best listed model, the best that is quick, and the one for the longest video."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, get_args

from .checkpoints.catalogue import DRAFTERS, LINES, MODELS, Line
from .errors import UserError
from .hardware.cards import Card, fastest, hints
from .notes import Note, Text, two_sentences
from .placement import speed
from .placement.plan import Plan
from .planning import USUAL, preview
from .results import Suggestion, Suggestions
from .settings import Quantize, Scenario, Settings

MOST = 8
HOUR = 3600
# Quality is counted in doublings of the parameters. These weights are a judgement, and rest on no benchmark here.
MONTHS_FOR_A_DOUBLING = 8
ACTIVE_WEIGHT = 0.25  # of a mixture's active parameters, beside all of them
LOSSES = {"none": 0, "8bit": 0.02, "4bit": 0.4}
BEARABLE, QUICK = 5, 30  # tokens a second
QUICK_WAIT = 60  # seconds to the first token, for a video of the usual length
USEFUL_CONTEXT = 8192
HEAD_GAIN, HEAD_GAIN_WITH_EXPERTS = 1.77, 1.3  # the medians that users of llama.cpp report for Qwen's draft head
# For tensor parallel, each layer sums the cards' results twice. The seconds of one such sum among two cards:
OVER_PCIE, OVER_NVLINK = 60e-6, 15e-6
CLEARLY_QUICKER = 1.5
PASSED_ON = ("gpus", "placement", "dtype", "attention", "reserve", "max_memory", "max_batch", "kernels", "backend")


@dataclass
class Option:
    """One way of running a model."""

    settings: Settings
    plan: Plan
    best_at: list[Any] = field(default_factory=list)

    @property
    def quality(self) -> float:
        footprint, line = self.plan.footprint, line_of(self.plan.model)
        assert line
        size = footprint.parameters ** (1 - ACTIVE_WEIGHT) * footprint.active_parameters**ACTIVE_WEIGHT
        return math.log2(size) + (12 * line.year + line.month) / MONTHS_FOR_A_DOUBLING - LOSSES[self.plan.quantize]

    @property
    def speed_with_drafts(self) -> float | None:
        footprint, plain = self.plan.footprint, self.plan.tokens_per_second
        if not (plain and footprint.draft_head and self.plan.shape.drafts):
            return None
        return round(plain * (HEAD_GAIN_WITH_EXPERTS if footprint.has_experts else HEAD_GAIN), 1)

    @property
    def speed(self) -> float:
        """An unknown speed counts as bearable, unless experts are offloaded."""
        return self.speed_with_drafts or self.plan.tokens_per_second or (0 if self.plan.offloaded_bytes else BEARABLE)

    @property
    def is_usable(self) -> bool:
        return self.speed >= BEARABLE and self.plan.shape.context >= min(USEFUL_CONTEXT, self.plan.footprint.limit)

    @property
    def is_quick(self) -> bool:
        is_soon = (self.plan.first_token_seconds or 0) <= QUICK_WAIT * max(1, self.plan.video_seconds / USUAL.video)
        return self.is_usable and self.speed >= QUICK and is_soon

    @property
    def length(self) -> tuple[int, int]:
        """The frames and the context that it could give a long video."""
        context = max(self.plan.longest_context, self.plan.shape.context)
        return self.plan.footprint.video.sample(HOUR, int(context * speed.VIDEO_SHARE))[0], context


def line_of(model: str) -> Line | None:
    return next((line for start, line in LINES.items() if model.startswith(start)), None)


def suggest(settings: Settings, cards: list[Card], scenario: Scenario = USUAL) -> Suggestions:
    """Each model is planned under the settings, such as a demanded context, except those that name a model."""
    if settings.placement == "manual":
        raise UserError("A device map is for one model, so no others can be suggested with it. Leave it out.")
    settings = settings.replace(revision=None, base_model=None, language_model=None)
    if settings.draft_model:
        settings = settings.replace(draft="auto")
    search = Search(settings, cards, scenario)
    if not (options := search.options()):
        why = two_sentences(Text("No listed model fits."), min(search.refusals, default=(0, ""))[1])
        return Suggestions(suggestions=[], notes=[Note(why, "suggestions")])
    chosen = search.choose(options)
    return Suggestions(suggestions=[*map(_suggestion, chosen)], notes=[*_notes(chosen[0].plan, cards), *hints(cards)])


@dataclass
class Search:
    settings: Settings
    cards: list[Card]
    scenario: Scenario
    refusals: list[tuple[float, str]] = field(default_factory=list)  # each with the bytes of its weights

    def options(self) -> list[Option]:
        """A superseded model is tried only if none fits that its makers have released since."""
        lines = {name: line for name in MODELS if (line := line_of(name)) and "quantization_config" not in MODELS[name]}
        found = [option for name, line in lines.items() if not line.is_superseded for option in self._ways(name)]
        for name, line in sorted(lines.items(), key=lambda pair: pair[1], reverse=True):
            maker = name.partition("/")[0]
            has_newer = any(one.plan.model.startswith(maker) and lines[one.plan.model][:2] > line[:2] for one in found)
            if line.is_superseded and not has_newer:
                found += self._ways(name)
        return found

    def _ways(self, model: str) -> Iterator[Option]:
        """Tries each precision, with offloading where that is the only way, unless the settings have decided."""
        precisions = get_args(Quantize) if self.settings.quantize == "auto" else [self.settings.quantize]
        may_offload = self.settings.backend == "local" and not self.settings.is_given("offload")
        for quantize in precisions:
            settings = self.settings.replace(model=model, quantize=quantize)
            option = self._try(settings)
            is_short = not option or option.plan.shape.context < USEFUL_CONTEXT
            if is_short and may_offload and MODELS[model]["model_type"].endswith("moe"):
                option = self._try(settings.replace(offload="experts")) or option
            if option:
                yield option

    def _try(self, settings: Settings) -> Option | None:
        try:
            plan = preview(settings, self.cards, self.scenario)
        except UserError as error:  # such as a context that the model does not have
            self.refusals.append((math.inf, error.text))
            return None
        if not plan.fits:
            self.refusals.append((sum(part.weights for part in plan.footprint.parts), plan.refusal))
        return Option(settings, plan) if plan.fits else None

    def choose(self, options: list[Option]) -> list[Option]:
        """Gives the three answers, and then each other model in its best quick way."""
        usable = [option for option in options if option.is_usable] or options
        ranked = sorted(usable, key=lambda option: -option.quality)
        longest = max(ranked, key=lambda option: (option.length, not option.plan.offloaded_bytes))
        answers = {
            "quality": ranked[0],
            "speed": next((option for option in ranked if option.is_quick), None),
            "length": self._at_its_longest(longest),
        }
        chosen: list[Option] = []
        for merit, option in answers.items():
            if option:
                if not option.best_at:
                    chosen.append(option)
                option.best_at.append(merit)
        others: dict[str, Option] = {}
        for option in sorted(ranked, key=lambda option: not option.is_quick):
            if all(option.plan.model != one.plan.model for one in chosen):
                others.setdefault(option.plan.model, option)
        return [*chosen, *sorted(others.values(), key=lambda option: -option.quality)][:MOST]

    def _at_its_longest(self, option: Option) -> Option:
        if self.settings.context or option.plan.longest_context <= option.plan.shape.context:
            return option
        return self._try(option.settings.replace(context=option.plan.longest_context)) or option


def _suggestion(option: Option) -> Suggestion:
    plan, settings = option.plan, option.settings
    if any(note.code == "drafter_fits" for note in plan.notes):
        settings = settings.replace(draft=DRAFTERS[plan.model])
    defaults = Settings()
    names = ("model", "quantize", "offload", "context", "draft", *PASSED_ON)
    flags = settings.as_flags(name for name in names if getattr(settings, name) != getattr(defaults, name))
    return Suggestion(
        model=plan.model,
        best_at=option.best_at,
        command=shlex.join(["shardchat", *flags]),
        parameters=plan.footprint.parameters,
        dtype=plan.dtype,
        quantize=plan.quantize,
        offload="experts" if plan.offloaded_bytes else "none",
        draft=settings.draft,
        context=plan.shape.context,
        longest_context=option.length[1],
        frames=speed.sampled(plan, HOUR)[0],
        tokens_per_second=plan.tokens_per_second,
        tokens_per_second_with_drafts=option.speed_with_drafts,
        first_token_seconds=plan.first_token_seconds,
    )


def _notes(best: Plan, cards: list[Card]) -> Iterator[Note]:
    yield Note("Models are ranked by their size and their age. 8 bits cost little quality, and 4 more.", "suggestions")
    yield Note("Frames are about how many the context holds of a long video.", "suggestions")
    if best.tokens_per_second is None:
        yield Note("For speeds, name the cards, as in 2x3090,3060.", "suggestions")
        return
    yield Note("Speeds are estimates for one user. The wait is for the first token about a 1080p video.", "suggestions")
    if (gain := _tensor_parallel_gain(best, cards)) >= CLEARLY_QUICKER:
        yield Note(
            "vLLM's tensor parallel would write with {model} about {gain:.1f} times as fast[ (`{@backend:vllm}`)]. "
            "Without NVLink it reads a video more slowly.",
            "tensor_parallel",
            model=best.footprint.name,
            gain=gain,
        )


def _tensor_parallel_gain(plan: Plan, cards: list[Card]) -> float:
    """Like cards then read their shares of each layer at once. vLLM quantizes nothing, and experts gain little."""
    footprint, alike = plan.footprint, fastest(cards)
    if plan.quantize != "none" or footprint.has_experts or not (footprint.cuts and plan.tokens_per_second):
        return 1
    count = max(number for number in range(1, len(alike) + 1) if footprint.cuts.allows(number, 1))
    needed = sum(share.weights + share.kv_cache for share in plan.shares)
    if needed > 0.85 * count * min(card.free for card in alike) or not all(card.has_peers for card in alike):
        return 1
    has_nvlink = speed.reached(alike[0]) in (speed.ON_A800, speed.ON_H100) and "PCIe" not in alike[0].name
    sums = 2 * sum(part.role == "layer" for part in footprint.parts)
    summing = sums * (OVER_NVLINK if has_nvlink else OVER_PCIE) * math.log2(count)
    launching = sum(part.token.kernels for part in footprint.parts) * speed.KERNEL_SECONDS
    token = 1 / plan.tokens_per_second
    return token / ((token - launching) / count + launching + summing)
