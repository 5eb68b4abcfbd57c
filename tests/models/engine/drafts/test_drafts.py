"""Speculative decoding changes no answer, whatever the drafter proposes."""

import random

import numpy as np
import pytest

from models.engine.drafts.base import Draft, Drafter
from models.engine.drafts.drafting import Drafting
from models.engine.drafts.length import Costs, Speculation
from models.engine.drafts.lookup import IN_A_PREDICTION, ConversationLookup, TextLookup
from tests.support import pdfs, stock
from tests.support.checkpoints import FAMILIES
from tests.support.drafts import ANSWER, steps_for
from tests.support.harness import running, said, user
from tests.support.program import asking

slow = pytest.mark.slow
WAYS = {
    "cpu": (None, {"gpus": "cpu"}),
    "eager": ({}, {"graphs": "off"}),
    "graphs": ({"broken_peer": True}, {}),
    "kernels": ({"triton": True}, {"graphs": "off"}),
    "kernels in graphs": ({"triton": True}, {}),
}


class Oracle(Drafter):
    """It knows the answer, and gives drafts of any length in which a share of the tokens is wrong."""

    def __init__(self, answer, start, wrong):
        self.answer, self.start, self.wrong, self.dice = answer, start, wrong, random.Random(0)

    def propose(self, tokens, most):
        ahead = self.answer[len(tokens) - self.start :][: self.dice.randint(1, most) if self.wrong else most]
        draft = [token + (self.dice.random() < self.wrong) for token in ahead]
        return Draft(draft, f"oracle {len(tokens)}", 1.0)  # always a new source, so it is always believed


@pytest.fixture
def knowing(monkeypatch):
    """Gives later requests an oracle in place of their drafters, or with no answer, no drafter."""

    def know(answer=None, wrong=0.0):
        def for_sequence(_, sequence):
            return Speculation([Oracle(answer, sequence.num_tokens, wrong)] if answer else [], Costs(0.0))

        monkeypatch.setattr(Drafting, "for_sequence", for_sequence)

    return know


def start(way, folder, rig, **options):
    cards, flags = WAYS[way]
    machine = None if cards is None else rig("2x24GiB", **cards).attach()
    return machine, running(folder, draft="auto", max_batch=1, **flags, **options)


QUICK = [("qwen2-2", "cpu"), ("qwen2-2", "graphs"), ("qwen3.5", "cpu")]
OTHERS = [(family, way) for family in ("qwen2-2", "qwen3.5") for way in WAYS] + [(one, "graphs") for one in FAMILIES]
OTHERS += [("qwen3-moe", "kernels in graphs")]


@pytest.mark.parametrize(
    ("family", "way"), QUICK + [pytest.param(*case, marks=slow) for case in dict.fromkeys(OTHERS) if case not in QUICK]
)
def test_the_tokens_are_stocks_and_a_follow_up_finds_no_rejected_one(family, way, checkpoint, files, rig, knowing):
    machine, started = start(way, folder := checkpoint(family), rig)
    with started as model:
        question = user(*[files["photo"]] * (model.engine.family.sees != "nothing"), "What is this?")
        knowing()
        expected = stock.answer(folder, [question], model.ask(question, tokens=1).media, 14)[1]
        knowing(expected, wrong=0.3)
        reply = model.ask(question, tokens=14)
        chat = [question, said(reply), user("Why?")]
        follow_up = model.ask(*chat, tokens=4)
    assert reply.ids == expected and follow_up.ids == stock.answer(folder, chat, follow_up.media, 4)[1]
    assert (0 < reply.accepted_tokens < reply.drafted_tokens) == (not family.endswith("-t5"))
    if machine:
        assert (machine.races, machine.early_frees) == (0, 0)
        assert (model.plan.graphs, model.plan.kernels) == ("graphs" in way, "kernels" in way), model.plan.notes


SCHEMA = {
    "type": "object",
    "properties": {"colour_of_the_car": {"enum": ["red", "blue"]}, "is_moving": {"type": "boolean"}},
    "required": ["colour_of_the_car", "is_moving"],
}


@pytest.fixture(scope="module")
def model(checkpoint):
    with running(checkpoint("qwen2-2"), gpus="cpu", draft="auto") as model:
        yield model


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.3, "seed": 7, "top_p": 0.9},
        {"repetition_penalty": 1.4, "presence_penalty": 1, "frequency_penalty": 0.5},
        {"request": {"schema": SCHEMA}},
        {"request": {"prefix": "It is"}},
    ],
    ids=str,
)
def test_seeds_penalties_grammars_and_logprobs_give_what_they_give_without(options, model, knowing):
    """With any seed the tokens are the same, so the distribution is too."""
    options = options | {"tokens": 40, "request": options.get("request", {}) | {"logprobs": 2}}
    knowing()
    plain = model.ask(user("Go on."), **options)
    knowing(plain.ids, wrong=0.2)
    drafted = model.ask(user("Go on."), **options)
    assert (drafted.ids, drafted.text, drafted.completion_tokens) == (plain.ids, plain.text, plain.completion_tokens)
    assert [one.logprob for one in drafted.logprobs] == pytest.approx([one.logprob for one in plain.logprobs], abs=1e-4)
    assert drafted.accepted_tokens > 10 and not plain.drafted_tokens


def test_a_stop_or_the_limit_within_a_draft_ends_the_answer_there(model, knowing):
    knowing()
    question = user("Describe it.")
    whole = model.ask(question, tokens=30)
    stop = next(char for char in whole.text[4:] if char.isalpha() and char not in whole.text[:4])
    cases = [{"tokens": 30, "stop": (stop,)}, {"tokens": 5}, {"tokens": 2}]
    plain = [model.ask(question, **case) for case in cases]
    knowing(whole.ids)
    for case, expected in zip(cases, plain, strict=True):
        reply = model.ask(question, **case)
        assert (reply.ids, reply.text, reply.finish_reason) == (expected.ids, expected.text, expected.finish_reason)
        assert reply.accepted_tokens < reply.completion_tokens


def test_several_users_draft_nothing_while_they_run_together(model, knowing):
    knowing()
    expected = model.ask(user("One"), tokens=12).ids
    knowing(expected)
    replies = model.ask_together(user("One"), user("One"), tokens=12)
    assert [(one.ids, one.drafted_tokens) for one in replies] == [(expected, 0)] * 2


def test_the_tokens_that_a_schema_forces_are_drafts(model):
    reply = model.ask(user("Describe it."), tokens=80, request={"schema": SCHEMA})
    assert reply.finish_reason == "stop" and reply.accepted_tokens > 20


def test_a_pages_text_layer_is_a_draft_for_its_transcription(model, tmp_path, monkeypatch):
    words = "Pack my box with five dozen liquor jugs"
    pdfs.pdf(path := tmp_path / "page.pdf", pages=1, texts=[words])
    written, family = iter(model.engine.family.tokenize(words)), model.engine.family
    monkeypatch.setattr(
        "models.engine.output.logprobs.sample", lambda logits, _: logits.new_tensor([next(written)]).long()
    )
    reply = model.ask(user(path, "Transcribe this."), tokens=len(family.tokenize(words)))
    assert reply.text == words and reply.accepted_tokens > 0.7 * reply.completion_tokens


def test_the_api_takes_a_prediction_and_accounts_for_it(served):
    question, options = asking("Spell it out."), {"max_tokens": 60}
    options["response_format"] = {"type": "json_schema", "json_schema": {"name": "car", "schema": SCHEMA}}
    plain = served.chat(question, **options)
    text = plain.choices[0].message.content
    predicted = served.chat(
        question, prediction={"type": "content", "content": [{"type": "text", "text": text}]}, **options
    )
    details = predicted.usage.completion_tokens_details
    assert predicted.choices[0].message.content == text
    assert predicted.usage.completion_tokens == plain.usage.completion_tokens
    assert details.accepted_prediction_tokens > 20 and predicted.accepted_tokens >= details.accepted_prediction_tokens
    assert plain.usage.completion_tokens_details.accepted_prediction_tokens == 0


class Guesser(Drafter):
    def __init__(self, answer, cost, right):
        self.answer, self.cost, self.right, self.drafted, self.dice = answer, cost, right, 0, random.Random(0)

    def propose(self, tokens, most):
        self.drafted += most
        ahead = self.answer[len(tokens) - 3 :][:most]
        return Draft([token + (self.dice.random() >= self.right) for token in ahead], "guess", 0.7)


@pytest.mark.parametrize(("cost", "per_token"), [(0, 0.25), (0.05, 0.04), (0.4, 0.25)])
def test_a_drafter_that_is_always_wrong_costs_under_a_twentieth(cost, per_token):
    assert steps_for(ANSWER, [Guesser(ANSWER, cost, 0)], Costs(per_token))[1] < len(ANSWER) / 0.95


@pytest.mark.parametrize(("right", "gain"), [(0.5, 1.3), (0.8, 2.2), (1, 4)])
def test_the_drafts_grow_with_the_acceptance(right, gain):
    assert steps_for(ANSWER, [Guesser(ANSWER, 0.05, right)], Costs(0.04))[1] < len(ANSWER) / gain


def test_a_prediction_is_followed_and_found_again_after_each_difference():
    edited = [*ANSWER[:100], 7, 8, 9, *ANSWER[110:200], *ANSWER[230:]]
    passes = [
        steps_for(ANSWER, [TextLookup(text, 3, "it", IN_A_PREDICTION)], Costs(0.25))[0] for text in (ANSWER, edited)
    ]
    assert passes[0] <= len(ANSWER) / 7 and passes[1] <= 40 + len(ANSWER) / 6


def test_lookup_goes_on_as_the_conversation_did_and_stops_at_a_picture():
    keys = [5, 6, 7, 8, 9, -4, -4, 1, 5, 6, 7]
    assert ConversationLookup(np.array(keys)).propose(keys, 7).tokens == [8, 9]
    assert ConversationLookup(np.array([1, 2, 3, 4])).propose([1, 2, 3, 4], 7) is None
    assert ConversationLookup(np.array([1, 2, 1, 2])).propose([1, 2, 1, 2], 5).tokens == [1, 2, 1, 2, 1]
