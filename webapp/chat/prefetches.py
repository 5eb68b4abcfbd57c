"""Has the model read what is in a message box while the question is being typed.

Each box has a key, which its tab changes when it sends. The tab keeps saying what the box holds, and the prefetch ends,
with all that it cached, when that changes, when the tab goes quiet, or when the answer that used it has ended.
"""

import contextlib
import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from models.conversation import Request
from models.errors import UserError
from models.serving.answer import Answer
from models.serving.manager import Manager
from models.settings import Generation
from models.speech.files import sidecars
from models.utils.cache import PROVISIONAL
from webapp.chat import questions
from webapp.media.attachments import Attacher
from webapp.media.drafts import Draft
from webapp.scans.scans import Scans
from webapp.store.conversation import Conversation, Entry, new_id

MOST_FOR_A_USER = 2  # boxes that are read ahead. A newer one takes the place of the oldest
MOST_REMEMBERED = 32  # of a user's boxes, so that one that has lost its place does not take another's back
QUIET_SECONDS = 150  # after which a tab counts as closed. A browser lets a hidden one speak once a minute
ANY_QUESTION = "What"
SHAPING_THE_PROMPT = {"system", "thinking", "reasoning_effort", "max_frames", "fps", "max_pixels", "sampling", "speech"}
CHARACTERS_FOR_A_TOKEN = 2  # on the low side
SHORT_SHARE = 16  # a question of less than the context over this leaves the frames as they were


@dataclass(frozen=True)
class Box:
    """All that decides the prompt up to the question."""

    stored: Conversation
    earlier: list[Entry]  # the messages that the question will follow
    draft: Draft
    generation: Generation
    manager: Manager  # of the conversation's model

    @property
    def signature(self) -> object:
        return (
            self.manager.model,
            [entry.id for entry in self.earlier],
            self.draft.model_dump(exclude={"text"}),
            self.generation.model_dump(include=SHAPING_THE_PROMPT),
        )


@dataclass(eq=False)
class Prefetch:
    owner: str
    signature: object = None
    loaded_at: float = 0.0  # tells one load of a model from the next
    scope: str = field(default_factory=lambda: PROVISIONAL + new_id())
    answer: Answer | None = None
    links: list[Path] = field(default_factory=list)  # to the files, whose uploads are deleted when they are sent
    heard_at: float = field(default_factory=time.monotonic)
    is_sent: bool = False
    is_ended: bool = False


class Prefetches:
    def __init__(self, scans: Scans) -> None:
        self._scans, self._state = scans, scans.state
        self._by_box: dict[tuple[str, str], Prefetch] = {}  # by owner and key, the oldest first
        self._lock = threading.Lock()

    def follow(self, owner: str, key: str, box: Box) -> Answer | None:
        """Starts, keeps or ends a box's prefetch, as its content asks. Gives the one that is in force."""
        manager = box.manager
        is_wanted = self._state.serving.prefetch == "auto" and bool(box.draft.files or box.draft.range)
        with self._lock:
            old = self._by_box.get((owner, key))
            if old and (old.is_sent or (old.signature, old.loaded_at) == (box.signature, manager.ready_at)):
                old.heard_at = time.monotonic()
                return None if old.is_sent or old.is_ended else old.answer
            self._by_box.pop((owner, key), None)
            new = Prefetch(owner, box.signature, manager.ready_at) if is_wanted and manager.backend else None
            displaced = self._add(key, new) if new else []
        for prefetch in filter(None, [old, *displaced]):
            self.end(prefetch)
        return self._start(new, box) if new else None

    def take(self, owner: str, key: str) -> Prefetch:
        """The prefetch of a box that is being sent. Whoever takes it has to `end` it."""
        with self._lock:
            prefetch = self._by_box.get((owner, key)) or Prefetch(owner, is_ended=True)
            prefetch.is_sent = True
            if key and (owner, key) not in self._by_box:  # the tab's word of this box may yet arrive
                self._add(key, prefetch)
        return prefetch

    def to_join(self, prefetch: Prefetch, box: Box) -> Answer | None:
        """The work that a question is to wait for. If it was for another prompt, it is stopped."""
        is_short = len(box.draft.text) < CHARACTERS_FOR_A_TOKEN * box.manager.context / SHORT_SHARE
        if prefetch.signature == box.signature and is_short:
            return prefetch.answer
        if prefetch.answer:
            prefetch.answer.cancel()
        return None

    def end(self, prefetch: Prefetch) -> None:
        """Stops it, and deletes whatever it cached that no question has taken over."""
        with self._lock:
            was_ended, prefetch.is_ended = prefetch.is_ended, True
        if prefetch.answer and not was_ended:
            prefetch.answer.cancel()
            self._state.models.forget({prefetch.scope})
        self._state.uploads.discard(prefetch.owner, prefetch.links)

    def expire(self, seconds: float = QUIET_SECONDS) -> None:
        """Ends those whose tabs have been quiet for so long."""
        with self._lock:
            quiet = [place for place, one in self._by_box.items() if time.monotonic() - one.heard_at >= seconds]
            gone = [self._by_box.pop(place) for place in quiet]
        for prefetch in gone:
            if not prefetch.is_sent:
                self.end(prefetch)

    def _add(self, key: str, new: Prefetch) -> list[Prefetch]:
        """Gives those of its owner that now have to end."""
        self._by_box[new.owner, key] = new
        own = {place: one for place, one in self._by_box.items() if one.owner == new.owner}
        forgotten = [self._by_box.pop(place) for place in list(own)[:-MOST_REMEMBERED]]
        live = [one for one in own.values() if not (one.is_sent or one.is_ended)]
        return [one for one in (*forgotten, *live[:-MOST_FOR_A_USER]) if not one.is_sent]

    def _start(self, prefetch: Prefetch, box: Box) -> Answer | None:
        with contextlib.suppress(UserError, OSError):  # the previews, or Send, say what is wrong with a file
            request = self._request(prefetch, box)
            with self._lock:
                if not (prefetch.is_sent or prefetch.is_ended):
                    prefetch.answer = box.manager.prefetch(request)
        if not prefetch.answer:
            self.end(prefetch)
        return prefetch.answer

    def _request(self, prefetch: Prefetch, box: Box) -> Request:
        """The request that Send would make, with any question."""
        stored, uploads = box.stored, self._state.uploads
        attacher = Attacher(self._state, prefetch.owner, stored.id)
        draft = box.draft.model_copy(update={"text": ANY_QUESTION})
        question = questions.from_draft(self._scans, stored, box.earlier, draft)
        paired = attacher.pair_subtitles(question.entry.files, question.subtitles)
        for source, file in zip(question.drafted, question.entry.files, strict=True):
            if not file.url:
                content = attacher.content(source)
                file.draft_path = uploads.offer(prefetch.owner, content, file.name)
                prefetch.links.append(file.draft_path)
                inherited = sidecars(content)[:1] if file.selection.has_range else []
                for words in [paired[file.sidecar]] if file.subtitles else inherited:
                    uploads.offer_beside(file.draft_path, ".srt", words)
        messages, _ = questions.messages(question.chooser, [])
        sender = replace(self._state.access.sender(prefetch.owner, stored.id), draft=prefetch.scope)
        return Request(messages, box.generation, sender=sender, pauses_at_question=True)
