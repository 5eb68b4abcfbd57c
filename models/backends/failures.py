"""Another server's failures, in words for the user. Anyone may see them, so they leave its address out."""

import re

import openai

from ..errors import Code, UserError, gist, unavailable

TOO_LONG = re.compile(r"context.(length|size|window)|max(imum)?.model.len|too long", re.IGNORECASE)


def explain(error: BaseException, name: str, seconds: float) -> UserError:
    if isinstance(error, openai.APITimeoutError):
        return UserError("{name} did not answer within {seconds:g} seconds.", "unavailable", name=name, seconds=seconds)
    if isinstance(error, OSError):  # the client wraps those of the network, so this one is our own machine's
        return unavailable(error)
    if not isinstance(error, openai.APIError) or isinstance(error, openai.APIConnectionError):
        return UserError(
            "{name} cannot be reached ({cause}).",
            "unavailable",
            name=name,
            cause=gist(error.__cause__ or error),
        )
    status, body = getattr(error, "status_code", 500), error.body
    if status in (401, 403):
        return UserError("{name} refused our key. Give the right one with --backend-key.", "unavailable", name=name)
    said = gist(Exception(body.get("message") or body.get("detail") or body if isinstance(body, dict) else error))
    if status == 429:
        return UserError("{name} is busy ({cause}). Try again shortly.", "busy", name=name, cause=said)
    if status >= 500 or status == 404:
        return UserError("{name} had an error ({cause}).", "unavailable", name=name, cause=said)
    code: Code = "context_length_exceeded" if TOO_LONG.search(said) else "invalid_request"
    return UserError("{name} refused the request ({cause}).", code, name=name, cause=said)
