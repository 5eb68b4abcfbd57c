"""One token through a layer like LLaMA's or Qwen's, in about ten kernels in place of forty.

It reads the weights of transformers' own layer, which is the reference. Hidden states are
[rows, width] here, and what a product leaves is partial sums, as `sums.py` describes.
"""

from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from ...families.anatomy import LayerStyle
from ..attention import is_decoding
from . import chunked_delta, delta, experts, sums
from .attention import NO_NORMS, BatchedAttention, HeadNorms
from .projections import Projection

Rotation = tuple[Tensor, Tensor]


class SelfAttention:
    def __init__(self, module: Any, batched: BatchedAttention, style: LayerStyle, epsilon: float, room: int) -> None:
        self.module, self.batched, self.is_gated, self.norms = module, batched, style.gated_attention, NO_NORMS
        self.inward = Projection([module.q_proj, module.k_proj, module.v_proj], room, joins_4_bits=True)
        self.outward = Projection([module.o_proj], room)
        if hasattr(module, "q_norm"):
            weights = module.q_norm.weight.data, module.k_norm.weight.data
            self.norms = HeadNorms(*weights, epsilon, style.zero_centered_norms)

    def __call__(self, normed: Tensor, rotation: Rotation) -> Tensor:
        (query, key, value), layer = self.inward(normed), self.module.layer_idx
        queries = self.batched.store(layer, query, key, value, rotation, self.norms)
        attended = self.batched.attend(layer, queries, self.module.scaling, query if self.is_gated else None)
        return self.outward(attended)[0]


class LinearAttention:
    def __init__(self, module: Any, batched: BatchedAttention, room: int) -> None:
        self.module, self.tables = module, batched.tables
        self.inward = Projection([module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a], room)
        self.outward = Projection([module.out_proj], room)

    def __call__(self, normed: Tensor, rotation: Rotation) -> Tensor:
        return self.outward(delta.advance(self.module, self.tables, *self.inward(normed)))[0]

    def prefill(self, hidden_states: Tensor, cache: Any, **_: Any) -> Tensor:
        """Stands in for the module's `forward`."""
        return chunked_delta.forward(self.module, self.inward.whole, hidden_states, cache)


class FeedForward:
    def __init__(self, module: Any, room: int) -> None:
        self.inward = Projection([module.gate_proj, module.up_proj], room)
        self.outward = Projection([module.down_proj], room)

    def add_to(self, hidden: Tensor, normed: Tensor) -> Tensor:
        return self.outward.add_to(hidden, self.inward.gated(normed))


class Mixture:
    def __init__(self, module: Any, room: int) -> None:
        self.module = module
        self.shared = FeedForward(module.shared_expert, room) if hasattr(module, "shared_expert") else None
        self.shared_gate = self.shared and Projection([module.shared_expert_gate], room)

    def route(self, normed: Tensor) -> tuple[Tensor, Tensor]:
        return experts.route(linear(normed, self.module.gate.weight), self.module.gate.top_k)

    def add_to(self, hidden: Tensor, normed: Tensor) -> Tensor:
        routed = experts.decode(self.module.experts, normed, *self.route(normed))
        if not (self.shared and self.shared_gate):
            return sums.add(hidden, routed, hidden.dtype)
        [shared], [gates] = self.shared.outward(self.shared.inward.gated(normed)), self.shared_gate(normed)
        return sums.add(hidden, routed, hidden.dtype, shared, gates)


class FusedLayer:
    """Stands in for a layer's `forward`."""

    def __init__(self, layer: Any, batched: BatchedAttention, style: LayerStyle, epsilon: float, room: int) -> None:
        self.layer, self.plain, self.style, self.epsilon = layer, layer.forward, style, epsilon
        self.mixer = (
            SelfAttention(layer.self_attn, batched, style, epsilon, room)
            if hasattr(layer, "self_attn")
            else LinearAttention(layer.linear_attn, batched, room)
        )
        self.feed_forward = (Mixture if hasattr(layer.mlp, "experts") else FeedForward)(layer.mlp, room)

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
        return sums.add_and_normalize(hidden, update, norm.weight, self.epsilon, self.style.zero_centered_norms)
