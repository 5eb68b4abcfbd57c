"""What a server does when it is killed or stopped, when a client stalls, and when what was saved no longer holds."""

import json
import shlex
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from cli import flags
from cli import serve as serve_command
from models.conversation import Delta
from models.errors import UserError
from models.hardware.cards import imagined
from models.planning import make_plan
from models.results import Reply
from models.settings import Settings
from tests.support.program import asking, refused, run_json, until
from tests.support.scripted import MODEL, InProcess, Scripted
from tests.support.tab import Tab
from webapp.page import saved_settings
from webapp.page.plan_view import command_line


def test_what_was_shown_of_an_answer_outlasts_a_kill(serve, script, tmp_path):
    with Tab(server := serve()) as tab:
        tab.act("send", text="slowly")
        until(lambda: "and on" in tab.look()["writing"]["tail"])
        with InProcess(server.data, script):  # a second server leaves a running answer alone
            assert len(tab.exported()) == 1
        killed = shutil.copytree(server.data, tmp_path / "killed")
    for _ in range(2):
        with InProcess(killed, script) as again, Tab(again, conversation=tab.conversation) as tab:
            _, answer = tab.exported()
            assert answer["text"].startswith("You said: slowly and on") and "cut off" in answer["error"]
    assert not list(killed.glob("files/*/*"))


@pytest.mark.parametrize(
    ("saved", "dropped"),
    [
        ({"placement": "manual", "device_map": '{"lm_head": 7}'}, "--placement, --device-map."),
        ({"model": "gone"}, "--model."),
    ],
)
def test_only_the_saved_settings_that_fail_are_passed_over(serve, script, saved, dropped):
    script.unloadable["gone"] = UserError("It is gone.")
    kept = {"model": "Qwen/Qwen2-VL-7B-Instruct", "context": 4096, "gpus": "1,2", "system": "Be brief."}
    site, given = serve().state, Settings()
    with site.saved.history.change_settings(saved_settings.APPLIED) as stored:
        stored |= kept | saved
    wanted = saved_settings.at_start(site, given, {})
    serve_command._recover(site, site.manager.apply(wanted).exception(), wanted, given)
    assert site.manager.settings.model_dump(exclude_defaults=True) == {k: v for k, v in kept.items() if k not in saved}
    assert f"passed over: {dropped}" in site.start_notes[0]


def test_the_exported_command_overrides_what_was_saved():
    settings, saved = Settings(model=MODEL), {"placement": "single", "max_pixels": 5000, "revision": "old"}
    plan = make_plan(settings, imagined("2x24GiB"))[1]
    given = flags.given(flags.parse(shlex.split(command_line(plan, settings, saved))[1:]), Settings)
    again = Settings.parse(saved | given)
    planned_again = make_plan(again, imagined("2x24GiB"))[1]
    assert planned_again.summary().model_dump(exclude={"notes"}) == plan.summary().model_dump(exclude={"notes"})
    assert again.revision is again.max_pixels is None


def test_several_choices_finish_while_the_server_stops(serve, script):
    server = serve(max_batch=1)
    with ThreadPoolExecutor(2) as pool:
        answer = pool.submit(server.chat, asking("slowly"), n=3)
        until(lambda: script.requests)
        stopping = pool.submit(server.state.manager.admission.drain, 60)
        server.wait_for("stopping")
        assert server.http.post("/v1/chat/completions", json={"messages": [asking("Late")]}).status_code == 503
        script.finish.set()
        assert len(answer.result().choices) == 3 and stopping.result(30) is None


def test_a_client_that_never_reads_is_dropped(serve, monkeypatch):
    def flood(_, request, sink, cancelled):
        while not cancelled.wait(0.01):
            sink(Delta("x" * 200_000))
        return Reply(finish_reason="cancelled")

    monkeypatch.setattr(Scripted, "_answer", flood)
    server, body = serve(hang_timeout=0.5), json.dumps({"messages": [asking("Hi")], "stream": True})
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(
            f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        until(lambda: server.metric("shardchat_requests_total", outcome="cancelled"), 30)


def test_a_request_that_ends_in_an_error_counts_what_it_spent(serve, script):
    server = serve()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(server.chat, asking("slowly"))
        until(lambda: any(one.spent.completion_tokens > 3 for one in server.state.manager.admission.answers))
        server.state.manager.admission.drain(0)
    assert server.metric("shardchat_tokens_total", kind="completion") > 3


@pytest.mark.parametrize(
    ("name", "is_other"),
    [("any", False), ("qwen2-vl-2b-instruct", False), (MODEL, False), ("gpt-4o", True), ("llava", True), ("a/b", True)],
)
def test_a_note_says_when_another_model_was_named(serve, name, is_other):
    reply = serve().client.chat.completions.create(model=name, messages=[asking("Hi")])
    assert reply.notes == [f"'{name}' is not loaded, so the answer is by {MODEL}."] * is_other


def test_every_flag_has_its_variable(monkeypatch):
    values = {"JSON": "False", "FROM": "0:10", "ATTACH": "a.png 'b c.png'", "CROP": "1,2,3,4", "TO": "20"}
    for name, value in values.items():
        monkeypatch.setenv(f"SHARDCHAT_{name}", value)
    read = flags.parse(["ask", "Hi", "--to", "0"])
    assert (read.json, read.start, read.end, read.attach) == (False, "0:10", 0, ["a.png", "b c.png"])
    assert "SHARDCHAT_JSON" in refused("usage", env={"SHARDCHAT_JSON": "perhaps"}, here=True)
    assert "SHARDCHAT_FROM" in refused("ask", "Hi", env={"SHARDCHAT_FROM": "soon"}, here=True)
    assert flags.parse(["usage"]).json is False and run_json("usage", here=True) == {"rows": []}


@pytest.mark.parametrize("flag", ["--from", "--to", "--time-limit", "--max-upload", "--context", "--seed", "--pages"])
def test_a_number_of_400_digits_is_refused(flag, files):
    number = "9" * 400 + "GiB" * (flag == "--max-upload")
    assert flag in refused("ask", "Hi", "--attach", files["clip"], flag, number, here=True)


@pytest.mark.slow
def test_open_tabs_follow_new_defaults_and_keep_their_own(serve, script, person):
    operator, other = (person((server := serve()).url), person(server.url))
    other.set_generation("Most frames", 3)
    operator.set_generation("Most frames", 5)
    operator.set_generation("Longest answer", 77)
    operator.button("Make these the defaults for everyone").click()
    expect(other.page.get_by_label("Longest answer")).to_have_value("77")
    other.ask("Hi")
    assert (script.requests[-1].generation.max_new_tokens, script.requests[-1].generation.max_frames) == (77, 3)
    assert not server.state.manager.settings.is_given("seed")
