"""Leads `localhost` to `127.0.0.1`. A browser keeps separate cookies for the two, and so would have two histories."""

import secrets
from collections.abc import Callable

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from models.settings import Serving
from models.utils.lru import Lru
from webapp.auth import access

ADDRESS, FIELD = "127.0.0.1", "from"


class LoopbackRedirect:
    def __init__(self, serving: Serving, hand_over: Callable[[str, str], object]) -> None:
        """`hand_over` gives one owner's conversations to another."""
        self._is_reachable = serving.host in (ADDRESS, "localhost", "0.0.0.0") and not serving.root_path
        self._hand_over, self._earlier_owners = hand_over, Lru[str](1000)

    async def redirect(self, request: Request) -> Response | None:
        """For a browser that opens the page. What it has stored under `localhost` follows it, by a ticket."""
        headers, url = request.headers, request.url
        is_opening = (
            "text/html" in headers.get("accept", "") and headers.get("sec-fetch-dest", "document") == "document"
        )
        if not (self._is_reachable and is_opening and url.path == "/") or access.is_relayed(request):
            return None
        if url.hostname == "localhost":
            if owner := access.browser_owner(request):
                self._earlier_owners.put(ticket := secrets.token_hex(16), owner)
                url = url.include_query_params(**{FIELD: ticket})
            return RedirectResponse(url.replace(hostname=ADDRESS), 303)
        if FIELD not in request.query_params:
            return None
        if earlier := self._earlier_owners.get(ticket := request.query_params[FIELD]):
            self._earlier_owners.put(ticket, "")
            await run_in_threadpool(self._hand_over, earlier, access.BROWSER + request.scope["browser"])
        return RedirectResponse(url.remove_query_params(FIELD), 303)
