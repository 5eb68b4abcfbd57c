"""Checkpoints in which one field misleads. Each must answer as its twin, or be refused by name."""

import json
import shutil

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from models.errors import UserError
from models.hardware.cards import imagined
from models.planning import make_plan
from models.settings import Settings
from tests.support import packing, stock
from tests.support.checkpoints import changed, edit_config, full_size_qwen, qwen2, text_only
from tests.support.comparing import assert_answers_as
from tests.support.harness import running, user
from tests.support.packing import needs_gptqmodel

WHY = user("Why?")
READERS = ["ours", pytest.param("gptqmodel", marks=[needs_gptqmodel, pytest.mark.slow])]
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.fixture(params=READERS)
def reader(request):
    if request.param == "ours":
        request.getfixturevalue("without_gptqmodel")


def edit_json(path, change):
    config = json.loads(path.read_text())
    change(config)
    path.write_text(json.dumps(config))


def edit_weights(folder, change):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def plan_of(folder, cards="80GiB", **settings):
    return make_plan(Settings(model=str(folder), **settings), imagined(cards))[1]


@pytest.mark.parametrize(
    ("stored", "label", "changes"),
    [
        ("gptq_v2", None, {}),
        ("gptq", "gptq_v2", {}),
        ("gptq_v2", "gptq", {"bits": 8}),
        ("gptq_v2", None, {"sym": False, "desc_act": True, "group_size": 32}),
        ("gptq", "gptq_v2", {"sym": False}),
    ],
)
def test_gptq_zero_points_are_read_as_they_are_stored(stored, label, changes, reader, checkpoint, tmp_path):
    packed, plain = packing.packed(checkpoint("qwen2-2"), tmp_path, "gptq", checkpoint_format=stored, **changes)
    edit_config(packed, lambda config: config["quantization_config"].update(checkpoint_format=label))
    assert_answers_as(plain, packed, WHY)


def test_gptq_may_leave_attention_plain_and_save_zero_biases(reader, checkpoint, tmp_path):
    packed, plain = packing.packed(checkpoint("qwen2-2"), tmp_path, "gptq", dynamic={"-:.*attn.*": {}})
    rounded = load_file(plain / "model.safetensors")

    def as_released(weights):
        for layer in [name.removesuffix("qweight") for name in weights if name.endswith("qweight")]:
            weights.setdefault(f"{layer}bias", torch.zeros(len(rounded[f"{layer}weight"])))
            if "attn" in layer:
                weights[f"{layer}weight"] = rounded[f"{layer}weight"]
                for own in ("qweight", "qzeros", "scales", "g_idx"):
                    del weights[layer + own]

    edit_weights(packed, as_released)
    with running(packed, gpus="cpu") as model:
        assert model.ask(WHY, tokens=4).ids == stock.answer(plain, [WHY], [], 4)[1]
    assert not any("not used" in note for note in model.plan.notes)


MLP_ONLY = {"targets": ["re:.*mlp.*_proj$"], "weights": {"num_bits": 4, "group_size": 64, "symmetric": False}}


@pytest.mark.parametrize("backend", ["local", "vllm"])
@pytest.mark.parametrize(
    ("stored", "attention_bytes"),
    [
        (packing.CONFIGS["gptq"] | {"dynamic": {"lm_head": {}, "-:.*attn.*": {}}}, 2),
        (packing.CONFIGS["gptq"] | {"dynamic": {r"+:model\.layers\.\d+\.self_attn": {"bits": 8}}}, 1.05),
        (packing.CONFIGS["gptq"] | {"modules_in_block_to_quantize": [["gate_proj", "up_proj"], ["down_proj"]]}, 2),
        (packing.CONFIGS["awq"] | {"modules_to_not_convert": ["self_attn."]}, 2),
        ({"quant_method": "compressed-tensors", "config_groups": {"mlp": MLP_ONLY}}, 2),
    ],
)
def test_the_plan_follows_a_configs_rules_for_each_layer(stored, attention_bytes, backend, tmp_path):
    edit_config(full_size_qwen(tmp_path, "2B"), lambda config: config.update(quantization_config=stored))
    layer = next(part for part in plan_of(tmp_path, backend=backend).footprint.parts if part.role == "layer")
    assert layer.tensors[f"{layer.name}.self_attn.o_proj.weight"] / 1536**2 == pytest.approx(attention_bytes, rel=0.02)
    assert layer.tensors[f"{layer.name}.mlp.up_proj.weight"] / 1536 / 8960 == pytest.approx(0.54, rel=0.03)


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_our_kernels_run_gptq_and_awq_in_bfloat16_where_the_cards_have_it(method, tmp_path):
    stored = packing.CONFIGS[method]
    edit_config(full_size_qwen(tmp_path, "2B"), lambda config: config.update(quantization_config=stored))
    assert [plan_of(tmp_path, cards).dtype for cards in ("3090", "T4")] == ["bfloat16", "float16"]


@pytest.mark.parametrize(("kind", "activation"), [("starcoder2", "act"), ("llama", "act_fn")])
def test_awqs_activation_scales_are_applied(kind, activation, reader, tmp_path):
    source, scales = text_only(tmp_path / "source", kind, layers=2), torch.linspace(0.25, 4, 192)
    packed, plain = packing.packed(source, tmp_path, "awq")
    layers = [f"model.layers.{number}.mlp" for number in range(2)]
    edit_weights(packed, lambda saved: saved.update({f"{one}.{activation}.scales": scales.clone() for one in layers}))
    last = "c_proj" if kind == "starcoder2" else "down_proj"
    edit_weights(plain, lambda saved: [saved[f"{one}.{last}.weight"].div_(scales) for one in layers])
    ids = torch.arange(10, 30)[None]
    with running(packed, gpus="cpu") as model:
        model.runner.model.set_attn_implementation("sdpa")
        logits = model.runner.model(ids).logits
    assert torch.allclose(logits, stock.load(plain)[0](ids).logits, atol=0.02)
    assert not model.engine.family.layer_style and not any("not used" in note for note in model.plan.notes)


@pytest.mark.parametrize(
    ("method", "name", "beside"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 64, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}),
    ],
)
def test_the_quantization_may_be_stated_only_beside_the_config(method, name, beside, reader, checkpoint, tmp_path):
    packed, plain = packing.packed(checkpoint("qwen2-2"), tmp_path, method)
    edit_config(packed, lambda config: config.pop("quantization_config"))
    (packed / name).write_text(json.dumps(beside))
    assert_answers_as(plain, packed, WHY)


def test_a_merged_model_that_kept_its_bases_quantization_config_is_plain(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen2-2"), tmp_path / "merged")
    stale = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    edit_config(folder, lambda config: config.update(quantization_config=stale))
    assert not any("quantized" in note for note in plan_of(folder).notes)
    assert_answers_as(checkpoint("qwen2-2"), folder, WHY)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.1.mlp.up_proj.bias",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.0.mlp.up_proj.lora_A.weight",
        "model.layers.2.input_layernorm.weight",
        "visual.merger.ln_q.pre_quant_scale",
        "lm_head.bias",
    ],
)
def test_an_unused_tensor_that_would_change_the_answer_is_refused(name, checkpoint, tmp_path):
    folder = changed(checkpoint("qwen2-2"), tmp_path / "spare", lambda weights: weights.update({name: torch.ones(192)}))
    with pytest.raises(UserError, match=f"no place for: .*{name.removeprefix('model.')}"):
        running(folder, gpus="cpu")


def test_scales_for_quantizing_activations_raise_no_alarm(checkpoint, tmp_path):
    packed, _ = packing.in_fp8_blocks(checkpoint("qwen2-2"), tmp_path)
    spare = {f"model.layers.0.self_attn.{own}": torch.ones(1) for own in ("k_scale", "q_proj.input_scale")}
    edit_weights(packed, lambda weights: weights.update(spare))
    with running(packed, gpus="cpu") as model:
        assert not any("not used" in note for note in model.plan.notes)


@pytest.mark.parametrize(
    ("family", "moves"),
    [
        ("qwen3.5", {"model.visual.": "model.language_model.visual."}),
        ("qwen3.5", {"model.language_model.": "model." + 3 * "language_model.", "model.visual.": "visual."}),
        ("qwen2-2", {"visual.": "model.language_model.visual."}),
        ("qwen2-2", {"model.layers.0.": "model.layers.0._checkpoint_wrapped_module."}),
        ("text-llama", {"model.": "model.language_model."}),
    ],
)
def test_a_part_may_be_saved_too_deep_or_too_shallow(family, moves, checkpoint, files, tmp_path):
    def move(weights):
        for old, new in moves.items():
            moved = {new + name[len(old) :]: weights.pop(name) for name in list(weights) if name.startswith(old)}
            assert moved
            weights.update(moved)

    question = WHY if family == "text-llama" else user(files["photo"], "What is this?")
    assert_answers_as(checkpoint(family), changed(checkpoint(family), tmp_path / "moved", move), question)


def test_a_head_of_its_own_is_planned_though_the_config_ties_it(checkpoint, tmp_path):
    folder = shutil.copytree(twin := checkpoint("qwen2-2"), tmp_path / "tuned")
    edit_config(folder, lambda config: config.update(tie_word_embeddings=True))
    assert plan_of(folder).footprint.parts == plan_of(twin).footprint.parts


def test_an_absent_head_is_tied_if_the_language_models_section_says_so(checkpoint, tmp_path):
    folder = changed(checkpoint("qwen3"), tmp_path / "tied", lambda weights: weights.pop("lm_head.weight"))
    edit_config(folder, lambda config: config["text_config"].update(tie_word_embeddings=True))
    with running(folder, gpus="cpu") as model:
        assert model.runner.model.lm_head.weight is model.runner.model.get_input_embeddings().weight


@pytest.mark.parametrize("tokenizers_end", ["<|im_end|>", "<|endoftext|>"])
def test_an_answer_ends_with_the_turn_whatever_the_configs_name(tokenizers_end, checkpoint, tmp_path):
    written = stock.answer(checkpoint("qwen2-2"), [WHY], [], 2)[1]
    folder = shutil.copytree(checkpoint("qwen2-2"), tmp_path / "tuned")
    edit_weights(folder, lambda saved: saved["lm_head.weight"][2].copy_(1.01 * saved["lm_head.weight"][written[1]]))
    edit_config(folder, lambda config: config["text_config"].update(eos_token_id=0))
    edit_json(folder / "generation_config.json", lambda config: config.update(eos_token_id=0))
    edit_json(folder / "tokenizer_config.json", lambda config: config.update(eos_token=tokenizers_end))
    with running(folder, gpus="cpu") as model:
        reply = model.ask(WHY, tokens=8)
    assert reply.finish_reason == "stop" and reply.completion_tokens <= 2 and model.engine.eos_ids == {0, 2}


@pytest.mark.parametrize("is_alone", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "changes",
    [
        {"image_processor_type": "Qwen2_5_VLImageProcessor", "processor_class": "Qwen2_5VLProcessor"},
        {"size": {"min_pixels": 3136, "max_pixels": 12845056}},
        {"size": {"max_pixels": 12845056}, "processor_class": "Qwen3VLProcessor"},
        {"size": {"min_pixels": 3136, "max_pixels": 12845056, "shortest_edge": 3136, "longest_edge": 12845056}},
    ],
)
def test_a_processor_may_be_saved_by_another_release(changes, is_alone, checkpoint, files, tmp_path):
    """Older releases wrote the image processor's file alone, and newer ones put all the parts in one."""
    folder = shutil.copytree(twin := checkpoint("qwen2-2"), tmp_path / "tuned")
    whole = json.loads((folder / "processor_config.json").read_text())
    (folder / "processor_config.json").unlink()
    if is_alone:
        (folder / "preprocessor_config.json").write_text(json.dumps(whole["image_processor"] | changes))
    else:
        parts = {name: whole[name] | changes for name in ("image_processor", "video_processor")}
        (folder / "processor_config.json").write_text(json.dumps(whole | parts))
    assert_answers_as(twin, folder, user(files["photo"], files["clip"], "What is this?"))


def test_a_processor_of_another_tower_is_refused_at_load(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen2-2"), tmp_path / "mixed")
    edit_json(folder / "processor_config.json", lambda config: config["image_processor"].update(patch_size=16))
    with pytest.raises(UserError, match="other patches than its vision tower"):
        running(folder, gpus="cpu")


@pytest.mark.parametrize(
    "add",
    [
        lambda config: config["text_config"]["rope_parameters"].update(YARN),
        lambda config: config["text_config"].update(rope_scaling=YARN),
        lambda config: config.update(rope_scaling=YARN),
        lambda config: config.update(rope_scaling={"rope_type": "yarn", "factor": 4}),
    ],
)
def test_yarn_lengthens_the_context_wherever_it_was_added(add, files, tmp_path):
    twin = qwen2(tmp_path / "twin", layers=1, limit=32768)
    folder = shutil.copytree(twin, tmp_path / "long")
    edit_config(folder, add)
    edit_config(twin, lambda config: config["text_config"]["rope_parameters"].update(YARN, rope_type="yarn"))
    assert plan_of(folder, context=65536).shape.context == 65536
    with pytest.raises(UserError, match="131,072 tokens"):
        plan_of(folder, context=131073)
    with running(folder, gpus="cpu") as model:
        rotary = model.runner.model.model.language_model.rotary_emb
    expected = tf.AutoModelForImageTextToText.from_pretrained(twin).model.language_model.rotary_emb
    assert torch.equal(rotary.inv_freq, expected.inv_freq) and rotary.mrope_section == expected.mrope_section
    assert rotary.attention_scaling == expected.attention_scaling > 1
