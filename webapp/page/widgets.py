"""The few things that every part of the page does the same way."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gradio as gr

from webapp.auth.access import Visitor
from webapp.page.gradio_internals import asgi_scope

Changes = dict[Any, Any]  # new values, by component
STATIC = Path(__file__).resolve().parent.parent / "static"
QUIET: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private", "concurrency_limit": None}


def visitor(request: gr.Request) -> Visitor:
    """As the gate identified them."""
    found: Visitor = asgi_scope(request)["visitor"]
    return found


def html(elem_id: str) -> gr.HTML:
    """HTML that a handler on the server supplies."""
    return gr.HTML("", elem_id=elem_id, js_on_load=(STATIC / "folds.js").read_text(), apply_default_css=False)


def choices(elem_id: str) -> gr.HTML:
    """HTML from the server. A click on a button in it raises `select`, with that button's `data-choose`."""
    return gr.HTML("", elem_id=elem_id, js_on_load=(STATIC / "choices.js").read_text(), apply_default_css=False)


def part(name: str, before: str = "") -> gr.HTML:
    """A place that chat.js fills."""
    return gr.HTML(f'{before}<div data-part="{name}"></div>', elem_id=name, js_on_load=None, apply_default_css=False)


def signal(name: str) -> Any:
    """An event that the page's script raises, by `signal(name)`."""
    listen = f"(window.shardchatSignals ??= {{}}).{name} = () => trigger('submit')"
    return gr.HTML("", elem_classes="signal", js_on_load=listen).submit


def in_browser(event: Any, call: str, inputs: Sequence[Any] = (), outputs: Sequence[Any] = ()) -> None:
    """Has a function of chat.js handle an event, with no request through Gradio. `call` may use `values`."""
    event(
        None,
        list(inputs),
        list(outputs),
        js=f"(...values) => shardchat.{call}",
        show_progress="hidden",
        trigger_mode="multiple",
    )
