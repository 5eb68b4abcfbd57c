"""`/health`, `/ready`, `/metrics`, and each request's log line and usage. None of them shows what anyone said."""

import collections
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
from webapp.http import logs
from webapp.http.responses import in_api
from webapp.state import AppState

SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
log = logging.getLogger("shardchat")


class Monitor:
    """The metrics that begin with `model_` tell the models apart. The others count them all together."""

    def __init__(self, state: AppState) -> None:
        self.models, self.usage, self.registry = state.models, state.usage, CollectorRegistry()
        own: dict[str, Any] = {"namespace": "shardchat", "registry": self.registry}
        self.requests = Counter("requests", "Finished requests", ["outcome"], **own)
        self.tokens = Counter("tokens", "Tokens of prompts, of them cached, and of completions", ["kind"], **own)
        self.model_requests = Counter("model_requests", "Finished requests", ["model", "outcome"], **own)
        self.model_tokens = Counter("model_tokens", "Tokens of each kind", ["model", "kind"], **own)
        self.first_token = Histogram("first_token_seconds", "Time to the first token", buckets=SECONDS, **own)
        self.duration = Histogram("request_seconds", "Time to the end of a request", buckets=SECONDS, **own)
        self.registry.register(self)
        state.observers.append(self.record)

    def record(self, manager: Manager, answer: Answer, outcome: Reply | UserError) -> None:
        seconds = time.monotonic() - answer.asked_at
        name = outcome.finish_reason if isinstance(outcome, Reply) else outcome.code
        what = "prefetch" if answer.request.is_prefetch else "request"
        if not answer.request.is_prefetch:
            self.requests.labels(name).inc()
            self.model_requests.labels(manager.model, name).inc()
            self.duration.observe(seconds)
        line = f"{what} outcome={name} seconds={seconds:.2f} attachments={len(answer.request.attachments)}"
        spent, sender = answer.spent, answer.request.sender
        for kind in ("prompt", "cached", "completion"):
            self.tokens.labels(kind).inc(count := getattr(spent, f"{kind}_tokens"))
            self.model_tokens.labels(manager.model, kind).inc(count)
            line += f" {kind}_tokens={count}"
        if isinstance(outcome, Reply) and outcome.text:
            self.first_token.observe(outcome.first_token_seconds)
            line += f" first_token_seconds={outcome.first_token_seconds:.2f}"
        if len(self.models.offers) > 1:
            line += f" model={logs.quoted(manager.model)}"
        log.info("%s card_seconds=%.2f %s", line, answer.card_seconds, logs.about(sender))
        self.usage.record(answer)

    def collect(self) -> Iterator[Metric]:
        managers = self.models.managers
        is_ready = any(one.state == "ready" for one in managers)
        yield GaugeMetricFamily("shardchat_ready", "Whether a model is ready", float(is_ready))
        requests, restarts = sum(one.requests for one in managers), sum(one.restarts for one in managers)
        yield GaugeMetricFamily("shardchat_open_requests", "Requests that are running or waiting", requests)
        yield CounterMetricFamily("shardchat_restarts", "Times that the backend has failed", restarts)
        ready = GaugeMetricFamily("shardchat_model_ready", "Whether the model is ready", labels=["model"])
        loads = CounterMetricFamily("shardchat_model_loads", "Times that it has been loaded", labels=["model"])
        own = GaugeMetricFamily("shardchat_model_gpu_memory_bytes", "What its tensors take", labels=["model", "gpu"])
        taken = collections.Counter[str]()
        for manager in managers:
            ready.add_metric([manager.model], float(manager.state == "ready"))
            loads.add_metric([manager.model], manager.loads)
            for usage in backend.usage if (backend := manager.backend) else []:
                own.add_metric([manager.model, str(usage.card.gpu)], usage.ours)
                taken[str(usage.card.gpu)] += usage.ours
        memory = GaugeMetricFamily("shardchat_gpu_memory_bytes", "What our tensors take", labels=["gpu"])
        for gpu, size in taken.items():
            memory.add_metric([gpu], size)
        yield from (memory, ready, loads, own)

    @property
    def state(self) -> str:
        """The default model's state. While it has only made room for another, that one's counts."""
        default = self.models.default
        if default.admission.draining:
            return "stopping"
        is_another_ready = any(one.state == "ready" for one in self.models.managers)
        return "ready" if default.is_available and is_another_ready else default.state

    def routes(self) -> APIRouter:
        router, default = APIRouter(), self.models.default

        @router.api_route("/health", methods=["GET", "HEAD"])
        async def health(request: Request) -> Response:
            body: dict[str, object] = {"state": (state := self.state)}
            if request.scope["visitor"]:  # without a credential, only the state
                body |= _health(default)
                if len(managers := self.models.managers) > 1:
                    body["models"] = [{"state": one.state, **_health(one), "loads": one.loads} for one in managers]
            return JSONResponse(body, 200 if state == "ready" else 503)

        @router.api_route("/ready", methods=["GET", "HEAD"])
        async def ready() -> Response:
            is_available = any(one.is_available for one in self.models.managers)
            return JSONResponse({"state": self.state}, 200 if is_available else 503)

        @router.get("/metrics")
        async def metrics() -> Response:
            return Response(generate_latest(self.registry), media_type=CONTENT_TYPE_LATEST)

        return router


def _health(manager: Manager) -> dict[str, object]:
    body: dict[str, object] = {"model": manager.model, "requests": manager.requests, "restarts": manager.restarts}
    if backend := manager.backend:
        return body | {"notes": [in_api(note) for note in backend.notes]}
    return body | {"detail": in_api(manager.error or manager.progress.text)}
