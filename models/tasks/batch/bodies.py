"""Reads an item of OpenAI's batch files, by the same reader as the API's routes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...conversation import Attachment, Message
from ...errors import UserError
from ...protocol.reader import Attach, refusing_bad_values
from ...protocol.requests import WITHOUT_EFFECT, ChatRequest, ResponseRequest
from ...protocol.sampling import RequestSampling
from ...settings import EFFORTS, Generation
from .keys import OPTIONS, canonical, check_is_no_option

ROUTES = ("/chat/completions", "/responses")
NOT_IN_A_KEY = {"model", "stream", "stream_options", "messages", "input", "extra_body", "chat_template_kwargs"}
NOT_IN_A_KEY |= {*WITHOUT_EFFECT, *RequestSampling.model_fields}
REQUEST_FIELDS = ("tools", "tool_choice", "required_tool", "parallel_tool_calls", "prediction", "notes", "cache_salt")


@dataclass(frozen=True)
class Body:
    messages: list[Message[Attachment]]
    written: dict[str, Any]  # its options as it has them. They are part of the item's key
    options: dict[str, Any]  # the same, as those of a question
    fields: dict[str, Any]  # those of its Request that no option sets


def read_body(given: object, url: object, attach: Attach) -> Body:
    if not str(url).endswith(ROUTES):
        raise UserError("Only requests for /v1/chat/completions and /v1/responses can be answered.")
    if not isinstance(given, Mapping):
        raise UserError("'body' must be an object with the request's messages.")
    flat = {**given, **(given.get("extra_body") or {}), "extra_body": None, "model": None}
    body = {key: value for key, value in flat.items() if value is not None}
    routed = {*ChatRequest.model_fields, *ResponseRequest.model_fields}
    own = {canonical(key): body.pop(key) for key in list(body) if canonical(key) in OPTIONS and key not in routed}
    for key in body.keys() - routed:
        check_is_no_option(key, body[key])
    with refusing_bad_values("body"):
        chat = ResponseRequest.model_validate(body).to_chat() if "input" in body else ChatRequest.model_validate(body)
    if (chat.n or 1) > 1:
        raise UserError("A row holds one answer, so a batch cannot honour '{key}'. Leave it out.", key="n")
    request = chat.to_request(attach, Generation(), "")
    messages = list(request.messages)
    if "input" in body and body.get("instructions") and messages[1].role != "system":
        own["system"] = messages.pop(0).text
    form: dict[str, Any] = {"stop": request.stop or None, "schema": request.schema, "prefix": request.prefix or None}
    form["top_logprobs"] = request.logprobs
    options = {name: value for name, value in form.items() if value is not None} | chat.generation_options()
    fields = {name: getattr(request, name) for name in REQUEST_FIELDS}
    return Body(messages, _as_written(flat), template_options(body) | options | own, fields)


def template_options(holder: Mapping[str, Any]) -> dict[str, Any]:
    """Gives those of the `chat_template_kwargs` that are options of a question, such as `enable_thinking`."""
    given = _as_written({"chat_template_kwargs": holder.get("chat_template_kwargs")})
    return {name: value for name, value in given.items() if name in OPTIONS}


def _as_written(body: Mapping[str, Any]) -> dict[str, Any]:
    """Stored rows are found by a digest of this, so a change to it has users' rows asked for again."""
    options: dict[str, Any] = {}
    for key, value in {**body, **(body.get("chat_template_kwargs") or {})}.items():
        if value is None or key in NOT_IN_A_KEY or (key, value) == ("n", 1):
            continue
        if key in ("response_format", "text"):
            options |= schema_of(value.get("format") or value)
        elif key == "reasoning_effort":
            options["thinking"] = value != "none"
            if value in EFFORTS:
                options[key] = value
        elif key == "instructions":
            options["system"] = value
        elif canonical(key) in OPTIONS or value not in ([], {}, False):
            options[canonical(key)] = value
    return options


def schema_of(form: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the `schema` option that OpenAI's `response_format` stands for."""
    kind = form.get("type", "text")
    return {} if kind == "text" else {"schema": {"type": "object"} if kind == "json_object" else dict(form)}
