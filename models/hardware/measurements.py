"""What `doctor --report` measures with a real model. A trial that fails leaves its error in place of its result."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, get_args

from ..conversation import Progress
from ..errors import UserError
from ..settings import Quantize, Settings
from . import gpus

TRIALS = "models.engine.trials"
BRIEF_CONTEXT = 2048  # for timing the other precisions, which may not fit with the planned one
Result = dict[str, Any] | UserError


@dataclass
class Measurements:
    as_planned: Result
    lost_in_capture: UserError | None = None  # what ended a first try, with CUDA graphs
    lost_in_kernels: UserError | None = None  # likewise, with the Triton kernels
    unsplit: Result | None = None  # on one card
    through_host: Result | None = None  # where one card is too small: the same split by another route
    stock: Result | None = None
    speeds: dict[tuple[Quantize, bool], Result] = field(default_factory=dict)  # by precision, with kernels or without


def measure(settings: Settings, report: Callable[[str, Progress], None]) -> Measurements:
    """`report` gets a trial's name and its progress."""
    named, stages = gpus.select(settings.gpus), []
    env = gpus.worker_environment(named)

    def run(name: str, function: str, settings: Settings, *arguments: Any) -> Result:
        def tell(progress: Progress) -> None:
            stages.append(progress.stage)
            report(name, progress)

        tell(Progress("start"))
        try:
            return gpus.inquire(TRIALS, function, settings, named, *arguments, env=env, report=tell)
        except UserError as error:
            return error

    as_planned = functools.partial(run, "As planned", "as_planned")
    found = Measurements(as_planned(settings))
    if isinstance(found.as_planned, UserError) and stages[-1] == "kernels":
        settings = settings.replace(kernels="off")
        found.lost_in_kernels, found.as_planned = found.as_planned, as_planned(settings)
    if isinstance(found.as_planned, UserError) and stages[-1] == "capture":
        settings = settings.replace(graphs="off")
        found.lost_in_capture, found.as_planned = found.as_planned, as_planned(settings)
    if isinstance(found.as_planned, UserError):
        return found
    plan, ours = found.as_planned["plan"], found.as_planned["ours"]
    used = {name: "auto" if getattr(plan, name) else "off" for name in ("graphs", "kernels")}
    same = settings.replace(model=plan.model, dtype=plan.dtype, quantize=plan.quantize, **used)
    if same.draft_model:  # the comparisons are of the model alone, and may have no room for a drafter
        same = same.replace(draft="off")
    if len(set(plan.assignment.values())) > 1:
        found.unsplit = run("On one card", "answers", same.replace(placement="single", device_map=None))
        if isinstance(found.unsplit, UserError):
            found.through_host = run("Through the host", "answers", same.replace(transfer="host"))
    found.stock = run("Stock transformers", "stock", same, ours["prompt"], len(ours["tokens"]))
    brief = same.replace(context=min(plan.shape.context, BRIEF_CONTEXT), graphs=settings.graphs)
    precisions: tuple[Quantize, ...] = ("none",) if found.as_planned["comes_quantized"] else get_args(Quantize)
    for quantize, kernels in itertools.product(precisions, dict.fromkeys([plan.kernels, False])):
        timed = brief.replace(quantize=quantize, kernels="auto" if kernels else "off")
        is_done = (quantize, kernels) == (plan.quantize, plan.kernels)
        found.speeds[quantize, kernels] = ours if is_done else run(f"Quantization {quantize}", "speed", timed)
    return found
