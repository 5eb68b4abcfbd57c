"""The message box as the server sees it: each file's preview, the chips of what is chosen, and the prefetch."""

import contextlib
from dataclasses import asdict, dataclass
from typing import Any

from pydantic import BaseModel, Field

from models.errors import UserError
from models.media.footage.time_range import elapsed
from models.media.source import Media
from models.results import Reply
from models.selection import Selection
from models.utils.units import format_time
from webapp.chat import questions
from webapp.chat.chats import Chats
from webapp.chat.questions import Question
from webapp.media import drafts
from webapp.media.attachments import Attacher
from webapp.media.drafts import Draft, DraftFile, RangeFields
from webapp.page import saved_settings
from webapp.page.html import Templates
from webapp.page.labels import frame_address
from webapp.store.conversation import Choice, File

PREVIEW_EDGE = 320


class BoxPoll(BaseModel):
    conversation: str = Field(default="", pattern=r"^[0-9a-f]{0,32}$")
    replaces: str = ""  # the question that is being edited
    text: str = ""
    files: list[DraftFile] = Field(default=[], fail_fast=True)
    range: RangeFields = RangeFields()
    choice: Choice = Choice()


@dataclass(frozen=True)
class OtherReading:
    """A range such as 09:01 to 09:03 may count from the first frame, or be in times of day."""

    range: RangeFields  # as it would have to be typed for the reading that is not in force
    is_clock: bool


@dataclass(frozen=True)
class BoxView:
    chats: Chats
    view: Templates

    def poll(self, owner: str, box: BoxPoll) -> dict[str, Any]:
        """Makes the question that Send would make, and draws what the model would be given of it.

        Each file's `selection` includes its part of the typed range. `chips` has all that is not in the box.
        """
        attacher = Attacher(self.chats.state, owner)
        drafted, _ = drafts.split_subtitles(box.files)
        attacher.check_count(drafted)
        opened: dict[int, Media] = {}
        problems: dict[int, str] = {}
        for number, file in enumerate(box.files):
            try:
                if file in drafted:
                    opened[number] = attacher.open(number, file)
            except UserError as error:
                problems[number] = error.text
        usable = box.model_copy(update={"files": [box.files[number] for number in opened]})
        try:
            question = self._question(owner, usable, box.range)
            chips = self._chips(owner, usable, question)
        except UserError as error:
            question = self._question(owner, BoxPoll(files=usable.files), RangeFields())
            chips = self.view["box"].unusable_range(box.range, error.text)
        files = dict(zip(opened, question.entry.files, strict=False))
        previews = []
        for number, one in enumerate(box.files):
            problem = problems.get(number, "")
            known = self._describe(one, files[number], opened[number]) if number in files else {"problem": problem}
            html = self.view["box"].preview(one, number, len(box.files), **known)
            selection = asdict(files.get(number, one).selection) | {"clock": one.selection.clock}
            is_still = number in files and (files[number].kind != "video" or one.selection.time is not None)
            previews.append(
                {"html": html, "selection": selection, "problem": self.view.t(problem), "isStill": is_still}
            )
        is_for_others = bool(question.entry.focus) or len(question.drafted) > len(files)
        return {"files": previews, "chips": chips.strip(), "rangeIsForOthers": is_for_others}

    def _question(self, owner: str, box: BoxPoll, typed: RangeFields) -> Question:
        stored, earlier = self.chats.earlier(owner, box.conversation, box.replaces)
        draft = Draft(text=box.text, files=box.files, range=typed)
        return questions.from_draft(self.chats.scans, stored, earlier, draft)

    def _chips(self, owner: str, box: BoxPoll, question: Question) -> str:
        entry = question.entry
        typed = _shown([*entry.focus, *entry.files[len(box.files) :]])
        named = question.chooser.named()
        earlier = [file for files in question.chooser.in_force()[:-1] for file in _shown(files) if file not in typed]
        also = earlier if box.files or typed or named else []
        chips = self.view["box"].chips(typed, named, also, box.range, self._other_reading(owner, box, question))
        return f"{chips}{self._limits(box.choice, [*earlier, *typed, *_shown(entry.files[: len(box.files)]), *named])}"

    def _limits(self, choice: Choice, files: list[File]) -> str:
        """Says which of the chosen models would not be shown all of these files."""
        is_one_picture = len(files) == 1 and files[0].kind == "image" and (files[0].pages or 1) == 1
        chosen = [offer.manager for offer in self.chats.state.models.offers if offer.key in dict(choice).values()]
        sights = {manager.model: manager.sees for manager in chosen} if files else {}
        limited = {model: sees for model, sees in sights.items() if sees != "one picture" or not is_one_picture}
        return str(self.view["box"].limits(limited))

    def _other_reading(self, owner: str, box: BoxPoll, question: Question) -> OtherReading | None:
        bounds = [text.removeprefix("@") for text in (box.range.start, box.range.end)]
        if not any(":" in text for text in bounds):
            return None

        def chooses_otherwise(start: str, end: str) -> RangeFields | None:
            other = RangeFields(start=start, end=end, pages=box.range.pages)
            choice = _choice(self._question(owner, box, other))
            cuts_nothing = not any(selection.has_range or selection.omitted for _, selection in choice)
            return None if choice == _choice(question) or (cuts_nothing and not (start and end)) else other

        with contextlib.suppress(UserError):  # the other reading holds nothing of the footage
            if as_clock := chooses_otherwise(*(text and f"@{text}" for text in bounds)):
                return OtherReading(as_clock, is_clock=True)
            seconds = [text if elapsed(text) is None else str(elapsed(text)) for text in bounds]
            if counted := chooses_otherwise(*bounds) or chooses_otherwise(*seconds):
                return OtherReading(counted, is_clock=False)
        return None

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
            track=selection.track,
        )
        return {"file": file, "size": size, "picture": picture, "page_count": source.page_count}


def _shown(files: list[File]) -> list[File]:
    return [file for file in files if not file.selection.omitted]


def _choice(question: Question) -> list[tuple[str, Selection]]:
    return [(file.name, file.selection) for file in (*question.entry.focus, *question.entry.files)]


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
        box = self.chats.box(owner, poll.conversation, poll.replaces, draft, generation, poll.choice.model)
        answer = self.chats.prefetches.follow(owner, poll.box_key, box)
        if answer is None:
            return {"html": "", "working": False}
        if answer.outcome is None:
            return {"html": self.view["box"].reading_ahead(answer.progress), "working": True}
        is_ready = isinstance(answer.outcome, Reply) and answer.outcome.finish_reason == "stop"
        return {"html": self.view["box"].read_ahead() if is_ready else "", "working": False}
