"""Several models on one server: how they are named, how they share the cards, and the page."""

import contextlib
import re
import sqlite3
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from playwright.sync_api import expect

import shardchat
from models.config import read_config
from models.errors import UserError
from models.placement import sharing
from models.serving import residency
from models.settings import Serving, Settings
from tests.simulator import Rig
from tests.support import clips, scripted
from tests.support.program import EXACT, Server, asking, part, run_json, until
from tests.support.released import DATA
from tests.support.scripted import MODEL
from tests.support.tab import Tab
from webapp.auth import usage
from webapp.auth.database import Database

BLIP, LARGE, OTHER_LARGE = "Salesforce/blip2-opt-2.7b", "Qwen/Qwen2-VL-7B-Instruct", "Qwen/Qwen2.5-VL-7B-Instruct"


@pytest.fixture
def several(serve, monkeypatch):
    monkeypatch.setattr(residency, "fetch_model", lambda *_: None)
    monkeypatch.setattr(residency, "SETTLING_SECONDS", 0)
    monkeypatch.setattr(sharing, "LINGER_SECONDS", 0.3)
    monkeypatch.setattr(residency.Residency, "cards", lambda _, settings: scripted.cards_of(settings))
    return lambda *extras, **flags: serve(extra_model=extras or (BLIP,), **{"model": MODEL, **flags})


def ask(server, model, text="Hi", **more):
    return server.client.chat.completions.create(model=model, messages=[asking(text)], **more)


def states(server):
    return {one["model"]: one["state"] for one in server.http.get("/health").json()["models"]}


def test_a_request_names_a_model_by_its_id_or_its_last_part(several, script, tmp_path):
    (tmp_path / "models/mine").mkdir(parents=True)
    (tmp_path / "models/mine/config.json").write_text("{}")
    server = several(model_dir=tmp_path / "models")
    assert [one.id for one in server.client.models.list()] == [MODEL, BLIP]
    assert states(server) == {MODEL: "ready", BLIP: "unloaded"}
    names = {BLIP: BLIP, "BLIP2-opt-2.7b": BLIP, "Qwen2-VL-2B-Instruct": MODEL, "any": MODEL, "gpt-4o": MODEL}
    for name, expected in names.items():
        reply = ask(server, name)
        assert reply.model == reply.run["model"] == server.client.models.retrieve(name).id == expected
    assert server.client.responses.create(model=BLIP, input="Hi").model == BLIP
    for name in (LARGE, "qwen2-vl-7b-instruct", "mine"):
        with pytest.raises(openai.NotFoundError, match=re.escape(BLIP)) as refusal:
            ask(server, name)
        assert refusal.value.code == "model_not_found"
    assert [backend.settings.gpus for backend in script.backends] == ["0", "1"]
    assert ask(server, BLIP).system_fingerprint != ask(server, MODEL).system_fingerprint
    assert server.metric("shardchat_model_requests_total", model=BLIP) == 4
    until(lambda: {row.model: row.requests for row in usage.rows(server.state.usage.database)} == {BLIP: 4, MODEL: 4})
    for name, expected in ((None, MODEL), ("blip2-opt-2.7b", BLIP)):
        with shardchat.connect(server.url, **({"model": name} if name else {})) as peer:
            assert peer.ask("Hi").run.model == expected


def test_two_models_with_the_same_last_part_need_their_whole_ids(several):
    with pytest.raises(openai.BadRequestError, match="could be any of a/step-9"):
        ask(several("a/step-9", "b/step-9"), "step-9")


def test_models_that_do_not_fit_together_take_turns_at_full_precision(several, script, monkeypatch):
    monkeypatch.setattr(sharing, "SHORTEST_TURN", 0.2)
    server = several(OTHER_LARGE, model=LARGE, gpus="0")
    with ThreadPoolExecutor(2) as pool:
        running = pool.submit(ask, server, LARGE, "slowly")
        until(lambda: script.requests)
        waiting = pool.submit(ask, server, OTHER_LARGE)
        until(lambda: states(server)[LARGE] == "switching")
        assert not script.backends[0].closed and len(script.backends) == 1
        script.finish.set()
        assert running.result().choices[0].finish_reason == "stop" and waiting.result().model == OTHER_LARGE
    assert states(server) == {LARGE: "unloaded", OTHER_LARGE: "ready"} and server.health()["state"] == "ready"
    assert ask(server, "any").model == LARGE
    assert [(one.plan.quantize, one.closed) for one in script.backends] == [("none", True)] * 2 + [("none", False)]


def test_a_model_that_nobody_waits_for_any_more_unloads_no_other(several, script):
    server = several(OTHER_LARGE, model=LARGE, gpus="0")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ask, server, LARGE, "slowly")
        until(lambda: script.requests)
        with pytest.raises(openai.APITimeoutError):
            ask(server, OTHER_LARGE, timeout=1.5)
        until(lambda: states(server) == {LARGE: "ready", OTHER_LARGE: "unloaded"})
        script.finish.set()


def test_a_newcomer_on_a_shared_card_limits_the_caches_of_both(several, script):
    ask(several(gpus="0"), BLIP)
    first, second = script.backends
    assert first.allowance[0] >= first.plan.shares[0].planned and second.allowance[0] >= second.plan.shares[0].planned
    assert first.allowance[0] + second.allowance[0] <= scripted.CARDS[0].free and not first.closed


def test_one_models_failure_or_full_queue_costs_the_other_nothing(several, script):
    script.unloadable[BLIP] = UserError("It is damaged.")
    server = several(BLIP, "Qwen/Qwen2-VL-72B-Instruct", quantize="none", max_batch=1, max_queue=0)
    for name, cause in ((BLIP, "It is damaged"), ("Qwen2-VL-72B-Instruct", "needs")):
        with pytest.raises(openai.InternalServerError, match=cause):
            ask(server, name)
    assert not script.backends[0].closed and server.health()["state"] == "ready"
    del script.unloadable[BLIP]
    threading.Thread(target=ask, args=(server, BLIP, "slowly"), daemon=True).start()
    until(lambda: script.requests)
    with pytest.raises(openai.RateLimitError):
        ask(server, BLIP)
    assert ask(server, MODEL).choices[0].message.content == "You said: Hi"
    script.finish.set()


def test_a_model_has_its_own_flags_in_the_config(several, script, tmp_path):
    tables = f'[[extra-model]]\nmodel = "{BLIP}"\ngpus = [2]\ntemperature = 0.5\n[[extra-model]]\nmodel = "{LARGE}"'
    (path := tmp_path / "flags.toml").write_text(f'gpus = "0,1"\ncontext = 8192\nrevision = "v1"\n{tables}')
    values = read_config(path)
    extras = Serving.parse({"extra_model": values.pop("extra_model")}).extra_model
    assert extras[1].settings(Settings.parse(values)).model_dump(exclude_unset=True).keys() == {
        "model",
        "gpus",
        "context",
    }
    server = several(*extras, gpus="0,1", context=8192)
    assert (ask(server, BLIP).run["temperature"], ask(server, BLIP, temperature=0).run["temperature"]) == (0.5, 0)
    assert (script.backends[-1].settings.gpus, script.backends[-1].plan.shape.context) == ("2", 2048)
    for text, cause in (("[[extra-model]]\ngpus = 1", "needs a key 'model'"), ("[extra-model]\nport = 1", "'port'")):
        path.write_text(text)
        with pytest.raises(UserError, match=cause):
            read_config(path)


@pytest.mark.parametrize(
    ("archive", "name"), [("format2/backup.tar.gz", "people.db"), ("format3.tar.xz", "data/people.db")]
)
def test_the_people_of_a_release_are_read_and_then_upgraded(tmp_path, archive, name):
    def tables():
        with contextlib.closing(sqlite3.connect(database.path)) as db:
            names = ("accounts", "keys", "sessions", "flags", "usage")
            return {table: db.execute(f"SELECT * FROM {table}").fetchall() for table in names}

    with tarfile.open(DATA / archive) as tar:
        tar.extract(name, tmp_path, filter="data")
    database = Database((tmp_path / name).parent)
    released = tables()
    old, read = [usage.DailyUsage(*row[:-1], round(row[-1], 6)) for row in released["usage"]], usage.rows(database)
    assert len(read) == len(old) > 0 and all(row in read for row in old)
    added = (*released["usage"][0], "new")
    with database.transaction() as db:
        db.execute(usage.ADD, added)
    assert tables() == released | {"usage": [*((*row, "") for row in released["usage"]), added]}


def test_a_conversation_keeps_its_model_and_says_when_that_is_gone(several, script, files):
    server, choice = several(), {"model": BLIP, "compared": None}
    with Tab(server) as tab:
        assert "takes one picture" in tab.post("box", files=[tab.upload(files["clip"])], choice=choice).json()["chips"]
        assert not tab.post("box", files=[tab.upload(files["photo"])], choice=choice).json()["chips"]
        assert BLIP in str(tab.ask("Hi", choice=choice)) and tab.look()["choice"] == choice
        server.state.models.offer([])
        assert "is not on offer" in tab.post("act", kind="send", text="More", choice=choice).json()["problem"]
        assert "no longer on offer" in tab.post("look", choice=choice).json()["parts"]["models"]
    until(lambda: script.backends[1].closed and len(server.state.models.managers) == 1)


@pytest.mark.slow
def test_two_versions_are_written_side_by_side(several, script, person):
    server = several()
    page = (one := person(server.url)).page
    one.ask("First")
    page.get_by_label("Retry with…").select_option(label="blip2-opt-2.7b")
    expect(page.locator(".side-by-side .by b")).to_have_text(["Qwen2-VL-2B-Instruct", "blip2-opt-2.7b"])
    one.button("Go on from this one").click()
    expect(page.locator(".side-by-side > [aria-current=true] b")).to_have_text("Qwen2-VL-2B-Instruct")
    one.button("Show one version").click()
    expect(page.locator(".side-by-side")).to_have_count(0)
    page.get_by_label("Compare with…").select_option(label="blip2-opt-2.7b")
    one.send("slowly")
    expect(page.locator("#live .answer")).to_have_text([re.compile("and on")] * 2)
    expect(page.locator("#live .by")).to_have_text([re.compile("tokens/s")] * 2)
    page.reload()
    expect(page.locator("#live .answer")).to_have_count(2)
    expect(page.get_by_label("Compare with…")).to_have_value(BLIP)
    page.locator("#box [data-event=stop]").click()
    expect(page.locator(".side-by-side > section")).to_have_count(2)
    expect(page.locator(".side-by-side > [aria-current=true] b")).to_have_text("Qwen2-VL-2B-Instruct")
    page.get_by_label("This conversation's model").select_option(BLIP)
    one.ask("Last")
    expect(one.answers.last.locator(".by")).to_have_text("blip2-opt-2.7b")
    expect(page.locator(".together .card")).to_have_count(2)


@pytest.mark.slow
def test_an_operator_adds_a_model_which_outlasts_a_restart(several, serve, person):
    page = (one := person(serve(model=MODEL).url)).page
    page.get_by_role("button", name="More models on offer").click()
    page.get_by_label("Extra models").press_sequentially(BLIP)
    page.keyboard.press("Enter")
    page.keyboard.press("Escape")
    page.get_by_label("Extra models").blur()
    one.button("Offer these").click()
    expect(page.get_by_label("This conversation's model").locator("option")).to_have_count(2)
    assert [offer.key for offer in serve(model=MODEL).state.models.offers] == ["", BLIP]


@pytest.mark.slow
@pytest.mark.parametrize("room", ["apart", "together", "in turns"])
def test_real_models_answer_as_they_do_alone(room, checkpoint, tmp_path):
    folders, flags = [checkpoint("qwen2-2"), checkpoint("blip2")], [*EXACT, "--context", 2048, "--max-new-tokens", 6]
    photo = clips.photo(tmp_path / "photo.png")
    alone = [
        run_json("ask", "What?", "--attach", photo, "--model", one, *EXACT, "--max-new-tokens", 6) for one in folders
    ]
    plans = [run_json("plan", "--model", folders[0], *flags, "--cards", "24GiB", here=True)]
    plans.append(run_json("plan", "--model", folders[1], *EXACT, "--cards", "24GiB", here=True))
    needs = [sum(plan["cards"][0][name] for name in ("weights", "kv_cache", "working", "reserve")) for plan in plans]
    free = {"apart": None, "together": f"{int(1.1 * sum(needs))}B", "in turns": f"{int(max(needs) + min(needs) / 4)}B"}
    cards = Rig(
        tmp_path / "rig", "2x24GiB" if room == "apart" else "24GiB", **({"free": free[room]} if free[room] else {})
    )
    with Server(tmp_path, "--model", folders[0], "--extra-model", folders[1], *flags, env=cards.env) as server:
        for number in (1, 0, 1):
            messages = [asking("What?", part(photo))]
            reply = server.client.chat.completions.create(model=folders[number].name, messages=messages)
            assert (reply.choices[0].message.content, reply.run["quantize"]) == (alone[number]["text"], "none")
        assert server.metric("shardchat_model_loads_total") == (4 if room == "in turns" else 2)
        if room == "apart":
            until(lambda: server.metric("shardchat_model_gpu_memory_bytes", model=reply.model, gpu="1"))
            assert not server.metric("shardchat_model_gpu_memory_bytes", model=reply.model, gpu="0")
            server.children("models.engine.worker")[-1].kill()
            assert server.text(asking("Hi")) and server.health()["restarts"] == 0
