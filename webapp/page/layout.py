"""The whole page in one language, as an application of its own."""

import json
from typing import Any

import gradio as gr
from fastapi import FastAPI
from gradio import media

from models.conversation import Progress
from models.notes import Text
from models.tasks.clips import PAD_SECONDS
from webapp.page import activity, gradio_internals, markdown, scan_view
from webapp.page.html import STATIC, Templates, templates_in
from webapp.page.panel import Panel
from webapp.page.widgets import html, in_browser, part, signal
from webapp.state import AppState

FONTS = ["system-ui", "-apple-system", "Segoe UI", "Roboto", "PingFang SC", "Microsoft YaHei", "sans-serif"]
STYLES = ("page.css", "panel.css", "scan.css", "search.css", "boxes.css", "viewer.css", "box.css", "people.css")
# The questions that an empty page offers, with files that come with Gradio.
EXAMPLES: list[tuple[Text, str | None]] = [
    (Text("Describe this video."), media.get_video("world.mp4")),
    (Text("What animal is this?"), media.get_image("cheetah1.jpg")),
    (Text("What does a GPU do?"), None),
]


def page_app(state: AppState, language: str) -> FastAPI:
    view = templates_in(language, state.serving.root_path)
    with gr.Blocks(title="ShardChat", fill_height=True, fill_width=True, analytics_enabled=False) as page:
        with gr.Sidebar(label=view.t("Conversations"), width=250, elem_id="saved"):
            part("account", view)
            saved = ConversationList(view, state.saved.lasts)
        with gr.Sidebar(label=view.t("Settings"), width=400, position="right", elem_id="settings"):
            panel = Panel(state, view)
        with gr.Column(elem_id="chat"):
            html("status", view["parts"].heading())
            chat = Chat(view, bool(state.media.roots))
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
        css="\n".join(
            [*((STATIC / name).read_text() for name in STYLES), gradio_internals.STYLE, markdown.code_styles()]
        ),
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


def _script(view: Templates, generation: list[str]) -> str:
    """Gives the script that hands the modules their options, and loads them. static/options.js describes those."""
    t = view.t
    options = {
        "root": view.root_path,
        "language": t.language,
        "gradio": gradio_internals.SELECTORS | {"unchanged": gr.skip()},
        "generation": generation,
        "clipPad": PAD_SECONDS,
        "sidebars": {"saved": t("Conversations"), "settings": t("Settings")},
        "markup": {
            "decoding": view.progress(Progress("decode")),
            "reasoning": view["conversation"].reasoning(""),
            "unreadPreview": view["box"].unread_preview(),
            **scan_view.script_markup(view),
            **activity.script_markup(view),
        },
        "words": {
            "unreachable": t("The server cannot be reached."),
            "delete": t("Delete this conversation and its files?"),
            "editing": t("Editing: sending adds a new version of that message, and keeps the old one."),
            "setAside": t("Your draft comes back afterwards:"),
            "noClock": t("Its time of day is not known"),
            "playFrom": t("Play from {time}"),
            **scan_view.script_words(view),
            **activity.script_words(view),
        },
    }
    main = json.dumps(f"{view.root_path}/page/static/main.js")
    return f"""(() => {{
        window.shardchatOptions = {json.dumps(options)};
        window.shardchat = import({main}).then((module) => (window.shardchat = module));
    }})()"""


class ConversationList:
    """The left of the page lists the saved conversations, and renames, deletes and exports the open one."""

    def __init__(self, view: Templates, lasts: bool) -> None:
        t = view.t
        in_browser(gr.Button(t("New chat"), variant="primary", size="md").click, "open('')")
        if lasts:
            html("titles", view["parts"].search())
        else:
            gr.Markdown(t("This server stores no conversations. Export one to keep it."))
        with gr.Column(elem_id="current"):  # page.css hides it while the conversation is empty
            self.title = gr.Textbox(label=t("Title"), max_lines=1)
            with gr.Row():
                rename = gr.Button(t("Rename"), size="sm", min_width=80)
                in_browser(gr.Button(t("Delete"), size="sm", min_width=80, variant="stop").click, "remove()")
            in_browser(gr.Button(t("Export as a report"), size="sm").click, "exportAs('html')")
            in_browser(gr.Button(t("Export as Markdown"), size="sm").click, "exportAs('md')")
            in_browser(gr.Button(t("Export as JSON"), size="sm").click, "exportAs('json')")
        for event in (rename.click, self.title.submit):
            in_browser(event, "rename(...values)", [self.title])


class Chat:
    """The middle of the page has the conversation and the box. The scripts in static/ work them."""

    def __init__(self, view: Templates, has_media: bool) -> None:
        t = view.t
        with gr.Column(elem_id="scroller"):
            part("transcript", view)
            part("live", view)
            with gr.Row(elem_id="examples"):
                self.examples = [gr.Button(t(text), size="md", min_width=180) for text, _ in EXAMPLES]
        with gr.Row(elem_id="editing"):
            part("editing-note", view)
            self.cancel_edit = gr.Button(t("Cancel"), size="sm", scale=0)
        html("range", view["box"].range_fields())
        self.box = gr.MultimodalTextbox(
            label=t("Message"),
            show_label=False,
            placeholder=t("Ask anything"),
            file_count="multiple",
            submit_btn=t("Send"),
            stop_btn=t("Stop"),
            max_lines=8,
            max_plain_text_length=10**7,  # else a long paste turns into a text file
            autofocus=True,
            interactive=True,
            elem_id="box",
        )
        html("tools", view.render("tools", has_media=has_media))
        self.webcam = gr.Video(
            label=t("Record a clip"),
            sources=["webcam"],
            include_audio=True,  # removing it, or mirroring, would need an ffmpeg program
            webcam_options=gr.WebcamOptions(mirror=False),
            height=220,
            elem_id="webcam",
        )

    def wire(self, title: gr.Textbox, generation: list[Any]) -> None:
        fields = [self.box, title]
        in_browser(signal("fields"), "changeFields(...values)", [*fields, *generation], [*fields, *generation])
        in_browser(self.box.submit, "send()")
        in_browser(self.box.change, "noteFiles(...values)", [self.box])
        in_browser(self.box.stop, "stop()")
        in_browser(self.cancel_edit.click, "cancelEdit()")
        in_browser(self.webcam.change, "attachRecording(...values)", [self.webcam], [self.webcam])
        for number, button in enumerate(self.examples):
            in_browser(button.click, f"example({number})")
