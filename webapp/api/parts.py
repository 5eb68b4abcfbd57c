"""The parts of a message's content, and their translation into text and attachments."""

import itertools
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, FailFast

from models.conversation import Attachment
from models.errors import UserError


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value or ""}] if isinstance(value, str | None) else value


Url = Annotated[str, BeforeValidator(lambda value: value.get("url") if isinstance(value, dict) else value)]


class Part(BaseModel):
    type: Literal["text", "image_url", "video_url"]
    text: str = ""
    image_url: Url = ""
    video_url: Url = ""


Content = Annotated[list[Part], FailFast(), BeforeValidator(_as_parts)]


class PartReader:
    """Reads the parts of one request, in order. `files` has those that the spool took out of its JSON."""

    def __init__(self, files: dict[str, Path]) -> None:
        self._files, self._numbers = files, itertools.count(1)

    def read(self, part: Part, role: str) -> str | Attachment:
        if part.type == "text":
            return part.text
        name = f"attachment {next(self._numbers)}"
        if role not in ("user", "tool"):
            raise UserError(f"Only a user's or a tool's message can hold media, and {name} is in one from the {role}.")
        if (path := self._files.get(getattr(part, part.type))) is None:
            raise UserError(f"Send {name} as a base64 data: URL. This server opens no paths and fetches no URLs.")
        return Attachment(path, name)
