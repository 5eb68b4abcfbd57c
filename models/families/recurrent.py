"""What the engine asks of a family in which some layers keep a state of fixed size, in place of keys and values."""

import math
from typing import Any

from torch import Tensor, nn

from .base import Family

StateShapes = tuple[tuple[int, ...], tuple[int, ...]]


class Recurrent(Family):
    @property
    def state_shapes(self) -> StateShapes:
        """The shapes of one sequence's last inputs to the convolution, and of its float32 state."""
        raise NotImplementedError

    @property
    def most_drafted(self) -> int:
        """Each drafted token leaves a whole state, so there are fewer."""
        return min(3, super().most_drafted)

    def recurrent_modules(self, model: Any) -> list[nn.Module]:
        """The part of each recurrent layer that reads and writes its state."""
        return [
            layer.linear_attn for layer in model.get_submodule(self.decoder).layers if hasattr(layer, "linear_attn")
        ]

    def advance_in_turn(
        self, module: Any, hidden: Tensor, inputs: Tensor, state: Tensor
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Takes a few consecutive tokens through such a part, from one sequence's last inputs and state.

        The tokens are [tokens, 1, width], in and out. It also gives the inputs and the state after each of them.
        """
        raise NotImplementedError

    def is_recurrent(self, layer: str) -> bool:
        return bool(self.text.layer_types[int(layer.rpartition(".")[2])] == "linear_attention")

    def kv_per_token(self, layer: str) -> int:
        return 0 if self.is_recurrent(layer) else super().kv_per_token(layer)

    def recurrent_state(self, layer: str, item: int) -> int:
        convolution, state = map(math.prod, self.state_shapes)
        return convolution * item + state * 4 if self.is_recurrent(layer) else 0

    def generation_prompt_length(self) -> int:
        """The tokens at a prompt's end that open the answer. A template may write them otherwise in the next turn."""
        turns = [{"role": "user", "content": [{"type": "text", "text": "?"}]}]
        opened, closed = (self.count_tokens(self.apply_template(turns, opens)) for opens in (True, False))
        return max(1, opened - closed)
