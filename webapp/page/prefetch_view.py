"""Tells a tab how far the model has read what is in its message box."""

from dataclasses import dataclass
from typing import Any

from pydantic import Field

from models.conversation import Reply
from webapp.chat.chats import Chats
from webapp.media.drafts import Draft
from webapp.page import saved_settings
from webapp.page.box import BoxLook
from webapp.page.html import Templates


class PrefetchLook(BoxLook):
    box_key: str = Field(max_length=64)
    generation: dict[str, Any] | None = None  # as an action has it


@dataclass(frozen=True)
class PrefetchView:
    chats: Chats
    view: Templates

    def look(self, owner: str, look: PrefetchLook) -> dict[str, Any]:
        generation = saved_settings.generation_of(self.chats.state, owner, look.generation)
        draft = Draft(files=look.files, range=look.range)
        box = self.chats.box(owner, look.conversation, look.replaces, draft, generation)
        answer = self.chats.prefetches.follow(owner, look.box_key, box)
        if answer is None:
            return {"html": "", "working": False}
        if answer.outcome is None:
            return {"html": self.view["box"].reading_ahead(answer.progress), "working": True}
        is_ready = isinstance(answer.outcome, Reply) and answer.outcome.finish_reason == "stop"
        return {"html": self.view["box"].read_ahead() if is_ready else "", "working": False}
