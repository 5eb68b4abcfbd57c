"""Matches an adapter to a model that exists only on the meta device. Every tensor must find its layer."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ..checkpoints.adapter import Adapter, Lora
from ..errors import UserError
from .names import Names


def match_adapter(adapter: Adapter, skeleton: Any, names: Names, base: str, head: str) -> Adapter:
    """The adapter, under the model's own names."""
    embedding = next(name for name, module in skeleton.named_modules() if module is skeleton.get_input_embeddings())
    shapes = {name: tuple(tensor.shape) for name, tensor in names.tensors.items()}
    saved: dict[Any, Tensor] = {names.tensor(name): tensor for name, tensor in adapter.replaced.items()}
    by_token = [f"{embedding}.weight", f"{head}.weight"]
    is_tied = skeleton.get_input_embeddings().weight is skeleton.get_submodule(head).weight
    shared = _shared_weights(saved, by_token, adapter.config) if is_tied else {}
    saved |= shared
    if all(name in saved for name in by_token):  # tokens may have been added
        tokens = len(saved[by_token[0]])
        shapes |= {name: (tokens, *shapes[name][1:]) for name in (*by_token, f"{head}.bias") if name in saved}

    matched, misfits = replace(adapter, loras={}, replaced=shared, token_rows={}), []
    for name, tensor in adapter.replaced.items():
        if (found := names.tensor(name)) and tensor.shape == shapes[found]:
            matched.replaced[found] = tensor
        else:
            misfits.append(name)
    for name, lora in adapter.loras.items():
        found = names.module(name)
        if found and _fits(lora, skeleton.get_submodule(found), shapes[f"{found}.weight"], adapter.config):
            matched.loras[found] = lora
        else:
            misfits.append(name)
    for name, (ids, rows) in adapter.token_rows.items():
        shape = shapes.get(f"{(found := names.module(name))}.weight", ())
        if found and ids and rows.shape == (len(ids), *shape[1:]) and max(ids) < shape[0]:
            matched.token_rows[found] = ids, rows
            if is_tied and found == embedding:
                matched.token_rows[head] = ids, rows
        else:
            misfits.append(name)
    if misfits:
        raise UserError(
            "The adapter {name} does not fit {base}: {count} of its layers are incomplete, are not in that model, or "
            "have another shape there: {names}.[ Name the model that it was trained on with {@base_model}.]",
            name=adapter.name,
            base=base,
            count=len(misfits),
            names=", ".join(misfits[:4]),
        )
    return matched


def _shared_weights(saved: dict[Any, Tensor], tied: list[str], config: dict[str, Any]) -> dict[str, Tensor]:
    """peft saves tied weights once. That stands for both, unless one module was given its own copy to train."""
    present, copied = [name for name in tied if name in saved], tuple(config.get("modules_to_save") or ())
    if len(present) != 1 or (
        present[0].removesuffix(".weight").endswith(copied) and not config.get("ensure_weight_tying")
    ):
        return {}
    return dict.fromkeys(tied, saved[present[0]])


def _fits(lora: Lora, module: nn.Module, shape: tuple[int, ...], config: dict[str, Any]) -> bool:
    if lora.down is None or lora.up is None or min(lora.down.dim(), lora.up.dim(), len(shape)) < 2:
        return False
    is_transposed = isinstance(module, nn.Embedding) or type(module).__name__ == "Conv1D"  # GPT-2's linear layer
    outputs, *inputs = shape[::-1] if is_transposed else shape
    return (
        lora.down.shape[1:] == tuple(inputs)
        and lora.up.shape[:2] == (outputs, len(lora.down))
        and (0 if lora.magnitude is None else lora.magnitude.numel()) == (outputs if config.get("use_dora") else 0)
    )
