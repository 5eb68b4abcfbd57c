"""The whole page in one language, as an application of its own."""

import json

import gradio as gr
from fastapi import FastAPI

from models.conversation import Progress
from models.utils.units import format_size
from webapp.chat.chats import Chats
from webapp.page import activity, cameras, gradio_internals, markdown, scan_view
from webapp.page.endpoints import Endpoints
from webapp.page.html import STATIC, Templates, templates_in
from webapp.page.panel import Panel
from webapp.page.widgets import html, in_browser, part, signal

FONTS = ["system-ui", "-apple-system", "Segoe UI", "Roboto", "PingFang SC", "Microsoft YaHei", "sans-serif"]
STYLES = ("page", "panel", "scan", "search", "boxes", "viewer", "box", "people", "models")


def page_app(chats: Chats, language: str, address: tuple[str, int]) -> FastAPI:
    """The English page also serves MCP, for which Gradio calls this server at its `address`."""
    state = chats.state
    view = templates_in(language, state.serving.root_path)
    with gr.Blocks(title="ShardChat", fill_height=True, fill_width=True, analytics_enabled=False) as page:
        with gr.Sidebar(label=view.t("Conversations"), width=250, open=False, elem_id="saved"):
            html("titles", view["parts"].conversations(state.saved.lasts))
            part("account", view)
        with gr.Sidebar(label=view.t("Settings"), width=370, open=False, position="right", elem_id="settings"):
            panel = Panel(state, view)
        with gr.Column(elem_id="chat"):
            _chat(view, bool(state.media.roots), bool(state.watch))
        generation = panel.form.generation_controls
        in_browser(signal("fields"), "changeControls(...values)", generation, generation)
        panel.wire(page)
        Endpoints(chats)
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
            button_primary_background_fill="*primary_600",
            button_primary_background_fill_hover="*primary_700",
            block_info_text_color="var(--muted)",
            block_info_text_color_dark="var(--muted)",
            input_placeholder_color="*neutral_500",
            input_placeholder_color_dark="*neutral_400",
        ),
        css="\n".join(
            [*((STATIC / f"{name}.css").read_text() for name in STYLES), gradio_internals.STYLE, markdown.code_styles()]
        ),
        js=_script(view, list(panel.form.asking), state.manager.settings.max_upload),
        favicon_path=str(STATIC / "icon.svg"),
        footer_links=[],
        run_history=False,
        show_error=False,
        ssr_mode=False,
        enable_monitoring=False,
        mcp_server=language == "en",
        pwa=False,
    )
    gradio_internals.calm_queue(page)
    gradio_internals.call_back_as_the_caller(page, address)
    return app


def _script(view: Templates, generation: list[str], max_upload: int) -> str:
    """Gives the script that hands the modules their options, and loads them. static/options.js describes those."""
    t = view.t
    options = {
        "root": view.root_path,
        "language": t.language,
        "gradio": gradio_internals.SELECTORS | {"unchanged": gr.skip(), "upload": gradio_internals.UPLOAD_ROUTE},
        "generation": generation,
        "maxUpload": max_upload,
        "sidebars": {"saved": t("Conversations"), "settings": t("Settings")},
        "markup": {
            "decoding": view.progress(Progress("decode")),
            "reasoning": view["conversation"].reasoning(""),
            "unreadPreview": view["box"].unread_preview(),
            "uploading": view["box"].uploading(),
            **scan_view.script_markup(view),
            **activity.script_markup(view),
            **cameras.script_markup(view),
        },
        "words": {
            "unreachable": t("The server cannot be reached."),
            "delete": t("Delete '{title}' and its files?"),
            "notUploaded": t("'{name}' was not uploaded. {cause}"),
            "uploadFailed": t("It could not be read, or the server cannot be reached."),
            "tooLarge": t("It is larger than {size}, which is this server's limit.", size=format_size(max_upload)),
            "editing": t("Editing: sending adds a new version of that message, and keeps the old one."),
            "setAside": t("Your draft comes back afterwards:"),
            "noClock": t("Its time of day is not known"),
            "playFrom": t("Play from {time}"),
            **scan_view.script_words(view),
            **activity.script_words(view),
            **cameras.script_words(view),
        },
    }
    main = json.dumps(f"{view.root_path}/page/static/main.js")
    return f"""(() => {{
        window.shardchatOptions = {json.dumps(options)};
        window.shardchat = import({main}).then((module) => (window.shardchat = module));
    }})()"""


def _chat(view: Templates, has_media: bool, has_cameras: bool) -> None:
    """Lays out the middle of the page: the conversation and the box, which the scripts in static/ work."""
    html("status", view["parts"].heading())
    with gr.Column(elem_id="scroller"):
        part("transcript", view)
        part("live", view)
    html("box", view["box"].box(has_media))
    html("tools", view.render("tools", has_media=has_media, has_cameras=has_cameras))
    webcam = gr.Video(
        label=view.t("Record a clip"),
        sources=["webcam"],
        include_audio=True,  # removing it, or mirroring, would need an ffmpeg program
        webcam_options=gr.WebcamOptions(mirror=False),
        height=220,
        elem_id="webcam",
    )
    in_browser(webcam.change, "attachRecording(...values)", [webcam], [webcam])
