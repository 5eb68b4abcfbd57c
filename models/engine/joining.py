"""Joins linear layers that read the same input, so that they run as one product.

Their weights move into one matrix, and each layer keeps a view of its rows. So no weight is kept twice, and the plain
path still goes through the layers themselves.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .loading.loader import Loaded
from .loading.quantizers import import_bitsandbytes
from .packed import Matrix, PackedLinear
from .transfer import CPU


@dataclass(frozen=True)
class Joined:
    """Runs of layers, and the product that stands for each run. Layers that are unlike cannot share one."""

    runs: list[list[Any]]
    products: list[Any]

    def __call__(self, inputs: Tensor) -> Tensor:
        """Gives all the layers' outputs, side by side."""
        outputs = [product(inputs) for product in self.products]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)


def is_bare(layer: nn.Module) -> bool:
    """An adapter runs beside a quantized layer as a hook, so such a layer must be called itself."""
    return not layer._forward_hooks


def spare_rooms(loaded: Loaded) -> dict[torch.device, int]:
    """The bytes on each card that are free for trials and for joining matrices, since no cache exists yet."""
    shares = loaded.plan.shares
    return {loaded.devices[share.card.gpu]: share.kv_cache + share.working - share.vision_copy for share in shares}


def join(layers: list[Any], room: int, joins_4_bits: bool = False) -> Joined:
    """Joins the layers, or gives what an earlier call made of them.

    `room` is the memory that the card has to spare meanwhile. A larger matrix is joined on the host.
    """
    if not hasattr(layers[0], "joined"):
        runs: list[list[Any]] = []
        for layer in layers:
            if runs and _can_join(runs[-1][-1], layer, joins_4_bits):
                runs[-1].append(layer)
            else:
                runs.append([layer])
        layers[0].joined = Joined(runs, [_join(run, room) if len(run) > 1 else run[0] for run in runs])
    joined: Joined = layers[0].joined
    return joined


def add_product(hidden: Tensor, layer: Any, inputs: Tensor) -> Tensor:
    """Adds a layer's output to the residual, in place. With plain weights that is one launch."""
    if type(layer) is nn.Linear and layer.bias is None and is_bare(layer):
        return hidden.addmm_(inputs, layer.weight.T)
    return hidden.add_(layer(inputs))


def _can_join(first: Any, second: Any, joins_4_bits: bool) -> bool:
    if type(first) is not type(second) or (first.bias is None) != (second.bias is None):
        return False
    if not (is_bare(first) and is_bare(second)):
        return False
    if isinstance(first, PackedLinear):
        one, other = first.matrix, second.matrix
        is_alike = replace(one.format, block_rows=1) == replace(other.format, block_rows=1)
        return is_alike and (one.order is None or torch.equal(one.order, other.order))
    if type(first).__name__ == "Linear4bit" and joins_4_bits:
        one, other = first.weight.quant_state, second.weight.quant_state
        is_alike = (one.quant_type, one.blocksize) == (other.quant_type, other.blocksize)
        return is_alike and first.weight.dtype == torch.uint8 and not first.in_features % one.blocksize
    return type(first) is nn.Linear


def _join(layers: list[Any], room: int) -> Callable[[Tensor], Tensor]:
    bias = None if layers[0].bias is None else _concatenate([layer.bias for layer in layers], room)
    if isinstance(layers[0], PackedLinear):
        return _join_packed(layers, bias, room)
    weight = _concatenate([layer.weight for layer in layers], room)
    if type(layers[0]) is nn.Linear:
        return functools.partial(nn.functional.linear, weight=weight, bias=bias)
    multiply = import_bitsandbytes().matmul_4bit
    return functools.partial(multiply, B=weight, quant_state=_join_4_bit_states(layers), bias=bias)


def _concatenate(parameters: list[Tensor], room: int) -> Tensor:
    """Along the first axis. Each parameter becomes a view of the result."""
    device, counts = parameters[0].device, [len(one) for one in parameters]
    if sum(one.nbytes for one in parameters) > room:
        for parameter in parameters:
            parameter.data = parameter.data.to(CPU)
    whole = torch.cat([parameter.data for parameter in parameters]).to(device)
    for parameter, rows in zip(parameters, whole.split(counts), strict=True):
        parameter.data = rows
    return whole


def _join_packed(layers: list[PackedLinear], bias: Any, room: int) -> PackedLinear:
    counts, device, columns = [layer.out_features for layer in layers], layers[0].weight.device, layers[0].in_features
    format = layers[0].matrix.format.for_rows(*(layer.matrix.format.block_rows for layer in layers))
    if sum(format.sizes(sum(counts), columns)) > room:
        for layer in layers:
            layer.matrix = layer.matrix.to(CPU)
    joined = PackedLinear(columns, sum(counts), bias)
    joined.matrix = Matrix.empty(format, sum(counts), columns, device)
    for layer, rows in zip(layers, joined.matrix.split(counts), strict=True):
        rows.copy_(layer.matrix)
        layer.matrix = rows
    return joined


def _join_4_bit_states(layers: list[Any]) -> Any:
    """Each layer's scales are quantized around their own mean. Joined, they are kept in float32, and so exactly."""
    functional, states = import_bitsandbytes().functional, [layer.weight.quant_state for layer in layers]
    dequantize = functional.dequantize_blockwise
    scales = torch.cat([dequantize(s.absmax, s.state2) + s.offset if s.nested else s.absmax for s in states])

    def state_of(own: Tensor, rows: int) -> Any:
        like, shape = states[0], torch.Size([rows, layers[0].in_features])
        return functional.QuantState(own, shape, like.code, like.blocksize, like.quant_type, like.dtype)

    for layer, own in zip(layers, scales.split([len(one.absmax) for one in states]), strict=True):
        layer.quant_state = layer.weight.quant_state = state_of(own, layer.out_features)
    return state_of(scales, sum(layer.out_features for layer in layers))
