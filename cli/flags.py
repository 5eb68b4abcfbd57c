"""Reads what a command was given: as flags, as variables, or in the file of --config. It imports nothing heavy."""

import argparse
import os
import re
import shlex
import sys
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from pydantic.fields import FieldInfo

from models import __version__
from models.config import FIELDS, read_config
from models.environment import PREFIX, read_variables
from models.errors import UserError
from models.media.footage.time_range import Bound, TimeRange, read_bound
from models.notes import flag
from models.selection import Crop, Selection
from models.settings import Options, Scenario, Serving, Settings, layered, with_device_map
from models.structured.schema import read_schema
from models.utils.cache import Cache
from models.utils.pages import parse_pages
from models.utils.units import format_size

Chosen = TypeVar("Chosen", bound=Options)
COMMANDS = {
    "serve": "Serve the page and the API. This is what runs without a command.",
    "ask": "Stream one answer.",
    "scan": "Watch a video of any length: describe it, or find a thing in it.",
    "search": "Rank the moments of any amount of footage by words or by a picture.",
    "watch": "Follow live cameras or a recorder's folder, and tell when a thing is in view.",
    "batch": "Ask about each file in some folders, or run a dataset.",
    "plan": "Show where a model would go, without loading it.",
    "doctor": "Test the cards, the copies between them and the compiled packages.",
    "pull": "Download a model from the hub, or bring it up to date.",
    "backup": "Write the data folder to one tar archive, also while it is served.",
    "users": "Manage the accounts of --data-dir. The first one closes the server to all without one.",
    "keys": "Print a new API key for an account, or end all of its keys.",
    "usage": "Show tokens and card time by user and day.",
}
# A Hugging Face Space is public, and has no command line.
SPACE_DEFAULTS = {
    "host": "0.0.0.0",
    "lock_settings": True,
    "no_history": True,
    "max_upload": "200MiB",
    "max_duration": 600,
    "max_attachments": 4,
    "max_queue": 8,
    "max_new_tokens": 256,
    "max_frames": 8,
    "max_pixels": 512 * 512,
    "time_limit": 180,
}
GRADIO_VARIABLES = {
    "host": "GRADIO_SERVER_NAME",
    "port": "GRADIO_SERVER_PORT",
    "root_path": "GRADIO_ROOT_PATH",
    "share": "GRADIO_SHARE",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def choices_of(annotation: Any) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return []


def describe(name: str, field: FieldInfo) -> str:
    default = field.default
    if default in (None, "", ()) or isinstance(default, bool | Path):
        return str(field.description)
    shown = format_size(default).replace(".0 ", "") if field.title == "SIZE" else default
    return f"{field.description} Default: {shown}."


def _add_options(parser: Any, options: type[Options]) -> None:
    for name, field in options.model_fields.items():
        details: dict[str, Any] = {"metavar": field.title}
        if field.annotation is bool:
            details = {"action": "store_true"}
        elif choices := choices_of(field.annotation):
            details = {"choices": choices}
        elif typing.get_origin(field.annotation) is tuple:
            details["action"] = "append"
        parser.add_argument(flag(name), default=argparse.SUPPRESS, help=describe(name, field), **details)


def build_parser() -> Parser:
    parser = Parser(
        prog="shardchat",
        description="Chat about videos and images with a vision-language model, spread over your GPUs.",
        epilog="`shardchat serve --help` lists the flags, such as --model and --gpus.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"shardchat {__version__}")
    subparsers = parser.add_subparsers(dest="command")
    sub = {
        name: subparsers.add_parser(
            name,
            help=text,
            description=text,
            epilog="Each flag is also SHARDCHAT_<FLAG> in the environment.",
            allow_abbrev=False,
        )
        for name, text in COMMANDS.items()
    }
    sub["ask"].add_argument("prompt", metavar="PROMPT", help="The question, or - to read it from standard input.")
    sub["ask"].add_argument("--attach", action="append", metavar="FILE", help="A picture, a video or a PDF.")
    for name, target, text in (("--from", "start", "from this time on"), ("--to", "end", "up to this time")):
        for command in (sub["ask"], sub["scan"], sub["search"], sub["batch"]):
            forms = "90 or 1:30" if command is sub["batch"] else "90, 1:30, @8:20:30, a date, today or yesterday"
            command.add_argument(name, dest=target, type=_time, metavar="TIME", help=f"Use videos {text}: {forms}.")
    for command in (sub["ask"], sub["scan"], sub["search"]):
        command.add_argument("--clock", metavar="TIME", help="The time of day of the first frame, such as 8:20:00.")
    for command in (sub["ask"], sub["batch"]):
        command.add_argument("--prefix", metavar="TEXT", help="How the answer begins.")
        command.add_argument("--schema", metavar="FILE", help="A JSON Schema, for which the answer is valid JSON.")
        command.add_argument("--pages", type=_pages, metavar="LIST", help="Pages of a PDF or a TIFF: 5, 5-6 or 1,3,7-.")
    for command in (sub["ask"], sub["scan"], sub["search"], sub["batch"]):
        command.add_argument(
            "--crop",
            type=Crop.parse,
            metavar="X,Y,W,H",
            help="Use only this part of each picture or frame, in the upright original's pixels.",
        )
    _add_scan(sub["scan"])
    _add_search(sub["search"])
    sub["watch"].add_argument(
        "sources",
        nargs="*",
        metavar="SOURCE",
        help="A recorder's folder, or a stream as NAME=rtsp://… or NAME=http://…",
    )
    _add_watch(sub["watch"])
    _add_watch(sub["serve"])
    _add_batch(sub["batch"])
    _add_people(sub["users"], sub["keys"])
    sub["plan"].add_argument(
        "--cards",
        metavar="LIST",
        help="Plan for cards by name, 2x3090,3060, or by what is free on each and its GB/s: 23GiB@936,2x8GiB.",
    )
    for name, field in Scenario.model_fields.items():
        sub["plan"].add_argument(flag(name), metavar=field.title, help=describe(name, field))
    _add_switch(sub["plan"], "--suggest", "Name the best listed models for the cards, each with its command.")
    sub["doctor"].add_argument(
        "--report", metavar="FILE", help="Also measure the model, and write a report in Markdown."
    )
    sub["pull"].add_argument("name", metavar="MODEL", help="A hub id, of a model, an adapter, a Whisper or a SigLIP.")
    sub["backup"].add_argument("file", metavar="FILE", help="The archive: .tar, or .tar.gz to compress it.")
    for name in ("scan", "search", "batch", "doctor", "backup"):
        _add_switch(sub[name], "--overwrite", "Replace a file that ShardChat did not write, or that has been edited.")
    for name, command in sub.items():
        command.add_argument("--config", metavar="FILE", help="A TOML file of flags. Variables and flags override it.")
        if name != "serve":
            what = "a JSON object a line" if name == "watch" else "one JSON object and nothing else"
            _add_switch(command, "--json", f"Print {what}.")
        _add_options(command.add_argument_group("model and generation"), Settings)
        _add_options(command.add_argument_group("server"), Serving)
    return parser


def _add_switch(command: Parser, name: str, text: str) -> None:
    command.add_argument(name, action="store_true", default=None, help=text)


def _add_scan(command: Parser) -> None:
    command.add_argument("videos", nargs="+", metavar="VIDEO", help="Videos or folders, which make one timeline.")
    command.add_argument("--prompt", metavar="TEXT", help="What to ask of each window. Default: what happens.")
    command.add_argument("--find", metavar="TEXT", help="Give only the stretches in which this is in view.")
    command.add_argument("--window", metavar="SECONDS", help="The longest window with change in it. Default: 30.")
    command.add_argument("--output", metavar="FILE", help="Also write a .json, .csv, .md, .html, .srt or .vtt file.")
    _add_footage(command)


def _add_search(command: Parser) -> None:
    command.add_argument("text", metavar="TEXT", help="What to look for. With --like, it may be left out.")
    videos = command.add_argument("videos", nargs="+", metavar="VIDEO", help="Videos or folders, indexed if new.")
    videos.required = False  # since with --like, the first of them may stand in the place of TEXT
    command.add_argument("--like", metavar="PICTURE", help="Look for what is like this picture.")
    command.add_argument("--top", metavar="N", help="So many results, each of which the model looks at. Default: 20.")
    command.add_argument("--output", metavar="FILE", help="Also write a .json or .csv file.")
    _add_footage(command)


def _add_footage(command: Parser) -> None:
    command.add_argument("--camera", action="append", metavar="NAME", help="Only this camera. Repeat for more.")
    command.add_argument("--clips", metavar="FOLDER", help="Write an MP4 of each match into this folder.")
    command.add_argument("--pad", metavar="SECONDS", help="So much before and after each clip's match. Default: 2.")


def _add_watch(command: Parser) -> None:
    command.add_argument("--watch", action="append", metavar="SOURCE", help="A source to watch. Repeat for more.")
    command.add_argument("--find", action="append", metavar="TEXT", help="A thing to watch for. Repeat for more.")
    command.add_argument(
        "--notify", action="append", metavar="URL", help="Send each event to this URL of Apprise's. Repeat for more."
    )
    command.add_argument(
        "--cooldown", metavar="SECONDS", help="A thing that is back within so long is the same event. Default: 60."
    )
    command.add_argument("--clips", metavar="FOLDER", help="Write an MP4 of each event into this folder.")
    command.add_argument("--buffer", metavar="SECONDS", help="So much of each stream is kept on the disk. Default: 60.")


def _add_batch(command: Parser) -> None:
    command.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="Folders, files, or lists in JSON Lines, JSON, CSV or Parquet."
    )
    command.add_argument(
        "--prompt",
        metavar="TEXT",
        help="The question for each item that has none of its own. It is added to a benchmark's.",
    )
    command.add_argument(
        "--column",
        action="append",
        metavar="NAME=COLUMN",
        help="Which column of a list is the file, prompt, options or expected. Repeat for more.",
    )
    command.add_argument("--media-root", metavar="FOLDER", help="Where a list's files are. A name may lack its ending.")
    command.add_argument("--group-by", metavar="COLUMN", help="Also give the accuracy for each value of this column.")
    command.add_argument("--output", metavar="FILE", help="A .jsonl or .csv file. If it is there, the batch resumes.")
    _add_switch(
        command, "--each-page", "Ask about each page of a document. --output may then be a .md file or a folder."
    )
    _add_switch(command, "--captions", "Also write NAME.txt beside each file that has none.")


def _add_people(users: Parser, keys: Parser) -> None:
    users.add_argument(
        "action",
        choices=["add", "passwd", "list", "remove", "claim", "open"],
        help="add and passwd read a password from the terminal or standard input. claim gives an account the "
        "conversations that browsers made while the server was open. open admits all again.",
    )
    users.add_argument("name", metavar="NAME", help="The account, for add, passwd, remove and claim.").required = False
    _add_switch(users, "--purge", "With remove: also delete its conversations and files.")
    keys.add_argument("action", choices=["add", "revoke"], help="What to do.")
    keys.add_argument("name", metavar="NAME", help="The account.")


def _time(text: str) -> Bound:
    try:
        return read_bound(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _pages(text: str) -> str:
    try:
        return parse_pages(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def hide_secrets() -> None:
    """Takes the addresses of streams and notifications out of the command line that the process list shows."""
    words = [re.sub(r"(?<=://).*", "", word, flags=re.DOTALL) for word in sys.orig_argv]
    if words != sys.orig_argv and any(re.match(r"watch$|--watch|--notify", word) for word in words):
        os.environ["SPT_NOENV"] = "1"
        import setproctitle

        setproctitle.setproctitle(" ".join(words))


def parse(arguments: list[str]) -> argparse.Namespace:
    """Flags may also come before the command."""
    parser = build_parser()
    actions = [action for command in commands(parser).values() for action in command._actions]
    with_values = {name for action in actions if action.nargs != 0 for name in action.option_strings}
    pairs = enumerate(zip(["", *arguments], arguments, strict=False))
    position = next((i for i, (before, word) in pairs if word in COMMANDS and before not in with_values), None)
    if position is not None:
        arguments = [arguments[position], *arguments[:position], *arguments[position + 1 :]]
    elif not arguments or (arguments[0].startswith("-") and arguments[0] not in ("-h", "--help", "--version")):
        arguments = ["serve", *arguments]
    namespace = parser.parse_args(arguments)
    _fill_in(namespace, parser)
    return namespace


def _fill_in(namespace: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    """Gives a command's own flags, such as --prompt, their values from the variables or from the file of --config.

    All the file's values are left in `namespace.configured`.
    """
    own = {name: _own_flags(command) for name, command in commands(parser).items()}
    metavars = {key: str(action.metavar or "") for flags in own.values() for key, action in flags.items()}
    namespace.configured = configured = read_config(namespace.config, metavars)
    if "watch" in configured and "watch" not in own[namespace.command]:  # then these two are the watch's
        configured = {key: value for key, value in configured.items() if key not in ("find", "clips")}
    unset = {key: action for key, action in own[namespace.command].items() if getattr(namespace, action.dest) is None}
    variables = read_variables(unset, [key for key, action in unset.items() if action.nargs == 0])
    for key, action in unset.items():
        value: Any = False if action.nargs == 0 else [] if _is_repeatable(action) else None
        try:
            if key in variables:
                is_several = _is_repeatable(action) and action.metavar != "TEXT"  # whose spaces part no values
                value = _converted(action, shlex.split(variables[key]) if is_several else variables[key])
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


def given(namespace: argparse.Namespace, options: type[Options]) -> dict[str, Any]:
    """The values that the user set: by flag, or else in the environment, or else in the file of --config."""
    is_space = os.environ.get("SPACE_ID") or os.environ.get("SYSTEM") == "spaces"
    defaults = SPACE_DEFAULTS if is_space else {}
    gradios = {name: os.environ[variable] for name, variable in GRADIO_VARIABLES.items() if os.environ.get(variable)}
    values = layered(defaults, namespace.configured, gradios, options.from_environment(), vars(namespace))
    return with_device_map({name: value for name, value in values.items() if name in options.model_fields})


def own(namespace: argparse.Namespace, options: type[Chosen]) -> Chosen:
    """Reads the flags that only this command has."""
    return options.parse(
        {name: value for name in options.model_fields if (value := getattr(namespace, name)) is not None}
    )


def data_folder(namespace: argparse.Namespace) -> Path:
    return Serving.parse(given(namespace, Serving)).data_dir.expanduser().resolve()


def cache(namespace: argparse.Namespace) -> Cache:
    return Serving.parse(given(namespace, Serving)).open_cache()


def selection(namespace: argparse.Namespace) -> tuple[Selection, TimeRange]:
    """What --pages, --crop, --clock, --from and --to choose of the files."""
    pages, clock = (getattr(namespace, name, "") or "" for name in ("pages", "clock"))
    return Selection(pages=pages, crop=namespace.crop, clock=clock), TimeRange(namespace.start, namespace.end)


def answer_form(namespace: argparse.Namespace) -> dict[str, Any]:
    """--prefix and --schema, as fields of a Request."""
    return {"prefix": namespace.prefix or "", "schema": read_schema(namespace.schema) if namespace.schema else None}
