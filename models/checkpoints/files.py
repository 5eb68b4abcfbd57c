"""The config and weight files of a folder."""

import json
import zipfile
from pathlib import Path
from typing import Any

from ..errors import UserError, gist

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # each whole, or in shards that NAME.index.json lists
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
TRAINING_PREFIXES = (r"^_orig_mod\.", r"^module\.")  # left by torch.compile and by data-parallel training
# What was trained whole, as the scripts of LLaVA, Qwen-VL and ms-swift save it beside an adapter.
TRAINED_BESIDE = ("non_lora_trainables.bin", "non_lora_state_dict.bin", "vit.safetensors")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError("{file} cannot be read ({cause}).", file=str(path), cause=gist(error)) from None


def shards_in(index: Path) -> list[str]:
    return sorted(set(read_json(index).get("weight_map", {}).values()))


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would read, or none if any of them is absent."""
    for name in WEIGHTS:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            shards = [folder / shard for shard in shards_in(index)]
            if all(shard.is_file() for shard in shards):
                return shards
    return []


def read_tensors(files: list[Path]) -> dict[str, Any]:
    """The files are mapped into memory, so a tensor's values are read only when they are used."""
    import torch
    from safetensors.torch import load_file

    tensors: dict[str, Any] = {}
    for file in files:
        try:
            if file.suffix == ".safetensors":
                tensors |= load_file(file)
            else:  # only the zipped format can be mapped
                tensors |= torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        except Exception as error:  # each format fails in its own ways
            raise UserError("{file} cannot be read ({cause}).", file=str(file), cause=gist(error)) from None
    return tensors
