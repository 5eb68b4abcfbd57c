"""Plans that keep experts in host memory."""

import pytest

import shardchat
from models.utils.units import GIB
from tests.support.program import refused, run_json

MIXTURE = "Qwen/Qwen3-VL-30B-A3B-Instruct"


def plan(cards, host="64GiB", model=MIXTURE, **options):
    return shardchat.plan(model, cards, host_memory=host, **options)


def test_only_what_the_cards_cannot_hold_goes_to_the_host():
    whole = plan("2x3090", quantize="4bit", offload="experts")
    assert whole == plan("2x3090", quantize="4bit") and whole.host is None
    small, smaller = (plan(cards, quantize="4bit", offload="experts") for cards in ("2x4060", "4060"))
    assert small.fits and smaller.fits and 8 * GIB < small.host.weights < smaller.host.weights < 17 * GIB
    assert small.host.weights + sum(card.weights for card in small.cards) == sum(card.weights for card in whole.cards)
    assert all(card.free - card.weights - card.kv_cache - card.working - card.reserve < GIB for card in small.cards)
    assert "cpu" not in small.device_map.values() and small.graphs and small.chunk > whole.chunk
    assert whole.tokens_per_second > small.tokens_per_second > smaller.tokens_per_second > 5


def test_the_least_quantization_that_fits_the_host_too_is_chosen():
    chosen = [plan("2x4060", host, offload="experts").quantize for host in ("64GiB", "32GiB", "16GiB")]
    assert chosen == ["none", "8bit", "4bit"]


def test_a_plan_that_does_not_fit_names_offloading_only_where_it_helps():
    unasked = plan("2x4060")
    assert not unasked.fits and unasked.host is None and "offload" in unasked.notes[0]
    assert "if the host had" in plan("2x4060", "4GiB").notes[0]
    assert not any("offload" in one.notes[0] for one in (plan("1GiB"), plan("4060", model="Qwen/Qwen3.8-27B")))


def test_a_host_that_is_short_refuses_the_plan(monkeypatch):
    flags = ["plan", "--model", MIXTURE, "--cards", "2x4060", "--offload", "experts"]
    assert "the host would need" in refused(*flags, "--host-memory", "4GiB", here=True)
    assert "Bad value for --host-memory" in refused(*flags, "--host-memory", "plenty", here=True)
    monkeypatch.setenv("SHARDCHAT_HOST_MEMORY", "100GiB")
    short, long = (run_json(*flags, "--video", length, here=True) for length in ("0:10", "10:00"))
    assert short["host"]["free"] == 100 * GIB and short["first_token_seconds"] < long["first_token_seconds"]


def test_a_model_without_experts_says_that_the_flag_does_nothing():
    assert any("has no experts" in note for note in plan("3090", model="Qwen/Qwen3.5-9B", offload="experts").notes)
    with pytest.raises(shardchat.Error, match="offloads experts"):
        plan("4x3090", offload="experts", backend="vllm")
