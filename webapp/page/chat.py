"""The middle of the page: the conversation and the box. static/chat.js works them, through routes.py."""

from typing import Any

import gradio as gr

from webapp.http.language import Translator
from webapp.page import attachments, scan_view, viewer
from webapp.page.examples import EXAMPLES
from webapp.page.widgets import in_browser, part, signal


class Chat:
    def __init__(self, t: Translator, has_media: bool) -> None:
        with gr.Column(elem_id="scroller"):
            part("transcript")
            part("live")
            with gr.Row(elem_id="examples"):
                self.examples = [gr.Button(t(text), size="md", min_width=180) for text, _ in EXAMPLES]
        with gr.Row(elem_id="editing"):
            part("editing-note")
            self.cancel_edit = gr.Button(t("Cancel"), size="sm", scale=0)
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
        with gr.Row(elem_id="extras"):
            with gr.Accordion(t("Time range"), open=False, elem_id="range"):
                with gr.Row():
                    self.start = gr.Textbox(label=t("From"), placeholder="0:00", max_lines=1, min_width=90)
                    self.end = gr.Textbox(label=t("To"), placeholder=t("the end"), max_lines=1, min_width=90)
                hints = [
                    t("For your next message, or a retry: all the frames come from this part of the video."),
                    t("It runs across several videos. For a time of day, write @8:20:30."),
                    t("For a PDF, give the first and last page, or a list such as 1,3,7- in From."),
                ]
                gr.Markdown(" ".join(hints))
            with gr.Accordion(t("Webcam"), open=False):
                self.webcam = gr.Video(
                    label=t("Record a clip"),
                    sources=["webcam"],
                    include_audio=True,  # removing it, or mirroring, would need an ffmpeg program
                    webcam_options=gr.WebcamOptions(mirror=False),
                    height=220,
                )
            tools = scan_view.tools(t, has_media) + viewer.dialog(t) + attachments.clock_dialog(t)
            gr.HTML(tools, elem_id="tools", js_on_load=None, apply_default_css=False)

    def wire(self, title: gr.Textbox, generation: list[Any]) -> None:
        fields = [self.box, self.start, self.end, title]
        in_browser(signal("fields"), "changeFields(...values)", [*fields, *generation], [*fields, *generation])
        in_browser(self.box.submit, "send()")
        in_browser(self.box.change, "noteFiles(...values)", [self.box])
        in_browser(self.box.stop, "stop()")
        in_browser(self.cancel_edit.click, "cancelEdit()")
        in_browser(self.webcam.change, "attachRecording(...values)", [self.webcam], [self.webcam])
        for number, button in enumerate(self.examples):
            in_browser(button.click, f"example({number})")
