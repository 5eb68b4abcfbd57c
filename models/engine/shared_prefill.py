"""Chunks of several prompts in one pass through the model, laid end to end as if they were one.

Most of a layer treats all tokens alike, and runs once. What mixes tokens runs once for each chunk, with that
sequence's own cache. So nothing is padded, and no mask is needed.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from . import attention
from .kv_cache import KVCache, StateCache


class SharedPrefill(StateCache):
    """transformers gets this as the cache."""

    def __init__(self, caches: list[KVCache], lengths: list[int]) -> None:
        super().__init__()
        self.caches, self.lengths = caches, lengths

    @contextlib.contextmanager
    def installed(self, recurrent_modules: list[nn.Module]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(attention.sharing(self._attend))
            for module in recurrent_modules:
                stack.callback(setattr, module, "forward", module.forward)
                module.forward = functools.partial(self._scan, module.forward)
            yield

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Any, Any]:
        """Writes each chunk's keys and values to its own cache, in one launch."""
        spans = [
            one.span(layer_idx, one.length, one.length + n) for one, n in zip(self.caches, self.lengths, strict=True)
        ]
        targets = [span[half] for half in (0, 1) for span in spans]
        torch._foreach_copy_(targets, [*key_states.split(self.lengths, 2), *value_states.split(self.lengths, 2)])
        return key_states, value_states

    def _attend(self, attend: Callable[..., Any], module: Any, query: Tensor, **options: Any) -> Tensor:
        """[1, heads, tokens, size] in, and [1, tokens, heads, size] out."""
        outputs = [
            attend(module, own, *cache.span(module.layer_idx, 0, cache.length + own.shape[2]), **options)[0]
            for cache, own in zip(self.caches, query.split(self.lengths, 2), strict=True)
        ]
        return torch.cat(outputs, 1)

    def _scan(self, forward: Callable[..., Tensor], hidden_states: Tensor, cache: Any, **options: Any) -> Tensor:
        chunks = zip(self.caches, hidden_states.split(self.lengths, 1), strict=True)
        return torch.cat([forward(hidden_states=own, cache=one, **options) for one, own in chunks], 1)
