"""The working memory of a mixture of experts."""

from dataclasses import replace

from ..placement.footprint import Working
from ..utils.units import MIB
from .base import Family

MOST_COPIED, MOST_TOKENS = 128 * MIB, 8


class MixtureOfExperts(Family):
    @property
    def unquantized(self) -> list[str]:
        """The gate of a shared expert stays exact, as the router does."""
        return [*super().unquantized, "shared_expert_gate"]

    @property
    def feed_forward_width(self) -> int:
        """The inner width of one expert, or of a layer that has none."""
        dense = getattr(self.text, "mlp_only_layers", None) or getattr(self.text, "decoder_sparse_step", 1) > 1
        return int(self.text.intermediate_size if dense else self.text.moe_intermediate_size)

    def expert_bytes(self, item: int) -> int:
        """Counts the bytes of all the experts that one token goes to."""
        return int(self.text.num_experts_per_tok * 3 * self.text.moe_intermediate_size * self.text.hidden_size * item)

    def tokens_at_once(self, item: int) -> int:
        """On the plain path, decoding copies each token's experts, so it takes a batch's tokens a few at a time."""
        return max(1, min(MOST_TOKENS, MOST_COPIED // self.expert_bytes(item)))

    def layer_working(self, layer: str, item: int, fixed: int) -> Working:
        """In a prompt, each token is there once for each of its experts: going in, within them, and coming out."""
        working, text = super().layer_working(layer, item, fixed), self.text
        width, inner = text.hidden_size, text.moe_intermediate_size
        routed = text.num_experts_per_tok * (max(width + 4 * inner, 3 * width) * item + 48)
        token = (5 + self.feature_depth) * width * item + 4 * self.head_size * item + text.num_experts * 8 + routed
        return replace(
            working,
            per_chunk_token=max(working.per_chunk_token, token),
            per_sequence=max(working.per_sequence, token),
            per_decode_step=self.tokens_at_once(item) * self.expert_bytes(item),
        )
