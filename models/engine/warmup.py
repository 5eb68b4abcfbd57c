"""What is done once at load: the prefill layers are tested, each kind of step is run, and the graphs are captured."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image

from ..conversation import Attachment, Progress
from ..errors import gist
from ..families.base import ModelInput
from ..hardware.allocator import release_cached_memory
from ..media.fit.budget import Bounds
from ..media.source import Media, Source
from ..notes import Note, Text
from ..settings import Generation
from . import prefill_layer
from .attention import verifying
from .decode import DecodeBatch
from .graphs import DecodeGraphs, batch_sizes, draft_sizes
from .kv_cache import KVCache, Row
from .noise import NoisyCaches
from .output.sampler import SamplingState
from .runner import ModelRunner
from .transfer import activate, put

PROMPT_TOKENS, PICTURE_SIDE = 16, 140
TOLERANCE = 0.01  # of the largest value. A replay runs the same kernels, so it should not differ at all
log = logging.getLogger(__name__)


@torch.inference_mode()
def warm_up(runner: ModelRunner, report: Callable[[Progress], None]) -> None:
    """A card loads each kernel at its first use, which takes seconds in all."""
    if runner.plan.on_cpu:
        return
    prefill_layer.install(runner.loaded, runner.layout)
    _run_towers(runner)
    _run_language_model(runner)
    if runner.plan.graphs and (cause := _try_graphs(runner, report)):
        # If the failure has ruined the context, this raises, and a new worker loads without graphs.
        runner.synchronize()
        release_cached_memory()
        _run_language_model(runner)
        runner.plan.graphs = False
        runner.plan.notes.append(
            Note("Decoding runs without CUDA graphs, which is slower: {cause}.", "no_graphs", cause=cause)
        )
    runner.synchronize()


def _run_towers(runner: ModelRunner) -> None:
    family, most = runner.family, runner.plan.shape.picture
    if runner.encoder.towers:
        media = Media(0, Attachment(Path(), ""), "", Source(PICTURE_SIDE, PICTURE_SIDE, "pillow"))
        view = family.view(media, Bounds(most, most))
        batch = next(family.batches(view, iter([Image.new("RGB", (view.width, view.height))]), most))
        for tower in runner.encoder.towers:
            runner.encoder.run(tower, batch)


def _run_language_model(runner: ModelRunner) -> None:
    family, cache = runner.family, runner.new_cache()
    cache.resize(2 * PROMPT_TOKENS + 1)
    for _ in range(2 if family.causal else 1):  # a later chunk takes another attention kernel than the first
        activate(runner.entry)
        numbers = put(torch.arange(PROMPT_TOKENS)[None], runner.entry)
        embeds = family.embed(runner.model, numbers)
        family.prefill(runner.model, ModelInput(embeds, numbers, cache, None, runner.transfers.bring))
        cache.length += PROMPT_TOKENS
    row = Row(0, cache.length, cache, cache.length, 0 if family.causal else cache.length)
    state = SamplingState(Generation(temperature=1), penalty=1.1, seed=0, seen={0})
    runner.sample(runner.run_eagerly(runner.batch([row])), [state])()


def _try_graphs(runner: ModelRunner, report: Callable[[Progress], None]) -> str:
    """Gives the runner its graphs if each agrees with the eager path, and else says why not."""
    shape = runner.plan.shape
    steps = [(size, False) for size in batch_sizes(shape.batch)]
    steps += [(size, True) for size in draft_sizes(shape.drafts)]
    steps.sort(reverse=True)
    report(Progress("capture", 0, 2 * len(steps)))
    try:
        noisy = NoisyCaches(runner.layout, 2 * shape.rows + 1, shape.batch, own_states=runner.is_fused)
        layout = replace(runner.layout, devices={}, recurrent={}) if runner.is_fused else runner.layout  # to buffer
        graphs = DecodeGraphs(layout, runner.family.heads, shape.rows, runner.entry, runner.transfers)
        trials = []
        for size, is_draft in steps:  # the eager run comes first: libraries set themselves up as no capture allows
            batch = _trial_batch(runner, noisy.caches, size, is_draft)
            noisy.reset()
            with verifying(is_draft):
                trials.append((batch, is_draft, runner.run_eagerly(batch).float().cpu()))
                graphs.capture(size, runner.forward, runner.batched)
            report(Progress("capture", len(trials), 2 * len(steps)))
        for done, (batch, is_draft, expected) in enumerate(trials, start=len(steps) + 1):
            noisy.reset()
            with verifying(is_draft):
                replayed = graphs.replay(batch).float().cpu()
            most = float(expected.nan_to_num(0, 0, 0).abs().max())
            if not torch.allclose(replayed, expected, rtol=0, atol=TOLERANCE * most, equal_nan=True):
                return Text("in a test they gave another result than the plain path")
            report(Progress("capture", done, 2 * len(steps)))
    except Exception as error:  # a kernel that cannot be captured fails in many ways
        log.debug("Capturing failed", exc_info=True)
        return Text("capturing them failed ({cause})", cause=gist(error))
    runner.graphs = graphs
    return ""


def _trial_batch(runner: ModelRunner, caches: list[KVCache], size: int, is_draft: bool) -> DecodeBatch:
    """The rows differ in token and position. Each attends to two tokens of its cache, unless they are a draft's."""
    limit = runner.plan.shape.context
    tokens = torch.randint(runner.family.text.vocab_size, (size,), generator=torch.Generator().manual_seed(size))
    if is_draft:
        return runner.batch(runner.verifying_rows(caches[0], tokens.tolist(), 2, 2))
    pairs = enumerate(zip(tokens.tolist(), caches, strict=False))
    return runner.batch([Row(token, (size + n) % limit, cache, 2 * n + 2, 2 * n + 1) for n, (token, cache) in pairs])
