"""The OpenAI-compatible API."""

import time
from typing import Any

from fastapi import APIRouter
from starlette.responses import Response

from webapp.api.completion import Completion
from webapp.api.responses import Responses
from webapp.state import AppState


def routes(state: AppState) -> APIRouter:
    router, started = APIRouter(prefix="/v1"), int(time.time())

    @router.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        backend = state.manager.backend
        card = {"id": state.manager.model, "object": "model", "created": started, "owned_by": "shardchat"}
        return card | {"max_model_len": backend and backend.fitted_context, "fingerprint": state.manager.fingerprint}

    @router.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model("")]}

    @router.post("/chat/completions")
    async def complete() -> Response:
        return Completion(state)

    @router.post("/responses")
    async def respond() -> Response:
        return Responses(state)

    return router
