"""--config: a TOML file whose keys are the flags' names."""

import difflib
import os
import tomllib
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .environment import read_variables
from .errors import UserError, gist
from .notes import flag
from .settings import COMMAND_LINE_ONLY, Serving, Settings

EXTRA_MODEL = "extra_model"
PATHS = ("FILE", "FOLDER")
FIELDS = Settings.model_fields | Serving.model_fields


def read_config(named: str | os.PathLike[str] | None, others: Mapping[str, str] | None = None) -> dict[str, Any]:
    """The values in the file that is named, or else in SHARDCHAT_CONFIG's, by field.

    `others` has the metavar of each further key that is allowed.
    """
    if not (source := named or read_variables(["config"]).get("config")):
        return {}
    path = Path(os.path.expanduser(source)).absolute()
    metavars = {**(others or {}), **{name: field.title or "" for name, field in FIELDS.items()}}
    values: dict[str, Any] = {}
    for key, value in _parse(path).items():
        name = key.replace("-", "_")
        if name not in metavars or (isinstance(value, dict) and name != EXTRA_MODEL):
            raise _unknown(path, key, value, list(metavars))
        if name in values:
            raise UserError("{file} gives {flag} twice.", file=path, flag=flag(name))
        try:
            values[name] = _as_a_flag(name, value, metavars[name], path.parent)
        except UserError as error:
            raise UserError("In {file}: {problem}", file=path, problem=error.text) from None
        own_flags = [extra["flags"] for extra in values[name]] if name == EXTRA_MODEL else [{name: value}]
        if not named and (switches := [one for one in COMMAND_LINE_ONLY if any(own.get(one) for own in own_flags)]):
            raise UserError(
                "{file} sets {flag}, which no variable may switch on. Name the file with {@config}, and not with "
                "SHARDCHAT_CONFIG.",
                file=path,
                flag=flag(switches[0]),
            )
    return values


def _parse(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError("{file} cannot be read ({cause}).", file=path, cause=error.strerror) from None
    except ValueError as error:
        raise UserError("{file} is not TOML in UTF-8 ({cause}).", file=path, cause=gist(error)) from None


def _unknown(path: Path, key: str, value: object, names: list[str]) -> UserError:
    if isinstance(value, dict):
        return UserError("{file} has a table, {table}. Write each flag at the top level.", file=path, table=f"[{key}]")
    if close := difflib.get_close_matches(key.replace("-", "_"), names, 1):
        return UserError("{file} has an unknown key, '{key}'. Is it '{close}'?", file=path, key=key, close=close[0])
    return UserError("{file} has an unknown key, '{key}'. The keys are the flags' names.", file=path, key=key)


def _as_a_flag(name: str, value: Any, metavar: str, folder: Path) -> Any:
    """Gives a value as the command line would: a switch, a text, or a list of texts."""

    def text(one: Any) -> Any:
        if isinstance(one, list | dict) or (isinstance(one, bool) and metavar):
            raise UserError("{flag} takes one number or text, and not {value}.", flag=flag(name), value=one)
        if isinstance(one, bool):
            return one
        beside = folder / os.path.expanduser(str(one))
        may_be_a_path = metavar == "ID" or name in ("vllm", "watch")
        is_a_path = metavar in PATHS or (may_be_a_path and (os.path.exists(beside) or str(one).startswith(".")))
        return str(beside) if one != "" and is_a_path else str(one)

    if name == EXTRA_MODEL:
        return [_extra_model(one, folder) for one in (value if isinstance(value, list) else [value])]
    if name not in FIELDS:
        return [*map(text, value)] if isinstance(value, list) else text(value)
    if typing.get_origin(FIELDS[name].annotation) is tuple:
        value = [*map(text, value if isinstance(value, list) else [value])]
    else:
        value = ",".join(map(str, value)) if metavar == "LIST" and isinstance(value, list) else text(value)
    if name != "operator":  # which depends on --auth, and that may come from elsewhere
        (Settings if name in Settings.model_fields else Serving).parse({name: value})
    return value


def _extra_model(given: Any, folder: Path) -> dict[str, Any]:
    """Reads a model's name, or a table with its `model` and its own flags."""
    flags = {}
    for key, value in (given if isinstance(given, dict) else {"model": given}).items():
        if (name := key.replace("-", "_")) not in Settings.model_fields:
            raise UserError(
                "{table} has the key '{key}', which is no flag of a model. Write each as {table}, with a key 'model'.",
                table="[[extra-model]]",
                key=key,
            )
        flags[name] = _as_a_flag(name, value, FIELDS[name].title or "", folder)
    if not flags.get("model"):
        raise UserError("Each {table} needs a key 'model'.", table="[[extra-model]]")
    return {"model": flags.pop("model"), "flags": flags}
