"""Qwen3.5, whose recurrent state cannot be cut back, and the mixtures of experts."""

import pytest

from models.hardware.cards import imagined
from models.planning import make_plan
from models.settings import Settings
from models.utils.units import MIB
from tests.support import stock
from tests.support.comparing import STORY, watch_batches
from tests.support.harness import running, said, user


def ask_like_stock(model, folder, *messages):
    reply = model.ask(*messages, tokens=6)
    assert reply.ids == stock.answer(folder, messages, reply.media, 6)[1]
    return reply


@pytest.mark.parametrize("tight", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_follow_up_goes_on_from_the_snapshot_and_a_mere_beginning_starts_again(tight, checkpoint, rig):
    folder, machine = checkpoint("qwen3.5"), (cards := rig("2x24GiB")).attach()
    with running(folder, context=256) as model:
        for gpu, share in enumerate(model.plan.shares * tight):  # so that the one cache is reused in place
            cards.leave_free(gpu, share.planned)
        first = ask_like_stock(model, folder, question := user(STORY * 3))
        retry = ask_like_stock(model, folder, question)
        second = ask_like_stock(model, folder, question, said(first), user("Why?"))
        other = ask_like_stock(model, folder, user(STORY * 2 + "Something else."))
    opening = model.engine.family.generation_prompt_length()
    assert retry.cached_tokens == second.cached_tokens == first.prompt_tokens - opening > 40
    assert other.cached_tokens == 0 and (machine.races, machine.out_of_memory) == (0, 0)


@pytest.mark.slow
def test_without_spare_memory_for_their_states_requests_take_turns(checkpoint, rig):
    machine = (cards := rig("24GiB")).attach()
    with running(checkpoint("qwen3.5"), max_batch=4) as model:
        cards.leave_free(0, model.plan.shares[0].planned)
        sizes = watch_batches(model)
        model.ask_together(user("One?"), user("Two?"), tokens=3)
    assert set(sizes) == {1} and machine.out_of_memory == 0


@pytest.mark.slow
def test_on_a_card_with_a_grouped_kernel_experts_are_not_copied(checkpoint, rig):
    held = {}
    for capability in ((8, 6), (9, 0)):
        machine = rig("24GiB", capability=capability).attach()
        with running(checkpoint("qwen3-moe"), dtype="bfloat16", max_batch=8) as model:
            assert model.plan.graphs and model.ask(user("Go on."), tokens=3).completion_tokens == 3
            held[capability] = machine.cards[0].used - model.plan.shares[0].weights
    assert held[9, 0] < held[8, 6] - 8 * model.engine.family.expert_bytes(2) / 2


@pytest.mark.parametrize(
    ("model", "parameters", "layers_with_kv", "state"),
    [
        ("Qwen/Qwen3.5-9B", 9_409_813_744, 8, 24 * 2 * MIB),
        pytest.param("Qwen/Qwen3.6-27B", 27_356_728_560, 16, 48 * 3 * MIB, marks=pytest.mark.slow),
    ],
)
def test_the_plan_has_keys_only_where_there_are_any_and_the_state(model, parameters, layers_with_kv, state):
    [share] = make_plan(Settings(model=model, draft="off"), imagined("80GiB"))[1].shares
    assert share.weights == pytest.approx(2 * parameters, rel=0.001) and share.states == pytest.approx(
        2 * state, rel=0.04
    )
    assert share.kv_cache - share.states == layers_with_kv * 32_768 * 2 * 4 * 256 * 2


def test_experts_fit_two_cards_in_8_bits_and_one_in_4():
    model = "Qwen/Qwen3-VL-30B-A3B-Instruct"
    plan = make_plan(Settings(model=model), imagined("2x23.2GiB"))[1]
    assert plan.fits and plan.graphs and (plan.quantize, plan.shape.context) == ("8bit", 32768)
    assert sum(share.weights for share in plan.shares) == pytest.approx(31_070_754_032, rel=0.05)
    plan = make_plan(Settings(model=model), imagined("4090"))[1]
    assert plan.fits and plan.graphs and (plan.quantize, plan.shape.context) == ("4bit", 32768)


@pytest.mark.slow
def test_vllm_is_told_to_set_the_reasoning_apart():
    for model, is_told in (("Qwen/Qwen3.5-35B-A3B", True), ("Qwen/Qwen3-VL-30B-A3B-Instruct", False)):
        plan = make_plan(Settings(model=model, backend="vllm"), imagined("2x80GiB"))[1]
        assert plan.fits and ("--reasoning-parser qwen3" in plan.commands[0]) == is_told
