"""The settings panel in Chromium, on a scripted backend with three cards."""

import json
import shlex
import time
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from models.errors import UserError
from models.planning import make_plan
from models.settings import Settings
from tests.support.program import asking, run_json
from tests.support.scripted import CARDS, open_gate
from webapp.page import panel, saved_settings

QWEN_7B, QWEN_72B = "Qwen/Qwen2-VL-7B-Instruct", "Qwen/Qwen2-VL-72B-Instruct"


@pytest.mark.slow
def test_a_users_settings_are_their_own_until_an_operator_makes_them_the_defaults(serve, script, person, caplog):
    server = serve()
    me = person(server.url)
    me.set_generation("Longest answer", "2,000")
    me.page.get_by_label("System prompt").fill("Be brief.")
    me.page.get_by_role("tab", name="Model").click()
    me.page.get_by_label("GPU 0", exact=True).uncheck()
    me.button("Apply").click()
    expect(me.page.locator("#outcome")).to_have_text("Applied.")
    server.chat(asking("Hi"), max_tokens=None)
    assert script.requests[-1].generation == Settings().generation

    server.close()
    server = serve(port=server.port, gpus="0,1")
    me.visit(server.url)
    overridden = "--gpus '0,1' overrides '1,2', which was applied in the page."
    expect(me.page.locator("#settings")).to_contain_text(overridden)
    assert overridden in caplog.text
    me.ask("Hi")
    assert (script.requests[-1].generation.system, script.requests[-1].generation.max_new_tokens) == ("Be brief.", 2000)
    me.page.get_by_role("tab", name="Generation").click()
    expect(me.page.get_by_label("Longest answer")).to_have_value("2,000")
    me.page.get_by_role("tab", name="Model").click()
    me.choose("Placement", "Fewest cards")
    script.may_load.clear()
    me.button("Apply").click()
    expect(me.page.locator("#outcome")).to_contain_text("Loading the model")
    me.page.get_by_role("tab", name="Generation").click()
    me.button("Make these the defaults for everyone").click()
    expect(me.page.locator("#shared")).to_contain_text("Loading the model")
    script.may_load.set()
    expect(me.page.locator("#shared")).to_have_text("Applied.")
    assert server.state.manager.settings.placement == "fewest", "the second change does not undo the first"
    server.close()
    serve().chat(asking("Hi"), max_tokens=None)
    assert (script.requests[-1].generation.system, script.backends[-1].settings.gpus) == ("Be brief.", "0,1")


def test_the_model_tab_shows_what_is_true(serve, script, person, monkeypatch):
    script.may_load.clear()
    me = person(None)
    me.page.add_init_script(
        """window.previewed = false;
        new MutationObserver(() => window.previewed ||= Boolean(document.querySelector('#planned .card')))
            .observe(document, {childList: true, subtree: true})"""
    )
    me.visit(serve(wait=False).url)
    outcome, plan, apply = me.page.locator("#outcome"), me.page.locator("#plan"), me.button("Apply")
    expect(apply).to_be_enabled()
    script.may_load.set()
    expect(me.page.get_by_label("Model", exact=True).first).to_have_value("Qwen/Qwen2-VL-2B-Instruct")
    expect(me.page.locator("#more")).to_contain_text("Compare with")
    assert me.page.evaluate("window.previewed") is False, "opening the page previews no change"
    apply.click()
    expect(outcome).to_have_text("Applied.")
    assert len(script.backends) == 1, "with nothing changed, nothing is loaded"

    comparison, export = (me.page.locator("#more details", has_text=words) for words in ("Compare with", "Export the"))
    for fold in (comparison, export, comparison):
        fold.locator("summary").click()
    me.page.get_by_label("GPU 0", exact=True).uncheck()
    expect(outcome).to_have_text("")
    expect(plan.locator(".card b")).to_have_text(["GPU 1", "GPU 2"])
    expect(export).to_contain_text("--gpus 1,2")
    expect(me.button("Download the map")).to_be_visible()  # a fold stays as it was left
    expect(comparison.locator("p").first).to_be_hidden()

    me.page.get_by_text("Precision, attention and context").click()
    me.fill("Context, in tokens", "16,384")
    expect(plan).to_contain_text("16,384 tokens")
    with monkeypatch.context() as broken:
        broken.setattr(panel, "preview", lambda *_, **__: 1 / 0)
        apply.click()
        expect(outcome).to_contain_text("Something went wrong in the server (ZeroDivisionError)")
    apply.click()
    expect(outcome).to_have_text("Applied.")
    expect(plan).to_contain_text("In use")
    expect(plan.locator(".card b")).to_have_text(["GPU 1", "GPU 2"])
    assert script.backends[-1].settings.context == 16384


@pytest.mark.slow
def test_previews_run_one_at_a_time_so_that_an_older_one_is_never_drawn_last(serve, script, person, monkeypatch):
    running, most, draw = [], [], panel.Panel._more

    def slowly(*arguments, **keywords):
        running.append(arguments)
        most.append(len(running))
        time.sleep(1)
        running.pop()
        return draw(*arguments, **keywords)

    monkeypatch.setattr(panel.Panel, "_more", slowly)
    script.may_load.clear()
    me = person(serve(wait=False).url)
    expect(me.button("Apply")).to_be_enabled()
    script.may_load.set()  # the end of a load and the controls that it fills in each ask for a preview
    expect(me.page.get_by_label("Model", exact=True).first).to_have_value("Qwen/Qwen2-VL-2B-Instruct")
    me.page.get_by_label("GPU 0", exact=True).uncheck()
    me.wait_for_gradio()
    expect(me.page.locator("#more")).to_contain_text("--gpus 1,2")
    assert max(most) == 1


@pytest.mark.slow
def test_what_if_follows_its_inputs_and_no_export_shows_vllms_own_flags(serve, person):
    me = person(
        serve(backend="vllm", gpus="0,1", vllm_args="--api-key hush").url,
        permissions=["clipboard-read", "clipboard-write"],
    )
    me.page.get_by_text("Export the command line").click()
    for number, words in enumerate(("--backend vllm", "--tensor-parallel-size 2")):
        button = me.page.locator("#more [data-copy]").nth(number)
        button.click()
        expect(button).to_have_class("copied")
        assert words in me.page.evaluate("navigator.clipboard.readText()")
    expect(me.page.locator("#more")).to_contain_text("Add your own --vllm-args")
    assert "hush" not in me.page.content()

    result = me.page.locator("#what-if")
    me.page.get_by_role("tab", name="What if").click()
    expect(result).to_contain_text("It fits")
    command = shlex.split(result.locator("[data-copy]").first.get_attribute("data-copy"))
    device_map = json.loads(result.locator("[data-text]").get_attribute("data-text"))
    roomier = run_json("plan", *command[1:], "--cards", "2x80GiB", here=True)
    assert (roomier["model"], roomier["quantize"]) == (QWEN_7B, "8bit"), "what was chosen is spelt out"
    assert run_json("plan", *command[1:], "--cards", "2x8GiB", here=True)["device_map"] == device_map
    me.page.get_by_label("Model to try").press_sequentially("x")
    expect(result).to_have_text("")
    me.type_in("Model to try", QWEN_72B)
    expect(result).to_contain_text("It does not fit")
    me.type_in("Free memory on each card", "8x23.2GiB")
    expect(result.locator(".card").nth(7)).to_contain_text("GPU 7")
    expect(result).to_contain_text("3.8 GiB left with our plan, and 2.1 GiB with stock")


@pytest.mark.slow
def test_a_revision_and_a_base_model_do_not_stick_to_the_next_model(serve, script, person, monkeypatch):
    monkeypatch.setattr(panel, "preview", lambda *_, **__: make_plan(Settings(model=QWEN_7B), CARDS)[1])
    script.planned = False
    server = serve(model=QWEN_72B, revision="v1", gpus="cpu")
    me = person(server.url)
    revision, base = me.page.get_by_label("Revision"), me.page.get_by_label("Base model")
    expect(revision).to_have_value("v1")
    base.fill("some/base")
    me.button("Apply").click()
    expect(me.page.locator("#outcome")).to_have_text("Applied.")
    assert (server.state.manager.settings.revision, server.state.manager.settings.base_model) == ("v1", "some/base")
    started = saved_settings.at_start(server.state, Settings(model=QWEN_7B), ["model"])
    assert (started.revision, started.base_model) == (None, None)
    me.choose("Model", QWEN_7B)
    expect(base).to_have_value("")
    expect(revision).to_have_value("")
    revision.fill("v2")
    me.button("Apply").click()
    expect(me.page.locator("#outcome")).to_have_text("Applied.")
    assert (server.state.manager.settings.revision, server.state.manager.settings.base_model) == ("v2", None)


def retype(field, text):
    field.click()
    field.press("Control+a")
    field.press("Backspace")
    field.press_sequentially(text, delay=60)


@pytest.mark.slow
def test_a_model_is_taken_as_typed_and_its_preview_and_its_failure_name_it(serve, script, person, monkeypatch):
    may_plan = open_gate()

    def plan_as_7b(settings, cards, *_, **__):
        may_plan.wait(30)
        return replace(make_plan(settings.replace(model=QWEN_7B), cards)[1], model=settings.model)

    monkeypatch.setattr(panel, "preview", plan_as_7b)
    script.unloadable["Qwen/Qwen2-VL-7B"] = UserError("It has no weights.")
    me = person(serve().url)
    model, preview = me.page.get_by_label("Model", exact=True).first, me.page.locator("#planned")
    expect(me.button("Apply")).to_be_enabled()
    retype(model, "Qwen2-VL-7")
    for key in ("ArrowDown", "Enter"):
        model.press(key)
    expect(preview.locator(".model")).to_have_text("Qwen2-VL-7B-Instruct")
    may_plan.clear()
    retype(model, "Qwen/Qwen2-VL-7B")
    model.press("Enter")
    expect(preview).to_have_text("Planning")
    may_plan.set()
    expect(preview.locator(".model")).to_have_text("Qwen2-VL-7B")

    script.may_load.clear()
    me.button("Apply").click()
    expect(me.page.locator("#outcome")).to_contain_text("Loading")
    me.page.reload()
    expect(me.page.locator("#outcome")).to_contain_text("Loading")
    script.may_load.set()
    for _ in range(2):
        expect(me.page.locator("#outcome")).to_contain_text("Qwen/Qwen2-VL-7B was not applied. It has no weights.")
        me.page.reload()
    me.button("Apply").click()
    expect(me.page.locator("#outcome")).to_have_text("Applied.")


@pytest.mark.slow
def test_a_refused_preview_leaves_the_running_plan_on_show(serve, person):
    me = person(serve().url)
    me.choose("Placement", "Single card")
    me.choose("Model", QWEN_72B)
    expect(me.page.locator("#planned")).to_contain_text("It does not fit")
    expect(me.page.locator("#in-use .model")).to_have_text("Qwen2-VL-2B-Instruct")


@pytest.mark.slow
def test_a_refused_setting_says_why_and_goes_back_to_what_is_used(serve, script, person):
    me = person(serve(lock_settings=True, max_new_tokens=256, temperature=0.5, top_p=0.9).url)
    me.page.get_by_role("tab", name="Generation").click()
    longest = me.page.get_by_label("Longest answer")
    temperature, top_p = (me.page.locator(f"#own-{name} input[type=number]") for name in ("temperature", "top_p"))
    retype(longest, "5000")
    expect(me.alert).to_contain_text("limits “Longest answer” to 256")
    retype(temperature, "5")
    expect(me.page.locator("#own-temperature .problem")).to_contain_text("“Temperature”")
    retype(top_p, "")
    me.box.click()
    for field, value in ((longest, "256"), (temperature, "0.5"), (top_p, "1")):
        expect(field).to_have_value(value)
    me.ask("Hi")
    used = script.requests[-1].generation
    assert (used.max_new_tokens, used.temperature, used.top_p) == (256, 0.5, 1)
    me.button("Reset to the defaults").click()
    expect(top_p).to_have_value("0.9")
    expect(me.alert).to_have_count(0)


@pytest.mark.slow
def test_an_operator_can_empty_a_default(serve, person):
    me = person((server := serve(max_new_tokens=77)).url)
    me.page.get_by_role("tab", name="Generation").click()
    retype(me.page.get_by_label("Longest answer"), "")
    me.button("Make these the defaults for everyone").click()
    expect(me.page.locator("#shared")).to_have_text("Applied.")
    assert not server.state.manager.settings.is_given("max_new_tokens")


@pytest.mark.slow
def test_neither_what_if_nor_a_visitor_gets_the_servers_folders(serve, person, tmp_path):
    (folder := tmp_path / "private-models").mkdir()
    server = serve(model_dir=folder)
    visitor = person(server.url, extra_http_headers={"x-forwarded-for": "192.0.2.7"})
    expect(visitor.page.locator("#more")).to_contain_text("Compare with")
    for one in (visitor, person(server.url)):
        one.page.get_by_role("tab", name="What if").click()
        expect(one.page.locator("#what-if")).to_contain_text("shardchat --model")
        assert folder.name not in one.page.locator("#what-if").inner_html()
    assert folder.name not in visitor.page.content()
