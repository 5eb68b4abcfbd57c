"""The formats in which the engine keeps a quantized matrix, and what a checkpoint's config says of its own."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any, Literal

Kind = Literal["plain", "int8", "fp8", "int4"]
INTEGER_KINDS: dict[int, Kind] = {4: "int4", 8: "int8"}
COMPRESSED_METHODS = ("compressed-tensors", "fp8")
COMPRESSED_FORMATS = (
    "pack-quantized",
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "mixed-precision",
    "dense",
)
PACKED_SUFFIXES = (".weight.absmax", ".SCB", ".qweight")  # of a tensor that only a quantized layer has
ITEM_SIZES = {"int8": 1, "float16": 2, "bfloat16": 2, "float32": 4, "int32": 4}
SMALLEST_GROUP = 8
ALLOCATION = 512  # PyTorch rounds every allocation on a card up to this


def aligned(size: int) -> int:
    return math.ceil(size / ALLOCATION) * ALLOCATION


@dataclass(frozen=True)
class Format:
    """A weight is `(value - zero) * scale`. One scale and one zero serve a block of rows and columns.

    Values lie row by row, in a tensor of int8. In `int4` a byte holds two neighbours, each plus 8, with the first in
    the low half. In `fp8` it holds the bits of an E4M3 number.
    """

    kind: Kind
    group: int = 0  # the columns of a block, or 0 for whole rows
    block_rows: int = 1
    scale_dtype: str = "float32"  # or the type of a plain matrix
    has_zeros: bool = False
    is_reordered: bool = False  # its columns are sorted by group, so the inputs must be sorted alike

    @property
    def has_kernel(self) -> bool:
        """A kernel's tiles are powers of two, and each must hold whole groups or lie within one."""
        return not self.group or (self.group >= SMALLEST_GROUP and self.group.bit_count() == 1)

    def for_rows(self, *counts: int) -> "Format":
        """Shrinks the blocks to end where matrices of so many rows do, so that such matrices can be stacked."""
        return replace(self, block_rows=math.gcd(self.block_rows, *counts))

    def tensors(self, rows: int, columns: int) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and the type of each tensor of a matrix."""
        if self.kind == "plain":
            return {"values": ((rows, columns), self.scale_dtype)}
        grid = (rows // self.block_rows, math.ceil(columns / (self.group or columns)))
        width = math.ceil(columns / 2) if self.kind == "int4" else columns
        return {
            "values": ((rows, width), "int8"),
            "scales": (grid, self.scale_dtype),
            **({"zeros": (grid, "int8")} if self.has_zeros else {}),
            **({"order": ((columns,), "int32")} if self.is_reordered else {}),
        }

    def sizes(self, rows: int, columns: int) -> list[int]:
        return [math.prod(shape) * ITEM_SIZES[dtype] for shape, dtype in self.tensors(rows, columns).values()]


PLAIN, INT8_ROWS = Format("plain"), Format("int8")
# What --quantize 4bit makes of a mixture of experts. docs/benchmarks.md compares it with other groups.
INT4_GROUPS = Format("int4", 32, scale_dtype="float16", has_zeros=True)


def method_of(config: dict[str, Any]) -> str:
    """How a `quantization_config` says that the files are quantized, or "" if it is empty."""
    if not config or config.get("quant_method"):
        return str(config.get("quant_method", "")).lower()
    if "zero_point" in config:
        return "awq"
    return "gptq" if "desc_act" in config or "sym" in config else "bitsandbytes"


def config_for_layer(config: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Narrows a config to the scheme of one layer, given each spelling of its name. It is empty for a plain layer."""
    for pattern, changes in (config.get("dynamic") or {}).items():  # the first rule that matches decides
        if any(re.match(pattern.removeprefix("-:").removeprefix("+:"), name) for name in names):
            return {} if pattern.startswith("-:") else config | (changes or {}) | {"dynamic": None}
    if blocks := config.get("modules_in_block_to_quantize"):
        endings = tuple(ending for block in blocks for ending in block)
        if not any(name.endswith(endings) for name in names):
            return {}
    if groups := _groups(config):
        named = [group for group in groups if any(_is_target(one, names) for one in group.get("targets", ()))]
        general = [group for group in groups if "Linear" in group.get("targets", ["Linear"])]
        return config | {"config_groups": {"own": (named or general)[0]}} if named or general else {}
    return config | {"dynamic": None}


def _is_target(target: str, names: list[str]) -> bool:
    return any(re.match(target[3:], name) for name in names) if target.startswith("re:") else target in names


def weight_schemes(config: dict[str, Any]) -> list[dict[str, Any]]:
    """How the matrices are quantized, in compressed-tensors' terms."""
    if method_of(config) in ("gptq", "awq"):
        rules = [config, *(rule for rule in (config.get("dynamic") or {}).values() if isinstance(rule, dict))]
        return [
            {"num_bits": one.get("bits", 4), "group_size": one.get("group_size", 128), "symmetric": False}
            | {"actorder": "group" if one.get("desc_act") else None}
            for one in (config | rule for rule in rules)
        ]
    if "config_groups" not in config:
        return [{"num_bits": 8, "type": "float", "block_structure": config.get("weight_block_size", (128, 128))}]
    return [group["weights"] for group in _groups(config) if group.get("weights")]


def _groups(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [group for group in (config.get("config_groups") or {}).values() if isinstance(group, dict)]


def gptq_format(config: dict[str, Any]) -> str:
    return str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()


def unknown_variant(config: dict[str, Any]) -> str:
    """The first thing in a config that `matrices.py` cannot read, or "" if it can read such files."""
    if (method := method_of(config)) in COMPRESSED_METHODS:
        formats = [part.get("format") for part in (config, *_groups(config))]
        others = [name for name in formats if name and name not in COMPRESSED_FORMATS]
        others += {(config.get("sparsity_config") or {}).get("format")} - {None, "dense"}
        others += {config.get("expert_dtype")} & {"fp4"}
    else:
        layout = gptq_format(config) if method == "gptq" else str(config.get("version") or config.get("format", "gemm"))
        widths = {scheme["num_bits"] for scheme in weight_schemes(config)} - ({4, 8} if method == "gptq" else {4})
        others = [f"{bits} bits" for bits in widths]
        others += {layout.lower()} - {"gptq", "gptq_v2", "gemm"}
        others += {config.get("pack_dtype")} - {None, "int32"}
        others += {config.get("backend")} & {"llm-awq"}
        if config.get("zero_point") is False:
            others.append("no zero points")
    others += [key for key in ("transform_config", "rotation", "adapter", "is_marlin_format") if config.get(key)]
    return others[0] if others else ""


def declared_format(config: dict[str, Any]) -> Format | None:
    """Gives a config's widest format, for a plan that has no files to look at. It is None if no kernel reads it."""
    if not (schemes := weight_schemes(config)):
        return None
    scheme = max(schemes, key=lambda one: one["num_bits"])
    is_fp8 = scheme.get("type") == "float" and scheme["num_bits"] == 8
    if not (kind := "fp8" if is_fp8 else INTEGER_KINDS.get(scheme["num_bits"])):
        return None
    block_rows, group = scheme.get("block_structure") or (1, max(scheme.get("group_size") or 0, 0))
    found = Format(
        kind,
        group,
        block_rows,
        "float16" if scheme.get("group_size") else "float32",
        has_zeros=not scheme.get("symmetric", True),
        is_reordered=bool(group) and scheme.get("actorder") in (True, "group", "dynamic"),
    )
    return found if found.has_kernel else None
