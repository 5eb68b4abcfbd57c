"""What to run: `plan --suggest`, `shardchat.suggest` and the button under What if."""

import json
import re

import pytest
from playwright.sync_api import expect

import shardchat
from models import suggestions
from tests.support.program import refused, run, run_json

CARDS = "2x24GiB,12GiB"
QWEN_32B, QWEN_2B, BLIP = "Qwen/Qwen2.5-VL-32B-Instruct", "Qwen/Qwen2-VL-2B-Instruct", "Salesforce/blip2-opt-2.7b"
SMOLVLM = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


@pytest.fixture
def short_list(monkeypatch):
    monkeypatch.setattr(suggestions, "MODELS", [QWEN_2B, BLIP, SMOLVLM])


@pytest.mark.slow
def test_the_32b_fits_two_large_cards_and_a_small_one_in_8_bit():
    found = shardchat.suggest(CARDS)
    [suggested] = [one for one in found if one.model == QWEN_32B]
    plan = shardchat.plan(QWEN_32B, CARDS)
    assert (suggested.quantize, suggested.context) == ("8bit", plan.context)
    assert set(suggested) == set(shardchat.Suggestion.__annotations__) and "72B" in found[0].model


def test_the_table_has_the_models_that_take_video_with_the_largest_first(short_list):
    table = run("--suggest", "plan", "--cards", "24GiB", here=True).stdout
    rows = [line.split() for line in table.splitlines() if "bfloat16" in line]
    assert [row[:3] for row in rows] == [[QWEN_2B, "bfloat16", "32,768"], [SMOLVLM, "bfloat16", "8,192"]]
    assert 400 <= int(rows[0][3]) <= 440, "four fifths of the context, at 128 tokens or a little less for two frames"


def test_a_model_that_the_planner_refuses_is_passed_over(short_list):
    found = run_json("plan", "--suggest", "--cards", "24GiB", "--context", 16_384, here=True)["suggestions"]
    assert [(one["model"], one["context"]) for one in found] == [(QWEN_2B, 16_384)]


def test_when_nothing_fits_it_says_what_the_smallest_needs(short_list):
    result = run("plan", "--suggest", "--cards", "600MiB", "--json", here=True)
    assert (result.returncode, json.loads(result.stdout)["suggestions"]) == (2, [])
    assert "No listed model fits. SmolVLM2" in result.stderr
    assert "for one model" in refused("plan", "--suggest", "--cards", "8GiB", "--placement", "manual", here=True)


@pytest.mark.slow
def test_the_page_suggests_models_and_draws_the_plan_of_the_one_chosen(short_list, serve, person):
    me = person(serve().url)
    me.page.get_by_role("tab", name="What if").click()
    me.fill("Free memory on each card", CARDS)
    me.button("What should I run? Suggest models").click()
    expect(me.page.locator("#suggested tbody tr")).to_have_count(2)
    me.button("SmolVLM2-256M-Video-Instruct").click()
    expect(me.page.get_by_label("Model to try")).to_have_value(re.compile(rf"{SMOLVLM}( \(on disk\))?$"))
    expect(me.page.locator("#what-if .summary")).to_contain_text("8,192 tokens")
    me.page.get_by_label("Free memory on each card").fill("lots")
    expect(me.page.locator("#suggested")).to_have_text("")
    me.button("What should I run? Suggest models").click()
    expect(me.page.locator("#suggested")).to_contain_text("is not a list of cards")
