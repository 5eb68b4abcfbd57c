"""The suite that every family passes, on its real architecture with random weights and simulated cards."""

import itertools

import pytest

from models.conversation import Progress
from tests.support.checkpoints import FAMILIES
from tests.support.comparing import LONG_TEXT, ask_like_stock, conversation
from tests.support.harness import running, said, user

VARIANTS = ("qwen3.5", "instructblip-t5", "text-qwen2")  # all of whose code a quick case of another family runs too


def cases(*values, quick):
    """Every family with every value. Those that `quick` does not choose are left to `make test-all`."""
    pairs = [pair for pair in itertools.product(FAMILIES, values) if not ("moe" in pair[0] and "bit" in str(pair[1]))]
    return [pytest.param(*pair, marks=() if quick(*pair) else pytest.mark.slow) for pair in pairs]


@pytest.mark.parametrize(
    ("family", "count"), cases(1, 2, 3, 4, 8, quick=lambda family, count: count == 3 and family not in VARIANTS)
)
def test_greedy_tokens_equal_stock(family, count, checkpoint, files, rig):
    machine = rig(f"{count}x24GiB").attach()
    with running(checkpoint(family)) as model:
        assert set(model.plan.assignment.values()) == set(range(count)) and model.plan.graphs, model.plan.notes
        second_turn = conversation(model, checkpoint(family), files)
    assert (second_turn.cached_tokens > 16) == model.engine.family.causal  # an encoder reads everything again
    last = [event for number, event in model.log if number == model.log[-1][0]]
    assert "encode" not in {event.stage for event in last if isinstance(event, Progress)}
    assert (machine.races, machine.early_frees, machine.out_of_memory) == (0, 0, 0)


@pytest.mark.parametrize("family", FAMILIES)
def test_on_the_cpu_too(family, checkpoint, files):
    with running(checkpoint(family), gpus="cpu") as model:
        sees = model.engine.family.sees != "nothing"
        ask_like_stock(model, checkpoint(family), user(files["photo"], "What is this?") if sees else user(LONG_TEXT))


@pytest.mark.parametrize(("family", "count"), cases(3, quick=lambda family, _: family == "qwen2-tied"))
def test_broken_peer_copies_are_found_and_avoided(family, count, checkpoint, files, rig):
    machine = rig(f"{count}x24GiB", broken_peer=True).attach()
    with running(checkpoint(family)) as model:
        probes = machine.peer_copies
        conversation(model, checkpoint(family), files)
    assert any("IOMMU" in note and "ACS" in note for note in model.plan.notes)
    assert (machine.peer_copies, machine.races, machine.early_frees) == (probes, 0, 0)


@pytest.mark.parametrize(("family", "quantize"), cases("8bit", "4bit", quick=lambda *case: case == ("qwen2", "4bit")))
def test_quantized_on_four_cards_answers_as_on_one(family, quantize, checkpoint, files, rig):
    answers = []
    for count, broken_peer in ((1, False), (4, False), (4, True)):
        machine = rig(f"{count}x24GiB", broken_peer=broken_peer).attach()
        with running(checkpoint(family), quantize=quantize, dtype="auto") as model:
            sees = model.engine.family.sees != "nothing"
            first = model.ask(question := user(*[files["photo"]] * sees, "What is this?"), tokens=6)
            answers.append([first.ids, model.ask(question, said(first), user("Why?"), tokens=6).ids])
        assert len(set(model.plan.assignment.values())) == count
        kinds = {name: type(module).__name__ for name, module in model.runner.model.named_modules()}
        packed = [name for name, kind in kinds.items() if kind in ("Linear4bit", "PackedLinear")]
        assert packed and {model.engine.family.role(name) for name in packed}.isdisjoint({"vision", "head"})
        assert (machine.races, machine.early_frees) == (0, 0)
    assert answers[0] == answers[1] == answers[2]


@pytest.mark.parametrize(("family", "quantize"), cases("none", "8bit", quick=lambda *case: case == ("qwen2", "none")))
def test_the_plan_bounds_the_peak_closely(family, quantize, checkpoint, files, rig):
    machine = (cards := rig("3x24GiB")).attach()
    dtype = "float32" if quantize == "none" else "float16"
    with running(checkpoint(family), quantize=quantize, dtype=dtype, max_batch=32) as model:
        for gpu, share in enumerate(model.plan.shares):  # else finished caches would stay in the spare memory
            cards.leave_free(gpu, share.planned)
        context = model.plan.shape.context
        if model.engine.family.sees != "nothing":
            for picture in files["huge"]:  # one for each copy of the tower
                model.ask(user(picture, "7" * (context // 2)), tokens=2)
            model.ask(user(files["long"], "What is this?"), tokens=2)
        overhead = model.ask(user("7"), tokens=1).prompt_tokens - 1
        full = model.ask(user("7" * (context - overhead - 4)), tokens=4)
        assert full.prompt_tokens == context - 4
    for share, card in zip(model.plan.shares, machine.cards, strict=True):
        assert share.planned <= 1.25 * card.peak_ever, (share, card.peak_ever)
    assert machine.out_of_memory == 0
