"""What to run: `plan --suggest`, `shardchat.suggest` and the button under What if."""

import json
import re
import shlex

import pytest
from playwright.sync_api import expect

import shardchat
from tests.support.program import refused, run, run_json


def best_at(found, merit):
    [one] = [one for one in found if merit in one.best_at]
    return one


def test_four_3090s_get_three_answers_and_no_superseded_model():
    found = shardchat.suggest("4x3090")
    best, quick, long = (best_at(found, merit) for merit in ("quality", "speed", "length"))
    assert found[0] == best and (best.model, best.quantize) == ("Qwen/Qwen3.8-27B", "none")
    assert (quick.quantize, quick.longest_context) == ("8bit", 262_144) and 27 <= quick.tokens_per_second <= 30
    assert quick.tokens_per_second_with_drafts > quick.tokens_per_second > best.tokens_per_second
    assert long.context == 262_144 and long.frames > best.frames and long.first_token_seconds > best.first_token_seconds
    assert ("Qwen/Qwen3.6-27B", "8bit") in [(one.model, one.quantize) for one in found]
    assert not any("Qwen2" in one.model for one in found)
    assert set(best) == set(shardchat.Suggestion.__annotations__)


@pytest.mark.parametrize("machine", [["--cards", "4090"], ["--cards", "2x4060", "--host-memory", "64GiB"]])
def test_each_command_gives_the_plan_that_was_suggested(machine):
    found = run_json("plan", "--suggest", *machine, here=True)["suggestions"]
    for one in found:
        if one["draft"] == "auto":
            plan = run_json("plan", *shlex.split(one["command"])[1:], *machine, here=True)
            same = ("model", "quantize", "context", "tokens_per_second", "first_token_seconds")
            assert [plan[name] for name in same] == [one[name] for name in same]
            assert bool(plan["host"]) == (one["offload"] == "experts")
    [mixture] = [one for one in found if one["model"] == "Qwen/Qwen3-VL-30B-A3B-Instruct"]
    assert (mixture["offload"] == "experts") == ("--host-memory" in machine)


@pytest.mark.slow
def test_a_superseded_model_is_offered_only_if_nothing_newer_fits():
    offered = [{one.model for one in shardchat.suggest(f"{size}MiB", host_memory=0)} for size in range(3000, 4400, 200)]
    for models in offered:
        assert not (any("Qwen3" in name for name in models) and any("Qwen2" in name for name in models))
    assert any("Qwen/Qwen3-VL-2B-Instruct" in models for models in offered)


def test_the_terminal_gives_each_answer_its_command_and_names_tensor_parallel_where_it_pays():
    printed = run("--suggest", "plan", "--cards", "4x3090", "--gpus", "0,1,2,3", here=True).stdout
    assert "in 8bit: the best that is quick" in printed and "(262,144 fit)" in printed and "tensor parallel" in printed
    assert "shardchat --model Qwen/Qwen3.8-27B --quantize 8bit --gpus 0,1,2,3" in printed
    for cards in ("H100", "3090,3060"):
        assert "tensor parallel" not in run("plan", "--suggest", "--cards", cards, here=True).stdout


def test_the_settings_bind_every_suggestion():
    found = shardchat.suggest("24GiB", context=16_384, quantize="8bit", offload="none")
    assert {(one.context, one.quantize, one.offload, one.first_token_seconds) for one in found} == {
        (16_384, "8bit", "none", None)
    }


def test_when_nothing_fits_it_says_what_the_smallest_needs():
    result = run("plan", "--suggest", "--cards", "600MiB", "--json", here=True)
    assert (result.returncode, json.loads(result.stdout)["suggestions"]) == (2, [])
    assert "No listed model fits. SmolVLM2" in result.stderr
    assert "for one model" in refused("plan", "--suggest", "--cards", "8GiB", "--placement", "manual", here=True)


@pytest.mark.slow
def test_the_page_suggests_models_and_draws_the_plan_of_the_one_chosen(serve, person):
    me = person(serve().url)
    me.page.get_by_role("tab", name="What if").click()
    me.fill("Free memory on each card", "4060 4060")
    me.fill("Free host memory", "64GiB")
    me.button("What should I run? Suggest models").click()
    quick = me.page.locator("#suggested li", has_text="The best that is quick")
    expect(quick).to_contain_text("experts in host memory")
    quick.locator("[data-choose]").click()
    expect(me.page.get_by_label("Model to try")).to_have_value(re.compile("A3B"))
    expect(me.page.locator("#what-if .summary")).to_contain_text("4bit")
    expect(me.page.locator("#what-if")).to_contain_text(re.compile("the experts of .* Estimated first token", re.S))
    me.page.get_by_label("Free memory on each card").fill("lots")
    expect(me.page.locator("#suggested")).to_have_text("")
    me.button("What should I run? Suggest models").click()
    expect(me.page.locator("#suggested")).to_contain_text("is not a list of cards")
