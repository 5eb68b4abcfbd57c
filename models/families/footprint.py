"""Measures a model that exists only on the meta device, as it will lie in memory once loaded."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..checkpoints.adapter import Lora
from ..checkpoints.formats import ALLOCATION, COMPRESSED_METHODS, INT8_ROWS, aligned, method_of, weight_schemes
from ..placement.footprint import (
    SPANS,
    Cuts,
    Experts,
    Footprint,
    Part,
    PartRole,
    PromptCost,
    TokenCost,
    Working,
    most_splits,
)
from ..settings import Dtype
from .anatomy import Anatomy
from .draft_head import BACKLOG
from .generic_anatomy import EXPERTS_PER_TOKEN, first_of
from .names import is_experts, is_within
from .storage import Storage, has_experts, offloadable, quantizations, storage_in_vllm, storage_of

PORTABLE_BYTES = 6.5  # what gptqmodel's PyTorch kernels take for each 4-bit weight of the matrix that they unpack
AROUND_THE_LAYERS = 20  # the kernels of a token's embedding, rotary tables, last norm, head and sampler
DRAFT_HEAD_KERNELS = 60  # for each drafted token, with its share of what is done once for a draft
JOINED_IN_4_BITS = ("q_proj.weight", "k_proj.weight", "v_proj.weight")  # by the fused layer, with plain scales
JOINED_INPUTS = (*JOINED_IN_4_BITS, *(f"in_proj_{name}.weight" for name in ("qkv", "z", "b", "a")))


def measure(family: Anatomy, dtype: Dtype, kernels: bool, for_vllm: bool = False) -> Footprint:
    """`kernels` says whether the engine's Triton kernels will run."""
    storage = storage_in_vllm(family) if for_vllm else storage_of(family, "none", kernels)
    others = [] if for_vllm else quantizations(family, kernels)
    weights = dict(family.skeleton.named_parameters())
    return Footprint(
        family.name,
        dtype,
        _parts(family, dtype, storage, kernels, for_vllm),
        width=family.text.hidden_size,
        limit=family.limit,
        chunked=family.chunked,
        pixels_per_token=family.pixels_per_token,
        least_picture=family.least_picture,
        sees=family.sees,
        video=family.video_cost,
        parameters=sum(weight.numel() for weight in weights.values()),
        active_parameters=sum(int(one.numel() * _share_used(family, name, one)) for name, one in weights.items()),
        supports_flash=family.supports_flash,
        unpacked=storage.unpacked,
        quantized={one: _parts(family, dtype, storage_of(family, one, kernels), kernels) for one in others},
        quantized_by=family.text_checkpoint.stored_as if storage.packing or storage.formats else "",
        packed_bits=max((4 if one.kind == "int4" else 8 for one in storage.formats.values()), default=0),
        kernels=kernels,
        uncapturable=family.uncapturable,
        has_experts=has_experts(family),
        batched=family.batched,
        drafts=0 if for_vllm else family.most_drafted,
        draft_head=_draft_head(family, dtype) if family.has_draft_head and not for_vllm else None,
        renames=family.renames,
        cuts=_cuts(family) if "run" in family.vllm_can else None,
    )


def _parts(family: Anatomy, dtype: Dtype, storage: Storage, kernels: bool, for_vllm: bool = False) -> tuple[Part, ...]:
    model, item = family.skeleton, getattr(torch, dtype).itemsize
    is_ours = not storage.packing or bool(storage.packing.get("load_in_8bit"))  # else a library multiplies
    unpacking = item if for_vllm or not storage.packing else _unpacking_bytes(storage.packing, item)
    adapter, untied, is_fused = family.adapter, _untied(family), kernels and bool(family.layer_style)
    owners: dict[int, str] = {}
    parts: list[Part] = []
    stacks = {} if for_vllm else offloadable(family, storage)
    for name, piece in sorted(_pieces(family, model, ""), key=lambda piece: family.rank(piece[0])):
        role = family.role(name)
        joined = 0  # the bytes of the mixer's input matrices, which a prompt unpacks as one
        tensors, tied_to, unpacked = {}, family.together.get(name), 0
        reads: dict[str, TokenCost] = {}
        operations = chosen_bytes = unpacking_moves = 0
        for full_name, tensor, module in _tensors(name, piece):
            if is_shared := owners.setdefault(id(tensor), name) != name:
                tied_to = owners[id(tensor)]
            is_joined = is_fused and role == "layer" and full_name.endswith(JOINED_IN_4_BITS)
            sizes = (
                [] if full_name in adapter.replaced else _packed_sizes(full_name, tensor, module, storage, is_joined)
            )
            if is_shared and id(tensor) not in untied:
                tensors[full_name] = 0
            elif sizes:
                lora = adapter.loras.get(full_name.removesuffix(".weight"))
                tensors[full_name] = sum(map(aligned, sizes + _lora_sizes(lora, item)))
                unpacked = max(unpacked, int(math.prod(tensor.shape[-2:]) * unpacking))
                joined += tensor.numel() * item if family.layer_style and full_name.endswith(JOINED_INPUTS) else 0
            else:
                count = adapter.replaced.get(full_name, tensor).numel()
                tensors[full_name] = aligned(count * _item_size(model, full_name, tensor, dtype))
            stored = sum(sizes) or tensor.numel() * item
            is_unpacked = bool(sizes) and is_ours and not kernels
            reads[full_name] = _read_for_a_token(family, full_name, tensor, stored, item, is_unpacked, kernels)
            share = _share_used(family, full_name, tensor)
            operations += int(2 * tensor.numel() * share) if tensor.dim() > 1 else 0
            chosen_bytes += int(stored * share) if full_name in stacks else 0
            if sizes and not (kernels and is_experts(full_name, tensor)):
                unpacking_moves += 2 * item * tensor.numel()
        read = sum(reads.values(), TokenCost())
        if role == "layer":
            unpacked = max(unpacked, joined // 2)  # a layer counts two of them
        if role == "head" and storage.is_rounded:  # it is quantized in slices, and never unpacked
            unpacked //= 8
        working, captured = _working(family, role, name, item, unpacked), None
        if for_vllm and not family.batched:  # it builds no masks, and takes a few pictures at a time
            working = replace(working, per_context_pair=0, per_picture_token=working.per_picture_token // 2)
        if role == "layer" and kernels and family.batched:
            working = _with_kernels(family, working, piece, is_split=bool(unpacked) and is_ours)
            captured = replace(working, fixed=working.fixed - 2 * unpacked * is_ours)
            captured = replace(captured, per_state=0, per_decode_step=0) if is_fused else captured
        kv = family.kv_per_token(name) * item if role == "layer" else 0
        state = family.recurrent_state(name, item) if role == "layer" else 0
        token = read + TokenCost(kernels=AROUND_THE_LAYERS) if role == "head" else TokenCost()
        if name.startswith(f"{family.stacks[-1]}."):  # an earlier stack is an encoder, which has no part in decoding
            token = read + _layer_kernels(piece, is_fused, bool(storage.packing.get("load_in_4bit")))
        weights = sum(tensors.values())
        prompt = _prompt_cost(family, role, name, operations, weights + unpacking_moves)
        experts = None
        if own := [stack for stack in stacks if stack in tensors]:
            experts = Experts(
                sum(tensors[one] for one in own), sum((reads[one] for one in own), TokenCost()), chosen_bytes
            )
        window = (
            family.window_size(name) * item * (2 if family.chunked and not for_vllm else 1) if role == "layer" else 0
        )
        part = Part(name, role, weights, kv, working, tensors, tied_to, state, captured, token, prompt, experts)
        parts.append(replace(part, window=window))
    return tuple(parts)


def _prompt_cost(family: Anatomy, role: PartRole, name: str, operations: int, moved: int) -> PromptCost:
    """`operations` are those of one row through the part's matrices."""
    if role in ("vision", "vision_block"):
        return PromptCost(int(operations * family.patches_per_token) if family.is_in_tower_blocks(name) else 0)
    return PromptCost(operations, *family.attention_cost(name), moved) if role == "layer" else PromptCost()


def _draft_head(family: Anatomy, dtype: Dtype) -> Part:
    """The head is never quantized. It runs its whole layer for one token at a time, and reads a chunk without it."""
    item, width = getattr(torch, dtype).itemsize, family.text.hidden_size
    tensors = family.new_draft_head(family.text).state_dict()
    sizes = {name: tensor.numel() * item for name, tensor in tensors.items()}
    read = sum(_read_for_a_token(family, name, tensors[name], sizes[name], item, False, False).bytes for name in sizes)
    kv = 2 * family.kv_heads * family.head_size * item
    token = 10 * width * item + 4 * kv  # with the embeddings of the chunks that are on their way to it
    layer = _working(family, "layer", f"{family.stacks[-1]}.0", item, 0)
    return Part(
        "mtp",
        "layer",
        sum(map(aligned, sizes.values())) + 2 * ALLOCATION,
        kv,
        Working(layer.fixed + layer.per_decode_step + layer.per_sequence + BACKLOG * token, per_chunk_token=token),
        tied_to=f"{family.decoder}.{family.norms[-1]}",
        state=BACKLOG * width * item,
        token=TokenCost(read, DRAFT_HEAD_KERNELS + 27 * has_experts(family)),
    )


def _share_used(family: Anatomy, name: str, tensor: torch.Tensor) -> float:
    """How much of a tensor one token uses, which is all unless it is a stack of experts."""
    if not is_experts(name, tensor):
        return 1
    return first_of(family.text, *EXPERTS_PER_TOKEN, default=len(tensor)) / len(tensor)


def _read_for_a_token(
    family: Anatomy, name: str, tensor: torch.Tensor, stored: int, item: int, is_unpacked: bool, kernels: bool
) -> TokenCost:
    """Counts the bytes that a token moves. Unpacking, or copying experts, adds a write and another read."""
    moved = stored + (2 * item * tensor.numel() if is_unpacked else 0)
    if is_experts(name, tensor) and not kernels:
        moved += 2 * stored
    moved = int(moved * _share_used(family, name, tensor))
    bits = 16 if is_unpacked else 8 * stored / max(1, tensor.numel())
    return TokenCost(moved, in_8_bits=moved if 8 <= bits < 16 else 0, in_4_bits=moved if bits < 8 else 0)


def _layer_kernels(layer: Any, is_fused: bool, is_nf4: bool) -> TokenCost:
    """The counts of kernels are those of the benchmarks."""
    is_mixture = any(is_experts(*named) for named in layer.named_parameters())
    is_recurrent = any(isinstance(module, nn.Conv1d) for module in layer.modules())
    kernels = 10 + 2 * is_mixture if is_fused else 39 + 27 * is_mixture + 31 * is_recurrent
    products = sum(isinstance(module, nn.Linear) for module in layer.modules()) - 2 * is_fused  # Q, K and V are joined
    return TokenCost(0, kernels, products if is_nf4 else 0)


def _with_kernels(family: Anatomy, working: Working, layer: Any, is_split: bool) -> Working:
    """Adds the float32 partial sums that the kernels leave: one for each span of keys, and each split of a product.

    A draft's tokens share their spans, and each has sums of its own for all of them.
    """
    span = family.heads * (family.head_size + 1) * 4
    linears = [module for module in layer.modules() if isinstance(module, nn.Linear) and is_split]
    sums = max((4 * one.out_features * most_splits(one.in_features, one.out_features) for one in linears), default=0)
    return replace(
        working,
        fixed=working.fixed + SPANS * span,
        per_sequence=working.per_sequence + span + sums,
        per_drafted_token=SPANS * span,
    )


def _untied(family: Anatomy) -> set[int]:
    """The ids of the tensors that an adapter changes. Modules that shared such a tensor then each have their own."""
    changed = {*family.adapter.replaced, *(f"{name}.weight" for name in family.adapter.loras)}
    return {id(tensor) for name, tensor in family.skeleton.named_parameters(remove_duplicate=False) if name in changed}


def _cuts(family: Anatomy) -> Cuts:
    """A quantized matrix can be cut only between its groups."""
    text, stored = family.text, family.checkpoint.quantization_config
    schemes = weight_schemes(stored) if family.checkpoint.stored_as in COMPRESSED_METHODS else [stored]
    group = max([1, *(one.get("group_size") or (one.get("block_structure") or [1])[-1] for one in schemes)])
    queries = family.heads * family.head_size
    sizes = (family.feed_forward_width // group, queries // group, -(-text.vocab_size // 64) * 64)
    thinking, has_states = family.published_thinking, "linear_attention" in (getattr(text, "layer_types", None) or ())
    return Cuts(
        family.heads,
        family.kv_heads,
        sizes,
        family.tower_cuts,
        whole_towers="whole towers" in family.vllm_can,
        pipeline="pipeline" in family.vllm_can,
        first_layers=max(1, family.feature_depth - 1),
        reasoning_parser=family.vllm_reasoning_parser * (thinking.mode != "never" or has_states),
        takes_video="video" in family.vllm_can,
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


def _is_bitsandbytes(packing: dict[str, Any]) -> bool:
    return bool(packing.get("load_in_8bit") or packing.get("load_in_4bit"))


def _unpacking_bytes(packing: dict[str, Any], item: int) -> float:
    """Counts the bytes for each weight of a matrix that is being unpacked. A layer counts twice this."""
    return (
        item if _is_bitsandbytes(packing) else max(item, PORTABLE_BYTES / 2 * (1 if packing.get("bits", 4) == 4 else 2))
    )


def _lora_sizes(lora: Lora | None, item: int) -> list[int]:
    """What an adapter keeps beside a quantized matrix. DoRA's magnitudes become a gain and a shift."""
    tensors = [*lora.tensors.values(), lora.magnitude] if lora else []
    return [tensor.numel() * item for tensor in tensors if tensor is not None]


def _packed_sizes(
    name: str, matrix: torch.Tensor, module: nn.Module | None, storage: Storage, is_joined: bool
) -> list[int]:
    """The bytes of each tensor that stands in for a quantized matrix or a stack of them; none if it stays plain."""
    if name in storage.formats:
        return storage.formats[name].sizes(matrix.numel() // matrix.shape[-1], matrix.shape[-1])
    packing = storage.schemes.get(name.rpartition(".")[0], storage.packing)
    is_matrix = isinstance(module, nn.Linear) and matrix.dim() == 2
    is_packable = is_matrix or (is_experts(name, matrix) and not _is_bitsandbytes(packing))
    if not (packing and is_packable) or is_within(name, storage.skipped):
        return []
    count, columns = matrix.numel(), matrix.shape[-1]
    rows = count // columns
    if packing.get("load_in_8bit"):
        return INT8_ROWS.sizes(rows, columns)
    if packing.get("load_in_4bit"):
        blocks = math.ceil(count / 64)
        nested = packing.get("bnb_4bit_use_double_quant") and not is_joined
        return [count // 2, 64, *([blocks, 4 * math.ceil(blocks / 256), 1024, 4] if nested else [4 * blocks])]
    if method_of(packing) in COMPRESSED_METHODS:  # of several schemes, the widest is counted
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


def _working(family: Anatomy, role: PartRole, name: str, item: int, unpacked: int) -> Working:
    """`unpacked` is the part's largest quantized matrix at full size: loading and a prompt both unpack it."""
    small = 16 * ALLOCATION  # the scalars and indices that any step makes
    width = family.text.hidden_size
    if role in ("vision", "vision_block"):
        return family.tower_working(item, small + 2 * unpacked)
    if role == "layer":
        return family.layer_working(name, item, small + 2 * unpacked)
    if role == "head":
        # Each row's logits, in float32 too, and the sampler's copy; and the sampler sorts one vocabulary at a time.
        return Working(small + 2 * unpacked + family.vocabulary * 40, per_sequence=family.vocabulary * (item + 8))
    token = (family.feature_depth + 2) * width * item + 2 * width * 4
    return Working(small, per_chunk_token=token) if family.sees_the_prompt(name) else Working(small, per_sequence=token)
