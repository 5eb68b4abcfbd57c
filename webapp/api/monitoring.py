"""`/health`, `/ready`, `/metrics`, and each request's log line and usage. None of them shows what anyone said."""

import logging
import time
from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Request
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.responses import JSONResponse, Response

from models.errors import UserError
from models.results import Reply
from models.serving.answer import Answer
from models.serving.manager import Manager
from webapp.auth.usage import Recorder
from webapp.http import logs
from webapp.http.responses import in_api

SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
log = logging.getLogger("shardchat")


class Monitor:
    def __init__(self, manager: Manager, usage: Recorder) -> None:
        self.manager, self.usage, self.registry = manager, usage, CollectorRegistry()
        own: dict[str, Any] = {"namespace": "shardchat", "registry": self.registry}
        self.requests = Counter("requests", "Finished requests", ["outcome"], **own)
        self.tokens = Counter("tokens", "Tokens of prompts, of them cached, and of completions", ["kind"], **own)
        self.first_token = Histogram("first_token_seconds", "Time to the first token", buckets=SECONDS, **own)
        self.duration = Histogram("request_seconds", "Time to the end of a request", buckets=SECONDS, **own)
        self.registry.register(self)
        manager.admission.observers.append(self.record)

    def record(self, answer: Answer, outcome: Reply | UserError) -> None:
        seconds = time.monotonic() - answer.asked_at
        name = outcome.finish_reason if isinstance(outcome, Reply) else outcome.code
        what = "prefetch" if answer.request.is_prefetch else "request"
        if not answer.request.is_prefetch:
            self.requests.labels(name).inc()
            self.duration.observe(seconds)
        line = f"{what} outcome={name} seconds={seconds:.2f} attachments={len(answer.request.attachments)}"
        spent, sender = answer.spent, answer.request.sender
        for kind in ("prompt", "cached", "completion"):
            self.tokens.labels(kind).inc(count := getattr(spent, f"{kind}_tokens"))
            line += f" {kind}_tokens={count}"
        if isinstance(outcome, Reply) and outcome.text:
            self.first_token.observe(outcome.first_token_seconds)
            line += f" first_token_seconds={outcome.first_token_seconds:.2f}"
        log.info("%s card_seconds=%.2f %s", line, answer.card_seconds, logs.about(sender))
        self.usage.record(answer)

    def collect(self) -> Iterator[Metric]:
        manager, backend = self.manager, self.manager.backend
        yield GaugeMetricFamily("shardchat_ready", "Whether a model is ready", float(manager.state == "ready"))
        yield GaugeMetricFamily("shardchat_open_requests", "Requests that are running or waiting", manager.requests)
        yield CounterMetricFamily("shardchat_restarts", "Times that the backend has failed", manager.restarts)
        memory = GaugeMetricFamily("shardchat_gpu_memory_bytes", "What our tensors take", labels=["gpu"])
        for usage in backend.usage if backend else []:
            memory.add_metric([str(usage.card.gpu)], usage.ours)
        yield memory

    @property
    def state(self) -> str:
        return "stopping" if self.manager.admission.draining else self.manager.state

    def routes(self) -> APIRouter:
        router, manager = APIRouter(), self.manager

        @router.api_route("/health", methods=["GET", "HEAD"])
        async def health(request: Request) -> Response:
            body: dict[str, object] = {"state": (state := self.state)}
            if request.scope["visitor"]:  # without a credential, only the state
                backend = manager.backend
                body |= {"model": manager.model, "requests": manager.requests, "restarts": manager.restarts}
                if backend:
                    body["notes"] = [in_api(note) for note in backend.notes]
                else:
                    body["detail"] = in_api(manager.error or manager.progress.text)
            return JSONResponse(body, 200 if state == "ready" else 503)

        @router.api_route("/ready", methods=["GET", "HEAD"])
        async def ready() -> Response:
            return JSONResponse({"state": self.state}, 200 if manager.is_available else 503)

        @router.get("/metrics")
        async def metrics() -> Response:
            return Response(generate_latest(self.registry), media_type=CONTENT_TYPE_LATEST)

        return router
