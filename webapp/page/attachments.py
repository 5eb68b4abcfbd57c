"""Attachments before they are sent: what static/faces.js shows of each."""

import threading
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field

from models.errors import UserError
from models.media.footage import recordings
from models.media.source import Source
from models.utils.time_of_day import readable
from webapp.chat.chats import Chats
from webapp.http.language import Translator
from webapp.media import sidecars
from webapp.media.drafts import DraftFile
from webapp.page import viewer
from webapp.page.conversation_view import ConversationView

EDGE = 320


class PreviewRequest(BaseModel):
    files: list[DraftFile] = Field(fail_fast=True)


@dataclass(frozen=True)
class AttachmentPreviews:
    chats: Chats
    view: ConversationView

    def look(self, owner: str, asked: PreviewRequest) -> list[dict[str, Any]]:
        """A face for each file, in order. One that cannot be used says why, before anything is asked about it."""
        files, _ = sidecars.split(asked.files)
        self.chats.check_count(files)
        faces: list[dict[str, Any]] = [{"kind": "subtitles"} for _ in asked.files]
        videos = []
        for index, file in ((index, file) for index, file in enumerate(asked.files) if file in files):
            try:
                attachment = file.as_attachment(self.chats.content(owner, file))
                media = self.chats.state.loader.open(index, attachment, threading.Event())
            except UserError as error:
                faces[index] = {"problem": self.view.t(error.text)}
                continue
            faces[index] = self._face(file, media.source)
            videos += [media] * (media.source.kind == "video")
        for one in recordings.lay_out(videos, {index: file.clock for index, file in enumerate(asked.files)}):
            said = one.clock and self.view.t(recordings.say_clock(one.clock, one.clock_source))
            clock = readable(one.clock, with_date=True)
            faces[one.index] |= {"offset": one.start, "duration": one.duration, "clock": clock, "starts": said}
        return faces

    def _face(self, file: DraftFile, source: Source) -> dict[str, Any]:
        size = f"{source.width}×{source.height}"
        if source.page_count > 1:
            size = self.view.t("{count} pages", count=source.page_count)
        if file.page:
            size = self.view.t("Page {number}", number=file.page)
        return {"kind": source.kind, "size": size, "picture": viewer.thumbnail(file, self.view.root_path, EDGE)}


def words(t: Translator) -> dict[str, str]:
    return {
        "openFace": t("Open {name}"),
        "moveEarlier": t("Move {name} earlier"),
        "moveLater": t("Move {name} later"),
        "subtitles": t("Subtitles"),
        "reading": t("Reading…"),
        "unusable": t("Cannot be used"),
        "noClock": t("Its time of day is not known"),
        "correct": t("Correct"),
        "setClock": t("Set the time"),
    }


def clock_dialog(t: Translator) -> str:
    return f"""<dialog id="clock-dialog" aria-label="{t("Time of day")}"><form><h2>{t("Time of day")}</h2>
<p class="chosen"></p><label>{t("Time of day of the first frame")}
<input name="clock" placeholder="8:20:00" autocomplete="off"></label>
<p class="hint">{t("The videos after it move along with it.")}</p><div class="outcome"></div>
<div class="buttons"><button type="button" data-tool="close">{t("Cancel")}</button>
<button class="main">{t("Set the time")}</button></div></form></dialog>"""
