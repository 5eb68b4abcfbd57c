"""The left of the page: the list of saved conversations, and renaming, deleting and exporting the open one."""

import gradio as gr

from webapp.page.html import Templates
from webapp.page.widgets import html, in_browser


class Saved:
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
