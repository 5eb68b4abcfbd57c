"""From a batch's logits to its tokens, on the card that holds them.

The host draws one random number for each token, from the request's seed and the token's place. So a seed means the
same on any cards, in any batch, and after a preemption.
"""

import random
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...conversation import Request
from ...errors import UserError
from ...notes import Text
from ...settings import Generation
from ..transfer import put

NOT_FINITE = -1  # stands for the token of a row whose logits hold NaN or infinity
FEWEST_CANDIDATES = 64
Bitmask = NDArray[np.uint8]  # a bit for each token, the lowest first


@dataclass
class SamplingState:
    """What the sampler knows of one sequence.

    A checkpoint's own `top_k` and `top_p` are not used: Qwen2-VL ships values that make temperature do nothing.
    """

    params: Generation
    penalty: float
    seed: int
    seen: set[int]  # the tokens that the repetition penalty applies to
    num_sampled: int = 0
    logprobs: int | None = None
    counts: Counter[int] = field(default_factory=Counter)  # of the answer's tokens
    allowed: Callable[[], Bitmask | None] | None = None  # gives the tokens that may come next, or None for all

    @classmethod
    def start(cls, request: Request, model_defaults: Any, prompt: list[int]) -> "SamplingState":
        params = request.generation
        penalty = float(params.repetition_penalty or model_defaults.repetition_penalty or 1)
        seed = secrets.randbits(64) if params.seed is None else params.seed
        return cls(params, penalty, seed, set(prompt), logprobs=request.logprobs)

    def append(self, token: int) -> None:
        self.seen.add(token)
        self.counts[token] += 1
        self.num_sampled += 1

    def uniform(self) -> float:
        return random.Random(f"{self.seed} {self.num_sampled}").random()


def sample(logits: Tensor, states: list[SamplingState]) -> Tensor:
    """[rows, vocabulary] in, and a token for each row out. The host waits for nothing.

    It may overwrite the logits, unless a row asks for log probabilities.
    """
    scores = logits.to(torch.float32, copy=any(state.logprobs is not None for state in states))
    vocabulary = logits.shape[1]
    lowest, highest = scores.aminmax(dim=1)
    _penalize(scores, states)
    _penalize_by_count(scores, states)
    _mask(scores, states)
    tokens = scores.argmax(1)
    rows_by_width = defaultdict(list)  # so that one request's large top_k does not make every row sort its vocabulary
    for row, state in enumerate(states):
        if state.params.temperature >= 1e-5:
            top_k = max(state.params.top_k or vocabulary, FEWEST_CANDIDATES)
            rows_by_width[min(vocabulary, 1 << (top_k - 1).bit_length())].append(row)
    for width, rows in rows_by_width.items():
        at_once = vocabulary // width  # a sort takes many times the memory of what it sorts
        for part in (rows[start : start + at_once] for start in range(0, len(rows), at_once)):
            index = put(torch.tensor(part), scores.device)
            tokens.index_copy_(0, index, _draw(scores.index_select(0, index), [states[row] for row in part], width))
    return torch.where((highest - lowest).isfinite(), tokens, NOT_FINITE)


def _penalize(scores: Tensor, states: list[SamplingState]) -> None:
    rows = [(row, state) for row, state in enumerate(states) if state.penalty != 1 and state.seen]
    if not rows:
        return
    places = np.concatenate([np.fromiter(state.seen, np.int64) + row * scores.shape[1] for row, state in rows])
    penalties = np.concatenate([np.full(len(state.seen), state.penalty, np.float32) for _, state in rows])
    index, penalty = (put(torch.from_numpy(array), scores.device) for array in (places, penalties))
    seen = scores.view(-1).index_select(0, index)
    scores.view(-1).index_copy_(0, index, torch.where(seen < 0, seen * penalty, seen / penalty))


def _penalize_by_count(scores: Tensor, states: list[SamplingState]) -> None:
    """OpenAI's presence and frequency penalties, which count the answer's tokens and not the prompt's."""
    changes = {
        row * scores.shape[1] + token: -state.params.presence_penalty - count * state.params.frequency_penalty
        for row, state in enumerate(states)
        if state.params.presence_penalty or state.params.frequency_penalty
        for token, count in state.counts.items()
    }
    if changes:
        index, change = (put(torch.tensor(list(values)), scores.device) for values in (changes, changes.values()))
        scores.view(-1).index_add_(0, index, change)


def _mask(scores: Tensor, states: list[SamplingState]) -> None:
    """The masks cross to the card as bits. The rows by which a head is padded are never allowed."""
    masks = {row: mask for row, state in enumerate(states) if state.allowed and (mask := state.allowed()) is not None}
    if not masks:
        return
    width = -(-scores.shape[1] // 8)
    packed = np.full((len(states), width, 1), 255, np.uint8)
    for row, mask in masks.items():
        packed[row, :, 0] = np.pad(mask[:width], (0, max(0, width - len(mask))))
    bits = put(torch.from_numpy(packed), scores.device) & put(1 << torch.arange(8, dtype=torch.uint8), scores.device)
    scores.masked_fill_((bits == 0).flatten(1)[:, : scores.shape[1]], -torch.inf)


def _draw(scores: Tensor, states: list[SamplingState], width: int) -> Tensor:
    """Top-k, top-p and min-p, and then the token in whose share of the remaining odds the random number falls."""
    table = [
        (s.params.temperature, min(s.params.top_k or width, width), s.params.top_p, s.params.min_p, s.uniform())
        for s in states
    ]
    temperature, top_k, top_p, min_p, uniform = put(torch.tensor(table), scores.device).split(1, dim=1)
    scores, candidates = scores.topk(width)  # [rows, width], the likeliest first
    beyond_top_k = torch.arange(width, device=scores.device) >= top_k
    odds = (scores / temperature).masked_fill_(beyond_top_k, -torch.inf).softmax(1)
    unlikely = odds.cumsum(1) - odds > top_p
    if any(state.params.min_p for state in states):
        unlikely |= odds < min_p * odds[:, :1]
    total = odds.masked_fill_(unlikely, 0).cumsum(1)
    passed = (total < uniform * total[:, -1:]).logical_and_(
        odds.roll(-1, 1) > 0
    )  # rounding must not reach a masked token
    return candidates.gather(1, passed.sum(1, keepdim=True))[:, 0]


def not_finite(dtype: str) -> UserError:
    cause = (
        Text("float16 has probably overflowed[: try {@dtype:bfloat16} or {@dtype:float32}].")
        if dtype == "float16"
        else Text(
            "The likely cause is damaged weights or a faulty card[: run `{@doctor}`, and download the model again]."
        )
    )
    return UserError("The model produced NaN or infinite logits. {cause}", "unavailable", cause=cause)
