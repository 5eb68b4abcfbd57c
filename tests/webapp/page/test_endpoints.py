"""Gradio's API, with the real gradio_client and the real MCP client."""

import asyncio
import contextlib
import json

import gradio_client
import httpx
import pytest
from gradio_client import handle_file
from gradio_client.exceptions import AppError
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client

from tests.support import clips, index_model
from tests.support.media_host import Host
from tests.support.program import until
from tests.support.searching import search_server
from tests.support.tab import SEEN, Watcher


@pytest.fixture
def media(tmp_path):
    (folder := tmp_path / "media").mkdir()
    clips.clip(folder / "clip.mp4")
    clips.photo(tmp_path / "secret.png")
    return folder


@pytest.fixture
def server(serve, script, media):
    script.planned = False
    return serve(media_dir=(media,), auth=("ann:pw",), api_key=("key",))


@pytest.fixture
def connect():
    with contextlib.ExitStack() as clients:
        yield lambda server, **how: clients.enter_context(
            contextlib.closing(gradio_client.Client(server.url, verbose=False, analytics_enabled=False, **how))
        )


@pytest.fixture
def host(media):
    with Host((media / "clip.mp4").read_bytes()) as web:
        yield web


def test_ask_streams_and_takes_uploads_and_server_files_for_those_who_may(server, connect, script, media):
    with pytest.raises(ValueError, match="credentials"):
        connect(server)
    client = connect(server, auth=("ann", "pw"))
    assert client.view_api(return_format="dict")["named_endpoints"].keys() == {"/ask", "/scan", "/search"}
    files = [handle_file(media.parent / "secret.png"), str(media / "clip.mp4")]
    job = client.submit("What?", files, end="2", api_name="/ask")
    assert job.result().endswith("(secret.png) (clip.mp4)") and len(set(job.outputs())) > 2
    request = script.requests[-1]
    assert (request.sender.name, request.attachments[1].selection.end) == ("ann", 2)
    assert not [*server.state.uploads.folder.glob("*/*.png")]
    keyed = connect(server, headers={"authorization": "Bearer key"})
    for file, cause in ((str(media / "../secret.png"), "not under"), ("file-" + "0" * 32, "no file")):
        with pytest.raises(AppError, match=cause):
            keyed.predict("What?", [file], api_name="/ask")
    with pytest.raises(AppError, match="not on offer"):
        keyed.predict("What?", model="Qwen2-VL-7B-Instruct", api_name="/ask")
    job = keyed.submit("slowly", api_name="/ask")
    until(job.outputs)
    job.cancel()
    until(lambda: not server.state.models.answers)


@pytest.mark.slow
@pytest.mark.parametrize("is_allowed", [False, True])
def test_only_a_media_host_is_fetched(is_allowed, serve, script, connect, host):
    script.planned = False
    client, url = connect(serve(media_host=(host.address,) * is_allowed)), f"http://{host.address}/clip.mp4"
    for file in (url, handle_file(url)):
        with contextlib.nullcontext() if is_allowed else pytest.raises(AppError, match="fetches no URLs"):
            client.predict("What?", [file], api_name="/ask")
    assert len(host.asked) == 2 * is_allowed


@pytest.mark.slow
def test_no_event_of_the_page_fetches_a_url(serve, host):
    server, file = serve(), {"path": f"http://{host.address}/clip.mp4", "meta": {"_type": "gradio.FileData"}}
    events = [one for one in server.http.get("/config").json()["dependencies"] if one["backend_fn"] and one["inputs"]]
    for one in events:
        session = {"session_hash": f"s{one['id']}"}
        event = {"data": [file] * len(one["inputs"]), "fn_index": one["id"], **session}
        assert server.http.post("/gradio_api/queue/join", json=event).status_code == 200
        with server.http.stream("GET", "/gradio_api/queue/data", params=session) as stream:
            assert any("process_completed" in line for line in stream.iter_lines())
    assert len(events) > 3 and len(host.asked) == 0


@pytest.mark.slow
def test_a_scan_shows_progress_is_in_the_queue_and_gives_its_timeline(server, connect, media, monkeypatch):
    watcher, client = Watcher(monkeypatch), connect(server, auth=("ann", "pw"))
    job = client.submit([str(media)], api_name="/scan")
    until(lambda: job.status().progress_data or [one for one in job.outputs() if one["progress"]])
    queue = server.http.post("/page/activity", auth=("ann", "pw")).json()["requests"]
    assert [row["cells"][:2] for row in queue] == [["ann", "Scan"]]
    watcher.allow()
    assert job.result()["windows"][0]["text"] == SEEN
    with pytest.raises(AppError, match="not under"):
        client.predict("a car", [str(media.parent)], api_name="/search")


@pytest.mark.slow
def test_a_search_gives_the_confirmed_moment_first(checkpoint, connect, tmp_path):
    (folder := tmp_path / "footage").mkdir()
    index_model.film(folder / "20261225_082000.mp4", 20, red=3.1)
    with search_server(folder, checkpoint) as (server, _):
        [best] = connect(server).predict("a red square", [str(folder)], top=1, api_name="/search")["results"]
    assert best["confirmed"] and best["start"] <= 3.1 <= best["end"], best


def test_the_mcp_tools_run_as_their_caller_and_read_nothing_else(server, script, media, host, monkeypatch):
    Watcher(monkeypatch).allow()

    async def use(**headers):
        async with (
            httpx.AsyncClient(headers={"authorization": "Bearer key", **headers}, trust_env=False, timeout=60) as web,
            streamable_http_client(f"{server.url}/gradio_api/mcp/", http_client=web) as (read, write, _),
            ClientSession(read, write) as session,
        ):
            await session.initialize()
            tools = {tool.name: tool for tool in (await session.list_tools()).tools}
            assert tools.keys() == {"ask", "scan", "search"} and tools["ask"].inputSchema["required"] == ["question"]
            assert "media folder" in tools["ask"].inputSchema["properties"]["files"]["description"]
            steps = []

            async def follow(*step):
                steps.append(step)

            asked = await session.call_tool(
                "ask", {"question": "What?", "files": [str(media / "clip.mp4")]}, None, follow
            )
            assert asked.content[0].text.startswith("You said: What? (clip.mp4)") and steps
            scanned = await session.call_tool("scan", {"files": [str(media)]})
            assert json.loads(scanned.content[0].text)["windows"][0]["text"] == SEEN
            for file in (str(media.parent / "secret.png"), f"http://{host.address}/clip.mp4"):
                assert (await session.call_tool("ask", {"question": "What?", "files": [file]})).isError

    asyncio.run(use(**{"x-forwarded-host": host.address, "accept-language": "zh"}))
    assert script.requests[0].sender.name == "(key-1)" and len(host.asked) == 0
    file = {"path": str(media.parent / "secret.png"), "meta": {"_type": "gradio.FileData"}}
    call = {"method": "tools/call", "params": {"name": "ask", "arguments": {"question": "?", "files": [file]}}}
    assert server.http.post("/gradio_api/mcp/", json=call).status_code == 401
    assert server.http.post("/gradio_api/mcp/", json=call, auth=("ann", "pw")).status_code == 403
