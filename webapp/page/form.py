"""The controls of the settings panel, and the way from their values to Settings and back."""

import functools
import json
import typing
from typing import Any

import gradio as gr

from models.checkpoints import disk
from models.checkpoints.catalogue import MODELS
from models.hardware import gpus
from models.hardware.cards import MOST_CARDS
from models.settings import COSTLY, Settings
from webapp.http.language import CHOICES, Translator
from webapp.page import saved_settings
from webapp.page.widgets import Changes
from webapp.state import AppState

AUTOMATIC_IF_EMPTY = ("context", "language_model", "model", "revision", "base_model")
_installed = functools.cache(gpus.installed)  # asking takes a process


def selectable_gpus() -> list[int]:
    allowed = gpus.allowed()
    return _installed() if allowed is None else allowed


def shown(name: str, value: Any) -> Any:
    """A setting as its control holds it."""
    if name == "thinking":
        return value == "on"
    return value if name in ("temperature", "top_p") else "" if value is None else str(value)


class Form:
    def __init__(self, state: AppState, t: Translator) -> None:
        self.state, self.t = state, t
        self.loading: dict[str, Any] = {}  # the controls that only an operator may use, by setting
        self.asking: dict[str, Any] = {}

    @property
    def generation_controls(self) -> list[Any]:
        return list(self.asking.values())

    def models(self, is_operator: bool) -> list[tuple[str, str]]:
        """Lists the models, those on the disk first. What the disk holds is for operators to see."""
        settings = self.state.manager.settings
        present = disk.models(settings.model_dir) if is_operator and not settings.is_remote else []
        labelled = [(self.t("{model} (on disk)", model=name), name) for name in present]
        return labelled + [(name, name) for name in MODELS if name not in present]

    def model_choice(self, label: str, value: str | None = None, info: str | None = None) -> gr.Dropdown:
        """Offers the listed models, and takes any other name as it is typed. static/panel.js sees to that."""
        return gr.Dropdown(
            list(MODELS), value=value, label=label, info=info, allow_custom_value=True, elem_classes="any-name"
        )

    def choice(self, name: str, label: str) -> gr.Dropdown:
        field = Settings.model_fields[name]
        choices = [(self.t(CHOICES.get(value, value)), value) for value in typing.get_args(field.annotation)]
        return gr.Dropdown(choices, value=field.default, label=label, filterable=False, min_width=130)

    def _limit(self, name: str) -> str | None:
        """Says how high --lock-settings lets a setting go."""
        limit = getattr(self.state.manager.settings, name)
        is_held = self.state.serving.lock_settings and name in COSTLY and limit
        return self.t("At most {limit:,}", limit=limit) if is_held else None

    def number(self, label: str, info: str | None = None) -> gr.Textbox:
        """Text, since an empty gr.Number reads as 0."""
        return gr.Textbox(label=label, info=info, placeholder=self.t("Automatic"), max_lines=1, min_width=130)

    def build_loading(self) -> None:
        t, controls = self.t, self.loading
        controls["model"] = self.model_choice(t("Model"), info=t("Or type any hub id or folder."))
        self.typed_for = gr.Textbox(visible=False)  # the model to which the revision and the base model belong
        with gr.Column(visible=not self.state.manager.settings.is_remote):
            self._build_placement()

    def build_loading_details(self) -> None:
        """The controls that few need. They go under the plan, so that it is in view."""
        t, controls = self.t, self.loading
        with gr.Column(visible=not self.state.manager.settings.is_remote):
            with gr.Row():
                for name, label, hint in (
                    ("revision", t("Revision"), "main"),
                    ("base_model", t("Base model"), t("Automatic")),
                ):
                    controls[name] = gr.Textbox(label=label, placeholder=hint, max_lines=1, min_width=130)
            with gr.Accordion(t("Precision, attention and context"), open=False, elem_id="loading-details"):
                with gr.Row():
                    controls["dtype"] = self.choice("dtype", t("Precision"))
                    controls["attention"] = self.choice("attention", t("Attention"))
                with gr.Row():
                    controls["context"] = self.number(t("Context, in tokens"))
                    controls["offload"] = self.choice("offload", t("Offload"))
                controls["language_model"] = gr.Textbox(label=t("Separate language model (Ziya)"), max_lines=1)
        for control in controls.values():  # until they are filled in, which would undo an early change
            control.interactive = False

    def wire(self) -> None:
        """Choosing another model empties the revision and the base model."""
        model, fields = self.loading["model"], [self.typed_for, self.loading["revision"], self.loading["base_model"]]
        script = f"""(model, was, ...typed) =>
            [model, ...typed.map((text) => (text && (model ?? "") !== (was ?? "") ? "" : {json.dumps(gr.skip())}))]"""
        model.change(None, [model, *fields], fields, js=script)

    def _build_placement(self) -> None:
        t, controls = self.t, self.loading
        any_gpu = [(str(gpu), gpu) for gpu in range(MOST_CARDS)]  # after a restart, Gradio checks values against these
        controls["gpus"] = gr.CheckboxGroup(
            any_gpu, label=t("Cards"), info=t("With none ticked, the CPU."), visible=False
        )
        with gr.Row():
            controls["placement"] = self.choice("placement", t("Placement"))
            controls["quantize"] = self.choice("quantize", t("Quantization"))
        controls["device_map"] = gr.Textbox(
            label=t("Device map"), info=t("JSON or a Python dict."), lines=6, max_lines=12, visible=False, elem_id="map"
        )

    def build_asking(self) -> None:
        t, controls = self.t, self.asking
        controls["system"] = gr.Textbox(label=t("System prompt"), lines=2)
        controls["thinking"] = gr.Checkbox(
            label=t("Thinking"), info=t("The model reasons first, if it can. That counts towards the longest answer.")
        )
        controls["speech"] = gr.Dropdown(
            [
                (t("Automatic"), "auto"),
                (t("Always listen"), "on"),
                (t("Subtitles only"), "subtitles"),
                (t("Off"), "off"),
            ],
            value="auto",
            label=t("Speech"),
            info=t("Subtitles come first. Automatic listens in a scan, and to short videos."),
            filterable=False,
        )
        controls["sampling"] = gr.Dropdown(
            [(t("Automatic"), "auto"), (t("Even"), "even"), (t("By the question"), "question")],
            value="auto",
            label=t("Choice of frames"),
            info=t("In a long video, Automatic spends the frames where the picture changes."),
            filterable=False,
        )
        controls["temperature"] = gr.Slider(0, 2, step=0.05, label=t("Temperature"), buttons=[])
        controls["top_p"] = gr.Slider(0.01, 1, value=1, step=0.01, label=t("Top-p"), buttons=[])
        labels = {
            "max_new_tokens": t("Longest answer"),
            "repetition_penalty": t("Repetition penalty"),
            "max_frames": t("Most frames"),
            "fps": t("Frames a second"),
            "max_pixels": t("Most pixels"),
            "seed": t("Seed"),
        }
        with gr.Row():
            controls |= {name: self.number(label, self._limit(name)) for name, label in labels.items()}
        for name, control in controls.items():
            control.interactive = False  # until they are filled in, as above
            control.elem_id = f"own-{name}"

    def _read_loading(self, values: Changes) -> dict[str, Any]:
        read = {name: values[control] for name, control in self.loading.items()}
        for name, value in read.items():
            if isinstance(value, str) and name != "device_map":
                read[name] = value.strip() or None
        return {name: value for name, value in read.items() if value is not None or name in AUTOMATIC_IF_EMPTY}

    def defaults(self, values: Changes) -> Settings:
        """The settings in force, with the generation settings that one user has typed."""
        typed = {name: values[control] for name, control in self.asking.items()}
        return saved_settings.as_typed(self.state.manager.settings, typed)

    def settings(self, values: Changes) -> Settings:
        """The settings in force, with the model and its placement as they are typed."""
        current, read = self.state.manager.settings, self._read_loading(values)
        ticked = read.pop("gpus", [])
        if sorted(ticked) != sorted(self._gpus(current)):
            read["gpus"] = ",".join(map(str, sorted(ticked))) or "cpu"
        if (values[self.typed_for] or "") != (values[self.loading["model"]] or ""):  # not emptied yet
            read["revision"] = read["base_model"] = None
        if current.draft_model and read["model"] != self.state.manager.model:  # it drafts for that model alone
            read["draft"] = "auto"
        if current.model is None and read["model"] == self.state.manager.model:
            read["model"] = None
        if read.get("placement") != "manual":
            read["device_map"] = None
        return current.replace(**read)

    def _gpus(self, settings: Settings) -> list[int]:
        named = gpus.select(settings.gpus)
        return selectable_gpus() if named is None else named

    def fill_asking(self, own: dict[str, Any]) -> Changes:
        values = {name: shown(name, own.get(name, getattr(self.state.manager.settings, name))) for name in self.asking}
        return {self.asking[name]: gr.update(value=value, interactive=True) for name, value in values.items()}

    def fill_loading(self, editable: bool) -> Changes:
        choices = [(f"GPU {gpu}", gpu) for gpu in selectable_gpus()]  # first, since a load may end while this looks
        models = self.models(editable)
        settings = self.state.manager.settings
        updates = {name: {"value": shown(name, getattr(settings, name))} for name in self.loading}
        updates["model"] = {"choices": models, "value": self.state.manager.model or None}
        updates["device_map"]["visible"] = settings.placement == "manual"
        updates["gpus"] = {"choices": choices, "value": self._gpus(settings), "visible": bool(choices)}
        changes = {self.loading[name]: gr.update(**update, interactive=editable) for name, update in updates.items()}
        return changes | {self.typed_for: updates["model"]["value"]}
