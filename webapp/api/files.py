"""`/v1/files`: a file is uploaded once, and then named by its id."""

from typing import Literal

from fastapi import APIRouter, Request
from starlette.responses import FileResponse, Response

from models.protocol.writer import Json
from webapp.http.responses import download_headers
from webapp.media.stored_files import StoredFiles
from webapp.state import AppState


def routes(state: AppState) -> APIRouter:
    router = APIRouter(prefix="/files")

    def own(request: Request) -> StoredFiles:
        return StoredFiles(state, request.scope["visitor"])

    @router.post("")
    async def upload(request: Request) -> Json:
        return await own(request).add(request)

    @router.get("")
    def listed(request: Request, purpose: str = "", order: Literal["asc", "desc"] = "desc") -> Json:
        files = [one for one in own(request).listed() if purpose in ("", one["purpose"])]
        return {"object": "list", "data": files if order == "asc" else files[::-1], "has_more": False}

    @router.get("/{file_id}")
    def described(request: Request, file_id: str) -> Json:
        return own(request).described(file_id)

    @router.get("/{file_id}/content")
    def content(request: Request, file_id: str) -> Response:
        file = own(request).attachment(file_id)
        return FileResponse(file.path, media_type="application/octet-stream", headers=download_headers(file.name))

    @router.delete("/{file_id}")
    def delete(request: Request, file_id: str) -> Json:
        own(request).delete(file_id)
        return {"id": file_id, "object": "file", "deleted": True}

    return router
