"""The files that a program uploads once, and then names by their ids.

Each lies among the page's uploads, so it expires as they do, and goes when its owner's account is purged.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import python_multipart
from fastapi import Request
from python_multipart.exceptions import FormParserError

from models.conversation import Attachment
from models.errors import UserError
from models.protocol.reader import LONGEST_NAME
from models.protocol.writer import Json
from models.utils.units import MIB, format_size
from webapp.auth.access import NOBODY, Visitor
from webapp.state import AppState
from webapp.store.files import EXPIRY_SECONDS

FILE_ID = re.compile(r"file-([0-9a-f]{32})")
CONTENT, DETAILS = "content", "details.json"
MOST_PARTS = 16  # of a form


@dataclass(frozen=True)
class StoredFiles:
    """One visitor's files."""

    state: AppState
    visitor: Visitor

    def _folder(self, token: str) -> Path:
        """A visitor with no account goes by the key, or on an open server by the address."""
        owner, sender = self.visitor.owner, self.visitor.sender
        if owner == NOBODY:
            owner = sender.name if self.state.access.is_closed else sender.user
        return self.state.uploads.folder_for(owner, "api", token)

    def _find(self, file_id: str) -> Path:
        found = FILE_ID.fullmatch(file_id)
        if not found or not _is_kept(folder := self._folder(found[1])):
            raise UserError(
                "You have no file '{id}'. A file is deleted {hours} hours after its last use.",
                "not_found",
                id=file_id[:100],
                hours=EXPIRY_SECONDS // 3600,
            )
        return folder

    def attachment(self, file_id: str) -> Attachment:
        """Gives a file for use, which prolongs its life."""
        os.utime(folder := self._find(file_id))
        return Attachment(folder / CONTENT, _described(folder)["filename"])

    def described(self, file_id: str) -> Json:
        return _described(self._find(file_id))

    def listed(self) -> list[Json]:
        pattern, found = self._folder("*"), []
        for folder in filter(_is_kept, pattern.parent.glob(pattern.name)):
            with contextlib.suppress(FileNotFoundError):
                found.append(_described(folder))
        return sorted(found, key=lambda one: (one["created_at"], one["id"]))

    def delete(self, file_id: str) -> None:
        shutil.rmtree(self._find(file_id), ignore_errors=True)

    async def add(self, request: Request) -> Json:
        folder = self._folder(token := secrets.token_hex(16))
        folder.mkdir(mode=0o700)
        try:
            name, purpose = await _receive(request, folder, self.state.manager.settings.max_upload)
            details = {"id": f"file-{token}", "filename": name, "purpose": purpose, "created_at": int(time.time())}
            (folder / DETAILS).write_text(json.dumps(details))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return _described(folder)


def _is_kept(folder: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return (folder / DETAILS).exists() and time.time() - folder.stat().st_mtime < EXPIRY_SECONDS
    return False


def _described(folder: Path) -> Json:
    details: Json = json.loads((folder / DETAILS).read_text())
    sizes = {"bytes": (folder / CONTENT).stat().st_size, "expires_at": int(folder.stat().st_mtime) + EXPIRY_SECONDS}
    return {"object": "file", "status": "processed", **details, **sizes}


async def _receive(request: Request, folder: Path, largest: int) -> tuple[str, str]:
    """Writes a form's file into the folder as it arrives. Gives its name and its purpose."""
    too_large = UserError("The file is over {@max_upload}, {limit}.", "too_large", limit=format_size(largest))
    no_form = UserError("Send a multipart form with one file, in the field `file`.")
    if int(request.headers.get("content-length", 0)) > largest + MIB:
        raise too_large
    if not (kind := request.headers.get("content-type", "")).startswith("multipart/form-data"):
        raise no_form
    fields: list[Any] = []
    files: list[Any] = []
    config = {"UPLOAD_DIR": str(folder), "UPLOAD_DELETE_TMP": False, "MAX_MEMORY_FILE_SIZE": 0}
    received = 0
    try:
        parser = python_multipart.create_form_parser(
            {"Content-Type": kind.encode()}, fields.append, files.append, config
        )
        async for chunk in request.stream():
            received += parser.write(chunk)
            on_disk = sum(path.stat().st_size for path in folder.iterdir())
            if on_disk > largest:
                raise too_large
            if received - on_disk > MIB or len(fields) + len(files) > MOST_PARTS:
                raise no_form
        parser.finalize()
    except FormParserError:
        raise no_form from None
    finally:
        for file in files:
            file.close()
    if len(files) != 1 or files[0].field_name != b"file":
        raise no_form
    if not files[0].size:
        raise UserError("The file is empty.")
    if files[0].size > largest:
        raise too_large
    next(folder.iterdir()).rename(folder / CONTENT)
    name = re.split(r"[/\\]", files[0].file_name.decode(errors="replace"))[-1]
    purpose = next((field.value for field in fields if field.field_name == b"purpose"), None) or b"user_data"
    return name[-LONGEST_NAME:] or "file", purpose[:100].decode(errors="replace")
