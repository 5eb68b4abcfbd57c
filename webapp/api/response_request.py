"""A request to /v1/responses, and its translation into the chat request that says the same."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from models.errors import UserError
from webapp.api.replies import Json
from webapp.api.schema import MOST_TOOLS, ChatRequest, Longest

NEEDS_STORED_STATE = ("previous_response_id", "conversation", "prompt", "background")
WITHOUT_EFFECT = {"truncation", "max_tool_calls", "stream_options", *NEEDS_STORED_STATE}
PART_TYPES = {
    **dict.fromkeys(("input_text", "output_text", "refusal"), "text"),
    "input_image": "image_url",
    "input_video": "video_url",
    "input_file": "file",
}
Parts = str | Annotated[list[Json], Field(fail_fast=True)]


class Item(BaseModel):
    model_config = ConfigDict(extra="allow")

    type: Literal["message", "function_call", "function_call_output", "reasoning", "item_reference"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Parts | None = None
    summary: list[Json] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str = "{}"
    output: Parts = ""


class Tool(BaseModel):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def to_chat(self) -> Json:
        return {"type": "function", "function": self.model_dump(exclude={"type"})}


class AllowedTools(BaseModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool] = Field(max_length=MOST_TOOLS)

    def to_chat(self) -> Json:
        return {"type": self.type, self.type: {"mode": self.mode, "tools": [tool.to_chat() for tool in self.tools]}}


class TextOptions(BaseModel):
    format: Json | None = None
    verbosity: str | None = None


class Reasoning(BaseModel):
    effort: str | None = None


def _as_items(value: Any) -> Any:
    return [{"content": value}] if isinstance(value, str) else value


class ResponseRequest(BaseModel):
    """The fields that are not named here mean what they do in a chat request."""

    model_config = ConfigDict(extra="allow")

    input: Annotated[list[Item], BeforeValidator(_as_items)] = Field(min_length=1, fail_fast=True)
    instructions: str | None = None
    max_output_tokens: Longest | None = None
    tools: list[Tool] | None = Field(None, max_length=MOST_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | AllowedTools | Tool | None = None
    text: TextOptions | None = None
    reasoning: Reasoning | None = None
    include: list[str] | None = None
    top_logprobs: int | None = None

    def to_chat(self) -> ChatRequest:
        others = self.model_extra or {}
        if needed := [name for name in NEEDS_STORED_STATE if others.get(name)]:
            raise _stores_nothing(needed[0])
        choice, text = self.tool_choice, self.text or TextOptions()
        fields = {name: value for name, value in others.items() if name not in WITHOUT_EFFECT} | {
            "messages": self._messages(),
            "n": 1,
            "max_tokens": self.max_output_tokens,
            "tools": [tool.to_chat() for tool in self.tools or ()],
            "tool_choice": choice.to_chat() if isinstance(choice, BaseModel) else choice,
            "response_format": text.format,
            "text.verbosity": None if text.verbosity == "medium" else text.verbosity,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
            "logprobs": bool(self.top_logprobs) or "message.output_text.logprobs" in (self.include or ()),
            "top_logprobs": self.top_logprobs,
        }
        return ChatRequest.model_validate(fields)

    def _messages(self) -> list[Json]:
        """The reasoning, the words and the calls of one answer are separate items here, and one message in a chat."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def answer(*is_past: str) -> Json:
            """The assistant's message that is being put together, or a new one if that has any of these fields."""
            if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, is_past)):
                messages.append({"role": "assistant", "content": ""})
            return messages[-1]

        for item in self.input:
            if item.type == "item_reference":
                raise _stores_nothing(item.type)
            if item.type == "reasoning":
                parts = item.content if isinstance(item.content, list) and item.content else item.summary or []
                thought = "\n\n".join(str(part.get("text", "")) for part in parts)
                answer("reasoning", "content", "tool_calls")["reasoning"] = thought
            elif item.type == "function_call":
                call = {"id": item.call_id or "call", "function": {"name": item.name, "arguments": item.arguments}}
                answer().setdefault("tool_calls", []).append(call)
            elif item.type == "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)})
            elif item.content is None:
                raise UserError(f"A message from the {item.role} has no content.")
            elif item.role == "assistant":
                answer("content")["content"] = _content(item.content)
            else:
                messages.append({"role": item.role, "content": _content(item.content)})
            messages[-1] = (item.model_extra or {}) | messages[-1]  # for the chat request to account for
        return messages


def _stores_nothing(field: str) -> UserError:
    return UserError(f"This server stores no responses, so it takes no {field}. Send the whole conversation as input.")


def _content(parts: str | list[Json]) -> str | list[Json]:
    return parts if isinstance(parts, str) else [*map(_part, parts)]


def _part(part: Json) -> Json:
    kind = PART_TYPES.get(str(part.get("type")), part.get("type"))
    fields = {name: value for name, value in part.items() if value is not None} | {"type": kind}
    if kind == "text" and "refusal" in fields:
        fields.setdefault("text", fields.pop("refusal"))
    if "file_data" in fields:
        fields["file"] = fields.pop("file_data")
    return fields
