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
from webapp.http.language import LANGUAGES, preferred
from webapp.http.responses import STATUS
from webapp.page import examples
from webapp.page.action import Action
from webapp.page.actions import Actions
from webapp.page.box import BoxPoll, BoxView, PrefetchPoll, PrefetchView
from webapp.page.conversation_view import ConversationPoll, ConversationView
from webapp.page.html import Templates, templates_in
from webapp.page.scan_view import ScanPoll, ScanView
from webapp.page.search_view import SearchPoll, SearchView

Handler = Callable[[str, Any], dict[str, Any]]  # given the owner, and the request's body


def routes(chats: Chats) -> APIRouter:
    router = APIRouter(prefix="/page")
    views = {
        (language, is_operator): templates_in(language, chats.state.serving.root_path, is_operator)
        for language in LANGUAGES
        for is_operator in (False, True)
    }

    def add(
        path: str,
        form: type[BaseModel],
        make: Callable[[Templates], Handler],
        in_a_thread: Callable[..., Awaitable[Any]],
    ) -> None:
        handlers = {reader: make(view) for reader, view in views.items()}

        @router.post(path)
        async def respond(request: Request) -> Response:
            visitor = request.scope["visitor"]
            reader = (preferred(request.headers.get("accept-language", "")), visitor.is_operator)
            try:
                answer = await in_a_thread(_handle, handlers[reader], visitor.owner, form, await bodies.read(request))
            except (UserError, OSError) as error:
                problem = unavailable(error)
                return JSONResponse({"problem": views[reader].t(problem.text)}, STATUS.get(problem.code, 400))
            return Response(answer, media_type="application/json")

    # What may wait for a decoder runs on other threads than the polls, so that it cannot hold them up.
    add("/look", ConversationPoll, lambda view: ConversationView(chats, view).poll, asyncio.to_thread)
    add("/scan", ScanPoll, lambda view: ScanView(chats.scans, view).poll, asyncio.to_thread)
    add("/search", SearchPoll, lambda view: SearchView(chats.searches, view).poll, run_in_threadpool)
    add("/act", Action, lambda view: Actions(chats, view).act, run_in_threadpool)
    add("/box", BoxPoll, lambda view: BoxView(chats, view).poll, run_in_threadpool)
    add("/prefetch", PrefetchPoll, lambda view: PrefetchView(chats, view).poll, run_in_threadpool)

    @router.get("/example/{name}.jpg")
    def example_picture(name: str) -> Response:
        file = next((one.file for one in examples.EXAMPLES if one.file and one.file.name == name), None)
        if not file:
            return Response(status_code=404)
        return Response(examples.picture(chats.state.loader, file), media_type="image/jpeg")

    return router


def _handle(handler: Handler, owner: str, form: type[BaseModel], body: bytes) -> bytes:
    bodies.check_values(body)
    try:
        asked = form.model_validate_json(body)
    except ValidationError:
        raise UserError("This page is out of date. Load it again.") from None
    text = json.dumps(handler(owner, asked), ensure_ascii=False)
    return text.encode(errors="replace")  # a model may split a character
