"""Stands before every route, Gradio's own included: credentials, size limits, and whose files are whose."""

import asyncio
import json
import logging
import re
import secrets
from collections.abc import Callable
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from models.conversation import Sender
from models.errors import UserError, unavailable
from models.utils.units import MIB, format_size
from webapp.auth.access import BROWSER, COOKIE, SENDER, Visitor, browser_owner, new_request_id
from webapp.auth.loopback import OneName
from webapp.http import bodies, logs
from webapp.http.language import translator_for
from webapp.http.responses import error_response, refusal
from webapp.page import gradio_internals, sign_in
from webapp.state import AppState
from webapp.store import disk_space

OURS = re.compile(r"/(health|ready|metrics|v1/.*|files/.*|page/.*)")
HEALTH_ROUTES = ("/health", "/ready")  # which need no credential
HEADERS = {
    # Whatever gets into the page, the browser fetches nothing from elsewhere. Gradio needs the inline code.
    "content-security-policy": "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; object-src 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
}
log = logging.getLogger("shardchat")


class Gate:
    def __init__(self, app: ASGIApp, state: AppState, hand_over: Callable[[str, str], object]) -> None:
        self.app, self.state, self.one_name = app, state, OneName(state.serving, hand_over)
        self.prefix = urlsplit(state.serving.root_path).path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send) if scope["type"] == "lifespan" else None
        if self.prefix and f"{scope['path']}/".startswith(f"{self.prefix}/"):  # some proxies leave it on
            scope = {**scope, "path": scope["path"].removeprefix(self.prefix) or "/"}
        request, path = Request(scope, receive), scope["path"]
        scope["request_id"], scope["visitor"] = new_request_id(), None
        scope["browser"] = browser_owner(request).removeprefix(BROWSER) or secrets.token_hex(16)
        SENDER.set(Sender(request_id=scope["request_id"]))
        send = _with_headers(request, send)
        if request.method == "POST" and request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            forbidden = UserError("Pages of other sites may not use this server.", "forbidden")
            return await _refusal(scope, forbidden)(scope, receive, send)
        if path in sign_in.OPEN_ROUTES:
            return await _explaining_errors(self.app, scope, receive, send)
        try:
            if redirect := await self.one_name.redirect(request):
                return await redirect(scope, receive, send)
            scope["visitor"] = await self.state.access.identify(request, scope["request_id"])
        except UserError as error:  # such as too many wrong passwords
            if path not in HEALTH_ROUTES:
                return await _refusal(scope, error)(scope, receive, send)
        if path in HEALTH_ROUTES:
            return await self.app(scope, receive, send)
        visitor = scope["visitor"]
        if visitor is None or request.headers.get(sign_in.TAB_HEADER, visitor.tag) != visitor.tag:
            return await sign_in.turn_away(request, self.state)(scope, receive, send)
        SENDER.set(visitor.sender)
        log.debug(
            "%s %s %s", request.method, "/".join(path.split("/")[:3]).partition("=")[0], logs.about(visitor.sender)
        )
        if not (OURS.fullmatch(path) or gradio_internals.ROUTES.fullmatch(path)):
            return await error_response(404, "There is no such route.", "not_found")(scope, receive, send)
        try:
            receive, send = await self._inspect(request, visitor, send)
            receive = disk_space.guard(request, receive, self.state.folder)
        except UserError as error:
            return await _refusal(scope, error)(scope, receive, send)
        except ClientDisconnect:
            return None
        return await _explaining_errors(self.app, scope, receive, send)

    async def _inspect(self, request: Request, visitor: Visitor, send: Send) -> tuple[Receive, Send]:
        path, uploads = request.scope["path"], self.state.uploads
        if path.startswith(gradio_internals.FILE_ROUTE):
            uploads.check(visitor.owner, path.removeprefix(gradio_internals.FILE_ROUTE))
        elif path == gradio_internals.UPLOAD_ROUTE:
            limit = self.state.manager.settings.max_upload
            if (size := int(request.headers.get("content-length", 0))) > limit + MIB:
                raise UserError(
                    f"The upload is {format_size(size)}, and --max-upload is {format_size(limit)}.", "too_large"
                )
            return request.receive, self._claiming_uploads(visitor, send)
        elif path.startswith(gradio_internals.API_PREFIX) and request.method == "POST":
            await asyncio.to_thread(self._check_event, visitor, body := await bodies.read(request))
            return _replaying(body, request.receive), send
        return request.receive, send

    def _check_event(self, visitor: Visitor, body: bytes) -> None:
        bodies.check_values(body)
        try:
            for named in gradio_internals.paths_in(json.loads(body)):
                self.state.uploads.check(visitor.owner, named)
        except (ValueError, RecursionError):
            raise UserError("The request is not JSON.") from None

    def _claiming_uploads(self, visitor: Visitor, send: Send) -> Send:
        """The browser is told where the files are once they have become their owner's."""
        start: Message = {}

        async def claiming(message: Message) -> None:
            if message["type"] == "http.response.start":
                return start.update(message)
            if paths := gradio_internals.uploaded_paths(message.get("body", b"")):
                body = json.dumps([self.state.uploads.claim(visitor.owner, path) for path in paths]).encode()
                MutableHeaders(scope=start)["content-length"], message = str(len(body)), {**message, "body": body}
            if start:
                await send(dict(start))
                start.clear()
            return await send(message)

        return claiming


def _refusal(scope: Scope, error: UserError) -> Response:
    """The page shows a failed upload's body as it is, so that one is plain text."""
    response = refusal(error)
    if scope["path"] != gradio_internals.UPLOAD_ROUTE:
        return response
    return PlainTextResponse(translator_for(Headers(scope=scope))(error.text), response.status_code)


async def _explaining_errors(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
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
        await app(scope, receive, holding)
    except ClientDisconnect:
        return None
    except Exception as error:
        if begun:
            raise
        log.error(
            "%s %r failed: %r %s",
            scope["method"],
            scope["path"][:100],
            error,
            logs.about(SENDER.get() or Sender()),
            exc_info=not isinstance(error, OSError),
        )
        return await _refusal(scope, unavailable(error))(scope, receive, send)
    for message in held:
        await send(message)
    return None


def _with_headers(request: Request, send: Send) -> Send:
    async def adding(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = MutableHeaders(scope=message)
            headers["x-request-id"] = request.scope["request_id"]
            for name, value in HEADERS.items():
                headers.setdefault(name, value)
            if not gradio_internals.ASSETS.fullmatch(request.scope["path"]):  # else it would outlast a sign-out
                headers["cache-control"] = "no-store"
            if request.scope["path"] == "/":
                value = request.scope["browser"]
                framed = request.headers.get("x-forwarded-proto") == "https"  # as on a Space, inside an iframe
                rule = "SameSite=None; Secure; Partitioned" if framed else "SameSite=Lax"
                headers.append("set-cookie", f"{COOKIE}={value}; Path=/; Max-Age={400 * 86400}; HttpOnly; {rule}")
        await send(message)

    return adding


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
