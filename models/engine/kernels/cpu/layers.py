"""The fused layer on the CPU. Its steps are recorded once, for all layers, and a decode step runs that one program."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...attention import Rotation, is_decoding
from ..fused import FusedLayer
from . import delta, norms
from .attention import CpuAttention
from .products import Projection
from .program import Program


class CpuKernels:
    """The CPU's kernels under the names by which the fused layer asks for them. Each call adds steps to a program."""

    def __init__(self, batched: CpuAttention) -> None:
        self.batched = batched

    def projection(self, layers: list[Any], room: int, joins_4_bits: bool = False) -> Projection:
        """Joins nothing, since a step costs no launch, and so weights that are mapped from a file stay there."""
        return Projection(lambda: self.batched.program, layers)

    def add_and_normalize(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        return norms.add_and_normalize(self.batched.program, *arguments)

    def advance(self, *arguments: Any) -> Tensor:
        return delta.advance(self.batched.program, *arguments)

    def add(self, hidden: Tensor, update: Tensor, gated: Tensor | None = None, gates: Tensor | None = None) -> Tensor:
        def total(hidden: Tensor, update: Tensor, *shared: Tensor) -> list[Tensor]:
            return [hidden + (update + shared[0] * shared[1].sigmoid() if shared else update)]

        inputs = [one for one in (hidden, update, gated, gates) if one is not None]
        return self._in_python(total, inputs, [hidden.shape[1]])[0]

    def route(self, gate: Any, normed: Tensor) -> tuple[Tensor, Tensor]:
        def choose(normed: Tensor) -> list[Tensor]:
            _, weights, chosen = gate.forward(normed)
            return [chosen, weights]

        chosen, weights = self._in_python(choose, [normed], [gate.top_k] * 2)
        return chosen, weights

    def run_experts(self, module: Any, normed: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        def run(normed: Tensor, weights: Tensor) -> list[Tensor]:
            return [module(normed, chosen[: len(normed)].long(), weights)]

        return self._in_python(run, [normed, weights], [normed.shape[1]])[0]

    def _in_python(self, step: Callable[..., list[Tensor]], inputs: list[Tensor], widths: list[int]) -> list[Tensor]:
        outputs = [self.batched.program.buffer(width) for width in widths]
        self.batched.program.add_python(step, inputs, outputs)
        return outputs


class Recording:
    """Layers in a row, as one program for up to so many rows."""

    def __init__(self, layers: list[FusedLayer], batched: CpuAttention, rotated: int, rows: int) -> None:
        batched.program = self.program = Program(rows, batched.layout.dtype)
        width = len(layers[0].layer.input_layernorm.weight)
        self.inputs = [self.program.buffer(one) for one in (width, rotated, rotated)]
        self.output, cos, sin = self.inputs
        for layer in layers:
            self.program.reuse_buffers(type(layer.mixer).__name__, type(layer.feed_forward).__name__)
            self.output = layer.decode(self.output, (cos, sin))

    def __call__(self, hidden_states: Tensor, position_embeddings: Rotation, **_: Any) -> Tensor:
        rows = len(hidden_states)
        for buffer, given in zip(self.inputs, (hidden_states, *position_embeddings), strict=True):
            buffer[:rows] = given[:, 0]
        self.program.run(rows)
        return self.output[:rows, None].to(hidden_states.dtype, copy=True)


def run_decoder(
    decoder: Any, plain: Callable[..., Any], recording: Recording, /, *arguments: Any, **options: Any
) -> Any:
    """Stands in for a decoder's `forward`. In a decode step, the decoder finds the recording as its only layer."""
    if not is_decoding():
        return plain(*arguments, **options)
    vars(decoder)["layers"] = [recording]  # which hides the submodule of that name
    try:
        return plain(*arguments, **options)
    finally:
        del vars(decoder)["layers"]
