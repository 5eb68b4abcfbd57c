"""The product as users run it: `python app.py`."""

import base64
import contextlib
import functools
import io
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

import app

ROOT = Path(__file__).resolve().parents[2]
APP = [sys.executable, str(ROOT / "app.py")]
EXACT = ["--dtype", "float32", "--reserve", "1MiB"]
SMOLVLM = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(*arguments, env=None, here=False):
    """With `here`, app.py's `main` runs in this process, which has torch and the `openai` package imported already."""
    command = [*APP, *map(str, arguments)]
    if here:
        out, err = io.StringIO(), io.StringIO()
        with mock.patch.dict(os.environ, env or {}), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            return subprocess.CompletedProcess(command, app.main(command[2:]), out.getvalue(), err.getvalue())
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=300)


def run_json(*arguments, **how):
    result = run(*arguments, "--json", **how)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def refused(*arguments, **how):
    """The message of a run that must end as a user's mistake does."""
    result = run(*arguments, **how)
    assert result.returncode == 2 and "Traceback" not in result.stderr, result.stderr
    return result.stderr


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def part(path, kind="image", mime="application/octet-stream"):
    url = f"data:{mime};base64,{base64.b64encode(Path(path).read_bytes()).decode()}"
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def asking(text, *parts):
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


class Client:
    """What the tests do with a server, wherever it runs."""

    def connect(self, url):
        self.url, self.port = url, int(url.rpartition(":")[2])
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False, verify=False)  # no TLS, so no certificates

    @functools.cached_property
    def client(self):
        return self.openai("none")

    def openai(self, key):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120)

    def health(self):
        response = self.http.get("/health")
        assert (response.status_code == 200) == (response.json()["state"] == "ready")
        return response.json()

    def wait_for(self, state):
        until(lambda: self.health()["state"] == state, 240)

    def chat(self, *messages, max_tokens=8, model="any", **options):
        return self.client.chat.completions.create(model=model, messages=messages, max_tokens=max_tokens, **options)

    def text(self, *messages, **options):
        return self.chat(*messages, **options).choices[0].message.content

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(
            s.value for f in families for s in f.samples if s.name == name and labels.items() <= s.labels.items()
        )


class Server(Client):
    def __init__(self, folder, *arguments, env=None, port=0, wait=True, program=APP):
        folder.mkdir(parents=True, exist_ok=True)
        self.data, self._log = folder / "data", folder / "log"
        command = [*program, "--data-dir", self.data, *([] if port is None else ["--port", port]), *arguments]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, env=os.environ | (env or {})
            )
        try:
            self.connect(until(lambda: re.search(r"is at (http://\S+:\d+)", self.log) or self._still_running())[1])
            if wait:
                self.wait_for("ready")
        except BaseException:
            self.process.kill()
            raise

    @property
    def log(self):
        return self._log.read_text()

    def _still_running(self):
        assert self.process.poll() is None, self.log

    def health(self):
        self._still_running()
        return super().health()

    def children(self, module):
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            try:
                found += [child] * (module in child.cmdline())
            except psutil.NoSuchProcess:
                continue
        return found

    def worker(self):
        return self.children("models.engine.worker")[0]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()


@contextlib.contextmanager
def transformers_serve(folder, model, dtype, device="cpu"):
    """Another real OpenAI-compatible server."""
    port, program = free_port(), Path(sys.executable).with_name("transformers")
    command = [program, "serve", model, "--host", "127.0.0.1", "--port", str(port), "--device", device]
    with (folder / "transformers.log").open("w") as log:
        process = subprocess.Popen([*command, "--dtype", dtype], stdout=log, stderr=log)
    try:
        until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0 or process.poll(), 180)
        (server := Client()).connect(f"http://127.0.0.1:{port}")
        yield server
    finally:
        process.kill()
