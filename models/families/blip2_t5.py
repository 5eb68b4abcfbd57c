"""BLIP-2 with Flan-T5: an encoder reads the picture and the whole prompt at once, and a decoder writes the answer."""

import functools
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..errors import UserError
from ..placement.footprint import Working
from .base import ModelInput
from .blip2 import Blip2

TRAINED_LENGTH = 512
ENCODER, DECODER = "language_model.encoder.block", "language_model.decoder.block"


class Blip2T5(Blip2):
    causal = False
    vllm_can = ()
    # from_pretrained compares the two to see whether they are tied, and fails if they are on different cards.
    together: ClassVar[dict[str, str]] = {"language_model.lm_head": "language_model.shared"}

    @classmethod
    def accepts(cls, config: dict[str, Any]) -> bool:
        text = config.get("text_config")
        return super().accepts(config) and isinstance(text, dict) and text.get("model_type") == "t5"

    @property
    def has_own_head(self) -> bool:
        """Flan-T5 has. transformers ties every T5's head until it sees the weights, and keeps only this trace."""
        return not self.text.scale_decoder_outputs

    @functools.cached_property
    def skeleton(self) -> Any:
        model = super().skeleton
        if self.has_own_head:
            head = model.get_submodule(self.head)
            head.weight = nn.Parameter(torch.empty_like(head.weight))
        return model

    @property
    def stacks(self) -> list[str]:
        return [ENCODER, DECODER]

    @property
    def limit(self) -> int:
        return int(getattr(self.text, "n_positions", TRAINED_LENGTH))

    def kv_per_token(self, layer: str) -> int:
        """A decoder layer keeps keys and values of both the prompt and the answer."""
        return super().kv_per_token(layer) if layer.startswith(DECODER) else 0

    def sees_the_prompt(self, part: str) -> bool:
        return not part.startswith("language_model.decoder.")

    def layer_working(self, layer: str, item: int, fixed: int) -> Working:
        """Where `wo` stays in float32, so do the hidden states between the layers."""
        width, inner, heads = self.text.d_model, self.text.d_ff, self.text.num_heads
        keys, token = heads * self.head_size * item, 2 * width * item + 3 * width * 4
        if layer.startswith(DECODER):  # the encoder's output, and one layer's keys and values as they are made
            cross = width * item + 3 * keys
            return Working(fixed, per_chunk_token=cross, per_sequence=token + 7 * keys + inner * (4 * item + 4))
        attention = token + 5 * keys + 2 * heads * item * self.limit  # the position bias, and SDPA's copy of it
        feed_forward = token + inner * (4 * item + 4) + heads * item * self.limit
        buckets = token + 3 * keys + 48 * self.limit if layer == f"{ENCODER}.0" else 0  # from which the bias comes
        return Working(fixed, per_chunk_token=max(attention, feed_forward, buckets))

    def load(self, folders: list[Path], **options: Any) -> Any:
        model = super().load(folders, **options)
        if self.has_own_head and model.get_submodule(self.head).weight is model.get_input_embeddings().weight:
            raise UserError(
                "{model} lacks {head}.weight, which its config says that it has.",
                model=self.name,
                head=self.head,
            )
        return model

    def prefill(self, model: Any, chunk: ModelInput) -> Tensor:
        """Runs the encoder, and caches the keys and values that each decoder layer makes of its output."""
        encoded = model.language_model.encoder(inputs_embeds=chunk.embeds).last_hidden_state
        for index, block in enumerate(model.get_submodule(DECODER)):
            attention = block.layer[1].EncDecAttention
            here = chunk.send(encoded, attention.k.weight.device)
            made = (
                linear(here).unflatten(2, (-1, self.head_size)).transpose(1, 2) for linear in (attention.k, attention.v)
            )
            chunk.cache.update(*made, index)
        return encoded[:, -1:].clone()

    def decode(self, model: Any, embeds: Tensor, positions: Tensor, states: Any) -> Tensor:
        """A block skips cross-attention unless it is given encoder states. The engine's attention ignores these."""
        decoder = model.language_model.decoder
        hidden = decoder(inputs_embeds=embeds, encoder_hidden_states=embeds, use_cache=False).last_hidden_state
        return hidden if self.has_own_head else hidden * self.text.d_model**-0.5

    def position_bias(self, model: Any, keys: int) -> Tensor | None:
        attention = model.get_submodule(DECODER)[0].layer[0].SelfAttention
        return attention.compute_bias(1, keys, past_seen_tokens=keys - 1).contiguous()
