"""The one error type whose message is written for users."""

import errno
import os
import re
from typing import Literal

from .notes import Note, Text

Code = Literal[
    "invalid_request",
    "context_length_exceeded",
    "too_large",
    "forbidden",
    "busy",
    "unavailable",
    "model_not_found",
    "not_found",
]


class UserError(Exception):
    """Says what happened, with the numbers, and what to do. It pickles, so it can cross processes."""

    def __init__(self, template: str, code: Code = "invalid_request", **values: object) -> None:
        self.text = template if isinstance(template, Text) else Text(template, **values)
        self.code = code
        super().__init__(self.text)


class CutOffError(UserError):
    """A task's request reached the time limit. Its text so far must not be kept as if it were the answer."""

    text_so_far = ""


class InconclusiveError(UserError):
    """A test ran out of time or memory, which says nothing about the thing that it tested."""


class CardMaskError(UserError):
    """CUDA_VISIBLE_DEVICES is at fault, or may be. No choice in the page can put that right."""


def queue_full(length: int) -> UserError:
    return UserError("The queue is full: {count} requests are waiting. Try again shortly.", "busy", count=length)


def unavailable(error: BaseException) -> UserError:
    """An error that is not the user's doing, in words that anyone may see. It leaves out the paths of the server."""
    if isinstance(error, UserError):
        return error
    if not isinstance(error, OSError) or not error.errno:
        return UserError(
            "Something went wrong in the server ({cause}). Its log has the details.",
            "unavailable",
            cause=type(error).__name__,
        )
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return UserError(
            "The server has too many open files. Try again shortly; if it recurs, raise `ulimit -n`.", "unavailable"
        )
    return UserError(
        "The server cannot use its data folder or its temporary folder ({cause}). Try again once that is put right.",
        "unavailable",
        cause=os.strerror(error.errno),
    )


def say_stopped(how: Text | Exception) -> Text:
    return Text("The model stopped: {cause}. It is being loaded again; try again shortly.", cause=how)


def say_other_model(named: str, loaded: str) -> Note:
    return Note(
        "'{named}' is not loaded, so the answer is by {loaded}.", "other_model", named=named[:200], loaded=loaded
    )


def gist(error: BaseException) -> str:
    """The first line of a library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__


def without_secrets(text: str) -> str:
    """Cuts each address in a text down to its scheme, where it may hold a password or a token."""
    return re.sub(r"(\w+://)(?:\S*[@=]\S*)", r"\1…", text)


def printable(text: str) -> str:
    """Removes the control characters by which a model's text or a file's name could command the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)
