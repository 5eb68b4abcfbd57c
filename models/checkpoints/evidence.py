"""Settles what a checkpoint is from all that its files say, where one field alone would mislead.

Tensors outrank configs, a config's sections and the files beside it complete each other, and a name that transformers
does not know gives way to the model's type. Plans and loads read only the settled values. `families/weights.py`
applies the same rule to each tensor, since that needs the model's layout.
"""

import copy
from collections.abc import Collection
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from .files import CONFIG, PROCESSOR_FILES, QUANTIZATION_FILES, read_json
from .formats import PACKED_SUFFIXES, method_of

Config = dict[str, Any]
AUTOAWQ_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}
ROPE_TYPE_KEYS = ("rope_type", "type")
UNSCALED = (None, "default", "mrope")  # the types of rotary embedding that stretch nothing
PIXEL_KEYS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
CLASS_KEYS = ("image_processor_type", "video_processor_type", "feature_extractor_type", "processor_class")
COMPARED_ROWS = 64


def tensor_files(files: list[Path]) -> dict[str, Path]:
    """Maps each tensor's name to its file, by the headers. It is empty unless all the files are whole safetensors."""
    found: dict[str, Path] = {}
    try:
        for file in files:
            with safe_open(file, "numpy") as opened:
                found |= dict.fromkeys(opened.keys(), file)
    except (SafetensorError, OSError):
        return {}
    return found


def quantization_config(config: Config, folder: Path | None, tensors: Collection[str]) -> Config:
    """Says how the files are quantized. `tensors` has their tensors' names, or none before they are downloaded."""
    text = config.get("text_config") or {}
    stated = config.get("quantization_config") or text.get("quantization_config") or config.get("compression_config")
    found = dict(stated or {})
    if not found or method_of(found) in ("gptq", "awq"):  # their tools also write a file, which may say more
        beside = [read_json(folder / name) for name in QUANTIZATION_FILES if folder and (folder / name).is_file()]
        found = next(iter(beside), {}) | found
    found = {AUTOAWQ_KEYS.get(key, key): value for key, value in found.items()}
    if not stated and not {"bits", "quant_method"} & found.keys():
        return {}
    has_packed_tensors = any(name.endswith(PACKED_SUFFIXES) for name in tensors)
    if tensors and not has_packed_tensors and method_of(found) in ("gptq", "awq", "bitsandbytes"):
        return {}  # a merged or unpacked model has kept the config of its base
    return found | {"quant_method": method_of(found)}


def model_config(config: Config, tensors: dict[str, Path]) -> Config:
    """Gives the values for transformers' own config class. The loader says who reads the quantized weights."""
    values = copy.deepcopy(config)
    text = values.get("text_config") or values
    for section in (values, text):
        for key in ("auto_map", "quantization_config", "compression_config"):
            section.pop(key, None)
    if values["model_type"] == "mistral" and "layer_types" in values:  # as transformers' AutoConfig has it
        values["model_type"] = "ministral"
    _settle_rope(values, text)
    _settle_tying(values, text, tensors)
    return values


def _settle_rope(outer: Config, text: Config) -> None:
    """Merges a scaling that was added by hand, which transformers would overlook or let replace the other values."""
    places = [(section, key) for section in (text, outer) for key in ("rope_parameters", "rope_scaling")]
    given = [section[key] for section, key in places if isinstance(section.get(key), dict)]
    scalings = [(one, one[key]) for one in given for key in ROPE_TYPE_KEYS if one.get(key) not in UNSCALED]
    if not scalings or any(isinstance(value, dict) for one in given for value in one.values()):  # by type of layer
        return
    scaling, kind = scalings[0]
    merged = {key: value for one in (*reversed(given), scaling) for key, value in one.items()}
    home = "rope_parameters" if text.get("rope_parameters") else "rope_scaling"
    for section, key in places:
        section.pop(key, None)
    text[home] = merged | {key: kind for key in ROPE_TYPE_KEYS if key in merged}


def _settle_tying(outer: Config, text: Config, tensors: dict[str, Path]) -> None:
    """Unties a head that has weights of its own, and ties an absent one if the language model's section does."""
    heads = [name for name in tensors if name.endswith(("lm_head.weight", "lm_head.qweight"))]
    embeddings = [name for name in tensors if name.endswith("embed_tokens.weight")]
    if len(embeddings) != 1:
        return
    if not heads and text.get("tie_word_embeddings"):
        outer["tie_word_embeddings"] = True
    elif len(heads) == 1 and _sample(heads[0], tensors) != _sample(embeddings[0], tensors):
        outer["tie_word_embeddings"] = False
        text["tie_word_embeddings"] = False


def _sample(name: str, tensors: dict[str, Path]) -> list[list[float]]:
    with safe_open(tensors[name], "pt") as opened:
        matrix = opened.get_tensor(name)
        return list(matrix[:: max(1, len(matrix) // COMPARED_ROWS)].float().tolist())


def settled_files(folder: Path) -> dict[str, Config]:
    """Gives, as they should be, those of the files that transformers would misread as it opens a processor."""
    stated = {name: read_json(folder / name) for name in (CONFIG, *PROCESSOR_FILES) if (folder / name).is_file()}
    settled = {name: _settled_processor(config) for name, config in stated.items()}
    if config := settled.get(CONFIG):
        _settle_rope(config, config.get("text_config") or config)
    return {name: config for name, config in settled.items() if config != stated[name]}


def _settled_processor(config: Config) -> Config:
    import transformers

    settled = {key: _settled_processor(value) if isinstance(value, dict) else value for key, value in config.items()}
    if isinstance(size := config.get("size"), dict):
        edges = {edge: size[key] for key, edge in PIXEL_KEYS.items() if size.get(key)}
        others = {key: value for key, value in size.items() if key not in PIXEL_KEYS and value is not None}
        settled["size"] = edges | others
    for key in CLASS_KEYS:
        name = config.get(key)
        if name and "auto_map" not in config and not hasattr(transformers, str(name).removesuffix("Fast")):
            del settled[key]
    return settled
