"""A mixture's experts on the CPU's products. Each chosen expert is read once, for all the tokens that chose it."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ...packed import Matrix, PackedExperts
from . import products
from .operands import Operand


class Experts:
    """Stands in for the `forward` of a module of experts."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.plain = module.forward
        self.is_packed = isinstance(module, PackedExperts)
        stacks = [one if self.is_packed else Matrix.plain(one) for one in (module.gate_up_proj, module.down_proj)]
        self.whole = [Operand.of(stack) for stack in stacks]

    def __call__(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        gate_up, down = self.whole
        if not (gate_up and down) or (len(hidden) > products.MOST_ROWS and not self.is_packed):
            return self.plain(hidden, chosen, weights)
        places = defaultdict(list)
        for place, expert in enumerate(chosen.flatten().tolist()):
            places[expert].append(place)
        outputs = hidden.new_empty(chosen.numel(), hidden.shape[1])
        for expert, own in places.items():
            pairs = torch.tensor(own)
            gate, up = products.linear(hidden[pairs // chosen.shape[1]], self._one(gate_up, expert)).chunk(2, 1)
            outputs[pairs] = products.linear(self.module.act_fn(gate) * up, self._one(down, expert))
        return outputs.view(*chosen.shape, -1).mul_(weights[..., None]).sum(1)

    def _one(self, stack: Operand, expert: int) -> Operand:
        count = self.module.num_experts
        tensors = {"values": stack.values, "scales": stack.scales, "zeros": stack.zeros}
        own: dict[str, Any] = {
            name: one.unflatten(0, (count, -1))[expert] for name, one in tensors.items() if one is not None
        }
        return stack._replace(rows=stack.rows // count, **own)
