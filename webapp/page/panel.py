"""The right of the page: the model's settings with their plan, each user's own settings, and the what-if planner."""

import asyncio
import contextlib
import json
import logging
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from typing import Any

import gradio as gr

from models.checkpoints.catalogue import MODELS
from models.errors import UserError, unavailable
from models.hardware.cards import Card, imagined
from models.notes import Note, Text, two_sentences
from models.placement.plan import Plan
from models.planning import USUAL, preview
from models.settings import OF_ONE_MODEL, Scenario, Settings
from models.suggestions import suggest
from webapp.http import logs
from webapp.page import plan_view, saved_settings
from webapp.page.form import Form
from webapp.page.html import Templates
from webapp.page.offered import OfferedModels
from webapp.page.widgets import NOT_ALLOWED, QUIET, Changes, html, in_browser, part, settled, signal, visitor
from webapp.state import ApplyOutcome, AppState

MODEL_TAB, GENERATION_TAB = "model", "generation"
# The browser decides, since someone may begin to change the controls while the server is being asked.
REFILL = f"""(updates, touched, model) => JSON.parse(updates).map((update, number) =>
    !touched || (number === 0 && !model) ? update : {json.dumps(gr.skip())})"""
LATEST = {"trigger_mode": "always_last", **QUIET}
log = logging.getLogger("shardchat")


class Panel:
    def __init__(self, state: AppState, view: Templates) -> None:
        self.state, self.manager, self.view, t = state, state.manager, view, view.t
        self.plans, self.form = view["plan"], Form(state, t)
        # These two are in the browser, so that they travel with the values that they speak of.
        self.filled, self.touched = gr.Checkbox(visible=False), gr.Checkbox(visible=False)
        self.refill = gr.Textbox(visible=False)  # what the Model tab's controls are to show after a load, as JSON
        with gr.Tabs():
            with gr.Tab(t("Model")):
                self.form.build_loading()
                self.apply_button = gr.Button(t("Apply"), variant="primary", size="md", interactive=False)
                self.outcome, self.notes = html("outcome"), html("panel-notes")
                with gr.Column(elem_id="plan"):
                    self.planned = html("planned")
                    part("in-use", view)  # which is empty while there is a preview that fits
                self.form.build_loading_details()
                self.offered = OfferedModels(state, view, self.form)
                self.more = html("more")
            with gr.Tab(t("Generation"), render_children=True):
                self.own_notes = html("own-notes", view["plan"].own_notes([]))
                self.form.build_asking()
                html("own-tools", view["plan"].own_tools(Settings().model_dump(include={"temperature", "top_p"})))
                self.share_button = gr.Button(t("Make these the defaults for everyone"), size="md", visible=False)
                self.shared = html("shared")
            with gr.Tab(t("What if")) as self.what_if_tab:
                html(
                    "what-if-hint", self.plans.hint(t("Would it fit on cards that you do not own? Nothing is loaded."))
                )
                self._build_what_if()
                self.suggest_button = gr.Button(t("What should I run? Suggest models"), size="md")
                self.suggested = html("suggested")
                self.what_if_plan = html("what-if")

    def _build_what_if(self) -> None:
        form, t = self.form, self.view.t
        model = form.model_choice(t("Model to try"), next(iter(MODELS)))
        names = t("Or their names: 2x3090,3060 · 4x23GiB · 23GiB@936")
        cards = gr.Textbox("2x8GiB", label=t("Free memory on each card"), info=names, max_lines=1)
        with gr.Row():
            quantize = form.choice("quantize", t("Quantization to try"))
            context = form.number(t("Context to try"))
        with gr.Row():
            offload = form.choice("offload", t("Offloading to try"))
            host_memory = form.number(t("Free host memory"))
        self.way_to_try = [model, quantize, offload, context]  # which a suggestion fills in
        self.machine_to_try = [cards, host_memory]

    def wire(self, page: gr.Blocks) -> None:
        self._wire_model(page)
        self._wire_generation(page)
        self.offered.wire(page)
        model, controls = self.way_to_try[0], [*self.way_to_try, *self.machine_to_try]
        changes = [control.change for control in controls]
        model.key_up(None, None, self.what_if_plan, js="() => ''")
        gr.on(changes, None, None, self.what_if_plan, js=f"() => {json.dumps(self.plans.planning())}")
        imagining = settled("imagine", [self.what_if_tab.select, model.blur, *changes])
        imagining(self.imagine, controls, self.what_if_plan, **LATEST)
        suggesting = self.suggest_button.click(self.suggest, self.machine_to_try, self.suggested, **LATEST)
        other_machine = [control.change for control in self.machine_to_try]
        gr.on(other_machine, None, None, self.suggested, js="() => ''", cancels=[suggesting])
        signal("chosen", "select")(_chosen, None, self.way_to_try, **QUIET)

    def _wire_model(self, page: gr.Blocks) -> None:
        controls, loaded = list(self.form.loading.values()), signal("loaded")
        fields = [*controls, self.form.typed_for]
        self.form.wire()
        typed, drawn = {*fields, self.filled}, [self.planned, self.more]
        filling = page.load(self.fill, outputs=[*fields, self.apply_button, self.notes, self.way_to_try[0]], **QUIET)
        filling.success(None, None, self.filled, js="() => true")
        filling.success(self.resume_apply, None, [self.outcome, self.apply_button], **QUIET)
        following = loaded(self.follow_model, None, [self.refill, self.notes], **LATEST)
        following.success(None, [self.refill, self.touched, self.form.loading["model"]], fields, js=REFILL)
        changes = [cause.change for cause in (*controls, self.filled)]
        outdate = f"(preview) => [preview && {json.dumps(self.plans.planning())}, '']"
        gr.on(changes, None, self.planned, drawn, js=outdate)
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
        filling = page.load(self.fill_generation, outputs=[*controls, self.share_button, self.own_notes], **QUIET)
        filling.success(self.resume_share, None, [self.shared, self.share_button], **QUIET)
        in_browser(filling.success, "generationFilled(...values)", controls)
        for name, control in self.form.asking.items():
            in_browser(control.change, f"prefer('{name}', ...values)", [control])
        gr.on([control.input for control in controls], None, None, self.shared, js="() => ''")
        self.share_button.click(self.share, set(controls), [self.shared, self.share_button], **QUIET)

    def fill(self, request: gr.Request) -> Changes:
        allowed = visitor(request).is_operator
        return self.form.fill_loading(allowed) | {
            self.apply_button: gr.update(interactive=allowed),
            self.notes: self._notes(allowed),
            self.way_to_try[0]: gr.update(choices=self.form.models(allowed)),
        }

    def _notes(self, is_operator: bool) -> str:
        return self.view.notes(self.state.start_notes if is_operator else [NOT_ALLOWED])

    def fill_generation(self, request: gr.Request) -> Changes:
        who = visitor(request)
        own, passed_over = saved_settings.preferences(self.state, who.owner)
        return self.form.fill_asking(own) | {
            self.share_button: gr.update(visible=who.is_operator),
            self.own_notes: self.plans.own_notes(passed_over),
        }

    def follow_model(self, request: gr.Request) -> Changes:
        """After a load the controls show what was loaded, unless someone is in the middle of changing them."""
        allowed = visitor(request).is_operator
        updates = self.form.fill_loading(allowed)
        in_order = [updates[field] for field in (*self.form.loading.values(), self.form.typed_for)]
        return {self.refill: json.dumps(in_order), self.notes: self._notes(allowed)}

    def show_editor(self, placement: str, text: str) -> Any:
        """The editor starts from the map in use."""
        plan = self.manager.backend and self.manager.backend.plan
        if placement == "manual" and not text and plan and not plan.commands:
            return gr.update(visible=True, value=json.dumps(plan.device_map, indent=1))
        return gr.update(visible=placement == "manual")

    def preview(self, values: Changes, request: gr.Request) -> Iterator[Changes]:
        """The bars first. What lies under them takes another plan."""
        current, backend, who = self.manager.settings, self.manager.backend, visitor(request)
        try:
            settings = self.form.settings(values) if values[self.filled] and who.is_operator else current
            if settings.loads_like(current) or settings.is_remote:
                plan = backend and backend.plan
                yield {self.planned: ""}
            else:
                yield {self.planned: self.plans.planning(), self.more: ""}
                plan = self._plan(settings, self.state.models.cards(settings))
                if settings.draft != current.draft:
                    plan.notes.append(
                        Note(
                            "{drafter} drafts only for the present model, and is left out.",
                            "draft_unused",
                            drafter=current.draft,
                        )
                    )
                heading = self.view.t("After Apply") if plan.fits else self.view.t("It does not fit")
                yield {self.planned: self.plans.drawing(plan, heading)}
            yield {self.more: self._more(settings, plan, with_exports=who.oversees) if plan else ""}
        except Exception as error:
            yield {self.planned: self._problem(error), self.more: ""}

    def _more(self, settings: Settings, plan: Plan, with_exports: bool = True) -> str:
        """Compares a plan with stock's. The server's own command names its folders, so only operators are given it."""
        comparison, cards = "", [share.card for share in plan.shares if share.card.gpu != "cpu"]
        if cards and settings.placement != "accelerate" and not plan.commands:
            same = {"offload": "none", "model": plan.model, "quantize": plan.quantize, "context": plan.shape.context}
            with contextlib.suppress(UserError):  # stock may have no map at all
                stock = self._plan(settings.replace(placement="accelerate", **same), cards)
                comparison = self.plans.comparison(plan, stock)
        if not (plan.fits and with_exports):
            return comparison
        return f"{comparison}{plan_view.exports(self.view, plan, settings, saved_settings.applied(self.state))}"

    async def apply(self, values: Changes, request: gr.Request) -> AsyncIterator[Changes]:
        if not visitor(request).is_operator:
            yield {self.outcome: self.view.error(NOT_ALLOWED)}
            return
        change = self._begin(MODEL_TAB, lambda: self.form.settings(values), ["backend", *self.form.loading], request)
        async for changes in self._follow(change, self.outcome, self.apply_button):
            yield changes
        if change.result().is_applied:
            yield {self.touched: False, self.notes: ""}

    async def share(self, values: Changes, request: gr.Request) -> AsyncIterator[Changes]:
        if not visitor(request).is_operator:
            yield {self.shared: self.view.error(NOT_ALLOWED)}
            return
        change = self._begin(GENERATION_TAB, lambda: self.form.defaults(values), self.form.asking, request)
        async for changes in self._follow(change, self.shared, self.share_button):
            yield changes

    async def resume_apply(self, request: gr.Request) -> AsyncIterator[Changes]:
        async for changes in self._resume(MODEL_TAB, self.outcome, self.apply_button, request):
            yield changes

    async def resume_share(self, request: gr.Request) -> AsyncIterator[Changes]:
        async for changes in self._resume(GENERATION_TAB, self.shared, self.share_button, request):
            yield changes

    async def _resume(self, tab: str, place: gr.HTML, button: gr.Button, request: gr.Request) -> AsyncIterator[Changes]:
        """Shows an operator who opens the page the latest change, if that is under way or went wrong."""
        change = self.state.latest_applies.get(tab)
        if change and visitor(request).is_operator and (not change.done() or change.result().problem):
            async for changes in self._follow(change, place, button):
                yield changes
        else:
            yield {place: gr.skip()}

    def _begin(
        self, tab: str, read: Callable[[], Settings], names: Collection[str], request: gr.Request
    ) -> asyncio.Future[ApplyOutcome]:
        """Starts a change, which outlasts the page that asked for it. The settings in `names` are saved."""
        who = visitor(request)
        log.info("applying settings %s", logs.about(who.sender))
        change = asyncio.ensure_future(asyncio.to_thread(self._put_in_force, tab, read, names, who.owner))
        self.state.latest_applies[tab] = change
        return change

    async def _follow(
        self, change: asyncio.Future[ApplyOutcome], place: gr.HTML, button: gr.Button
    ) -> AsyncIterator[Changes]:
        while not change.done():
            yield {place: self.view.progress(self.manager.progress), button: gr.update(interactive=False)}
            await asyncio.wait([change], timeout=0.25)
        problem = change.result().problem
        said = self.view.error(problem) if problem else self.view["common"].done(Text("Applied."))
        yield {place: said, button: gr.update(interactive=True)}

    def _checked(self, settings: Settings) -> Settings:
        """What the planner can refuse is refused before the present model is unloaded."""
        if not settings.loads_like(self.manager.settings) and not settings.is_remote:
            plan = self._plan(settings, self.state.models.cards(settings))
            if not plan.fits:
                raise UserError(plan.refusal)
        return settings

    def _put_in_force(self, tab: str, read: Callable[[], Settings], names: Collection[str], owner: str) -> ApplyOutcome:
        settings = None
        try:
            with self.state.applying:
                settings = read()
                self.manager.apply(self._checked(settings)).result()
        except Exception as error:
            return ApplyOutcome(False, self._say_not_applied(settings, _cause(error), tab))
        if tab == MODEL_TAB:
            self.state.start_notes.clear()
        try:
            saved_settings.save_applied(self.state, settings, names)
            if tab == GENERATION_TAB:
                saved_settings.follow_defaults(self.state, owner)
        except UserError as error:
            return ApplyOutcome(True, two_sentences(Text("It is applied, but a restart will undo it."), error.text))
        return ApplyOutcome(True)

    def _say_not_applied(self, settings: Settings | None, cause: Text, tab: str) -> Text:
        if settings and settings.model not in (None, self.manager.model):
            said = Text("The change to {model} was not applied. {cause}", model=settings.model, cause=cause)
        else:
            said = Text("The change was not applied. {cause}", cause=cause)
        if tab == MODEL_TAB and self.manager.backend:
            return two_sentences(said, Text("The previous model is still in use."))
        return said

    def imagine(
        self, model: str, quantize: str, offload: str, context: str, cards: str, host_memory: str, request: gr.Request
    ) -> Iterator[str]:
        t, who = self.view.t, visitor(request)
        yield self.plans.planning()
        try:
            model = (model or "").strip()
            if model not in (*MODELS, self.manager.model) and not who.is_operator:
                raise UserError("Choose a model from the list. Only an operator may name another.")
            own = self._own_settings(model, who.oversees)
            typed = {"model": model, "quantize": quantize, "offload": offload, "context": (context or "").strip()}
            settings = Settings.parse(typed | own)
            plan = self._plan(settings, imagined(cards or ""), _scenario(host_memory))
            drawing = self.plans.drawing(plan, t("It fits") if plan.fits else t("It does not fit"))
            yield drawing  # since the comparison with stock has to import torch
            yield f"{drawing}{self._more(settings, plan, with_exports=who.oversees or model in MODELS)}"
        except Exception as error:
            yield self._problem(error)

    def _own_settings(self, model: str, oversees: bool) -> dict[str, Any]:
        """The server's settings that a model to try needs. A listed one needs no folder, so it plans anywhere."""
        names: set[str] = set() if model in MODELS else {"model_dir"}
        if model == self.manager.model and (oversees or model not in MODELS):
            names.update(OF_ONE_MODEL)
        return self.manager.settings.model_dump(include=names)

    def suggest(self, cards: str, host_memory: str) -> Iterator[str]:
        yield self.view["common"].step(Text("Planning each listed model"))
        try:
            yield self.plans.suggestions(suggest(Settings(), imagined(cards or ""), _scenario(host_memory)))
        except Exception as error:
            yield self._problem(error)

    def _plan(self, settings: Settings, cards: list[Card], scenario: Scenario = USUAL) -> Plan:
        in_use = self.manager.backend and self.manager.backend.plan
        return preview(settings, cards, scenario, releases=in_use.offloaded_bytes if in_use else 0)

    def _problem(self, error: Exception) -> str:
        return self.view.error(_cause(error))


def _cause(error: Exception) -> Text:
    if not isinstance(error, UserError):
        log.error("The settings panel met an error", exc_info=error)
    return unavailable(error).text


def _scenario(host_memory: str) -> Scenario:
    return Scenario.parse({"host_memory": (host_memory or "").strip() or None})


def _chosen(choice: gr.SelectData) -> list[str]:
    """Gives the model, the quantization, the offloading and the context of a suggestion."""
    return [*map(str, json.loads(choice.value))]
