"""The planner, with numbers alone."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.errors import UserError
from models.hardware.cards import Card, imagined
from models.placement.footprint import Footprint, Part, Working
from models.placement.planner import plan_for_engine
from models.planning import make_plan
from models.settings import Settings
from models.utils.units import GIB, MIB
from tests.support.checkpoints import full_size_qwen


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    root = tmp_path_factory.mktemp("configs")

    def plan(size, cards, **options):
        folder = full_size_qwen(root / f"Qwen2-VL-{size}", size)
        return make_plan(Settings.parse({"model": str(folder), **options}), imagined(cards))[1]

    return plan


@pytest.mark.parametrize(
    ("size", "cards", "required"),
    [
        ("72B", "8x23.2GiB", 3.7),
        ("72B", "4x47GiB", 9.8),
        ("7B", "23.2GiB,7.5GiB", 5.9),
        ("7B", "10.5GiB,2x7.5GiB", 2.4),
    ],
)
def test_room_on_the_tightest_card(plan, size, cards, required):
    found = plan(size, cards)
    assert (found.fits, found.dtype, found.quantize, found.shape.context) == (True, "bfloat16", "none", 32768)
    assert found.tightest_room >= required * GIB
    assert all(share.kv_cache for share in found.shares), "every named card has layers"


def test_sizes_are_the_published_ones(plan):
    found = plan("7B", "48GiB")
    assert found.shares[0].weights == pytest.approx(2 * 8_291_375_616, abs=MIB)
    assert found.shares[0].kv_cache == 28 * 2 * 4 * 128 * 2 * 32768


def test_the_context_is_lowered_before_anything_is_quantized(plan):
    lowered, quantized = plan("7B", "17.2GiB"), plan("7B", "16.5GiB")
    assert lowered.quantize == "none" and 8192 <= lowered.shape.context < 32768
    assert "context is lowered" in " ".join(lowered.notes)
    assert (quantized.quantize, quantized.shape.context) == ("8bit", 32768)


def test_two_8_gb_cards_take_the_7b_in_8_bit_and_refuse_the_72b(plan):
    small, large = plan("7B", "2x7.5GiB"), plan("72B", "2x7.5GiB")
    assert small.fits and small.quantize == "8bit"
    assert small.graphs and small.kernels
    assert not large.fits
    assert "15.0 GiB is free" in large.refusal and "7 cards with 7.5 GiB" in large.refusal
    assert plan("72B", "7x7.5GiB").fits, "the remedy is true"
    assert plan("72B", "8x7.5GiB").fits


def test_without_its_kernel_8_bit_is_passed_over_unless_it_is_asked_for(plan):
    chosen = plan("7B", "2x7.5GiB", kernels="off")
    assert chosen.quantize == "4bit" and any("8-bit is several times slower" in note for note in chosen.notes)
    assert plan("7B", "2x7.5GiB", kernels="off", quantize="8bit").fits
    assert "`--quantize 4bit`" in plan("7B", "2x7.5GiB", kernels="off", quantize="none").refusal


def test_the_default_model_does_not_depend_on_the_kernels():
    for kernels, quantize in (("auto", "8bit"), ("off", "4bit")):
        chosen = make_plan(Settings(kernels=kernels), imagined("2x7.5GiB"))[1]
        assert (chosen.model, chosen.quantize) == ("Qwen/Qwen2-VL-7B-Instruct", quantize)


def test_a_demand_is_kept_or_refused_with_the_flag_that_would_do(plan):
    assert "`--quantize 8bit`" in plan("7B", "2x7.5GiB", quantize="none").refusal
    assert plan("7B", "17.2GiB", context=32768).quantize == "8bit"
    assert "`--context" in plan("7B", "17.2GiB", context=32768, quantize="none").refusal
    with pytest.raises(UserError, match="limit of Qwen2-VL-7B, 32,768"):
        plan("7B", "48GiB", context=40000)


def test_strategies(plan):
    def used(placement):
        return set(plan("7B", "8GiB,12GiB,12GiB,11GiB", placement=placement).assignment.values())

    assert (used("balanced"), used("fewest"), used("single")) == ({0, 1, 2, 3}, {1, 2}, {1})


def test_stock_placement_spills_where_ours_does_not(plan):
    stock = plan("7B", "23.2GiB,7.5GiB", placement="accelerate")
    assert "cpu" in stock.device_map.values() and any("1.0 GiB of the weights to the CPU" in n for n in stock.notes)


def test_a_card_with_no_room_is_left_out_aloud(plan):
    found = plan("7B", "100MiB,24GiB")
    assert found.fits and set(found.assignment.values()) == {1}
    assert any("unused" in note and "GPU 0" in note for note in found.notes)


def test_tied_weights_and_vision_sit_with_the_embedding(plan):
    device_map = plan("2B", "4x8GiB").device_map
    assert device_map["lm_head"] == device_map["model.language_model.embed_tokens"] == device_map["model.visual"]


def test_max_memory_caps_every_card(plan):
    free, capped = plan("7B", "2x24GiB"), plan("7B", "2x24GiB", max_memory="6GiB")
    assert capped.fits and max(share.planned for share in capped.shares) <= 0.95 * 6 * GIB < free.shares[0].planned


def test_graphs_are_counted_and_never_cost_much_of_the_context(plan):
    plain, captured = plan("7B", "2x24GiB", graphs="off"), plan("7B", "2x24GiB")
    assert captured.graphs and not plain.graphs and captured.assignment == plain.assignment
    assert all(
        a.working == b.working + a.graphs > b.working for a, b in zip(captured.shares, plain.shares, strict=True)
    )
    tight = plan("72B", "2x24GiB")  # in 4-bit, the graphs' memory holds whole unpacked matrices
    assert tight.shape == plan("72B", "2x24GiB", graphs="off").shape
    assert not tight.graphs and any("no room for their" in note for note in tight.notes)


def test_chunks_and_pictures_do_not_follow_the_number_of_cards(plan):
    assert plan("7B", "48GiB").shape == plan("7B", "8x48GiB").shape


@st.composite
def footprints(draw):
    sizes = st.integers(1, 400).map(lambda n: n * MIB)
    layer, kv, tied = draw(sizes), draw(st.integers(0, 4096)), draw(st.booleans())
    work = Working(per_chunk_token=draw(st.integers(0, 100_000)))
    parts = [
        Part("visual", "vision", draw(sizes), working=Working(draw(sizes))),
        Part("embed", "embedding", draw(sizes)),
        *(Part(f"layers.{n}", "layer", layer, kv, work) for n in range(draw(st.integers(1, 9)))),
        Part("norm", "norm", 1024),
        Part("head", "head", 0, tied_to="embed") if tied else Part("head", "head", draw(sizes)),
    ]
    return Footprint(
        "model",
        "bfloat16",
        tuple(parts),
        width=1024,
        limit=32768,
        sees=draw(st.sampled_from(["nothing", "everything"])),
    )


def plan_for(footprint, free, **options):
    cards = [Card(2 * number + 1, size * MIB, size * MIB) for number, size in enumerate(free)]
    settings = Settings(reserve=8 * MIB, **options)
    return plan_for_engine(footprint, cards, Card("cpu", 0, 0), settings, {})


@given(
    footprints(),
    st.lists(st.integers(1, 4000), min_size=1, max_size=8),
    st.sampled_from(["balanced", "fewest", "single"]),
)
def test_every_part_is_placed_once_in_contiguous_runs_within_budget(footprint, free, placement):
    plan = plan_for(footprint, free, placement=placement)
    assert sorted(plan.assignment) == sorted(part.name for part in footprint.parts)
    assert sum(share.weights for share in plan.shares) == sum(part.weights for part in footprint.parts)
    route = [plan.assignment[part.name] for part in footprint.parts if not part.tied_to]
    runs = [card for card, _ in itertools.groupby(route)]
    assert len(runs) == len(set(runs))
    assert plan.assignment["visual"] == plan.assignment["embed"]
    assert not footprint.parts[-1].tied_to or plan.assignment["head"] == plan.assignment["embed"]
    if plan.fits:
        assert all(s.weights + s.kv_cache + s.working + s.reserve <= s.card.free for s in plan.shares if s.holds)
    else:
        assert "needs" in plan.refusal or "would need" in plan.refusal


@given(footprints(), st.lists(st.integers(1, 4000), min_size=1, max_size=5), st.integers(1, 4000))
def test_another_card_costs_no_context_and_a_full_one_takes_nobodys_layers(footprint, free, more):
    def with_layers(plan):
        return {plan.assignment[part.name] for part in footprint.parts if part.role == "layer"}

    before, after = (plan_for(footprint, cards, graphs="off") for cards in (free, [*free, more]))
    if before.fits:
        assert after.fits and after.shape.context >= before.shape.context
        assert with_layers(plan_for(footprint, [*free, 1], graphs="off")) == with_layers(before)


@given(footprints(), st.lists(st.integers(1, 4000), min_size=2, max_size=3))
def test_it_fits_whenever_any_split_in_the_named_order_does(footprint, free):
    plan = plan_for(footprint, free, context=4096)
    parts, shape = footprint.parts, footprint.shape(4096)
    tail = [] if parts[-1].tied_to else [[parts[-1]]]
    units = [list(parts[:2]), *([part] for part in parts[2:-3]), list(parts[-3:-1]), *tail]

    def fits(run, size):
        held = [part for unit in run for part in unit]
        need = sum(p.weights + p.kv_per_token * 4096 for p in held) + max((p.peak(shape) for p in held), default=0)
        return not held or need + 8 * MIB <= size * MIB

    cuts = itertools.combinations_with_replacement(range(len(units) + 1), len(free) - 1)
    splits = (itertools.pairwise([0, *cut, len(units)]) for cut in cuts)
    possible = any(all(fits(units[a:b], size) for (a, b), size in zip(split, free, strict=True)) for split in splits)
    assert plan.fits or not possible
