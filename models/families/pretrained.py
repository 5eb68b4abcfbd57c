"""`from_pretrained`, held to account for every weight: none is made up, and none is passed over in silence."""

import re
from pathlib import Path
from typing import Any

import transformers

from ..checkpoints.files import read_tensors, weight_files
from ..errors import UserError

BUFFERS = re.compile(r"inv_freq|position_ids|attn\.(masked_)?bias$")  # which older releases saved with the weights


def load_whole(model_class: Any, folder: Path, name: str, exactly: bool = False, **options: Any) -> Any:
    """A weight that the checkpoint lacks is an error. Those that have no place become the model's `unused_weights`."""
    source: Path | None = folder
    if "state_dict" in options:  # it stands in for the folder, and only the model's own class takes one
        model_class, source = model_class._model_mapping[type(options["config"])], None
    model, info = model_class.from_pretrained(source, output_loading_info=True, ignore_mismatched_sizes=True, **options)
    if lacking := sorted([*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])]):
        raise say_lacking(name, lacking)
    if exactly and (spare := sorted(info["unexpected_keys"])):
        raise UserError(
            "{name} has {count} weights that the model has no place for: {names}.",
            name=name,
            count=len(spare),
            names=", ".join(spare[:4]),
        )
    unused = {*info["unexpected_keys"], *_ignored(model, folder)}
    model.unused_weights = sorted(key for key in unused if not BUFFERS.search(key))
    if source is None:
        read_generation_config(model, folder)
    return model


def _ignored(model: Any, folder: Path) -> list[str]:
    """The weights that transformers leaves out by design, such as Qwen3.5's `mtp.*`."""
    patterns, own = model._keys_to_ignore_on_load_unexpected or (), model.state_dict()
    stored = read_tensors(weight_files(folder)) if patterns else {}
    return [key for key in stored if key not in own and any(re.search(pattern, key) for pattern in patterns)]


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
