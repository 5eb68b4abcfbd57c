"""Quantizes a checkpoint by rounding to nearest, and stores it as published GPTQ, AWQ and bitsandbytes ones are."""

import functools
import importlib.util
import re
import shutil
import sys

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from tests.support import stock
from tests.support.checkpoints import edit_config

GROUP = 64
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
CONFIGS = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"},
}


def in_words(values, bits=4, order=None):
    """As many values as fit in each int32, along the last axis."""
    count = 32 // bits
    fields = values.long().unflatten(-1, (-1, count))[..., order or list(range(count))]
    return (fields << bits * torch.arange(count)).sum(-1).to(torch.int32).contiguous()


def pack(weight, config):
    """The tensors that stand in for a matrix, and the matrix that they stand for."""
    bits, columns, is_gptq = config["bits"], weight.shape[1], config["quant_method"] == "gptq"
    size, top = min(columns, config["group_size"]) if config["group_size"] > 0 else columns, 2**bits - 1
    order = torch.randperm(columns, generator=torch.Generator().manual_seed(0))
    order = order if config.get("desc_act") else torch.arange(columns)
    group_of, groups = order.argsort() // size, weight.float().T[order].split(size)  # each is [inputs, outputs]
    low, high = (torch.stack([reduce(group, 0) for group in groups]) for reduce in (torch.amin, torch.amax))
    low, high = (
        (-high.maximum(-low), high.maximum(-low)) if config.get("sym") else (low.clamp(max=0), high.clamp(min=0))
    )
    scales = ((high - low) / top).clamp(min=1e-5).half()
    zeros = torch.full(scales.shape, 2.0 ** (bits - 1)) if config.get("sym") else (-low / scales).round().clamp(0, top)
    values = (weight.float().T / scales[group_of] + zeros[group_of]).round().clamp(0, top)
    if is_gptq:
        stored = zeros - int(config.get("checkpoint_format") != "gptq_v2")
        tensors = {"qweight": in_words(values.T, bits).T, "qzeros": in_words(stored, bits), "g_idx": group_of.int()}
    else:
        tensors = {"qweight": in_words(values, order=AWQ_ORDER), "qzeros": in_words(zeros, order=AWQ_ORDER)}
    return {**tensors, "scales": scales}, ((values - zeros[group_of]) * scales[group_of]).T


def rewritten(source, folder, config, quantize, by_expert=True):
    """Returns a checkpoint whose layers' matrices went through `quantize`, and a plain one with the rounded values.

    `quantize` takes a module's name and its weight, and gives the tensors to store and the weight that they stand for.
    Experts are stored one by one, or else as Qwen3-VL's stacks are.
    """
    model, quantized = stock.load.__wrapped__(source)[0], {}
    plain = load_file(source / "model.safetensors")
    for name, weight in plain.items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            plain[name] = _stack(name, weight, model.get_parameter(name).shape, quantize, quantized, by_expert)
        elif re.search(r"layers\.\d+\..*proj(_qkv|_z)?\.weight", name) and "vision" not in name:
            tensors, plain[name] = quantize(name.removesuffix(".weight"), weight)
            quantized |= tensors
        else:
            quantized[name] = weight.clone()
    for target, weights in ((folder / "packed", quantized), (folder / "plain", plain)):
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors", "onnx", "runs"))
        save_file({k: v.contiguous() for k, v in weights.items()}, target / "model.safetensors", {"format": "pt"})
    edit_config(folder / "packed", lambda saved: saved.update(quantization_config=config))
    return folder / "packed", folder / "plain"


def _stack(name, saved, shape, quantize, quantized, by_expert):
    """Adds a stack's quantized tensors to `quantized`, and gives its rounded weights as they were saved."""
    if not by_expert:
        each = [quantize(name, expert) for expert in saved]
        quantized |= {key.replace(".weight", ""): torch.stack([one[0][key] for one in each]) for key in each[0][0]}
        return torch.stack([rounded for _, rounded in each])
    (experts, _, own), rounded = name.rpartition("."), []
    for number, expert in enumerate(saved if saved.shape == shape else saved.mT):
        parts = own.removesuffix("_proj").split("_")
        for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
            tensors, weight = quantize(f"{experts}.{number}.{part}_proj", weight)
            quantized |= tensors
            rounded.append(weight)
    return torch.cat(rounded).view(shape) if saved.shape == shape else torch.cat(rounded).view(shape).mT


def packed(source, folder, method, **changes):
    """In GPTQ or AWQ, with some changes to the usual config."""
    config = CONFIGS[method] | ({"modules_to_not_convert": ["visual"]} if method == "awq" else {}) | changes

    def quantize(layer, weight):
        tensors, rounded = pack(weight, config)
        return {f"{layer}.{own}": tensor for own, tensor in tensors.items()}, rounded

    return rewritten(source, folder, config, quantize)


def with_bitsandbytes(source, folder, bits, skipped=("model.visual", "lm_head"), listed=("visual", "lm_head")):
    """The layers in `skipped` stay at full size, and the config calls them as `listed` does."""
    processor = tf.AutoProcessor.from_pretrained(source)
    auto = tf.AutoModelForImageTextToText if hasattr(processor, "tokenizer") else tf.AutoModelForCausalLM
    kind = {"load_in_8bit": True} if bits == 8 else {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    config = tf.BitsAndBytesConfig(**kind, llm_int8_skip_modules=list(skipped), bnb_4bit_use_double_quant=True)
    auto.from_pretrained(source, quantization_config=config, device_map="cpu").save_pretrained(folder)
    processor.save_pretrained(folder)
    edit_config(folder, lambda saved: saved["quantization_config"].update(llm_int8_skip_modules=listed))
    return folder


def with_compressed_tensors(source, folder, scheme, **weights):
    """By that library's own compressor, in one of its schemes. Returns the checkpoint and its plain twin."""
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    model, group = stock.load.__wrapped__(source)[0], ct.preset_name_to_scheme(scheme, ["Linear"])
    group.weights = rule = group.weights.model_copy(update=weights)
    ignored = ["lm_head", "re:.*visual.*"]
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups={"all": group}, ignore=ignored))
    plain = stock.load.__wrapped__(source)[0]
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            groups = layer.weight.data.view(*layer.weight_scale.shape, -1)
            scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), rule)
            layer.weight_scale.data, layer.weight_zero_point.data = scale, zero
            plain.get_submodule(name).weight.data = ct.fake_quantize(layer.weight.data, scale, zero, rule)
    (compressor := ModelCompressor.from_pretrained_model(model)).compress_model(model)
    for target, one in ((folder / "packed", model), (folder / "plain", plain)):
        one.save_pretrained(shutil.copytree(source, target))
    compressor.update_config(folder / "packed")
    return folder / "packed", folder / "plain"


def in_fp8_blocks(source, folder, block=128, by_expert=True, dtype=torch.float8_e4m3fn):
    """As Qwen's and DeepSeek's FP8 releases are."""

    def quantize(layer, weight):
        scales = torch.tensor([[tile.abs().max() / 448 for tile in row.split(block, 1)] for row in weight.split(block)])
        spread = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[: len(weight), : weight.shape[1]]
        values = (weight / spread).to(dtype)
        return {f"{layer}.weight": values, f"{layer}.weight_scale_inv": scales}, values.float() * spread

    config = {"quant_method": "fp8", "weight_block_size": [block, block], "ignored_layers": ["lm_head", "visual"]}
    return rewritten(source, folder, config, quantize, by_expert)


needs_gptqmodel = pytest.mark.skipif(
    importlib.util.find_spec("gptqmodel") is None, reason="needs the extra `quantized`: make test-quantized"
)


def compressed(scheme, **weights):
    return lambda *folders: with_compressed_tensors(*folders, scheme, **weights)


LAYOUTS = {
    "fp8-blocks": in_fp8_blocks,
    "fp8-small-blocks": functools.partial(in_fp8_blocks, block=16),
    "fp8-channels": compressed("FP8_DYNAMIC"),
    "w4a16": compressed("W4A16", group_size=32),
    "w4a16-asymmetric": compressed("W4A16_ASYM", group_size=32),
    "w8a16": compressed("W8A16", group_size=64),
    "gptq": functools.partial(packed, method="gptq"),
    "gptq-act-order": functools.partial(packed, method="gptq", sym=False, desc_act=True, group_size=16),
    "gptq-8-bit": functools.partial(packed, method="gptq", bits=8, sym=False, group_size=-1),
    "gptq-v2": functools.partial(packed, method="gptq", sym=False, checkpoint_format="gptq_v2"),
    "awq": functools.partial(packed, method="awq", group_size=32),
}


@pytest.fixture
def without_gptqmodel(monkeypatch):
    monkeypatch.setitem(sys.modules, "gptqmodel", None)
