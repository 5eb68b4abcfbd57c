"""Decides how a model's matrices lie in memory, and who reads them there. The plan and the loader both ask here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import util
from typing import Any

from torch import Tensor, nn

from ..checkpoints.checkpoint import KERNEL_PACKAGES
from ..checkpoints.formats import (
    COMPRESSED_METHODS,
    INT4_GROUPS,
    INT8_ROWS,
    PLAIN,
    Format,
    declared_format,
    unknown_variant,
    weight_schemes,
)
from ..settings import Quantize
from .anatomy import Anatomy
from .experts import MixtureOfExperts
from .names import is_experts, is_within

PACKINGS: dict[Quantize, dict[str, Any]] = {  # bitsandbytes' options for each value of --quantize
    "8bit": {"load_in_8bit": True},
    "4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
}


@dataclass(frozen=True)
class Storage:
    packing: dict[str, Any] = field(default_factory=dict)  # the config by which a library quantizes linear layers
    skipped: list[str] = field(default_factory=list)  # the modules which that library leaves alone
    formats: dict[str, Format] = field(default_factory=dict)  # the matrices that the engine reads from the files itself
    schemes: dict[str, dict[str, Any]] = field(default_factory=dict)  # `packing` as it holds for single modules
    unpacked: int = 0  # how many of the files' quantized matrices are unpacked as they load
    is_rounded: bool = False  # whether the matrices are brought into those formats as they load


def storage_of(family: Anatomy, quantize: Quantize, kernels: bool) -> Storage:
    checkpoint = family.text_checkpoint
    if is_left_to_a_library(family, kernels):
        settled = (family.weights or checkpoint).quantization_config
        return Storage(settled, family.plain_in_checkpoint)
    stored = _stored_formats(family) if checkpoint.stored_as else {}
    if quantize == "none":
        kept = _keepable(family, stored) if kernels else {}
        return Storage(formats=kept, unpacked=len(stored) - len(kept))
    # Beside 4-bit layers a plain head would be a quarter of a token's bytes, and 8 bits add little to their error.
    head = {f"{family.head}.weight": INT8_ROWS} if quantize == "4bit" and kernels and family.batched else {}
    if isinstance(family, MixtureOfExperts):  # transformers would have bitsandbytes quantize all but the experts
        matrices = dict.fromkeys(
            _matrices(family, family.unquantized), INT8_ROWS if quantize == "8bit" else INT4_GROUPS
        )
        return Storage(formats=_keepable(family, matrices | head), unpacked=len(stored), is_rounded=True)
    formats = _keepable(family, head)
    return Storage(PACKINGS[quantize], family.unquantized, formats, unpacked=len(stored), is_rounded=True)


def storage_in_vllm(family: Anatomy) -> Storage:
    """vLLM keeps every format packed."""
    checkpoint = family.text_checkpoint
    if not checkpoint.stored_as:
        return Storage()
    skipped = family.skipped_by_config if checkpoint.stored_as in COMPRESSED_METHODS else family.plain_in_checkpoint
    return Storage(checkpoint.quantization_config, skipped, schemes=family.declared_schemes)


def quantizations(family: Anatomy, kernels: bool) -> list[Quantize]:
    """The values of --quantize, besides none, that the model can take."""
    if is_left_to_a_library(family, kernels):
        return []
    return [] if has_experts(family) and not isinstance(family, MixtureOfExperts) else [*PACKINGS]


def is_left_to_a_library(family: Anatomy, kernels: bool) -> bool:
    """bitsandbytes loads its own checkpoints. gptqmodel keeps GPTQ and AWQ packed where our kernels cannot."""
    method, config = family.text_checkpoint.stored_as, family.text_checkpoint.quantization_config
    if method not in KERNEL_PACKAGES:
        return False
    if method == "bitsandbytes" or unknown_variant(config):
        return True
    is_installed = all(util.find_spec(package) for package in KERNEL_PACKAGES[method])
    schemes = weight_schemes(config)
    is_uniform = all(scheme == schemes[0] for scheme in schemes)  # transformers gives every layer the same one
    return is_installed and is_uniform and not has_experts(family) and not (kernels and declared_format(config))


def has_experts(family: Anatomy) -> bool:
    return any(is_experts(name, weight) for name, weight in family.skeleton.named_parameters())


def offloadable(family: Anatomy, storage: Storage) -> dict[str, Format]:
    """Gives the format of each stack of experts that the engine could keep in host memory."""
    if storage.packing:
        return {}
    stacks = [name for name, weight in _matrices(family, []).items() if is_experts(name, weight)]
    return _keepable(family, {name: storage.formats.get(name, PLAIN) for name in stacks})


def _matrices(family: Anatomy, skipped: list[str]) -> dict[str, Tensor]:
    """The weights of the linear layers and of the experts, except those that two modules share."""
    weights = dict(family.skeleton.named_parameters(remove_duplicate=False))
    first_names = {id(weight): name for name, weight in reversed(weights.items())}
    shared = {id(weight) for name, weight in weights.items() if first_names[id(weight)] != name}
    linears = {f"{name}.weight" for name, module in family.skeleton.named_modules() if type(module) is nn.Linear}
    return {
        name: weight
        for name, weight in weights.items()
        if (name in linears or is_experts(name, weight)) and id(weight) not in shared and not is_within(name, skipped)
    }


def _stored_formats(family: Anatomy) -> dict[str, Format | None]:
    """Gives the format of each quantized matrix. Until the files have been downloaded, the config is believed."""
    if family.weights:
        return {name: matrix.format for name, matrix in family.weights.matrices.items() if matrix.is_quantized}
    found: dict[str, Format | None] = {}
    for name, weight in _matrices(family, family.skipped_by_config).items():
        declared = declared_format(family.declared_schemes[name.rpartition(".")[0]])
        is_readable = declared and not (declared.is_reordered and is_experts(name, weight))
        found[name] = declared.for_rows(weight.shape[-2]) if declared and is_readable else None
    return found


def _keepable(family: Anatomy, formats: Mapping[str, Format | None]) -> dict[str, Format]:
    """Keeps the formats of modules that the engine can pack. A layer's two stacks of experts go together."""
    matrices = _matrices(family, [])
    kept = {name: one for name, one in formats.items() if one and name in matrices}
    kept = {name: one for name, one in kept.items() if name not in family.adapter.replaced}

    def is_whole(experts: str) -> bool:
        return isinstance(family, MixtureOfExperts) and {f"{experts}.gate_up_proj", f"{experts}.down_proj"} <= {*kept}

    return {name: one for name, one in kept.items() if matrices[name].dim() == 2 or is_whole(name.rpartition(".")[0])}
