"""Each Triton kernel beside plain PyTorch, in Triton's interpreter. `test_real_cards.py` runs the same on a card."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from models.checkpoints.formats import INT8_ROWS, Format
from models.engine.joining import join
from models.engine.kernels import chunked_delta, products, trials
from models.engine.kernels import experts as expert_kernels
from models.engine.kernels.attention import BatchedAttention
from models.engine.kernels.tables import SPANS, cut_into_spans
from models.engine.kernels.tiles import rows_at_once
from models.engine.kv_cache import KVCache, Layout
from models.engine.packed import Matrix, PackedLinear
from tests.support.kernel_checks import (
    CARD,
    FORMATS,
    TOLERANCES,
    assert_close,
    assert_experts_like_plain,
    assert_like_sdpa,
    assert_product_like_plain,
    random_matrix,
)


@pytest.fixture
def machine(rig):
    return rig("24GiB", triton=True).attach()


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 99), st.integers(1, 200_000)), min_size=1, max_size=32))
def test_spans_cover_each_row_once_and_fit_the_table(rows):
    cuts = cut_into_spans(ranges := [(start, start + length) for start, length in rows])
    assert sum(map(len, cuts)) <= SPANS + len(rows) and max(map(len, cuts)) <= SPANS
    for (start, end), spans in zip(ranges, cuts, strict=True):
        assert (spans[0][0], spans[-1][1]) == (start, end) and all(first < last for first, last in spans)
        assert all(one[1] == following[0] for one, following in itertools.pairwise(spans))


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "size", "lengths"),
    [
        (torch.float32, 6, 2, 24, [1, 64, 65, 4200]),
        (torch.float16, 2, 2, 16, [130]),
        (torch.bfloat16, 7, 1, 80, [70, 3]),
    ],
)
def test_attention_agrees_with_sdpa(dtype, heads, kv_heads, size, lengths, machine):
    assert_like_sdpa(CARD, dtype, heads, kv_heads, size, lengths)


def test_a_draft_with_more_queries_than_one_program_holds(machine):
    batched = BatchedAttention(Layout({0: CARD}, 1, 16, torch.float32), 7, 8)
    trials.try_drafts_attention(batched, 0, 8, 128, 1 << 30)  # raises if the plain path gives another result


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("format", FORMATS, ids=lambda format: f"{format.kind}-{format.group}")
def test_products_at_widths_and_batches_that_no_tile_divides(format, dtype, machine):
    for rows, outputs, columns in ((1, 70, 1100), (35, 6, 129), (16, 128, 256)):  # the first is split
        assert_product_like_plain(format, dtype, rows, outputs, columns)


@pytest.mark.parametrize(
    ("format", "dtype"), [(INT8_ROWS, torch.bfloat16), (FORMATS[2], torch.float16), (FORMATS[4], torch.float32)]
)
def test_experts_at_widths_and_batches_that_no_tile_divides(format, dtype, machine):
    assert_experts_like_plain(format, dtype, tokens=1, experts=5, slots=3, width=72, inner=40)
    assert_experts_like_plain(format, dtype, tokens=70, experts=3, slots=2, width=40, inner=24)


def test_every_fp8_number_is_read_exactly_on_a_card_without_fp8(machine):
    values = torch.tensor([[byte for byte in range(-128, 128) if byte & 127 != 127]], dtype=torch.int8)
    matrix = Matrix(Format("fp8"), values.shape[1], values, torch.ones(1, 1)).to(CARD)
    for dtype in TOLERANCES:
        assert torch.equal(products.unpack(matrix, dtype).cpu(), values.view(torch.float8_e4m3fn).to(dtype))


@pytest.mark.parametrize("group", [0, 16, 128])
def test_every_4_bit_number_less_every_zero_point_is_read_exactly(group, machine):
    torch.manual_seed(0)
    matrix, _ = random_matrix(Format("int4", group, 1, "float16", has_zeros=True), 16, 384)
    matrix.scales.fill_(1)
    matrix.zeros.copy_((torch.arange(16)[:, None] + torch.arange(matrix.zeros.shape[1])) % 16 - 8)
    inputs, expected = torch.eye(384)[5::48], matrix.unpack(torch.float32).cpu()
    for dtype in TOLERANCES:
        assert torch.equal(products.unpack(matrix, dtype).cpu().float(), expected)
        product = products.multiply(inputs.to(CARD, dtype), matrix, None)
        assert torch.equal(product.cpu().float().sum(1), inputs @ expected.T)


@pytest.mark.parametrize("max_batch", [1, 8, 9, 16, 17, 64])
def test_the_trials_cover_every_size_of_tile(max_batch):
    tried = trials.row_counts(max_batch)
    assert set(map(rows_at_once, tried)) == set(map(rows_at_once, range(1, max_batch + 1))) and max(tried) <= max_batch


def test_a_router_whose_logits_overflowed_still_names_different_experts(machine):
    logits = torch.tensor([[torch.nan] * 5, [-torch.inf] * 5, [torch.inf, 0, torch.nan, torch.inf, 1]])
    for row in expert_kernels.route(logits.to(CARD), 3)[0].tolist():
        assert len(set(row)) == 3 and set(row) <= set(range(5))


def test_an_expert_that_several_rows_choose_is_read_once(machine):
    module = SimpleNamespace(
        num_experts=4, gate_up_proj=torch.ones(4, 64, 64).to(CARD), down_proj=torch.ones(4, 64, 32).to(CARD)
    )
    hidden, chosen = torch.ones(6, 64).to(CARD), torch.tensor([[0, 2]] * 6, dtype=torch.int32).to(CARD)
    weights, before = torch.ones(6, 2).to(CARD), machine.bytes_moved
    expert_kernels.decode(module, hidden, chosen, weights)
    assert machine.bytes_moved - before < 1.2 * (module.gate_up_proj.nbytes + module.down_proj.nbytes) / 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_on_a_cpu_8_bit_rows_keep_16_bits_of_their_inputs(dtype):
    torch.manual_seed(0)
    layer, inputs = PackedLinear(100, 30, None), torch.randn(3, 1, 100).to(dtype)
    inputs[0, 0, 7], inputs[1] = 200, 0  # an outlier, and a row of zeros
    layer.matrix = Matrix(
        INT8_ROWS, 100, torch.randint(-127, 128, (30, 100), dtype=torch.int8), torch.rand(30, 1) / 700
    )
    expected = inputs.double() @ (layer.matrix.values * layer.matrix.scales).double().T
    torch.testing.assert_close(layer(inputs).double(), expected, atol=0.01, rtol=TOLERANCES[dtype])


def test_an_expert_that_lies_beyond_two_to_the_31_weights_is_read(machine):
    """Offsets in 32 bits would wrap there. The memory before that expert is never touched."""
    count, hidden = 2**31 // (64 * 64) + 2, torch.randn(1, 64)
    stacks = [torch.empty(count, 64, columns, dtype=torch.float16, device=CARD) for columns in (64, 32)]
    gate_up, down = (torch.randn(stack.shape[1:]).half() / 8 for stack in stacks)
    stacks[0][-1].copy_(gate_up), stacks[1][-1].copy_(down)
    module = SimpleNamespace(num_experts=count, gate_up_proj=stacks[0], down_proj=stacks[1])
    chosen, weights = torch.tensor([[count - 1]], dtype=torch.int32), torch.ones(1, 1).half()
    got = expert_kernels.decode(module, hidden.half().to(CARD), chosen.to(CARD), weights.to(CARD))
    gate, up = (hidden @ gate_up.float().T).chunk(2, 1)
    expected = (torch.nn.functional.silu(gate) * up) @ down.float().T
    torch.testing.assert_close(got.cpu().float()[:, 0], expected, atol=0.02, rtol=0.02)


def test_the_longest_published_head_stays_within_a_grid(machine, monkeypatch):
    """Gemma's has 262,144 rows, and only the first side of a grid may pass 65,535."""
    grids = []
    monkeypatch.setattr("virtual_cuda.kernels.interpret", lambda kernel, grid, *_, **__: grids.append(grid) or [])
    matrix = Matrix.empty(FORMATS[4], 262_144, 128, CARD)
    products.multiply(torch.ones(1, 128, device=CARD), matrix, None)
    products.unpack(matrix, torch.float16)
    assert len(grids) == 2 and max(max(grid[1:]) for grid in grids) <= 65_535


@pytest.mark.parametrize(
    ("dtype", "key_size", "lengths"),
    [(torch.float32, 72, (35, 1)), (torch.float32, 8, (2, 130)), (torch.bfloat16, 16, (70, 3))],
)
def test_the_chunked_delta_rule_is_transformers_from_chunk_to_chunk(dtype, key_size, lengths, machine):
    """The tokens are much alike and the state hardly decays, as in a still video. That is hardest on the solver."""
    from transformers import Qwen3_5TextConfig
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

    torch.manual_seed(0)
    sizes = {"linear_key_head_dim": key_size, "linear_value_head_dim": 20}
    config = Qwen3_5TextConfig(hidden_size=32, linear_num_key_heads=1, linear_num_value_heads=2, **sizes)
    module = Qwen3_5GatedDeltaNet(config, 0).requires_grad_(False)
    module.A_log.copy_(torch.tensor([-6.0, 2.0]))
    module.norm.weight.uniform_(0.5, 2)
    hidden = torch.randn(32) + 0.2 * torch.randn(1, sum(lengths), 32)
    expected, shapes = module(hidden).double(), ((module.conv_dim, 4), (2, key_size, 20))
    module.to(CARD, dtype)
    (cache := KVCache(Layout({}, 1, 1, dtype, {0: CARD}, shapes))).resize(0)
    joined = join([module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a], 1 << 20)
    chunks = hidden.to(CARD, dtype).split(lengths, 1)
    assert_close(torch.cat([chunked_delta.forward(module, joined, one, cache) for one in chunks], 1), expected, dtype)


@pytest.mark.parametrize(("tokens", "unpackings"), [(products.SHORT_CHUNK, 0), (products.SHORT_CHUNK + 1, 1)])
def test_int8_is_unpacked_by_the_kernel_and_only_for_a_long_chunk(tokens, unpackings, machine, monkeypatch):
    calls, unpack, layer = [], products.unpack, PackedLinear(64, 32, None)
    monkeypatch.setattr(products, "unpack", lambda *given: calls.append(1) or unpack(*given))
    monkeypatch.setattr(Matrix, "unpack", None)
    (layer.matrix, weights), inputs = random_matrix(INT8_ROWS, 32, 64), torch.randn(tokens, 64)
    assert_close(products.for_a_chunk(layer, inputs.to(CARD)), inputs.double() @ weights.T, torch.float32)
    assert len(calls) == unpackings
