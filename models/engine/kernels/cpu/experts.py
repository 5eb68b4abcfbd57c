"""A mixture's experts on the CPU's products. Each chosen expert is read once, for all the tokens that chose it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....notes import Text
from ...noise import FOR_A_LAYER, TOLERANCES, noise
from ...packed import Matrix, PackedExperts
from ...transfer import CPU
from .. import trials
from . import products
from .operands import Operand
from .program import Program


class Experts:
    """Stands in for `plain`, which is how a module of experts runs without the kernels."""

    def __init__(self, module: Any, plain: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        self.count = module.num_experts
        self.plain = plain
        self.is_packed = isinstance(module, PackedExperts)
        self.stacks = [one if self.is_packed else Matrix.plain(one) for one in (module.gate_up_proj, module.down_proj)]
        self.operands = [Operand.of(stack) for stack in self.stacks]

    def __call__(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        gate_up, down = self.operands
        if not (gate_up and down) or (len(hidden) > products.MOST_ROWS and not self.is_packed):
            return self.plain(hidden, chosen, weights)
        experts, pairs = chosen.flatten().sort(stable=True)
        ends = {expert: place for place, expert in enumerate(experts.tolist(), start=1)}
        program, inputs = Program(len(pairs), hidden.dtype), hidden.float()[pairs // chosen.shape[1]]
        outputs = products.add_experts(program, inputs, gate_up, down, self.count, list(ends.items()))
        program.run(len(pairs))
        by_token = inputs.index_copy_(0, pairs, outputs).to(hidden.dtype).view(*chosen.shape, -1)
        return by_token.mul_(weights[..., None]).sum(1)

    def prove(self, dtype: torch.dtype) -> None:
        chosen = torch.tensor([[0, self.count - 1], [self.count - 1, self.count // 2]])
        hidden = noise(2, self.stacks[0].columns, dtype=dtype, device=CPU)
        arguments = hidden, chosen, torch.tensor([[0.7, 0.3]] * 2, dtype=dtype)
        tolerance = FOR_A_LAYER * TOLERANCES[dtype]
        trials.compare(Text("the experts' kernel"), self(*arguments), self.plain(*arguments), tolerance)
