"""One request inside the engine. Its position state lives here, never on the model."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from ..conversation import Request
from ..errors import UserError
from ..families.base import Batch, Family
from ..families.recurrent import Recurrent
from ..media.fit.fitter import Prompt
from ..media.source import View
from ..notes import Note
from .base import BaseSequence
from .drafts.length import Speculation
from .features import Features, FrameReader
from .kv_cache import KVCache
from .output.sampler import SamplingState
from .prefix_cache import Keys, Slot, shared_length
from .transfer import Pending

RETRY_DIVISOR = 4  # after running out of memory, a request takes pieces this many times smaller
UNLIKE_ANY_QUESTION = "\x01"


@dataclass(eq=False)
class Sequence(BaseSequence):
    decoder_start: int | None = None  # the first token of an encoder-decoder model's decoder
    out_of_memory: UserError | None = None  # set during its one retry: the error to give if that fails too
    runs_alone: bool = False  # a prefill or a pass through the tower that it shared with others has failed
    notes: list[Note] = field(default_factory=list)
    is_promoted: bool = False  # a prefetch for which its question is now waiting

    # Set by `begin`.
    token_ids: list[int] = field(default_factory=list)  # the prompt, any `decoder_start` and prefix, then the answer
    keys: Keys = field(default_factory=lambda: np.zeros(0, np.int64))
    places: list[np.ndarray] = field(default_factory=list)  # for each view, the tokens that its features replace
    prompt_positions: Tensor = field(default_factory=lambda: torch.zeros(1, 0))
    snapshot_at: int = 0  # where a recurrent state is saved, for the next turn to go on from
    question_at: int = 0  # where a prefetch ends, and so where a chunk of a request that may have had one ends
    speculation: Speculation | None = None

    # While it waits or runs.
    slot: Slot | None = None
    overtaken: int = 0
    last_step: int = 0  # the number of the decode step that it was last in
    num_cached_tokens: int = 0
    features: dict[str, Features] = field(default_factory=dict)
    unencoded: list[View] = field(default_factory=list)
    reader: FrameReader | None = None

    def begin(self, family: Family, prompt: Prompt, positions: Tensor) -> None:
        self.prompt, self.prompt_positions = prompt, positions
        start = [] if self.decoder_start is None else [self.decoder_start]
        self.completion.begin(family, prompt, start)
        start = start + self.completion.forced_ids
        self.token_ids, self._answer_start = prompt.ids + start, len(prompt.ids) + len(start)
        self._position_offset = int(positions.max()) + 1 - len(prompt.ids)
        self.keys = np.zeros(self.num_tokens + self.completion.most_tokens, np.int64)
        self.keys[: self.num_tokens] = self.token_ids
        ends = np.cumsum([view.tokens for view in prompt.views], dtype=int)
        self.places = np.split(np.flatnonzero(prompt.is_feature), ends)[:-1]
        for view, places in zip(prompt.views, self.places, strict=True):
            self.keys[places] = _as_key(view.key)
        self.keys[0] = _as_key(f"{self.keys[0]} {self.request.cache_owner}")  # so no prefix is shared between owners
        if isinstance(family, Recurrent):
            self.snapshot_at = len(prompt.ids) - family.generation_prompt_length()

    @property
    def sampling(self) -> SamplingState:
        return self.completion.sampling

    @property
    def cache(self) -> KVCache:
        assert self.slot
        cache: KVCache = self.slot.cache
        return cache

    @property
    def first_token_at(self) -> float:
        return self.completion.first_token_at

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids)

    @property
    def num_computed_tokens(self) -> int:
        """How many tokens have been given to the cards."""
        return int(self.slot.cache.length) if self.slot else 0

    @property
    def num_output_tokens(self) -> int:
        return self.num_tokens - self._answer_start if self.token_ids else 0

    @property
    def prefill_end(self) -> int:
        """The token at which decoding takes over. After a preemption, a decoder prefills its answer so far too."""
        if self.request.is_prefetch:  # without room for a cache, it only makes the features
            return self.question_at if self.slot else 0
        length = len(self.prompt.ids)
        return max(length, self.num_tokens - 1) if self.decoder_start is None else length

    @property
    def is_prefilling(self) -> bool:
        return self.request.is_prefetch or self.num_computed_tokens < self.prefill_end

    @property
    def can_decode(self) -> bool:
        return not self.is_prefilling and self.num_computed_tokens < self.num_tokens

    @property
    def gives_way(self) -> bool:
        return self.request.is_prefetch and not self.is_promoted

    @property
    def is_prefetched(self) -> bool:
        """Whether it is a prefetch, and the cards have been given all of its work."""
        return self.request.is_prefetch and not self.unencoded and self.num_computed_tokens >= self.prefill_end

    @property
    def encoded_end(self) -> int:
        """The place of the first token whose features no tower has been given to make."""
        if not self.unencoded:
            return self.num_tokens
        key = self.unencoded[0].key
        places = next(own for view, own in zip(self.prompt.views, self.places, strict=True) if view.key == key)
        return int(places[self.features[key].tokens])

    @property
    def encoding(self) -> set[str]:
        return {*map(self.feature_key, self.unencoded)}

    @property
    def view_keys(self) -> set[str]:
        return {*map(self.feature_key, self.prompt.views)}

    def feature_key(self, view: View) -> str:
        return f"{view.key}\n{self.request.cache_owner}"

    @property
    def may_share(self) -> bool:
        return not (self.runs_alone or self.out_of_memory)

    def piece(self, tokens: int) -> int:
        """How many tokens it takes at once, where the plan allows so many."""
        return tokens // RETRY_DIVISOR if self.out_of_memory else tokens

    def position(self, index: int) -> int:
        """Gives the position id of a token that comes after the prompt."""
        return index + self._position_offset

    def positions(self, start: int, end: int) -> Tensor:
        given, length = self.prompt_positions[..., start:end], len(self.prompt.ids)
        if end <= length:
            return given
        later = torch.arange(self.position(max(start, length)), self.position(end))
        return torch.cat([given, later.expand(*given.shape[:-1], -1)], dim=-1)

    def next_to_encode(self) -> tuple[Batch, Features]:
        """Gives the next batch of frames, with the features that it adds to. Raises if the file could not be read."""
        assert self.reader
        if isinstance(batch := self.reader.peek(), Exception):
            raise batch
        return batch, self.features[self.unencoded[0].key]

    def features_between(self, start: int, end: int) -> Iterator[tuple[Pending, np.ndarray]]:
        """The features that stand among some of its tokens, a piece at a time, each with those tokens' places."""
        for view, places in zip(self.prompt.views, self.places, strict=True):
            first, last = map(int, np.searchsorted(places, (start, end)))
            for piece in self.features[view.key].between(first, last) if last > first else ():
                yield piece, places[first : (first := first + len(piece.tensor))]

    def append(self, token: int) -> None:
        self.keys[self.num_tokens] = token
        self.token_ids.append(token)

    def drop_features(self) -> None:
        if self.reader:
            self.reader.close()
        self.features, self.unencoded, self.reader = {}, [], None


def question_start(family: Family, prompt: Prompt, request: Request) -> int:
    """How many of the prompt's tokens would be the same with any other text as its last."""
    last, question = prompt.messages[-1], request.messages[-1].parts[-1]
    if not (isinstance(text := last.parts[-1], str) and isinstance(question, str)):
        return 0
    other = text.removesuffix(family.as_plain_text(question)) + UNLIKE_ANY_QUESTION
    ids, _ = family.tokens([*prompt.messages[:-1], replace(last, parts=(*last.parts[:-1], other))])
    return min(shared_length(np.array(ids), np.array(prompt.ids)), len(prompt.ids) - 1)


def _as_key(text: str) -> int:
    """Below zero, so that it is no token's."""
    return -1 - int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8]) // 2
