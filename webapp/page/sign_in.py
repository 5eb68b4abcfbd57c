"""Signing in and out. A browser that has never signed out is asked for its password by HTTP Basic."""

import asyncio
import contextlib
import logging
from urllib.parse import parse_qsl

from fastapi import APIRouter, Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response

from models.conversation import Sender
from models.errors import UserError
from models.notes import Text
from webapp.auth.middleware import TAB_HEADER
from webapp.auth.sessions import SESSION_SECONDS
from webapp.http import logs
from webapp.http.language import translator_for
from webapp.http.responses import STATUS, error_response, refusal
from webapp.page.html import templates_for
from webapp.state import AppState

CLIENT_ROUTE = "/login"  # at which gradio_client signs in
OPEN_ROUTES = (CLIENT_ROUTE, "/page/sign-in", "/page/sign-out", "/page/forget")
CHALLENGE = {"www-authenticate": 'Basic realm="ShardChat", charset="UTF-8"'}
SIGNED_OUT = "out"  # the cookie's value
LONGEST_FORM = 16384
log = logging.getLogger("shardchat")


def turn_away(state: AppState, request: Request) -> Response:
    """Answers a request that has no right credential, or that comes from the tab of someone who has signed out."""
    uses_form = state.access.uses_form(request) or TAB_HEADER in request.headers
    if request.scope["path"] == "/" and "text/html" in request.headers.get("accept", ""):
        response = _form(request, state)
    else:
        message = (
            Text("You are signed out. Load the page again to sign in.")
            if uses_form
            else Text("This server needs a user and password, or an API key.")
        )
        response = error_response(401, translator_for(request.headers)(message), "invalid_api_key")
    response.headers.update({} if uses_form else CHALLENGE)
    return response


def routes(state: AppState) -> APIRouter:
    router, access = APIRouter(), state.access

    @router.post("/page/sign-in")
    @router.post(CLIENT_ROUTE)
    async def sign_in(request: Request) -> Response:
        if int(request.headers.get("content-length", LONGEST_FORM)) >= LONGEST_FORM:
            return _form(request, state, Text("The name or the password is wrong."), 413)
        typed = dict(parse_qsl((await request.body()).decode(errors="replace")))
        name, request_id = typed.get("name", typed.get("username", "")).strip(), request.scope["request_id"]
        try:
            await access.roster.get()
            if (login := await access.log_in(request, request_id, name, typed.get("password", ""))) is None:
                return _form(request, state, Text("The name or the password is wrong."))
            token = await asyncio.to_thread(access.sessions.begin, login.name, login.credential)
        except UserError as error:
            return _form(request, state, error.text, STATUS.get(error.code, 400))
        log.info("signed in %s", logs.about(Sender(login.name, "", request_id)))
        onward = RedirectResponse(f"{state.serving.root_path}/", 303)
        return _with_session(
            JSONResponse({}) if request.scope["path"] == CLIENT_ROUTE else onward, state, request, token
        )

    @router.get("/page/sign-in")
    async def back_to_the_page() -> Response:
        return RedirectResponse(f"{state.serving.root_path}/", 303)

    @router.post("/page/sign-out")
    async def sign_out(request: Request) -> Response:
        """Signing out needs no credential, since the password may have been changed meanwhile."""
        visitor = None
        with contextlib.suppress(UserError):
            visitor = await access.identify(request, request.scope["request_id"])
        try:
            for token in access.session_tokens(request) if visitor else []:
                await asyncio.to_thread(access.sessions.end, token)
        except UserError as error:
            return refusal(error)
        log.info("signed out %s", logs.about(visitor.sender if visitor else Sender()))
        return _with_session(JSONResponse({}), state, request, SIGNED_OUT)

    @router.get("/page/forget")
    async def forget(request: Request) -> Response:
        """Takes any name and password, so that the page can have the browser remember those in place of the user's."""
        return Response() if "authorization" in request.headers else Response(status_code=401, headers=CHALLENGE)

    return router


def _with_session(response: Response, state: AppState, request: Request, token: str) -> Response:
    """The cookie outlasts its session, so that the browser is shown the form again."""
    is_secure = request.headers.get("x-forwarded-proto") == "https"
    name = state.access.session_cookie(request)
    response.set_cookie(name, token, max_age=12 * SESSION_SECONDS, secure=is_secure, httponly=True)
    return response


def _form(request: Request, state: AppState, problem: str = "", status: int = 401) -> Response:
    view = templates_for(request.headers, state.serving.root_path)
    return HTMLResponse(view.render("sign_in", problem=problem), status)
