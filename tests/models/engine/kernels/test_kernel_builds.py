"""Every kernel compiles for real cards, at the sizes of real models, and fits their registers and shared memory."""

import ast
import contextlib
import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from models.checkpoints.formats import INT8_ROWS, Format
from models.engine import kernels
from models.engine.attention import verifying
from models.engine.kernels import chunked_delta, delta, experts, products, sums
from models.engine.kernels.attention import BatchedAttention, HeadNorms
from models.engine.kv_cache import Layout
from models.engine.packed import Matrix, PackedExperts
from models.engine.transfer import CPU
from tests.support.compiling import compiling_for

SHARED_MEMORY = {(8, 0): 163, (8, 6): 99, (8, 9): 99, (9, 0): 227, (12, 0): 99}  # KiB for a program, by NVIDIA's guide
GPTQ, FP8_BLOCKS = Format("int4", 128, 1, "float16", has_zeros=True), Format("fp8", 128, 128)
FORMATS = [INT8_ROWS, GPTQ, FP8_BLOCKS, Format("int4", 32, 1, "bfloat16", has_zeros=True)]
RARER_FORMATS = [Format("fp8"), Format("int8", 128, 1, "float16", has_zeros=True), Format("int4", 64, 1, "float32")]
DRAFTING = [(28, 4, 128, False), (64, 8, 128, False), (24, 4, 256, True)]  # Qwen2-VL-7B, the 72B and Qwen3.6-27B


def launch_products(dtype, formats, batches):
    """Qwen2-VL-7B's, and then widths that no tile divides."""
    for format in formats:
        for rows, gated in itertools.product(batches, (False, True)):
            matrix, bias = Matrix.empty(format, 4608, 3584, CPU), None if gated else torch.empty(4608, dtype=dtype)
            products.multiply(torch.empty(rows, 3584, dtype=dtype), matrix, bias, gated)
        products.unpack(matrix, dtype)
        odd = Matrix.empty(format.for_rows(1282), 1282, 3420, CPU)
        products.multiply(torch.empty(batches[-1], 3420, dtype=dtype), odd, None)


def launch_experts(dtype, formats, batches):
    """Qwen3-VL-30B-A3B's."""
    plain = {
        "gate_up_proj": torch.empty(2, 1536, 2048, dtype=dtype),
        "down_proj": torch.empty(2, 2048, 768, dtype=dtype),
    }
    modules = [SimpleNamespace(num_experts=2, act_fn=None, **plain)]
    for format in formats:
        modules.append(packed := PackedExperts(modules[0]))
        packed.gate_up_proj, packed.down_proj = (
            Matrix.empty(format, 3072, 2048, CPU),
            Matrix.empty(format, 4096, 768, CPU),
        )
    for module, rows in itertools.product(modules, batches):
        hidden, (chosen, weights) = (
            torch.empty(rows, 2048, dtype=dtype),
            experts.route(torch.empty(rows, 128, dtype=dtype), 8),
        )
        experts.decode(module, hidden, chosen, weights)
        experts.prefill(module, hidden, chosen.long(), weights)


def launch_attention(dtype, heads, kv_heads, size, rotated, is_gated):
    batched, weight = (
        BatchedAttention(Layout({0: CPU}, kv_heads, size, dtype), heads, 2),
        torch.empty(size, dtype=dtype),
    )
    widths = [heads * size * (1 + is_gated), kv_heads * size, kv_heads * size]
    query, key, value = torch.empty(2, 7, sum(widths)).split(widths, 2)
    rotation = (torch.empty(2, 1, rotated, dtype=dtype),) * 2 if rotated else None
    queries = batched.store(0, query, key, value, rotation, HeadNorms(weight, weight, 1e-6, is_gated))
    batched.attend(0, queries, None, query if is_gated else None)
    return batched


def launch_verifying(dtype, models, counts):
    for (heads, kv_heads, size, is_gated), count in itertools.product(models, counts):
        batched = BatchedAttention(Layout({0: CPU}, kv_heads, size, dtype), heads, count)
        gated_query = torch.empty(count, 7, 2 * heads * size) if is_gated else None
        with verifying():
            batched.attend(0, torch.empty(count, heads, size, dtype=dtype), None, gated_query)


def launch_the_rest(dtype):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype)

    for width in (3584, 8192):
        for update in (None, torch.empty(2, 8, width)):
            sums.add_and_normalize(empty(2, width), update, empty(width), 1e-6, zero_centered=width == 8192)
    sums.add(empty(2, 2048), empty(2, 8, 2048), dtype, torch.empty(2, 2, 2048), empty(2, 1, 1))
    sums.activate(empty(2, 1, 18944), empty(2, 1, 18944), dtype)
    for sizes in ((64, 8, 128, 128, False), (32, 32, 80, 0, False), (9, 3, 64, 64, False), (16, 4, 256, 64, True)):
        batched = launch_attention(dtype, *sizes)  # of the 72B, OPT, SmolVLM2 and Qwen3.5-9B
    module = SimpleNamespace(
        num_k_heads=16,
        num_v_heads=32,
        head_k_dim=128,
        head_v_dim=128,
        value_dim=4096,
        conv1d=SimpleNamespace(weight=empty(8192, 1, 4)),
        norm=SimpleNamespace(weight=empty(128)),
        dt_bias=empty(32),
        A_log=empty(32),
        layer_norm_epsilon=1e-6,
        layer_idx=0,
    )
    for step_kind in (contextlib.nullcontext, verifying):
        with step_kind():
            delta.advance(module, batched.tables, *torch.empty(2, 3, 12352).split([8192, 4096, 32, 32], 2))
    inputs, _, strength, step = empty(1024, 12352).split([8192, 4096, 32, 32], 1)
    mixed = chunked_delta.convolve(inputs, module.conv1d.weight, empty(8192, 4))
    chunked_delta.apply_delta_rule(module, mixed, strength, step, torch.empty(32, 128, 128))


def launched_kernels():
    """Those functions of the package that Triton compiles, and that no other of them calls."""
    trees = [ast.parse(path.read_text()) for path in Path(kernels.__file__).parent.glob("*.py")]
    jitted = [
        node
        for tree in trees
        for node in tree.body
        if any("triton.jit" in ast.unparse(one) for one in getattr(node, "decorator_list", []))
    ]
    called = {node.id for function in jitted for node in ast.walk(function) if isinstance(node, ast.Name)}
    return {function.name for function in jitted} - called


def cases():
    for capability, dtype in itertools.product(SHARED_MEMORY, ("bfloat16", "float16", "float32")):
        if dtype == "bfloat16" or capability in ((8, 6), (9, 0)):
            yield pytest.param(capability, dtype, True, marks=pytest.mark.slow, id="{}.{}-".format(*capability) + dtype)
    yield pytest.param((8, 6), "bfloat16", False, id="8.6-briefly")


@pytest.mark.parametrize(("capability", "dtype", "is_thorough"), list(cases()))
def test_every_kernel_compiles_and_fits(capability, dtype, is_thorough):
    dtype, batches = getattr(torch, dtype), [1, 16, 32] if is_thorough else [1]
    with compiling_for(capability) as compiled:
        launch_products(dtype, FORMATS + RARER_FORMATS if is_thorough else FORMATS[:3], batches)
        launch_experts(dtype, FORMATS if is_thorough else [], batches)
        launch_the_rest(dtype)
        launch_verifying(dtype, DRAFTING if is_thorough else DRAFTING[-1:], (2, 4, 8) if is_thorough else (8,))
    assert {one.name for one in compiled} == launched_kernels()
    for one in compiled:
        assert not one.spilled and one.shared <= SHARED_MEMORY[capability] * 1024, (one.name, one.constants)
        assert "atom." not in one.ptx and "red." not in one.ptx.replace("shared.", ""), one.name
        if one.name.startswith("_multiply") and dtype != torch.float32:
            assert "mma" in one.ptx and ("cp.async" in one.ptx or 3420 in one.constants.values()), one.constants
