"""The whole page in one language, as an application of its own."""

import json

import gradio as gr
from fastapi import FastAPI

from models.conversation import Progress
from webapp.http.language import translator
from webapp.page import activity, attachments, gradio_internals, markdown, scan_view, viewer
from webapp.page.chat import Chat
from webapp.page.conversation_view import ConversationView
from webapp.page.panel import Panel
from webapp.page.saved import Saved
from webapp.page.widgets import STATIC, part
from webapp.state import AppState

FONTS = ["system-ui", "-apple-system", "Segoe UI", "Roboto", "PingFang SC", "Microsoft YaHei", "sans-serif"]


def page_app(state: AppState, language: str) -> FastAPI:
    view = ConversationView(translator(language), state.serving.root_path)
    with gr.Blocks(title="ShardChat", fill_height=True, fill_width=True, analytics_enabled=False) as page:
        with gr.Sidebar(label=view.t("Conversations"), width=250, elem_id="saved"):
            part("account")
            saved = Saved(view.t, state.saved.lasts)
        with gr.Sidebar(label=view.t("Settings"), width=400, position="right", elem_id="settings"):
            panel = Panel(state, view)
        with gr.Column(elem_id="chat"):
            part("status", before="<h1>ShardChat</h1>")
            chat = Chat(view.t, bool(state.media.roots))
        chat.wire(saved.title, panel.form.generation_controls)
        panel.wire(page)
    gradio_internals.leave_out_space_header(page)
    app: FastAPI = gr.mount_gradio_app(
        FastAPI(openapi_url=None),
        page,
        "/",
        root_path=state.serving.root_path or None,
        max_file_size=state.manager.settings.max_upload,
        theme=gr.themes.Default(
            primary_hue="indigo", font=FONTS, font_mono=["ui-monospace", "Consolas", "monospace"]
        ).set(
            block_info_text_color="var(--muted)",
            block_info_text_color_dark="var(--muted)",
            input_placeholder_color="*neutral_500",
            input_placeholder_color_dark="*neutral_400",
        ),
        css=_joined("page.css", "scan.css", "boxes.css", "viewer.css", "faces.css", "people.css")
        + gradio_internals.STYLE
        + markdown.code_styles(),
        js=_script(view, list(panel.form.asking)),
        favicon_path=str(STATIC / "icon.svg"),
        footer_links=[],
        run_history=False,
        show_error=False,
        ssr_mode=False,
        enable_monitoring=False,
        mcp_server=False,
        pwa=False,
    )
    gradio_internals.calm_queue(page)
    return app


def _joined(*names: str) -> str:
    return "\n".join((STATIC / name).read_text() for name in names)


def _script(view: ConversationView, generation: list[str]) -> str:
    t = view.t
    options = {
        "root": view.root_path,
        "gradio": gradio_internals.SELECTORS | {"unchanged": gr.skip()},
        "generation": generation,
        "sidebars": {"saved": t("Conversations"), "settings": t("Settings")},
        "decoding": view.progress(Progress("decode")),
        "reasoning": view.reasoning(""),
        "words": {
            "unreachable": t("The server cannot be reached."),
            "delete": t("Delete this conversation and its files?"),
            "editing": t("Editing: sending adds a new version of that message, and keeps the old one."),
            "setAside": t("Your draft comes back afterwards:"),
            **scan_view.words(t),
            **viewer.words(t),
            **attachments.words(t),
            **activity.words(t),
        },
    }
    sources = _joined(
        "page.js",
        "draft.js",
        "transcript.js",
        "timeline.js",
        "picker.js",
        "scan.js",
        "viewer.js",
        "faces.js",
        "chat.js",
        "people.js",
    )
    return f"(() => {{\nconst options = {json.dumps(options)};\n{sources}\n}})()"
