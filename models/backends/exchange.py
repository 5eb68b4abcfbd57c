"""Opens one request's stream on another server, in that server's dialect, and without what it turns out to refuse."""

import functools
from dataclasses import replace
from typing import Any

import openai

from ..conversation import LOW_PRIORITY_HEADER, Request
from ..errors import UserError
from ..notes import Note, listed, option_name
from ..protocol.writer import write_answer_form
from ..results import Reply
from ..settings import NO_LIMIT
from ..structured.validation import mismatch
from ..thinking import Thinking
from . import dialects
from .estimate import EstimatedFormat
from .server import TOO_LONG, Server, explain

SWITCH = "chat_template_kwargs"
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
NO_THOUGHT = "<think>\n\n</think>\n\n"
UNWANTED_THOUGHT_TOKENS = 4096  # added to the limit where nothing can keep a model from thinking
FULL_WITHIN = 8  # tokens. A prompt that is this near the context's end has been cut to it

BEYOND_OPENAI = ("top_k", "min_p", "repetition_penalty")


class Exchange:
    def __init__(
        self, server: Server, name: str, model: EstimatedFormat, thinking: Thinking, request: Request, reply: Reply
    ) -> None:
        self.server, self.dialect, self.name, self.model = server, server.dialect, name, model
        self.request, self.reply = request, reply
        self.extras: dict[str, Any] = {}  # fields that the backend adds to the request
        self._levels = thinking
        self._thinks_unasked = thinking.mode == "always" and request.forbids_thinking and not request.prefix

    async def open(self, messages: list[Any]) -> Any:
        request = self.request
        start = self.model.as_plain_text(request.prefix_words)
        if not start and self._thinks_unasked and self.dialect.takes_prefix:
            start = NO_THOUGHT
        if start:
            messages = [*messages, {"role": "assistant", "content": start}]
            self.extras = self.extras | CONTINUE
        unsent = [option_name(name) for name in BEYOND_OPENAI if request.generation.is_given(name)]
        if unsent and not self.dialect.takes_top_k:
            self._note(
                Note(
                    "OpenAI's protocol has no {flags}, so the server used its own.",
                    "options_unsent",
                    flags=listed(unsent),
                )
            )
        return await self._with_tools(messages, request)

    def _note(self, note: Note) -> None:
        if note not in self.reply.notes:
            self.reply.notes.append(note)

    async def _with_tools(self, messages: list[Any], request: Request) -> Any:
        """Chat front ends offer tools with any question, which a server that takes none can still answer."""
        try:
            return await self._with_logprobs(messages, request)
        except openai.APIStatusError as error:
            is_optional = request.tools and request.tool_choice == "auto"
            if not is_optional or error.status_code not in (400, 422, 500, 501) or "tool" not in str(error).lower():
                raise
            refusal = explain(error, self.name, 0)
        self._note(Note("{refusal} It was asked again without the tools.", "tools_refused", refusal=refusal))
        return await self._with_logprobs(messages, replace(request, tools=()))

    async def _with_logprobs(self, messages: list[Any], request: Request) -> Any:
        """Where the server refuses them, the reply has none. They were the cause if it answers without them."""
        known, has_tools = self.server.refused_logprobs, bool(request.tools)
        refused = known[has_tools]
        if request.logprobs is not None and request.logprobs < refused:
            try:
                return await self._with_switch(messages, request)
            except openai.APIStatusError as error:
                if error.status_code not in (400, 422, 501) and "logprob" not in str(error).lower():
                    raise
                refused = request.logprobs
        stream = await self._with_switch(messages, replace(request, logprobs=None))
        known[has_tools] = min(known[has_tools], refused)
        return stream

    async def _with_switch(self, messages: list[Any], request: Request) -> Any:
        """The switch for thinking is not in OpenAI's protocol, so an unknown server gets it only if the user set it."""
        thinks = request.generation.thinking == "on"
        if thinks and request.prefix and not self.server.is_shardchat:
            thinks = False
            self._note(Note("The answer's beginning was given, so the model did not think first.", "thinking_skipped"))
        switch: dict[str, Any] = {SWITCH: {"enable_thinking": thinks}}
        if self.dialect.takes_effort:  # such a server thinks by default, and refuses any effort to a model that cannot
            switch = {} if thinks else {"reasoning_effort": "none"}
        if thinks and (effort := request.generation.reasoning_effort) != "auto":
            level = None if self.server.is_shardchat else self._levels.nearest(effort)
            if level or not self.dialect.takes_effort:
                switch["reasoning_effort"] = level or effort
        if self.dialect is not dialects.UNKNOWN or request.generation.is_given("thinking"):
            try:
                return await self._within_context(messages, request, switch)
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                if not switch or not any(word in str(error) for word in (*switch, "think value")):
                    raise
            self._note(
                Note(
                    "{name} has no switch for thinking, so that setting does nothing.",
                    "no_thinking_switch",
                    name=self.name,
                )
            )
        return await self._within_context(messages, request, {})

    async def _within_context(self, messages: list[Any], request: Request, switch: dict[str, Any]) -> Any:
        """vLLM refuses a `max_tokens` that the prompt leaves no room for. Near that limit, the server counts first."""
        server, options = self.server, self._options(request)
        options["extra_body"] |= switch | self.extras
        create = functools.partial(server.client.chat.completions.create, messages=messages, stream=True, **options)
        count = functools.partial(server.count_tokens, messages, options["extra_body"] | self._form(request))
        context, wanted = server.context, options.get("max_tokens", 0)
        if context and self.dialect.cuts_prompts and self._may_fill(context):
            self.check_not_cut(await count())
        if not context or not wanted or self.dialect in (dialects.LLAMA_CPP, dialects.OLLAMA) or server.is_shardchat:
            return await create()
        if self.model.prompt_tokens(request, self.reply.media) + wanted <= context:
            try:
                return await create()
            except openai.BadRequestError as error:
                if not TOO_LONG.search(str(error)):
                    raise
        return await create(max_tokens=max(1, min(wanted, context - await count())))

    def _may_fill(self, context: int) -> bool:
        return 2 * self.model.prompt_tokens(self.request, self.reply.media) > context

    def check_not_cut(self, prompt_tokens: int) -> None:
        if self.dialect.cuts_prompts and (context := self.server.context) and prompt_tokens > context - FULL_WITHIN:
            raise UserError(
                "The prompt does not fit the context of {context:,} tokens, and Ollama would cut it without a word. "
                "Shorten it, or start Ollama with a larger OLLAMA_CONTEXT_LENGTH.",
                "context_length_exceeded",
                context=context,
            )

    def _form(self, request: Request) -> dict[str, Any]:
        return write_answer_form(request, self.dialect.names_a_tool)

    def _options(self, request: Request) -> dict[str, Any]:
        """An unknown server gets only what OpenAI's protocol has: some refuse a request for any other field."""
        params = request.generation
        server = self.server
        is_vllm = self.dialect is dialects.VLLM
        longest = params.max_new_tokens
        if self._thinks_unasked and not self.dialect.takes_prefix:
            longest += UNWANTED_THOUGHT_TOKENS
        options: dict[str, Any] = {
            "model": server.model,
            "max_tokens": longest if longest < NO_LIMIT else -1 if server.is_shardchat else None,
            "temperature": params.temperature,
            "top_p": params.top_p if params.temperature or params.top_p < 1 else None,
            "seed": params.seed,
            "stop": list(request.stop) or None,
            **{name: getattr(params, name) or None for name in ("presence_penalty", "frequency_penalty")},
            "stream_options": {"include_usage": True} | ({"continuous_usage_stats": True} if is_vllm else {}),
            "extra_headers": {LOW_PRIORITY_HEADER: "1"} if request.low_priority and server.is_shardchat else None,
        }
        if request.logprobs is not None:
            options |= {"logprobs": True, "top_logprobs": request.logprobs}
        extras = params.model_dump(include=set(BEYOND_OPENAI), exclude_none=True)
        extras = extras if self.dialect.takes_top_k else {}
        if server.is_shardchat and params.thinking == "on":  # it knows what its model's makers advise
            advised = {"max_tokens": "max_new_tokens", "temperature": "temperature", "top_p": "top_p"}
            options |= {field: None for field, name in advised.items() if not params.is_given(name)}
            extras = {name: value for name, value in extras.items() if params.is_given(name)}
        if self.dialect.takes_salt and request.cache_owner:
            extras["cache_salt"] = server.salt(request.cache_owner)
        given = {name: value for name, value in options.items() if value is not None}
        return given | self._form(request) | {"extra_body": extras}


def check_answer_form(request: Request, reply: Reply, server: str) -> None:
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
