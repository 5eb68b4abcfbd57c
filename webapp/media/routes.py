"""Serves a conversation's attachments and their previews, to its owner alone."""

import threading
from pathlib import Path
from typing import Annotated

import fastapi
from starlette.responses import FileResponse, JSONResponse, Response

from models.conversation import Attachment
from models.errors import UserError
from webapp.http.language import translator_for
from webapp.http.responses import download_headers, error_response
from webapp.media import previews
from webapp.state import AppState

TYPES = {".jpg": "image/jpeg", ".mp4": "video/mp4"}  # an attachment itself has none: players go by the content


class MovedError(UserError):
    """A file is no longer under --media-dir. The page shows the message under its player."""


def routes(state: AppState) -> fastapi.APIRouter:
    router, one_copy_at_a_time = fastapi.APIRouter(), threading.Lock()

    def respond(owner: str, conversation: str, name: str) -> Response | None:
        path = state.folder_of(owner, conversation) / name
        file, _, ending = name.partition(".")
        if ending in ("", "origin", "mp4") and (original := find(owner, conversation, file)):
            if ending == "origin":
                return JSONResponse(state.loader.origin(Attachment(original, original.name)))
            if not ending:
                if original != path:  # under --media-dir, where a file's name says nothing of what it holds
                    state.loader.check_is_media(Attachment(original, original.name))
                path = original
            elif not path.exists():
                with one_copy_at_a_time:
                    if not path.exists():
                        previews.write_playable(state.loader, original, path)
        if not path.is_file():
            return None
        kind = TYPES.get(Path(name).suffix, "application/octet-stream")
        stored = None if ending else state.store(owner).history.load(owner, conversation)
        named = download_headers(known.name) if stored and (known := stored.files().get(file)) else {}
        return FileResponse(path, media_type=kind, headers=named)

    def find(owner: str, conversation: str, file: str) -> Path | None:
        """An attachment's content: in its conversation's folder, or else under --media-dir."""
        if (kept := state.folder_of(owner, conversation) / file).is_file():
            return kept
        stored = state.store(owner).history.load(owner, conversation)
        if not (stored and (known := stored.files().get(file)) and known.url):
            return None
        try:
            return state.locate(owner, conversation, known)
        except UserError as error:
            raise MovedError(error.text) from None

    @router.get("/files/{conversation}/{name}")
    def attachment(
        request: fastapi.Request,
        conversation: Annotated[str, fastapi.Path(pattern=r"^[0-9a-f]+$")],
        name: Annotated[str, fastapi.Path(pattern=r"^[0-9a-f]+(\.\w+)*$")],
    ) -> Response:
        """NAME.mp4 is a copy that any browser plays, and NAME.origin is where the video's own clock starts."""
        owner = request.scope["visitor"].owner
        try:
            found = respond(owner, conversation, name)
        except MovedError as error:
            return error_response(404, translator_for(request.headers)(error.text), "moved")
        except UserError:  # it is no video
            found = None
        return found or error_response(404, "There is no such file.", "not_found")

    return router
