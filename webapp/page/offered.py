"""The settings panel's list of the models that are on offer besides the default."""

import logging

import gradio as gr

from models.errors import UserError
from models.notes import Text
from webapp.http import logs
from webapp.page import saved_settings
from webapp.page.form import Form
from webapp.page.html import Templates
from webapp.page.widgets import NOT_ALLOWED, QUIET, Changes, html, visitor
from webapp.state import AppState

log = logging.getLogger("shardchat")


class OfferedModels:
    def __init__(self, state: AppState, view: Templates, form: Form) -> None:
        self.state, self.view, self.form, t = state, view, form, view.t
        with gr.Accordion(t("More models on offer"), open=False, visible=False, elem_id="offered") as self.section:
            self.names = gr.Dropdown(
                [],
                label=t("Extra models"),
                info=t("Anyone can choose one of these for a conversation. Each is loaded when it is asked for."),
                multiselect=True,
                allow_custom_value=True,
            )
            self.button = gr.Button(t("Offer these"), size="md")
            self.outcome = html("offered-outcome")

    def wire(self, page: gr.Blocks) -> None:
        page.load(self.fill, outputs=[self.section, self.names], **QUIET)
        self.names.input(None, None, self.outcome, js="() => ''")
        self.button.click(self.offer, self.names, self.outcome, **QUIET)

    def fill(self, request: gr.Request) -> Changes:
        if not visitor(request).is_operator:
            return {self.section: gr.update(visible=False)}
        offered = [offer.key for offer in self.state.models.offers[1:]]
        names = gr.update(choices=self.form.models(is_operator=True), value=offered)
        return {self.section: gr.update(visible=True), self.names: names}

    def offer(self, names: list[str] | None, request: gr.Request) -> str:
        who = visitor(request)
        if not who.is_operator:
            return self.view.error(NOT_ALLOWED)
        log.info("offering models %s", logs.about(who.sender))
        try:
            with self.state.applying:
                saved_settings.offer_models(self.state, [name.strip() for name in names or [] if name.strip()])
        except UserError as error:
            return self.view.error(error.text)
        return str(self.view["common"].done(Text("Applied.")))
