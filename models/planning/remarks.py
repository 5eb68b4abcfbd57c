"""What a plan says of its checkpoint, and the checkpoints that it refuses."""

from typing import Any

from ..checkpoints.checkpoint import KERNEL_PACKAGES
from ..checkpoints.formats import COMPRESSED_METHODS, unknown_variant
from ..errors import UserError
from ..notes import Note, Text
from ..placement.footprint import Footprint
from ..placement.plan import Plan
from ..settings import Settings
from .model import Model


def origin(model: Model, settings: Settings) -> list[Note]:
    """Says which commit and which base the weights come from, and refuses what would else be ignored."""
    checkpoint, notes = model.checkpoint, list[Note]()
    if model.language_model and model.language_model.adapter_config is not None:
        raise UserError(
            "{name} is an adapter, and {@language_model} needs a whole model.", name=model.language_model.name
        )
    if checkpoint.base and settings.backend == "vllm":
        raise UserError(
            "{@backend:vllm} takes neither an adapter nor {@base_model}, so it cannot run {name}.[ Use "
            "{@backend:local}, or save it as a whole model with its processor.]",
            name=checkpoint.name,
        )
    if settings.revision:
        notes.append(
            Note(
                "Revision {revision} is commit {commit}.",
                "revision",
                "routine",
                revision=settings.revision,
                commit=checkpoint.commit,
            )
        )
    if checkpoint.adapter_config is not None and (loras := model.family.adapter.loras):
        notes.append(
            Note(
                "This is a LoRA adapter for {count} layers of {base}.",
                "adapter",
                "routine",
                count=len(loras),
                base=checkpoint.whole.name,
            )
        )
    return notes


def check_quantized(model: Model, settings: Settings) -> None:
    """Refuses a quantized checkpoint that cannot be run, or not as the settings ask."""
    checkpoint = model.text_checkpoint
    if not (method := checkpoint.stored_as):
        return
    values: dict[str, Any] = {"name": checkpoint.name, "method": method}
    if method not in (methods := [*KERNEL_PACKAGES, *COMPRESSED_METHODS]):
        raise UserError(
            "{name} is quantized with {method}, and only these can be planned: {methods}.[ Serve it with another "
            "engine, and name that with {@backend:URL}.]",
            methods=", ".join(methods),
            **values,
        )
    is_local, is_compressed = settings.backend != "vllm", method in COMPRESSED_METHODS
    if settings.quantize not in ("auto", "none") and not (is_local and is_compressed):
        raise UserError("{name} is already quantized ({method}).[ Leave {@quantize} at auto.]", **values)
    if is_local and is_compressed and (variant := unknown_variant(checkpoint.quantization_config)):
        raise UserError(
            "{name} is quantized with {method} ({variant}), which cannot be unpacked here.[ Use {@backend:vllm}.]",
            variant=variant,
            **values,
        )


def check_experts(model: Model, footprint: Footprint) -> None:
    method = model.text_checkpoint.stored_as
    if method != "bitsandbytes" and footprint.has_experts and model.is_left_to_a_library(footprint.kernels):
        raise UserError(
            "The experts of {name} are quantized with {method}, which transformers cannot run.[ Use {@backend:vllm}.]",
            name=model.text_checkpoint.name,
            method=method,
        )


def packing(model: Model, plan: Plan, for_vllm: bool) -> list[Note]:
    """Says whether a quantized checkpoint stays packed, and who reads it."""
    if not (method := model.text_checkpoint.stored_as):
        return []
    packed = Note(
        "The checkpoint is already quantized ({method}), and is planned at that size.",
        "prequantized",
        "routine",
        method=method,
    )
    if for_vllm or method == "bitsandbytes":
        return [packed]
    if model.is_left_to_a_library(plan.kernels):
        variant = unknown_variant(model.text_checkpoint.quantization_config)
        unread = Note(
            "No kernel of ours reads its layout ({variant}), so gptqmodel runs it.", "slow_kernel", variant=variant
        )
        return [packed, unread if variant else Note("gptqmodel runs it, since our kernels cannot.", "slow_kernel")]
    if plan.quantize != "none":
        return [
            Note(
                "The checkpoint ({method}) is unpacked as it loads, and rounded a second time.",
                "unpacked",
                method=method,
            )
        ]
    if not plan.footprint.packed_bits:
        cause = Text("no kernel reads its layout") if plan.kernels else Text("the kernels do not run")
        return [
            Note(
                "The checkpoint is quantized ({method}), but is unpacked as it loads, since {cause}. It is planned as "
                "an unquantized one.[ {@backend:vllm} keeps it packed.]",
                "unpacked",
                method=method,
                cause=cause,
            )
        ]
    rest = Note(
        "No kernel reads {count} of its matrices, so those are unpacked as they load.",
        "unpacked",
        count=plan.footprint.unpacked,
    )
    return [packed, rest] if plan.footprint.unpacked else [packed]


def no_kernels(fault: str, on_cpu: bool) -> Note:
    if on_cpu:
        return Note("Decoding runs without the CPU's kernels, which is slower: {cause}.", "no_kernels", cause=fault)
    return Note(
        "Decoding runs without the Triton kernels, which is slower: {cause}.[ `{@doctor}` names the remedy.]",
        "no_kernels",
        cause=fault,
    )


def no_family(plan: Plan) -> Note:
    if plan.footprint.chunked:
        return Note(
            "Models of type '{kind}' have no family here, so transformers' own layers answer: one request at a time, "
            "with no batching, CUDA graphs or drafts.",
            "no_family",
            kind=plan.architecture,
        )
    return Note(
        "Models of type '{kind}' have no family here, so transformers' own generate answers, with its own "
        "attention: one request at a time, with no batching, CUDA graphs or overlap of the cards, and each "
        "follow-up reads the whole conversation again.",
        "no_family",
        kind=plan.architecture,
    )
