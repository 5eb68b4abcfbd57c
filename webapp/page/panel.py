"""The right of the page: the model's settings with their plan, each user's own settings, and the what-if planner."""

import asyncio
import contextlib
import json
import logging
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from typing import Any

import gradio as gr

from models.checkpoints.catalogue import MODELS
from models.conversation import Progress
from models.errors import UserError, unavailable
from models.hardware.cards import Card, imagined
from models.notes import Text, two_sentences
from models.placement.plan import Plan
from models.settings import Settings
from webapp.http import logs
from webapp.page import plan_view, saved_settings
from webapp.page.form import Form
from webapp.page.html import Templates
from webapp.page.widgets import QUIET, Changes, html, in_browser, part, settled, signal, visitor
from webapp.state import AppState

NOT_ALLOWED = Text("Only an operator may change the model or its placement.")
LATEST = {"trigger_mode": "always_last", **QUIET}
log = logging.getLogger("shardchat")


class Panel:
    def __init__(self, state: AppState, view: Templates) -> None:
        self.state, self.manager, self.view, t = state, state.manager, view, view.t
        self.plans, self.form = view["plan"], Form(state, t)
        # These two are in the browser, so that they travel with the values that they speak of.
        self.filled, self.touched = gr.Checkbox(visible=False), gr.Checkbox(visible=False)
        with gr.Tabs():
            with gr.Tab(t("Model")):
                self.form.build_loading()
                self.apply_button = gr.Button(t("Apply"), variant="primary", size="md", interactive=False)
                self.outcome, self.notes = html("outcome"), html("panel-notes")
                with gr.Column(elem_id="plan"):
                    part("in-use", view)  # which is empty while there is a preview
                    self.planned = html("planned")
                self.form.build_loading_details()
                self.more = html("more")
            with gr.Tab(t("Generation"), render_children=True):
                self.form.build_asking()
                self.share_button = gr.Button(t("Make these the defaults for everyone"), size="md", visible=False)
                self.shared = html("shared")
            with gr.Tab(t("What if")) as self.what_if_tab:
                gr.Markdown(t("Would it fit on cards that you do not own? Nothing is loaded."))
                self.what_if = [
                    gr.Dropdown(
                        list(MODELS), value=next(iter(MODELS)), label=t("Model to try"), allow_custom_value=True
                    ),
                    gr.Textbox(
                        "2x8GiB",
                        label=t("Free memory on each card"),
                        info=t("Or their names: 2x3090,3060 · 4x23GiB · 23GiB@936"),
                        max_lines=1,
                    ),
                    self.form.choice("quantize", t("Quantization to try")),
                    self.form.number(t("Context to try")),
                ]
                self.suggest_button = gr.Button(t("What should I run? Suggest models"), size="md")
                self.suggested = html("suggested")
                self.what_if_plan = html("what-if")

    def wire(self, page: gr.Blocks) -> None:
        self._wire_model(page)
        self._wire_generation(page)
        model = self.what_if[0]
        changes = [control.change for control in self.what_if]
        gr.on([*changes, model.key_up], None, None, self.what_if_plan, js="() => ''")
        imagining = settled("imagine", [self.what_if_tab.select, model.blur, *changes])
        imagining(self.imagine, self.what_if, self.what_if_plan, **LATEST)
        suggesting = self.suggest_button.click(self.suggest, self.what_if[1:], self.suggested, **LATEST)
        gr.on(changes[1:], None, None, self.suggested, js="() => ''", cancels=[suggesting])
        signal("chosen", "select")(_chosen, None, model, **QUIET)

    def _wire_model(self, page: gr.Blocks) -> None:
        controls, loaded = list(self.form.loading.values()), signal("loaded")
        fields = [*controls, self.form.typed_for]
        self.form.wire()
        typed, drawn = {*fields, self.filled}, [self.planned, self.more]
        filling = page.load(self.fill, outputs=[*fields, self.apply_button, self.notes, self.what_if[0]], **QUIET)
        filling.success(None, None, self.filled, js="() => true")
        following = loaded(self.follow_model, {*typed, self.touched}, [*fields, self.notes], **LATEST)
        changes = [cause.change for cause in (*controls, self.filled)]
        settled("preview", [following.then, *changes])(self.preview, typed, drawn, **LATEST)
        edits = [*(control.input for control in controls), self.form.loading["model"].key_up]
        gr.on(edits, None, None, [self.touched, self.outcome], js="() => [true, '']")
        placement, editor = self.form.loading["placement"], self.form.loading["device_map"]
        placement.change(self.show_editor, [placement, editor], editor, **QUIET)
        self.apply_button.click(
            self.apply, set(fields), [self.outcome, self.apply_button, self.touched, self.notes], **QUIET
        )

    def _wire_generation(self, page: gr.Blocks) -> None:
        controls = self.form.generation_controls
        filling = page.load(self.fill_generation, outputs=[*controls, self.share_button], **QUIET)
        in_browser(filling.success, "generationFilled(...values)", controls)
        for name, control in self.form.asking.items():
            in_browser(control.change, f"prefer('{name}', ...values)", [control])
        gr.on([control.change for control in controls], None, None, self.shared, js="() => ''")
        self.share_button.click(self.share, set(controls), [self.shared, self.share_button], **QUIET)

    def fill(self, request: gr.Request) -> Changes:
        allowed = visitor(request).is_operator
        return self.form.fill_loading(allowed) | {
            self.apply_button: gr.update(interactive=allowed),
            self.notes: self._notes(allowed),
            self.what_if[0]: gr.update(choices=self.form.models(allowed)),
        }

    def _notes(self, is_operator: bool) -> str:
        return self.view.notes(self.state.start_notes if is_operator else [NOT_ALLOWED])

    def fill_generation(self, request: gr.Request) -> Changes:
        who = visitor(request)
        return self.form.fill_asking(who.owner) | {self.share_button: gr.update(visible=who.is_operator)}

    def follow_model(self, values: Changes, request: gr.Request) -> Changes:
        """After a load the controls show what was loaded, unless someone is in the middle of changing them."""
        allowed, model = visitor(request).is_operator, self.form.loading["model"]
        changes = {self.notes: self._notes(allowed)}
        if not values[self.touched]:
            return changes | self.form.fill_loading(allowed)
        return changes if values[model] or not self.manager.model else changes | {model: self.manager.model}

    def show_editor(self, placement: str, text: str) -> Any:
        """The editor starts from the map in use."""
        plan = self.manager.backend and self.manager.backend.plan
        if placement == "manual" and not text and plan and not plan.commands:
            return gr.update(visible=True, value=json.dumps(plan.device_map, indent=1))
        return gr.update(visible=placement == "manual")

    def preview(self, values: Changes, request: gr.Request) -> Iterator[Changes]:
        """The bars first. What lies under them takes another plan."""
        current, backend = self.manager.settings, self.manager.backend
        try:
            settings = self.form.settings(values) if values[self.filled] and visitor(request).is_operator else current
            if settings.loads_like(current) or settings.is_remote:
                plan = backend and backend.plan
                yield {self.planned: ""}
            else:
                plan = _make_plan(settings, self.manager.cards(settings))
                yield {self.planned: self.plans.drawing(plan, self.view.t("After Apply"))}
            yield {self.more: self._more(settings, plan) if plan else ""}
        except Exception as error:
            yield {self.planned: self._problem(error), self.more: ""}

    def _more(self, settings: Settings, plan: Plan) -> str:
        comparison, cards = "", [share.card for share in plan.shares if share.card.gpu != "cpu"]
        if cards and settings.placement != "accelerate" and not plan.commands:
            same = {"model": plan.model, "quantize": plan.quantize, "context": plan.shape.context}
            with contextlib.suppress(UserError):  # stock may have no map at all
                stock = _make_plan(settings.replace(placement="accelerate", **same), cards)
                comparison = self.plans.comparison(plan, stock)
        exports = plan_view.exports(self.view, plan, settings, saved_settings.applied(self.state)) if plan.fits else ""
        return f"{comparison}{exports}"

    async def apply(self, values: Changes, request: gr.Request) -> AsyncIterator[Changes]:
        names = ["backend", *self.form.loading]
        async for outcome, applied in self._put_in_force(lambda: self.form.settings(values), names, request):
            changes = {self.outcome: outcome, self.apply_button: gr.update(interactive=applied is not None)}
            yield changes | ({self.touched: False, self.notes: ""} if applied else {})

    async def share(self, values: Changes, request: gr.Request) -> AsyncIterator[Changes]:
        async for outcome, applied in self._put_in_force(lambda: self.form.defaults(values), self.form.asking, request):
            if applied:
                with contextlib.suppress(UserError):  # then they stay that user's own too
                    await asyncio.to_thread(saved_settings.follow_defaults, self.state, visitor(request).owner)
            yield {self.shared: outcome, self.share_button: gr.update(interactive=applied is not None)}

    async def _put_in_force(
        self, read: Callable[[], Settings], names: Collection[str], request: gr.Request
    ) -> AsyncIterator[tuple[str, bool | None]]:
        """Gives what to show, and with the last of that whether it worked. The settings in `names` are saved."""
        if not visitor(request).is_operator:
            yield self.view.error(NOT_ALLOWED), None
            return
        log.info("applying settings %s", logs.about(visitor(request).sender))
        try:
            yield self.view.progress(Progress("start")), None
            task = asyncio.ensure_future(asyncio.to_thread(self._load_and_save, read, names))  # outlasts the tab
            while not (await asyncio.wait([task], timeout=0.25))[0]:
                yield self.view.progress(self.manager.progress), None
            unsaved = task.result()
        except Exception as error:
            kept: list[str] = [Text("The previous model is still in use.")] if self.manager.backend else []
            yield f"{self._problem(error)}{self.view.notes(kept)}", False
        else:
            yield self.view.error(unsaved) if unsaved else self.view["common"].done(Text("Applied.")), True

    def _checked(self, settings: Settings) -> Settings:
        """What the planner can refuse is refused before the present model is unloaded."""
        if not settings.loads_like(self.manager.settings) and not settings.is_remote:
            plan = _make_plan(settings, self.manager.cards(settings))
            if not plan.fits:
                raise UserError(plan.refusal)
        return settings

    def _load_and_save(self, read: Callable[[], Settings], names: Collection[str]) -> str:
        """Returns why the settings are not saved, if they are in force but not saved."""
        with self.state.applying:
            self.manager.apply(settings := self._checked(read())).result()
        if "model" in names:
            self.state.start_notes.clear()
        try:
            saved_settings.save_applied(self.state, settings, names)
        except UserError as error:
            return two_sentences(Text("It is applied, but a restart will undo it."), error.text)
        return ""

    def imagine(self, model: str, cards: str, quantize: str, context: str, request: gr.Request) -> str:
        t = self.view.t
        try:
            if model not in (*MODELS, self.manager.model) and not visitor(request).is_operator:
                raise UserError("Choose a model from the list. Only an operator may name another.")
            current = self.manager.settings
            kept = {"model_dir", *(saved_settings.OF_ONE_MODEL if model == self.manager.model else ())}
            settings = _to_try(quantize, context).replace(model=model, **current.model_dump(include=kept))
            plan = _make_plan(settings, imagined(cards or ""))
            heading = t("It fits") if plan.fits else t("It does not fit")
            return f"{self.plans.drawing(plan, heading)}{self._more(settings, plan)}"
        except Exception as error:
            return self._problem(error)

    def suggest(self, cards: str, quantize: str, context: str) -> Iterator[str]:
        yield self.view["common"].step(Text("Planning each listed model"))
        from models.suggestions import suggest  # imports torch, as below

        try:
            yield self.plans.suggestions(suggest(_to_try(quantize, context), imagined(cards or "")))
        except Exception as error:
            yield self._problem(error)

    def _problem(self, error: Exception) -> str:
        if not isinstance(error, UserError):
            log.error("The settings panel met an error", exc_info=error)
        return self.view.error(unavailable(error).text)


def _to_try(quantize: str, context: str) -> Settings:
    return Settings.parse({"quantize": quantize, "context": (context or "").strip() or None})


def _chosen(choice: gr.SelectData) -> str:
    return str(choice.value)


def _make_plan(settings: Settings, cards: list[Card]) -> Plan:
    from models.planning import make_plan  # imports torch, which the page need not wait for

    return make_plan(settings, cards)[1]
