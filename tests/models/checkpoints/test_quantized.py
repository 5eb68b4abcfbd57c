"""Checkpoints that come quantized. The real ones are SmolLM2-135M's weights, rounded here into each format."""

import contextlib
import functools
import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from models.conversation import Request
from models.engine.loading.quantizers import PORTABLE
from models.engine.packed import PackedLinear
from models.errors import UserError
from models.hardware.cards import imagined
from models.planning import make_plan
from models.serving.manager import Manager
from models.settings import Generation, Settings
from tests.support import packing, stock
from tests.support.checkpoints import EXPERTS, edit_config, full_size_qwen, qwen3, qwen3_5, text_only
from tests.support.comparing import assert_planned_truly
from tests.support.harness import running, user
from tests.support.packing import LAYOUTS, compressed, needs_gptqmodel
from tests.support.program import SMOLLM, refused, run_json
from tests.support.tools import Here

NONSENSE = "does not predict ordinary text"
FRANCE = ["ask", "What is the capital of France?", "--max-new-tokens", 10]


@pytest.fixture(scope="module")
def real():
    return Path(snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"]))


@pytest.mark.slow
@pytest.mark.parametrize("bits", [8, 4])
def test_real_weights_saved_by_bitsandbytes_answer(bits, real, tmp_path):
    with running(packing.with_bitsandbytes(real, tmp_path, bits), gpus="cpu", dtype="auto") as model:
        assert "Paris" in model.ask(user(FRANCE[1]), tokens=10).text


@pytest.mark.parametrize("bits", [8, 4])
def test_a_vision_model_saved_by_bitsandbytes_is_planned_at_its_size(bits, checkpoint, files, rig, tmp_path):
    folder, answers = packing.with_bitsandbytes(checkpoint("qwen2"), tmp_path, bits), []
    for count in (1, 3):
        machine = rig(f"{count}x24GiB").attach()
        with running(folder, dtype="auto", graphs="off") as model:
            for share, card in zip(model.plan.shares, machine.cards, strict=True):
                assert card.used <= share.weights + share.vision_copy <= 1.1 * card.used
            answers.append(model.ask(user(files["photo"], "What is this?"), tokens=4).ids)
    assert answers[0] == answers[1]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_real_weights_in_gptq_and_awq_answer(method, real, tmp_path):
    """Through gptqmodel if it is installed, and else unpacked."""
    reply = run_json(*FRANCE, "--model", packing.packed(real, tmp_path, method)[0], "--gpus", "cpu")
    assert "Paris" in reply["text"] and any(f"quantized ({method})" in note for note in reply["notes"])
    assert not any(NONSENSE in note for note in reply["notes"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_real_weights_are_warned_of_only_when_they_are_damaged(kind, real, tmp_path):
    """Mistral is the same architecture, and has no family."""
    folder = packing.packed(real, tmp_path, "gptq")[0]
    edit_config(folder, lambda config: config.update(model_type=kind))
    with running(folder, gpus="cpu") as model:
        assert NONSENSE not in model.plan.notes[0]
    weights = load_file(folder / "model.safetensors")
    doubled = {name: one * (2 if name.endswith(".scales") else 1) for name, one in weights.items()}
    save_file(doubled, folder / "model.safetensors", {"format": "pt"})
    with running(folder, gpus="cpu") as model:
        assert NONSENSE in model.plan.notes[0]


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_every_reply_of_a_quantized_model_that_predicts_no_text_says_so(kind, tmp_path, without_gptqmodel):
    packed, plain = packing.packed(text_only(tmp_path / "random", kind, layers=1), tmp_path, "gptq")
    for folder in (packed, plain):
        with contextlib.closing(Manager(Settings(model=str(folder)), lambda settings, _: Here(settings))) as manager:
            manager.apply(manager.settings).result()
            *_, reply = manager.submit(Request((user("Why?"),), Generation(max_new_tokens=1)))
        assert any(NONSENSE in note for note in reply.notes) == (folder == packed)


@pytest.mark.slow
@needs_gptqmodel
@pytest.mark.parametrize(
    ("method", "changes"), [("gptq", {}), ("gptq", {"sym": False, "desc_act": True, "group_size": 32}), ("awq", {})]
)
@pytest.mark.parametrize("cards", [None, "3x24GiB"])
def test_a_vision_model_through_gptqmodel_answers_as_its_rounded_weights(
    method, changes, cards, checkpoint, files, rig, tmp_path
):
    """This also shows that the tests' own packing is the real one."""
    question = ["ask", "What is this?", "--attach", files["photo"], "--max-new-tokens", 3, "--dtype", "float16"]
    # Without a compiler gptqmodel cannot build its CUDA kernels, which simulated cards could not run.
    env = rig(cards).env | {"CUDA_HOME": str(tmp_path)} if cards else {"CUDA_VISIBLE_DEVICES": ""}
    folders = packing.packed(checkpoint("qwen2"), tmp_path, method, **changes)
    quantized, plain = (run_json(*question, "--model", folder, env=env)["text"] for folder in folders)
    assert quantized == plain


@pytest.mark.parametrize("fault", ["missing", "mismatched"])
def test_a_kernel_package_is_named_before_any_weight_is_read(fault, checkpoint, tmp_path, monkeypatch):
    (folder := tmp_path / "Command-R-GPTQ").mkdir()  # it has no weights to read
    (folder / "config.json").write_text((checkpoint("text-cohere") / "config.json").read_text())
    edit_config(folder, lambda config: config.update(quantization_config=packing.CONFIGS["gptq"] | {"bits": 3}))
    for package in ("gptqmodel", "optimum"):
        (tmp_path / f"{package}.py").write_text("raise ImportError('undefined symbol: _ZN3c106detail')")
        monkeypatch.setitem(sys.modules, package, None)
        if fault == "mismatched":
            monkeypatch.delitem(sys.modules, package)
    monkeypatch.syspath_prepend(tmp_path)
    said = "pip install gptqmodel" if fault == "missing" else "needs gptqmodel, .*undefined symbol"
    with mock.patch.dict(os.environ), pytest.raises(UserError, match=said):
        running(folder, gpus="cpu", dtype="auto")


def test_an_unknown_format_is_refused_and_not_planned_as_another(checkpoint, tmp_path):
    config = json.loads((checkpoint("text-llama") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "hqq"}}))
    assert "quantized with hqq" in refused("plan", "--model", tmp_path, "--cards", "8GiB", here=True)


def layouts(*quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in LAYOUTS]


def matrix_bytes(folder):
    """Of the tensors that stand for the layers' matrices in a checkpoint's file."""
    tensors = load_file(folder / "model.safetensors")
    return sum(one.nbytes for name, one in tensors.items() if ".layers." in name and one.dim() > 1)


def assert_stays_packed(packed, plain, machine, question, **options):
    with running(packed, **options) as model:
        assert_planned_truly(model, machine)
        reply = model.ask(question, tokens=4)
    assert reply.ids == stock.answer(plain, [question], reply.media, 4)[1]
    assert model.plan.kernels and model.plan.graphs and not any("unpacked" in note for note in model.plan.notes)
    layers = [part for part in model.plan.footprint.parts if part.role == "layer"]
    assert sum(part.weights for part in layers) < matrix_bytes(plain) / 2 and machine.races == 0
    return model


@pytest.mark.parametrize("name", layouts("gptq-act-order"))
def test_packed_weights_stay_so_and_answer_as_their_plain_twin(
    name, checkpoint, files, rig, tmp_path, without_gptqmodel
):
    packed, plain = LAYOUTS[name](checkpoint("qwen2-2"), tmp_path)
    machine = rig("2x24GiB", broken_peer=True, triton=True).attach()
    model = assert_stays_packed(packed, plain, machine, user(files["photo"], "What is this?"))
    kept = [layer.matrix for layer in model.runner.model.modules() if isinstance(layer, PackedLinear)]
    assert sum(one.nbytes for matrix in kept for one in (matrix.values, matrix.scales)) <= 1.05 * matrix_bytes(packed)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("Qwen3VLMoe", functools.partial(packing.in_fp8_blocks, block=32, by_expert=False)),
        ("Qwen3VLMoe", LAYOUTS["awq"]),
        ("Qwen3_5Moe", LAYOUTS["fp8-blocks"]),
        ("Qwen3_5Moe", LAYOUTS["gptq"]),
    ],
)
@pytest.mark.slow
def test_packed_experts_stay_so_and_are_unpacked_without_the_kernels(kind, layout, rig, tmp_path):
    """Qwen3-VL's stacks are stored transposed, which shows only where an expert is not square."""
    sizes = EXPERTS | {"moe_intermediate_size": 96, "layers": 4, "shared_expert_intermediate_size": 32}
    source = (qwen3 if "VL" in kind else qwen3_5)(tmp_path / "source", kind, **sizes)
    (packed, plain), question = layout(source, tmp_path), user("Why?")
    assert_stays_packed(packed, plain, rig("2x24GiB", triton=True).attach(), question)
    with running(packed, kernels="off") as model:
        assert model.ask(question, tokens=4).ids == stock.answer(plain, [question], [], 4)[1]


@pytest.mark.parametrize(
    "layout",
    [
        functools.partial(packing.in_fp8_blocks, dtype=torch.float8_e5m2),
        pytest.param(functools.partial(packing.packed, method="gptq", group_size=24), marks=pytest.mark.slow),
        pytest.param(compressed("W4A16", group_size=32, num_bits=2), marks=pytest.mark.slow),
    ],
)
def test_a_layout_that_no_kernel_reads_is_unpacked_with_a_note(layout, checkpoint, rig, tmp_path, without_gptqmodel):
    (packed, plain), machine = layout(checkpoint("qwen2-2"), tmp_path), rig("24GiB", triton=True).attach()
    with running(packed) as model:
        assert_planned_truly(model, machine)
        assert model.ask(user("Why?"), tokens=3).ids == stock.answer(plain, [user("Why?")], [], 3)[1]
    assert any("no kernel reads its layout" in note for note in model.plan.notes)


@pytest.mark.parametrize("changes", [{"version": "gemv"}, {"bits": 3}, {"zero_point": False}])
def test_a_layout_that_we_cannot_read_is_left_to_gptqmodel(changes, tmp_path):
    stored = packing.CONFIGS["awq"] | changes
    edit_config(full_size_qwen(tmp_path, "2B"), lambda config: config.update(quantization_config=stored))
    notes = make_plan(Settings(model=str(tmp_path)), imagined("24GiB"))[1].notes
    assert any("No kernel of ours reads its layout" in note for note in notes)


def test_scales_that_fit_no_block_are_refused(checkpoint, tmp_path):
    packed, _ = packing.in_fp8_blocks(checkpoint("qwen2-2"), tmp_path, block=40)
    edit_config(packed, lambda config: config["quantization_config"].update(weight_block_size=[128, 128]))
    assert "do not fit each other or the config" in refused("plan", "--model", packed, "--cards", "8GiB", here=True)


def test_the_plan_counts_a_packed_checkpoint_from_its_config_alone(tmp_path):
    edit_config(
        full_size_qwen(tmp_path, "7B"), lambda config: config.update(quantization_config=packing.CONFIGS["awq"])
    )
    layers, rest = 6_525_288_448, 1_766_087_168  # parameters: the language model's matrices, and all others
    plan = make_plan(Settings(model=str(tmp_path)), imagined("8.3GiB"))[1]
    assert plan.shares[0].weights == pytest.approx(layers * (1 / 2 + 3 / 64) + 2 * rest, rel=0.001)
    assert plan.fits and plan.quantize == "none" and plan.shape.context < 32768, "it is not rounded a second time"


@pytest.mark.parametrize("name", layouts("fp8-blocks", "gptq-act-order"))
def test_without_the_kernels_they_are_unpacked(name, checkpoint, files, rig, tmp_path, without_gptqmodel):
    packed, plain = LAYOUTS[name](checkpoint("qwen2-4"), tmp_path)
    machine, question = rig("2x24GiB", broken_peer=True).attach(), user(files["photo"], "What is this?")
    with running(packed) as model:
        assert_planned_truly(model, machine)
        reply = model.ask(question, tokens=6)
    assert reply.ids == stock.answer(plain, [question], reply.media, 6)[1]
    assert model.plan.graphs and any("unpacked as it loads" in note for note in model.plan.notes)


@pytest.mark.slow
def test_compressed_weights_can_be_quantized_again(checkpoint, tmp_path):
    answers = []
    for folder in packing.in_fp8_blocks(checkpoint("text-llama"), tmp_path):
        with running(folder, gpus="cpu", quantize="8bit") as model:
            answers.append((model.plan.shares[0].weights, model.ask(user("Why?"), tokens=4).ids))
    assert answers[0] == answers[1]


def test_vllm_is_planned_with_packed_weights_and_takes_formats_that_cannot_be_unpacked(tmp_path):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "float", "group_size": 128}}
    stored = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized", "config_groups": {"all": group}}
    stored["ignore"] = ["lm_head", "re:visual.*"]
    edit_config(full_size_qwen(tmp_path, "7B"), lambda config: config.update(quantization_config=stored))
    plan = make_plan(Settings(model=str(tmp_path), backend="vllm"), imagined("24GiB"))[1]
    layers, rest = 6_525_288_448, 1_766_087_168  # parameters: the language model's matrices, and all others
    assert sum(part.weights for part in plan.footprint.parts) == pytest.approx(layers * 33 / 64 + 2 * rest, rel=0.005)
    assert "nvfp4-pack-quantized" in refused("plan", "--model", tmp_path, "--cards", "24GiB", here=True)


def test_layers_that_a_4_bit_checkpoint_left_alone_stay_so(checkpoint, files, tmp_path):
    """Unsloth lists them by older names, and some by only a part of the name."""
    skipped = ["lm_head", "model.visual.merger", "model.visual.blocks.1.attn", "model.language_model.layers.1.mlp"]
    listed = ["lm_head", "multi_modal_projector", "merger", "visual.blocks.1.attn", "model.layers.1.mlp"]
    folder = packing.with_bitsandbytes(checkpoint("qwen2-4"), tmp_path / "saved", 4, skipped, listed)
    with running(folder, gpus="cpu") as model:
        assert model.ask(user(files["photo"], "What is this?"), tokens=2).completion_tokens == 2
    kinds = {name: type(layer).__name__ for name, layer in model.runner.model.named_modules()}
    plain = {name for name, kind in kinds.items() if kind == "Linear"}
    assert len(plain) == 8 and all(name.startswith(tuple(skipped)) for name in plain)
    outline = shutil.copytree(folder, tmp_path / "outline", ignore=shutil.ignore_patterns("*.safetensors"))
    planned = make_plan(Settings(model=str(outline), dtype="float32"), imagined("8GiB"))[1]
    assert planned.footprint.parts == model.plan.footprint.parts


@pytest.mark.slow
@pytest.mark.parametrize(("family", "bits"), [("qwen2-4", 4), ("qwen2-4", 8), ("smolvlm", 4)])
def test_copies_of_a_quantized_tower_answer_as_the_original(family, bits, checkpoint, files, rig, tmp_path):
    folder, answers = packing.with_bitsandbytes(checkpoint(family), tmp_path, bits, ["lm_head"], None), []
    for count in (1, 3):
        machine = rig(f"{count}x24GiB", broken_peer=True).attach()
        with running(folder, graphs="off") as model:
            assert_planned_truly(model, machine)
            answers.append(model.ask(user(files["clip"], "What happens?"), tokens=3, max_frames=6).ids)
    assert len(model.runner.encoder.towers) == 3 and answers[0] == answers[1] and machine.races == 0


@pytest.mark.slow
@needs_gptqmodel
@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_the_plan_counts_the_matrix_that_a_portable_kernel_unpacks(method, rig, tmp_path):
    """The model is wide and its context short, so that the matrix is most of the working memory."""
    folder, plain = packing.packed(text_only(tmp_path / "wide", "qwen2", layers=2, width=512), tmp_path, method)
    edit_config(folder, lambda config: config["quantization_config"].update(backend=PORTABLE[method]))
    machine = rig("24GiB").attach()
    with mock.patch.dict(os.environ), running(folder, dtype="auto", context=64, graphs="off") as model:
        [share], [card] = model.plan.shares, machine.cards
        assert card.used <= share.weights and card.peak_ever <= share.planned <= 1.25 * card.peak_ever
        assert model.ask(user("Why?"), tokens=2).ids == stock.answer(plain, [user("Why?")], [], 2)[1]


@pytest.mark.slow
def test_ziyas_language_model_may_come_quantized_while_its_tower_does_not(checkpoint, files, rig, tmp_path):
    source, skipped = shutil.copytree(checkpoint("ziya") / "language", tmp_path / "llama"), ["lm_head", "layers.1.mlp"]
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}')
    language = packing.with_bitsandbytes(source, tmp_path / "packed", 4, ["lm_head", "model.layers.1.mlp"], skipped)
    machine = rig("2x24GiB").attach()
    with running(checkpoint("ziya"), language_model=str(language), graphs="off") as model:
        assert_planned_truly(model, machine)
        assert model.ask(user(files["photo"], "What is this?"), tokens=2).completion_tokens == 2
