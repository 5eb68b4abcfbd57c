"""The few things that every part of the page does the same way."""

from collections.abc import Sequence
from typing import Any

import gradio as gr

from models.notes import Text
from webapp.auth.access import Visitor
from webapp.page.gradio_internals import asgi_scope
from webapp.page.html import Templates

Changes = dict[Any, Any]  # new values, by component
QUIET: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private", "concurrency_limit": None}
NOT_ALLOWED = Text("Only an operator may change the model or its placement.")


def visitor(request: gr.Request) -> Visitor:
    """Gives the visitor whom the middleware identified."""
    found: Visitor = asgi_scope(request)["visitor"]
    return found


def html(elem_id: str, content: str = "") -> gr.HTML:
    """HTML from a template, which a handler on the server may replace."""
    return gr.HTML(str(content), elem_id=elem_id, js_on_load=None, apply_default_css=False)


def part(name: str, view: Templates) -> gr.HTML:
    """A place that the page's scripts fill."""
    return html(name, view["common"].part(name))


def signal(name: str, event: str = "submit") -> Any:
    """An event that the page's scripts raise, by `signal(name, data)`."""
    listen = f"(window.shardchatSignals ??= {{}}).{name} = (data) => trigger('{event}', data)"
    return getattr(gr.HTML("", elem_classes="signal", js_on_load=listen), event)


def settled(name: str, causes: Sequence[Any]) -> Any:
    """An event that follows a burst of `causes` once.

    Gradio runs a handler once for each cause that comes in the same moment, side by side, even with "always_last".
    The result for older values can then be drawn last.
    """
    for cause in causes:
        in_browser(cause, f"signalWhenSettled('{name}')")
    return signal(name)


def in_browser(event: Any, call: str, inputs: Sequence[Any] = (), outputs: Sequence[Any] = ()) -> None:
    """Has a function of static/main.js handle an event, with no request through Gradio. `call` may use `values`."""
    event(
        None,
        list(inputs),
        list(outputs),
        js=f"async (...values) => (await window.shardchat).{call}",
        show_progress="hidden",
        trigger_mode="multiple",
    )
