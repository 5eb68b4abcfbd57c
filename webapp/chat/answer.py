"""An answer that is being written. It belongs to its conversation, and goes on whether or not a tab is watching."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from models.conversation import Delta, Progress
from models.notes import Note
from models.results import Reply
from models.serving.answer import Answer
from models.tasks.pace import StagePaces
from webapp.jobs import Job
from webapp.media import previews
from webapp.state import AppState
from webapp.store.conversation import Entry
from webapp.store.journal import Journal

CLOSING_SECONDS = 5


class AnswerJob(Job):
    def __init__(
        self,
        state: AppState,
        owner: str,
        conversation: str,
        folder: Path,
        entry: Entry,
        answer: Answer,
        files: list[str],
        notes: list[Note],
        afterwards: Callable[[], object],
    ) -> None:
        """`files` has the id of each of the request's attachments. `notes` go before the reply's own."""
        super().__init__(state, owner, conversation, entry.id)
        self.entry = entry  # which is stored when the answer ends
        self.pieces: list[str] = []
        self.thoughts: list[str] = []  # the pieces of the reasoning
        self.is_compared = False  # whether the conversation goes on from the version beside it
        self._first_text_at = 0.0
        self._folder = folder
        self._answer = answer
        self._files = files
        self._notes = notes
        self._afterwards = afterwards
        self._journal = Journal(folder, entry)
        self._retracted = 0  # the pieces that turned out to be reasoning, which tabs have been shown already
        self._is_stored = False

    @property
    def tokens_per_second(self) -> float:
        """The speed so far."""
        later_tokens = self._answer.spent.completion_tokens - 1
        return later_tokens / (time.monotonic() - self._first_text_at) if self._first_text_at else 0

    def stop(self) -> None:
        """Stops the model, and keeps the text so far."""
        self._answer.cancel()

    def close(self) -> None:
        """Stops the answer and waits until it is stored. If the model is slow to stop, the text so far is stored."""
        super().close()
        self.stop()
        self._answer.put(Reply(finish_reason="cancelled"))
        self.ended.wait(CLOSING_SECONDS)

    def work(self) -> None:
        paces = StagePaces()
        for event in self._answer:
            if isinstance(event, Delta):
                self._add(event)
            elif isinstance(event, Progress):
                self.progress = paces.at(event)
            else:
                self.entry.reply = event.model_copy(update={"text": "", "notes": [*self._notes, *event.notes]})
                self.entry.notes = [*self._notes, *event.notes]
            if self.is_abandoned:
                self.stop()

    def _add(self, delta: Delta) -> None:
        text = delta.text.encode(errors="replace").decode()  # another server may split a character
        self._first_text_at = self._first_text_at or time.monotonic()
        if delta.retracts:
            self._retracted = len(self.pieces)
        self._journal.add(text, delta.is_reasoning)
        (self.thoughts if delta.is_reasoning else self.pieces).append(text)

    def finish(self) -> None:
        self.entry.text = "".join(self.pieces[self._retracted :])
        self.entry.reasoning = "".join(self.thoughts)
        self.entry.error = self.error
        self._journal.record(self.entry)
        if not self.closed.is_set():
            self._add_strips()
        self.keep_trying(self._store)

    def _add_strips(self) -> None:
        files = self._answer.request.attachments
        for shown in self.entry.reply.media if self.entry.reply else []:
            if shown.timestamps:
                with contextlib.suppress(Exception):  # the answer stands without it
                    home = self._folder / self._files[shown.index]
                    self.entry.strips.append(previews.strip(self.state.loader, files[shown.index], shown, home))

    def _store(self) -> None:
        with self.state.store(self.owner).history.change(None, self.conversation) as conversation:
            conversation.add(self.entry)
            if self.is_compared and (pair := conversation.pair(self.entry)):
                conversation.show(pair[0].id)
        self._is_stored = True

    def release(self) -> None:
        self._journal.close(self._is_stored)
        self._afterwards()
