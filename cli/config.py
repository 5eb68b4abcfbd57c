"""Gives a command's own flags, such as --prompt, their values from the file of --config."""

import argparse
from collections.abc import Mapping
from typing import Any

from models.config import FIELDS, read_config
from models.errors import UserError
from models.settings import flag, variable


def apply(namespace: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    """Also leaves all the file's values in `namespace.configured`. Keys for other commands are passed over."""
    commands = _commands(parser)
    own = {name: _own_flags(command) for name, command in commands.items()}
    metavars = {key: str(action.metavar or "") for flags in own.values() for key, action in flags.items()}
    namespace.configured = values = read_config(getattr(namespace, "config", None), metavars)
    for key, action in own[namespace.command].items():
        if key in values and getattr(namespace, action.dest) == action.default and variable(key) is None:
            setattr(namespace, action.dest, _value(action, key, values[key]))


def _commands(parser: argparse.ArgumentParser) -> Mapping[str, argparse.ArgumentParser]:
    return next(action.choices for action in parser._actions if isinstance(action, argparse._SubParsersAction))


def _own_flags(command: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    keys = {one.option_strings[-1][2:].replace("-", "_"): one for one in command._actions if one.option_strings}
    return {key: action for key, action in keys.items() if key not in (*FIELDS, "help", "config")}


def _value(action: argparse.Action, key: str, value: Any) -> Any:
    convert: Any = action.type or str
    try:
        if isinstance(action, argparse._AppendAction):
            return [*map(convert, value if isinstance(value, list) else [value])]
        if isinstance(value, list) and action.metavar == "LIST":
            value = ",".join(value)
        if isinstance(value, list) or isinstance(value, bool) != (action.nargs == 0):
            raise ValueError("it takes true or false" if action.nargs == 0 else "it takes one number or text")
        return value if action.nargs == 0 else convert(value)
    except (ValueError, argparse.ArgumentTypeError) as error:
        raise UserError(f"Bad value for {flag(key)} in the file of --config: {error}.") from None
