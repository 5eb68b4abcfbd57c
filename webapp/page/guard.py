"""Guards Gradio's routes: only those that the page needs are open, and each upload belongs to whoever sent it."""

import asyncio
import json
import re
from dataclasses import dataclass

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from models.errors import UserError
from models.utils.units import MIB, format_size
from webapp.auth.access import address_of
from webapp.http import bodies
from webapp.http.responses import no_such_route
from webapp.page import gradio_internals
from webapp.state import AppState

OWN_ROUTES = re.compile(r"/(login|health|ready|metrics|v1/.*|files/.*|page/.*)")  # Gradio has the others


@dataclass(frozen=True)
class GradioGuard:
    app: ASGIApp
    state: AppState

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request, path = Request(scope, receive), scope["path"]
        if not OWN_ROUTES.fullmatch(path):
            if not gradio_internals.ROUTES.fullmatch(path):
                return await no_such_route()(scope, receive, send)
            if path.startswith(gradio_internals.MCP_ROUTE):
                _mark_for_mcp(request)
            receive, send = await self._inspect(request, scope["visitor"].owner, send)
        receive = bodies.guard_disk(request, receive, self.state.folder, path == gradio_internals.UPLOAD_ROUTE)
        return await self.app(scope, receive, send)

    async def _inspect(self, request: Request, owner: str, send: Send) -> tuple[Receive, Send]:
        path = request.scope["path"]
        if path.startswith(gradio_internals.FILE_ROUTE):
            self.state.uploads.check(owner, path.removeprefix(gradio_internals.FILE_ROUTE))
        elif path == gradio_internals.UPLOAD_ROUTE:
            limit = self.state.manager.settings.max_upload
            if (size := int(request.headers.get("content-length", 0))) > limit + MIB:
                raise UserError(
                    "The upload is {size}, and {@max_upload} is {limit}.",
                    "too_large",
                    size=format_size(size),
                    limit=format_size(limit),
                )
            return request.receive, self._claiming_uploads(owner, send)
        elif path.startswith(gradio_internals.API_PREFIX) and request.method == "POST":
            body = await asyncio.to_thread(self._checked_event, owner, await bodies.read(request))
            return _replaying(body, request.receive), send
        return request.receive, send

    def _checked_event(self, owner: str, body: bytes) -> bytes:
        bodies.check_values(body)
        try:
            event = gradio_internals.with_urls_as_text(json.loads(body))
            for named in gradio_internals.paths_in(event):
                self.state.uploads.check(owner, named)
            return json.dumps(event).encode()
        except (ValueError, RecursionError):
            raise UserError("The request is not JSON.") from None

    def _claiming_uploads(self, owner: str, send: Send) -> Send:
        """The browser is told where the files are once they have become their owner's."""
        start: Message = {}

        async def claiming(message: Message) -> None:
            if message["type"] == "http.response.start":
                return start.update(message)
            if paths := gradio_internals.uploaded_paths(message.get("body", b"")):
                body = json.dumps([self.state.uploads.claim(owner, path) for path in paths]).encode()
                MutableHeaders(scope=start)["content-length"], message = str(len(body)), {**message, "body": body}
            if start:
                await send(dict(start))
                start.clear()
            return await send(message)

        return claiming


def _mark_for_mcp(request: Request) -> None:
    """A tool passes these headers on to its endpoint, which so knows its caller, and is on the English page too."""
    address, headers = address_of(request), MutableHeaders(scope=request.scope)
    del headers["accept-language"]
    headers["x-forwarded-for"] = address


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
