"""Everything that relies on a part of Gradio which it does not document, and may change in any release.

test_gradio_internals.py has a test for each piece. This file imports Gradio only when a function needs it.
"""

import json
import logging
import re
import secrets
import sys
import traceback
from collections.abc import Iterator, MutableMapping
from typing import Any
from urllib.parse import urlsplit

# The routes that the page needs. Gradio's others fetch URLs, or list what users have run.
ROUTES = re.compile(
    r"/(|config|theme\.css|favicon\.ico|manifest\.json|robots\.txt|(assets|static|svelte)/.+"
    r"|gradio_api/(info|app_id|startup-events|upload|upload_progress|queue/(join|data)|cancel|heartbeat/[\w-]+|file=.+"
    r"|reset|call/(ask|scan|search)(/\w+)?|mcp(/.*)?))"
)
ASSETS = re.compile(r"/(theme\.css|favicon\.ico|(assets|static|svelte)/.+)")  # the same for everyone
API_PREFIX, UPLOAD_ROUTE, FILE_ROUTE = "/gradio_api/", "/gradio_api/upload", "/gradio_api/file="
MCP_ROUTE = "/gradio_api/mcp"
QUEUE_SECONDS, PROGRESS_SECONDS = 0.1, 0.5  # between looks; only the settings panel and the endpoints use the queue

# What the page's scripts look for in Gradio's markup.
SELECTORS = {
    "toggle": ".toggle-button",
    "openToggle": ".open > .toggle-button",
}
# The rules that name Gradio's classes. page.css has the rest.
STYLE = """
footer { display: none !important; }
.html-container { padding: 0 !important; }
.html-container .pending, .html-container.pending { opacity: 1 !important; }
/* Gradio pads both sides alike, though the sidebars differ in width. On a phone they cover the chat instead. */
.sidebar-parent:has(#saved.open) { padding-left: clamp(0px, (100vw - 768px) * 999, 250px) !important; }
.sidebar-parent:has(#settings.open) { padding-right: clamp(0px, (100vw - 768px) * 999, 370px) !important; }
.sidebar:not(.open) > .sidebar-content { visibility: hidden; transition: visibility 0s 0.3s; }
#saved .sidebar-content { padding: 12px 10px; }
#settings .tabitem { padding: 0 0 10px; }
#settings .tabitem .column:not(#plan) { gap: 6px; }
#settings .form > .block { padding-block: 6px; }
"""


def uploaded_paths(body: bytes) -> list[str]:
    """Where the files are, from the body of the upload route's response. A refusal names none."""
    return json.loads(body) if body.startswith(b"[") else []


def paths_in(event: Any) -> Iterator[str]:
    """The files that an event's JSON names. Gradio takes any object with a `path` for one, and opens or fetches it."""
    if isinstance(event, dict) and "path" in event:
        yield str(event["path"])
    for item in event.values() if isinstance(event, dict) else event if isinstance(event, list) else ():
        yield from paths_in(item)


def with_urls_as_text(event: Any) -> Any:
    """Replaces each file that is a URL by that URL, which Gradio then does not fetch."""
    if isinstance(event, dict):
        is_url = str(event.get("path")).startswith(("http://", "https://"))
        return event["path"] if is_url else {name: with_urls_as_text(value) for name, value in event.items()}
    return [*map(with_urls_as_text, event)] if isinstance(event, list) else event


def call_back_as_the_caller(page: Any, address: tuple[str, int]) -> None:
    """An MCP tool calls its endpoint over HTTP. It would go to any host that the request names, with no credential."""
    if mcp := page.mcp_server_obj:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address[0], address[0])
        mcp._local_url = f"http://{f'[{host}]' if ':' in host else host}:{address[1]}/"
        mcp._auth_enabled = lambda: True


def is_from_mcp(request: Any) -> bool:
    return bool(request.headers.get("x-gradio-user") == "mcp")


def calm_queue(page: Any) -> None:
    """Left to itself, the queue looks for events 1,100 times a second, and runs pandas over its log after each."""
    queue = page._queue
    queue.sleep_when_free, queue.progress_update_sleep_when_free = QUEUE_SECONDS, PROGRESS_SECONDS
    queue.ANAYLTICS_CACHE_FREQUENCY = sys.maxsize


def asgi_scope(request: Any) -> MutableMapping[str, Any]:
    """Gives the scope of the HTTP request behind a `gr.Request`."""
    return request.request.scope


def leave_out_space_header(page: Any) -> None:
    """On a Space, Gradio would add a header that takes its fonts from Google."""
    page.space_id = None


def open_public_link(host: str, port: int) -> str:
    from gradio.networking import setup_tunnel

    link = setup_tunnel(host, port, secrets.token_urlsafe(32), None, None)
    return urlsplit(link)._replace(scheme="https").geturl()  # the tunnel says http


def is_from_a_closed_page(record: logging.LogRecord) -> bool:
    """Gradio's event stream raises a 404 or a KeyError on finding that its page's queue is already cleared away."""
    error = record.exc_info[1] if record.exc_info else None
    origin = error.__cause__ if isinstance(error, RuntimeError) else error  # Starlette wraps the 404
    frames = traceback.extract_tb(origin.__traceback__) if origin else []
    return bool(frames) and frames[-1].name == "sse_stream"
