"""Quantizes a checkpoint by rounding to nearest, and stores it as published GPTQ, AWQ and bitsandbytes ones are."""

import shutil

import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from tests.checkpoints import edit_config

GROUP = 64
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
CONFIGS = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"},
}


def in_words(values, order=range(8)):
    """Eight 4-bit values to an int32, along the last axis."""
    nibbles = values.long().unflatten(-1, (-1, 8))[..., list(order)]
    return (nibbles << 4 * torch.arange(8)).sum(-1).to(torch.int32).contiguous()


def pack(weight, method):
    """The tensors that stand in for a matrix, and the matrix that they stand for."""
    groups = weight.float().T.unflatten(0, (-1, GROUP))  # [groups, inputs of one, outputs]
    scales = (groups.abs().amax(1) / 7).clamp(min=1e-5).half()
    steps = (groups / scales[:, None]).round().clamp(-8, 7)
    values, zeros = steps.flatten(0, 1) + 8, torch.full(scales.shape, 8)
    if method == "gptq":
        tensors = {"qweight": in_words(values.T).T, "qzeros": in_words(zeros - 1)}
        tensors["g_idx"] = torch.arange(len(values), dtype=torch.int32) // GROUP
    else:
        tensors = {"qweight": in_words(values, AWQ_ORDER), "qzeros": in_words(zeros, AWQ_ORDER)}
    return {**tensors, "scales": scales}, (steps * scales[:, None]).flatten(0, 1).T


def packed(source, folder, method):
    """Returns the quantized checkpoint, and a plain one with the same rounded values."""
    quantized, plain = {}, load_file(source / "model.safetensors")
    for name, weight in plain.items():
        if ".layers." in name and weight.dim() == 2:
            tensors, plain[name] = pack(weight, method)
            quantized |= {name.removesuffix("weight") + own: tensor for own, tensor in tensors.items()}
        else:
            quantized[name] = weight.half()
    for target, weights in ((folder / method, quantized), (folder / "plain", plain)):
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors", "onnx", "runs"))
        save_file({k: v.contiguous() for k, v in weights.items()}, target / "model.safetensors", {"format": "pt"})
    older = {"modules_to_not_convert": ["visual"]} if method == "awq" else {}
    edit_config(folder / method, lambda config: config.update(quantization_config=CONFIGS[method] | older))
    return folder / method, folder / "plain"


def with_bitsandbytes(source, folder, bits):
    processor = tf.AutoProcessor.from_pretrained(source)
    auto = tf.AutoModelForImageTextToText if hasattr(processor, "tokenizer") else tf.AutoModelForCausalLM
    kind = {"load_in_8bit": True} if bits == 8 else {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    config = tf.BitsAndBytesConfig(**kind, llm_int8_skip_modules=["model.visual", "lm_head"])
    auto.from_pretrained(source, quantization_config=config, device_map="cpu").save_pretrained(folder)
    processor.save_pretrained(folder)
    edit_config(folder, lambda saved: saved["quantization_config"].update(llm_int8_skip_modules=["visual", "lm_head"]))
    return folder
