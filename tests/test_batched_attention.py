"""The Triton kernels of a decode step, as far as a machine without a card can test them."""

import itertools
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from models.engine import batched_attention
from models.engine.batched_attention import SPANS, BatchedAttention, cut_into_spans
from models.engine.decode import DecodeBatch
from models.engine.kv_cache import KVCache, Layout, Row
from tests import stock
from tests.harness import running, user
from tests.program import ROOT

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def assert_like_sdpa(device, dtype, heads, kv_heads, size, lengths):
    """In a batch with one row of padding, in the later of two layers, against SDPA on the CPU in float32."""
    torch.manual_seed(0)
    inputs = [torch.randn(len(lengths) + 1, count, 1, size).to(dtype) for count in (heads, kv_heads, kv_heads)]
    inputs[0] *= 3  # so that a few keys matter, and a missed one shows
    past = [torch.randn(2, 1, kv_heads, length - 1, size).to(dtype) for length in lengths]
    results = []
    for place, kind, rows in ((device, dtype, len(lengths) + 1), (torch.device("cpu"), torch.float32, len(lengths))):
        layout = Layout({1: place, 3: place}, kv_heads, size, kind)
        batch = DecodeBatch([], None, None if results else BatchedAttention(layout, rows))
        for length, keys_and_values in zip(lengths, past, strict=True):
            (cache := KVCache(layout)).resize(length + 2)
            for buffer in cache.buffers.values():
                buffer.fill_(torch.nan)
            cache.update(*keys_and_values, 3)
            batch.rows.append(Row(0, 0, cache, length - 1))
        batch.begin()
        module = SimpleNamespace(layer_idx=3, is_causal=True)
        output = batch.attention(module, *(tensor[:rows].to(place, kind) for tensor in inputs), None)
        assert not output[len(lengths) :].any()
        tensors = [output[: len(lengths)], *(buffer for row in batch.rows for buffer in row.cache.buffers.values())]
        results.append([tensor.float().cpu() for tensor in tensors])
    torch.testing.assert_close(*results, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype], equal_nan=True)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 99), st.integers(1, 200_000)), min_size=1, max_size=32))
def test_spans_cover_each_row_once_and_fit_the_table(rows):
    cuts = cut_into_spans(ranges := [(start, start + length) for start, length in rows])
    assert sum(map(len, cuts)) <= SPANS + len(rows) and max(map(len, cuts)) <= SPANS
    for (start, end), spans in zip(ranges, cuts, strict=True):
        assert (spans[0][0], spans[-1][1]) == (start, end) and all(first < last for first, last in spans)
        assert all(one[1] == following[0] for one, following in itertools.pairwise(spans))


@pytest.mark.slow
def test_the_kernels_agree_with_sdpa_in_tritons_interpreter():
    pytest.importorskip("triton")
    code = f"""if True:
        import torch
        from {__name__} import assert_like_sdpa
        assert_like_sdpa(torch.device("cpu"), torch.float32, 6, 2, 24, [1, 64, 65, 4200])
        assert_like_sdpa(torch.device("cpu"), torch.float16, 2, 2, 16, [130])
    """
    env = os.environ | {"TRITON_INTERPRET": "1"}  # read as the kernels are defined
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def no_compiler(*_):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        pytest.param(no_compiler, "C compiler", marks=pytest.mark.slow),
        (lambda self, module, query, *_: query.transpose(1, 2), "another result"),
    ],
)
def test_a_kernel_that_fails_its_trial_costs_neither_the_answer_nor_the_graphs(
    kernel, said, checkpoint, rig, monkeypatch
):
    pytest.importorskip("triton")
    rig("24GiB").attach()
    monkeypatch.setattr(batched_attention, "is_available", lambda layout: True)
    monkeypatch.setattr(BatchedAttention, "attention", kernel)
    with running(folder := checkpoint("qwen2-4")) as model:
        assert model.ask(user("Go on."), tokens=3).ids == stock.answer(folder, [user("Go on.")], [], 3)[1]
    assert model.plan.graphs and any("row by row" in note and said in note for note in model.plan.notes)
