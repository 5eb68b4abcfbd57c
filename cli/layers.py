"""Gives a command's own flags, such as --prompt, their values from the variables or from the file of --config."""

import argparse
import shlex
from collections.abc import Mapping
from typing import Any

from models.config import FIELDS, read_config
from models.environment import PREFIX, read_variables
from models.errors import UserError
from models.settings import flag


def fill_in(namespace: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    """A flag that was not given is None. All the file's values are left in `namespace.configured`."""
    own = {name: _own_flags(command) for name, command in commands(parser).items()}
    metavars = {key: str(action.metavar or "") for flags in own.values() for key, action in flags.items()}
    namespace.configured = configured = read_config(namespace.config, metavars)
    unset = {key: action for key, action in own[namespace.command].items() if getattr(namespace, action.dest) is None}
    variables = read_variables(unset, [key for key, action in unset.items() if action.nargs == 0])
    for key, action in unset.items():
        value: Any = False if action.nargs == 0 else [] if _is_repeatable(action) else None
        try:
            if key in variables:
                value = _converted(action, shlex.split(variables[key]) if _is_repeatable(action) else variables[key])
            elif key in configured:
                value = _converted(action, configured[key])
        except (ValueError, argparse.ArgumentTypeError) as error:
            where = PREFIX + key.upper() if key in variables else f"{flag(key)} in the file of --config"
            raise UserError(f"Bad value for {where}: {error}.") from None
        setattr(namespace, action.dest, value)


def commands(parser: argparse.ArgumentParser) -> Mapping[str, argparse.ArgumentParser]:
    return next(action.choices for action in parser._actions if isinstance(action, argparse._SubParsersAction))


def _own_flags(command: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    keys = {one.option_strings[-1][2:].replace("-", "_"): one for one in command._actions if one.option_strings}
    return {key: action for key, action in keys.items() if key not in (*FIELDS, "help", "config")}


def _is_repeatable(action: argparse.Action) -> bool:
    return isinstance(action, argparse._AppendAction)


def _converted(action: argparse.Action, value: Any) -> Any:
    convert: Any = action.type or str
    if _is_repeatable(action):
        return [*map(convert, value if isinstance(value, list) else [value])]
    if isinstance(value, list) and action.metavar == "LIST":
        value = ",".join(value)
    if isinstance(value, list) or isinstance(value, bool) != (action.nargs == 0):
        raise ValueError("it takes true or false" if action.nargs == 0 else "it takes one number or text")
    return value if action.nargs == 0 else convert(value)
