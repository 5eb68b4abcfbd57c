"""Puts the API, the monitoring routes and the page together as one application."""

import asyncio
import contextlib
import functools
import logging
import os
import socket
import threading
import time
from collections.abc import AsyncIterator, Iterator

import uvicorn
from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from models.errors import UserError
from models.process import lasting_imports
from models.utils.cache import DAY
from webapp import api
from webapp.api.monitoring import Monitor
from webapp.auth.middleware import AuthMiddleware, LoopbackRedirect
from webapp.chat.chats import Chats
from webapp.http.language import LANGUAGES, preferred
from webapp.http.middleware import HttpMiddleware
from webapp.http.responses import no_such_route
from webapp.media import routes
from webapp.page import activity, gradio_internals, sign_in
from webapp.page.guard import OWN_ROUTES, GradioGuard
from webapp.page.html import STATIC
from webapp.state import AppState
from webapp.store import journal

SWEEP_SECONDS, PREFETCH_SECONDS, ACCOUNT_SECONDS = 600, 10, 1
log = logging.getLogger("shardchat")


class Terminated(KeyboardInterrupt):
    """Raised inside `running`, it lets the answers that have begun finish first. Raised again, it ends them."""


@contextlib.contextmanager
def running(state: AppState, listener: socket.socket) -> Iterator[threading.Thread]:
    """Serves in the thread that it gives, until the block ends."""
    # Connections inherit it. Without it, a response's body waits 40 ms for the client to acknowledge its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    chats = Chats(state)
    journal.recover(state.saved)
    chats.scans.resume_interrupted()
    config = uvicorn.Config(
        build(state, chats, listener.getsockname()[:2]),
        log_level="warning",
        proxy_headers=False,
        http=_dropping_idle_readers(state.manager.settings.hang_timeout),
        ws="none",
        timeout_graceful_shutdown=1,
    )
    web, errors = uvicorn.Server(config), logging.getLogger("uvicorn.error")

    def matters(record: logging.LogRecord) -> bool:
        """At the end, streams that are still open are simply cut."""
        return not web.should_exit and not gradio_internals.is_from_a_closed_page(record)

    errors.addFilter(matters)
    (thread := threading.Thread(target=web.run, args=([listener],), daemon=True)).start()
    try:
        yield thread
    except Terminated:
        seconds = state.serving.stop_timeout
        log.info("Stopping. %d requests have %g seconds to finish.", len(state.models.answers), seconds)
        chats.scans.close()  # first, or they would fail on the refusals instead of resuming at the next start
        if state.watch:
            state.watch.close()
        state.models.drain(seconds)
    finally:
        web.should_exit = True
        thread.join(5)
        chats.close()
        errors.removeFilter(matters)


def build(state: AppState, chats: Chats, address: tuple[str, int]) -> ASGIApp:
    # Gradio reads these as it is imported, or as an app is made.
    os.environ.update(GRADIO_TEMP_DIR=str(state.uploads.folder), GRADIO_ANALYTICS_ENABLED="False")
    with lasting_imports():
        from webapp.page import cameras, viewer_routes
        from webapp.page import routes as page_routes
        from webapp.page.layout import page_app

    pages = {language: page_app(chats, language, address) for language in LANGUAGES}

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            for page in pages.values():
                await stack.enter_async_context(page.router.lifespan_context(page))
            stack.callback(asyncio.create_task(_keep_sweeping(chats)).cancel)
            stack.callback(asyncio.create_task(_keep_expiring_prefetches(chats)).cancel)
            stack.callback(asyncio.create_task(_follow_accounts(state)).cancel)
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.include_router(api.routes(state))
    app.include_router(routes.routes(state))
    app.include_router(page_routes.routes(chats))
    app.include_router(viewer_routes.routes(chats))
    app.include_router(viewer_routes.scan_clip_routes(chats))
    app.include_router(cameras.routes(state))
    app.include_router(sign_in.routes(state))
    app.include_router(activity.routes(chats))
    app.include_router(Monitor(state).routes())
    app.mount("/page/static", StaticFiles(directory=STATIC))
    for status in (404, 405):
        app.add_exception_handler(status, lambda _, error: no_such_route(error.status_code))

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        """There is a whole page for each language, so that nothing on it is left in the other."""
        if scope["type"] != "http" or OWN_ROUTES.fullmatch(scope["path"]):
            return await app(scope, receive, send)
        return await pages[preferred(Headers(scope=scope).get("accept-language", ""))](scope, receive, send)

    loopback = LoopbackRedirect(state.serving, chats.hand_over)
    turn_away = functools.partial(sign_in.turn_away, state)
    admitting = AuthMiddleware(GradioGuard(route, state), state.access, loopback, sign_in.OPEN_ROUTES, turn_away)
    return HttpMiddleware(admitting, state.serving.root_path, gradio_internals.ASSETS, gradio_internals.UPLOAD_ROUTE)


async def _keep_sweeping(chats: Chats) -> None:
    kept_seconds = (chats.state.serving.keep_days or 0) * DAY
    while True:
        with contextlib.suppress(OSError, UserError):  # the next round tries again
            await asyncio.to_thread(chats.sweep)
            if kept_seconds and (count := await asyncio.to_thread(chats.expire, time.time() - kept_seconds)):
                log.info("Removed %d conversations that were older than --keep-days.", count)
        await asyncio.sleep(min(SWEEP_SECONDS, max(1, kept_seconds or SWEEP_SECONDS)))


async def _keep_expiring_prefetches(chats: Chats) -> None:
    while True:
        await asyncio.sleep(PREFETCH_SECONDS)
        await asyncio.to_thread(chats.prefetches.expire)


async def _follow_accounts(state: AppState) -> None:
    """Ends what a removed account or a revoked key has running or waiting, and drops a removed account's caches."""
    access, forgotten = state.access, state.access.removed
    while True:
        await asyncio.sleep(ACCOUNT_SECONDS)
        await access.roster.get()
        for answer in state.models.answers:
            if refusal := access.refusal_of(answer.request.sender):
                answer.cancel(refusal)
        if removed := access.removed - forgotten:
            forgotten |= removed
            await asyncio.to_thread(state.models.forget, removed)


def _dropping_idle_readers(seconds: float) -> type[asyncio.Protocol]:
    """Drops an API client that has stopped reading its answer. Uvicorn by itself would wait for it for ever.

    A video player stops reading while it is paused, so the page's connections are left alone.
    """

    class Protocol(H11Protocol):
        _timer: asyncio.TimerHandle | None = None

        def pause_writing(self) -> None:
            super().pause_writing()
            if self.scope and "/v1/" in self.scope["path"]:
                self._timer = self.loop.call_later(seconds, self.transport.abort)

        def resume_writing(self) -> None:
            super().resume_writing()
            if self._timer:
                self._timer.cancel()

    return Protocol
