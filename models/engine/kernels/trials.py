"""Runs each kernel beside the plain path, with the model's own weights. Only the cards' trials import Triton."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...checkpoints.formats import INT8_ROWS
from ...notes import Text
from .. import attention
from ..decode import BatchStates, DecodeBatch
from ..kv_cache import Layout, Row
from ..noise import FOR_A_LAYER, TOLERANCES, NoisyCaches, agrees, noise, noisy_layer
from ..packed import Matrix, PackedLinear
from ..transfer import CPU, activate, put
from . import KernelError
from .fused import FusedLayer, LinearAttention, Mixture
from .tables import SHORTEST_SPAN
from .tiles import FEW_ROWS, FEWEST_ROWS, PROMPT_ROWS

if TYPE_CHECKING:
    from .attention import BatchedAttention

LONG_ROW = 16_411  # tokens. Each span then takes several turns of its loop, and the last one ends within a block
LONG_DRAFT_ROW = 4_300  # the same before a draft, where two turns of the loop suffice
NEAR_A_TIE = 0.2  # in deviations of a router's logits: so near, rounding may decide between two experts


def row_counts(max_batch: int) -> list[int]:
    """One batch for each size of tile that will run."""
    return [min(2, max_batch), *(rows + 1 for rows in (FEWEST_ROWS, FEW_ROWS) if max_batch > rows)]


def compare(what: str, got: Tensor, expected: Tensor, tolerance: float) -> None:
    if not agrees(got, expected, tolerance):
        raise KernelError(Text("in a test, {what} gave another result than the plain path", what=what))


def try_card(device: torch.device, dtype: torch.dtype) -> None:
    """A small product, which shows whether Triton works at all before any time goes into loading a model."""
    layer, values = (
        PackedLinear(96, 48, None),
        (40 * noise(48, 96, dtype=torch.float32, device=device)).clamp(-127, 127),
    )
    layer.matrix = Matrix(INT8_ROWS, 96, values.to(torch.int8), torch.full((48, 1), 0.01, device=device))
    try_product(layer, dtype, 1)


def try_product(layer: PackedLinear, dtype: torch.dtype, most_rows: int) -> None:
    from . import products

    activate(device := layer.weight.device)
    for rows in row_counts(most_rows):
        inputs = noise(rows, layer.in_features, dtype=dtype, device=device)
        ordered = layer.matrix.sort_inputs(inputs)
        expected = torch.cat([linear(ordered, part.unpack(dtype)) for part in layer.matrix.slices()], 1)
        expected = expected if layer.bias is None else expected + layer.bias
        compare(Text("a quantized product"), products.by_multiplying(layer, inputs), expected, TOLERANCES[dtype])


def try_unpacking(layer: PackedLinear, dtype: torch.dtype) -> None:
    from . import products

    activate(layer.weight.device)
    part = layer.matrix.slices()[0]
    compare(Text("unpacking a matrix"), products.unpack(part, dtype), part.unpack(dtype), TOLERANCES[dtype])


def try_experts(module: Any, slots: int, dtype: torch.dtype) -> None:
    """Tries the kernel for a prompt, in which one expert has more tokens than the kernel takes at once."""
    from . import experts

    gate_up, _ = experts.stacks_of(module)
    activate(device := gate_up.values.device)
    tokens = 2 * PROMPT_ROWS + 3
    logits = noise(tokens, module.num_experts, dtype=torch.float32, device=CPU)
    logits[:, -1] = logits.amax(1) + 0.1
    weights, chosen = logits.topk(slots)
    inputs = noise(tokens, gate_up.columns, dtype=dtype, device=device)
    arguments = inputs, put(chosen, device), put(weights.softmax(1).to(dtype), device)
    tolerance = FOR_A_LAYER * TOLERANCES[dtype]
    compare(Text("the experts' kernel"), experts.prefill(module, *arguments), module(*arguments), tolerance)


def try_chunked_delta(mixer: LinearAttention, layout: Layout, index: int, tokens: int) -> None:
    """Compares a chunk's outputs and the states that it leaves, from states that are full of noise."""
    activate(device := layout.recurrent[index])
    hidden, results = noise(1, tokens, mixer.module.hidden_size, dtype=layout.dtype, device=device), []
    noisy = NoisyCaches(replace(layout, devices={}, recurrent={index: device}), 0, 1, own_states=False)
    for forward in (mixer.prefill, mixer.module.forward):
        noisy.reset()
        output = forward(hidden_states=hidden, cache=noisy.caches[0])
        results.append([output[0].cpu(), *(state.cpu() for state in noisy.states[index])])
    for got, expected in zip(*results, strict=True):
        compare(Text("the delta rule's kernel"), got, expected, FOR_A_LAYER * TOLERANCES[layout.dtype])


def try_attention(batched: "BatchedAttention", layer: int, max_batch: int, room: int) -> None:
    """Tries a row as long as a video's, a row of one span and a short row, each with a cache of its own."""
    layout = batched.layout
    ranges = [(3, _fitting(layout, LONG_ROW, room)), (0, SHORTEST_SPAN + 6), (0, 3)][:max_batch]
    _try_rows(
        batched, layer, lambda: [Row(0, 0, noisy_layer(layout, layer, end), end - 1, start) for start, end in ranges]
    )


def try_drafts_attention(batched: "BatchedAttention", layer: int, count: int, tokens: int, room: int) -> None:
    """Tries so many rows that share a cache of about so many tokens. The last span begins among those rows."""
    end = _fitting(batched.layout, tokens, room) // SHORTEST_SPAN * SHORTEST_SPAN + 1

    def rows() -> list[Row]:
        cache = noisy_layer(batched.layout, layer, end)
        return [Row(0, 0, cache, index) for index in range(end - count, end)]

    with attention.verifying():
        _try_rows(batched, layer, rows)


def _fitting(layout: Layout, tokens: int, room: int) -> int:
    """Lowers `tokens` until the card's `room` in bytes can hold one layer's cache of them twice."""
    token_bytes = 2 * layout.heads * layout.size * layout.dtype.itemsize
    return min(tokens, max(room // (2 * token_bytes), SHORTEST_SPAN + 6))


def _try_rows(batched: "BatchedAttention", layer: int, new_rows: Callable[[], list[Row]]) -> None:
    layout = batched.layout
    activate(device := layout.devices[layer])

    def attend(way: "BatchedAttention | None") -> list[Tensor]:
        rows = new_rows()
        query, key, value = [
            noise(len(rows), heads, 1, layout.size, dtype=layout.dtype, device=device, seed=seed)
            for seed, heads in enumerate((batched.heads, layout.heads, layout.heads), start=1)
        ]
        (batch := DecodeBatch(rows, put, way)).begin()
        output = batch.attention(SimpleNamespace(layer_idx=layer, is_causal=True), query, key, value, None)
        last_rows = {id(row.cache): row for row in rows}.values()
        cached = [half for row in last_rows for half in row.cache.span(layer, 0, row.index + 1)]
        return [output.cpu(), *(half[0].transpose(0, 1).cpu() for half in cached)]

    for got, expected in zip(attend(batched), attend(None), strict=True):
        compare(Text("batched attention"), got, expected, TOLERANCES[layout.dtype])


def try_drafts_delta(mixer: LinearAttention, family: Any, batched: "BatchedAttention", layer: int, count: int) -> None:
    """Compares the output of so many consecutive tokens, and the states that each of them leaves."""
    layout = batched.layout
    activate(device := layout.recurrent[layer])
    caches = NoisyCaches(layout, count, count, own_states=True).caches
    normed = noise(count, family.text.hidden_size, dtype=layout.dtype, device=device)
    output, states = family.advance_in_turn(mixer.module, normed[:, None], *caches[0].states[layer])
    expected = [one.cpu() for one in (output, *states)]
    with attention.verifying():
        batched.tables.fill([Row(0, 0, cache, index) for index, cache in enumerate(caches)])
        output = mixer(normed, (normed, normed)).float().sum(1)
    states = [torch.cat([cache.states[layer][part].cpu() for cache in caches]) for part in (0, 1)]
    for got, wanted in zip((output, *states), expected, strict=True):
        compare(Text("the fused layer"), got, wanted, FOR_A_LAYER * TOLERANCES[layout.dtype])


def try_layer(fused: FusedLayer, batched: "BatchedAttention", index: int, rotated: int, rows: int) -> None:
    """Compares what the layer adds, its queries, and what it leaves in the caches.

    Each row attends to its own token alone. With real weights, a softmax over noise would magnify rounding.
    """
    layout, results = batched.layout, []
    activate(device := (layout.devices | layout.recurrent)[index])
    noisy = NoisyCaches(layout, rows, rows, own_states=True)
    batch = [Row(0, 0, cache, row, row) for row, cache in enumerate(noisy.caches)]
    hidden = noise(rows, 1, len(fused.layer.input_layernorm.weight), dtype=layout.dtype, device=device) / 32
    angles = noise(rows, 1, rotated // 2, dtype=layout.dtype, device=device, seed=1).repeat(1, 1, 2)
    with _same_experts(fused):
        for forward, step in ((fused, _Step(batch, put, batched)), (fused.plain, _Step(batch, put))):
            noisy.reset()
            with attention.decoding(step.attention), step.watching():
                states = BatchStates(step) if layout.recurrent else None
                output = forward(hidden, position_embeddings=(angles.cos(), angles.sin()), cache=states)
            results.append([(output.float() - hidden).cpu(), *step.queries, *step.cached(index)])
    for got, expected in zip(*results, strict=True):
        compare(Text("the fused layer"), got, expected, FOR_A_LAYER * TOLERANCES[layout.dtype])


class _Step(DecodeBatch):
    """A decode step that keeps the queries which reach attention."""

    queries: list[Tensor]

    def attention(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        self.queries.append(query.cpu())
        return super().attention(module, query, key, value, scale)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self.queries = []
        self.begin()
        with contextlib.ExitStack() as stack:
            stored = stack.enter_context(_recording(self.batched, "store")) if self.batched else []
            yield
        self.queries += [queries.cpu() for queries in stored]

    def cached(self, layer: int) -> list[Tensor]:
        cache = self.rows[0].cache
        if layer in cache.states:
            return [torch.cat([row.cache.states[layer][part].cpu() for row in self.rows]) for part in (0, 1)]
        return [one[0].transpose(0, 1).cpu() for one in cache.span(layer, 0, len(self.rows))]


@contextlib.contextmanager
def _recording(owner: Any, name: str) -> Iterator[list[Any]]:
    """Collects what one of an object's methods returns."""
    method, results = getattr(owner, name), list[Any]()

    def recorded(*arguments: Any) -> Any:
        results.append(method(*arguments))
        return results[-1]

    setattr(owner, name, recorded)
    try:
        yield results
    finally:
        delattr(owner, name)


@contextlib.contextmanager
def _same_experts(fused: FusedLayer) -> Iterator[None]:
    """Has the plain router take the experts that the kernel took, once they are seen to be among the likeliest."""
    if not isinstance(mixture := fused.feed_forward, Mixture):
        yield
        return

    def follow(_: Any, __: Any, outputs: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        (logits, weights, own), chosen = outputs, routes[0][0].long()
        taken, best = (logits.float().gather(1, experts) for experts in (chosen, own))
        if ((best - taken).abs() > NEAR_A_TIE * logits.float().std(1, keepdim=True)).any():
            raise KernelError(Text("in a test, the router's kernel chose other experts than the plain path"))
        return logits, taken.softmax(1).to(weights.dtype), chosen

    with _recording(mixture, "route") as routes, mixture.module.gate.register_forward_hook(follow):
        yield
