"""A prompt's layers on simulated cards: how few launches they take, and how the engine does without them."""

import pytest

from models.engine import prefill_layer
from tests.support import stock
from tests.support.harness import running, user

QUESTION = user("7" * 300)


def launches_of_each_chunk(model, machine):
    launches, prefill = [], model.runner.prefill

    def counted(*arguments):
        before, result = machine.launches, prefill(*arguments)
        launches.append(machine.launches - before)
        return result

    model.runner.prefill = counted
    model.ask(QUESTION, tokens=1)
    return launches


@pytest.mark.parametrize(
    ("family", "quantize", "triton", "most"),
    [
        ("qwen2", "none", False, 16),
        pytest.param("qwen2", "8bit", False, 21, marks=pytest.mark.slow),
        pytest.param("qwen3.5", "none", True, 23, marks=pytest.mark.slow),
    ],
)
def test_a_layer_takes_few_launches_and_stays_within_the_plan(family, quantize, triton, most, checkpoint, rig):
    machine = rig("2x24GiB", triton=triton).attach()
    with running(checkpoint(family), quantize=quantize, dtype="bfloat16", graphs="off", context=2048) as model:
        assert launches_of_each_chunk(model, machine)[0] <= most * model.engine.family.text.num_hidden_layers + 40
    assert model.plan.kernels == triton, model.plan.notes
    assert all(card.peak_ever <= share.planned for share, card in zip(model.plan.shares, machine.cards, strict=True))


def test_a_layer_that_is_wrong_on_one_card_gives_way_to_transformers(checkpoint, rig, monkeypatch):
    rotate = prefill_layer._rotate
    monkeypatch.setattr(
        prefill_layer, "_rotate", lambda heads, cos, sin: rotate(heads, cos, -sin if sin.device.index else sin)
    )
    rig("2x24GiB").attach()
    with running(folder := checkpoint("qwen2-2"), graphs="off") as model:
        assert model.ask(QUESTION, tokens=3).ids == stock.answer(folder, [QUESTION], [], 3)[1]
    assert any("transformers' own layers" in note for note in model.plan.notes)


@pytest.mark.parametrize("family", ["qwen3", pytest.param("qwen3.5-moe", marks=pytest.mark.slow)])
def test_in_16_bits_every_kind_of_layer_passes_its_trial(family, checkpoint, rig):
    rig("24GiB").attach()
    with running(checkpoint(family), dtype="bfloat16", graphs="off") as model:
        layers = model.runner.model.get_submodule(model.engine.family.decoder).layers
    assert all(isinstance(layer.forward, prefill_layer.PrefillLayer) for layer in layers)
