"""Accounts, keys, sessions, usage, the operator's view and the log, through the commands and HTTP."""

import contextlib
import logging
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from playwright.sync_api import expect

from cli import flags
from models.settings import Serving
from tests.support.people import ANN, BOB, complete, sign_in, status, titles
from tests.support.program import APP, refused, run_json, until
from tests.support.tab import Tab
from webapp.auth import passwords
from webapp.http import logs


def test_accounts_keys_and_sessions_take_effect_at_once(serve, admin):
    server = serve()
    assert status(server) == 200
    admin("users", "add", "ann", password=ANN[1])
    [key] = admin("keys", "add", "ann").stdout.splitlines()
    assert [status(server, one) for one in (None, ANN, ("ann", "x"), key, key[:-1] + "z")] == [401, 200, 401, 200, 401]
    stored = server.data / "people.db"
    assert stored.stat().st_mode & 0o077 == 0
    assert not any(secret.encode() in stored.read_bytes() for secret in (ANN[1], key))

    ended, by_password, by_key = sign_in(server, *ANN), sign_in(server, *ANN), sign_in(server, "", key)
    server.http.post("/page/sign-out", headers=ended)
    server.http.cookies.clear()
    assert [status(server, ANN, **ended), status(server, **by_password), status(server, **by_key)] == [401, 200, 200]
    admin("users", "passwd", "ann", password="new")
    assert [status(server, ANN), status(server, **by_password), status(server, ("ann", "new"))] == [401, 401, 200]
    admin("keys", "revoke", "ann")
    assert [status(server, key), status(server, **by_key)] == [401, 401]

    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(complete, server, ("ann", "new"), "silently")
        until(lambda: server.state.manager.requests)
        assert "stays closed" in admin("users", "remove", "ann").stderr
        assert "account has been removed" in answer.result().text
    assert [status(server), status(server, ("ann", "new"))] == [401, 401]
    admin("users", "open")
    assert status(server) == 200


def test_only_the_first_account_of_a_name_gets_what_the_auth_user_had(serve, admin, files):
    server = serve(auth=["ann:flag"], api_key=["one", "two"])
    with Tab(server) as tab:
        tab.http.auth = ("ann", "flag")
        [path] = tab.http.post("/gradio_api/upload", files={"files": ("a.png", files["photo"].read_bytes())}).json()
        tab.ask("A secret", files=[{"path": path, "name": "a.png"}])
    assert "--auth user" in admin("users", "add", "ann", password=ANN[1]).stderr
    assert "A secret" in titles(server, ANN) and [status(server, key) for key in ("one", "two")] == [200, 200]
    admin("users", "remove", "ann")
    admin("users", "add", "ann", password="again")
    assert "A secret" not in titles(server, ("ann", "again")) and "A secret" in titles(server, ("ann", "flag"))
    admin("users", "remove", "ann", "--purge")
    assert b"A secret" not in (server.data / "shardchat.db").read_bytes()
    assert not list((server.data / "files").iterdir())


def test_an_operator_sees_cancels_and_counts_requests_but_no_text(serve, admin, script, caplog):
    caplog.set_level(logging.DEBUG, "shardchat")
    admin("users", "add", "ann", password=ANN[1])
    server = serve(operator=["ann"], auth=[":".join(BOB)], max_batch=1, max_queue=1)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(complete, server, BOB, "slowly my secret", headers={"x-shardchat-bulk": "1"})
        until(lambda: script.requests)
        second = pool.submit(complete, server, BOB, "slowly my secret")
        until(lambda: sum(one.has_begun for one in server.state.manager.admission.answers) == 2)
        seen = server.http.post("/page/activity", auth=ANN)
        rows = seen.json()["requests"]
        assert [row["cells"][:2] for row in rows] == [["bob", "Scan or batch"], ["bob", "Question"]]
        for route in ("activity", f"cancel/{rows[0]['id']}"):
            assert server.http.post(f"/page/{route}", auth=BOB).status_code == 403
        for row in rows:
            server.http.post(f"/page/cancel/{row['id']}", auth=ANN)
    assert first.result().status_code == 400 and second.result().json()["notes"] == [
        "An operator cancelled this request."
    ]
    assert second.result().headers["x-request-id"] == rows[1]["id"]
    assert f"user=bob request_id={rows[1]['id']}" in caplog.text and "Loaded" in caplog.text
    assert not any(secret in caplog.text + seen.text for secret in ("my secret", ANN[1], BOB[1]))

    with contextlib.closing(sqlite3.connect(server.data / "people.db", isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        counted = complete(server, ANN, "Hi").json()["usage"]
    until(lambda: "ann" in server.http.post("/page/activity", auth=ANN).json()["usage"])
    ann, bob = admin("usage", how=run_json)["rows"]
    assert (ann["requests"], ann["completion_tokens"], bob["requests"]) == (1, counted["completion_tokens"], 2)
    assert ann["day"] == time.strftime("%Y-%m-%d") and bob["seconds"] > 0 and "bob" in admin("usage").stdout


def test_guessing_is_slowed_and_logged_without_holding_up_the_user(serve, monkeypatch, caplog):
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)

    monkeypatch.setattr(passwords, "asyncio", mock.Mock(wraps=passwords.asyncio, sleep=sleep))
    server, own = serve(auth=[":".join(ANN)]), {"cookie": f"shardchat_browser={'a' * 32}"}
    assert status(server, ANN, **own) == 200
    for number in range(12):
        assert status(server, ("ann", f"guess{number}"), **{"x-forwarded-for": f"192.0.2.{number}"}) == 401
    assert 1 < max(pauses) <= passwords.LONGEST_PAUSE
    pauses.clear()
    assert (status(server, ANN, **own), pauses) == (200, [])
    assert (status(server, ANN), len(pauses)) == (200, 1)
    status(server, ("eve\nlogin ok user=ann", "guess"))
    lines = [logs.OneLine().format(record) for record in caplog.records if "login failed" in record.message]
    assert len(lines) == 13 and 'user="eve\\nlogin ok user=ann" request_id=' in lines[-1] and "guess" not in str(lines)


def test_mistakes_are_short_messages(admin, tmp_path):
    assert "no account 'ann'" in admin("keys", "add", "ann", how=refused)
    assert "password is empty" in admin("users", "add", "ann", how=refused)
    assert "A name is" in admin("users", "add", "a:b", password="x", how=refused)
    assert admin("usage", how=run_json) == {"rows": []} and not (tmp_path / "data").exists()
    admin("users", "add", "ann", password="x")
    assert "exists already" in admin("users", "add", "ann", password="x", how=refused)
    with contextlib.closing(sqlite3.connect(tmp_path / "data/people.db")) as db:
        db.execute("PRAGMA user_version = 9")
    assert "newer ShardChat" in admin("users", "list", how=refused)


def test_api_keys_add_up_and_the_variable_is_one_key(monkeypatch):
    monkeypatch.setenv("SHARDCHAT_API_KEY", "two words")
    for words, keys in (([], ("two words",)), (["--api-key", "A", "--api-key", "B"], ("A", "B"))):
        assert Serving.parse(flags.given(flags.parse(words), Serving)).api_key == keys


@pytest.mark.slow
def test_the_commands_import_neither_torch_nor_gradio(tmp_path):
    command = [sys.executable, "-X", "importtime", APP[1], "users", "add", "--data-dir", tmp_path, "ann"]
    result = subprocess.run(command, input="password", capture_output=True, text=True, check=True)
    assert not {"torch", "gradio"} & {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


@pytest.mark.slow
def test_signing_out_and_in_and_cancelling_in_the_page(serve, admin, person):
    admin("users", "add", "ann", password=ANN[1])
    admin("users", "add", "bob", password="plain")
    server = serve(operator=["ann"])
    one = person(server.url, http_credentials={"username": "bob", "password": "plain"})
    expect(one.page.get_by_text("Signed in as bob")).to_be_visible()
    expect(one.button("Queue and usage")).to_have_count(0)
    one.send("slowly")
    expect(one.live).to_contain_text("and on")
    one.box.fill("A draft")
    one.button("Sign out").click()
    one.page.get_by_label("User name").fill("ann")
    one.page.get_by_label("Password").fill("wrong")
    one.button("Sign in").click()
    expect(one.alert).to_contain_text("wrong")
    one.page.get_by_label("User name").fill("ann")
    one.page.get_by_label("Password").fill(ANN[1])
    one.button("Sign in").click()
    expect(one.page.get_by_text("Signed in as ann")).to_be_visible()
    expect(one.box).to_have_value("")
    one.button("Queue and usage").click()
    one.page.locator("#activity tr", has_text="bob").get_by_role("button", name="Cancel").click()
    expect(one.page.locator("#activity .usage")).to_contain_text("bob")
    expect(one.page.locator("#activity")).to_contain_text("Nothing is running")
    one.requests[:] = [url.replace("//signed-out@", "//") for url in one.requests]  # which replaces the password
