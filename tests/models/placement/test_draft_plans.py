"""A plan counts what drafting takes, and drafting gives way to everything else."""

from dataclasses import replace

import pytest

from models.hardware.cards import imagined
from models.placement.footprint import Footprint, Part, Working
from models.placement.planner import plan_for_engine
from models.settings import Settings
from models.utils.units import MIB

WORKING = Working(MIB, per_chunk_token=1024, per_sequence=1024, per_drafted_token=MIB)
HEAD = Part("mtp", "layer", 60 * MIB, 512, WORKING, tied_to="norm")


def parts(weights):
    layers = [
        Part(f"layers.{n}", "layer", weights, 1024 * (n % 2), WORKING, state=4 * MIB * (1 - n % 2)) for n in range(8)
    ]
    return Part("embed", "embedding", 50 * MIB), *layers, Part("norm", "norm", 1024), Part("head", "head", 50 * MIB)


MODEL = Footprint("it", "bfloat16", parts(64 * MIB), 1024, 32768, quantized={"8bit": parts(32 * MIB)})


def plan(cards, placement="auto", **drafting):
    settings = Settings(reserve=0, placement=placement)
    return plan_for_engine(replace(MODEL, **drafting), imagined(cards), imagined("1GiB")[0], settings, {})


def test_states_sums_and_graphs_are_working_memory_and_the_head_has_weights_and_a_cache():
    off, on, headed = (plan("8GiB", **how).shares[0] for how in ({}, {"drafts": 3}, {"drafts": 3, "draft_head": HEAD}))
    assert (on.weights, on.kv_cache, on.draft_states) == (off.weights, off.kv_cache, 3 * 4 * 4 * MIB)
    assert on.graphs > off.graphs + 2 * MIB and on.working >= off.working + on.draft_states + on.graphs - off.graphs
    assert (headed.weights - on.weights, headed.kv_cache - on.kv_cache) == (60 * MIB, 512 * 32768)
    assert "draft head" in headed.holds and "draft head" not in on.holds


@pytest.mark.parametrize(("count", "placement"), [(1, "auto"), (2, "auto"), (2, "fewest")])
def test_drafting_costs_no_plan_its_fit_precision_context_graphs_or_a_further_card(count, placement):
    def essentials(one):
        return one.fits, one.refusal, one.quantize, one.shape.context, one.graphs, len({*one.assignment.values()})

    seen = set()
    for size in range(180, 1000, 15):
        cards = f"{count}x{size}MiB"
        off, on = plan(cards, placement), plan(cards, placement, drafts=3, draft_head=HEAD)
        assert essentials(on) == essentials(off)
        if on.fits:
            seen.add(kept := (on.shape.drafts, bool(on.footprint.draft_head)))
            assert sum("draft" in note.lower() for note in on.notes) == (kept != (3, True))
    assert {(0, False), (1, False), (3, True)} <= seen
