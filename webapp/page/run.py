"""The model and the settings that made an answer, under it and in an export."""

import shlex
from typing import Any

from models.notes import flag

NOT_FLAGS = ("version", "time")


def as_text(run: dict[str, Any]) -> str:
    return "\n".join(f"{key}: {value}" for key, value in known(run).items())


def as_flags(run: dict[str, Any]) -> str:
    return shlex.join(f"{flag(key)}={value}" for key, value in known(run).items() if key not in NOT_FLAGS)


def known(run: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in run.items() if value not in (None, "")}
