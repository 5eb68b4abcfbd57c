"""A small checkpoint of any architecture, made by shrinking its default config. It does not work for every one."""

import inspect
import re

import torch
import transformers as tf
from transformers.models.auto import modeling_auto

from tests.support.checkpoints import CHATML, VOCABULARY, randomize, tokenizer
from tests.support.generic_checkpoints import template

WIDTH, LAYERS, MOST_PARAMETERS = 64, 4, 30_000_000
SIZES = {  # by a pattern for the field's name; the first that matches counts
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"hidden_size_per_layer_input|laurel_rank": 8,
    r"(.*_)?(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|mlp_dim|d_ff|n_inner)": 2 * WIDTH,
    r"(.*_)?(hidden_size|embed_dim|hidden_dim|proj_dim|projection_dim)|d_model|n_embd": WIDTH,
    r"(vision_output|projector_input|projector_output)_dim|output_proj_dims|out_channels": WIDTH,
    r"(num_(hidden_)?|n_|decoder_|encoder_)layers?|depth": LAYERS,
    r"(num_(attention_|key_value_|kv_|global_key_value_)?|n_|.*coder_attention_)heads?": 2,
    r"(global_|v_|swa_|qk_rope_|qk_nope_)?head_dim|kv_channels|rotary_dim|mamba_(d_head|head_dim)": 32,
    r"qk_head_dim|mamba_chunk_size|chunk_size": 64,
    r"mamba_(n|num)_heads": 4,
    r"(kv|q)_lora_rank|mamba_d_state|(ssm_)?state_size": 16,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok|top_k_experts|moe_k|moe_topk|num_kv_shared_layers|num_global_layers": 2,
    r"n_group|topk_group|first_k_dense_replace|mamba_n_groups|n_groups": 1,
    r"linear_num_(key|value)_heads|linear_num_heads": 2,
    r"linear_(key_|value_)?head_dim": 16,
    r"sliding_window": 16,
}
# Where the defaults do not hold together: changes to the config, and options for the processor.
CLIP = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
CHANGES = {
    "aya_vision": {"vision_config": {"patch_size": 16}},
    "internvl": {"vision_config": {"patch_size": [16, 16]}},
    "qianfan_ocr": {"vision_config": {"patch_size": [16, 16]}},
    "glm46v": {"text_config": {"rope_parameters": {"mrope_section": [6, 6, 4]}}},
    "gemma3": {"mm_tokens_per_image": 49},
    "mamba2": {"num_heads": 4},
    "falcon_h1": {"mamba_d_ssm": 128},
    "t5gemma2": {"encoder": {"mm_tokens_per_image": 49}},
    "aria": {"vision_config": {"image_size": 980, "patch_size": 14}},
    "gemma4": {"vision_config": {"model_type": "gemma4_vision"}},
    "gemma4_unified": {"vision_config": {"model_type": "gemma4_unified_vision"}},
    "idefics3": {"vision_config": {"patch_size": 14}, "text_config": {"max_position_embeddings": 8192}},
    "janus": {"vq_config": {"base_channels": 32, "channel_multiplier": [1], "num_embeddings": 16}},
    "llama4": {"vision_config": {"projector_input_dim": 64, "intermediate_size": 256}},
    "mistral3": {"vision_config": {"patch_size": 16}},
    "mllama": {"vision_config": {"vision_output_dim": 128, "intermediate_layers_indices": [1]}},
    "vipllava": {"vision_feature_layers": [-2, -1]},
}
OPTIONS = dict.fromkeys(("llava", "vipllava", "llava_next", "llava_next_video"), CLIP) | {
    "aya_vision": {"img_size": 384, "patch_size": 32},
    "internvl": {"image_seq_length": 144},
    "qianfan_ocr": {"image_seq_length": 144},
    "gemma3": {"image_seq_length": 49},
    "t5gemma2": {"image_seq_length": 49},
    "llava_onevision": {"num_image_tokens": 729, "vision_feature_select_strategy": "full"},
    "mistral3": {"spatial_merge_size": 2},
}
PICTURES = {kind: {"size": {"shortest_edge": 336}, "crop_size": 336} for kind in ("llava_next", "llava_next_video")}
PICTURES |= {"paligemma": {"image_seq_length": 256}}
BORROWED = {"glm4v_moe": "glm4v", "glm_ocr": "glm4v", "cosmos3_omni": "qwen3_vl", "fast_vlm": "llava"}  # processors


def shrunk(values, has_mrope):
    layers = next((values[key] for key in ("num_hidden_layers", "num_layers", "depth") if key in values), None)
    small = {}
    for key, value in values.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, str(key))), None)
        if key in ("per_layer_config", "dtype"):
            continue
        if isinstance(value, dict):
            value = shrunk(value, has_mrope)
        elif size and type(value) is int:
            value = min(value, size)
        elif isinstance(value, list) and len(value) == layers:
            value = [*value[: LAYERS - 1], value[-1]] if layers > LAYERS else value
            value = [size] * len(value) if size else value
        elif isinstance(value, list) and re.search(r"indexes|_layers?$|layers_indices", key):
            value = [index for index in value if not isinstance(index, int) or index < LAYERS] or [1]
        elif re.search(r"token_(id|index)$", str(key)) and value is not None:
            value = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}.get(key, VOCABULARY - 1)
        small[key] = value
    if has_mrope and "rope_theta" in (rope := small.get("rope_parameters") or {}) and "vocab_size" in small:
        half = int(16 * rope.get("partial_rotary_factor", 1))
        rope |= {"mrope_section": [half * 3 // 8, half * 3 // 8, half - half * 3 // 8 * 2]}
    return small


def processor_of(kind):
    """With a tokenizer that has every special token that the processor's source names."""
    config_class = tf.CONFIG_MAPPING[BORROWED.get(kind, kind)]
    processor_class = tf.PROCESSOR_MAPPING[config_class]
    source = inspect.getsource(inspect.getmodule(processor_class))
    names = {*re.findall(r"tokenizer(?:\.|, \")(\w+_token)(?:_id)?\b", source)}
    names -= {"bos_token", "eos_token", "pad_token", "unk_token", "add_bos_token", "add_eos_token"}
    marks = {name: f"<{name}>" for name in sorted(names)}
    literals = re.findall(r"\"(<[^\s\"{}<>]+>|\[[A-Z_]+\])\"", source)
    specials = list(dict.fromkeys(["<pad>", "<|im_start|>", "<|im_end|>", *marks.values(), *literals]))
    ends = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "pad_token": "<pad>"}
    parts = {"tokenizer": tokenizer(specials, extra_special_tokens=marks, **ends)}
    mappings = {"image": tf.IMAGE_PROCESSOR_MAPPING, "video": tf.VIDEO_PROCESSOR_MAPPING}
    for name in set(processor_class.get_attributes()) - {"tokenizer"}:
        found = mappings.get(name.partition("_")[0], tf.FEATURE_EXTRACTOR_MAPPING)[config_class]
        parts[name] = (next(filter(None, found.values())) if isinstance(found, dict) else found)()
    parts["image_processor"] = type(parts["image_processor"])(**PICTURES.get(kind, {}))
    processor = processor_class(**parts, **OPTIONS.get(kind, {}))
    image, video = (str(getattr(processor, f"{name}_token", None) or "<image>") for name in mappings)
    if "<|vision_start|>" in specials:
        image, video = (f"<|vision_start|>{token}<|vision_end|>" for token in (image, video))
    if "<|begin_of_video|>" in specials:
        video = f"<|begin_of_video|>{video}<|end_of_video|>"
    image = {"gemma3": "<boi_token>", "t5gemma2": "<boi_token>", "qianfan_ocr": "<image>"}.get(kind, image)
    if "chat_template" in inspect.signature(processor_class).parameters:
        processor.chat_template = template(image, video)
    return processor


def merged(values, changes):
    for key, change in changes.items():
        values[key] = merged(values.get(key) or {}, change) if isinstance(change, dict) else change
    return values


def agree(values, processor):
    """Gives the config the processor's token ids, and the sizes of its pictures and patches."""
    for key in [key for key in values if re.search(r"token_(id|index)$", key) and key[:3] not in "pad bos eos"]:
        name = re.sub(r"_(id|index)$", "", key)
        marks = {"video_start_token": "<|begin_of_video|>", "video_end_token": "<|end_of_video|>"}
        token = getattr(processor, name, None) or getattr(processor.tokenizer, name, None)
        number = processor.tokenizer.vocab.get(str(token or marks.get(name, f"<|{name[:-6]}|>")), values[key])
        values[key] = (
            getattr(processor.tokenizer, f"{name}_id", None) or getattr(processor, f"{name}_id", None) or number
        )
    if patch := getattr(processor, "img_patch_token", None):
        values["image_token_index"] = processor.tokenizer.vocab[patch]
    vision, pictures = values.get("vision_config") or {}, processor.image_processor
    size = dict((getattr(pictures, "do_center_crop", None) and pictures.crop_size) or pictures.size or {})
    tile = getattr(pictures, "max_image_size", None)
    side = size.get("height") or (tile.get("longest_edge") if isinstance(tile, dict) else None)
    for key, value in {"image_size": side, "patch_size": getattr(pictures, "patch_size", None)}.items():
        if key in vision and isinstance(value, int):
            vision[key] = [value] * 2 if isinstance(vision[key], list | tuple) else value


def miniature(kind, folder):
    config_class, sees = tf.CONFIG_MAPPING[kind], kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    auto, changes = tf.AutoModelForImageTextToText if sees else tf.AutoModelForCausalLM, CHANGES.get(kind, {})
    has_mrope = "mrope_section" in inspect.getsource(inspect.getmodule(auto._model_mapping[config_class]))
    values = config_class.from_dict(merged(config_class().to_dict(), changes)).to_dict()
    values = merged(shrunk(values, has_mrope), changes)
    if sees:
        agree(values, processor := processor_of(kind))
    else:
        processor = tokenizer(["<pad>", "<|im_start|>", "<|im_end|>"], eos_token="<|im_end|>", chat_template=CHATML)
        values |= {"is_decoder": True} if "is_decoder" in values else {}
    config = config_class.from_dict(values)
    with torch.device("meta"):
        if (count := auto.from_config(config).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"It still has {count:,} parameters")
    torch.manual_seed(0)
    model = randomize(auto.from_config(config, dtype=torch.float32))
    model.generation_config.eos_token_id = 2
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
