"""Quantized matrices as the engine keeps them, and the plain path through them, which needs nothing but PyTorch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ..checkpoints.formats import INT8_ROWS, PLAIN, Format, aligned

SLICES = 16  # a matrix is unpacked in so many runs of rows, so that the float32 copies stay small
MOST_ROWS_IN_INTEGERS = 64


@dataclass(frozen=True, eq=False)
class Matrix:
    """`Format` says what the tensors hold. A stack of experts is one matrix, with all their rows."""

    format: Format
    columns: int
    values: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    order: Tensor | None = None  # the input that each stored column multiplies

    @classmethod
    def empty(cls, format: Format, rows: int, columns: int, device: torch.device) -> "Matrix":
        tensors = {
            name: torch.empty(shape, dtype=getattr(torch, dtype), device=device)
            for name, (shape, dtype) in format.tensors(rows, columns).items()
        }
        return cls(format, columns, **tensors)

    @classmethod
    def within(cls, memory: Tensor, format: Format, rows: int, columns: int) -> tuple["Matrix", Tensor]:
        """Lays a matrix out at the start of some bytes, and gives the bytes that are left."""
        tensors = {}
        for (name, (shape, dtype)), size in zip(
            format.tensors(rows, columns).items(), format.sizes(rows, columns), strict=True
        ):
            tensors[name] = memory[:size].view(getattr(torch, dtype)).view(shape)
            memory = memory[aligned(size) :]
        return cls(format, columns, **tensors), memory

    @classmethod
    def plain(cls, weight: Tensor) -> "Matrix":
        return cls(PLAIN, weight.shape[-1], weight.data.flatten(0, -2))

    @property
    def rows(self) -> int:
        return len(self.values)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device) -> "Matrix":
        return self._with({name: tensor.to(device) for name, tensor in self.tensors.items()})

    def split(self, counts: Sequence[int]) -> list["Matrix"]:
        """Views of runs of so many rows. Each must end where a block does."""
        blocks = [count // self.format.block_rows for count in counts]
        runs = {name: one.split(list(counts) if name == "values" else blocks) for name, one in self._by_row().items()}
        return [self._with({name: own[index] for name, own in runs.items()}) for index in range(len(counts))]

    def slices(self) -> list["Matrix"]:
        step = self.format.block_rows * math.ceil(self.rows / self.format.block_rows / SLICES)
        return self.split([min(step, self.rows - first) for first in range(0, self.rows, step)])

    def gather(self, chosen: Tensor, experts: int) -> "Matrix":
        """A copy of the chosen experts of a stack."""
        stacks = {name: tensor.unflatten(0, (experts, -1)) for name, tensor in self._by_row().items()}
        return self._with({name: stack.index_select(0, chosen).flatten(0, 1) for name, stack in stacks.items()})

    def copy_(self, source: "Matrix") -> None:
        """The source's blocks may have more rows than this matrix's."""
        for name, tensor in self.tensors.items():
            given = source.tensors[name]
            tensor.copy_(given if len(given) == len(tensor) else given.repeat_interleave(len(tensor) // len(given), 0))

    def sort_inputs(self, inputs: Tensor) -> Tensor:
        return inputs if self.order is None else inputs.index_select(-1, self.order)

    def unpack(self, dtype: torch.dtype) -> Tensor:
        """The plain weights, with their columns in the stored order."""
        if self.scales is None:
            return self.values
        weights = torch.empty(self.rows, self.columns, dtype=dtype, device=self.values.device)
        if self.format == INT8_ROWS and weights.is_cuda:  # one kernel, which converts as it reads
            return torch.mul(self.values, self.scales, out=weights)
        for part, rows in zip(parts := self.slices(), weights.split([part.rows for part in parts]), strict=True):
            rows.copy_(part._in_float32())
        return weights

    def _in_float32(self) -> Tensor:
        values, group = self.values, self.format.group or self.columns
        if self.format.kind == "int4":
            values = torch.stack([values, values >> 4], -1).flatten(1).bitwise_and_(15).sub_(8)[:, : self.columns]
        numbers = (values.view(torch.float8_e4m3fn) if self.format.kind == "fp8" else values).float()
        if spare := -self.columns % group:
            numbers = nn.functional.pad(numbers, (0, spare))
        blocks = numbers.view(-1, self.format.block_rows, numbers.shape[1] // group, group)
        for grid, apply in ((self.zeros, blocks.sub_), (self.scales, blocks.mul_)):
            if grid is not None:
                apply(grid.float()[:, None, :, None])
        return numbers[:, : self.columns]

    def _by_row(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if name != "order"}

    def _with(self, tensors: dict[str, Any]) -> "Matrix":
        return replace(self, **tensors)


class PackedLinear(nn.Module):
    """A linear layer with quantized weights. Its inputs and its arithmetic keep the model's precision."""

    matrix: Matrix  # which the loader supplies

    def __init__(self, in_features: int, out_features: int, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = in_features, out_features, bias

    @property
    def weight(self) -> Tensor:
        """Some models look at its device, and T5 at whether it is int8."""
        return self.matrix.values

    def bias_in(self, dtype: torch.dtype) -> Tensor | None:
        return None if self.bias is None else self.bias.to(dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        matrix, bias = self.matrix, self.bias_in(inputs.dtype)
        if matrix.format == INT8_ROWS and inputs.is_cpu and inputs.numel() <= MOST_ROWS_IN_INTEGERS * matrix.columns:
            return _multiply_in_integers(inputs, matrix, bias)
        return linear(matrix.sort_inputs(inputs), matrix.unpack(inputs.dtype), bias)


def _multiply_in_integers(inputs: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
    """A CPU multiplies bytes much faster than it unpacks them. Each input keeps 16 bits, as a high and a low byte."""
    assert matrix.scales is not None
    rows = inputs.reshape(-1, matrix.columns).float()
    step = rows.abs().amax(1, keepdim=True).clamp_(min=1e-30) / 127
    high = (rows := rows / step).round()
    sums = torch._int_mm(torch.cat([high, (rows - high).mul_(254).round_()]).to(torch.int8), matrix.values.T).float()
    outputs = (sums[: len(rows)] + sums[len(rows) :] / 254).mul_(step).mul_(matrix.scales.T)
    return (outputs if bias is None else outputs.add_(bias)).to(inputs.dtype).view(*inputs.shape[:-1], -1)


class PackedExperts(nn.Module):
    """Takes the place of transformers' experts. Each one's gate rows come before its up rows."""

    gate_up_proj: Matrix  # which the loader supplies
    down_proj: Matrix

    def __init__(self, experts: Any) -> None:
        super().__init__()
        self.num_experts, self.act_fn = experts.num_experts, experts.act_fn

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Unpacks one expert at a time. The host waits once, to learn which tokens go to which."""
        experts, pairs = chosen.flatten().sort(stable=True)
        counts = torch.bincount(experts.cpu(), minlength=self.num_experts).tolist()
        outputs = hidden.new_empty(chosen.numel(), hidden.shape[-1])
        stacks = (one.split([one.rows // len(counts)] * len(counts)) for one in (self.gate_up_proj, self.down_proj))
        for own, gate_up, down in zip(pairs.split(counts), *stacks, strict=True):
            if len(own):
                inputs = hidden.index_select(0, own // chosen.shape[1])
                inner = self._activate(linear(inputs, gate_up.unpack(hidden.dtype)))
                outputs.index_copy_(0, own, linear(inner, down.unpack(hidden.dtype)))
        return outputs.view(*chosen.shape, -1).mul_(weights[..., None]).sum(1)

    def forward_by_copying(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Copies each token's experts. That needs no wait, so a CUDA graph can hold it."""

        def multiply(stack: Matrix, inputs: Tensor) -> Tensor:
            copies = stack.gather(chosen.flatten(), self.num_experts).unpack(hidden.dtype)
            return torch.bmm(inputs[:, None], copies.view(len(inputs), -1, stack.columns).mT)[:, 0]

        inner = self._activate(multiply(self.gate_up_proj, hidden.repeat_interleave(chosen.shape[1], 0)))
        return multiply(self.down_proj, inner).view(*chosen.shape, -1).mul_(weights[..., None]).sum(1)

    def _activate(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, -1)
        return self.act_fn(gate) * up
