"""Reads the bodies of requests to /v1/chat/completions and /v1/responses. The second is translated into the first."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    FailFast,
    Field,
    StringConstraints,
    Tag,
    model_validator,
)

from ..conversation import Attachment, Message, Request, Schema, Tool
from ..errors import UserError, say_other_model
from ..notes import Note
from ..settings import EFFORTS, NO_LIMIT, Generation
from ..structured.schema import ANY_OBJECT, check_schema, check_tools
from .reader import MOST_TOOLS, Attach, MessageReader, ToolName, Turn, say_unread, unread_fields
from .sampling import RequestSampling, as_list
from .writer import Json

MOST_CHOICES = 16
# Fields of OpenAI's, vLLM's and llama.cpp's that would change the answer, each with the value at which it does not.
UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(("audio", "web_search_options", "logit_bias", "documents")),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs")),
    **dict.fromkeys(("grammar", "json_schema", "chat_template", "prompt_logprobs", "truncate_prompt_tokens")),
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids", "bad_words")),
    **dict.fromkeys(("top_a", "min_tokens", "mirostat", "dry_multiplier", "xtc_probability"), 0),
    **dict.fromkeys(("typical_p", "tfs_z", "best_of", "length_penalty"), 1),
    **dict.fromkeys(("use_beam_search", "ignore_eos", "include_stop_str_in_output", "add_special_tokens"), False),
    "skip_special_tokens": True,
    "modalities": ["text"],
    "verbosity": "medium",
}
WITHOUT_EFFECT = {"user", "metadata", "store", "service_tier", "safety_identifier"}
WITHOUT_EFFECT |= {"prompt_cache_key", "prompt_cache_retention"}
# Clients demand some name, and "any" or "default" means no model. A real one has a version, an owner or a known family.
REAL_MODEL = re.compile(r"[\d/:]|llava|llama|qwen|gemma|gemini|[mp]i[sx]tral|moondream|smol|intern|minicpm|claude|gpt")
NEEDS_STORED_STATE = ("previous_response_id", "conversation", "prompt", "background")
WITHOUT_EFFECT_IN_RESPONSES = {"truncation", "max_tool_calls", "stream_options", *NEEDS_STORED_STATE}
Longest = Annotated[int, BeforeValidator(lambda value: NO_LIMIT if value == -1 else value), Field(ge=1)]


class Flattened(BaseModel):
    """A chat request nests the fields of a tool or a format under the name of its type. Other requests do not."""

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, given: Any) -> Any:
        nested = given.get(str(given.get("type", "function"))) if isinstance(given, dict) else None
        return given | nested if isinstance(nested, dict) else given


class FunctionTool(Flattened):
    type: Literal["function"] = "function"
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None

    def to_tool(self) -> Tool:
        parameters = self.parameters or ANY_OBJECT | {"properties": {}}
        if parameters.get("type", "object") != "object":
            raise UserError("The parameters of the tool '{name}' must have the type object.", name=self.name)
        return Tool(self.name, self.description or "", parameters, bool(self.strict))


class OtherTool(Flattened):
    """A tool that is no function, such as `web_search`, which OpenAI's own servers run."""

    type: str = Field(max_length=100)
    name: str = Field("", max_length=200)


def _kind_of_tool(given: Any) -> str:
    kind = given.get("type", "function") if isinstance(given, dict) else getattr(given, "type", "function")
    return "function" if kind == "function" else "other"


OfferedTool = Annotated[
    Annotated[FunctionTool, Tag("function")] | Annotated[OtherTool, Tag("other")], Discriminator(_kind_of_tool)
]


class AllowedTools(Flattened):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[FunctionTool] = Field(fail_fast=True)


class ResponseFormat(Flattened):
    type: Literal["text", "json_object", "json_schema"]
    content: Schema | None = Field(None, alias="schema")

    def to_schema(self) -> Schema | None:
        if self.type == "text":
            return None
        if self.content is None and self.type == "json_schema":
            raise UserError("A response_format of the type json_schema needs json_schema.schema.")
        schema = ANY_OBJECT if self.content is None else self.content
        check_schema(schema)
        return schema


class PredictedText(BaseModel):
    text: str


class Prediction(BaseModel):
    type: Literal["content"] = "content"
    content: str | Annotated[list[PredictedText], Field(fail_fast=True)]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class TemplateOptions(BaseModel):
    model_config = ConfigDict(extra="allow")

    enable_thinking: bool | None = None
    reasoning_effort: str | None = None


class ChatRequest(RequestSampling):
    """A field that is not declared here is refused if it is in UNSUPPORTED, and else named in a note."""

    model_config = ConfigDict(allow_inf_nan=False, extra="allow")

    messages: list[Turn] = Field(min_length=1, fail_fast=True)
    model: Any = None
    cache_salt: str | None = Field(None, max_length=1024)
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    max_tokens: Longest | None = None
    max_completion_tokens: Longest | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    repetition_penalty: float | None = Field(None, gt=0, le=10)
    repeat_penalty: float | None = Field(None, gt=0, le=10)  # llama.cpp's name for it
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    seed: int | None = None
    stop: Annotated[list[Annotated[str, StringConstraints(max_length=256)]], FailFast(), BeforeValidator(as_list)] = (
        Field([], max_length=16)
    )
    chat_template_kwargs: TemplateOptions | None = None
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    sampling: Literal["auto", "even", "question"] | None = None
    speech: Literal["auto", "on", "subtitles", "off"] | None = None
    transcribed: bool | None = None  # another ShardChat has put the videos' captions and words in the messages
    n: int | None = Field(None, ge=1, le=MOST_CHOICES)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tools: list[OfferedTool] | None = Field(None, max_length=MOST_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | AllowedTools | FunctionTool | None = None
    functions: list[FunctionTool] | None = Field(None, max_length=MOST_TOOLS)  # the older form of the two above
    function_call: Literal["none", "auto"] | FunctionTool | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    echo: bool | None = None

    @property
    def calls_a_function(self) -> bool:
        """Whether the client expects the older `function_call` in the answer."""
        return bool(self.functions) and not self.tools

    @property
    def effort(self) -> str | None:
        in_template = self.chat_template_kwargs.reasoning_effort if self.chat_template_kwargs else None
        return self.reasoning_effort or in_template

    @property
    def thinking(self) -> bool | None:
        """Whether to think, as clients of vLLM, of Qwen's own service and of OpenAI say it, in that order."""
        in_template = self.chat_template_kwargs.enable_thinking if self.chat_template_kwargs else None
        by_effort = self.effort != "none" if self.effort else None
        return next((said for said in (in_template, self.enable_thinking, by_effort) if said is not None), None)

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens go with each token's log probability. None if those are not wanted."""
        if self.top_logprobs and not self.logprobs:
            raise UserError("top_logprobs needs logprobs to be true.")
        return self.top_logprobs or 0 if self.logprobs else None

    def generation_options(self) -> dict[str, Any]:
        values = self.model_dump(include={"presence_penalty", "frequency_penalty", "seed", "sampling", "speech"}) | {
            "max_new_tokens": self.max_completion_tokens or self.max_tokens,
            "temperature": 0 if self.top_p == 0 else self.temperature,
            "top_p": self.top_p or None,
            "min_p": self.min_p,
            "top_k": self.top_k and max(self.top_k, 0),  # vLLM's clients say -1 for all
            "repetition_penalty": self.repetition_penalty or self.repeat_penalty,
            "thinking": self.thinking,
            "reasoning_effort": self.effort if self.effort in EFFORTS else None,
        }
        return {name: value for name, value in values.items() if value is not None}

    def to_request(self, attach: Attach, generation: Generation, loaded: str, has_files: bool = False) -> Request:
        """`loaded` names the model that will answer. A server that `has_files` takes their ids."""
        for name, value in (self.model_extra or {}).items():
            if name in UNSUPPORTED and value not in (None, [], {}, UNSUPPORTED[name]):
                raise UserError("This server does not support {name}. Leave it out.", name=name)
        notes = self._notes(loaded)
        messages, prefix = self._split_prefix(MessageReader(attach, self, has_files=has_files).read(self.messages))
        return Request(
            messages,
            generation,
            stop=tuple(filter(None, self.stop)),
            logprobs=self.alternatives,
            transcribed=bool(self.transcribed),
            schema=self.response_format.to_schema() if self.response_format else None,
            prefix=prefix,
            prediction=self.prediction.text if self.prediction else "",
            echo=bool(self.echo),
            cache_salt=self.cache_salt or "",
            notes=tuple(notes),
            **self._tool_options(),
        )

    def _notes(self, loaded: str) -> list[Note]:
        unread = unread_fields(self.model_extra or {}, {*WITHOUT_EFFECT, *UNSUPPORTED})
        if self.chat_template_kwargs:
            unread += unread_fields(self.chat_template_kwargs.model_extra or {}, (), "chat_template_kwargs")
        notes = say_unread(unread)
        if others := [f"{one.type} {one.name}".strip() for one in self.tools or () if isinstance(one, OtherTool)]:
            notes.append(
                Note(
                    "The model can call only functions here, so these tools were left out: {names}.",
                    "tools_left_out",
                    names=", ".join(others)[:300],
                )
            )
        named = str(self.model or "").strip().lower()
        if REAL_MODEL.search(named) and not f"/{loaded.lower().rstrip('/')}".endswith(f"/{named.strip('/')}"):
            notes.insert(0, say_other_model(str(self.model), loaded))
        return notes

    def _split_prefix(self, messages: list[Message[Attachment]]) -> tuple[tuple[Message[Attachment], ...], str]:
        if self.add_generation_prompt == bool(self.continue_final_message):
            raise UserError("Exactly one of continue_final_message and add_generation_prompt must be true.")
        if not self.continue_final_message:
            return tuple(messages), ""
        *earlier, last = messages
        if not earlier or last.role != "assistant" or last.tool_calls:
            raise UserError(
                "continue_final_message needs a question, and then the assistant's words as the last message."
            )
        return tuple(earlier), last.text

    def _tool_options(self) -> dict[str, Any]:
        offered = [tool for tool in (*(self.tools or ()), *(self.functions or ())) if isinstance(tool, FunctionTool)]
        choice = self.tool_choice or self.function_call or "auto"
        if choice == "none":
            return {}
        tools = {tool.name: tool.to_tool() for tool in offered}
        if len(tools) < len(offered):
            raise UserError("Two of the tools have the same name.")
        names = list(tools)
        required = ""
        if isinstance(choice, AllowedTools):
            names = [tool.name for tool in choice.tools]
            choice = choice.mode
        elif not isinstance(choice, str):
            required = choice.name
            choice = "required"
        if unknown := [name for name in (*names, required) if name and name not in tools]:
            raise UserError("tool_choice names '{name}', which is not among the tools.", name=unknown[0])
        allowed = tuple(tool for name, tool in tools.items() if name in names)
        if choice == "required" and not allowed:
            raise UserError("tool_choice is required, and there are no tools.")
        check_tools(allowed)
        is_single = self.parallel_tool_calls is False or required or self.calls_a_function
        return {
            "tools": allowed,
            "tool_choice": choice,
            "required_tool": required,
            "parallel_tool_calls": not is_single,
        }


class InputItem(BaseModel):
    """What is typed as Any here is checked in the chat message that the item becomes."""

    model_config = ConfigDict(extra="allow")

    type: Literal["message", "function_call", "function_call_output", "reasoning", "item_reference"] = "message"
    role: str = "user"
    content: Any = None
    summary: list[Json] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = "{}"
    output: Any = ""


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

    input: Annotated[list[InputItem], BeforeValidator(_as_items)] = Field(min_length=1, fail_fast=True)
    instructions: str | None = None
    max_output_tokens: Longest | None = None
    text: TextOptions | None = None
    reasoning: Reasoning | None = None
    include: list[str] | None = None

    def to_chat(self) -> ChatRequest:
        others = self.model_extra or {}
        if needed := [name for name in NEEDS_STORED_STATE if others.get(name)]:
            raise _stores_nothing(needed[0])
        text = self.text or TextOptions()
        fields = {name: value for name, value in others.items() if name not in WITHOUT_EFFECT_IN_RESPONSES} | {
            "messages": self.chat_messages(),
            "n": 1,
            "max_tokens": self.max_output_tokens,
            "response_format": text.format,
            "text.verbosity": None if text.verbosity == "medium" else text.verbosity,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
            "logprobs": bool(others.get("top_logprobs")) or "message.output_text.logprobs" in (self.include or ()),
        }
        return ChatRequest.model_validate(fields)

    def chat_messages(self) -> list[Json]:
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
                thought = "\n\n".join(str(part.get("text", "")) for part in parts if isinstance(part, Mapping))
                answer("reasoning", "content", "tool_calls")["reasoning"] = thought
            elif item.type == "function_call":
                call = {"id": item.call_id or "call", "function": {"name": item.name, "arguments": item.arguments}}
                answer().setdefault("tool_calls", []).append(call)
            elif item.type == "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
            elif item.content is None:
                raise UserError("A message from the {role} has no content.", role=item.role)
            elif item.role == "assistant":
                answer("content")["content"] = item.content
            else:
                messages.append({"role": item.role, "content": item.content})
            messages[-1] = (item.model_extra or {}) | messages[-1]  # for the chat request to account for
        return messages


def _stores_nothing(field: str) -> UserError:
    return UserError(
        "This server stores no responses, so it takes no {field}. Send the whole conversation as input.", field=field
    )
