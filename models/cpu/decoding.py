"""Decoding in float32 on a CPU, where nearly all the time goes into multiplying a matrix by a few rows.

MKL is slow at that: on AMD's processors it takes one row on a single core, and on Intel's, eight rows take three times
as long as one. As a batch of smaller products, or with the factors exchanged, the same arithmetic is quicker.
"""

import functools
import math

import torch
from torch import Tensor, nn

SLICES = 32  # fixed, so that an answer does not depend on the number of cores
MOST_SLICED_ROWS, MOST_EXCHANGED_ROWS = 8, 64


def speed_up_linear_layers(model: nn.Module) -> None:
    if not torch.backends.mkl.is_available():
        return
    least_rows = 4 if "Intel" in torch.cpu.get_capabilities()["cpu_name"] else 1
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.dtype == torch.float32 and layer.weight.is_contiguous():
            slices = layer.weight.detach().view(math.gcd(layer.out_features, SLICES), -1, layer.in_features)
            layer.forward = functools.partial(_linear, layer.weight, layer.bias, slices, least_rows)  # type: ignore[method-assign]


def _linear(weight: Tensor, bias: Tensor | None, slices: Tensor, least_rows: int, inputs: Tensor) -> Tensor:
    count, _, width = slices.shape
    if not least_rows <= inputs.numel() // width <= MOST_EXCHANGED_ROWS:
        return nn.functional.linear(inputs, weight, bias)
    rows = inputs.reshape(-1, width)
    if len(rows) == 1:
        product = torch.bmm(slices, rows.mT.expand(count, -1, -1))
    elif len(rows) <= MOST_SLICED_ROWS:
        product = torch.bmm(rows.expand(count, -1, -1), slices.mT).transpose(0, 1)
    else:
        product = torch.mm(weight, rows.mT).mT
    result = product.contiguous().view(*inputs.shape[:-1], -1)
    return result if bias is None else result.add_(bias)
