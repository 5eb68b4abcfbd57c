"""What is done once at load: each kind of step is run, and the CUDA graphs are captured and tested."""

import logging
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import torch
from PIL import Image
from torch import Tensor

from ..conversation import Attachment, Progress
from ..errors import gist
from ..families.base import ModelInput
from ..media.budget import Bounds
from ..media.source import Media, Source
from ..settings import Generation
from ..utils.i18n import Text
from . import batched_attention
from .decode import DecodeBatch
from .graphs import DecodeGraphs, batch_sizes
from .kv_cache import KVCache, Row
from .runner import ModelRunner
from .sampler import SamplingState
from .transfer import activate, put

PROMPT_TOKENS, PICTURE_SIDE = 16, 140
TOLERANCE = 0.01  # of the largest value. A replay runs the same kernels, so it should not differ at all
ROUNDING = 0.02  # by which two attention kernels may differ in bfloat16
log = logging.getLogger(__name__)


@torch.inference_mode()
def warm_up(runner: ModelRunner, report: Callable[[Progress], None]) -> None:
    """A card loads each kernel at its first use, which takes seconds in all."""
    if runner.plan.on_cpu:
        return
    _run_towers(runner)
    _run_language_model(runner)
    if runner.plan.graphs and (cause := _try_graphs(runner, report)):
        # If the failure has ruined the context, this raises, and a new worker loads without graphs.
        runner.synchronize()
        torch.cuda.empty_cache()
        _run_language_model(runner)
        runner.plan.graphs = False
        runner.plan.notes.append(Text("Decoding runs without CUDA graphs, which is slower: {cause}.", cause=cause))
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
    sizes = batch_sizes(runner.plan.shape.batch)
    report(Progress("capture", 0, len(sizes)))
    if runner.family.causal and batched_attention.is_available(runner.layout) and (cause := _try_batched(runner)):
        runner.plan.notes.append(
            Text("Attention goes row by row, which costs time with many users: {cause}.", cause=cause)
        )
    try:
        cache = _random_cache(runner, 2 * sizes[0] + 1)
        graphs = DecodeGraphs(runner.layout, runner.family.heads, sizes[0], runner.entry, runner.transfers)
        trials = []
        for (
            size
        ) in sizes:  # the eager run comes first, since libraries set themselves up in ways that no capture allows
            batch = _trial_batch(runner, cache, size)
            _reset_states(cache)
            trials.append((batch, runner.run_eagerly(batch).float().cpu()))
            graphs.capture(size, runner.forward, runner.batched)
            report(Progress("capture", len(trials), len(sizes)))
        for batch, expected in trials:
            _reset_states(cache)
            replayed, most = graphs.replay(batch).float().cpu(), float(expected.nan_to_num(0, 0, 0).abs().max())
            if not torch.allclose(replayed, expected, rtol=0, atol=TOLERANCE * most, equal_nan=True):
                return Text("in a test they gave another result than the plain path")
    except Exception as error:  # a kernel that cannot be captured fails in many ways
        log.debug("Capturing failed", exc_info=True)
        return Text("capturing them failed ({cause})", cause=gist(error))
    runner.graphs = graphs
    return ""


def _try_batched(runner: ModelRunner) -> str:
    """Gives the runner batched attention if it agrees with SDPA on each card, and else says why not."""
    try:
        batched = batched_attention.BatchedAttention(runner.layout, runner.plan.shape.batch)
        for layer in {device: layer for layer, device in runner.layout.devices.items()}.values():
            got, expected = (_attend_to_noise(runner, layer, way) for way in (batched, None))
            if not torch.allclose(got, expected, rtol=ROUNDING, atol=ROUNDING):
                return Text("in a test the batched kernel gave another result than the plain path")
    except Exception as error:  # Triton compiles at the first call, and needs a C compiler for it
        log.debug("Batched attention failed", exc_info=True)
        return Text("the batched kernel failed its trial call ({cause})", cause=gist(error))
    runner.batched = batched
    return ""


def _attend_to_noise(runner: ModelRunner, layer: int, batched: batched_attention.BatchedAttention | None) -> Tensor:
    """One layer's attention for a row of two spans and, if batches are allowed, a short row. Then what it wrote."""
    layout, device, generator = runner.layout, runner.layout.devices[layer], torch.Generator().manual_seed(0)
    cache = _random_cache(runner, tokens := batched_attention.SHORTEST_SPAN + 6)
    rows = [Row(0, 0, cache, tokens - 1, 3), Row(0, 0, cache, 2)][: runner.plan.shape.batch]
    query, key, value = [
        put(torch.randn(len(rows), heads, 1, layout.size, generator=generator).to(layout.dtype), device)
        for heads in (runner.family.heads, layout.heads, layout.heads)
    ]
    (batch := DecodeBatch(rows, runner.transfers.send, batched)).begin()
    activate(device)
    output = batch.attention(SimpleNamespace(layer_idx=layer, is_causal=True), query, key, value, None)
    return torch.cat([tensor.flatten().cpu() for tensor in (output, *cache.span(layer, 0, tokens))]).float()


def _random_cache(runner: ModelRunner, tokens: int) -> KVCache:
    cache = runner.new_cache()
    cache.resize(tokens)
    _fill_with_noise(list(cache.buffers.values()))
    return cache


def _reset_states(cache: KVCache) -> None:
    """A step changes them, and the replay must start from what the eager run did."""
    for part in (0, 1):
        _fill_with_noise([state[part] for state in cache.states.values()])


def _fill_with_noise(alike: list[Tensor]) -> None:
    if alike:
        noise = torch.randn(alike[0].shape, generator=torch.Generator().manual_seed(0)).to(alike[0].dtype)
        for tensor in alike:
            tensor.copy_(put(noise, tensor.device))


def _trial_batch(runner: ModelRunner, cache: KVCache, size: int) -> DecodeBatch:
    """The rows differ in token and position. Each attends to two tokens of one cache, and writes the second."""
    tokens = torch.randint(runner.family.text.vocab_size, (size,), generator=torch.Generator().manual_seed(size))
    limit = runner.plan.shape.context
    return runner.batch(
        [Row(token, (size + n) % limit, cache, 2 * n + 2, 2 * n + 1) for n, token in enumerate(tokens.tolist())]
    )
