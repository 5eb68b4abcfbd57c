"""The model and the settings that made an answer, under it and in an export."""

import shlex
from html import escape
from typing import Any

from models.settings import flag
from webapp.http.language import Translator

NOT_FLAGS = ("version", "time")


def as_html(run: dict[str, Any], t: Translator) -> str:
    if not run:  # an answer that was stored before these were recorded, or one that never began
        return ""
    name = str(run["model"]).rstrip("/").rpartition("/")[2]
    heading = escape(f"{name} · {str(run['time'])[:16].replace('T', ' ')}")
    rows = "".join(f"<dt>{escape(key)}</dt><dd>{escape(str(value))}</dd>" for key, value in _known(run).items())
    copy = f'<button data-copy="{escape(as_flags(run))}" data-done="{t("Copied")}">{t("Copy as flags")}</button>'
    return (
        f'<details class="run"><summary>{heading}</summary><dl>{rows}</dl><div class="actions">{copy}</div></details>'
    )


def as_text(run: dict[str, Any]) -> str:
    return "\n".join(f"{key}: {value}" for key, value in _known(run).items())


def as_flags(run: dict[str, Any]) -> str:
    return shlex.join(f"{flag(key)}={value}" for key, value in _known(run).items() if key not in NOT_FLAGS)


def _known(run: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in run.items() if value not in (None, "")}
