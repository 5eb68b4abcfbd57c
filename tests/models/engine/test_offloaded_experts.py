"""Experts in host memory, and experts in 4 bits, on simulated cards."""

from dataclasses import replace

import pytest
import torch

from models.checkpoints.formats import INT4_GROUPS
from models.engine import offloading
from models.engine.kernels.cpu.experts import Experts
from models.engine.loading.rounding import rounded
from tests.support import packing, stock
from tests.support.harness import running, said, user
from tests.support.offloading import BUILDERS, OPTIONS, tight_rig

slow = pytest.mark.slow
LONG = "The quick brown fox jumps over the lazy dog, 1 2 3. " * 3  # several chunks


@pytest.fixture(scope="session")
def mixture(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixtures")
    return lambda name: root / name if (root / name).exists() else BUILDERS[name](root / name)


def ask_like_stock(model, folder, *messages):
    reply = model.ask(*messages, tokens=4)
    assert (reply.prompt_tokens, reply.ids) == stock.answer(folder, messages, tuple(reply.media), 4)
    return reply


@pytest.mark.parametrize(
    ("name", "cards", "left_out", "triton", "options"),
    [
        ("qwen3-moe", 1, 3, False, {}),
        pytest.param("qwen3-moe", 2, 2, False, {"kernels": "off", "graphs": "off"}, marks=slow),
        pytest.param("qwen3.5-moe", 2, 2, False, {}, marks=slow),
        pytest.param("qwen3-moe", 1, 6.5, False, {}, marks=slow),
        pytest.param("qwen3-moe", 1, 2, True, {}, marks=slow),
    ],
)
def test_offloaded_experts_give_stocks_tokens_within_the_plan(
    name, cards, left_out, triton, options, mixture, files, rig, tmp_path
):
    folder, options = mixture(name), OPTIONS | options
    machine = tight_rig(tmp_path / "tight", folder, cards, left_out, options, triton=triton, broken_peer=True).attach()
    with running(folder, **options) as model:
        first = ask_like_stock(model, folder, question := user(files["photo"], LONG[: 20 if triton else None]))
        assert ask_like_stock(model, folder, question, said(first), user("Why?")).cached_tokens
        together = model.ask_together(user("One"), user("Another"), tokens=3)
        assert [one.ids for one in together] == [model.ask(user(text), tokens=3).ids for text in ("One", "Another")]
    layers = offloading.offloaded_in(model.runner.model)
    assert sum(len(layer.memory) for layer in layers) == model.plan.offloaded_bytes == model.plan.shares[-1].weights > 0
    assert all(isinstance(layer.on_host, Experts) == ("kernels" not in options) for layer in layers)
    assert (model.plan.kernels, model.plan.graphs) == (triton, "graphs" not in options), model.plan.notes
    for share, card in zip(model.plan.shares, machine.cards, strict=False):
        assert card.peak_ever <= share.planned
    assert (machine.races, machine.early_frees) == (0, 0)


def test_a_chunk_is_sent_each_layer_once_and_ahead_and_a_token_none(mixture, rig, tmp_path, monkeypatch):
    folder, sent, send = mixture("qwen3-moe"), [], offloading.Staging._send
    tight_rig(tmp_path / "tight", folder, 1, 3, OPTIONS).attach()
    with running(folder, **OPTIONS) as model:
        chunk = 64
        model.engine.shape = replace(model.engine.shape, chunk=chunk)
        layers = offloading.offloaded_in(model.runner.model)
        model.ask(user("7" * chunk), tokens=1)
        monkeypatch.setattr(offloading.Staging, "_send", lambda *call: sent.append(call[1]) or send(*call))
        model.ask(user("Hi"), tokens=8)
        assert not sent
        model.ask(user("8" * (3 * chunk - 10)), tokens=1)
    assert sent == 3 * (layers[2:] + layers[:2])


@slow
@pytest.mark.parametrize("form", ["8bit", "4bit", "fp8"])
def test_packed_experts_answer_alike_on_the_host_and_on_the_card(form, mixture, rig, tmp_path):
    folder, options, is_stored = mixture("qwen3-moe"), OPTIONS | {"quantize": form}, form == "fp8"
    if is_stored:
        folder, options = packing.in_fp8_blocks(folder, tmp_path / "fp8")[0], OPTIONS
    answers = []
    for left_out in (-1, 2):
        tight_rig(tmp_path / "tight", folder, 1, left_out, options, triton=is_stored).attach()
        with running(folder, **options) as model:
            answers.append(model.ask(user(LONG[:40]), tokens=3).ids)
        assert bool(model.plan.offloaded_bytes) == (left_out > 0)
    assert answers[0] == answers[1]


@slow
@pytest.mark.parametrize("name", BUILDERS)
def test_4_bits_give_the_same_tokens_on_the_kernels_the_plain_path_and_the_cpu(name, mixture, rig):
    answers = []
    for triton, gpus in ((True, "all"), (False, "all"), (False, "cpu")):
        machine = rig("24GiB", triton=triton).attach()
        with running(mixture(name), quantize="4bit", gpus=gpus, context=256) as model:
            answers.append(model.ask(user("What is this?"), tokens=3).ids)
        assert model.plan.kernels == (triton or gpus == "cpu"), model.plan.notes
        assert gpus == "cpu" or machine.cards[0].peak_ever <= model.plan.shares[0].planned
    assert answers[0] == answers[1] == answers[2]


@pytest.mark.parametrize("columns", [32, 75, 128])
def test_rounding_to_4_bits_errs_by_half_a_step_at_most(columns):
    weights = torch.randn(6, columns, generator=torch.Generator().manual_seed(columns))
    weights[0], weights[1], weights[2], weights[3] = 0, weights[1].abs() + 5, -weights[2].abs(), weights[3] * 1e-6
    matrix = rounded(weights, INT4_GROUPS)
    steps = matrix.scales.float().repeat_interleave(32, 1)[:, :columns]
    assert ((matrix.unpack(torch.float32) - weights).abs() <= 0.52 * steps + 5e-7).all()
    assert [tensor.nbytes for tensor in matrix.tensors.values()] == INT4_GROUPS.sizes(6, columns)
