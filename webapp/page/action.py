"""What a tab sends when it does something."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from models.selection import Crop
from webapp.media.drafts import DraftFile, RangeFields
from webapp.store.conversation import Choice


class Action(BaseModel):
    kind: Literal[
        "send", "example", "retry", "scan", "has_begun",
        "edit", "undo", "drop", "segment", "pick", "part", "discard",
        "show", "pair", "choose", "clock", "rename", "stop", "delete", "leave", "stop_scan", "resume_scan", "prefer",
        "export", "download", "browse",
    ]  # fmt: skip
    conversation: str = Field("", pattern=r"^[0-9a-f]{0,32}$")
    key: str = ""  # which a tab gives again when it repeats a question whose reply it did not get
    box_key: str = Field("", max_length=64)  # of the box that is sent, for which there may be a prefetch
    tab: str = Field("", max_length=64)  # the one that leaves
    target: str = ""  # a message's or a file's id, an example's number, a format, a setting's name or a folder's URL
    text: str = ""
    find: str = ""
    files: list[DraftFile] = Field([], fail_fast=True)
    start: str = ""
    end: str = ""
    pages: str = ""
    crop: Crop | None = None  # of a scan
    clock: str = ""
    camera: str = ""  # of a scan, parted by commas
    choice: Choice = Choice()  # the tab's models
    retry_with: str | None = None  # the key of another model, whose answer goes beside the last
    generation: dict[str, Any] | None = None  # as typed; None until the panel has been filled in

    @property
    def range(self) -> RangeFields:
        return RangeFields(start=self.start, end=self.end, pages=self.pages)
