"""One test for each thing that we rely on and Gradio does not document. They are the first to run after an upgrade."""

import inspect
import logging.handlers
import re
from pathlib import Path

import gradio as gr
import pytest
from gradio import networking
from playwright.sync_api import expect
from starlette.requests import Request

from tests.support.program import asking
from webapp.page import gradio_internals


def test_the_page_needs_only_the_listed_routes_and_has_the_markup_that_we_name(serve, person, files):
    me, turned_away = person(None), []
    me.page.on("response", lambda response: response.status == 404 and turned_away.append(response.url))
    me.visit(serve().url)
    seen = set()
    classes = {f".{name}" for name in re.findall(r"\.([a-z][\w-]+)", re.sub(r"/\*.*?\*/", "", gradio_internals.STYLE))}
    wanted = {part for selector in gradio_internals.SELECTORS.values() for part in selector.split(", ")} | classes
    for step in (
        lambda: expect(me.button("Time range")).to_be_visible(),
        lambda: me.attach(files["photo"]),
    ):
        step()
        seen |= {selector for selector in wanted if me.page.locator(selector).count()}
    assert wanted - seen <= {".pending"} and turned_away == []
    styles = Path(gr.__file__).with_name("templates").glob("frontend/assets/*.css")
    assert any(".pending" in style.read_text() for style in styles), "it is on the page only for a moment"


def test_an_upload_names_its_files_and_the_file_route_serves_them(serve):
    server = serve()
    response = server.http.post(gradio_internals.UPLOAD_ROUTE, files={"files": ("a.txt", b"content")})
    [path] = gradio_internals.uploaded_paths(response.content)
    assert Path(path).is_relative_to(server.data / "uploads")
    assert server.http.get(gradio_internals.FILE_ROUTE + path).content == b"content"


def test_we_find_whatever_gradio_would_take_for_a_file():
    from gradio_client.utils import is_file_obj, traverse

    event = {"data": [{"text": "?", "files": [gr.FileData(path="one").model_dump(), {"path": "two"}]}, {"name": "no"}]}
    taken = []
    traverse(event, lambda file: taken.append(file["path"]), is_file_obj)
    assert list(gradio_internals.paths_in(event)) == taken == ["one", "two"]
    assert [name for name, field in gr.FileData.model_fields.items() if field.is_required()] == ["path"]


def test_the_queue_has_the_settings_that_we_calm_it_by():
    before = set(vars((page := gr.Blocks())._queue))
    gradio_internals.calm_queue(page)
    source = inspect.getsource(type(page._queue))
    assert set(vars(page._queue)) == before and "await asyncio.sleep(self.sleep_when_free)" in source


def test_a_handlers_request_leads_to_the_asgi_scope():
    scope = {"type": "http", "visitor": "ann"}
    assert gradio_internals.asgi_scope(gr.Request(Request(scope))) is scope


def test_on_a_space_the_page_does_not_say_that_it_is_one(monkeypatch):
    monkeypatch.setenv("SYSTEM", "spaces")
    monkeypatch.setenv("SPACE_ID", "someone/shardchat")
    page = gr.Blocks()
    assert page.get_config_file()["space_id"] == "someone/shardchat"
    gradio_internals.leave_out_space_header(page)
    assert page.get_config_file()["space_id"] is None


def test_the_tunnel_takes_the_arguments_that_we_give_it(monkeypatch):
    """With a stand-in for the tunnel itself, which would reach outside."""
    signature = inspect.signature(networking.setup_tunnel)

    def tunnel(*arguments):
        given = signature.bind(*arguments).arguments
        assert (given["local_host"], given["local_port"], len(given["share_token"]) > 20) == ("::1", 7861, True)
        return "http://link.example.test"

    monkeypatch.setattr(networking, "setup_tunnel", tunnel)
    assert gradio_internals.open_public_link("::1", 7861) == "https://link.example.test"


@pytest.mark.parametrize("filtered", [True, False])
def test_the_streams_of_a_page_that_is_gone_log_a_traceback_unless_we_filter_it(serve, monkeypatch, filtered):
    if not filtered:
        monkeypatch.setattr(gradio_internals, "is_from_a_closed_page", lambda record: False)
    server, logged = serve(), logging.handlers.BufferingHandler(100)
    monkeypatch.setattr(logging.getLogger("uvicorn.error"), "handlers", [logged])
    events = server.http.get("/config").json()["dependencies"]
    event = next(event["id"] for event in events if event["backend_fn"] and not event["inputs"])
    server.http.post("/gradio_api/queue/join", json={"data": [], "fn_index": event, "session_hash": "gone"})
    address = "/gradio_api/queue/data?session_hash=gone"
    assert "close_stream" in server.http.get(address).text
    with server.http.stream("GET", address), server.http.stream("GET", address):
        server.health()  # both are waiting by now, and both will clean up
    server.health()
    with server.http.stream("GET", address) as stream:
        assert '"session_not_found":true' in next(stream.iter_lines())
    assert server.text(asking("Hello"))
    assert any(record.exc_info for record in logged.buffer) != filtered
