"""Measures a model that exists only on the meta device, as it will lie in memory once loaded."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.quantizers.quantizers_utils import should_convert_module

from ..checkpoints.adapter import Lora
from ..checkpoints.checkpoint import UNPACKED_METHODS
from ..checkpoints.compressed import weight_schemes
from ..placement.footprint import Cuts, Footprint, Part, PartRole, Working
from ..settings import Dtype, Quantize
from .anatomy import Anatomy

ALLOCATION = 512  # PyTorch rounds every allocation on a card up to this
PORTABLE_BYTES = 6.5  # what gptqmodel's PyTorch kernels take for each 4-bit weight of the matrix that they unpack
PACKINGS: dict[Quantize, dict[str, Any]] = {  # bitsandbytes' options for each value of --quantize
    "8bit": {"load_in_8bit": True},
    "4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
}


def measure(family: Anatomy, dtype: Dtype, as_stored: bool = False) -> Footprint:
    """`as_stored` is for vLLM, which keeps every format packed."""
    checkpoint = family.text_checkpoint
    stored = checkpoint.quantization_config if as_stored else checkpoint.packing
    has_experts = any(_is_experts(name, weight) for name, weight in family.skeleton.named_parameters())
    return Footprint(
        family.name,
        dtype,
        _parts(family, dtype, stored, as_stored),
        width=family.text.hidden_size,
        limit=family.limit,
        chunked=family.causal,
        pixels_per_token=family.pixels_per_token,
        least_picture=family.least_picture,
        takes_video=family.sees == "everything",
        quantized={}
        if stored or has_experts
        else {name: _parts(family, dtype, packing) for name, packing in PACKINGS.items()},
        quantized_by=checkpoint.stored_as if stored else "",
        uncapturable=family.uncapturable,
        has_experts=has_experts,
        batched=family.batched,
        renames=family.renames,
        cuts=_cuts(family) if "run" in family.vllm_can else None,
    )


def _parts(family: Anatomy, dtype: Dtype, packing: dict[str, Any] | None, as_stored: bool = False) -> tuple[Part, ...]:
    model, item = family.skeleton, getattr(torch, dtype).itemsize
    is_compressed = as_stored and family.text_checkpoint.is_unpacked_at_load
    skipped = [] if not packing else family.skipped_by_config if is_compressed else family.unquantized
    unpacking = item if as_stored or not packing else _unpacking_bytes(packing, item)
    adapter, untied = family.adapter, _untied(family)
    owners: dict[int, str] = {}
    parts = []
    for name, piece in sorted(_pieces(family, model, ""), key=lambda piece: family.rank(piece[0])):
        role = family.role(name)
        tensors, tied_to, unpacked = {}, family.together.get(name), 0
        for full_name, tensor, module in _tensors(name, piece):
            if is_shared := owners.setdefault(id(tensor), name) != name:
                tied_to = owners[id(tensor)]
            if is_shared and id(tensor) not in untied:
                tensors[full_name] = 0
            elif (
                packing
                and full_name not in adapter.replaced
                and _is_packed(full_name, tensor, module, packing, skipped)
            ):
                lora = adapter.loras.get(full_name.removesuffix(".weight"))
                tensors[full_name] = sum(map(_allocated, _packed_sizes(tensor, packing) + _lora_sizes(lora, item)))
                unpacked = max(unpacked, int(math.prod(tensor.shape[-2:]) * unpacking))
            else:
                count = adapter.replaced.get(full_name, tensor).numel()
                tensors[full_name] = _allocated(count * _item_size(model, full_name, tensor, dtype))
        kv = family.kv_per_token(name) * item if role == "layer" else 0
        working = _working(family, role, name, item, unpacked)
        state = family.recurrent_state(name, item) if role == "layer" else 0
        parts.append(Part(name, role, sum(tensors.values()), kv, working, tensors, tied_to, state))
    return tuple(parts)


def _untied(family: Anatomy) -> set[int]:
    """The ids of the tensors that an adapter changes. Modules that shared such a tensor then each have their own."""
    changed = {*family.adapter.replaced, *(f"{name}.weight" for name in family.adapter.loras)}
    return {id(tensor) for name, tensor in family.skeleton.named_parameters(remove_duplicate=False) if name in changed}


def _cuts(family: Anatomy) -> Cuts:
    """A quantized matrix can be cut only between its groups."""
    text, stored = family.text, family.checkpoint.quantization_config
    schemes = weight_schemes(stored) if family.checkpoint.is_unpacked_at_load else [stored]
    group = max([1, *(one.get("group_size") or (one.get("block_structure") or [1])[-1] for one in schemes)])
    queries = text.num_attention_heads * family.head_size
    sizes = (family.feed_forward_width // group, queries // group, -(-text.vocab_size // 64) * 64)
    return Cuts(
        text.num_attention_heads,
        family.kv_heads,
        sizes,
        family.tower_cuts,
        whole_towers="whole towers" in family.vllm_can,
        pipeline="pipeline" in family.vllm_can,
        first_layers=max(1, family.feature_depth - 1),
        reasoning_parser=family.vllm_reasoning_parser,
        tool_parser=family.vllm_tool_parser,
    )


def _pieces(family: Anatomy, module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module | nn.Parameter]]:
    """The largest modules that are a block or hold none, and the bare parameters that lie between them."""
    for name, parameter in module.named_parameters(recurse=False):
        yield prefix + name, parameter
    for name, child in module.named_children():
        path = prefix + name
        if isinstance(child, nn.ModuleList) or any(stack.startswith(path + ".") for stack in family.block_lists):
            yield from _pieces(family, child, path + ".")
        elif any(_tensors(path, child)):
            yield path, child


def _tensors(name: str, piece: nn.Module | nn.Parameter) -> Iterator[tuple[str, torch.Tensor, nn.Module | None]]:
    if not isinstance(piece, nn.Module):
        yield name, piece, None
        return
    for path, module in piece.named_modules(prefix=name):
        for own, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            yield f"{path}.{own}", tensor, module


def _is_experts(name: str, tensor: torch.Tensor) -> bool:
    return tensor.dim() == 3 and "experts" in name


def _is_bitsandbytes(packing: dict[str, Any]) -> bool:
    return bool(packing.get("load_in_8bit") or packing.get("load_in_4bit"))


def _is_packed(
    name: str, tensor: torch.Tensor, module: nn.Module | None, packing: dict[str, Any], skipped: list[str]
) -> bool:
    is_matrix = isinstance(module, nn.Linear) and tensor.dim() == 2
    is_packable = is_matrix or (_is_experts(name, tensor) and not _is_bitsandbytes(packing))
    return is_packable and should_convert_module(name.rpartition(".")[0], skipped)


def _unpacking_bytes(packing: dict[str, Any], item: int) -> float:
    """For each weight of a matrix that is being unpacked; a layer counts twice this."""
    return (
        item if _is_bitsandbytes(packing) else max(item, PORTABLE_BYTES / 2 * (1 if packing.get("bits", 4) == 4 else 2))
    )


def _lora_sizes(lora: Lora | None, item: int) -> list[int]:
    """What an adapter keeps beside a quantized matrix. DoRA's magnitudes become a gain and a shift."""
    tensors = [*lora.tensors.values(), lora.magnitude] if lora else []
    return [tensor.numel() * item for tensor in tensors if tensor is not None]


def _packed_sizes(matrix: torch.Tensor, packing: dict[str, Any]) -> list[int]:
    """The bytes of each tensor that stands in for a quantized matrix, or for a stack of them."""
    count, columns = matrix.numel(), matrix.shape[-1]
    rows = count // columns
    if packing.get("load_in_8bit"):
        return [count, 4 * rows, 8]  # values, scales, and the outliers of its last call
    if packing.get("load_in_4bit"):
        blocks = math.ceil(count / 64)
        nested = packing.get("bnb_4bit_use_double_quant")
        return [count // 2, 64, *([blocks, 4 * math.ceil(blocks / 256), 1024, 4] if nested else [4 * blocks])]
    if packing.get("quant_method") in UNPACKED_METHODS:  # of several schemes, the widest is counted
        scheme: dict[str, Any] = max(weight_schemes(packing), key=lambda one: one["num_bits"], default={"num_bits": 16})
        block = math.prod(scheme.get("block_structure") or [max(scheme.get("group_size") or 0, 0) or columns])
        return [count * scheme["num_bits"] // 8, math.ceil(count / block) * (2 if scheme.get("group_size") else 4)]
    bits, group = packing.get("bits", 4), packing.get("group_size", 128)  # GPTQ and AWQ
    groups = rows * (math.ceil(columns / group) if group > 0 else 1)
    return [count * bits // 8, 2 * groups, groups * bits // 8, 12 * columns]  # values, scales, zeros, order


def _item_size(model: Any, name: str, tensor: torch.Tensor, dtype: Dtype) -> int:
    if not isinstance(tensor, nn.Parameter):
        return tensor.element_size()
    kept = dtype == "float16" and set(name.split(".")) & set(model._keep_in_fp32_modules or ())
    return 4 if kept else int(getattr(torch, dtype).itemsize)


def _allocated(size: int) -> int:
    return math.ceil(size / ALLOCATION) * ALLOCATION


def _working(family: Anatomy, role: PartRole, name: str, item: int, unpacked: int) -> Working:
    """`unpacked` is the part's largest quantized matrix at full size: loading and the 4-bit kernels both unpack it."""
    small = 16 * ALLOCATION  # the scalars and indices that any step makes
    width = family.text.hidden_size
    if role in ("vision", "vision_block"):
        return Working(small + 2 * unpacked, per_picture_token=family.vision_bytes(item))
    if role == "layer":
        return family.layer_working(name, item, small + 2 * unpacked, quantized=bool(unpacked))
    if role == "head":
        # Each row's logits, in float32 too, and the sampler's copy; and the sampler sorts one vocabulary at a time.
        return Working(small + 2 * unpacked + family.vocabulary * 40, per_sequence=family.vocabulary * (item + 8))
    return Working(small, per_chunk_token=(family.feature_depth + 2) * width * item + 2 * width * 4)
