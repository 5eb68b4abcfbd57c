"""`from_pretrained`, held to account for every weight: none is made up, and none is passed over in silence."""

import re
from pathlib import Path
from typing import Any

import transformers

from ..checkpoints.files import read_tensors, weight_files
from ..errors import UserError
from ..hardware.allocator import guarding_empty_cache

# Older releases saved these with the weights.
BUFFERS = r"inv_freq|position_ids|(cos|sin)_cached|_extra_state|att(n|ention)\.(masked_)?bias$"
# Activations and the KV cache are never quantized here, so leaving out their scales only spares a rounding.
ACTIVATION_GRIDS = r"\.((input|output|activation|[qkv]|kv|prob)_(global_)?(scale|zero_point)(_ub)?|weight_format)$"
IDLE = re.compile(f"{BUFFERS}|{ACTIVATION_GRIDS}")


def load_whole(model_class: Any, folder: Path, name: str, exactly: bool = False, **options: Any) -> Any:
    """Loads a model, and refuses one that lacks a weight. It gains `unused_weights` and `ignored_weights`."""
    source: Path | None = folder
    if "state_dict" in options:  # it stands in for the folder, and only the model's own class takes one
        model_class, source = model_class._model_mapping[type(options["config"])], None
    with guarding_empty_cache():
        model, info = model_class.from_pretrained(
            source, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    if lacking := sorted([*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])]):
        raise say_lacking(name, lacking)
    if exactly and (spare := sorted(info["unexpected_keys"])):
        raise say_spare(name, spare)
    model.unused_weights = sorted(key for key in info["unexpected_keys"] if not IDLE.search(key))
    model.ignored_weights = sorted(key for key in _ignored(model, folder) if not IDLE.search(key))
    if source is None:
        read_generation_config(model, folder)
    return model


def _ignored(model: Any, folder: Path) -> list[str]:
    """The weights that transformers leaves out by design, such as Qwen3.5's `mtp.*`."""
    patterns, own = model._keys_to_ignore_on_load_unexpected or (), model.state_dict()
    stored = read_tensors(weight_files(folder)) if patterns else {}
    return [key for key in stored if key not in own and any(re.search(pattern, key) for pattern in patterns)]


def say_spare(name: str, weights: list[str]) -> UserError:
    return UserError(
        "{name} has {count} weights that the model has no place for: {names}. Without them it would answer wrongly. "
        "Check that it matches its config, and that any adapter in it was merged.",
        name=name,
        count=len(weights),
        names=", ".join(weights[:4]),
    )


def say_lacking(name: str, weights: list[str]) -> UserError:
    return UserError(
        "{name} lacks {count} of the model's weights, or has them in another shape: {names}. "
        "Download it again, or check that it matches its config.",
        name=name,
        count=len(weights),
        names=", ".join(weights[:4]),
    )


def read_generation_config(model: Any, folder: Path) -> None:
    if (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
