"""Schemas and tools for another server: the fields that ask for them, and the check that it did as it was asked."""

from typing import Any

from ..conversation import Reply, Request
from ..errors import UserError
from ..structured.schema import ANY_OBJECT
from ..structured.validation import mismatch


def fields(request: Request, names_a_tool: bool = True) -> dict[str, Any]:
    """A server that takes no named `tool_choice` is offered that tool alone, and must call it."""
    result: dict[str, Any] = {}
    if request.schema == ANY_OBJECT:
        result["response_format"] = {"type": "json_object"}
    elif request.schema is not None:
        result["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": request.schema}}
    if tools := [tool for tool in request.tools if names_a_tool or request.required_tool in ("", tool.name)]:
        result["tools"] = [tool.to_json() for tool in tools]
        for tool, written in zip(tools, result["tools"], strict=True):
            written["function"] |= {"strict": True} if tool.strict else {}
        named = names_a_tool and request.required_tool
        result["tool_choice"] = {"type": "function", "function": {"name": named}} if named else request.tool_choice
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
    if request.schema is not None and not called and (cause := mismatch(reply.text, request.schema)):
        raise UserError(
            "{name} ignored response_format: its answer does not fit the schema ({cause}).", name=server, cause=cause
        )
    tools = {tool.name: tool for tool in request.tools}
    for call in reply.tool_calls:
        cause = mismatch(call.arguments, tools[call.name].parameters) if call.name in tools else call.name
        if cause:
            raise UserError(
                "{name} gave a call that does not fit the tools ({cause}). Try again.", name=server, cause=cause
            )
