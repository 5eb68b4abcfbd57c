"""A smaller model as the drafter: its place in the plan, and that it changes no answer."""

import json
import shutil
from unittest import mock

import pytest
import torch

from models.conversation import Sender
from models.engine.drafts.base import Draft, Drafter
from models.engine.drafts.length import Costs, Speculation, is_worth_another, worth_checking
from models.engine.drafts.model import ModelDrafter
from models.errors import UserError
from models.hardware.cards import imagined
from models.planning import make_plan
from models.settings import Settings
from tests.support.drafts import ANSWER, steps_for
from tests.support.harness import running, said, user
from tests.support.program import until

SMALL = "Qwen/Qwen2-VL-2B-Instruct"
MEDIUM = "Qwen/Qwen2-VL-7B-Instruct"


def planned(model, cards, **options):
    return make_plan(Settings(model=model, **options), imagined(cards))[1]


def test_the_plan_counts_the_drafter_and_prefers_a_card_without_layers():
    plain = planned(MEDIUM, "48GiB,12GiB", placement="single")
    plan = planned(MEDIUM, "48GiB,12GiB", placement="single", draft=SMALL)
    assert plan.fits and plan.shares[0] == plain.shares[0] and plan.shares[1].holds == ["drafter"]
    assert plan.shares[1].planned == plan.drafter.shares[0].planned > 4 * 2**30
    assert json.loads(json.dumps(plan.summary().to_json()))["drafter"]["model"] == SMALL
    assert any(f"--draft {SMALL}" in note for note in plain.notes) and "drafter" not in plain.summary().to_json()


def test_layers_make_way_for_the_drafter_but_the_precision_stays():
    plain, plan = planned(MEDIUM, "2x14GiB"), planned(MEDIUM, "2x14GiB", draft=SMALL)
    assert plan.fits and plan.quantize == plain.quantize == "none" and plan.assignment != plain.assignment
    assert [share.card for share in plan.shares] == [share.card for share in plain.shares]
    tight = planned(MEDIUM, "20GiB", draft=SMALL)
    assert not tight.fits and "The drafter Qwen2-VL-2B-Instruct needs" in tight.refusal
    assert not any("--draft" in note for note in planned(MEDIUM, "20GiB").notes)


def test_another_tokenizer_is_refused_by_name(checkpoint, tmp_path):
    with pytest.raises(UserError, match="SmolLM2-135M-Instruct cannot draft for Qwen2-VL-7B-Instruct"):
        planned(MEDIUM, "48GiB", draft="HuggingFaceTB/SmolLM2-135M-Instruct")
    other = shutil.copytree(checkpoint("qwen2-2"), tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    words = tokenizer["model"]["vocab"]
    words["a"], words["b"] = words["b"], words["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(UserError, match="other cannot draft for qwen2-2"):
        planned(str(checkpoint("qwen2-2")), "48GiB", draft=str(other))


@pytest.mark.parametrize(
    ("model", "options", "note"),
    [(MEDIUM, {"backend": "vllm"}, "only --backend local"), ("Salesforce/blip2-flan-t5-xl", {}, "cannot check")],
)
def test_a_drafter_that_would_not_be_used_gets_a_note(model, options, note):
    plan = planned(model, "48GiB", draft=SMALL, **options)
    assert plan.fits and any(note in one for one in plan.notes) and "drafter" not in plan.summary().to_json()


def drafted(model):
    """The drafter is made to look cheap, so that it is always asked."""
    small = model.engine.drafting.small_model
    small.cost, model.engine.drafting.costs = 1e-6, Costs(0.0, 0.0)
    small.sees = small.family.sees == "everything"  # as on a card
    return small


def plainly(model, *messages, **options):
    with mock.patch.object(model.engine, "drafting", None):
        return model.ask(*messages, **options)


@pytest.fixture(scope="module")
def twins(checkpoint):
    with running(checkpoint("qwen2-2"), gpus="cpu", draft=str(checkpoint("qwen2-2"))) as model:
        drafted(model)
        yield model


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "repetition_penalty": 1.3, "seed": 3}], ids=str)
def test_a_copy_of_the_model_is_always_right_also_when_sampling(options, twins, files, counted):
    question = user(files["photo"], "What is this?")
    reply = twins.ask(question, tokens=30, **options)
    assert reply.ids == plainly(twins, question, tokens=30, **options).ids
    assert counted() > 10 and counted(wrong=True) == 0


@pytest.fixture
def counted(monkeypatch):
    """Leaves requests the smaller model alone, and counts its tokens that were right, or those that were wrong."""
    made = []
    monkeypatch.setattr("models.engine.drafts.lookup.ConversationLookup.propose", lambda *_: None)
    monkeypatch.setattr("models.engine.drafts.model.is_worth_another", lambda *_: True)  # random weights are never sure
    count = Speculation.count
    monkeypatch.setattr(Speculation, "count", lambda *call, **counts: made.append(counts) or count(*call, **counts))

    def total(wrong=False):
        accepted = sum(one.get("accepted", 0) for one in made)
        return sum(one.get("drafted", 0) for one in made) - accepted if wrong else accepted

    return total


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "cards"),
    [
        ("qwen3.5", None),
        pytest.param("smolvlm", None, marks=slow),
        pytest.param("qwen2-2", {}, marks=slow),
        pytest.param("qwen3.5", {}, marks=slow),
        pytest.param("qwen2-2", {"triton": True}, marks=slow),
    ],
    ids=str,
)
def test_a_rejected_draft_leaves_nothing_in_the_drafter(family, cards, checkpoint, files, rig, counted, monkeypatch):
    """Every other draft is spoilt on its way to the model. The next is right only if the drafter took it back."""
    propose, spoilt, folder = ModelDrafter.propose, [], checkpoint(family)

    def spoil(drafter, tokens, most):
        if (draft := propose(drafter, tokens, most)) is None:
            return None
        spoilt.append((len(tokens) - drafter._answer_start, draft.tokens))
        return draft._replace(tokens=[draft.tokens[0] + 1]) if len(spoilt) % 2 else draft

    monkeypatch.setattr(ModelDrafter, "propose", spoil)
    machine = None if cards is None else rig("2x24GiB", **cards).attach()
    with running(folder, draft=str(folder), max_batch=1, **({} if machine else {"gpus": "cpu"})) as model:
        small, chat = drafted(model), [user(files["photo"], "What is this?")]
        for _ in range(2):
            spoilt.clear()
            reply = model.ask(*chat, tokens=16)
            assert reply.ids == plainly(model, *chat, tokens=16).ids
            assert len(spoilt) > 2 and all(draft == reply.ids[at : at + len(draft)] for at, draft in spoilt)
            chat += [said(reply), user("Why?")]
            monkeypatch.setattr(small, "read", None)  # a follow-up finds the picture in the drafter's cache
    assert counted() > 4
    assert not machine or (machine.races, machine.early_frees) == (0, 0)


def test_it_sees_few_frames_and_only_after_the_first_token(twins, files, monkeypatch):
    small, seen = drafted(twins), []
    read, number = small.read, len(twins.sequences)

    def spy(views, cancelled):
        seen.append((len(views[0].frames), len(twins.sequences[number].output_ids)))
        return read(views, cancelled)

    monkeypatch.setattr(small, "read", spy)
    reply = twins.ask(user(files["clip"], "What happens?"), tokens=12, max_frames=12)
    [(frames, written)] = seen
    assert frames == 8 < len(reply.media[0].timestamps) and written >= 1


def test_its_caches_are_each_users_own_and_go_with_their_conversation(twins, files, monkeypatch):
    small, question = drafted(twins), user(files["other"], "What is this?")
    monkeypatch.setattr(small, "read", mock.Mock(wraps=small.read))
    for name in ("ann", "bo", "ann"):
        twins.ask(question, request={"sender": Sender(user=name, scope=f"{name}'s chat")})
    assert small.read.call_count == 2
    twins.engine.forget({"ann's chat"})
    until(lambda: {slot.sender.user for slot in small.caches.idle} - {""} == {"bo"})
    assert not small.caches.busy


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("full"), ValueError("broken")], ids=repr)
def test_a_drafter_that_fails_costs_only_its_drafts(error, twins, counted):
    small, question = drafted(twins), user("Go on.")
    with mock.patch.object(small.runner, "sample", side_effect=error) as sample:
        reply = twins.ask(question)
    assert reply.ids == plainly(twins, question).ids and not reply.notes and sample.call_count == 1
    assert not small.caches.busy and twins.ask(question).accepted_tokens


class Sure(Drafter):
    """It drafts as much as it may, and is right only from some place on."""

    chooses_length = True

    def __init__(self, cost, right_from):
        self.cost, self.right_from = cost, right_from

    def propose(self, tokens, most):
        self.passes += most
        written = len(tokens) - 3
        return Draft(ANSWER[written:][:most] if written >= self.right_from else [0] * most, "sure", 0.8)


@pytest.mark.parametrize(("cost", "per_token"), [(0.05, 0.04), (0.4, 0.25), (1, 0.25)])
def test_a_drafter_is_asked_only_while_it_pays(cost, per_token):
    def time(right_from):
        drafter = Sure(cost, right_from)
        return (steps_for(ANSWER, [drafter], Costs(per_token))[1] + cost * drafter.passes) / len(ANSWER)

    assert time(right_from=len(ANSWER)) < 1 / 0.95
    assert time(right_from=50) < (0.9 if cost < 1 else 1 / 0.95)


def test_a_draft_ends_where_the_drafter_is_unsure():
    costs = Costs(0.25)
    assert is_worth_another([0.9, 0.9], costs, 0.4) and not is_worth_another([0.9, 0.3], costs, 0.4)
    assert worth_checking([0.9, 0.3], costs) == 2 and worth_checking([0.9, 0.1], costs) == 1


def test_an_unsure_drafter_that_is_always_right_comes_to_be_believed(checkpoint):
    with running(folder := checkpoint("qwen2-2"), gpus="cpu", draft=str(folder)) as model:
        model.engine.eos_ids, model.engine.drafting.small_model.cost = set(), 0.3
        reply = model.ask(user("Go on."), tokens=60, repetition_penalty=1.5)
    assert reply.accepted_tokens > 35


def test_a_text_model_drafts_without_the_pictures(checkpoint, files, counted, tmp_path):
    text = shutil.copytree(checkpoint("text-qwen2"), tmp_path / "text")
    shutil.copy(checkpoint("qwen2-2") / "tokenizer.json", text)
    with running(checkpoint("qwen2-2"), gpus="cpu", draft=str(text)) as model:
        drafted(model)
        question = user(files["photo"], "What is this?")
        reply = model.ask(question)
        assert reply.ids == plainly(model, question).ids and reply.drafted_tokens


def test_a_drafter_that_does_not_load_costs_only_its_drafts(checkpoint, tmp_path):
    broken = shutil.copytree(checkpoint("qwen2-2"), tmp_path / "broken")
    (broken / "preprocessor_config.json").write_text("{")
    (broken / "processor_config.json").write_text("{")
    with running(checkpoint("qwen2-2"), gpus="cpu", draft=str(broken)) as model:
        assert model.ask(user("Go on.")).ids and any("The drafter did not load" in note for note in model.plan.notes)
