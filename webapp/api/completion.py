"""POST /v1/chat/completions."""

import json
import secrets
import time
from collections.abc import AsyncGenerator
from typing import Any

from models.conversation import Reply
from models.errors import UserError
from webapp.api.choices import Choices
from webapp.api.endpoint import Endpoint
from webapp.api.replies import ChoiceWriter, Json, extras, usage
from webapp.api.schema import ChatRequest
from webapp.http.responses import STATUS, error_body
from webapp.state import AppState

DONE = "data: [DONE]"


class Completion(Endpoint):
    def __init__(self, state: AppState) -> None:
        super().__init__(state)
        self.head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}

    def read(self, body: bytes) -> ChatRequest:
        return ChatRequest.model_validate_json(body)

    def _object(self, kind: str, choices: list[Json], **more: Any) -> Json:
        model = {"model": self.state.manager.model, "system_fingerprint": self.state.manager.fingerprint}
        return {**self.head, "object": kind, **model, "choices": choices, **more}

    async def whole(self, asked: ChatRequest, choices: Choices) -> Json:
        replies = {index: event async for index, event in choices.events() if isinstance(event, Reply)}
        written = [ChoiceWriter(n, choices.request, asked.calls_a_function).whole(replies[n]) for n in sorted(replies)]
        more = extras([*replies.values()], asked.notes(self.state.manager.model))
        return self._object("chat.completion", written, usage=usage(replies), **more)

    async def events(self, asked: ChatRequest, choices: Choices) -> AsyncGenerator[str, None]:
        writers = [ChoiceWriter(index, choices.request, asked.calls_a_function) for index in range(choices.count)]
        replies: dict[int, Reply] = {}
        openings = [writer.opening() for writer in writers]  # the official client needs them in order
        async for index, event in choices.events():
            chunks = [self._object("chat.completion.chunk", [one]) for one in openings + writers[index].chunks(event)]
            openings = []
            if isinstance(event, Reply):
                replies[index] = event
                chunks[-1] |= extras([event], asked.notes(self.state.manager.model))
            for chunk in chunks:
                yield f"data: {json.dumps(chunk)}"
        if asked.stream_options and asked.stream_options.include_usage:
            yield f"data: {json.dumps(self._object('chat.completion.chunk', [], usage=usage(replies)))}"
        yield DONE

    def failure(self, error: UserError) -> list[str]:
        return [f"data: {json.dumps(error_body(STATUS.get(error.code, 400), str(error), error.code))}", DONE]
