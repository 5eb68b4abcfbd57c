"""Matrix products with many rows, and a vision tower's attention, each in the form that suits the processor."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

LEAST_TOKENS_BY_HEAD = 512  # with fewer, the calls for each head cost more than they save
SCORES, LEAST_QUERIES = 2**20, 256  # a block of a head's scores is this large, so that it stays in the cache


@dataclass(frozen=True)
class Activation:
    in_place: Callable[[Tensor], Tensor]
    name: str  # this and the algorithm are oneDNN's
    algorithm: str = ""


NO_ACTIVATION = Activation(lambda values: values, "none")
ACTIVATIONS = (
    Activation(functools.partial(torch.ops.aten.gelu_, approximate="tanh"), "gelu", "tanh"),
    Activation(torch.ops.aten.gelu_, "gelu", "none"),
    Activation(torch.ops.aten.silu_, "swish"),
)


@dataclass(frozen=True)
class Arithmetic:
    """How a processor computes. It follows from the features, never from a timing, so every start answers alike."""

    onednn: bool = False  # MKL leaves AVX-512 unused on AMD's processors, and fuses no activation
    by_head: bool = False  # SDPA calls MKL too
    widens: bool = False  # 16 bits that the processor lacks are many times slower than float32

    @classmethod
    def for_processor(cls, features: dict[str, Any], dtype: torch.dtype) -> Self:
        """`features` are those of `torch.cpu.get_capabilities`."""
        if features.get("architecture") != "x86_64":
            return cls()
        native = {torch.bfloat16: ("avx512_bf16", "amx_bf16"), torch.float16: ("avx512_fp16",)}
        widens = dtype in native and not any(features.get(name) for name in native[dtype])
        onednn = bool(features.get("avx512_bw")) and torch.backends.mkldnn.is_available()
        return cls(onednn, onednn and "Intel" not in features.get("cpu_name", ""), widens)

    def linear(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation = NO_ACTIVATION
    ) -> Tensor:
        if self.widens and inputs.dtype != torch.float32:
            bias = None if bias is None else bias.float()
            return self.linear(inputs.float(), weight.float(), bias, activation).to(inputs.dtype)
        if self.onednn:
            return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, activation.name, [], activation.algorithm)
        return activation.in_place(nn.functional.linear(inputs, weight, bias))

    def attention(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
        """Attends with no mask: [batch, heads, tokens, size] in and out."""
        if self.widens and query.dtype != torch.float32:
            return self.attention(query.float(), key.float(), value.float(), scale).to(query.dtype)
        batch, heads, tokens, size = query.shape
        if not self.by_head or tokens < LEAST_TOKENS_BY_HEAD:
            return scaled_dot_product_attention(query, key, value, scale=scale)
        scale = size**-0.5 if scale is None else scale
        output = query.new_empty(batch, tokens, heads, size).transpose(1, 2)  # as the next layer reads it
        rows = max(LEAST_QUERIES, SCORES // tokens)
        for picture in range(batch):
            for head in range(heads):
                queries = query[picture, head] * scale
                keys = key[picture, head].contiguous()
                values = value[picture, head].mT.contiguous()
                for block, result in zip(queries.split(rows), output[picture, head].split(rows), strict=True):
                    result.copy_(self.linear(self.linear(block, keys).softmax(-1), values))
        return output


class TowerAttention(TorchFunctionMode):
    """Within this context, SDPA's calls with no mask go to the arithmetic, whichever code makes them."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        super().__init__()
        self.arithmetic = arithmetic

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention and _is_plain_attention(*args, **kwargs):
            query, key, value = args
            return self.arithmetic.attention(query, key, value, kwargs.get("scale"))
        return func(*args, **kwargs)


def _is_plain_attention(*args: Any, attn_mask: Tensor | None = None, scale: float | None = None, **flags: Any) -> bool:
    if len(args) != 3 or attn_mask is not None or any(flags.values()):
        return False
    query, key, value = args
    return query.dim() == 4 and query.shape == key.shape == value.shape
