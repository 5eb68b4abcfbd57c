"""The message box as the server sees it: each file's preview, what the typed range chooses, and the prefetch."""

from dataclasses import asdict, dataclass
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel, Field

from models.errors import UserError
from models.media.source import Media
from models.results import Reply
from models.utils.units import format_time
from webapp.chat import questions
from webapp.chat.chats import Chats
from webapp.media import drafts
from webapp.media.attachments import Attacher
from webapp.media.drafts import Draft, DraftFile, RangeFields
from webapp.page import gradio_internals, saved_settings
from webapp.page.html import Templates
from webapp.page.labels import frame_address
from webapp.store.conversation import Entry, File

PREVIEW_EDGE = 320
NAMES_IN_CHIP = 3


class BoxPoll(BaseModel):
    conversation: str = Field("", pattern=r"^[0-9a-f]{0,32}$")
    replaces: str = ""  # the question that is being edited
    files: list[DraftFile] = Field([], fail_fast=True)
    range: RangeFields = RangeFields()


@dataclass(frozen=True)
class BoxView:
    chats: Chats
    view: Templates

    def poll(self, owner: str, box: BoxPoll) -> dict[str, Any]:
        """Reads the box as sending would, so the chips show just what the model would be given.

        Each file's `selection` includes its part of the typed range, and `chip` shows whatever is left of that.
        """
        attacher, (drafted, _) = Attacher(self.chats.state, owner), drafts.split_subtitles(box.files)
        attacher.check_count(drafted)
        opened: dict[int, Media] = {}
        problems: dict[int, str] = {}
        for number, file in ((number, file) for number, file in enumerate(box.files) if file in drafted):
            try:
                opened[number] = attacher.open(len(opened), file)
            except UserError as error:
                problems[number] = error.text
        question = Entry(
            role="user", text="", files=attacher.describe([box.files[n] for n in opened], [*opened.values()])
        )
        chip = self._apply_range(owner, box, question)
        files, previews = dict(zip(opened, question.files, strict=True)), []
        for number, one in enumerate(box.files):
            if number in files:
                known = self._describe(one, files[number], opened[number])
            else:
                known = {"problem": problems.get(number, "")}
            html = self.view["box"].preview(one, number, len(box.files), **known)
            selection = asdict(files.get(number, one).selection) | {"clock": one.selection.clock}
            previews.append({"html": html, "selection": selection, "problem": self.view.t(problems.get(number, ""))})
        return {"files": previews, "chip": chip}

    def _apply_range(self, owner: str, box: BoxPoll, question: Entry) -> str:
        """Returns the chip for what the range chooses of earlier files, or for why it cannot be used."""
        if not box.range:
            return ""
        try:
            stored, earlier = self.chats.earlier(owner, box.conversation, box.replaces)
            draft = questions.with_scanned_files(
                self.chats.scans, stored, earlier, Draft(files=box.files, range=box.range)
            )
            questions.apply_range(question, earlier, draft.range)
        except UserError as error:
            typed = " · ".join(filter(None, [f"{box.range.start} – {box.range.end}".strip(" –"), box.range.pages]))
            return str(self.view["box"].typed_chip(f"{typed}: {self.view.t(error.text)}", True))
        chosen: list[File | DraftFile] = [*question.focus, *([] if box.files else draft.files)]
        names = [self.view.labels.named(file) for file in chosen if not file.selection.omitted]
        text = ", ".join(names[:NAMES_IN_CHIP]) + ("…" if len(names) > NAMES_IN_CHIP else "")
        return str(self.view["box"].typed_chip(text, False)) if names else ""

    def _describe(self, drafted: DraftFile, file: File, media: Media) -> dict[str, Any]:
        source, selection = media.source, file.selection
        size = f"▶ {format_time(file.duration)}" if file.kind == "video" else f"{source.width}×{source.height}"
        if source.page_count > 1:
            size = self.view.t("{count} pages", count=source.page_count)
        picture = frame_address(
            f"{self.view.root_path}/page/draft",
            **drafted.model_dump(include={"path", "url", "name"}),
            edge=PREVIEW_EDGE,
            crop=selection.crop,
            page=selection.pages,
            time=selection.start if selection.time is None else selection.time,
        )
        return {"file": file, "size": size, "picture": picture, "page_count": source.page_count}

    def draft(self, owner: str, draft: Draft) -> dict[str, Any]:
        """Gives a draft in the form in which the scripts put it into the box."""

        def in_the_box(file: DraftFile) -> dict[str, Any]:
            if file.url:
                address = frame_address("/page/draft", url=file.url, name=file.name, edge=PREVIEW_EDGE)
            elif self.chats.state.uploads.owns(owner, file.path):
                address = gradio_internals.FILE_ROUTE + quote(str(file.path))
            else:
                address = f"/files/{file.path.parent.name}/{file.path.name}"
            data = gradio_internals.file_data(file.url or file.path, file.name, self.view.root_path + address)
            return data | {"selection": asdict(file.selection)}

        return {"text": draft.text, "files": [in_the_box(file) for file in draft.files], "range": dict(draft.range)}


class PrefetchPoll(BoxPoll):
    box_key: str = Field(max_length=64)
    generation: dict[str, Any] | None = None  # as an action has it


@dataclass(frozen=True)
class PrefetchView:
    chats: Chats
    view: Templates

    def poll(self, owner: str, poll: PrefetchPoll) -> dict[str, Any]:
        generation = saved_settings.generation_of(self.chats.state, owner, poll.generation)
        draft = Draft(files=poll.files, range=poll.range)
        box = self.chats.box(owner, poll.conversation, poll.replaces, draft, generation)
        answer = self.chats.prefetches.follow(owner, poll.box_key, box)
        if answer is None:
            return {"html": "", "working": False}
        if answer.outcome is None:
            return {"html": self.view["box"].reading_ahead(answer.progress), "working": True}
        is_ready = isinstance(answer.outcome, Reply) and answer.outcome.finish_reason == "stop"
        return {"html": self.view["box"].read_ahead() if is_ready else "", "working": False}
