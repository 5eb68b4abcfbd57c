"""One token through a layer like LLaMA's or Qwen's, in about ten kernels in place of forty.

It reads the weights of transformers' own layer, which is the reference. The steps are written here once, and a card or
the CPU supplies the `kernels` and the `batched` attention. Hidden states are [rows, width], and only those two know the
form in which a product leaves its result.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...families.anatomy import LayerStyle
from ..attention import Rotation, is_decoding

Kernels = Any  # `CardKernels` or `CpuKernels`


@dataclass(frozen=True)
class HeadNorms:
    query: Tensor | None = None
    key: Tensor | None = None
    epsilon: float = 0.0
    zero_centered: bool = False


NO_NORMS = HeadNorms()


class SelfAttention:
    def __init__(
        self, module: Any, kernels: Kernels, batched: Any, style: LayerStyle, epsilon: float, room: int
    ) -> None:
        self.module, self.batched, self.is_gated, self.norms = module, batched, style.gated_attention, NO_NORMS
        self.inward = kernels.projection([module.q_proj, module.k_proj, module.v_proj], room, joins_4_bits=True)
        self.outward = kernels.projection([module.o_proj], room)
        if hasattr(module, "q_norm"):
            weights = module.q_norm.weight.data, module.k_norm.weight.data
            self.norms = HeadNorms(*weights, epsilon, style.zero_centered_norms)

    def __call__(self, normed: Tensor, rotation: Rotation) -> Tensor:
        (query, key, value), layer = self.inward(normed), self.module.layer_idx
        queries = self.batched.store(layer, query, key, value, rotation, self.norms)
        attended = self.batched.attend(layer, queries, self.module.scaling, query if self.is_gated else None)
        return self.outward(attended)[0]


class LinearAttention:
    def __init__(self, module: Any, kernels: Kernels, batched: Any, room: int) -> None:
        self.module, self.kernels, self.tables = module, kernels, batched.tables
        self.inward = kernels.projection(
            [module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a], room
        )
        self.outward = kernels.projection([module.out_proj], room)

    def __call__(self, normed: Tensor, rotation: Rotation) -> Tensor:
        return self.outward(self.kernels.advance(self.module, self.tables, *self.inward(normed)))[0]

    def prefill(self, hidden_states: Tensor, cache: Any, **_: Any) -> Tensor:
        """Stands in for the module's `forward`."""
        return self.kernels.advance_by_chunks(self.module, self.inward.whole, hidden_states, cache)


class FeedForward:
    def __init__(self, module: Any, kernels: Kernels, room: int) -> None:
        self.inward = kernels.projection([module.gate_proj, module.up_proj], room)
        self.outward = kernels.projection([module.down_proj], room)

    def add_to(self, hidden: Tensor, normed: Tensor) -> Tensor:
        return self.outward.add_to(hidden, self.inward.gated(normed))


class Mixture:
    def __init__(self, module: Any, kernels: Kernels, room: int) -> None:
        self.module = module
        self.kernels = kernels
        self.shared = FeedForward(module.shared_expert, kernels, room) if hasattr(module, "shared_expert") else None
        self.shared_gate = self.shared and kernels.projection([module.shared_expert_gate], room)

    def route(self, normed: Tensor) -> tuple[Tensor, Tensor]:
        return self.kernels.route(self.module.gate, normed)

    def add_to(self, hidden: Tensor, normed: Tensor) -> Tensor:
        routed = self.kernels.run_experts(self.module.experts, normed, *self.route(normed))
        if not (self.shared and self.shared_gate):
            return self.kernels.add(hidden, routed)
        [shared], [gates] = self.shared.outward(self.shared.inward.gated(normed)), self.shared_gate(normed)
        return self.kernels.add(hidden, routed, shared, gates)


class FusedLayer:
    """Stands in for a layer's `forward`."""

    def __init__(
        self, layer: Any, kernels: Kernels, batched: Any, style: LayerStyle, epsilon: float, room: int
    ) -> None:
        self.layer, self.plain, self.style, self.epsilon = layer, layer.forward, style, epsilon
        self.kernels = kernels
        self.mixer = (
            SelfAttention(layer.self_attn, kernels, batched, style, epsilon, room)
            if hasattr(layer, "self_attn")
            else LinearAttention(layer.linear_attn, kernels, batched, room)
        )
        self.feed_forward = (Mixture if hasattr(layer.mlp, "experts") else FeedForward)(layer.mlp, kernels, room)

    @property
    def products(self) -> list[Any]:
        """The linear layers, joined or not, that a `PrefillLayer` calls too."""
        parts: list[Any] = [self.mixer] if isinstance(self.feed_forward, Mixture) else [self.mixer, self.feed_forward]
        return [one for part in parts for one in (*part.inward.joined, *part.outward.joined)]

    def __call__(self, hidden_states: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if not is_decoding():
            return self.plain(hidden_states, *arguments, **options)
        return self.decode(hidden_states[:, 0].contiguous(), options["position_embeddings"])[:, None]

    def decode(self, hidden: Tensor, rotation: Rotation) -> Tensor:
        _, normed = self._add_and_normalize(hidden, None, self.layer.input_layernorm)
        mixed = self.mixer(normed, rotation)
        return self.feed_forward.add_to(*self._add_and_normalize(hidden, mixed, self.layer.post_attention_layernorm))

    def _add_and_normalize(self, hidden: Tensor, update: Tensor | None, norm: Any) -> tuple[Tensor, Tensor]:
        return self.kernels.add_and_normalize(hidden, update, norm.weight, self.epsilon, self.style.zero_centered_norms)
