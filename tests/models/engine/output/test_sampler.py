"""The sampler against transformers' own processors."""

from collections import Counter

import pytest
import torch
import transformers as tf

from models.engine.output.sampler import NOT_FINITE, SamplingState, sample
from models.settings import Generation

LOGITS = torch.randn(1, 300, generator=torch.Generator().manual_seed(0)) * 3
SEEN = [*LOGITS[0].topk(3).indices.tolist(), 7, 8]


def state(seed=0, penalty=1.0, **params):
    return SamplingState(Generation(**params), penalty, seed, set(SEEN))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "penalty"),
    [(1, 0, 1, 1), (0.7, 5, 1, 1), (1.5, 0, 0.6, 1), (2, 100, 0.5, 1.5), (1, 10**9, 1e-6, 1)],
)
def test_tokens_are_drawn_with_the_odds_that_transformers_gives(temperature, top_k, top_p, penalty):
    processors = [tf.RepetitionPenaltyLogitsProcessor(float(penalty)), tf.TemperatureLogitsWarper(float(temperature))]
    processors += [tf.TopKLogitsWarper(top_k or 300), tf.TopPLogitsWarper(top_p)]
    odds = tf.LogitsProcessorList(processors)(torch.tensor([SEEN]), LOGITS.clone()).softmax(1)[0]
    states = [state(seed, penalty, temperature=temperature, top_k=top_k, top_p=top_p) for seed in range(1500)]
    drawn = Counter(sample(LOGITS.repeat(1500, 1), states).tolist())
    assert all(odds[token] > 0 for token in drawn)
    assert max(abs(drawn[token] / 1500 - float(odds[token])) for token in range(300)) < 0.03


@pytest.mark.parametrize("min_p", [0.05, 0.5, 1.0])
def test_min_p_leaves_the_tokens_that_transformers_leaves(min_p):
    odds = tf.MinPLogitsWarper(min_p)(None, LOGITS.clone()).softmax(1)[0]
    states = [state(seed, temperature=1, top_k=0, min_p=min_p) for seed in range(1500)]
    drawn = Counter(sample(LOGITS.repeat(1500, 1), states).tolist())
    assert all(odds[token] > 0 for token in drawn)
    assert max(abs(drawn[token] / 1500 - float(odds[token])) for token in range(300)) < 0.03


def test_a_row_that_is_not_finite_is_marked_and_harms_no_other():
    logits = LOGITS.repeat(4, 1)
    logits[0, 5], logits[1, 5], logits[2] = torch.nan, torch.inf, -torch.inf
    tokens = sample(logits, [state(temperature=1), state(), state(temperature=1), state()])
    assert tokens.tolist() == [NOT_FINITE] * 3 + [SEEN[0]]


def test_a_step_is_sampled_on_the_card_without_a_wait(rig):
    machine = rig("24GiB").attach()
    logits, states = (
        LOGITS.repeat(3, 1),
        [state(temperature=1, top_p=0.9), state(penalty=2.0), state(temperature=1, top_k=0)],
    )
    on_card, waits = logits.to(0), machine.host_syncs
    tokens = sample(on_card, states)
    assert tokens.is_cuda and machine.host_syncs == waits and tokens.tolist() == sample(logits, states).tolist()
