"""A checkpoint's own draft head, for multi-token prediction (MTP). transformers does not build it."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.qwen3_5.modeling_qwen3_5 import apply_rotary_pos_emb

PREFIX = re.compile(r"(?:model\.|language_model\.)*mtp\.")  # of its tensors' names
BACKLOG = 128  # the most hidden states that a sequence keeps until the head reads them


class DraftHead(nn.Module):
    """From a token's embedding and the model's last hidden state before it, the head predicts the token after it."""

    rotary_emb: nn.Module  # a copy of the model's, which the loader supplies

    def __init__(self, layer: nn.Module, width: int, epsilon: float) -> None:
        """`layer` has full attention. Its norms are replaced by PyTorch's, which take one launch in place of eight."""
        super().__init__()
        self.pre_fc_norm_embedding = nn.RMSNorm(width, epsilon)
        self.pre_fc_norm_hidden = nn.RMSNorm(width, epsilon)
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList([layer])
        self.norm = nn.RMSNorm(width, epsilon)
        for name, weight in list(layer.named_parameters()):
            if name.endswith("norm.weight"):
                layer.set_submodule(name.removesuffix(".weight"), nn.RMSNorm(len(weight), epsilon))

    def shift_norms(self) -> None:
        """Adds the one that the checkpoint's norms leave out of their weights."""
        for module in self.modules():
            if isinstance(module, nn.RMSNorm):
                module.weight.add_(1)

    def forward(self, embeds: Tensor, hidden: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
        """Gives the hidden state for the model's own head. The engine's decoding attention has the cache."""
        return self.norm(self.layers[0](self._join(embeds, hidden), position_embeddings=rotation))

    def keys_and_values(self, embeds: Tensor, hidden: Tensor, rotation: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """Gives all that later tokens need of these, for a small part of the work: [1, heads, tokens, size]."""
        layer: Any = self.layers[0]
        attention = layer.self_attn
        normed = layer.input_layernorm(self._join(embeds, hidden))
        keys = attention.k_norm(attention.k_proj(normed).unflatten(-1, (-1, attention.head_dim))).transpose(1, 2)
        values = attention.v_proj(normed).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
        return apply_rotary_pos_emb(keys, keys, *rotation)[0], values

    def _join(self, embeds: Tensor, hidden: Tensor) -> Tensor:
        return self.fc(torch.cat([self.pre_fc_norm_embedding(embeds), self.pre_fc_norm_hidden(hidden)], -1))
