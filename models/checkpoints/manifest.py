"""Which of a repository's files a model needs, and which of those a folder lacks. Nothing here uses the network."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from safetensors import SafetensorError, safe_open

from .files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, TRAINED_BESIDE, WEIGHTS, read_json, shards_in
from .processor_files import VOCABULARIES

INDEXES = tuple(f"{name}.index.json" for name in WEIGHTS)
SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.py", "*_tokenizer/*", "additional_chat_templates/*", *VOCABULARIES)
# Of the small files, those that transformers itself downloads. A cache that it filled has no others.
ESSENTIAL = (
    CONFIG,
    ADAPTER_CONFIG,
    "generation_config.json",
    "tokenizer_config.json",
    "*processor_config.json",
    "chat_template.*",
    "*_tokenizer/tokenizer_config.json",
)
NOT_EXTRA_WEIGHTS = (
    *("model.*", "model-*", "pytorch_model*", "adapter_model.*", "consolidated*", "openvino_*"),
    *("optimizer*", "scheduler*", "scaler*", "rng_state*", "training_args*"),
)


@dataclass(frozen=True)
class Needs:
    weights: bool = True  # a whole model's
    adapter: bool = False  # an adapter's weights
    tokenizer: bool = True  # and the processor; or else another checkpoint may supply them


def listing(snapshot: Path) -> dict[str, int] | None:
    """The size of each file of this commit on the hub, where the hub's client has recorded that in its cache."""
    try:
        files = json.loads((snapshot.parent.parent / "trees" / f"{snapshot.name}.json").read_bytes())["files"]
        return {name: int(entry["size"]) for name, entry in files.items()}
    except (OSError, ValueError, KeyError, TypeError):
        return None


def wanted(snapshot: Path, listed: Collection[str], needs: Needs) -> list[str]:
    """What to download: the small files, and the weights in one format."""
    return [*_matching(listed, SMALL_FILES), *_weights(snapshot, listed, needs)]


def lacking(folder: Path, needs: Needs) -> list[str]:
    """The files without which it cannot load, if they are absent or cut off."""
    listed = listing(folder)
    names = list(listed) if listed is not None else [path.name for path in folder.iterdir() if path.is_file()]
    vocabulary = _matching(names, ["tokenizer.json"]) or _matching(names, [*VOCABULARIES, "merges.txt"])
    required = [*_matching(names, ESSENTIAL), *vocabulary, *_weights(folder, names, needs)]
    if needs.weights and not _model_weights(folder, names):
        required.append(WEIGHTS[0])
    if needs.adapter and not _matching(names, ADAPTER_WEIGHTS):
        required.append(ADAPTER_WEIGHTS[0])
    if listed is None and needs.tokenizer:  # so it has to be judged by what any model has
        if not vocabulary:
            required.append("tokenizer.json")
        has_tower = CONFIG in names and "vision_config" in read_json(folder / CONFIG)
        if has_tower and not _matching(names, ["*processor_config.json"]):
            required.append("preprocessor_config.json")
    return [name for name in required if not is_intact(folder / name, (listed or {}).get(name))]


def unread_weight_files(folder: Path, is_adapter: bool) -> list[str]:
    """Files of weights that nothing here loads. The same weights in another format, and a trainer's state, are not."""
    names = listing(folder) or [path.name for path in folder.iterdir()]
    known = {*_matching(names, NOT_EXTRA_WEIGHTS), *_model_weights(folder, names), *TRAINED_BESIDE * is_adapter}
    return sorted(set(_matching(names, ["*.safetensors", "*.bin", "*.pt", "*.pth"])) - known)


def is_intact(file: Path, size: int | None) -> bool:
    """A copy may have been cut off. Only weights are measured, since people edit the other files."""
    if not file.is_file():
        return False
    if file.suffix == ".safetensors" and size is None:
        try:
            with safe_open(file, "numpy"):
                return True
        except (SafetensorError, OSError):
            return False
    return file.suffix not in (".safetensors", ".bin") or size in (None, file.stat().st_size)


def _weights(folder: Path, names: Collection[str], needs: Needs) -> list[str]:
    adapter = [name for name in ADAPTER_WEIGHTS if name in names][:1] + _matching(names, TRAINED_BESIDE)
    return (adapter if needs.adapter else []) + (_model_weights(folder, names) if needs.weights else [])


def _model_weights(folder: Path, names: Collection[str]) -> list[str]:
    """Names the files of the weights. Where there are several formats, the one that is here already counts."""
    formats = []
    for name, index in zip(WEIGHTS, INDEXES, strict=True):
        if name in names:
            formats.append([name])
        elif index in names:
            formats.append([index, *(shards_in(folder / index) if (folder / index).is_file() else [])])
    if formats:
        return next((files for files in formats if all((folder / name).is_file() for name in files)), formats[0])
    if _matching(names, ["model-*-of-*.safetensors"]):
        return [INDEXES[0]]
    return [name for name in _matching(names, ["*.safetensors"]) if name not in ADAPTER_WEIGHTS]  # vLLM reads any


def _matching(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    return [name for name in names if any(PurePosixPath("/", name).match(f"/{pattern}") for pattern in patterns)]
