"""Each kernel beside plain PyTorch, for the interpreter and for a real card alike."""

from dataclasses import replace
from types import SimpleNamespace

import torch

from models.checkpoints.formats import INT8_ROWS, Format
from models.engine.decode import DecodeBatch
from models.engine.kernels import experts as expert_kernels
from models.engine.kernels import products, sums
from models.engine.kernels.attention import BatchedAttention
from models.engine.kv_cache import KVCache, Layout, Row
from models.engine.packed import Matrix, PackedExperts, PackedLinear

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


CARD, CPU = torch.device("cuda", 0), torch.device("cpu")


FORMATS = [
    INT8_ROWS,
    Format("int8", 64, 1, "float16", has_zeros=True),
    Format("fp8", 128, 128),
    Format("fp8"),
    Format("int4", 128, 1, "float16", has_zeros=True),
    Format("int4", 32, 1, "bfloat16"),
    Format("int4", 256, 1, "float32", is_reordered=True),
]


def random_matrix(format, rows, columns):
    """A matrix on the card, and its weights in float64 as `Format` defines them."""
    matrix = Matrix.empty(format := format.for_rows(rows), rows, columns, CPU)
    matrix.values.random_(-127, 128).masked_fill_((matrix.values & 127 == 127) & (format.kind == "fp8"), 1)  # not NaN
    numbers = matrix.values.view(torch.float8_e4m3fn) if format.kind == "fp8" else matrix.values
    if format.kind == "int4":
        halves = numbers.view(torch.uint8).long()
        numbers = torch.stack([halves % 16, halves // 16], -1).flatten(1)[:, :columns] - 8
    numbers = numbers.double()
    matrix.scales.uniform_(0.5, 2).div_(numbers.std() * columns**0.5)
    blocks = torch.arange(rows)[:, None] // format.block_rows, torch.arange(columns) // (format.group or columns)
    if format.has_zeros:
        numbers -= matrix.zeros.random_(-8, 8)[blocks]
    weights = numbers * matrix.scales[blocks]
    if format.is_reordered:
        weights = weights[:, matrix.order.copy_(torch.randperm(columns)).argsort()]
    return matrix.to(CARD), weights


def assert_close(got, expected, dtype):
    torch.testing.assert_close(got.cpu().double(), expected, atol=2 * TOLERANCES[dtype], rtol=2 * TOLERANCES[dtype])


def assert_product_like_plain(format, dtype, rows, outputs, columns):
    torch.manual_seed(0)
    inputs, bias = torch.randn(rows, columns).to(dtype), torch.randn(outputs).to(dtype)
    layer = PackedLinear(columns, outputs, torch.nn.Parameter(bias.to(CARD), requires_grad=False))
    layer.matrix, weights = random_matrix(format, outputs, columns)
    expected, inputs = inputs.double() @ weights.T + bias, inputs.to(CARD)
    for forward in (PackedLinear.forward, products.by_unpacking, products.by_multiplying):
        assert_close(result := forward(layer, inputs), expected, dtype)
    assert torch.equal(result, products.by_multiplying(layer, inputs))
    gate, up = expected.chunk(2, 1)
    gated = products.multiply(inputs, layer.matrix, layer.bias, gated=True)[:, 0]
    assert_close(gated / 4, torch.nn.functional.silu(gate) * up / 4, dtype)


def assert_experts_like_plain(format, dtype, tokens, experts, slots, width, inner):
    torch.manual_seed(0)
    module, format = (
        PackedExperts(SimpleNamespace(num_experts=experts, act_fn=torch.nn.SiLU())),
        format.for_rows(inner, width),
    )
    module.gate_up_proj, gate_up = random_matrix(
        format := replace(format, is_reordered=False), experts * 2 * inner, width
    )
    module.down_proj, down = random_matrix(format, experts * width, inner)
    hidden, logits = torch.randn(tokens, width).to(dtype), torch.randn(tokens, experts).to(dtype)
    chosen, weights = expert_kernels.route(logits.to(CARD), slots)
    best = logits.double().topk(slots).values
    assert torch.equal(logits.double().gather(1, chosen.cpu().long()), best)
    assert_close(weights, best.softmax(1), dtype)
    gate, up = torch.einsum("tw,eiw->tei", hidden.double(), gate_up.view(experts, -1, width)).chunk(2, 2)
    every = torch.einsum("tei,ewi->tew", torch.nn.functional.silu(gate) * up, down.view(experts, width, -1))
    expected = (every[torch.arange(tokens)[:, None], chosen.cpu()] * best.softmax(1)[..., None]).sum(1)
    hidden = hidden.to(CARD)
    assert_close(sums.add(None, expert_kernels.decode(module, hidden, chosen, weights), dtype), expected, dtype)
    for forward in (expert_kernels.prefill, PackedExperts.forward, PackedExperts.forward_by_copying):
        assert_close(forward(module, hidden, chosen.long(), weights), expected, dtype)


def assert_like_sdpa(device, dtype, heads, kv_heads, size, lengths):
    """In a batch with one row of padding, in the later of two layers, against SDPA on the CPU in float32."""
    torch.manual_seed(0)
    inputs = [torch.randn(len(lengths) + 1, count, 1, size).to(dtype) for count in (heads, kv_heads, kv_heads)]
    inputs[0] *= 3  # so that a few keys matter, and a missed one shows
    past = [torch.randn(2, 1, kv_heads, length - 1, size).to(dtype) for length in lengths]
    results = []
    for place, kind, rows in ((device, dtype, len(lengths) + 1), (torch.device("cpu"), torch.float32, len(lengths))):
        layout = Layout({1: place, 3: place}, kv_heads, size, kind)
        batch = DecodeBatch([], None, None if results else BatchedAttention(layout, heads, rows))
        for length, keys_and_values in zip(lengths, past, strict=True):
            (cache := KVCache(layout)).resize(length + 2)
            for buffer in cache.buffers.values():
                buffer.fill_(torch.nan)
            cache.update(*keys_and_values.to(place), 3)
            batch.rows.append(Row(0, 0, cache, length - 1))
        batch.begin()
        module = SimpleNamespace(layer_idx=3, is_causal=True)
        output = batch.attention(module, *(tensor[:rows].to(place, kind) for tensor in inputs), None)
        assert not output[len(lengths) :].any()
        tensors = [output[: len(lengths)], *(buffer for row in batch.rows for buffer in row.cache.buffers.values())]
        results.append([tensor.float().cpu() for tensor in tensors])
    torch.testing.assert_close(*results, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype], equal_nan=True)
