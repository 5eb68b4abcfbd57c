"""What a tab is told of its conversation at each poll: only what has changed, so an idle poll is always cheap."""

import hashlib
import threading
import weakref
from collections import defaultdict
from typing import Any

from markupsafe import Markup
from pydantic import BaseModel, Field, NonNegativeInt

from models.notes import Text, two_sentences
from models.selection import Selection
from webapp.chat.answer import AnswerJob
from webapp.chat.chats import Chats
from webapp.page import details, plan_view
from webapp.page.examples import EXAMPLES
from webapp.page.form import shown
from webapp.page.html import Templates
from webapp.page.labels import frame_address
from webapp.page.markdown import IncrementalMarkdown
from webapp.store.conversation import Choice, Conversation, Entry, File
from webapp.store.history import Title

PICTURE_EDGE = 1400  # at which a page can be read
SMALL_EDGE = 440
CHANGING = 2  # the last question and its answer, whose buttons change with the next message
VISIBLE_SECONDS, HIDDEN_SECONDS = 10, 180  # within which a tab polls again; browsers slow a hidden tab's timers
TITLES = 50  # that are listed at first, and that Show more adds


class Prefix(BaseModel):
    """The first messages of a conversation, as a tab has them."""

    count: NonNegativeInt = 0
    digest: str = ""

    @classmethod
    def of(cls, messages: list[str]) -> "Prefix":
        return cls(count=len(messages), digest=hashlib.sha256("".join(messages).encode(errors="replace")).hexdigest())


def _changes(messages: list[str], had: Prefix) -> dict[str, Any]:
    """`entries` replace the tab's messages from number `first` on. Its next poll gives `prefix` back."""
    first = had.count if Prefix.of(messages[: had.count]) == had else 0
    return {"first": first, "entries": messages[first:], "prefix": Prefix.of(messages[:-CHANGING]).model_dump()}


def _messages(
    view: Templates, stored: Conversation, path: list[Entry], busy: bool, models: dict[str, str]
) -> list[str]:
    """`models` has the name of each that is on offer, by its key."""
    folder, files = f"{view.root_path}/files/{stored.id}", [file for entry in path for file in entry.files]
    scan_requests, versions = {entry.parent for entry in path if entry.scan}, defaultdict(list)
    for entry in stored.entries:
        versions[entry.parent, entry.role].append(entry.id)

    def picture(file: File, chosen: Selection, is_small: bool = False) -> str:
        part = {"page": chosen.pages, "time": chosen.time, "crop": chosen.crop, "track": file.selection.track}
        return frame_address(f"{folder}/{file.id}", **part, edge=SMALL_EDGE if is_small else PICTURE_EDGE)

    def paired(entry: Entry) -> tuple[Entry, ...]:
        return (len(versions[entry.parent, entry.role]) > 1 and stored.pair(entry)) or ()

    return [
        view["conversation"].message(
            entry,
            details.with_frames(entry, path, files),
            folder,
            versions[entry.parent, entry.role],
            is_last=entry is path[-1] and not busy,
            is_editable=entry.role == "user" and entry.id not in scan_requests,
            picture=picture,
            saw_the_same=number > 1 and details.seen(entry) == details.seen(path[number - 2]),
            pair=[(one, details.with_frames(one, [*path[:number], one], files)) for one in paired(entry)],
            models=models if len(models) > 1 else {},
        )
        for number, entry in enumerate(path)
    ]


class TitlesPoll(BaseModel):
    version: str = ""
    search: str = Field(default="", max_length=1000)
    pages: int = Field(default=1, ge=1, le=10_000)  # of TITLES each


class ConversationPoll(BaseModel):
    """What a tab has already."""

    conversation: str = ""
    updated: float = 0.0
    prefix: Prefix = Prefix()
    writing: str = ""
    settled: int = 0  # the blocks of that answer
    thoughts: int = 0  # the pieces of its reasoning
    titles: TitlesPoll = TitlesPoll()
    offered: str = ""  # tells one list of the models on offer from another
    choice: Choice = Choice()
    everything: bool = True  # or only the conversation
    hidden: bool = False
    tab: str = Field(default="", max_length=64)


class ConversationView:
    def __init__(self, chats: Chats, view: Templates) -> None:
        self.chats, self.state, self.view = chats, chats.state, view
        self._markdown: weakref.WeakKeyDictionary[AnswerJob, IncrementalMarkdown] = weakref.WeakKeyDictionary()
        self._stored_beside = weakref.WeakKeyDictionary[AnswerJob, tuple[float | None, str]]()  # by time of change
        self._lock = threading.Lock()

    def poll(self, owner: str, had: ConversationPoll) -> dict[str, Any]:
        history, manager, parts = self.state.store(owner).history, self.state.manager, self.view["parts"]
        job = self.chats.writing(owner, had.conversation)  # first, since an answer is stored before its job ends
        updated = history.updated(owner, had.conversation) if had.conversation else None
        offers = self.state.models.offers
        models = {offer.key: offer.manager.model for offer in offers}
        offered = hashlib.sha256(ascii(models).encode()).hexdigest()[:16] if len(models) > 1 else ""
        news: dict[str, Any] = {}
        if updated is None:
            stores = (self.state.saved, self.state.unsaved)
            is_private = had.conversation and any(one.history.holds(had.conversation) for one in stores)
            news = {"conversation": "", "welcome": parts.welcome(is_private, EXAMPLES)}
            job = None
        elif (updated, job.entry.id if job else "", offered) != (had.updated, had.writing, had.offered):
            if (stored := history.load(owner, had.conversation)) is None:
                return self.poll(owner, had)
            if job and any(entry.id == job.entry.id for entry in stored.entries):
                job = None
            path = stored.path(job.entry.parent if job else None)
            news = {"conversation": stored.id, "updated": stored.updated, "head": path[-1].id, "offered": offered}
            news |= _changes(_messages(self.view, stored, path, bool(job), models), had.prefix)
            if not had.updated:  # after that, the tab's own choice stands
                news["choice"] = [entry.choice for entry in path if entry.role == "user"][-1].model_dump()
            if path[-1].error and not (path[-1].text or path[-1].reasoning or path[-1].scan):
                news["refusal"] = self.view.t(path[-1].error)
        if updated:
            self.chats.keep_open(owner, had.conversation, HIDDEN_SECONDS if had.hidden else VISIBLE_SECONDS, had.tab)
        if job:
            news["writing"] = self._answer_so_far(job, had if had.writing == job.entry.id else ConversationPoll())
            if job.entry.model:
                news["writing"] |= self._side_by_side(owner, job)
        if had.everything or "entries" in news:
            chosen = next((offer.manager for offer in offers if offer.key == had.choice.model), manager)
            news["parts"] = {
                "status": parts.status(chosen, is_named=len(models) == 1),
                "models": parts.models(models, had.choice),
                "in-use": plan_view.in_use(self.view, self.state.models.managers),
                "glance": plan_view.glance(self.view, chosen),
            }
            news["loaded"] = manager.ready_at if manager.backend else 0
            news["defaults"] = {name: shown(name, value) for name, value in manager.settings.generation}
            news |= self._titles(owner, had)
        return news

    def _titles(self, owner: str, had: ConversationPoll) -> dict[str, Any]:
        """A change to any conversation moves it to the top, so the latest few tell whether the list has changed."""
        store, wanted = self.state.store(owner), had.titles

        def listed(most: int, search: str = "") -> list[Title]:
            if store.lasts:
                return store.history.titles(owner, most, search)
            # Strangers have the same owner there.
            return [title for title in store.history.titles(owner) if title.id == had.conversation]

        state = (listed(TITLES), had.conversation, wanted.search, wanted.pages)
        if (version := hashlib.sha256(ascii(state).encode()).hexdigest()[:16]) == wanted.version:
            return {}
        most = wanted.pages * TITLES
        found = listed(most + 1, wanted.search)
        html = self.view["parts"].titles(found[:most], had.conversation, len(found) > most, wanted.search.strip())
        return {"titles": {"version": version, "html": html}}

    def _side_by_side(self, owner: str, job: AnswerJob) -> dict[str, Any]:
        """Gives who is writing and how fast, and the whole of any version that goes beside it."""
        macros, entry = self.view["conversation"], job.entry
        found: dict[str, Any] = {"by": macros.by(entry.model, job.tokens_per_second), "isFirst": not entry.beside}
        if other := self.chats.answers.find(owner, job.conversation, entry.beside):
            so_far = self._answer_so_far(other, ConversationPoll())
            text = Markup("".join([*so_far["blocks"], so_far["tail"], so_far["below"]]))
            return found | {"beside": macros.beside(other.entry, other.tokens_per_second, text)}
        history = self.state.store(owner).history
        updated = history.updated(owner, job.conversation)
        if self._stored_beside.get(job, (0.0, ""))[0] != updated:
            stored = history.load(owner, job.conversation)
            pair = stored.pair(entry) if stored else None
            html = [macros.stored_beside(one) for one in pair or () if one is not entry]
            self._stored_beside[job] = updated, "".join(html)
        return found | {"beside": self._stored_beside[job][1]}

    def _answer_so_far(self, job: AnswerJob, had: ConversationPoll) -> dict[str, Any]:
        """Gives only the reasoning and the blocks that the tab lacks, and the block that is still growing."""
        with self._lock:
            markdown = self._markdown.setdefault(job, IncrementalMarkdown())
            markdown.catch_up(job.pieces)
            blocks, tail = markdown.settled[had.settled :], markdown.tail
        has_begun, thoughts = job.pieces or job.thoughts, job.thoughts[had.thoughts :]
        below = [self.view.progress(job.progress)] if job.progress and not has_begun else []
        if job.unsaved:
            below.append(self.view.error(two_sentences(Text("This answer is not saved yet."), job.unsaved)))
        return {"id": job.entry.id, "thoughts": thoughts, "blocks": blocks, "tail": tail, "below": "".join(below)}
