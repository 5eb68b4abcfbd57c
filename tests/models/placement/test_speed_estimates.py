"""Planning by speed: cards by name, where the layers go, and the estimate."""

import itertools
import json
from dataclasses import replace

import pytest

from models.checkpoints.catalogue import MODELS
from models.errors import UserError
from models.hardware.cards import imagined
from models.hardware.catalogue import CARDS
from models.hardware.host import Host
from models.placement.speed import sampled
from models.planning import Planning, make_plan
from models.settings import Settings
from models.utils.units import GIB
from tests.support.program import run, run_json

QWEN_7B, MIXTURE = "Qwen/Qwen2-VL-7B-Instruct", "Qwen/Qwen3-VL-30B-A3B-Instruct"


def plan(cards, model=QWEN_7B, **options):
    return make_plan(Settings(model=model, **options), imagined(cards))[1]


def layers(found):
    places = [found.assignment[part.name] for part in found.footprint.parts if part.role == "layer"]
    return [places.count(share.card.gpu) for share in found.shares]


@pytest.mark.parametrize(
    ("typed", "bandwidths"),
    [
        ("2x3090,3060", [936, 936, 360]),
        ("RTX 3090，rtx3090 + 2 × RTX3090", [936] * 4),
        ("2xRTX3090Ti,4090x2", [1008] * 4),
        ("4060 Ti 16GB,4060ti16g,NVIDIA GeForce RTX 3060 8 GB", [288, 288, 240]),
        (
            "NVIDIA A100-SXM4-80GB,A100 80GB PCIe,NVIDIA H100 80GB HBM3,A10G,Tesla V100-PCIE-32GB",
            [2039, 1935, 3350, 600, 900],
        ),
        ("２x23GiB@936,8GiB,3090 @ 1000 GB/s", [936, 936, None, 1000]),
        ("3090 3060", [936, 360]),
        ("2x3090;3060", [936, 936, 360]),
        ("2 RTX 3090", [936] * 2),
        ("RTX 4090 48GB", [1008]),
        ("2 3090 4060 Ti 16 GB RTX 3060 x 2", [936, 936, 288, 360, 360]),
        ("2 x 3090 2 x 3060 & A100 80GB\nT4", [936, 936, 360, 360, 2039, 320]),
        ("24 GB 2 8GiB@360", [None, 360, 360]),
        ("双3090", [936] * 2),
        ("四卡4090", [1008] * 4),
        ("双卡4090，4块 3090", [1008] * 2 + [936] * 4),
        ("四张16G的V100和一张3060显卡", [900] * 4 + [360]),
        ("8卡H20", [4000] * 8),
        ("十六张A10", [600] * 16),
        ("3090两张+A100 80G 2卡+4090*2张", [936] * 2 + [2039] * 2 + [1008] * 2),
        ("Dual RTX 3090 and quad 4090;Quadro RTX 8000", [936] * 2 + [1008] * 4 + [672]),
    ],
)
def test_cards_are_named_as_people_name_them(typed, bandwidths):
    assert [card.bandwidth for card in imagined(typed)] == bandwidths


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("4060 Ti", "'RTX 4060 Ti 8GB', 'RTX 4060 Ti 16GB'"),
        ("3090 12GB", "'RTX 3090 24GB'"),
        ("RTX 3091", "nearest names are RTX 3090"),
        ("3090 3091", "Put commas between cards"),
        ("3090 2", "Put commas between cards"),
        ("lots", "is not a list of cards"),
        ("24GiB@", "is not a list of cards"),
        ("24GiB@0", "above 0"),
        ("65x3090", "between 1 and 64"),
        ("2x3090x2", "is not a list of cards"),
        ("双卡3090四张", "is not a list of cards"),
        pytest.param("3090" + " " * 2000 + ",3090", "is not a list of cards", id="too long"),
        *(
            (typed, "not a card that")
            for typed in ("多卡4090", "几张3090", "4090笔记本", "две 3090", "30.90", "半张3090")
        ),
    ],
)
def test_a_name_that_does_not_tell_which_card_is_refused(typed, said):
    with pytest.raises(UserError, match=said):
        imagined(typed)


def test_slow_cards_take_only_the_layers_that_the_fast_ones_cannot_hold():
    mixed, alone = plan("3060,3090"), plan("3090")
    assert layers(mixed) == [0, 28] and mixed.shares[0].vision_copy and "No layers go to GPU 0" in " ".join(mixed.notes)
    assert (
        mixed.tokens_per_second == alone.tokens_per_second > plan("3060,3090", placement="balanced").tokens_per_second
    )
    tight = plan("15GiB@936,3060")
    assert tight.shape.context == 32_768 and tight.fits and 0 < layers(tight)[1] <= 8
    assert layers(plan("2x3090,3060")) == [*layers(plan("2x3090")), 0]


@pytest.mark.parametrize(
    ("cards", "full", "options"),
    [
        ("23GiB,11GiB,7GiB", "100MiB", {}),
        ("3090,3060", "100MiB", {}),
        ("4090,3090", "100MiB@1100", {}),
        ("2x3090", "100MiB", {"backend": "vllm"}),
    ],
)
def test_a_full_card_changes_nothing_for_the_others(cards, full, options):
    without, added = (plan(one, "Qwen/Qwen2-VL-2B-Instruct", **options) for one in (cards, f"{cards},{full}"))
    assert added.fits and added.shares[: len(without.shares)] == without.shares
    assert (added.shape, added.tokens_per_second) == (without.shape, without.tokens_per_second)
    assert any(note.startswith("Left unused") and note.endswith(f"GPU {len(without.shares)}.") for note in added.notes)


def test_an_old_card_without_layers_costs_the_others_nothing():
    mixed = plan("3090,P40")
    assert (mixed.dtype, mixed.kernels, mixed.tokens_per_second) == ("bfloat16", True, plan("3090").tokens_per_second)
    assert plan("15GiB@936,3060,P40").tokens_per_second == plan("15GiB@936,3060").tokens_per_second
    newer, older = imagined("3090,V100 16GB")
    assert make_plan(Settings(model=QWEN_7B), [newer, replace(older, free=GIB // 10)])[1].kernels


@pytest.mark.parametrize("cards", ["3090,4090", "24GiB,2x8GiB", "24GiB@936,12GiB"])
def test_like_or_unknown_cards_get_the_balanced_plan(cards):
    assert plan(cards).summary().to_json() == plan(cards, placement="balanced").summary().to_json()


def test_the_estimate_gives_the_recorded_figures_and_follows_the_path():
    def speed(cards, *model, **options):
        return plan(cards, *model, **options).tokens_per_second

    assert speed("H100", kernels="off") == pytest.approx(124.9, rel=0.03)
    assert speed("H100", kernels="off", quantize="4bit") == pytest.approx(133, rel=0.03)
    assert speed("H100", kernels="off", graphs="off") == pytest.approx(40.4, rel=0.03)
    full, eight, four = (speed("3090", quantize=bits) for bits in ("none", "8bit", "4bit"))
    assert 35 <= full <= 62 and 1.3 * full <= eight < four and speed("3090", quantize="8bit", kernels="off") < full / 2
    assert speed("2x3090", MIXTURE) > 2 * full and speed("23GiB") is None


GEMMA_4 = {"model_type": "gemma4_text", "hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 12}


def estimate(folder, config):
    """The speed on a slow card, and the most that its bandwidth allows if a token reads all the layers' weights."""
    (folder / "config.json").write_text(json.dumps(config))
    found = plan("80GiB@300", str(folder), context=2048)
    return found.tokens_per_second, 300e9 / sum(part.weights for part in found.footprint.parts if part.role == "layer")


@pytest.mark.parametrize(
    "config",
    [
        GEMMA_4,
        GEMMA_4 | {"num_kv_shared_layers": 6},
        {"model_type": "ministral", "hidden_size": 8192, "head_dim": 128, "num_hidden_layers": 12},
        {"model_type": "mamba", "hidden_size": 12288, "num_hidden_layers": 12},
    ],
    ids=["sliding windows", "shared caches", "only windows", "recurrent"],
)
def test_a_model_with_no_family_is_no_quicker_than_the_bandwidth_allows(tmp_path, config):
    speed, most = estimate(tmp_path, config)
    assert most / 2 < speed < most


def test_only_the_chosen_experts_are_read_whatever_the_config_calls_their_number(tmp_path):
    experts = {"enable_moe_block": True, "num_experts": 64, "moe_intermediate_size": 1024}
    few, every = (estimate(tmp_path, GEMMA_4 | experts | {"top_k_experts": count})[0] for count in (2, 64))
    assert few > every


def test_the_command_gives_the_estimate_and_a_hint_for_a_cards_nominal_size():
    found = run_json("plan", "--model", QWEN_7B, "--cards", "3090,24GiB@360", here=True)
    assert [card["bandwidth"] for card in found["cards"]] == [936, 360] and found["tokens_per_second"]
    assert round(found["cards"][0]["free"] / GIB, 1) == 23.2 and "has about 23.2 GiB free" in str(found["notes"])
    assert "tokens a second for one user. That is an estimate" in run("plan", "--cards", "3090", here=True).stdout


def test_four_bits_reach_less_of_the_bandwidth_on_a_data_centre_card():
    def gain(card):
        return plan(card, "Qwen/Qwen2.5-VL-32B-Instruct-AWQ").tokens_per_second / imagined(card)[0].bandwidth

    assert gain("4090 48GB") > gain("3090") > gain("A800 80GB") > gain("H100")


def test_the_first_token_follows_the_video_the_cores_and_the_cards():
    def wait(cards, model=QWEN_7B, cores=8, seconds=240):
        planning = Planning(Host(64 * GIB, 64 * GIB, cores), seconds, quick=True)
        return planning.plan(Settings(model=model), imagined(cards))[1].first_token_seconds

    assert 6 <= wait("4x3090") <= 11 and 20 <= wait("4x3090", "Qwen/Qwen2-VL-72B-Instruct") <= 32
    assert wait("4x3090", seconds=10) < wait("4x3090", cores=64) < wait("4x3090") < wait("4x3090", cores=2)
    assert wait("4090", cores=64) < wait("3090", cores=64) > 2 * wait("4x3090", cores=64) and wait("23GiB") is None


def test_every_listed_model_and_card_is_within_the_physical_bounds():
    """No token is quicker than reading its weights, and no prompt than its products at the cards' peak."""
    planning, checked = Planning(Host(GIB, GIB, cores=1000), 240, quick=True), 0
    names = [f"{card.name} {card.gigabytes}GB" for card in CARDS]
    for model, name in [*zip(itertools.cycle(MODELS), names), *zip(MODELS, itertools.cycle(["H200"]))]:
        cards = imagined(f"4x{name}")
        if not cards[0].native_bfloat16 and "quantization_config" in MODELS[model]:
            model = QWEN_7B
        found = planning.plan(Settings(model=model), cards)[1]
        if not found.fits:
            continue
        layers = [part for part in found.footprint.parts if part.role == "layer"]
        used = found.footprint.active_parameters / found.footprint.parameters
        outside = sum(part.weights for part in found.footprint.parts if part.role != "layer") // 2
        decoding = sum(part.weights for part in layers if part.token.bytes) * (used / 2 if used < 1 else 1)
        assert 0.5 < found.tokens_per_second <= cards[0].bandwidth * 1e9 / decoding, (model, name)
        products = 2 * (found.footprint.active_parameters - outside) * sampled(found, 240)[1]
        assert products / (4 * cards[0].teraflops * 1e12) <= found.first_token_seconds < 600, (model, name)
        checked += 1
    assert checked > len(CARDS)
