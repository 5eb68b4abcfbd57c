"""The operator's view: who is running and waiting, and usage. It shows nobody's text or file names."""

import asyncio
import logging
import time
from datetime import date, timedelta

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from models.conversation import Progress
from models.errors import UserError
from models.notes import Text
from models.serving.answer import Answer
from models.utils.units import format_time
from webapp.auth import usage
from webapp.auth.access import ANONYMOUS
from webapp.http import logs
from webapp.http.language import Translator, translator_for
from webapp.http.responses import error_response
from webapp.page.html import Templates, templates_for
from webapp.state import AppState

DAYS = 30
log = logging.getLogger("shardchat")


def routes(state: AppState) -> APIRouter:
    router = APIRouter(prefix="/page")

    def not_allowed(t: Translator) -> Response:
        return error_response(403, t("Only an operator may see or cancel others' requests."), "forbidden")

    @router.post("/account")
    async def account(request: Request) -> Response:
        visitor = request.scope["visitor"]
        name = "" if visitor.sender.name == ANONYMOUS else visitor.sender.name
        html = templates_for(request.headers, state.serving.root_path)["people"].account(name, visitor.oversees)
        return JSONResponse({"html": html, "tag": visitor.tag})

    @router.post("/activity")
    async def activity(request: Request) -> Response:
        view = templates_for(request.headers, state.serving.root_path)
        if not request.scope["visitor"].oversees:
            return not_allowed(view.t)
        since = (date.today() - timedelta(DAYS - 1)).isoformat()
        try:
            used = view["people"].usage(await asyncio.to_thread(usage.rows, state.usage.database, since))
        except UserError as error:
            used = view.error(error.text)
        return JSONResponse({"requests": _requests(view.t, state.manager.admission.answers), "usage": used})

    @router.post("/cancel/{request_id}")
    async def cancel(request: Request, request_id: str) -> Response:
        visitor = request.scope["visitor"]
        if not visitor.oversees:
            return not_allowed(translator_for(request.headers))
        answers = [one for one in state.manager.admission.answers if one.request.sender.request_id == request_id]
        for answer in answers:
            answer.cancel(Text("An operator cancelled this request."))
        if answers:
            log.info("cancelled %s by=%s", logs.about(answers[0].request.sender), logs.quoted(visitor.sender.name))
        return JSONResponse({})

    return router


def _requests(t: Translator, answers: list[Answer]) -> list[dict[str, object]]:
    """Gives a row for each HTTP request or scan, which may have several answers. The running ones come first."""
    groups: dict[str, list[Answer]] = {}
    for answer in sorted(answers, key=lambda one: (one.place, one.asked_at)):
        groups.setdefault(answer.request.sender.request_id, []).append(answer)
    rows: list[dict[str, object]] = []
    for request_id, group in groups.items():
        first, seconds = group[0], time.monotonic() - min(one.asked_at for one in group)
        kind = t("Scan or batch") if first.request.low_priority else t("Question")
        cells = [
            first.request.sender.name,
            kind + (f" ×{len(group)}" if len(group) > 1 else ""),
            _state(t, first),
            format_time(seconds),
        ]
        rows.append({"id": request_id, "cells": cells})
    return rows


def _state(t: Translator, answer: Answer) -> str:
    if answer.stage is None:
        return t("Answering")
    return t("Waiting") if answer.stage == "start" else t(Progress(answer.stage, answer.place).text)


def script_markup(view: Templates) -> dict[str, str]:
    """The markup of which the scripts for the queue make copies."""
    return {
        "activity": view["people"].activity(DAYS),
    }


def script_words(view: Templates) -> dict[str, str]:
    t = view.t
    return {
        "idle": t("Nothing is running or waiting."),
        "cancel": t("Cancel"),
    }
