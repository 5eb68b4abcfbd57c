"""What a follow-up takes over from an earlier question: the processor's work, the features, and the model's cache."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.cache_utils import DynamicLayer

from ...conversation import Sender
from ...families.base import Batch
from ...families.generic import Generic
from .features import Features


def common_length(first: list[Any], second: list[Any]) -> int:
    differences = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


@dataclass(frozen=True)
class Prepared:
    """A prompt as the model takes it. Once it has its features, `inputs` has no pixels."""

    inputs: Batch
    counts: dict[str, list[int]] = field(default_factory=dict)  # as the family gives them with the inputs
    unexpanded: list[int] = field(default_factory=list)  # its tokens, with one mark for each picture or video
    views: tuple[str, ...] = ()  # the keys of its pictures and videos
    opening: int = 1  # how many of its last tokens open the answer, which a template may write otherwise next time
    features: Features | None = None
    sender: Sender = field(default_factory=Sender)
    owner: str = ""  # of all that is cached for it

    @property
    def ids(self) -> list[int]:
        ids: list[int] = self.inputs["input_ids"][0].tolist()
        return ids

    def with_text(self, family: Generic, unexpanded: list[int], opening: int) -> "Prepared | None":
        """The same media before another text, or None if the new prompt differs before the last of them has ended."""
        ids = self.ids
        tail = common_length(ids[::-1], self.unexpanded[::-1])  # which the processor has left as it was
        same = common_length(unexpanded, self.unexpanded)
        dropped = len(self.unexpanded) - same
        kept, added = len(ids) - dropped, unexpanded[same:]
        if dropped > tail or not tail or not family.feature_ids.isdisjoint([*ids[kept:], *added]):
            return None
        if dropped == tail and ids[kept - 1] not in family.tokenizer.added_tokens_decoder:
            return None  # the new text might form one token with what the processor has put before it

        def continued(value: Any) -> Any:
            """A tensor with an entry for each token goes on as it ends, which is in text."""
            if not isinstance(value, Tensor) or value.shape[:2] != (1, len(ids)):
                return value
            return torch.cat([value[:, :kept], value[:, -1:].repeat_interleave(len(added), 1)], 1)

        inputs = {name: continued(value) for name, value in self.inputs.items()}
        inputs["input_ids"] = torch.tensor([ids[:kept] + added])
        return replace(self, inputs=inputs, unexpanded=unexpanded, opening=opening)


def can_be_cut(cache: Any) -> bool:
    """Whether a cache has nothing but every token's keys and values."""
    return all(type(layer) is DynamicLayer for layer in cache.layers)


def _only_grows(layer: Any) -> bool:
    return isinstance(layer, DynamicLayer) and not layer.is_sliding and layer.is_initialized


@dataclass
class Kept:
    """The cache that the latest prompt left. Windows and states cannot be cut back, so those have a snapshot."""

    prompt: Prepared
    cache: Any
    snapshot_at: int = 0
    snapshot: list[dict[str, Any]] = field(default_factory=list)  # each layer's attributes

    def take_snapshot(self, length: int) -> None:
        """Keys that only grow are not copied. Their number is noted instead."""
        self.snapshot_at, self.snapshot = length, []
        for layer in self.cache.layers:
            attributes = dict(vars(layer))
            if _only_grows(layer):
                attributes["keys"] = attributes["values"] = layer.keys.shape[-2]
            self.snapshot.append(tree_map_only(Tensor, Tensor.clone, attributes))

    def usable_for(self, prompt: Prepared, feature_ids: set[int]) -> int:
        """Counts the tokens that a prompt need not read again. They end before a picture, or after it."""
        ids, earlier = prompt.ids, self.prompt
        length = min(common_length(ids, earlier.ids), len(ids) - 1) if prompt.owner == earlier.owner else 0
        if prompt.views[: len(earlier.views)] != earlier.views:  # equal tokens may stand for other pictures
            length = next((place for place in range(length) if ids[place] in feature_ids), length)
        while length and ids[length] in feature_ids and ids[length - 1] in feature_ids:
            length -= 1
        if can_be_cut(self.cache):
            return length
        return self.snapshot_at if self.snapshot_at <= length else 0

    def rewind(self, length: int) -> Any:
        """Gives the cache as it was after so many tokens, which `usable_for` has allowed."""
        for index, layer in enumerate(self.cache.layers):
            attributes = self.snapshot[index] if self.snapshot else {"keys": length, "values": length}
            if _only_grows(layer):
                attributes |= {name: getattr(layer, name)[..., : attributes[name], :] for name in ("keys", "values")}
            vars(layer).update(attributes)
        self.snapshot = []
        return self.cache
