"""OpenAI's chat request, and its translation into ours."""

import re
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, FailFast, Field, StringConstraints

from models.conversation import Attachment, Message, Request
from models.errors import UserError, say_other_model
from models.serving.unread import say_unread, unread_fields
from models.settings import NO_LIMIT, Generation
from models.structured.schema import check_tools
from webapp.api.formats import AllowedTools, Call, CalledFunction, Function, FunctionTool, ResponseFormat
from webapp.api.parts import Content, MediaRequest, PartReader

MOST_CHOICES, MOST_TOOLS = 16, 128
# Fields of OpenAI's, vLLM's and llama.cpp's that would change the answer, each with the value at which it does not.
UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(("audio", "web_search_options", "logit_bias", "documents")),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs")),
    **dict.fromkeys(("grammar", "json_schema", "chat_template", "prompt_logprobs", "truncate_prompt_tokens")),
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids", "bad_words")),
    **dict.fromkeys(("min_p", "top_a", "min_tokens", "mirostat", "dry_multiplier", "xtc_probability"), 0),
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


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value or []


Longest = Annotated[int, BeforeValidator(lambda value: NO_LIMIT if value == -1 else value), Field(ge=1)]


class Turn(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = Field([])
    tool_calls: list[Call] | None = Field(None, max_length=MOST_TOOLS)
    tool_call_id: str | None = Field(None, max_length=1024)
    function_call: CalledFunction | None = None
    reasoning: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))

    def unread(self) -> list[str]:
        given = dict(self.model_extra or {})
        if self.role != "assistant":
            given |= {"tool_calls": self.tool_calls, "function_call": self.function_call, "reasoning": self.reasoning}
        is_silent = self.role == "user" and not any(part.text or part.type != "text" for part in self.content)
        used = ("name",) if self.role in ("tool", "function") else ()
        in_parts = [name for part in self.content for name in part.unread()]
        return unread_fields(given, used, "message", needs_all=is_silent) + in_parts

    def to_message(self, reader: PartReader) -> Message[Attachment]:
        called = self.tool_calls or ([Call(function=self.function_call)] if self.function_call else [])
        if "content" not in self.model_fields_set and not called:
            raise UserError(f"A message from the {self.role} has no content.")
        if self.role in ("tool", "function"):
            parts = tuple(reader.read(part, "tool") for part in self.content)
            return Message("tool", parts, tool_call_id=self.tool_call_id or "call")
        parts = tuple(reader.read(part, self.role) for part in self.content)
        if self.role == "assistant":
            return Message("assistant", parts, tuple(call.to_call() for call in called), reasoning=self.reasoning or "")
        return Message("user" if self.role == "user" else "system", parts)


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


class ChatRequest(MediaRequest):
    """Of the fields that are not named here, those in UNSUPPORTED are refused, and a note names any that is unknown."""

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
    top_k: int | None = Field(None, ge=-1)
    repetition_penalty: float | None = Field(None, gt=0, le=10)
    repeat_penalty: float | None = Field(None, gt=0, le=10)  # llama.cpp's name for it
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    seed: int | None = None
    stop: Annotated[list[Annotated[str, StringConstraints(max_length=256)]], FailFast(), BeforeValidator(_listed)] = (
        Field([], max_length=16)
    )
    chat_template_kwargs: TemplateOptions | None = None
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    sampling: Literal["auto", "even", "question"] | None = None
    speech: Literal["auto", "on", "subtitles", "off"] | None = None
    transcribed: bool | None = None  # the messages hold the videos' words already
    n: int | None = Field(None, ge=1, le=MOST_CHOICES)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tools: list[FunctionTool] | None = Field(None, max_length=MOST_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | AllowedTools | FunctionTool | None = None
    functions: list[Function] | None = Field(None, max_length=MOST_TOOLS)  # the older form of the two above
    function_call: Literal["none", "auto"] | Function | None = None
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
    def thinking(self) -> bool | None:
        """As clients of vLLM, of Qwen's own service and of OpenAI ask for it, in that order."""
        in_template = self.chat_template_kwargs.enable_thinking if self.chat_template_kwargs else None
        by_effort = self.reasoning_effort != "none" if self.reasoning_effort else None
        return next((said for said in (in_template, self.enable_thinking, by_effort) if said is not None), None)

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens go with each token's log probability. None if those are not wanted."""
        if self.top_logprobs and not self.logprobs:
            raise UserError("top_logprobs needs logprobs to be true.")
        return self.top_logprobs or 0 if self.logprobs else None

    def generation_options(self) -> dict[str, Any]:
        values = {
            "max_new_tokens": self.max_completion_tokens or self.max_tokens,
            "temperature": 0 if self.top_p == 0 else self.temperature,
            "top_p": self.top_p or None,
            "top_k": self.top_k and max(self.top_k, 0),  # vLLM's clients say -1 for all
            "repetition_penalty": self.repetition_penalty or self.repeat_penalty,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "seed": self.seed,
            "thinking": self.thinking,
            "sampling": self.sampling,
            "speech": self.speech,
        }
        return {name: value for name, value in values.items() if value is not None}

    def notes(self, loaded: str) -> list[str]:
        named = str(self.model or "").strip().lower()
        is_other = REAL_MODEL.search(named) and not f"/{loaded.lower().rstrip('/')}".endswith(f"/{named.strip('/')}")
        return [*[say_other_model(str(self.model), loaded)] * bool(is_other), *say_unread(self._unread())]

    def _unread(self) -> list[str]:
        in_template = self.chat_template_kwargs and self.chat_template_kwargs.model_extra
        return [
            *unread_fields(self.model_extra or {}, {*WITHOUT_EFFECT, *UNSUPPORTED}),
            *unread_fields(in_template or {}, (), "chat_template_kwargs"),
            *(name for turn in self.messages for name in turn.unread()),
        ]

    def to_request(self, reader: PartReader, generation: Generation) -> Request:
        for name, value in (self.model_extra or {}).items():
            if name in UNSUPPORTED and value not in (None, [], {}, UNSUPPORTED[name]):
                raise UserError(f"This server does not support {name}. Leave it out.")
        self._unread()  # which refuses a file that the model would not be shown
        messages, prefix = self._split_prefix([turn.to_message(reader) for turn in self.messages])
        schema = self.response_format.to_schema() if self.response_format else None
        form = {"schema": schema, "prefix": prefix, "echo": bool(self.echo), **self._tool_options()}
        form["cache_salt"] = self.cache_salt or ""
        form["prediction"] = self.prediction.text if self.prediction else ""
        stop = tuple(self.stop)
        return Request(messages, generation, stop, self.alternatives, transcribed=bool(self.transcribed), **form)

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
        offered = [*(self.tools or ()), *(FunctionTool(function=one) for one in self.functions or ())]
        choice = self.tool_choice or self.function_call or "auto"
        if choice == "none":
            return {}
        tools, names, required = {tool.function.name: tool.to_tool() for tool in offered}, None, ""
        if len(tools) < len(offered):
            raise UserError("Two of the tools have the same name.")
        if isinstance(choice, AllowedTools):
            names, choice = [tool.function.name for tool in choice.allowed_tools.tools], choice.allowed_tools.mode
        elif not isinstance(choice, str):
            required, choice = (choice if isinstance(choice, Function) else choice.function).name, "required"
        if unknown := [name for name in names or filter(None, [required]) if name not in tools]:
            raise UserError(f"tool_choice names '{unknown[0]}', which is not among the tools.")
        allowed = tuple(tool for name, tool in tools.items() if names is None or name in names)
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
