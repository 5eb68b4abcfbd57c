"""Which of an item's keys are options of its question, and which only look like one."""

import contextlib
import difflib
import functools
import re
from typing import Any

from ...errors import UserError
from ...settings import Generation, Settings
from ..options import FORM, SELECTION

OPTIONS = frozenset({*Generation.model_fields, *SELECTION, *FORM})
LOADING = frozenset(Settings.model_fields) - OPTIONS
ALIASES = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), "max_new_tokens"),
    "repeat_penalty": "repetition_penalty",
    "enable_thinking": "thinking",
    "system_prompt": "system",
    "from": "start",
    "to": "end",
}
CANNOT_BE_HONOURED = {"tools", "tool_choice", "functions", "audio", "audios", "logit_bias", "num_beams"}
SHORTEST_MISSPELT = 8  # letters of an option. Shorter ones are too like other words: `speed` is no `seed`


@functools.lru_cache(1024)
def canonical(key: str) -> str:
    """`Max-Tokens` is `max_new_tokens`."""
    plain = re.sub(r"[\s-]+", "_", key.strip().lstrip("-").lower())
    return ALIASES.get(plain, plain)


def check_is_no_option(key: str, value: Any) -> None:
    """A `context` of 4096 is our setting, and one that holds a paragraph is the dataset's own."""
    name = canonical(key)
    if name in LOADING and _is_valid_setting(name, value):
        raise UserError("'{key}' is settled when the model is loaded, so one item cannot have its own.", key=key)
    if name in CANNOT_BE_HONOURED and value not in ("", "[]", [], {}):
        raise UserError("A batch cannot honour '{key}'. Leave it out.", key=key)
    if meant := _misspelt(name):
        raise UserError("There is no option '{key}'. Did you mean '{meant}'?", key=key, meant=meant)


def _is_valid_setting(name: str, value: Any) -> bool:
    with contextlib.suppress(UserError):
        return bool(Settings.parse({name: value}))
    return isinstance(value, int) or name in ("quantize", "dtype")


@functools.lru_cache(1024)
def _misspelt(name: str) -> str:
    long = [option for option in (*OPTIONS, *ALIASES) if len(option) >= SHORTEST_MISSPELT]
    squeezed = {option.replace("_", ""): option for option in OPTIONS}
    return squeezed.get(name) or next(iter(difflib.get_close_matches(name, long, 1, cutoff=0.87)), "")
