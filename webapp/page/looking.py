"""What a tab is told each time that it looks: only what has changed, so an idle look costs the same at any size."""

import hashlib
import threading
import weakref
from typing import Any

from pydantic import BaseModel, Field

from models.notes import Text, two_sentences
from webapp.chat.answer import AnswerJob
from webapp.chat.chats import Chats
from webapp.page import conversation_view, plan_view
from webapp.page.conversation_view import Prefix
from webapp.page.form import shown
from webapp.page.html import Templates
from webapp.page.markdown import IncrementalMarkdown

VISIBLE_SECONDS, HIDDEN_SECONDS = 10, 180  # within which a tab looks again; browsers slow a hidden tab's timers
TITLES = 50  # that are listed at first, and that Show more adds


class TitlesLook(BaseModel):
    version: str = ""
    search: str = Field(default="", max_length=1000)
    pages: int = Field(default=1, ge=1, le=10_000)  # of TITLES each


class Look(BaseModel):
    """What a tab has already."""

    conversation: str = ""
    updated: float = 0.0
    prefix: Prefix = Prefix()
    writing: str = ""
    settled: int = 0  # the blocks of that answer
    thoughts: int = 0  # the pieces of its reasoning
    titles: TitlesLook = TitlesLook()
    everything: bool = True  # or only the conversation
    hidden: bool = False


class Looking:
    def __init__(self, chats: Chats, view: Templates) -> None:
        self.chats, self.state, self.view = chats, chats.state, view
        self._markdown: weakref.WeakKeyDictionary[AnswerJob, IncrementalMarkdown] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def look(self, owner: str, had: Look) -> dict[str, Any]:
        history, manager, parts = self.state.store(owner).history, self.state.manager, self.view["parts"]
        job = self.chats.writing(owner, had.conversation)  # first, since an answer is stored before its job ends
        updated = history.updated(owner, had.conversation) if had.conversation else None
        seen: dict[str, Any] = {}
        if updated is None:
            stores = (self.state.saved, self.state.unsaved)
            is_private = had.conversation and any(one.history.holds(had.conversation) for one in stores)
            seen, job = {"conversation": "", "welcome": parts.welcome(is_private)}, None
        elif (updated, job.entry.id if job else "") != (had.updated, had.writing):
            if (stored := history.load(owner, had.conversation)) is None:
                return self.look(owner, had)
            if job and any(entry.id == job.entry.id for entry in stored.entries):
                job = None
            path = stored.path(job.entry.parent if job else None)
            seen = {"conversation": stored.id, "title": stored.title, "updated": stored.updated, "head": path[-1].id}
            seen |= conversation_view.changes(self.view, stored, path, bool(job), had.prefix)
            if path[-1].error and not (path[-1].text or path[-1].reasoning or path[-1].scan):
                seen["refusal"] = self.view.t(path[-1].error)
        if updated:
            self.chats.keep_open(owner, had.conversation, HIDDEN_SECONDS if had.hidden else VISIBLE_SECONDS)
        if job:
            seen["writing"] = self._answer_so_far(job, had if had.writing == job.entry.id else Look())
        if had.everything or "entries" in seen:
            seen["parts"] = {"status": parts.status(manager), "in-use": plan_view.in_use(self.view, manager)}
            seen["loaded"] = manager.ready_at if manager.backend else 0
            seen["defaults"] = {name: shown(name, value) for name, value in manager.settings.generation}
            seen |= self._titles(owner, had)
        return seen

    def _titles(self, owner: str, had: Look) -> dict[str, Any]:
        """A change to any conversation moves it to the top, so the latest few tell whether the list has changed."""
        store, wanted = self.state.store(owner), had.titles
        if not store.lasts:
            return {}
        state = (store.history.titles(owner, TITLES), had.conversation, wanted.search, wanted.pages)
        if (version := hashlib.sha256(ascii(state).encode()).hexdigest()[:16]) == wanted.version:
            return {}
        most = wanted.pages * TITLES
        found = store.history.titles(owner, most + 1, wanted.search)
        html = self.view["parts"].titles(found[:most], had.conversation, len(found) > most, wanted.search.strip())
        return {"titles": {"version": version, "html": html}}

    def _answer_so_far(self, job: AnswerJob, had: Look) -> dict[str, Any]:
        """Only the reasoning and the blocks that the tab lacks, and the block that is still growing."""
        with self._lock:
            markdown = self._markdown.setdefault(job, IncrementalMarkdown())
            markdown.catch_up(job.pieces)
            blocks, tail = markdown.settled[had.settled :], markdown.tail
        has_begun, thoughts = job.pieces or job.thoughts, job.thoughts[had.thoughts :]
        below = [self.view.progress(job.progress)] if job.progress and not has_begun else []
        if job.unsaved:
            below.append(self.view.error(two_sentences(Text("This answer is not saved yet."), job.unsaved)))
        return {"id": job.entry.id, "thoughts": thoughts, "blocks": blocks, "tail": tail, "below": "".join(below)}
