"""The one error type whose message is written for users."""

import re
from typing import Literal

Code = Literal["invalid_request", "context_length_exceeded", "too_large", "forbidden", "busy", "unavailable"]


class UserError(Exception):
    """Says what happened, with the numbers, and what to do. It pickles, so it can cross processes."""

    def __init__(self, message: str, code: Code = "invalid_request") -> None:
        super().__init__(message)
        self.code = code


def queue_full(length: int) -> UserError:
    return UserError(f"The queue is full: {length} requests are waiting. Try again shortly.", "busy")


def say_stopped(how: str) -> str:
    return f"The model stopped: {how}. It is being loaded again; try again shortly."


def gist(error: BaseException) -> str:
    """The first line of a library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__


def printable(text: str) -> str:
    """Without the control characters by which a model's text or a file's name could command the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)
