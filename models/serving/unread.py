"""Accounts for the fields of a request, a message or a part that its reader did not use.

One that holds a file is refused by name, since an answer without that file is worthless. A note names any other.
"""

import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

from ..errors import UserError
from ..utils.i18n import Text

# What clients send back with an earlier answer, and hints for a server's cache. None of it is meant for the model.
BOOKKEEPING = {"id", "uuid", "index", "status", "annotations", "logprobs", "parsed", "encrypted_content"}
BOOKKEEPING |= {"cache_control", "format", "mime_type"}
NAMES_A_FILE = re.compile(
    r"((^|_)(image|img|picture|photo|video|frame|audio|file|attachment|document|pdf|media)s?"
    r"(_?(url|uri|path|data|base64|b64|bytes|list)s?)?|^file_?ids?|^inline_?data)$",
    re.IGNORECASE,
)
DATA_URL = re.compile(r"data:[\w.+-]+/[\w.+-]+[;,]")
DEEPEST = 4  # of the lists and objects in which a file is looked for


def unread_fields(
    given: Mapping[str, Any], used: Container[str], within: str = "", needs_all: bool = False
) -> list[str]:
    """The names of the fields that hold something and were not used, each after the name of what it is `within`.

    With `needs_all`, unused text is refused too, as in a message in which nothing else was found.
    """
    names = []
    for key, value in given.items():
        if key in used or key in BOOKKEEPING or _is_empty(value):
            continue
        name = f"{within}.{key}" if within else str(key)
        if _holds_a_file(str(key), value) or (needs_all and not isinstance(value, int | float)):
            raise UserError(
                "The model would not be given '{field}'. Put each text and each file in a part of its own in a "
                "message's content, with the type text, image_url, video_url or file.",
                field=name[:100],
            )
        names.append(name)
    return names


def say_unread(names: Iterable[str]) -> list[str]:
    listed = ", ".join(dict.fromkeys(names))[:300]
    return [Text("These fields are unknown here, and had no effect: {names}.", names=listed)] if listed else []


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | bytes | list | tuple | Mapping) and not value)


def _holds_a_file(key: str, value: object, depth: int = 0) -> bool:
    if _is_empty(value) or isinstance(value, int | float) or depth > DEEPEST:
        return False
    if NAMES_A_FILE.search(key) or isinstance(value, bytes):
        return True
    if isinstance(value, Mapping):
        return any(_holds_a_file(str(name), inner, depth + 1) for name, inner in value.items())
    if isinstance(value, list | tuple):
        return any(_holds_a_file("", item, depth + 1) for item in value)
    return isinstance(value, str) and bool(DATA_URL.match(value))
