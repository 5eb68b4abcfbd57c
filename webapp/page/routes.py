"""The routes that the page's scripts use. They are short requests, so a tab holds no connection open."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse, Response

from models.errors import UserError, unavailable
from webapp.chat.chats import Chats
from webapp.http import bodies
from webapp.http.language import LANGUAGES, preferred, translator
from webapp.http.responses import STATUS
from webapp.page.actions import Action, Actions
from webapp.page.box import BoxLook, BoxView
from webapp.page.html import Templates, templates_in
from webapp.page.looking import Look, Looking
from webapp.page.prefetch_view import PrefetchLook, PrefetchView
from webapp.page.scan_view import ScanLook, ScanView
from webapp.page.search_view import SearchLook, SearchView

Handler = Callable[[str, Any], dict[str, Any]]  # given the owner, and the request's body


def routes(chats: Chats) -> APIRouter:
    router = APIRouter(prefix="/page")

    def add(
        path: str,
        form: type[BaseModel],
        make: Callable[[Templates], Handler],
        in_a_thread: Callable[..., Awaitable[Any]],
    ) -> None:
        handlers = {language: make(templates_in(language, chats.state.serving.root_path)) for language in LANGUAGES}

        @router.post(path)
        async def respond(request: Request) -> Response:
            language, owner = preferred(request.headers.get("accept-language", "")), request.scope["visitor"].owner
            try:
                answer = await in_a_thread(_handle, handlers[language], owner, form, await bodies.read(request))
            except (UserError, OSError) as error:
                problem = unavailable(error)
                return JSONResponse({"problem": translator(language)(problem.text)}, STATUS.get(problem.code, 400))
            return Response(answer, media_type="application/json")

    # What may wait for a decoder runs on other threads than the looks, so that it cannot hold them up.
    add("/look", Look, lambda view: Looking(chats, view).look, asyncio.to_thread)
    add("/scan", ScanLook, lambda view: ScanView(chats.scans, view).look, asyncio.to_thread)
    add("/search", SearchLook, lambda view: SearchView(chats.searches, view).look, run_in_threadpool)
    add("/act", Action, lambda view: Actions(chats, view).act, run_in_threadpool)
    add("/box", BoxLook, lambda view: BoxView(chats, view).look, run_in_threadpool)
    add("/prefetch", PrefetchLook, lambda view: PrefetchView(chats, view).look, run_in_threadpool)
    return router


def _handle(handler: Handler, owner: str, form: type[BaseModel], body: bytes) -> bytes:
    bodies.check_values(body)
    try:
        asked = form.model_validate_json(body)
    except ValidationError:
        raise UserError("This page is out of date. Load it again.") from None
    return json.dumps(handler(owner, asked), ensure_ascii=False).encode(
        errors="replace"
    )  # a model may split a character
