"""Seeded noise, and caches that are full of it, on which a fast path is compared with the plain one at load."""

import copy

import torch
from torch import Tensor

from .kv_cache import KVCache, Layout
from .transfer import put

# By how much a row of a product may differ, as a share of its length. Rounding alone gives a quarter of this or less.
TOLERANCES = {torch.bfloat16: 0.015, torch.float16: 0.003, torch.float32: 0.0002}
FOR_A_LAYER = 4  # times as much, since a layer's roundings add up


def agrees(got: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether each row is near the plain path's. A row in which the plain path overflows says nothing."""
    got, expected = (tensor.flatten(1).cpu().double() for tensor in (got, expected))
    is_close = (got - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)
    return bool((is_close | ~expected.isfinite().all(1)).all())


def noise(*shape: int, dtype: torch.dtype, device: torch.device, seed: int = 0) -> Tensor:
    return put(torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype), device)


def noisy_layer(layout: Layout, layer: int, tokens: int) -> KVCache:
    """A cache with memory for one layer alone. Its keys, its values and those of another length all differ.

    The other layers name the same memory the other way round, so a kernel that takes the wrong layer's is seen to.
    """
    shape, device = (1, tokens, layout.heads, layout.size), layout.devices[layer]
    keys, values = (
        noise(*shape, dtype=layout.dtype, device=device, seed=2 * tokens + half).transpose(1, 2) for half in (0, 1)
    )
    cache = KVCache(layout)
    cache.capacity = tokens
    cache.states = dict.fromkeys(layout.recurrent, (values, keys))
    for other in layout.devices:
        cache.buffers[2 * other], cache.buffers[2 * other + 1] = (keys, values) if other == layer else (values, keys)
    return cache


class NoisyCaches:
    """One cache for each row of a trial batch. To save memory they share their keys and values.

    The kernels change recurrent states in place, so for them each row needs its own. With `own_states` it has one on
    each card, which that card's layers share.
    """

    def __init__(self, layout: Layout, tokens: int, rows: int, own_states: bool) -> None:
        (shared := KVCache(layout)).resize(tokens)
        self.caches, self.buffers, self.states = [shared] * rows, list(shared.buffers.values()), shared.states
        if own_states and layout.recurrent:
            shared.states = {}
            batches = {device: layout.new_state(device, rows) for device in set(layout.recurrent.values())}
            self.caches, self.states = [copy.copy(shared) for _ in range(rows)], dict(enumerate(batches.values()))
            for row, cache in enumerate(self.caches):
                own = {device: (inputs[row, None], state[row, None]) for device, (inputs, state) in batches.items()}
                cache.states = {layer: own[device] for layer, device in layout.recurrent.items()}
        self.reset()

    def reset(self) -> None:
        """A step changes them, and both paths must start from the same."""
        for alike in (self.buffers, *zip(*self.states.values(), strict=True)):
            if alike:
                first = torch.randn(alike[0].shape[1:], generator=torch.Generator().manual_seed(0))
                rows = torch.stack([first.roll(row) for row in range(len(alike[0]))]).to(alike[0].dtype)
                for tensor in alike:
                    tensor.copy_(put(rows, tensor.device))
