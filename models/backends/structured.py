"""Schemas and tools for another server: the fields that ask for them, and the check that it did as it was asked."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import jsonschema
import referencing
import regex

from ..conversation import Reply, Request, Schema
from ..errors import UserError, gist
from ..structured.schema import ANY_OBJECT

PATTERN_SECONDS = 0.05


def fields(request: Request) -> dict[str, Any]:
    result: dict[str, Any] = {}
    if request.schema == ANY_OBJECT:
        result["response_format"] = {"type": "json_object"}
    elif request.schema is not None:
        result["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": request.schema}}
    if request.tools:
        result["tools"] = [tool.to_json() for tool in request.tools]
        for tool, written in zip(request.tools, result["tools"], strict=True):
            written["function"] |= {"strict": True} if tool.strict else {}
        named = request.required_tool and {"type": "function", "function": {"name": request.required_tool}}
        result["tool_choice"] = named or request.tool_choice
        result |= {} if request.parallel_tool_calls else {"parallel_tool_calls": False}
    return result


def check(request: Request, reply: Reply, server: str) -> None:
    """A server may pass over a field that it does not know. An answer that was cut off is not expected to be valid."""
    if reply.finish_reason != "stop":
        return
    called = {call.name for call in reply.tool_calls}
    if request.tool_choice == "required" and (
        not called or (request.required_tool and called != {request.required_tool})
    ):
        raise UserError("{name} ignored tool_choice: its model did not call the tool.", name=server)
    if request.schema is not None and not called and (cause := _mismatch(reply.text, request.schema)):
        raise UserError(
            "{name} ignored response_format: its answer does not fit the schema ({cause}).", name=server, cause=cause
        )
    tools = {tool.name: tool for tool in request.tools}
    for call in reply.tool_calls:
        cause = _mismatch(call.arguments, tools[call.name].parameters) if call.name in tools else call.name
        if cause:
            raise UserError(
                "{name} gave a call that does not fit the tools ({cause}). Try again.", name=server, cause=cause
            )


def _mismatch(text: str, schema: Schema) -> str:
    """Matching a user's pattern might never end. jsonschema sets no limit on that for the names of properties."""
    try:
        value = json.loads(text)
        if '"patternProperties"' not in (written := json.dumps(schema)):
            # A schema that names its draft would be checked by that draft's own class, with no limit either.
            rules = json.loads(written, object_hook=lambda one: {key: one[key] for key in one if key != "$schema"})
            Validator(rules, registry=referencing.Registry()).validate(value)
    except (ValueError, RecursionError, jsonschema.ValidationError) as error:
        return gist(error)
    return ""


def _match(_: Any, pattern: str, value: Any, __: Schema) -> Iterator[jsonschema.ValidationError]:
    with contextlib.suppress(TimeoutError, regex.error):
        if isinstance(value, str) and not regex.search(pattern, value, timeout=PATTERN_SECONDS):
            yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


Validator = jsonschema.validators.extend(jsonschema.Draft202012Validator, {"pattern": _match})
