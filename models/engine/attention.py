"""The attention functions that transformers is given. They build no masks.

transformers builds no mask for an implementation that it does not know, and none is needed: nothing is padded, and
a chunk's queries are always the last of the keys. That spares the mask itself, the copies of the KV heads that a
mask forces on SDPA, and flash attention's check for packed sequences, which waits for the card in every layer.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ..errors import gist
from ..notes import Text
from .transfer import activate
from .windows import attend_in_windows

NAMES = {"sdpa": "shardchat_torch", "flash": "shardchat_fa2"}  # a name with "flash" in it sends transformers to the hub
WINDOWED = "_flash_varlen"  # added after loading: given that word, Qwen's towers pass all their windows in one call
Rotation = tuple[Tensor, Tensor]  # the cosines and the sines of rotary position embeddings
DecodeAttention = Callable[[Any, Tensor, Tensor, Tensor, float | None], Tensor]
_decode_attention: ContextVar[DecodeAttention | None] = ContextVar("decode_attention", default=None)
_shared_attention: ContextVar[Callable[..., Tensor] | None] = ContextVar("shared_attention", default=None)
_is_verifying: ContextVar[bool] = ContextVar("is_verifying", default=False)


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def decoding(attention: DecodeAttention) -> contextlib.AbstractContextManager[None]:
    """Within this context, the model's layers hand their attention to a decode step."""
    return _setting(_decode_attention, attention)


def verifying(is_so: bool = True) -> contextlib.AbstractContextManager[None]:
    """Within this context, a decode step's rows are one sequence's latest token and then its draft."""
    return _setting(_is_verifying, is_so)


def is_verifying() -> bool:
    return _is_verifying.get()


def sharing(attention: Callable[..., Tensor]) -> contextlib.AbstractContextManager[None]:
    """Within this context, the model's layers hand their attention to a prefill that several prompts share."""
    return _setting(_shared_attention, attention)


def is_decoding() -> bool:
    return _decode_attention.get() is not None


def _is_causal(module: Any, options: dict[str, Any]) -> bool:
    stated = options.get("is_causal")
    return bool(getattr(module, "is_causal", False) if stated is None else stated)


@functools.lru_cache(maxsize=1)  # every layer of a step asks for the same
def _causal(queries: int, keys: int, on_card: bool, dtype: torch.dtype) -> Any:
    if on_card:
        return causal_lower_right(queries, keys)  # tells the kernel its shape; nothing is allocated on the card
    return torch.full((queries, keys), -torch.inf, dtype=dtype).triu_(keys - queries + 1)


def with_sdpa(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """[1, heads, tokens, size] in, and [1, tokens, heads, size] out."""
    causal = _is_causal(module, options)
    if not causal or options.get("position_bias") is not None:
        options = {**options, "is_causal": causal, "attention_mask": None}
        return sdpa_attention_forward(module, query, key, value, **options)
    (_, heads, tokens, size), (_, kv_heads, length, _) = query.shape, key.shape
    scale = options.get("scaling")
    # KV heads become the batch, and are repeated by a stride of zero, which every fused kernel accepts.
    group = heads // kv_heads
    query = query[0].unflatten(0, (kv_heads, group))
    key, value = (tensor[0, :, None].expand(-1, group, -1, -1) for tensor in (key, value))
    if tokens == length:
        output = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)
    else:
        bias = _causal(tokens, length, query.is_cuda, query.dtype)
        output = scaled_dot_product_attention(query, key, value, attn_mask=bias, scale=scale)
    return output.permute(2, 0, 1, 3).reshape(1, tokens, heads, size), None


def with_flash(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if not query.is_cuda or query.dtype == torch.float32:
        return with_sdpa(module, query, key, value, **options)
    from flash_attn import flash_attn_func

    tensors = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return flash_attn_func(*tensors, softmax_scale=options.get("scaling"), causal=_is_causal(module, options)), None


def flash_fault(devices: list[torch.device], dtype: torch.dtype) -> str:
    """Why flash-attn cannot be used, or "" if it agrees with SDPA on every card."""
    try:
        for device in devices:
            activate(device)
            query, key = (torch.randn(1, heads, n, 64).to(device, dtype) for heads, n in ((2, 3), (1, 5)))
            got, expected = (attend(None, query, key, key, is_causal=True)[0] for attend in (with_flash, with_sdpa))
            if not torch.allclose(got, expected, atol=0.05):
                return Text("it gave a wrong result")
    except Exception as error:  # an extension built for another torch fails in many ways
        return gist(error)
    return ""


def _dispatch(
    prefill: Callable[..., Any], module: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if decode := _decode_attention.get():
        return decode(module, query, key, value, options.get("scaling")), None
    if shared := _shared_attention.get():
        return shared(prefill, module, query, **options), None
    return prefill(module, query, key, value, **options)


for _name, _attend in ((NAMES["sdpa"], with_sdpa), (NAMES["flash"], with_flash)):
    AttentionInterface.register(_name, functools.partial(_dispatch, _attend))
    AttentionInterface.register(_name + WINDOWED, functools.partial(attend_in_windows, _attend))
