"""Qwen3.5 and 3.6: Qwen3-VL's vision side, and linear attention in three layers of four."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu, softplus
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from ..placement.footprint import Working
from .anatomy import LayerStyle
from .draft_head import PREFIX, DraftHead
from .experts import MixtureOfExperts
from .qwen3_vl import Qwen3VL
from .recurrent import Recurrent, StateShapes

SCAN_BLOCK = 64  # linear attention reads a chunk in blocks of so many tokens


class Qwen35(Recurrent, Qwen3VL):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5",)
    has_deep_features = False
    vllm_tool_parser = "qwen3_coder"

    @property
    def layer_style(self) -> LayerStyle | None:
        return super().layer_style and LayerStyle(zero_centered_norms=True, gated_attention=True)

    @property
    def state_shapes(self) -> StateShapes:
        text = self.text
        heads, keys, values = text.linear_num_value_heads, text.linear_key_head_dim, text.linear_value_head_dim
        channels = 2 * text.linear_num_key_heads * keys + heads * values
        return (channels, text.linear_conv_kernel_dim), (heads, keys, values)

    @property
    def has_draft_head(self) -> bool:
        if not self.checkpoint.weights_at_hand():
            return bool(getattr(self.text, "mtp_num_hidden_layers", 0))
        names = self.checkpoint.tensor_files or (self.weights.draft_head if self.weights else ())
        return any(map(self.is_in_draft_head, names))

    def is_in_draft_head(self, name: str) -> bool:
        return bool(PREFIX.match(name))

    def new_draft_head(self, config: Any) -> DraftHead:
        config = copy.deepcopy(config)
        config.layer_types = ["full_attention"]
        layer_class = type(self.skeleton.get_submodule(self.decoder).layers[0])
        with torch.device("meta"):
            return DraftHead(layer_class(config, 0), config.hidden_size, config.rms_norm_eps)

    def advance_in_turn(
        self, module: Any, hidden: Tensor, inputs: Tensor, state: Tensor
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """The projections run once for all the tokens, so their weights are read once."""
        count, weight = len(hidden), module.conv1d.weight
        joined = torch.cat([inputs, module.in_proj_qkv(hidden).permute(1, 2, 0)], -1)  # [1, channels, taps + tokens]
        windows = joined[0, :, 1:].unfold(1, weight.shape[-1], 1).transpose(0, 1)  # [tokens, channels, taps]
        mixed = silu((windows.float() * weight[:, 0]).sum(-1)).to(hidden.dtype)
        query, key, value = mixed.split([module.key_dim, module.key_dim, module.value_dim], -1)
        query, key = (one.reshape(count, 1, -1, module.head_k_dim) for one in (query, key))
        value = value.reshape(count, 1, -1, module.head_v_dim)
        strength = module.in_proj_b(hidden).sigmoid()
        decay = -module.A_log.float().exp() * softplus(module.in_proj_a(hidden).float() + module.dt_bias)
        outputs, states = [], []
        for token in zip(*(one.split(1) for one in (query, key, value, decay, strength)), strict=True):
            output, state = torch_recurrent_gated_delta_rule(
                *token, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
            )
            outputs.append(output)
            states.append(state)
        gates = module.in_proj_z(hidden).reshape(-1, module.head_v_dim)
        normed = module.norm(torch.cat(outputs).reshape(-1, module.head_v_dim), gates)
        return module.out_proj(normed.reshape(count, 1, -1)), (windows, torch.cat(states))

    def layer_working(self, layer: str, item: int, fixed: int) -> Working:
        """Linear attention works in float32, with about ten tensors as wide as its values alive together."""
        working = super().layer_working(layer, item, fixed)
        (channels, _), (heads, keys, values) = self.state_shapes
        around = 4 * self.text.hidden_size * item + 4 * self.head_size * item + 64
        if self.is_recurrent(layer):
            mixing = (channels + 2 * heads * values) * item + heads * (10 * max(keys, values) + 3 * SCAN_BLOCK + 8) * 4
        else:  # the queries come with gates, and are normalized in float32
            queries = self.heads * self.head_size
            mixing = (3 * queries + 2 * self.kv_per_token(layer)) * item + queries * max(12, 5 * item)
        token, states = max(working.per_chunk_token, around + mixing), 4 * self.recurrent_state(layer, item)
        return replace(working, fixed=fixed + states, per_chunk_token=token, per_sequence=token, per_state=states)

    def load(self, folders: list[Path], **options: Any) -> Any:
        """The published configs name the end of a document, but not the end of a turn."""
        model = super().load(folders, **options)
        named = np.ravel(model.generation_config.eos_token_id or []).tolist()
        model.generation_config.eos_token_id = sorted({*named, self.tokenizer.eos_token_id} - {None})
        return model


class Qwen35Moe(MixtureOfExperts, Qwen35):
    model_types = ("qwen3_5_moe",)
