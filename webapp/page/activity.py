"""The operator's view: who is running and waiting, and usage. It shows nobody's text or file names."""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from datetime import date, timedelta

from fastapi import APIRouter, Request
from starlette.responses import JSONResponse, Response

from models.conversation import Progress, Sender
from models.errors import UserError
from models.notes import Text
from models.serving.answer import Answer
from models.tasks.search.searcher import Search
from models.utils.units import format_time
from webapp.auth import usage
from webapp.auth.access import ANONYMOUS
from webapp.chat.chats import Chats
from webapp.http import logs
from webapp.http.language import Translator, translator_for
from webapp.http.responses import error_response
from webapp.jobs import Job, TaskJob
from webapp.page.html import Templates, templates_for
from webapp.scans.scans import ScanJob

DAYS = 30
CANCELLED = Text("An operator cancelled this request.")
log = logging.getLogger("shardchat")


@dataclass
class Work:
    """A row of the queue: one HTTP request, scan or search, with the answers that it has asked for just now."""

    sender: Sender
    asked_at: float
    job: Job | None = None
    answers: list[Answer] = field(default_factory=list)

    @property
    def place(self) -> int:
        """The place in a queue, or 0 while it runs."""
        return min((answer.place for answer in self.answers), default=self.job.place if self.job else 0)


def routes(chats: Chats) -> APIRouter:
    router, state = APIRouter(prefix="/page"), chats.state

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
            days = await asyncio.to_thread(usage.rows, state.usage.database, since)
            used = view["people"].usage(days, *usage.totals(days))
        except UserError as error:
            used = view.error(error.text)
        return JSONResponse({"requests": [_row(view.t, work) for work in _queue(chats)], "usage": used})

    @router.post("/cancel/{request_id}")
    async def cancel(request: Request, request_id: str) -> Response:
        visitor = request.scope["visitor"]
        if not visitor.oversees:
            return not_allowed(translator_for(request.headers))
        for work in _queue(chats):
            if work.sender.request_id == request_id:
                try:
                    await asyncio.to_thread(_cancel, chats, work)
                except UserError as error:
                    return error_response(503, translator_for(request.headers)(error.text), error.code)
                log.info("cancelled %s by=%s", logs.about(work.sender), logs.quoted(visitor.sender.name))
        return JSONResponse({})

    return router


def _queue(chats: Chats) -> list[Work]:
    """Lists all that is running or waiting, the running first. A scan is there also between two of its requests."""
    listed = (*chats.scans.listed(), *chats.searches.listed(), *chats.tasks.listed())
    jobs = [job for job in listed if not job.ended.is_set()]
    rows = {job.sender.request_id: Work(job.sender, job.asked_at, job) for job in jobs}
    scans = {job.id: job.sender.request_id for job in jobs}
    for answer in sorted(chats.state.models.answers, key=lambda one: one.asked_at):
        sender = answer.request.sender
        request_id = scans.get(sender.scope, sender.request_id)
        rows.setdefault(request_id, Work(sender, answer.asked_at)).answers.append(answer)
    return sorted(rows.values(), key=lambda work: (work.place, work.asked_at))


def _cancel(chats: Chats, work: Work) -> None:
    """Ends the work, and tells its owner why."""
    job = work.job
    if job is None:
        for answer in work.answers:
            answer.cancel(CANCELLED)
    elif isinstance(job, ScanJob):
        owner = chats.state.owner_now(job.owner, job.conversation)
        chats.scans.stop(owner, job.conversation, job.id)
        with chats.state.store(owner).history.change(owner, job.conversation) as stored:
            entry = stored.entry(job.id)
            if entry.scan and entry.scan.state == "stopped":
                entry.error = CANCELLED
    else:
        job.error = CANCELLED
        job.close()


def _row(t: Translator, work: Work) -> dict[str, object]:
    cells = [work.sender.name, _kind(t, work), _state(t, work), format_time(time.monotonic() - work.asked_at)]
    return {"id": work.sender.request_id, "cells": cells}


def _kind(t: Translator, work: Work) -> str:
    if work.job:
        return t("Search") if isinstance(work.job, TaskJob) and isinstance(work.job.task, Search) else t("Scan")
    kind = t("Scan or batch") if work.answers[0].request.low_priority else t("Question")
    return f"{kind} ×{len(work.answers)}" if len(work.answers) > 1 else kind


def _state(t: Translator, work: Work) -> str:
    """Says how far the work is. A job's own progress may name a file, so that is not shown."""
    if work.place:
        return t(Progress("queue", work.place).text)
    if work.job:
        return t("Running")
    stage = min(work.answers, key=lambda one: one.place).stage
    if stage is None:
        return t("Answering")
    return t("Waiting") if stage == "start" else t(Progress(stage).text)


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
        "notChanged": t("The setting stays as it was."),
    }
