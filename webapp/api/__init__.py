"""The OpenAI-compatible API."""

import time
from typing import Any

from fastapi import APIRouter
from starlette.responses import Response

from webapp.api.completion import Completion
from webapp.site import Site


def routes(site: Site) -> APIRouter:
    router, started = APIRouter(prefix="/v1"), int(time.time())

    @router.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        plan = site.manager.backend and site.manager.backend.plan
        card = {"id": site.manager.model, "object": "model", "created": started, "owned_by": "shardchat"}
        return card | {"max_model_len": plan.shape.context if plan else None, "fingerprint": site.manager.fingerprint}

    @router.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model("")]}

    @router.post("/chat/completions")
    async def complete() -> Response:
        return Completion(site)

    return router
