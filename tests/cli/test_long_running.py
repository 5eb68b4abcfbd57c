"""Left running: a file of flags, stopping, reloads into less memory, backups, old conversations and a full disk."""

import contextlib
import json
import os
import shutil
import signal
import sqlite3
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest

from cli import backup, flags, terminal
from models.hardware.cards import imagined
from models.settings import Serving, Settings
from tests.support import scripted
from tests.support.program import ROOT, Server, asking, part, refused, run_json, until
from tests.support.scripted import InProcess
from tests.support.tab import Tab, picked
from webapp.chat.chats import Chats
from webapp.http import bodies
from webapp.page import gradio_internals


def configured(*words):
    arguments = flags.parse([*map(str, words)])
    return arguments, *(options.parse(flags.given(arguments, options)) for options in (Settings, Serving))


def test_variables_override_the_file_and_flags_override_both(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    (file := tmp_path / "shardchat.toml").write_text(
        """model = "mine"\r\ndata-dir = "data"\nmedia_dir = ["a", "/b"]\nauth = "ann:x"\noperator = ["ann"]
        gpus = [0, 2]\nmax-frames = 1\ntop_k = 1\nseed = 1\nshare = true\nfrom = "1:30"\njson = true\ncards = "8GiB"
        """,
        encoding="utf-8-sig",
    )
    monkeypatch.setenv("SHARDCHAT_TOP_K", "2")
    monkeypatch.setenv("SHARDCHAT_SEED", "2")
    arguments, settings, serving = configured("--config", file, "ask", "Why?", "--seed", 3)
    assert (settings.max_frames, settings.top_k, settings.seed, settings.gpus) == (1, 2, 3, "0,2")
    assert (settings.model, serving.data_dir) == (str(tmp_path / "mine"), tmp_path / "data")
    assert [*map(str, serving.media_dir)] == [str(tmp_path / "a"), "/b"]
    assert (serving.auth, serving.share, arguments.start, arguments.json) == (("ann:x",), True, "1:30", True)
    assert configured("plan", "--config", file)[0].cards == "8GiB"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("max-frame = 1", "'max-frame'. Is it 'max_frames'?"),
        ("top-k = 1\ntop_k = 2", "--top-k twice"),
        ("[server]\nport = 1", "[server]"),
        ("port = ", "line 1"),
        ("port = true", "--port takes one number"),
        ("temperature = 9", "--temperature"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_names_the_cause(text, said, tmp_path):
    if text:
        (tmp_path / "my.toml").write_text(text + "\n")
    message = refused("plan", "--config", tmp_path / "my.toml", here=True)
    assert said in message and "my.toml" in message


def test_no_variable_lets_a_checkpoints_code_run(tmp_path):
    (file := tmp_path / "my.toml").write_text("trust-remote-code = true")
    assert configured("--config", file)[1].trust_remote_code
    assert "--trust-remote-code" in refused("plan", env={"SHARDCHAT_CONFIG": str(file)}, here=True)


def test_a_reload_into_less_memory_is_said_and_idling_is_no_failure(serve, script, monkeypatch, caplog):
    server = serve(model="Qwen/Qwen2-VL-7B-Instruct", gpus="0", idle_unload=0.002, wait=False)
    server.wait_for("unloaded")
    assert [server.http.get(route).status_code for route in ("/health", "/ready")] == [503, 200]
    monkeypatch.setattr(scripted, "CARDS", imagined("11GiB"))
    notes = server.chat(asking("Hi")).notes
    assert "now runs in 8bit, and not in bfloat16" in notes[0] and "and not 32,768" in notes[1]
    assert notes[0] in caplog.text
    script.unloadable[server.state.manager.model] = RuntimeError("no memory")
    server.wait_for("unloaded")
    with pytest.raises(openai.InternalServerError):
        server.chat(asking("Hi"))
    assert server.http.get("/ready").status_code == 503


def test_stopping_lets_answers_finish_for_a_bounded_time(serve, script):
    server = serve(api_key="key")
    assert server.http.get("/ready").json() == {"state": "ready"}
    manager, ask = server.state.manager, server.openai("key").chat.completions.create
    with ThreadPoolExecutor() as pool:
        running = pool.submit(ask, model="any", messages=[asking("slowly")])
        until(lambda: script.requests)
        stopping = pool.submit(manager.admission.drain, 60)
        until(lambda: server.http.get("/ready").status_code == 503)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            ask(model="any", messages=[asking("Hi")])
        script.finish.set()
        assert running.result().choices[0].message.content.startswith("You said: slowly")
        stopping.result(30)
        script.finish.clear()
        manager.admission.draining = False
        running = pool.submit(ask, model="any", messages=[asking("slowly")])
        until(lambda: len(script.requests) == 2)
        manager.admission.drain(0.05)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            running.result()


@pytest.mark.slow
def test_sigterm_to_the_whole_group_lets_the_worker_finish(checkpoint, tmp_path):
    model = ["--model", checkpoint("text-llama"), "--gpus", "cpu", "--stop-timeout", 200]
    program = ["setsid", sys.executable, ROOT / "app.py"]
    with Server(tmp_path, *model, program=program) as server, Tab(server) as tab, ThreadPoolExecutor() as pool:
        (worker := server.worker()).suspend()  # so that the answers are still open when the signal comes
        running = pool.submit(server.chat, asking("Why?"))
        tab.act("send", text="Why?")
        until(lambda: server.health()["requests"] == 2)
        os.killpg(server.process.pid, signal.SIGTERM)
        server.wait_for("stopping")
        worker.resume()
        assert running.result().usage.completion_tokens and server.process.wait(60) == 0
    assert "Traceback" not in server.log and not worker.is_running()
    with contextlib.closing(sqlite3.connect(server.data / "shardchat.db")) as db:
        [(entries,)] = db.execute("SELECT entries FROM conversations")
    assert '"completion_tokens"' in entries and "shutting down" not in entries


@pytest.mark.slow
def test_a_second_signal_ends_it_at_once(tmp_path):
    code = "import app, models.backends.local as b; b.WORKER = 'tests.support.scripted_worker'; exit(app.main())"
    words, env = ["--gpus", "cpu", "--stop-timeout", 600], {"PYTHONPATH": str(ROOT)}
    with Server(tmp_path, *words, program=[sys.executable, "-c", code], env=env) as server, Tab(server) as tab:
        tab.act("send", text="fall silent")
        server.process.terminate()
        server.wait_for("stopping")
        time.sleep(2 * terminal.ECHO_SECONDS)
        server.process.terminate()
        assert server.process.wait(20) == 0
    with contextlib.closing(sqlite3.connect(server.data / "shardchat.db")) as db:
        assert "shutting down" in db.execute("SELECT entries FROM conversations").fetchone()[0]


@pytest.mark.slow
def test_a_backup_made_while_serving_restores(serve, script, files, tmp_path, monkeypatch):
    server, archive, restored = serve(media_dir=(files["photo"].parent,)), tmp_path / "backup.tar.gz", tmp_path / "new"
    with contextlib.closing(sqlite3.connect(server.data / "other.db")) as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE kept (name); INSERT INTO kept VALUES ('ann')")
        with Tab(server) as tab:
            [path] = tab.http.post(
                gradio_internals.UPLOAD_ROUTE, files={"files": ("a.png", files["photo"].read_bytes())}
            ).json()
            tab.ask("What?", files=[{"path": path, "name": "a.png"}, *picked(files["other"])])
            before, folder = tab.exported(), next(server.data.glob("files/*/*"))
            for temporary in (folder / "scan.part", server.data / "uploads" / "unsent"):
                temporary.touch()
            run_json("backup", archive, "--data-dir", server.data, here=True)
    with tarfile.open(archive) as tar:
        assert {name.partition("/")[0] for name in tar.getnames()} == {"files", "shardchat.db", "people.db", "other.db"}
        assert not any(entry.mode & 0o77 or entry.name.endswith(".part") for entry in tar)
    assert not archive.stat().st_mode & 0o77
    shutil.unpack_archive(archive, restored)
    with contextlib.closing(sqlite3.connect(restored / "other.db")) as db:
        assert db.execute("SELECT name FROM kept").fetchall() == [("ann",)]
    again = InProcess(restored, script, media_dir=(files["photo"].parent,))
    with again, Tab(again, conversation=tab.conversation) as tab:
        assert tab.exported() == before and tab.ask("And?")["text"].endswith("(a.png) (other.png)")

    def fail(*_):
        raise OSError(28, "No space left on device")

    good = archive.read_bytes()
    monkeypatch.setattr(backup.Archive, "add_database", fail)
    assert "No space" in refused("backup", archive, "--data-dir", server.data, here=True)
    assert archive.read_bytes() == good and not list(tmp_path.glob(".shardchat-*"))
    assert "part of the data" in refused("backup", server.data / "shardchat.db", "--data-dir", server.data, here=True)


@pytest.mark.slow
def test_old_conversations_go_with_their_files_unless_they_are_in_use(serve, script, files):
    server = serve(media_dir=(files["photo"].parent,))
    with Tab(server) as old, Tab(server) as new:
        old.ask("Old", files=picked(files["photo"]))
        new.ask("New")
    [owner] = {*server.state.saved.history.owners().values()}
    chats = Chats(server.state)
    chats.keep_open(owner, old.conversation, 60)
    chats.keep_open(owner, new.conversation, 60)
    assert chats.expire(time.time()) == 0
    server.close()
    with contextlib.closing(sqlite3.connect(server.data / "shardchat.db")) as db, db:
        db.execute("UPDATE conversations SET updated = updated - 3 * 86400 WHERE title = 'Old'")
    assert list(server.data.glob("files/*/*"))
    server = serve(keep_days=2)
    until(lambda: not list(server.data.glob("files/*/*")))
    assert list(server.state.saved.history.owners()) == [new.conversation]


def test_an_upload_that_would_fill_the_disk_is_refused(serve, tmp_path, monkeypatch):
    server, big = serve(), tmp_path / "big.mp4"
    big.write_bytes(bytes(3 << 20))
    usage = SimpleNamespace(total=1 << 40, free=bodies.SPARE_BYTES + (1 << 20))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    page = server.http.post(gradio_internals.UPLOAD_ROUTE, files={"files": ("big.mp4", big.read_bytes())})
    body = {"model": "any", "messages": [asking("What?", part(big, "video"))]}
    api = server.http.post("/v1/chat/completions", json=body)
    usage.free = 0
    unstated = server.http.post("/v1/chat/completions", content=iter([json.dumps(body).encode()]))
    for response in (page, api, unstated):
        assert response.status_code == 413 and "would fill the server's disk" in response.text
    until(lambda: not any(map(Path.is_file, server.data.glob("uploads/**/*"))))  # the refusal is sent first
    assert server.text(asking("Hi")) == "You said: Hi"
