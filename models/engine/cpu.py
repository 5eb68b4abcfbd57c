"""Decoding in float32 on a CPU, where nearly all the time goes into multiplying a matrix by one vector.

On AMD's processors MKL does that on a single core. As a batch of smaller products it runs on all of them.
"""

import functools
import math

import torch
from torch import Tensor, nn

SLICES = 32  # fixed, so that an answer does not depend on the number of cores


def use_every_core(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.dtype == torch.float32 and layer.weight.is_contiguous():
            slices = layer.weight.detach().view(math.gcd(layer.out_features, SLICES), -1, layer.in_features)
            layer.forward = functools.partial(_linear, layer.weight, layer.bias, slices)  # type: ignore[method-assign]


def _linear(weight: Tensor, bias: Tensor | None, slices: Tensor, rows: Tensor) -> Tensor:
    count, _, width = slices.shape
    if rows.numel() != width:
        return nn.functional.linear(rows, weight, bias)
    result = torch.bmm(slices, rows.reshape(1, 1, width).mT.expand(count, -1, -1)).view(*rows.shape[:-1], -1)
    return result if bias is None else result.add_(bias)
