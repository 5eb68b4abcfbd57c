"""/v1/files, and what other programs send that is not quite a plain request."""

import json
import os
import re
import subprocess
import time
import urllib.error
import urllib.request

import openai
import pytest

from tests.support import clips
from tests.support.program import ROOT, asking
from webapp.store.files import EXPIRY_SECONDS


@pytest.fixture
def server(serve, script):
    script.planned = False
    return serve(api_key=("one", "two"), max_upload="200KiB")


def about(file_id, kind="file"):
    return asking("What?", {"type": kind, kind: {"file_id": file_id}})


def test_a_file_is_uploaded_once_keeps_its_name_and_is_its_owners_alone(server, script, tmp_path):
    clip, mine, others = clips.clip(tmp_path / "门 20261225_082000.mp4"), server.openai("one"), server.openai("two")
    made = mine.files.create(file=clip, purpose="vision")
    assert (made.filename, made.bytes, made.purpose) == (clip.name, clip.stat().st_size, "vision")
    assert made.expires_at - made.created_at == pytest.approx(EXPIRY_SECONDS, abs=5)
    for kind in ("file", "video_url"):
        reply = mine.chat.completions.create(model="any", messages=[about(made.id, kind)])
        assert clip.name in reply.choices[0].message.content and reply.media[0]["kind"] == "video"
    content = [{"type": "input_file", "file_id": made.id}]
    assert clip.name in mine.responses.create(model="any", input=[{"role": "user", "content": content}]).output_text
    assert [one.id for one in mine.files.list()] == [mine.files.retrieve(made.id).id] and not others.files.list().data
    assert mine.files.content(made.id).read() == clip.read_bytes()
    for use in (others.files.retrieve, others.files.delete, others.files.content):
        with pytest.raises(openai.NotFoundError):
            use(made.id)
    with pytest.raises(openai.NotFoundError, match="no file"):
        others.chat.completions.create(model="any", messages=[about(made.id)])
    assert mine.files.delete(made.id).deleted and not [*server.state.uploads.folder.glob("*-api-*")]


def test_a_file_expires_after_its_last_use(server, files):
    client = server.openai("one")
    made = client.files.create(file=files["photo"], purpose="vision")
    [folder] = server.state.uploads.folder.glob("*-api-*")
    os.utime(folder, (time.time() - EXPIRY_SECONDS + 60,) * 2)
    client.chat.completions.create(model="any", messages=[about(made.id)])
    assert client.files.retrieve(made.id).expires_at >= made.expires_at
    os.utime(folder, (time.time() - EXPIRY_SECONDS - 1,) * 2)
    assert not client.files.list().data
    server.state.uploads.sweep()
    assert not folder.exists()


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        ({"files": {"file": ("a.mp4", b"x" * 300_000)}}, 413),
        ({"files": {"file": ("a.mp4", b"")}}, 400),
        ({"files": {"video": ("a.mp4", b"x")}}, 400),
        ({"files": [("file", ("a", b"x")), ("file", ("b", b"x"))]}, 400),
        ({"json": {"file": "a.mp4"}}, 400),
    ],
)
def test_a_bad_upload_is_refused_and_leaves_nothing(sent, status, server):
    assert server.http.post("/v1/files", headers={"authorization": "Bearer one"}, **sent).status_code == status
    assert not [*server.state.uploads.folder.glob("*-api-*")]


def test_the_manuals_curl_example_works(serve, script, tmp_path):
    script.planned = False
    clips.clip(tmp_path / "clip.mp4")
    [example] = [one for one in re.findall(r"```sh\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.S) if "-F" in one]
    example = example.replace("http://127.0.0.1:7860", serve().url)
    printed = subprocess.check_output(["bash", "-ec", example], cwd=tmp_path, env=os.environ | {"no_proxy": "*"})
    assert json.loads(printed)["choices"][0]["message"]["content"].endswith("(clip.mp4)")


@pytest.mark.parametrize(
    ("route", "key", "status"), [("files", "one", 413), ("responses", "no", 401), ("x", "one", 404)]
)
def test_a_client_that_reads_only_after_sending_gets_the_reason(route, key, status, server):
    request = urllib.request.Request(f"{server.url}/v1/{route}", b" " * 30_000_000, {"authorization": f"Bearer {key}"})
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    message = json.load(refusal.value)["error"]["message"]
    assert refusal.value.code == status and (status != 404 or "POST /v1/chat/completions" in message)


@pytest.mark.parametrize(
    ("arguments", "mended"),
    [('{"cmd": "ls -', {"cmd": "ls -"}), ('{"a": 1, "b"', {"a": 1}), ("[1]", {"arguments": "[1]"}), ("{", {})],
)
def test_codexs_other_tools_are_left_out_and_a_cut_off_call_is_mended(arguments, mended, server, script):
    function = {"type": "function", "name": "shell", "parameters": {"type": "object"}}
    tools = [function, {"type": "web_search"}, {"type": "namespace", "name": "agents", "tools": [function]}]
    call = {"type": "function_call", "call_id": "1", "name": "shell", "arguments": arguments}
    items = [{"role": "user", "content": "Go"}, call, {"type": "function_call_output", "call_id": "1", "output": "Bad"}]
    response = server.openai("one").responses.create(model="any", input=items, tools=tools, extra_body={"min_p": 0.1})
    request = script.requests[-1]
    assert "web_search, namespace agents" in response.notes[0] and [tool.name for tool in request.tools] == ["shell"]
    assert json.loads(request.messages[1].tool_calls[0].arguments) == mended and request.generation.min_p == 0.1
