"""The left of the page: the list of saved conversations, and renaming, deleting and exporting the open one."""

import json
from typing import Any

import gradio as gr

from webapp.page.chat import Changes, Chat
from webapp.page.tab import Tab
from webapp.page.transcript import Transcript
from webapp.page.widgets import QUIET, html
from webapp.site import Site


class Saved:
    def __init__(self, site: Site, view: Transcript) -> None:
        self.site, self.view, t = site, view, view.t
        self.new = gr.Button(t("New chat"), variant="primary", size="md")
        if not site.history.enabled:
            gr.Markdown(t("This server stores no conversations. Export one to keep it."))
        self.titles = html("titles")
        with gr.Column(elem_id="current"):  # page.css hides it while the conversation is empty
            self.title = gr.Textbox(label=t("Title"), max_lines=1)
            with gr.Row():
                self.rename = gr.Button(t("Rename"), size="sm", min_width=80)
                self.delete = gr.Button(t("Delete"), size="sm", min_width=80, variant="stop")
            self.exports = {
                "md": gr.Button(t("Export as Markdown"), size="sm"),
                "json": gr.Button(t("Export as JSON"), size="sm"),
            }
        self.download = gr.JSON(visible=False)
        self.confirmed = gr.Checkbox(visible=False)
        self.outputs = [self.titles, self.title]

    def redraw(self, tab: Tab) -> Changes:
        """The title is sent only when it has changed, since someone may be typing another."""
        before, tab.title_shown = tab.title_shown, (tab.conversation.id, tab.conversation.title)
        return {
            self.titles: self.view.titles(self.site.history.titles(tab.owner), tab.conversation.id),
            self.title: gr.skip() if tab.title_shown == before else tab.conversation.title,
        }

    def wire(self, page: gr.Blocks, chat: Chat) -> None:
        t, shown = self.view.t, {"outputs": chat.outputs, **QUIET}

        def opened(tab: Tab | None, request: gr.Request, conversation: str | None) -> Changes:
            (tab := chat.tab(tab, request)).open(conversation)
            return chat.redraw(tab)

        def load(request: gr.Request) -> Changes:
            return opened(None, request, request.query_params.get("c"))

        def new(tab: Tab | None, request: gr.Request) -> Changes:
            return opened(tab, request, None)

        def select(tab: Tab | None, request: gr.Request, event: gr.EventData) -> Changes:
            return opened(tab, request, str(event.value))

        def rename(tab: Tab | None, title: str, request: gr.Request) -> Changes:
            (tab := chat.tab(tab, request)).rename(title)
            return self.redraw(tab) | {self.title: tab.conversation.title}

        def delete(tab: Tab | None, confirmed: bool, request: gr.Request) -> Changes:
            tab = chat.tab(tab, request)
            if confirmed:
                tab.delete()
            return chat.redraw(tab)

        def export(tab: Tab | None, request: gr.Request, event: gr.EventData) -> dict[str, Any]:
            tab, is_json = chat.tab(tab, request), event.target is self.exports["json"]
            text = tab.as_json() if is_json else tab.as_markdown({"user": t("You"), "assistant": t("Answer")})
            return {"name": f"{tab.conversation.title or 'chat'}.{'json' if is_json else 'md'}", "text": text}

        page.load(load, **shown)
        self.new.click(new, chat.state, **shown)
        self.titles.select(select, chat.state, **shown)
        gr.on([self.rename.click, self.title.submit], rename, [chat.state, self.title], **shown)
        question = json.dumps(t("Delete this conversation and its files?"))
        self.delete.click(delete, [chat.state, self.confirmed], js=f"(tab) => [tab, confirm({question})]", **shown)
        exported = gr.on([button.click for button in self.exports.values()], export, chat.state, self.download, **QUIET)
        exported.success(None, self.download, js="(file) => { shardchat.save(file.name, file.text) }")
