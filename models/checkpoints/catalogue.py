"""The models that the page lists, with their published dimensions, so that planning for them needs no network.

Only what decides a model's size is here; all else is transformers' default. Loading always reads the real config.
After a change here, `make docs` measures the models again.
"""

from typing import Any, NamedTuple

Config = dict[str, Any]


class Line(NamedTuple):
    year: int
    month: int
    is_superseded: bool = False


def _decoder(width: int, inner: int, layers: int, heads: int, kv_heads: int, words: int, limit: int = 32_768) -> Config:
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": words,
        "max_position_embeddings": limit,
    }


def _qwen(kind: str, text: Config, vision: Config, tied: bool) -> Config:
    return {"model_type": kind, "text_config": text, "vision_config": vision, "tie_word_embeddings": tied}


def _qwen2(*sizes: int, tied: bool = False) -> Config:
    return _qwen("qwen2_vl", _decoder(*sizes), {"hidden_size": sizes[0]}, tied)


def _qwen2_5(*sizes: int, tower_inner: int, tied: bool = False) -> Config:
    vision = {"hidden_size": 1280, "intermediate_size": tower_inner, "out_hidden_size": sizes[0]}
    return _qwen("qwen2_5_vl", _decoder(*sizes) | {"max_position_embeddings": 128_000}, vision, tied)


def _qwen3(width: int, inner: int, layers: int, heads: int, tied: bool = False, **vision: Any) -> Config:
    text = _decoder(width, inner, layers, heads, 8, 151_936, 262_144)
    return _qwen("qwen3_vl", text, {"out_hidden_size": width, **vision}, tied)


def _qwen3_5(
    width: int, inner: int, layers: int, heads: int, value_heads: int, tied: bool = False, **vision: Any
) -> Config:
    text = _decoder(width, inner, layers, heads, 4, 248_320, 262_144) | {"linear_num_value_heads": value_heads}
    return _qwen("qwen3_5", text | {"mtp_num_hidden_layers": 1}, {"out_hidden_size": width, **vision}, tied)


def _gemma4(width: int, inner: int, layers: int, heads: int, **experts: Any) -> Config:
    text = _decoder(width, inner, layers, heads, heads // 2, 262_144, 262_144) | experts
    text |= {"num_global_key_value_heads": heads // 8, "head_dim": 256, "global_head_dim": 512, "sliding_window": 1024}
    text |= {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "head_dim": 72}
    vision |= {"num_attention_heads": 16, "num_key_value_heads": 16, "standardize": True}
    return {"model_type": "gemma4", "text_config": text, "vision_config": vision}


def _flan_t5(width: int, inner: int, heads: int) -> Config:
    text = {"d_model": width, "d_ff": inner, "num_heads": heads, "num_layers": 24, "feed_forward_proj": "gated-gelu"}
    return {"model_type": "blip-2", "text_config": {"model_type": "t5", "tie_word_embeddings": False, **text}}


def _instructblip(width: int, inner: int, layers: int, heads: int) -> Config:
    text = {"model_type": "llama", **_decoder(width, inner, layers, heads, heads, 32_064, 2048)}
    return {"model_type": "instructblip", "text_config": text, "qformer_config": {"vocab_size": 30_523}}


_SMOL = {"model_type": "llama", **_decoder(576, 1536, 30, 9, 3, 49_152, 8192)}
_OPT = {"hidden_size": 2560, "ffn_dim": 10_240, "num_hidden_layers": 32, "num_attention_heads": 32}
_SMALL_TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096}
_DEEP_FEATURES = {"deepstack_visual_indexes": [5, 11, 17]}
_QWEN_27B = _qwen3_5(5120, 17_408, 64, 24, 48)
_QWEN_35B = _qwen(
    "qwen3_5_moe", {"max_position_embeddings": 262_144, "mtp_num_hidden_layers": 1}, {"out_hidden_size": 2048}, False
)
_GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}

MODELS: dict[str, Config] = {
    "Qwen/Qwen2-VL-7B-Instruct": _qwen2(3584, 18_944, 28, 28, 4, 152_064),
    "Qwen/Qwen2-VL-2B-Instruct": _qwen2(1536, 8960, 28, 12, 2, 151_936, tied=True),
    "Qwen/Qwen2-VL-72B-Instruct": _qwen2(8192, 29_568, 80, 64, 8, 152_064),
    "Qwen/Qwen2.5-VL-3B-Instruct": _qwen2_5(2048, 11_008, 36, 16, 2, 151_936, tower_inner=3420, tied=True),
    "Qwen/Qwen2.5-VL-7B-Instruct": _qwen2_5(3584, 18_944, 28, 28, 4, 152_064, tower_inner=3420),
    "Qwen/Qwen2.5-VL-32B-Instruct": _qwen2_5(5120, 27_648, 64, 40, 8, 152_064, tower_inner=3456),
    "Qwen/Qwen2.5-VL-72B-Instruct": _qwen2_5(8192, 29_568, 80, 64, 8, 152_064, tower_inner=3456),
    "Qwen/Qwen3-VL-2B-Instruct": _qwen3(2048, 6144, 28, 16, True, **_SMALL_TOWER, **_DEEP_FEATURES),
    "Qwen/Qwen3-VL-4B-Instruct": _qwen3(2560, 9728, 36, 32, True, **_SMALL_TOWER, **_DEEP_FEATURES),
    "Qwen/Qwen3-VL-8B-Instruct": _qwen3(4096, 12_288, 36, 32),
    "Qwen/Qwen3-VL-32B-Instruct": _qwen3(5120, 25_600, 64, 64),
    "Qwen/Qwen3-VL-30B-A3B-Instruct": _qwen(
        "qwen3_vl_moe",
        _decoder(2048, 6144, 48, 32, 4, 151_936, 262_144)
        | {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        {"out_hidden_size": 2048},
        False,
    ),
    "Qwen/Qwen3.5-4B": _qwen3_5(2560, 9216, 32, 16, 32, True, **_SMALL_TOWER),
    "Qwen/Qwen3.5-9B": _qwen3_5(4096, 12_288, 32, 16, 32),
    "Qwen/Qwen3.5-27B": _QWEN_27B,
    "Qwen/Qwen3.5-35B-A3B": _QWEN_35B,
    "Qwen/Qwen3.6-27B": _QWEN_27B,
    "Qwen/Qwen3.6-35B-A3B": _QWEN_35B,
    "Qwen/Qwen3.8-27B": _QWEN_27B,
    "google/gemma-4-26B-A4B-it": _gemma4(2816, 2112, 30, 16, **_GEMMA_EXPERTS),
    "google/gemma-4-31B-it": _gemma4(5376, 21_504, 60, 32),
    "Salesforce/blip2-opt-2.7b": {
        "model_type": "blip-2",
        "text_config": {"model_type": "opt", "vocab_size": 50_304, **_OPT},
    },
    "Salesforce/blip2-flan-t5-xl": _flan_t5(2048, 5120, 32),
    "Salesforce/blip2-flan-t5-xxl": _flan_t5(4096, 10_240, 64),
    "Salesforce/instructblip-vicuna-7b": _instructblip(4096, 11_008, 32, 32),
    "Salesforce/instructblip-vicuna-13b": _instructblip(5120, 13_824, 40, 40),
    "HuggingFaceTB/SmolVLM2-256M-Video-Instruct": {
        "model_type": "smolvlm",
        "text_config": _SMOL | {"vocab_size": 49_280},
        "vision_config": {"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16},
        "scale_factor": 4,
        "tie_word_embeddings": False,
    },
    "Qwen/Qwen1.5-4B-Chat": {"model_type": "qwen2", **_decoder(2560, 6912, 40, 20, 20, 151_936)},
    "HuggingFaceTB/SmolLM2-135M-Instruct": _SMOL | {"tie_word_embeddings": True},
}

# Qwen's own quantized releases: the ending of their names, their `quantization_config`, and the models that have one.
_FP8 = {
    "quant_method": "fp8",
    "weight_block_size": [128, 128],
    "modules_to_not_convert": ["visual", "in_proj_a", "in_proj_b", "shared_expert_gate"],
}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
_PLAIN_ATTENTION: Config = {"dynamic": {f"-:.*{name}.*": {} for name in ("attn", "shared_expert", "mtp", "visual")}}
_RELEASES: list[tuple[str, Config, list[str]]] = [
    ("AWQ", _AWQ, ["Qwen2-VL-7B-Instruct", "Qwen2.5-VL-7B-Instruct", "Qwen2.5-VL-32B-Instruct"]),
    ("FP8", _FP8, ["Qwen3-VL-8B-Instruct", "Qwen3-VL-32B-Instruct", "Qwen3-VL-30B-A3B-Instruct"]),
    ("FP8", _FP8, ["Qwen3.6-27B", "Qwen3.6-35B-A3B", "Qwen3.8-27B"]),
    ("GPTQ-Int4", _GPTQ, ["Qwen2-VL-7B-Instruct"]),
    ("GPTQ-Int4", _GPTQ | _PLAIN_ATTENTION, ["Qwen3.5-27B", "Qwen3.5-35B-A3B"]),
]
MODELS |= {
    f"Qwen/{name}-{ending}": MODELS[f"Qwen/{name}"] | {"quantization_config": config}
    for ending, config, names in _RELEASES
    for name in names
}

# The lines of models that take video, by how their ids begin: the month of each one's release, and whether its makers
# have since replaced all of it.
LINES = {
    "Qwen/Qwen2-VL-": Line(2024, 9, is_superseded=True),
    "Qwen/Qwen2.5-VL-": Line(2025, 1, is_superseded=True),
    "HuggingFaceTB/SmolVLM2-": Line(2025, 2),
    "Qwen/Qwen3-VL-": Line(2025, 10),
    "Qwen/Qwen3.5-27B": Line(2026, 2, is_superseded=True),
    "Qwen/Qwen3.5-35B": Line(2026, 2, is_superseded=True),
    "Qwen/Qwen3.5-": Line(2026, 2),
    "Qwen/Qwen3.6-": Line(2026, 4),
    "google/gemma-4-": Line(2026, 4),
    "Qwen/Qwen3.8-": Line(2026, 8),
}

# The listed model that a plan suggests as the drafter of each. Qwen3.5 and later have a draft head of their own.
DRAFTERS = {
    "Qwen/Qwen2-VL-7B-Instruct": "Qwen/Qwen2-VL-2B-Instruct",
    "Qwen/Qwen2-VL-72B-Instruct": "Qwen/Qwen2-VL-2B-Instruct",
    "Qwen/Qwen2.5-VL-32B-Instruct": "Qwen/Qwen2.5-VL-3B-Instruct",
    "Qwen/Qwen2.5-VL-72B-Instruct": "Qwen/Qwen2.5-VL-3B-Instruct",
    "Qwen/Qwen3-VL-8B-Instruct": "Qwen/Qwen3-VL-2B-Instruct",
    "Qwen/Qwen3-VL-32B-Instruct": "Qwen/Qwen3-VL-2B-Instruct",
}
