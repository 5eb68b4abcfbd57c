"""Makes a prompt's features ahead of it, with the model's own code, and hands each chunk its part of them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from transformers.generation.utils import _slice_mm_encoder_output

from ...families.base import Batch
from ..transfer import put

KEPT = ("pooler_output", "deepstack_features")  # all that a model reads of an encoder's output


def is_pixels(name: str) -> bool:
    return "pixel" in name or name == "image_patches"


@dataclass(frozen=True)
class Features:
    """For pictures and for videos, by the token that they replace: the encoder's output, with a row for each token."""

    outputs: dict[int, tuple[str, Any]]

    @classmethod
    def make(cls, model: Any, inputs: Batch, ids: list[int]) -> "Features":
        """`inputs` are on the first card. The result is on the host, without the tower's hidden states."""
        outputs = {}
        encoded = model._prepare_multimodal_encoder_kwargs_for_generation(dict(inputs))["mm_encoder_outputs"]
        for modality, output in encoded.items():
            token = getattr(model.config, f"{modality}_token_id")
            on_host = type(output)(**{name: _to_host(output[name]) for name in KEPT if name in output})
            outputs[token] = modality, _slice_mm_encoder_output(on_host, torch.arange(ids.count(token)))
        return cls(outputs)

    @property
    def bytes(self) -> int:
        return sum(leaf.nbytes for leaf in tree_leaves(self.outputs) if isinstance(leaf, Tensor))

    def between(self, ids: list[int], start: int, end: int, device: torch.device) -> dict[str, Any]:
        """Gives a chunk's `mm_encoder_outputs`."""
        found = {}
        for token, (modality, output) in self.outputs.items():
            if count := ids[start:end].count(token):
                cut = functools.partial(_rows, ids[:start].count(token), count, device)
                found[modality] = tree_map_only(Tensor, cut, output)
        return found


def _to_host(tensors: Any) -> Any:
    return tree_map_only(Tensor, Tensor.cpu, tensors)


def _rows(first: int, count: int, device: torch.device, features: Tensor) -> Tensor:
    return put(features[..., first : first + count, :].clone(), device)


@contextlib.contextmanager
def in_slices(blocks: list[nn.Module], patches: int) -> Iterator[None]:
    """Has each of a tower's blocks take its batch in slices of about so many patches."""
    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.callback(setattr, block, "forward", block.forward)
            block.forward = functools.partial(_forward_in_slices, block.forward, patches)
        yield


def _forward_in_slices(forward: Callable[..., Any], patches: int, *args: Any, **kwargs: Any) -> Any:
    hidden = args[0] if args else kwargs.get("hidden_states")
    if not isinstance(hidden, Tensor) or hidden.dim() < 3:
        return forward(*args, **kwargs)
    count, step = len(hidden), max(1, patches // hidden.shape[1:-1].numel())
    if count <= step:
        return forward(*args, **kwargs)

    def cut(first: int, tensor: Tensor) -> Tensor:
        return tensor[first : first + step] if tensor.dim() > 1 and len(tensor) == count else tensor

    outputs = []
    for first in range(0, count, step):
        own_args, own_kwargs = tree_map_only(Tensor, functools.partial(cut, first), (args, kwargs))
        outputs.append(forward(*own_args, **own_kwargs))
    return tree_map(lambda *parts: torch.cat(parts) if isinstance(parts[0], Tensor) else parts[0], *outputs)
