"""Brings a step's tokens to the host, with log probabilities for the rows that ask for them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..transfer import fetch, put
from .sampler import SamplingState, sample

LOWEST = -9999.0  # JSON has no minus infinity, and this is what OpenAI gives in its place


@dataclass
class Sampled:
    token: int
    logprobs: list[tuple[int, float]] = field(default_factory=list)  # the token's own, then the likeliest tokens'


def choose(logits: Tensor, states: list[SamplingState]) -> Callable[[], list[Sampled]]:
    """Samples a token for each row. The host waits only in the function that this returns."""
    return fetch_sampled(logits, sample(logits, states), states)


def fetch_sampled(logits: Tensor, tokens: Tensor, states: list[SamplingState]) -> Callable[[], list[Sampled]]:
    """The host waits only in the function that this returns. It takes no more memory than sampling did."""
    counts = {row: state.logprobs for row, state in enumerate(states) if state.logprobs is not None}
    pending = [fetch(tokens)]
    if counts:
        index = put(torch.tensor(list(counts)), logits.device)
        logprobs = logits.index_select(0, index).float().log_softmax(1)
        likeliest = logprobs.topk(min(max(counts.values()), logits.shape[1])).indices
        ids = torch.cat([tokens.index_select(0, index).clamp(min=0)[:, None], likeliest], dim=1)
        pending += [fetch(ids), fetch(logprobs.gather(1, ids).clamp(min=LOWEST))]

    def wait() -> list[Sampled]:
        chosen, *tables = (one.on_host().tolist() for one in pending)
        result = [Sampled(token) for token in chosen]
        for (row, count), row_ids, values in zip(counts.items(), *tables, strict=True):
            result[row].logprobs = list(zip(row_ids, values, strict=True))[: count + 1]
        return result

    return wait
