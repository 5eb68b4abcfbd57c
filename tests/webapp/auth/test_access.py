"""Credentials, operators, and whose files are whose."""

import asyncio

import httpx
import openai
import pytest
from starlette.requests import Request

from models.settings import Serving
from tests.support.program import SMOLLM, asking
from webapp.auth.access import Access

ANN, BOB = ("ann", "pass:wörd"), ("bob", "other")


@pytest.fixture
def server(serve):
    return serve(api_key="key", operator=["ann"], auth=[":".join(ANN), ":".join(BOB)])


def test_every_route_but_health_is_closed(server):
    routes = [
        "/",
        "/config",
        "/metrics",
        "/v1/models",
        "/gradio_api/info",
        "/theme.css",
        "/files/a/b",
        "/page/look",
        "/gradio_api/queue/data",
    ]
    assert {server.http.get(route).status_code for route in routes} == {401}
    for credential in (("ann", "wrong"), ("ann", BOB[1]), ("", "")):
        assert server.http.get("/config", auth=credential).status_code == 401
    for route in (
        "/v1/chat/completions",
        "/gradio_api/queue/join",
        "/gradio_api/upload",
        "/page/act",
        "/page/activity",
    ):
        assert server.http.post(route, json={}).status_code == 401
    assert server.health() == {"state": "ready"}
    assert [server.http.get("/", auth=credential).status_code for credential in (ANN, ("anyone", "key"))] == [200, 200]
    with pytest.raises(openai.AuthenticationError):
        server.chat(asking("Hi"))
    reply = server.openai("key").chat.completions.create(model="x", messages=[asking("Hi")])
    assert reply.choices[0].message.content == "You said: Hi"


def test_an_upload_is_read_only_by_its_owner(server):
    [path] = server.http.post("/gradio_api/upload", files={"files": ("a.png", b"secret")}, auth=ANN).json()
    assert server.http.get(f"/gradio_api/file={path}", auth=ANN).content == b"secret"
    assert server.http.get(f"/gradio_api/file={path}", auth=BOB).status_code == 403
    assert server.http.get(f"/gradio_api/file={server.data}/shardchat.db", auth=ANN).status_code == 403
    assert server.data.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(("who", "loads"), [(ANN, 2), (BOB, 1)], ids=["an operator", "another user"])
def test_the_server_takes_apply_only_from_an_operator(server, script, who, loads):
    """The event is sent by hand, as a page with its disabled button switched on would send it."""
    config = server.http.get("/config", auth=who).json()
    props = {component["id"]: component["props"] for component in config["components"]}
    [button] = [number for number, one in props.items() if one.get("value") == "Apply"]
    [event] = [event for event in config["dependencies"] if [button, "click"] in event["targets"]]
    changes = {"Model": SMOLLM, "Cards": []}
    data = [changes.get(props[number].get("label"), props[number].get("value")) for number in event["inputs"]]
    with httpx.Client(base_url=server.url, auth=who, headers={"x-forwarded-for": "192.0.2.7"}, timeout=60) as remote:
        remote.post("/gradio_api/queue/join", json={"fn_index": event["id"], "session_hash": "one", "data": data})
        said = remote.get("/gradio_api/queue/data?session_hash=one").text
    assert (len(script.backends), "Only an operator" in said) == (loads, loads == 1), said


@pytest.mark.parametrize(
    ("client", "headers", "options", "expected"),
    [
        ("127.0.0.1", {}, {}, True),
        ("::1", {"host": "[::1]:7860"}, {}, True),
        ("192.0.2.7", {}, {}, False),
        ("127.0.0.1", {"x-forwarded-for": "127.0.0.1"}, {}, False),
        ("127.0.0.1", {"host": "rebound.example"}, {}, False),
        ("127.0.0.1", {}, {"share": True}, False),
        ("127.0.0.1", {}, {"lock_settings": True}, False),
        ("192.0.2.7", {"authorization": "Basic YTpi"}, {"auth": ["a:b"]}, False),
        ("127.0.0.1", {"authorization": "Basic YTpi"}, {"auth": ["a:b"]}, True),
        ("127.0.0.1", {"authorization": "Basic YTpi"}, {"auth": ["a:b", "c:d"], "operator": ["c"]}, False),
        ("127.0.0.1", {"authorization": "Basic YTpr"}, {"auth": ["a:b"], "operator": ["a"], "api_key": "k"}, False),
        ("192.0.2.7", {"authorization": "Basic YTpi"}, {"auth": ["a:b"], "operator": ["a"]}, True),
        (
            "192.0.2.7",
            {"authorization": "Basic YTpi"},
            {"auth": ["a:b"], "operator": ["a"], "lock_settings": True},
            False,
        ),
    ],
)
def test_who_is_an_operator(client, headers, options, expected, tmp_path):
    raw = [(name.encode(), value.encode()) for name, value in ({"host": "localhost:7860"} | headers).items()]
    request = Request({"type": "http", "path": "/", "query_string": b"", "client": (client, 1), "headers": raw})
    access = Access(Serving(data_dir=tmp_path, **options), tmp_path)
    assert asyncio.run(access.identify(request, "")).is_operator == expected
