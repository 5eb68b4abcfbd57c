"""A note or an error names a flag in the terminal. In the page, it names the field that does the same."""

import re
from collections.abc import Callable

from models.utils.i18n import Text

FIELDS = {
    "attention": Text("Attention"),
    "base-model": Text("Base model"),
    "clock": Text("Time of day"),
    "context": Text("Context"),
    "crop": Text("Look closer"),
    "device-map": Text("Device map"),
    "dtype": Text("Precision"),
    "find": Text("Thing to find"),
    "fps": Text("Frames a second"),
    "gpus": Text("Cards"),
    "language-model": Text("Separate language model (Ziya)"),
    "max-frames": Text("Most frames"),
    "max-new-tokens": Text("Longest answer"),
    "max-pixels": Text("Most pixels"),
    "model": Text("Model"),
    "pages": Text("Pages"),
    "placement": Text("Placement"),
    "quantize": Text("Quantization"),
    "repetition-penalty": Text("Repetition penalty"),
    "revision": Text("Revision"),
    "sampling": Text("Choice of frames"),
    "seed": Text("Seed"),
    "speech": Text("Speech"),
    "system": Text("System prompt"),
    "temperature": Text("Temperature"),
    "thinking": Text("Thinking"),
    "top-p": Text("Top-p"),
}
# The choices whose label differs from the flag's value.
CHOICES = {
    "auto": Text("Automatic"),
    "none": Text("None"),
    "balanced": Text("Balanced"),
    "fewest": Text("Fewest cards"),
    "single": Text("Single card"),
    "manual": Text("Manual map"),
    "accelerate": Text("Stock auto"),
    "even": Text("Even"),
    "question": Text("By the question"),
    "on": Text("Always listen"),
}
COMMANDS = {"`scan --find`": Text("A scan"), "`search`": Text("Search"), "`ask`": Text("the chat")}
FLAG = re.compile(rf"--({'|'.join(FIELDS)})(?![\w-])(?: ({'|'.join(CHOICES)}|[48]bit|b?float\d+|cpu|\{{\w+\}})(?!\w))?")
SERVERS_OWN = re.compile(r" ?[(（]--time-limit[)）]")  # which no user of the page can change


def with_labels(template: str, gettext: Callable[[str], str]) -> str:
    """It works on a template, so a file's name that looks like a flag is left as it is."""

    def labelled(flag: re.Match[str]) -> str:
        label, value = gettext(FIELDS[flag[1]]), flag[2] and gettext(CHOICES.get(flag[2], flag[2]))
        return f"“{label}: {value}”" if value else f"“{label}”"

    for command, label in COMMANDS.items():
        template = template.replace(command, gettext(label))
    return FLAG.sub(labelled, SERVERS_OWN.sub("", template)) if "--" in template else template
