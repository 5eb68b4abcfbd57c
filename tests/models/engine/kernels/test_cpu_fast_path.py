"""The CPU's fast path, in the forms that each kind of processor gets, whichever this one is."""

import functools

import pytest
import torch
import transformers
from torch import nn

from models.cpu.arithmetic import Arithmetic
from models.cpu.install import speed_up
from models.index import embedder
from tests.support import checkpoints, stock
from tests.support.harness import running, user
from tests.support.index_model import scene

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
ONEDNN = Arithmetic(onednn=True, by_head=True)
SEEING = [name for name in checkpoints.FAMILIES if not name.startswith("text-")]
FORMS = [
    (Arithmetic(), torch.float32),
    (Arithmetic(by_head=True), torch.bfloat16),
    (Arithmetic(widens=True), torch.bfloat16),
    pytest.param(ONEDNN, torch.float32, marks=needs_onednn),
    pytest.param(Arithmetic(onednn=True, by_head=True, widens=True), torch.bfloat16, marks=needs_onednn),
]


@pytest.fixture
def processor(monkeypatch):
    return lambda arithmetic: monkeypatch.setattr(Arithmetic, "for_processor", lambda *_: arithmetic)


def tower(activation="gelu_pytorch_tanh"):
    """It has 1,089 patches, which are more than a block of queries, and two pictures are more than an MLP's block."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.SiglipVisionConfig(**sizes, image_size=134, patch_size=4, hidden_act=activation)
    return transformers.SiglipVisionModel(config).eval()


@torch.inference_mode()
def features(model):
    pixels = torch.randn(2, 3, 134, 134, generator=torch.Generator().manual_seed(1))
    return model(pixels.to(model.dtype)).last_hidden_state.float()


@pytest.mark.parametrize(("arithmetic", "dtype"), FORMS)
def test_a_fast_tower_is_as_exact_as_the_plain_one(processor, arithmetic, dtype):
    processor(arithmetic)
    exact, model = features(tower()), tower().to(dtype)
    plain_error = (features(model) - exact).norm() / exact.norm()
    assert speed_up([model], dtype, packable=[model.encoder]) == []
    assert (features(model) - exact).norm() / exact.norm() < 1.2 * plain_error + 1e-5
    assert type(model.encoder.layers[0].mlp.activation_fn) is nn.Identity


@needs_onednn
@pytest.mark.parametrize("activation", ["gelu", "silu", "quick_gelu", "relu"])
def test_each_activation_keeps_its_values(processor, activation):
    processor(ONEDNN)
    expected = features(model := tower(activation))
    assert speed_up([model], torch.float32) == []
    torch.testing.assert_close(features(model), expected, atol=1e-4, rtol=0)


@needs_onednn
def test_no_weight_is_held_twice(processor, tmp_path):
    processor(ONEDNN)
    (own := tower()).save_pretrained(tmp_path)
    mapped = type(own).from_pretrained(tmp_path)
    old = torch.multiprocessing.reductions.StorageWeakRef(own.encoder.layers[0].mlp.fc1.weight.untyped_storage())
    for model in (own, mapped):
        speed_up([model], torch.float32, packable=[model.encoder])
    assert own.encoder.layers[0].mlp.fc1.weight.is_mkldnn and old.expired()
    assert not mapped.encoder.layers[0].mlp.fc1.weight.is_mkldnn


@pytest.mark.parametrize("broken", ["linear", "attention"])
@pytest.mark.parametrize("fault", [lambda result: result * 1.01, lambda result: result * torch.nan, lambda _: 1 / 0])
def test_a_failed_trial_leaves_the_plain_path_with_a_note(processor, monkeypatch, broken, fault):
    processor(Arithmetic(by_head=True))
    right, model = getattr(Arithmetic, broken), tower()
    monkeypatch.setattr(Arithmetic, broken, lambda *args, **options: fault(right(*args, **options)))
    [note] = speed_up([model], torch.float32, packable=[model.encoder])
    assert "failed its trial" in note and torch.equal(features(model), features(tower()))


def test_attention_with_a_mask_is_left_to_sdpa(processor):
    class Masked(nn.Module):
        def forward(self, inputs, **options):
            return nn.functional.scaled_dot_product_attention(inputs, inputs, inputs, **options)

    processor(Arithmetic(by_head=True))
    inputs, model = torch.randn(1, 1, 600, 8), Masked()
    speed_up([model], torch.float32)
    for options in ({"is_causal": True}, {"attn_mask": torch.randn(600, 600)}):
        assert torch.equal(model(inputs, **options), Masked()(inputs, **options))


@needs_onednn
@pytest.mark.parametrize(
    ("name", "flags", "dtype", "expected"),
    [
        ("AMD EPYC", "", torch.float32, Arithmetic()),
        ("AMD EPYC", "", torch.bfloat16, Arithmetic(widens=True)),
        ("AMD EPYC", "avx512_bw avx512_bf16", torch.bfloat16, ONEDNN),
        ("Intel Xeon", "avx512_bw avx512_bf16 amx_bf16", torch.bfloat16, Arithmetic(onednn=True)),
        ("Intel Xeon", "avx512_bw", torch.bfloat16, Arithmetic(onednn=True, widens=True)),
    ],
)
def test_the_form_follows_the_processor(name, flags, dtype, expected):
    found = {"architecture": "x86_64", "cpu_name": name} | dict.fromkeys(flags.split(), True)
    assert Arithmetic.for_processor(found, dtype) == expected


@needs_onednn
@pytest.mark.parametrize(
    "family", [name if name == "qwen2" else pytest.param(name, marks=pytest.mark.slow) for name in SEEING]
)
def test_every_family_gives_stocks_tokens_with_packed_weights(processor, monkeypatch, checkpoint, files, family):
    processor(ONEDNN)
    monkeypatch.setattr(torch.UntypedStorage, "resizable", lambda _: True)  # as if they had been converted at load
    monkeypatch.setattr("models.cpu.arithmetic.LEAST_TOKENS_BY_HEAD", 1)
    with running(checkpoint(family), gpus="cpu") as model:
        reply = model.ask(question := user(files["photo"], "What is this? " * 6), tokens=6)
        assert any(weight.is_mkldnn for weight in model.runner.model.parameters())
    assert reply.ids == stock.answer(checkpoint(family), [question], reply.media, 6)[1]


def test_kernels_off_leaves_the_plain_layers(checkpoint):
    for kernels, is_fused in (("auto", True), ("off", False)):
        with running(checkpoint("qwen2"), gpus="cpu", kernels=kernels) as model:
            assert (type(model.runner.model.model.visual.merger.mlp[1]) is nn.Identity) == is_fused


@needs_onednn
def test_the_index_model_gives_the_vectors_of_the_plain_path(processor, monkeypatch, checkpoint):
    processor(ONEDNN)
    monkeypatch.setattr(embedder, "report_to_parent", lambda _: None)
    monkeypatch.setattr(embedder, "_load", functools.cache(embedder._load.__wrapped__))
    name, found = str(checkpoint("siglip")), {}
    for kernels in (False, True):
        found[kernels] = embedder.embed(name, None, kernels, [scene("red")])
        model, *_ = embedder._load(name, None, kernels)
        assert (type(model.vision_model.encoder.layers[0].mlp.activation_fn) is nn.Identity) == kernels
    assert found[True].fingerprint == found[False].fingerprint
    assert abs(found[True].vectors - found[False].vectors).max() < 1e-5
