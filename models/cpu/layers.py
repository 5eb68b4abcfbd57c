"""Finds the layers of a model that have a quicker form, by their structure, and supplies that form."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from .arithmetic import ACTIVATIONS, Activation, Arithmetic, TowerAttention
from .decoding import MOST_EXCHANGED_ROWS

Forward = Callable[..., Any]
BLOCK_ROWS = 1536  # an MLP takes at most so many patches at a time, so that its wide middle stays in the cache
FIRST_LAYERS = ("fc1", "linear_fc1", "gate_proj", "0")  # the names of the layer that an MLP's activation follows


def is_linear(module: object) -> bool:
    """Whether it is an ordinary linear layer. A quantized one or an adapter's is left as it is."""
    return type(module) is nn.Linear and module.weight.is_floating_point()


def is_patch_embedding(module: nn.Module) -> bool:
    if type(module) is not nn.Conv2d or module.kernel_size != module.stride:
        return False
    return module.padding in ("valid", (0, 0)) and module.dilation == (1, 1) and module.groups == 1


@dataclass(frozen=True)
class Mlp:
    module: nn.Module
    first: Any  # the linear layer before the activation
    activation_name: str
    activation: Activation | None  # None if it cannot be fused

    @classmethod
    def of(cls, module: nn.Module) -> Self | None:
        """Recognises linear layers around one activation, which treat each patch by itself."""
        children = {name: one for name, one in module.named_children() if type(one) not in (nn.Dropout, nn.Identity)}
        others = [name for name, child in children.items() if not is_linear(child)]
        first = next((children[name] for name in FIRST_LAYERS if name in children), None)
        if len(others) != 1 or len(children) < 3 or not is_linear(first):
            return None
        function = children[others[0]]
        if list(function.parameters()) or len(inspect.signature(module.forward).parameters) != 1:
            return None
        if not any(word in type(function).__name__.upper() for word in ("GELU", "SILU")):
            return None
        values = torch.linspace(-4, 4, 33)
        alike = (one for one in ACTIVATIONS if (one.in_place(values.clone()) - function(values.clone())).norm() < 1e-5)
        return cls(module, first, others[0], next(alike, None))


def linear(arithmetic: Arithmetic, layer: Any, activation: Activation, inputs: Tensor) -> Tensor:
    return arithmetic.linear(inputs, layer.weight, layer.bias, activation)


def prompt_linear(arithmetic: Arithmetic, layer: Any, decoding: Forward, inputs: Tensor) -> Tensor:
    if inputs.numel() <= MOST_EXCHANGED_ROWS * layer.in_features:
        return decoding(inputs)
    return arithmetic.linear(inputs, layer.weight, layer.bias)


def in_blocks(forward: Forward, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
    [inputs] = [*args, *kwargs.values()]
    rows = inputs.reshape(1, -1, inputs.shape[-1])
    count = math.ceil(rows.shape[1] / BLOCK_ROWS)
    if count <= 1:
        return forward(inputs)
    return torch.cat([forward(block) for block in rows.chunk(count, 1)], 1).view(*inputs.shape[:-1], -1)


def embed_patches(arithmetic: Arithmetic, layer: Any, pixels: Tensor) -> Tensor:
    """Leaves the channels last. A convolution leaves them first, and each later norm and sum then has to transpose."""
    height, width = layer.kernel_size
    patches = pixels.unfold(-2, height, height).unfold(-2, width, width)  # [batch, colours, rows, columns, y, x]
    return arithmetic.linear(patches.movedim(-5, -3).flatten(-3), layer.weight.flatten(1), layer.bias).movedim(-1, -3)


def with_attention(arithmetic: Arithmetic, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    with TowerAttention(arithmetic):
        return forward(*args, **kwargs)
