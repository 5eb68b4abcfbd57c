"""The outermost layer of every request: its id, the path prefix, security headers, and errors in words."""

import asyncio
import contextlib
import logging
import re
import secrets
from contextvars import ContextVar
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from models.conversation import Sender
from models.errors import UserError, unavailable
from webapp.http import logs
from webapp.http.language import translator_for
from webapp.http.responses import refusal

SENDER: ContextVar[Sender | None] = ContextVar("sender", default=None)  # of the HTTP request at hand
HEADERS = {
    # Whatever gets into the page, the browser fetches nothing from elsewhere. Gradio needs the inline code.
    "content-security-policy": "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; object-src 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
}
LINGER_SECONDS, SILENT_SECONDS = 30, 2  # for the rest of a refused request: in all, and between two pieces
log = logging.getLogger("shardchat")


def new_request_id() -> str:
    return secrets.token_hex(8)


@dataclass(frozen=True)
class HttpMiddleware:
    """A layer inside this one refuses a request by raising a UserError."""

    app: ASGIApp
    root_path: str
    cacheable: re.Pattern[str]  # the paths that are the same for everyone. The others must not outlast a sign-out
    plain_text_route: str  # whose caller shows a failure's body as it is

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send) if scope["type"] == "lifespan" else None
        prefix = urlsplit(self.root_path).path
        if prefix and f"{scope['path']}/".startswith(f"{prefix}/"):  # some proxies leave it on
            scope = {**scope, "path": scope["path"].removeprefix(prefix) or "/"}
        scope["request_id"] = new_request_id()
        SENDER.set(Sender(request_id=scope["request_id"]))
        receive, send = _reading_to_the_end(scope, receive, self._with_headers(scope, send))
        return await self._explaining_errors(scope, receive, send)

    async def _explaining_errors(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Starlette answers an unexpected error with a bare 500, and then raises it. This answers with the cause."""
        held: list[Message] = []
        begun = False

        async def holding(message: Message) -> None:
            nonlocal begun
            if held or message.get("status") == 500:
                return held.append(message)
            begun = True
            return await send(message)

        try:
            if scope["method"] == "POST" and Headers(scope=scope).get("sec-fetch-site") in ("cross-site", "same-site"):
                raise UserError("Pages of other sites may not use this server.", "forbidden")
            await self.app(scope, receive, holding)
        except ClientDisconnect:
            return None
        except Exception as error:
            if begun:
                raise
            if not isinstance(error, UserError):
                what = (scope["method"], scope["path"][:100], error, logs.about(SENDER.get() or Sender()))
                log.error("%s %r failed: %r %s", *what, exc_info=not isinstance(error, OSError))
            return await self._refusal(scope, unavailable(error))(scope, receive, send)
        for message in held:
            await send(message)
        return None

    def _refusal(self, scope: Scope, error: UserError) -> Response:
        response = refusal(error)
        if scope["path"] != self.plain_text_route:
            return response
        return PlainTextResponse(translator_for(Headers(scope=scope))(error.text), response.status_code)

    def _with_headers(self, scope: Scope, send: Send) -> Send:
        is_cacheable = self.cacheable.fullmatch(scope["path"])

        async def adding(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["x-request-id"] = scope["request_id"]
                for name, value in HEADERS.items():
                    headers.setdefault(name, value)
                if not is_cacheable:
                    headers["cache-control"] = "no-store"
            await send(message)

        return adding


def _reading_to_the_end(scope: Scope, receive: Receive, send: Send) -> tuple[Receive, Send]:
    """Sends a refusal at once, but ends it only when the request's body has come.

    A client such as urllib reads nothing until it has sent all. If the connection were closed, it would see a reset.
    """
    headers = Headers(scope=scope)
    is_arriving = headers.get("content-length", "0") != "0" or "transfer-encoding" in headers
    is_refused = False

    async def following() -> Message:
        nonlocal is_arriving
        message = await receive()
        is_arriving = bool(message.get("more_body"))
        return message

    async def lingering(message: Message) -> None:
        nonlocal is_refused
        is_refused = is_refused or message.get("status", 200) >= 400
        if not (is_refused and is_arriving) or message["type"] != "http.response.body" or message.get("more_body"):
            return await send(message)
        await send({**message, "more_body": True})
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LINGER_SECONDS):
                while is_arriving:
                    await asyncio.wait_for(following(), SILENT_SECONDS)
        return await send({"type": "http.response.body"})

    return following, lingering
