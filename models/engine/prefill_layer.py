"""A prompt's chunk through a layer like LLaMA's or Qwen's, in about sixteen launches in place of forty-five.

A card queues only so many launches. The host then waits for it, and the other cards run dry, so the cards overlap only
as far as a whole chunk's launches fit in one queue. This needs nothing but PyTorch, and so serves without Triton too.
transformers' own layer is the reference. Hidden states are [tokens, width] here.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..families.anatomy import LayerStyle
from ..hardware.allocator import release_cached_memory
from ..notes import Note
from . import attention, memory
from .attention import Rotation
from .joining import add_product, join, spare_rooms
from .kv_cache import Layout
from .loading.loader import Loaded
from .noise import FOR_A_LAYER, TOLERANCES, agrees, noise, noisy_layer
from .transfer import CPU, activate

TRIAL_TOKENS = 3
log = logging.getLogger(__name__)


class PrefillLayer:
    """Stands in for a layer's `forward`. Linear attention and a mixture of experts run as their own modules."""

    def __init__(self, layer: Any, style: LayerStyle, epsilon: float, layout: Layout, room: int) -> None:
        self.layer = layer
        self.plain = layer.forward
        self.style = style
        self.epsilon = epsilon
        self.layout = layout
        self.has_attention = hasattr(layer, "self_attn")
        self.has_experts = hasattr(layer.mlp, "experts")
        if self.has_attention:
            self.query_key_value = join([layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj], room)
        if not self.has_experts:
            self.gate_up = join([layer.mlp.gate_proj, layer.mlp.up_proj], room)

    def __call__(self, hidden_states: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if attention.is_decoding():
            return self.plain(hidden_states, *arguments, **options)
        hidden = self._mix(hidden_states[0], options["position_embeddings"], options["cache"])
        hidden += hidden_states[0]  # which is not written, since another card may have been sent it
        self._add_feed_forward(hidden)
        return hidden[None]

    def _mix(self, hidden: Tensor, rotation: Rotation, cache: Any) -> Tensor:
        normed = self._normalize(hidden, self.layer.input_layernorm)
        if self.has_attention:
            return self.layer.self_attn.o_proj(self._attend(normed, rotation, cache))
        return self.layer.linear_attn(hidden_states=normed[None], cache=cache)[0]

    def _attend(self, normed: Tensor, rotation: Rotation, cache: Any) -> Tensor:
        module, kv_heads = self.layer.self_attn, self.layout.heads
        heads = self.query_key_value(normed).unflatten(1, (-1, self.layout.size))
        turned, value = heads[:, :-kv_heads], heads[:, -kv_heads:]
        query, key = turned[:, :-kv_heads], turned[:, -kv_heads:]
        if self.style.gated_attention:
            query, gate = query[:, 0::2], query[:, 1::2]
        if hasattr(module, "q_norm"):
            turned = torch.cat([self._normalize(query, module.q_norm), self._normalize(key, module.k_norm)], 1)
        turned = _rotate(turned, *rotation).transpose(0, 1)[None]
        keys, values = cache.update(turned[:, -kv_heads:], value.transpose(0, 1)[None], module.layer_idx)
        attend = ALL_ATTENTION_FUNCTIONS[module.config._attn_implementation]
        attended = attend(module, turned[:, :-kv_heads], keys, values, None, scaling=module.scaling)[0][0]
        if self.style.gated_attention:
            attended = attended * gate.sigmoid()
        return attended.flatten(1)

    def _add_feed_forward(self, hidden: Tensor) -> None:
        normed = self._normalize(hidden, self.layer.post_attention_layernorm)
        if self.has_experts:
            hidden += self.layer.mlp(normed[None])[0]
        else:
            add_product(hidden, self.layer.mlp.down_proj, self._activate(normed))

    def _activate(self, normed: Tensor) -> Tensor:
        outputs = [product(normed) for product in self.gate_up.products]
        gate, up = outputs if len(outputs) == 2 else outputs[0].chunk(2, 1)
        return silu(gate, inplace=True) * up

    def _normalize(self, values: Tensor, norm: Any) -> Tensor:
        if not self.style.zero_centered_norms:
            return rms_norm(values, values.shape[-1:], norm.weight, self.epsilon)
        normed = rms_norm(values, values.shape[-1:], None, self.epsilon)
        return normed.addcmul_(normed, norm.weight)  # one plus the weight would lose the weight's low bits


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns the first numbers of each of [tokens, heads, size], as many as the tables [1, tokens, rotated] have."""
    rotated = cos.shape[-1]
    (early, late), sines = heads[..., :rotated].chunk(2, -1), sin[0, :, None].chunk(2, -1)
    turned = heads[..., :rotated] * cos[0, :, None]
    turned[..., : rotated // 2].addcmul_(late, sines[0], value=-1)
    turned[..., rotated // 2 :].addcmul_(early, sines[1])
    return turned if rotated == heads.shape[-1] else torch.cat([turned, heads[..., rotated:]], -1)


@torch.no_grad()
def install(loaded: Loaded, layout: Layout) -> None:
    """Gives each layer on a card its `PrefillLayer`, if one of each kind agrees with transformers' on each card."""
    family, devices = loaded.family, layout.devices | layout.recurrent
    if not (style := family.layer_style):
        return
    decoder, rooms = loaded.model.get_submodule(family.decoder), spare_rooms(loaded)
    layers = {
        index: PrefillLayer(decoder.layers[index], style, family.text.rms_norm_eps, layout, rooms[device] // 2)
        for index, device in devices.items()
        if device != CPU
    }
    if layers:
        release_cached_memory()  # that of the matrices which were joined
    kinds = {(devices[index], one.has_attention, one.has_experts): index for index, one in layers.items()}
    if all(_passes_trial(layers[index], index, 2 * len(decoder.rotary_emb.inv_freq)) for index in kinds.values()):
        for one in layers.values():
            one.layer.forward = one
    else:
        loaded.plan.notes.append(
            Note(
                "Prompts run on transformers' own layers, which is slower: in a test, the faster ones failed.",
                "slow_prefill",
            )
        )


@torch.inference_mode()
def _passes_trial(prefill: PrefillLayer, index: int, rotated: int) -> bool:
    try:
        got, expected = (_observe(prefill, forward, index, rotated) for forward in (prefill, prefill.plain))
    except Exception as error:  # a library's quantized layer may refuse in many ways
        if isinstance(error, torch.OutOfMemoryError) or memory.is_fault(error):
            raise
        log.debug("A prefill layer failed", exc_info=True)
        return False
    tolerance = FOR_A_LAYER * TOLERANCES[prefill.layout.dtype]
    return all(agrees(one, other, tolerance) for one, other in zip(got, expected, strict=True))


def _observe(prefill: PrefillLayer, forward: Callable[..., Tensor], index: int, rotated: int) -> list[Tensor]:
    """Gives what a layer hands to attention, and what it adds to noise.

    What both paths share is left out, since a softmax or a router would magnify rounding.
    """
    layout, layer, seen = prefill.layout, prefill.layer, list[Any]()
    activate(device := (layout.devices | layout.recurrent)[index])
    cache = noisy_layer(layout, index, TRIAL_TOKENS) if prefill.has_attention else None
    hidden = noise(1, TRIAL_TOKENS, len(layer.input_layernorm.weight), dtype=layout.dtype, device=device) / 32
    angles = noise(1, TRIAL_TOKENS, rotated // 2, dtype=layout.dtype, device=device, seed=1).repeat(1, 1, 2)

    def attend(_: Any, __: Any, query: Tensor, **___: Any) -> Tensor:
        assert cache is not None
        seen.extend(one[0].transpose(0, 1).cpu() for one in (query, *cache.span(index, 0, TRIAL_TOKENS)))
        return noise(*query.transpose(1, 2).shape, dtype=layout.dtype, device=device, seed=2)

    with contextlib.ExitStack() as stack:
        stack.enter_context(attention.sharing(attend))
        if not prefill.has_attention:
            stack.enter_context(_bypassed(layer.linear_attn))
        if prefill.has_experts:
            stack.enter_context(_bypassed(layer.mlp))
        output = forward(hidden, position_embeddings=(angles.cos(), angles.sin()), cache=cache)
    return [*seen, (output.float() - hidden)[0].cpu()]


@contextlib.contextmanager
def _bypassed(module: Any) -> Iterator[None]:
    forward = module.forward
    module.forward = lambda hidden_states, **_: hidden_states
    try:
        yield
    finally:
        module.forward = forward
