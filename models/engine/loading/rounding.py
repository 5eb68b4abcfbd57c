"""Rounds plain weights to the formats that the kernels read."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...checkpoints.formats import INT8_ROWS, Format
from ..packed import Matrix
from .quantizers import import_bitsandbytes

LEAST_SCALE = 2**-23  # so that it is not zero in float16


def rounded(weights: Tensor, format: Format) -> Matrix:
    if format.kind == "int4":
        return _in_4_bits(weights.float(), format)
    values, largest, _ = import_bitsandbytes().functional.int8_vectorwise_quant(weights.half().contiguous())
    return int8_rows(values, largest)


def int8_rows(values: Tensor, largest: Tensor) -> Matrix:
    """bitsandbytes keeps each row's largest magnitude, for which 127 stands."""
    return Matrix(INT8_ROWS, values.shape[1], values, largest.float().div_(127)[:, None])


def pack_nibbles(values: Tensor) -> Tensor:
    """Puts two neighbours from -8 to 7 into each byte."""
    values = pad(values, (0, 1)) if values.shape[1] % 2 else values
    return (values[:, 1::2] + 8).bitwise_left_shift_(4).bitwise_or_(values[:, ::2] + 8).view(torch.int8)


def _in_4_bits(weights: Tensor, format: Format) -> Matrix:
    """Cuts each group's range, widened to hold zero, into 15 steps. Trying several clippings would gain only 3%."""
    rows, columns = weights.shape
    groups = pad(weights, (0, -columns % format.group)).view(rows, -1, format.group)
    low, high = groups.aminmax(dim=-1, keepdim=True)
    low, high = low.clamp_(max=0), high.clamp_(min=0)
    scales = ((high - low) / 15).clamp_(min=LEAST_SCALE).half()
    zeros = (-8 - low / scales).round_().clamp_(-8, 7)
    values = (groups / scales).add_(zeros).round_().clamp_(-8, 7).flatten(1)[:, :columns].to(torch.int8)
    return Matrix(format, columns, pack_nibbles(values), scales[..., 0], zeros[..., 0].to(torch.int8))
