"""The middle of the page: the conversation and the box. The scripts in static/ work them, through routes.py."""

from typing import Any

import gradio as gr

from webapp.page.examples import EXAMPLES
from webapp.page.html import Templates
from webapp.page.widgets import html, in_browser, part, signal


class Chat:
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
