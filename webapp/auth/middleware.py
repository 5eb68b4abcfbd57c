"""Finds out who sends each request, Gradio's own included, and turns away those who may not be here."""

import logging
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from models.errors import UserError
from models.settings import Serving
from models.utils.lru import Lru
from webapp.auth.access import BROWSER, COOKIE, Access, browser_owner, is_relayed
from webapp.http import logs
from webapp.http.middleware import SENDER

HEALTH_ROUTES = ("/health", "/ready")  # these answer anyone, and tell more to one who has a credential
TAB_HEADER = "x-shardchat-visitor"  # the tag of whoever opened the tab that asks
COOKIE_SECONDS = 400 * 86400  # the most that browsers allow
LOOPBACK = "127.0.0.1"
TICKET_FIELD = "from"
log = logging.getLogger("shardchat")


class LoopbackRedirect:
    """Leads `localhost` to `127.0.0.1`. A browser keeps separate cookies for the two, and so two histories."""

    def __init__(self, serving: Serving, hand_over: Callable[[str, str], object]) -> None:
        """`hand_over` gives one owner's conversations to another."""
        self._is_reachable = serving.host in (LOOPBACK, "localhost", "0.0.0.0") and not serving.root_path
        self._hand_over = hand_over
        self._earlier_owners = Lru[str](1000)

    async def redirect(self, request: Request) -> Response | None:
        """Redirects a browser that opens the page. What it has stored under `localhost` follows it, by a ticket."""
        headers, url = request.headers, request.url
        is_opening = (
            "text/html" in headers.get("accept", "") and headers.get("sec-fetch-dest", "document") == "document"
        )
        if not (self._is_reachable and is_opening and url.path == "/") or is_relayed(request):
            return None
        if url.hostname == "localhost":
            if owner := browser_owner(request):
                self._earlier_owners.put(ticket := secrets.token_hex(16), owner)
                url = url.include_query_params(**{TICKET_FIELD: ticket})
            return RedirectResponse(url.replace(hostname=LOOPBACK), 303)
        if TICKET_FIELD not in request.query_params:
            return None
        if earlier := self._earlier_owners.get(ticket := request.query_params[TICKET_FIELD]):
            self._earlier_owners.put(ticket, "")
            await run_in_threadpool(self._hand_over, earlier, BROWSER + request.scope["browser"])
        return RedirectResponse(url.remove_query_params(TICKET_FIELD), 303)


@dataclass(frozen=True)
class AuthMiddleware:
    """Puts the `visitor` into a request's scope."""

    app: ASGIApp
    access: Access
    loopback: LoopbackRedirect
    open_routes: Collection[str]
    turn_away: Callable[[Request], Response]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        scope["visitor"] = None
        scope["browser"] = browser_owner(request).removeprefix(BROWSER) or secrets.token_hex(16)
        app = self.app if scope["path"] in self.open_routes else await self._admit(request)
        return await app(scope, receive, _with_cookie(request, send) if scope["path"] == "/" else send)

    async def _admit(self, request: Request) -> ASGIApp:
        """The application, or else the response that takes its place."""
        scope, path = request.scope, request.scope["path"]
        try:
            if redirect := await self.loopback.redirect(request):
                return redirect
            scope["visitor"] = await self.access.identify(request, scope["request_id"])
        except UserError:  # such as too many wrong passwords
            if path not in HEALTH_ROUTES:
                raise
        if path in HEALTH_ROUTES:
            return self.app
        if (visitor := scope["visitor"]) is None or request.headers.get(TAB_HEADER, visitor.tag) != visitor.tag:
            return self.turn_away(request)
        SENDER.set(visitor.sender)
        route = "/".join(path.split("/")[:3]).partition("=")[0]  # the rest may name a user's file
        log.debug("%s %s %s", request.method, route, logs.about(visitor.sender))
        return self.app


def _with_cookie(request: Request, send: Send) -> Send:
    """The cookie by which a browser owns its conversations on an open server."""
    is_framed = request.headers.get("x-forwarded-proto") == "https"  # as on a Space, inside an iframe
    rule = "SameSite=None; Secure; Partitioned" if is_framed else "SameSite=Lax"
    cookie = f"{COOKIE}={request.scope['browser']}; Path=/; Max-Age={COOKIE_SECONDS}; HttpOnly; {rule}"

    async def adding(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message).append("set-cookie", cookie)
        await send(message)

    return adding
