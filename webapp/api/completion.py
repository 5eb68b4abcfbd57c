"""POST /v1/chat/completions."""

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable
from dataclasses import replace
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from models.conversation import LOW_PRIORITY_HEADER, Reply, Request
from models.errors import UserError
from webapp.api.choices import Choices
from webapp.api.parts import PartReader
from webapp.api.replies import ChoiceWriter, Json, extras, usage
from webapp.api.schema import ChatRequest
from webapp.api.sources import Sources
from webapp.api.spool import Spool
from webapp.http.responses import STATUS, error_body, refusal
from webapp.state import AppState


class Completion(Response):
    """Reads its own request, so that the files, the work and the connection all end together."""

    def __init__(self, state: AppState) -> None:
        super().__init__()
        self.state = state
        self.head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        manager = self.state.manager
        settings = manager.settings
        spool = Spool(self.state.uploads.folder, settings.max_upload, settings.max_attachments)
        with manager.admission.admitting() as submit, contextlib.closing(spool):
            try:
                body = await spool.read(HttpRequest(scope, receive).stream())
                asked, request = await asyncio.to_thread(self._parse, body, sources := Sources(self.state, spool))
                if sources.has_downloads:
                    await _while_connected(sources.fetch(settings), receive)
            except UserError as error:
                return await refusal(error)(scope, receive, send)
            except ClientDisconnect:
                return None
            request = replace(
                request, sender=scope["visitor"].sender, low_priority=LOW_PRIORITY_HEADER in Headers(scope=scope)
            )
            choices = Choices(manager, submit, request, asked.n or 1)
            hangup = asyncio.ensure_future(receive())  # all that can still come is a disconnect
            hangup.add_done_callback(lambda _: choices.cancel())
            try:
                await (self._stream if asked.stream else self._whole)(asked, choices, scope, send)
            except UserError as error:
                await refusal(error)(scope, receive, send)
            finally:
                hangup.cancel()
                choices.cancel()

    def _parse(self, body: bytes, sources: Sources) -> tuple[ChatRequest, Request]:
        asked = ChatRequest.read(body)
        options = asked.generation_options()
        if (asked.n or 1) > 1 and not self.state.manager.settings.temperature:  # greedy choices would all be alike
            options.setdefault("temperature", 1.0)
        ceiling = self.state.manager.settings.generation if self.state.serving.lock_settings else None
        request = asked.to_request(PartReader(asked, sources, ceiling), self.state.generation(**options))
        if sources.has_downloads:  # nothing is fetched for a request that would be refused
            self.state.manager.check(request)
        return asked, request

    def _object(self, kind: str, choices: list[Json], **more: Any) -> Json:
        model = {"model": self.state.manager.model, "system_fingerprint": self.state.manager.fingerprint}
        return {**self.head, "object": kind, **model, "choices": choices, **more}

    async def _whole(self, asked: ChatRequest, choices: Choices, scope: Scope, send: Send) -> None:
        replies = {index: event async for index, event in choices.events() if isinstance(event, Reply)}
        written = [ChoiceWriter(index, choices.request).whole(replies[index]) for index in sorted(replies)]
        body = self._object(
            "chat.completion",
            written,
            usage=usage(replies),
            **extras([*replies.values()], asked.notes(self.state.manager.model)),
        )
        await JSONResponse(body)(scope, _nothing, send)

    async def _stream(self, asked: ChatRequest, choices: Choices, scope: Scope, send: Send) -> None:
        """The status line waits for the first token, so that a refusal before it is a real 4xx or 5xx."""
        begun = False

        async def write(data: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": more})

        try:
            async for chunk in self._chunks(asked, choices):
                if not begun:
                    headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
                    headers.append((b"x-accel-buffering", b"no"))
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                    begun = True
                await write(json.dumps(chunk))
        except UserError as error:
            if not begun:
                raise
            await write(json.dumps(error_body(STATUS.get(error.code, 400), str(error), error.code)))
        await write("[DONE]", more=False)

    async def _chunks(self, asked: ChatRequest, choices: Choices) -> AsyncGenerator[Json, None]:
        writers = [ChoiceWriter(index, choices.request) for index in range(choices.count)]
        replies: dict[int, Reply] = {}
        openings = [writer.opening() for writer in writers]  # the official client needs them in order
        async for index, event in choices.events():
            chunks = [self._object("chat.completion.chunk", [one]) for one in openings + writers[index].chunks(event)]
            openings = []
            if isinstance(event, Reply):
                replies[index] = event
                chunks[-1] |= extras([event], asked.notes(self.state.manager.model))
            for chunk in chunks:
                yield chunk
        if asked.stream_options and asked.stream_options.include_usage:
            yield self._object("chat.completion.chunk", [], usage=usage(replies))


async def _while_connected(work: Awaitable[None], receive: Receive) -> None:
    """Once a request has been read, all that can still come is a disconnect."""
    task, hangup = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    hangup.add_done_callback(lambda _: task.cancel())
    try:
        await task
    except asyncio.CancelledError:
        if hangup.done():
            raise ClientDisconnect from None
        raise
    finally:
        hangup.cancel()


async def _nothing() -> Json:
    return {}
