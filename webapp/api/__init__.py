"""The OpenAI-compatible API."""

import time
from typing import Any

from fastapi import APIRouter
from starlette.responses import Response

from models.serving.manager import Manager
from webapp.api import files
from webapp.api.completion import Completion
from webapp.api.responses import Responses
from webapp.state import AppState


def routes(state: AppState) -> APIRouter:
    router, started = APIRouter(prefix="/v1"), int(time.time())

    router.include_router(files.routes(state))

    def card(manager: Manager) -> dict[str, Any]:
        backend = manager.backend
        fields = {"id": manager.model, "object": "model", "created": started, "owned_by": "shardchat"}
        return fields | {"max_model_len": backend and backend.fitted_context, "fingerprint": manager.fingerprint}

    @router.get("/models/{name:path}")
    def model(name: str) -> dict[str, Any]:
        return card(state.models.find(name).manager)

    @router.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card(offer.manager) for offer in state.models.offers]}

    @router.post("/chat/completions")
    async def complete() -> Response:
        return Completion(state)

    @router.post("/responses")
    async def respond() -> Response:
        return Responses(state)

    return router
