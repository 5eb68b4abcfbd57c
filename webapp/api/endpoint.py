"""What the two endpoints that answer share: reading a request with its media, and sending it whole or as a stream."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable
from dataclasses import replace

from pydantic import ValidationError
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from models.conversation import LOW_PRIORITY_HEADER, Request
from models.errors import UserError
from webapp.api.choices import Choices
from webapp.api.parts import PartReader
from webapp.api.replies import Json
from webapp.api.schema import ChatRequest
from webapp.api.sources import Sources
from webapp.api.spool import Spool
from webapp.http import bodies
from webapp.http.responses import refusal
from webapp.state import AppState


class Endpoint(Response, ABC):
    """Reads its own request, so that the files, the work and the connection all end together."""

    def __init__(self, state: AppState) -> None:
        super().__init__()
        self.state = state

    @abstractmethod
    def read(self, body: bytes) -> ChatRequest:
        """May raise pydantic's ValidationError."""

    @abstractmethod
    async def whole(self, asked: ChatRequest, choices: Choices) -> Json: ...

    @abstractmethod
    def events(self, asked: ChatRequest, choices: Choices) -> AsyncGenerator[str, None]:
        """The stream's server-sent events, each without its closing blank line."""

    @abstractmethod
    def failure(self, error: UserError) -> list[str]:
        """The events that end a stream which has begun."""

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
                if asked.stream:
                    await self._stream(asked, choices, send)
                else:
                    await JSONResponse(await self.whole(asked, choices))(scope, _nothing, send)
            except UserError as error:
                await refusal(error)(scope, receive, send)
            finally:
                hangup.cancel()
                choices.cancel()

    def _parse(self, body: bytes, sources: Sources) -> tuple[ChatRequest, Request]:
        bodies.check_values(body)
        try:
            asked = self.read(body)
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"])) or "the request"
            raise UserError(f"Bad or unsupported value for {where}: {problem['msg']}.") from None
        options = asked.generation_options()
        if (asked.n or 1) > 1 and not self.state.manager.settings.temperature:  # greedy choices would all be alike
            options.setdefault("temperature", 1.0)
        ceiling = self.state.manager.settings.generation if self.state.serving.lock_settings else None
        request = asked.to_request(PartReader(asked, sources, ceiling), self.state.generation(**options))
        if sources.has_downloads:  # nothing is fetched for a request that would be refused
            self.state.manager.check(request)
        return asked, request

    async def _stream(self, asked: ChatRequest, choices: Choices, send: Send) -> None:
        """The status line waits for the first token, so that a refusal before it is a real 4xx or 5xx."""
        begun, last = False, list[str]()
        try:
            async for event in self.events(asked, choices):
                if not begun:
                    headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
                    headers.append((b"x-accel-buffering", b"no"))
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                    begun = True
                await send({"type": "http.response.body", "body": f"{event}\n\n".encode(), "more_body": True})
        except UserError as error:
            if not begun:
                raise
            last = self.failure(error)
        await send({"type": "http.response.body", "body": "".join(f"{event}\n\n" for event in last).encode()})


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
