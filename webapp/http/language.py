"""The page's wording, in English and Simplified Chinese. Text is worded as it is shown, so a saved note follows too."""

import functools
from collections.abc import Mapping
from pathlib import Path

from babel.messages.pofile import read_po

from models.notes import COMMANDS, Text, as_flag
from models.settings import SET_AT_LOADING

LANGUAGES = ("en", "zh")
LOCALE = Path(__file__).with_name("locale")
# The label of the control that does what an option or a command does.
LABELS = {
    "ask": Text("the chat"),
    "attention": Text("Attention"),
    "base_model": Text("Base model"),
    "clock": Text("Time of day"),
    "context": Text("Context"),
    "crop": Text("Look closer"),
    "device_map": Text("Device map"),
    "dtype": Text("Precision"),
    "find": Text("Thing to find"),
    "fps": Text("Frames a second"),
    "gpus": Text("Cards"),
    "language_model": Text("Separate language model (Ziya)"),
    "max_frames": Text("Most frames"),
    "max_new_tokens": Text("Longest answer"),
    "max_pixels": Text("Most pixels"),
    "host_memory": Text("Free host memory"),
    "model": Text("Model"),
    "offload": Text("Offload"),
    "pages": Text("Pages"),
    "placement": Text("Placement"),
    "quantize": Text("Quantization"),
    "repetition_penalty": Text("Repetition penalty"),
    "revision": Text("Revision"),
    "sampling": Text("Choice of frames"),
    "scan": Text("Scan"),
    "search": Text("Search"),
    "seed": Text("Seed"),
    "speech": Text("Speech"),
    "system": Text("System prompt"),
    "temperature": Text("Temperature"),
    "thinking": Text("Thinking"),
    "top_p": Text("Top-p"),
}
# The choices whose label differs from the flag's value.
CHOICES = {
    "auto": Text("Automatic"),
    "none": Text("None"),
    "experts": Text("Experts"),
    "balanced": Text("Balanced"),
    "fewest": Text("Fewest cards"),
    "single": Text("Single card"),
    "manual": Text("Manual map"),
    "accelerate": Text("Stock auto"),
    "even": Text("Even"),
    "question": Text("By the question"),
    "on": Text("Always listen"),
}


def preferred(accept_language: str) -> str:
    """Browsers list their languages in the order of preference."""
    offered = (word.strip()[:2].lower() for word in accept_language.split(","))
    return next((language for language in offered if language in LANGUAGES), "en")


@functools.cache
def _catalogue() -> tuple[dict[str, str], dict[str, str]]:
    """Gives the Chinese of every template, and the templates by the form in which earlier releases stored them."""
    with (LOCALE / "zh.po").open("rb") as file:
        messages = read_po(file)
    chinese = {str(one.id): str(one.string) for one in [*messages.obsolete.values(), *messages] if one.id}
    return chinese, {Text(template).worded(as_flag): template for template in chinese if "{@" in template}


class Translator:
    def __init__(self, language: str, is_operator: bool = True) -> None:
        self.language = language
        self._offered = LABELS.keys() if is_operator else LABELS.keys() - SET_AT_LOADING
        chinese, self._by_stored_form = _catalogue()
        self.catalogue = chinese if language == "zh" else {}

    def __call__(self, template: str, /, **values: object) -> str:
        """Words one of the page's own labels, or a Text that was made elsewhere."""
        return Text(template, **values).worded(self._label, self._gettext)

    def _gettext(self, template: str) -> str:
        template = self._by_stored_form.get(template, template)
        return self.catalogue.get(template) or template

    def _label(self, name: str, value: str) -> str | None:
        if name not in self._offered:
            return None
        if not value or name in COMMANDS:
            return f"“{self(LABELS[name])}”"
        return f"“{self(LABELS[name])}: {self(CHOICES[value]) if value in CHOICES else value}”"


translator = functools.cache(Translator)


def translator_for(headers: Mapping[str, str]) -> Translator:
    return translator(preferred(headers.get("accept-language", "")))
