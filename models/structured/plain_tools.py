"""Tools, calls and results as plain text, for a model whose chat template has no place for them."""

import json
from dataclasses import replace

from ..conversation import Attachment, Message, Request, Tool
from ..notes import Note
from .calls import write_json_call
from .schema import arguments_schema, closed

NOT_SHOWN = Note(
    "This model's chat template has no place for tools, so it could call none.", "tools_not_shown", "missed"
)
SHOWN_AS_TEXT = Note(
    "This model's chat template has no place for tools or their results, so it saw them as text.", "tools_as_text"
)


def with_plain_history(request: Request) -> Request:
    """Results become a user's message. It keeps its call's id, by which the fitter keeps the two together."""
    messages: list[Message[Attachment]] = []
    names: dict[str, str] = {}
    for message in request.messages:
        names |= {call.id: call.name for call in message.tool_calls}
        if message.role == "tool":
            heading = f"Result of {names.get(message.tool_call_id, 'the tool')}:"
            message = replace(message, role="user", parts=(heading, *message.parts))
        elif message.tool_calls:
            calls = (write_json_call(call.name, call.arguments) for call in message.tool_calls)
            message = Message(message.role, (*filter(None, message.parts), *calls))
        if messages and messages[-1].tool_call_id and message.role == "user":  # some templates want turns to alternate
            messages[-1] = replace(messages[-1], parts=messages[-1].parts + message.parts)
        else:
            messages.append(message)
    return replace(request, messages=tuple(messages))


def _last_question(request: Request) -> int:
    return max((number for number, message in enumerate(request.messages) if message.role == "user"), default=-1)


def with_plain_tools(request: Request, lists: bool, explains: bool) -> Request:
    """The last user's message ends with the list of the tools, with how to call one, or with both."""
    tools = (json.dumps(tool.to_json()["function"], ensure_ascii=False) for tool in request.tools)
    lines = ["Tools:", *tools] if lists else []
    if explains:
        how = "Call a tool, in this form:" if request.tool_choice == "required" else "To call a tool, write:"
        lines += [how, write_json_call(request.required_tool or "NAME", "{...}")]
    messages = list(request.messages)
    last = _last_question(request)
    messages[last] = replace(messages[last], parts=(*messages[last].parts, "\n" + "\n".join(lines)))
    return replace(request, messages=tuple(messages))


def as_arguments(request: Request, tool: Tool) -> Request:
    """Asks for a call's arguments as the answer, for a server that can enforce a schema but not a call."""
    request = with_plain_tools(replace(with_plain_history(request), tools=(tool,)), lists=True, explains=False)
    last = _last_question(request)
    messages = list(request.messages)
    messages[last] = replace(messages[last], parts=(*messages[last].parts, "Give this tool's arguments, as JSON."))
    request = replace(request, messages=tuple(messages), tools=(), tool_choice="auto", required_tool="", stop=())
    return replace(request, schema=closed(arguments_schema(tool)), logprobs=None)


def without_a_place_for_tools(request: Request) -> tuple[Request, list[Note]]:
    """The request that such a model gets, and the notes that say so. It calls a tool only if it must, and only one."""
    is_required, notes = request.tool_choice == "required", list[Note]()
    if is_required or request.has_tool_history:
        request, notes = with_plain_history(request), [SHOWN_AS_TEXT]
        request = with_plain_tools(request, lists=True, explains=is_required) if request.tools else request
    if is_required:
        return replace(request, parallel_tool_calls=False), notes
    if request.tools:
        notes.append(NOT_SHOWN)
    return replace(request, tools=()), notes
