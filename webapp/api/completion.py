"""POST /v1/chat/completions."""

import json
import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from models.conversation import Delta, Request
from models.errors import UserError
from models.protocol.requests import ChatRequest
from models.protocol.writer import Json
from models.results import Reply, TokenLogprob, ToolCall
from webapp.api.endpoint import Choices, Endpoint, extras, logprob_entries
from webapp.http.responses import STATUS, error_body
from webapp.state import AppState

DONE = "data: [DONE]"


class ChoiceWriter:
    """Writes one choice, whole or as a stream's chunks."""

    def __init__(self, index: int, request: Request, as_function: bool) -> None:
        """`as_function` writes a call as the older `function_call`."""
        self._head: Json = {"index": index, "logprobs": None, "finish_reason": None}
        self._request = request
        self._as_function = as_function
        self._logprobs_sent = 0
        self._call_ids: list[str] = []

    def whole(self, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text, "reasoning_content": reply.reasoning or None}
        if calls := [call.to_json() for call in reply.tool_calls]:
            message["content"] = reply.text or None
            message |= {"function_call": calls[0]["function"]} if self._as_function else {"tool_calls": calls}
        logprobs = self._logprobs(reply.logprobs, reply.text)
        return self._head | {"message": message, "finish_reason": self._reason(reply), "logprobs": logprobs}

    def opening(self) -> Json:
        return self._head | {"delta": {"role": "assistant", "content": ""}}

    def chunks(self, event: Delta | Reply) -> list[Json]:
        chunks: list[Json] = []
        if isinstance(event, Reply):
            rest = event.logprobs[self._logprobs_sent :]
            logprobs = self._logprobs(rest, "") if rest else None
            chunks.append({"delta": {}, "finish_reason": self._reason(event), "logprobs": logprobs})
        elif event.tool_call:
            chunks.append({"delta": self._piece(event.tool_call)})
        elif event.is_reasoning:
            chunks.append({"delta": {"reasoning_content": event.text}})
        elif event.text:
            chunks.append({"delta": {"content": event.text}, "logprobs": self._logprobs(event.logprobs, event.text)})
        return [self._head | chunk for chunk in chunks]

    def _piece(self, piece: ToolCall) -> Json:
        """Only a call's first piece has its id and its name."""
        written: Json = {"function": {"arguments": piece.arguments}}
        if piece.id not in self._call_ids:
            self._call_ids.append(piece.id)
            written = piece.to_json()
        if self._as_function:
            return {"function_call": written["function"]} if piece.id == self._call_ids[0] else {}
        return {"tool_calls": [{"index": self._call_ids.index(piece.id), **written}]}

    def _reason(self, reply: Reply) -> str:
        if reply.finish_reason == "length":
            return "length"
        return "stop" if not reply.tool_calls else "function_call" if self._as_function else "tool_calls"

    def _logprobs(self, logprobs: Sequence[TokenLogprob], text: str) -> Json | None:
        if (count := self._request.logprobs) is None:
            return None
        self._logprobs_sent += len(logprobs)
        if text and not self._logprobs_sent:
            raise UserError("The server that runs the model does not give logprobs. Ask without them.")
        return {"content": logprob_entries(logprobs, count), "refusal": None}


def _usage(replies: dict[int, Reply]) -> Json:
    """The prompt counts once, however many choices there are."""
    first = replies[0]
    written = sum(reply.completion_tokens for reply in replies.values())
    drafted, accepted = (sum(reply.prediction_tokens[place] for reply in replies.values()) for place in (0, 1))
    return {
        "prompt_tokens": first.prompt_tokens,
        "completion_tokens": written,
        "total_tokens": first.prompt_tokens + written,
        "prompt_tokens_details": {"cached_tokens": first.cached_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": drafted - accepted,
        },
    }


class Completion(Endpoint):
    def __init__(self, state: AppState) -> None:
        super().__init__(state)
        self.head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}

    def read(self, body: bytes) -> ChatRequest:
        return ChatRequest.model_validate_json(body)

    def _object(self, kind: str, choices: list[Json], **more: Any) -> Json:
        model = {"model": self.manager.model, "system_fingerprint": self.manager.fingerprint}
        return {**self.head, "object": kind, **model, "choices": choices, **more}

    async def whole(self, asked: ChatRequest, choices: Choices) -> Json:
        replies = {index: event async for index, event in choices.events() if isinstance(event, Reply)}
        written = [ChoiceWriter(n, choices.request, asked.calls_a_function).whole(replies[n]) for n in sorted(replies)]
        return self._object(
            "chat.completion", written, usage=_usage(replies), **extras([*replies.values()], self.terms)
        )

    async def events(self, asked: ChatRequest, choices: Choices) -> AsyncGenerator[str, None]:
        writers = [ChoiceWriter(index, choices.request, asked.calls_a_function) for index in range(choices.count)]
        replies: dict[int, Reply] = {}
        openings = [writer.opening() for writer in writers]  # the official client needs them in order
        async for index, event in choices.events():
            chunks = [self._object("chat.completion.chunk", [one]) for one in openings + writers[index].chunks(event)]
            openings = []
            if isinstance(event, Reply):
                replies[index] = event
                chunks[-1] |= extras([event], self.terms)
            for chunk in chunks:
                yield f"data: {json.dumps(chunk)}"
        if asked.stream_options and asked.stream_options.include_usage:
            yield f"data: {json.dumps(self._object('chat.completion.chunk', [], usage=_usage(replies)))}"
        yield DONE

    def failure(self, error: UserError) -> list[str]:
        body = error_body(STATUS.get(error.code, 400), error.text.worded(self.terms), error.code)
        return [f"data: {json.dumps(body)}", DONE]
