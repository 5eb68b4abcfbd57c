"""LoRA adapters, made by peft itself. Each must answer as peft's own model does."""

import os
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from models.engine.loading.quantizers import PORTABLE
from tests.support import packing, stock
from tests.support.adapters import TOKENS, answer_of, rewrite, train
from tests.support.checkpoints import VOCABULARY, edit_config
from tests.support.harness import running, user
from tests.support.program import refused, run_json

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
slow = pytest.mark.slow


def old_name(name):
    return name.replace("model.language_model.", "model.").replace("model.model.visual", "model.visual")


@pytest.mark.slow
def test_an_old_adapter_on_tower_and_layers_answers_on_several_cards(checkpoint, files, rig, tmp_path):
    base, questions = checkpoint("qwen2-4"), [user(files[name], "What is this?") for name in ("photo", "other")]
    trained = train(base, tmp_path / "lora", target_modules=["q_proj", "qkv"], modules_to_save=["merger"])
    rewrite(tmp_path / "lora", old_name)
    machine = rig("2x24GiB", broken_peer=True).attach()
    with running(tmp_path / "lora") as model:
        replies = model.ask_together(*questions, tokens=TOKENS)
    for question, reply in zip(questions, replies, strict=True):
        assert reply.ids == answer_of(trained, base, question, reply)
    assert reply.ids != stock.answer(base, [question], reply.media, TOKENS)[1]
    assert model.plan.graphs and len(model.runner.encoder.towers) == 2 and machine.races == 0


@slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2-4", {"use_dora": True, "target_modules": ["v_proj", "fc1", "proj"]}),
        (
            "qwen2-4",
            {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.down_proj": 30}},
        ),
        ("qwen2-4", {"bias": "all", "lora_bias": True, "target_modules": ["q_proj", "v_proj"]}),
        ("qwen2-4", {"init_lora_weights": "pissa"}),
        ("qwen2-4", {"tokens": VOCABULARY - 20, "modules_to_save": ["embed_tokens", "lm_head"]}),
        ("qwen2-tied", {"tokens": VOCABULARY + 64, "target_modules": ["q_proj", "embed_tokens"]}),
        ("qwen2-tied", {"target_modules": ["lm_head"]}),
        ("qwen2-tied", {"modules_to_save": ["embed_tokens"]}),
        ("qwen2-tied", {"tokens": VOCABULARY + 8, "trainable_token_indices": list(range(300, 520))}),
        ("qwen2-tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen2-tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("smolvlm", {"target_modules": "all-linear"}),
    ],
)
def test_each_kind_of_lora_answers_as_peft_and_is_planned_truly(family, options, checkpoint, files, rig, tmp_path):
    base, question = checkpoint(family), user(files["photo"], "What is this?")
    trained, machine = train(base, tmp_path / "lora", **options), rig("2x24GiB").attach()
    with running(tmp_path / "lora", graphs="off") as model:
        for share, card in zip(model.plan.shares, machine.cards, strict=True):
            assert card.used <= share.weights + share.vision_copy <= 1.02 * card.used
        reply = model.ask(question, tokens=TOKENS)
    assert reply.ids == answer_of(trained, base, question, reply)


@slow
@pytest.mark.parametrize(
    ("bits", "is_saved_so", "options"),
    [
        (4, False, {"use_dora": True, "target_modules": ["q_proj", "down_proj"]}),
        (4, True, {"target_modules": ["q_proj", "qkv"], "modules_to_save": ["layers.0.mlp.up_proj"]}),
        (8, False, {"use_rslora": True}),
    ],
)
@pytest.mark.parametrize("triton", [False, True])
def test_on_a_quantized_base(bits, is_saved_so, options, triton, checkpoint, files, rig, tmp_path):
    """The twin has the quantized base's rounded weights at full size, and peft runs the adapter on that."""
    import peft

    base, question = checkpoint("qwen2-4"), user(files["photo"], "What is this?")
    train(base, tmp_path / "lora", **options)
    skipped = ["lm_head"] if is_saved_so else ["lm_head", "model.visual"]
    packed = packing.with_bitsandbytes(base, tmp_path / "packed", bits, skipped, skipped)
    rounded = stock.load.__wrapped__(packed)[0].dequantize(torch.float32)
    twin = peft.PeftModel.from_pretrained(rounded, tmp_path / "lora").eval()
    machine = rig("2x24GiB", broken_peer=True, triton=triton).attach()
    flags = {"base_model": str(packed)} if is_saved_so else {"quantize": f"{bits}bit"}
    with running(tmp_path / "lora", **flags) as model:
        for share, card in zip(model.plan.shares, machine.cards, strict=True):
            assert (
                card.used <= 1.01 * (share.weights + share.vision_copy + share.graphs)
                and card.peak_ever <= share.planned
            )
        replies = model.ask_together(question, question, tokens=TOKENS)
        name, inputs = "model.language_model.layers.0.self_attn.q_proj", torch.randn(5, 64)
        layer = model.runner.model.get_submodule(name)
        found = layer(inputs.to(layer.weight.device)).cpu()
    assert torch.allclose(found, twin.base_model.model.get_submodule(name)(inputs), atol=0.1)
    assert replies[0].ids[:2] == answer_of(twin, base, question, replies[0])[:2]
    assert model.plan.graphs and model.plan.kernels == triton and machine.races == 0


@slow
@pytest.mark.parametrize("method", ["fp8", *PORTABLE])
@pytest.mark.parametrize("triton", [False, True])
def test_on_a_base_in_another_quantized_format(method, triton, checkpoint, rig, tmp_path):
    source, question = checkpoint("text-qwen2"), user("Why?")
    packed, plain = (
        packing.packed(source, tmp_path, method) if method in PORTABLE else packing.in_fp8_blocks(source, tmp_path)
    )
    edit_config(packed, lambda config: config["quantization_config"].update(backend=PORTABLE.get(method)))
    trained = train(plain, tmp_path / "lora", use_dora=True)
    rig("2x24GiB", triton=triton).attach()
    with mock.patch.dict(os.environ), running(tmp_path / "lora", base_model=str(packed), dtype="float16") as model:
        reply = model.ask(question, tokens=2)
    prompt = stock.template_inputs(trained, stock.load(plain)[1], [question], [])["input_ids"][0].tolist()
    with torch._C.DisableTorchFunction():
        logits = trained(torch.tensor([prompt + reply.ids[:1]])).logits[0, -2:]
    behind_the_best = logits.amax(1) - logits[[0, 1], reply.ids]
    assert behind_the_best.max() < 0.02, "float16 may only break a tie the other way"


def test_a_moved_base_bin_weights_and_the_adapters_own_template(checkpoint, tmp_path):
    base, folder, question = checkpoint("text-llama"), tmp_path / "lora", user("Why?")
    trained = train(base, folder)
    rewrite(folder, base_model_name_or_path=str(tmp_path / "gone"))
    torch.save(load_file(folder / "adapter_model.safetensors"), folder / "adapter_model.bin")
    (folder / "adapter_model.safetensors").unlink()
    assert "--base-model" in refused("plan", "--model", folder, "--cards", "8GiB", here=True)
    with running(folder, gpus="cpu", base_model=str(base)) as model:
        reply = model.ask(question, tokens=TOKENS)
    assert reply.ids == answer_of(trained, base, question, reply)
    (folder / "chat_template.jinja").write_text("Asked: {{ messages[-1].content }}")
    with running(folder, gpus="cpu", base_model=str(base)) as model:
        assert model.engine.family.render([question]) == "Asked: Why?"


@slow
def test_a_tower_that_ms_swift_trained_whole_is_loaded(checkpoint, files, tmp_path):
    base, question = checkpoint("qwen2-4"), user(files["photo"], "What is this?")
    trained = train(base, tmp_path / "lora")
    tower = {name: weight for name, weight in trained.state_dict().items() if ".visual." in name}
    for weight in tower.values():
        weight += 0.3 * torch.randn_like(weight)
    save_file({old_name(name): weight for name, weight in tower.items()}, tmp_path / "lora/vit.safetensors")
    with running(tmp_path / "lora", gpus="cpu") as model:
        reply = model.ask(question, tokens=TOKENS)
    assert reply.ids == answer_of(trained, base, question, reply) and "not used" not in str(model.plan.notes)


def test_an_adapter_that_lies_beside_its_base_is_applied_once(checkpoint, tmp_path):
    base, question = checkpoint("text-llama"), user("Why?")
    trained = train(base, shutil.copytree(base, tmp_path / "both"))
    with running(tmp_path / "both", gpus="cpu") as model:
        reply = model.ask(question, tokens=TOKENS)
    assert reply.ids == answer_of(trained, base, question, reply)


def test_an_adapter_that_cannot_be_applied_is_refused_by_name(checkpoint, tmp_path):
    train(checkpoint("text-llama"), tmp_path)
    plan = ["plan", "--model", tmp_path, "--cards", "8GiB"]
    assert any("adapter for 16 layers of text-llama" in note for note in run_json(*plan, here=True)["notes"])
    assert "takes neither an adapter" in refused(*plan, "--backend", "vllm", here=True)
    said = refused(*plan, "--base-model", checkpoint("qwen2-4"), here=True)
    assert "does not fit qwen2-4: 8 of its layers" in said and "model.layers.4.mlp.down_proj" in said
    rewrite(tmp_path, lambda name: name.replace("3.mlp.down_proj.lora_B", "3.mlp.up_proj.lora_B"))
    assert "model.layers.3.mlp.down_proj" in refused(*plan, here=True)
    rewrite(tmp_path, peft_type="IA3")
    assert "uses IA3" in refused(*plan, here=True)
    rewrite(tmp_path, base_model_name_or_path=str(tmp_path))
    assert "is an adapter too" in refused(*plan, here=True)
