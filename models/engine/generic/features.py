"""Makes a prompt's features ahead of it, with the model's own code, and hands each chunk its part of them."""

import bisect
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
VIDEO_TYPE = 2  # among `mm_token_type_ids`


def is_pixels(name: str) -> bool:
    return "pixel" in name or name == "image_patches"


@dataclass(frozen=True)
class Features:
    """For pictures and for videos: their tokens' places in the prompt, and the encoder's output with a row for each."""

    outputs: dict[str, tuple[list[int], Any]]

    @classmethod
    def make(cls, model: Any, inputs: Batch) -> "Features":
        """`inputs` are on the first card. The result is on the host, without the tower's hidden states."""
        outputs = {}
        encoded = model._prepare_multimodal_encoder_kwargs_for_generation(dict(inputs))["mm_encoder_outputs"]
        for modality, output in encoded.items():
            places = _places(model.config, inputs, modality)
            on_host = type(output)(**{name: _to_host(output[name]) for name in KEPT if name in output})
            rows = sum(leaf.shape[:-1].numel() for leaf in tree_leaves(on_host.pooler_output))
            if rows != len(places):
                raise ValueError(f"{rows} features were made for {len(places)} tokens")
            outputs[modality] = places, _slice_mm_encoder_output(on_host, torch.arange(rows))
        return cls(outputs)

    @property
    def bytes(self) -> int:
        return sum(leaf.nbytes for _, output in self.outputs.values() for leaf in tree_leaves(output))

    def between(self, start: int, end: int, device: torch.device) -> dict[str, Any]:
        """Gives a chunk's `mm_encoder_outputs`."""
        found = {}
        for modality, (places, output) in self.outputs.items():
            first, last = bisect.bisect_left(places, start), bisect.bisect_left(places, end)
            if first < last:
                found[modality] = tree_map_only(Tensor, functools.partial(_rows, first, last, device), output)
        return found


def _places(config: Any, inputs: Batch, modality: str) -> list[int]:
    """Some models write a video's frames with the token of pictures, and tell the two apart by the tokens' types."""
    is_feature = inputs["input_ids"] == getattr(config, f"{modality}_token_id")
    types = inputs.get("mm_token_type_ids")
    if types is not None and not (inputs["input_ids"] == (getattr(config, "video_token_id", None) or -1)).any():
        is_feature = (inputs["input_ids"] == config.image_token_id) & ((types == VIDEO_TYPE) == (modality == "video"))
    places: list[int] = is_feature[0].cpu().nonzero()[:, 0].tolist()
    return places


def _to_host(tensors: Any) -> Any:
    return tree_map_only(Tensor, Tensor.cpu, tensors)


def _rows(first: int, last: int, device: torch.device, features: Tensor) -> Tensor:
    return put(features[..., first:last, :].clone(), device)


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
