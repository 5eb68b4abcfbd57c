"""Applies a LoRA adapter to a loaded model, whose modules keep their names and their cards.

peft merges each update into its layer. A quantized layer would round the update away, so there it runs beside the
layer instead, as it did in training.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ...checkpoints.adapter import Adapter, Lora
from ...errors import UserError
from ...families.base import Family
from ..packed import PackedLinear
from ..transfer import CPU, activate

PROBE_ROWS = 32  # of the identity matrix, through a quantized layer at once


@torch.no_grad()
def apply_adapter(model: Any, family: Family, dtype: torch.dtype) -> None:
    adapter = family.adapter
    for name, tensor in adapter.replaced.items():
        _replace(model, name, tensor, dtype)
    for name, (ids, rows) in adapter.token_rows.items():
        weight = model.get_submodule(name).weight
        weight[ids] = rows.to(weight.device, weight.dtype)
    for name, lora in adapter.loras.items():
        layer = model.get_submodule(name)
        if _is_quantized(layer):
            _attach(layer, lora, adapter, dtype)
        else:
            for own, tensor in _merged(layer, lora, adapter).items():
                _replace(model, f"{name}.{own}", tensor, dtype)
    if f"{family.head}.weight" in adapter.replaced:
        family.text.vocab_size = model.config.get_text_config().vocab_size = family.vocabulary


def _is_quantized(layer: nn.Module) -> bool:
    return isinstance(layer, PackedLinear) or hasattr(layer, "qweight") or type(layer).__name__ == "Linear4bit"


def _device(layer: Any) -> torch.device:
    return (layer.qweight if hasattr(layer, "qweight") else layer.weight).device


def _replace(model: Any, name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    """The module gets a new tensor, so that one which was tied to it stays as it was."""
    path, _, own = name.rpartition(".")
    module = model.get_submodule(path)
    if own == "weight" and _is_quantized(module):
        plain = nn.Linear(tensor.shape[1], len(tensor), bias=False, device="meta")
        plain.weight = nn.Parameter(torch.empty(0, dtype=dtype, device=_device(module)))
        plain.register_parameter("bias", None if module.bias is None else nn.Parameter(module.bias.to(dtype)))
        vars(module).clear()  # a 4-bit layer and its weight refer to each other, which would keep both on the card
        model.set_submodule(path, module := plain)
    old = getattr(module, own)
    device, dtype, is_parameter = old.device, old.dtype, isinstance(old, nn.Parameter)
    setattr(module, own, old := None)  # the card need not hold both
    tensor = tensor.to(dtype).to(device, copy=True)
    setattr(module, own, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)
    if own == "weight" and isinstance(module, nn.Embedding | nn.Linear):  # tokens may have been added
        setattr(module, "num_embeddings" if isinstance(module, nn.Embedding) else "out_features", len(tensor))


def _merged(layer: nn.Module, lora: Lora, adapter: Adapter) -> dict[str, Tensor]:
    """The layer's parameters with the update in them, worked out on the host in float32."""
    import peft

    assert lora.down is not None
    on_host = {id(own): nn.Parameter(own.to(CPU, copy=True).float()) for own in layer.parameters()}
    hooks = ("_hf_hook", "_old_forward", "forward")  # accelerate's, which would send the copy's inputs to the card
    bare = copy.copy(layer)
    bare.__dict__ = {key: value for key, value in vars(layer).items() if key not in hooks}
    holder = nn.ModuleDict({"layer": copy.deepcopy(bare, on_host)})
    config = peft.LoraConfig(
        target_modules=["layer"],
        r=len(lora.down),
        lora_alpha=lora.alpha,
        lora_bias="lora_B.bias" in lora.tensors,
        init_lora_weights=adapter.subtracting_init or True,
        **{key: adapter.config.get(key) or False for key in ("use_dora", "use_rslora", "fan_in_fan_out")},
    )
    wrapped: Any = peft.inject_adapter_in_model(config, holder).layer
    for name, tensor in lora.tensors.items():
        part, _, bias = name.partition(".")
        target = getattr(wrapped, part)["default"]
        target = getattr(target, bias or "weight") if isinstance(target, nn.Module) else target
        target.copy_(tensor.view_as(target))
    wrapped.merge()
    return dict(wrapped.get_base_layer().named_parameters())


def _attach(layer: Any, lora: Lora, adapter: Adapter, dtype: torch.dtype) -> None:
    """Makes the layer give `output * gain + up(down(inputs)) + shift`."""
    if init := adapter.subtracting_init:
        raise UserError(
            "The adapter {name} changes its base's weights ({init}), so that base cannot be quantized.[ Use "
            "{@quantize:none}, or have peft convert it to plain LoRA.]",
            name=adapter.name,
            init=init,
        )
    assert lora.down is not None and lora.up is not None
    scale = lora.alpha / len(lora.down) ** (0.5 if adapter.config.get("use_rslora") else 1)
    down, up, gain = lora.down.float(), lora.up.float() * scale, None
    shift = lora.tensors["lora_B.bias"].float() * scale if "lora_B.bias" in lora.tensors else None
    if lora.magnitude is not None:  # DoRA scales each row of the sum to a trained length, and leaves the bias alone
        gain = lora.magnitude.float() / _row_lengths(layer, down, up, dtype)
        up, shift = up * gain[:, None], None if layer.bias is None else (1 - gain) * layer.bias.cpu().float()
    for name, tensor in {"lora_down": down, "lora_up": up, "lora_gain": gain, "lora_shift": shift}.items():
        layer.register_buffer(name, None if tensor is None else tensor.to(dtype).to(_device(layer)), persistent=False)
    layer.register_forward_hook(_add_update)


def _add_update(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if layer.lora_gain is not None:
        output.mul_(layer.lora_gain)
    reduced = linear(inputs[0].to(layer.lora_down.dtype), layer.lora_down)
    return output.add_(linear(reduced, layer.lora_up, layer.lora_shift))


def _row_lengths(layer: Any, down: Tensor, up: Tensor, dtype: torch.dtype) -> Tensor:
    """The norms of the merged weight, which DoRA divides by.

    Any kind of quantized layer gives its weight when it is fed the identity.
    """
    activate(device := _device(layer))
    width, squares, bias, layer.bias = down.shape[1], torch.zeros(len(up)), layer.bias, None
    for columns in torch.arange(width).split(PROBE_ROWS):
        weight = layer(nn.functional.one_hot(columns, width).to(dtype).to(device)).cpu().float()
        squares += (weight + down[:, columns].T @ up.T).square().sum(0)
    layer.bias = bias
    return squares.sqrt()
