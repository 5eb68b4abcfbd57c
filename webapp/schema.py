"""OpenAI's chat request, and its translation into ours."""

import itertools
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, FailFast, Field, StringConstraints, ValidationError

from models.conversation import Attachment, Message
from models.errors import UserError
from webapp import bodies


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value or []


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value or ""}] if isinstance(value, str | None) else value


Url = Annotated[str, BeforeValidator(lambda value: value.get("url") if isinstance(value, dict) else value)]


class Part(BaseModel):
    type: Literal["text", "image_url", "video_url"]
    text: str = ""
    image_url: Url = ""
    video_url: Url = ""


class Turn(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[Part], FailFast(), BeforeValidator(_as_parts)]


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class TemplateOptions(BaseModel):
    enable_thinking: bool | None = None


class ChatRequest(BaseModel):
    """Fields that are not named here are ignored; those that would change the answer's form are refused."""

    model_config = ConfigDict(allow_inf_nan=False)

    messages: list[Turn] = Field(min_length=1, fail_fast=True)
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    repetition_penalty: float | None = Field(None, gt=0, le=10)
    seed: int | None = None
    stop: Annotated[list[Annotated[str, StringConstraints(max_length=256)]], FailFast(), BeforeValidator(_listed)] = (
        Field([], max_length=16)
    )
    chat_template_kwargs: TemplateOptions | None = None
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    speech: Literal["auto", "on", "subtitles", "off"] | None = None
    transcribed: bool | None = None  # the messages hold the videos' words already
    n: Literal[1] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tools: list[Any] | None = Field(None, max_length=0)
    response_format: dict[Literal["type"], Literal["text"]] | None = None

    @classmethod
    def read(cls, body: bytes) -> "ChatRequest":
        bodies.check_values(body)
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"])) or "the request"
            raise UserError(f"Bad or unsupported value for {where}: {problem['msg']}.") from None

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
            "repetition_penalty": self.repetition_penalty,
            "seed": self.seed,
            "thinking": self.thinking,
            "speech": self.speech,
        }
        return {name: value for name, value in values.items() if value is not None}

    def conversation(self, files: dict[str, Path]) -> tuple[Message[Attachment], ...]:
        numbers = itertools.count(1)

        def convert(part: Part, role: str) -> str | Attachment:
            if part.type == "text":
                return part.text
            name = f"attachment {next(numbers)}"
            if role != "user":
                raise UserError(f"Only a user's message can hold media, and {name} is in one from the {role}.")
            if (path := files.get(getattr(part, part.type))) is None:
                raise UserError(f"Send {name} as a base64 data: URL. This server opens no paths and fetches no URLs.")
            return Attachment(path, name)

        return tuple(
            Message(
                "system" if turn.role == "developer" else turn.role, tuple(convert(p, turn.role) for p in turn.content)
            )
            for turn in self.messages
        )
