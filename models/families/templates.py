"""What a chat template does with messages and tools, found by trying it, and messages in the form that it takes."""

import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from ..conversation import Message, Request, Role, Tool
from ..errors import UserError
from ..notes import Note
from ..results import ToolCall
from ..structured import plain_tools
from ..structured.calls import OPENING, CallFormat

Turn = dict[str, Any]
SystemPlaces = Literal["anywhere", "first", "nowhere"]
BREAK = "\ufdd0"  # a noncharacter: the prompt is tokenized in separate pieces on either side of it
TRIAL_TOOL = Tool("trial_tool", "Trial", {"type": "object", "properties": {"key": {"type": "string"}}})
TRIAL_CALL = ToolCall("call12345", TRIAL_TOOL.name, '{"key": "trial_argument"}')


def plain_json(value: Any, as_plain_text: Callable[[str], str]) -> Any:
    """Breaks the control tokens in every string. A template may write `>` after a key, so none may begin there."""
    if isinstance(value, dict):
        keys = (as_plain_text(key).replace("<", "<" + BREAK) for key in value)
        return dict(zip(keys, plain_json(list(value.values()), as_plain_text), strict=True))
    if isinstance(value, list):
        return [plain_json(item, as_plain_text) for item in value]
    return as_plain_text(value) if isinstance(value, str) else value


def turn(message: Message[Any], content: Any, as_plain_text: Callable[[str], str]) -> Turn:
    """Templates take a call's arguments as an object."""
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": json.loads(call.arguments)}}
        for call in message.tool_calls
    ]
    more = {"tool_calls": calls, "tool_call_id": message.tool_call_id * (message.role == "tool")}
    more["reasoning_content"] = message.reasoning
    more = {name: plain_json(value, as_plain_text) for name, value in more.items() if value}
    return {"role": message.role, "content": content, **more}


def first_left_out(turns: list[Turn], render: Callable[[list[Turn]], str]) -> Turn | None:
    """The first turn that the template does not show whole. A mark is put at each end of every text, and looked for."""
    numbers, owners = itertools.count(), dict[str, Turn]()

    def marked(text: str, owner: Turn) -> str:
        if not text.strip():
            return text
        first, last = f"mark{next(numbers)}kram", f"mark{next(numbers)}kram"
        owners[first] = owners[last] = owner
        return f"{first} {text} {last}"

    def with_marks(one: Turn) -> Turn:
        if isinstance(content := one["content"], str):
            return one | {"content": marked(content, one)}
        return one | {"content": [p | {"text": marked(p["text"], one)} if "text" in p else p for p in content]}

    shown = set(re.findall(r"mark\d+kram", render([*map(with_marks, turns)]).lower()))
    return next((owner for mark, owner in owners.items() if mark not in shown), None)


def _trial_turn(message: Message[Any], takes_parts: bool) -> Turn:
    return turn(message, [{"type": "text", "text": message.text}] if takes_parts else message.text, str)


def system_places(render: Callable[[list[Turn]], str], takes_parts: bool) -> SystemPlaces:
    """Finds where the template shows a system message. Elsewhere it drops one in silence, or refuses it."""

    def shows(*roles: Role) -> bool:
        try:
            return not first_left_out([_trial_turn(Message(role, ("?",)), takes_parts) for role in roles], render)
        except UserError:
            return False

    if shows("system", "system", "user", "assistant", "system", "user"):
        return "anywhere"
    return "first" if shows("system", "user") else "nowhere"


@dataclass(frozen=True)
class ToolSupport:
    lists_tools: bool = False
    call_format: CallFormat | None = None  # None where the template's own is not one that can be read here
    shows_results: bool = False  # and the calls before them, in that format
    shows_pictures: bool = False  # in a result

    @classmethod
    def find(cls, render: Callable[[list[Turn], list[Turn]], str], takes_parts: bool) -> "ToolSupport":
        def shown(*messages: Message[Any], picture: bool = False) -> str:
            turns = [_trial_turn(message, takes_parts) for message in messages]
            if picture:
                turns[-1]["content"].append({"type": "image"})
            try:
                return render(turns, [TRIAL_TOOL.to_json()])
            except UserError:
                return ""

        question: Message[Any] = Message("user", ("?",))
        history: list[Message[Any]] = [question, Message("assistant", ("",), (TRIAL_CALL,))]
        history.append(Message("tool", ("trial_result",), (), TRIAL_CALL.id))
        listing, text = shown(question), shown(*history)
        found = re.search(rf"{OPENING}\s*(\{{|<function=)", listing + text)
        form: CallFormat | None = None if not found else "json" if found[1] == "{" else "xml"
        results = bool(form) and "trial_argument" in text and "trial_result" in text and "'type'" not in text
        pictures = results and takes_parts and shown(*history, picture=True) not in ("", text)
        return cls(TRIAL_TOOL.name in listing, form, results, pictures)

    def adapt(self, request: Request) -> tuple[Request, list[Note]]:
        """The request, with whatever the template has no place for as plain text, and the notes that say so."""
        if not self.lists_tools:
            return plain_tools.without_a_place_for_tools(request)
        notes: list[Note] = []
        has_pictures = any(message.attachments for message in request.messages if message.role == "tool")
        if request.has_tool_history and not (self.shows_pictures if has_pictures else self.shows_results):
            request, notes = plain_tools.with_plain_history(request), [plain_tools.SHOWN_AS_TEXT]
        if request.tools and not self.call_format:
            request = plain_tools.with_plain_tools(replace(request, parallel_tool_calls=False), False, explains=True)
        return request, notes
