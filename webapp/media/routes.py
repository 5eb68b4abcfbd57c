"""Serves a conversation's attachments and their previews, to its owner alone."""

from typing import Annotated

import fastapi
from starlette.responses import FileResponse, Response

from models.conversation import Attachment
from models.errors import UserError
from webapp.http.language import translator_for
from webapp.http.responses import download_headers, error_response
from webapp.state import AppState


def routes(state: AppState) -> fastapi.APIRouter:
    router = fastapi.APIRouter()

    def respond(owner: str, conversation: str, name: str) -> Response | None:
        path = state.folder_of(owner, conversation) / name
        stored = None if path.suffix else state.store(owner).history.load(owner, conversation)
        known = stored.files().get(name) if stored else None
        if known and known.url:  # under --media-dir, where a file's name says nothing of what it holds
            path = state.locate(owner, conversation, known)
            state.loader.check_is_media(Attachment(path, path.name))
        if not path.is_file():
            return None
        kind = "image/jpeg" if name.endswith(".jpg") else "application/octet-stream"  # players go by the content
        return FileResponse(path, media_type=kind, headers=download_headers(known.name) if known else {})

    @router.get("/files/{conversation}/{name}")
    def attachment(
        request: fastapi.Request,
        conversation: Annotated[str, fastapi.Path(pattern=r"^[0-9a-f]+$")],
        name: Annotated[str, fastapi.Path(pattern=r"^[0-9a-f]+(\.\w+)*$")],
    ) -> Response:
        owner = request.scope["visitor"].owner
        try:
            found = respond(owner, conversation, name)
        except UserError as error:  # it has moved, or is no picture or video
            return error_response(404, translator_for(request.headers)(error.text), "not_found")
        return found or error_response(404, "There is no such file.", "not_found")

    return router
