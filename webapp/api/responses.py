"""POST /v1/responses, without stored state. A whole response is the last of the events that a stream would have."""

import itertools
import json
import secrets
import time
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from models.conversation import Delta
from models.errors import UserError
from models.protocol.requests import ChatRequest, ResponseRequest
from models.protocol.writer import Json
from models.results import Reply
from webapp.api.endpoint import Choices, Endpoint, extras, logprob_entries
from webapp.http.responses import as_responses_field
from webapp.state import AppState

ECHOED = {"instructions", "max_output_tokens", "tools", "tool_choice", "text", "reasoning", "metadata"}
# For each type of item: the start of its ids, the type of its one part, and the start of its events' names.
ITEMS = {
    "message": ("msg", "output_text", "response.output_text"),
    "reasoning": ("rs", "reasoning_text", "response.reasoning_text"),
    "function_call": ("fc", "", "response.function_call_arguments"),
}


class ItemWriter:
    """One item of the output, and the events that tell how it grows."""

    def __init__(self, kind: str, index: int, **fields: Any) -> None:
        start, self._part_type, self._events = ITEMS[kind]
        self.kind, self.status, self._fields = kind, "in_progress", fields
        self._place: Json = {"item_id": f"{start}_{secrets.token_hex(12)}", "output_index": index}
        self._place |= {"content_index": 0} if self._part_type else {}
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []

    @property
    def _part(self) -> Json:
        more = {"annotations": [], "logprobs": list(self._logprobs)} if self.kind == "message" else {}
        return {"type": self._part_type, "text": "".join(self._pieces), **more}

    def to_json(self) -> Json:
        item = {"id": self._place["item_id"], "type": self.kind, "status": self.status, **self._fields}
        if not self._part_type:
            return item | {"arguments": "".join(self._pieces)}
        return item | {"content": [self._part] if self._pieces or self.status != "in_progress" else []}

    def _item_event(self, name: str) -> Json:
        index = self._place["output_index"]
        return {"type": f"response.output_item.{name}", "output_index": index, "item": self.to_json()}

    def open(self) -> Iterator[Json]:
        yield self._item_event("added")
        if self._part_type:
            yield {"type": "response.content_part.added", **self._place, "part": self._part}

    def add(self, text: str, logprobs: list[Json]) -> Json:
        self._pieces.append(text)
        self._logprobs += logprobs
        more = {"logprobs": logprobs} if self.kind == "message" else {}
        return {"type": f"{self._events}.delta", **self._place, "delta": text, **more}

    def close(self, status: str) -> Iterator[Json]:
        self.status, text, done = status, "".join(self._pieces), {"type": f"{self._events}.done", **self._place}
        if self._part_type:
            yield done | {"text": text} | ({"logprobs": self._logprobs} if self.kind == "message" else {})
            yield {"type": "response.content_part.done", **self._place, "part": self._part}
        elif status == "completed":
            yield done | {"name": self._fields["name"], "arguments": text}
        yield self._item_event("done")


class Responses(Endpoint):
    terms = staticmethod(as_responses_field)

    def __init__(self, state: AppState) -> None:
        super().__init__(state)
        self._head: Json = {"id": f"resp_{secrets.token_hex(12)}", "object": "response", "created_at": int(time.time())}
        self._items: dict[str, ItemWriter] = {}  # by the call's id, or else by the item's type
        self._numbers, self._reasoning_tokens = itertools.count(), 0
        self._indexes = itertools.count()  # of the items

    def read(self, body: bytes) -> ChatRequest:
        given = ResponseRequest.model_validate_json(body)
        asked = given.to_chat()
        self._head |= {"tools": [], "tool_choice": "auto", "text": {"format": {"type": "text"}}, "store": False}
        self._head |= given.model_dump(include=ECHOED, exclude_none=True)
        self._head |= asked.model_dump(include={"temperature", "top_p"})
        self._head["parallel_tool_calls"] = asked.parallel_tool_calls is not False
        return asked

    async def whole(self, asked: ChatRequest, choices: Choices) -> Json:
        async for event in self._events(asked, choices):
            last = event
        response: Json = last["response"]
        is_whole = [item["type"] != "function_call" or item["status"] == "completed" for item in response["output"]]
        return response | {"output": list(itertools.compress(response["output"], is_whole))}

    async def events(self, asked: ChatRequest, choices: Choices) -> AsyncGenerator[str, None]:
        async for event in self._events(asked, choices):
            yield self._written(event)

    def failure(self, error: UserError) -> list[str]:
        code = "server_error" if error.code == "unavailable" else "invalid_prompt"
        message = error.text.worded(self.terms)
        response = self._response("failed", error={"code": code, "message": message})
        told = {"code": error.code, "message": message, "param": None}
        # OpenAI's client raises only for an event with `error`, and agents look for `response.failed`.
        events: list[Json] = [
            {"type": "response.failed", "response": response},
            {"type": "error", **told, "error": told},
        ]
        return [*map(self._written, events)]

    def _written(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {json.dumps(event | {'sequence_number': next(self._numbers)})}"

    def _response(self, status: str, **more: Any) -> Json:
        output = [item.to_json() for item in self._items.values()]
        empty = dict.fromkeys(("error", "incomplete_details", "usage"))
        return self._head | {"model": self.manager.model, "status": status, "output": output} | empty | more

    async def _events(self, asked: ChatRequest, choices: Choices) -> AsyncGenerator[Json, None]:
        openings = ["response.created", "response.in_progress"]
        async for _, event in choices.events():
            for name in openings:
                yield {"type": name, "response": self._response("in_progress")}
            openings = []
            for told in self._end(event) if isinstance(event, Reply) else self._add(event, asked):
                yield told

    def _add(self, delta: Delta, asked: ChatRequest) -> Iterator[Json]:
        self._reasoning_tokens += delta.is_reasoning
        if delta.retracts:
            yield from self._items.pop("message").close("incomplete")
        if call := delta.tool_call:
            yield from self._open(call.id, "function_call", call_id=call.id, name=call.name)
            if call.arguments:
                yield self._items[call.id].add(call.arguments, [])
        elif delta.text:
            kind = "reasoning" if delta.is_reasoning else "message"
            fields: Json = {"summary": []} if delta.is_reasoning else {"role": "assistant"}
            yield from self._open(kind, kind, **fields)
            yield self._items[kind].add(delta.text, logprob_entries(delta.logprobs, asked.top_logprobs or 0))

    def _open(self, key: str, kind: str, **fields: Any) -> Iterator[Json]:
        """A call stays open until the end, since another server may write several side by side."""
        if key not in self._items:
            for item in self._items.values():
                if item.status == "in_progress" and item.kind != "function_call":
                    yield from item.close("completed")
            self._items[key] = ItemWriter(kind, next(self._indexes), **fields)
            yield from self._items[key].open()

    def _end(self, reply: Reply) -> Iterator[Json]:
        if not self._items:
            yield from self._open("message", "message", role="assistant")
        status = "incomplete" if reply.finish_reason == "length" else "completed"
        whole_calls = {call.id for call in reply.tool_calls}
        for key, item in self._items.items():
            if item.status == "in_progress":
                is_cut = key not in whole_calls if item.kind == "function_call" else status == "incomplete"
                yield from item.close("incomplete" if is_cut else "completed")
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": min(self._reasoning_tokens, reply.completion_tokens)},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        }
        more = extras([reply], self.terms) | {"usage": usage}
        if status == "incomplete":
            more["incomplete_details"] = {"reason": "max_output_tokens"}
        yield {"type": f"response.{status}", "response": self._response(status, **more)}
