"""An answer that is being written. It belongs to its conversation, and goes on whether or not a tab is watching."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from models.conversation import Delta, Progress, Reply
from models.errors import UserError, unavailable
from models.notes import Note, Text, two_sentences
from models.serving.answer import Answer
from models.tasks.pace import StagePaces, TaskProgress
from webapp.media import previews
from webapp.state import AppState
from webapp.store.conversation import Entry
from webapp.store.history import SAVE_AGAIN_SECONDS, GoneError
from webapp.store.journal import Journal

log = logging.getLogger("shardchat")


class AnswerJob:
    def __init__(
        self,
        state: AppState,
        owner: str,
        conversation: str,
        folder: Path,
        entry: Entry,
        answer: Answer,
        files: list[str],
        notes: list[Text],
    ) -> None:
        """`files` has the id of each of the request's attachments. `notes` go before the reply's own."""
        self._files, self._notes = files, notes
        self.state, self.owner, self.conversation, self._answer = state, owner, conversation, answer
        self.entry = entry  # the answer, which is stored when it ends
        self._folder = folder
        self._journal = Journal(folder, self.entry)
        self.pieces: list[str] = []
        self.thoughts: list[str] = []  # the pieces of the reasoning
        self.progress: TaskProgress | None = None
        self._paces = StagePaces()
        self.unsaved = ""  # why it is finished but not stored yet
        self.abandoned_at = float("inf")  # for a conversation that ends with its tab
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self, on_end: Callable[[], object]) -> None:
        self._on_end = on_end
        self._thread.start()

    def stop(self) -> None:
        """The text so far is kept."""
        self._answer.cancel()

    def close(self, timeout: float) -> None:
        """Stops it and waits until it is stored. If the model is slow to stop, the text so far is stored."""
        self._closing.set()
        self.stop()
        self._answer.put(Reply(finish_reason="cancelled"))
        self._thread.join(timeout)

    def _run(self) -> None:
        is_stored = False
        try:
            self._listen()
            self._journal.record(self.entry)
            if not self._closing.is_set():
                self._add_strips()
            is_stored = self._save()
        finally:
            self._journal.close(is_stored)
            self._on_end()

    def _listen(self) -> None:
        retracted = 0  # the pieces that turned out to be reasoning, which tabs have been shown already
        try:
            for event in self._answer:
                if isinstance(event, Delta):
                    text = event.text.encode(errors="replace").decode()  # another server may split a character
                    if event.retracts:
                        retracted = len(self.pieces)
                    self._journal.add(text, event.is_reasoning)
                    (self.thoughts if event.is_reasoning else self.pieces).append(text)
                elif isinstance(event, Progress):
                    self.progress = self._paces.at(event)
                else:
                    self.entry.reply, self.entry.notes = (
                        replace(event, text="", notes=[*self._notes, *event.notes]),
                        [*self._notes, *map(Note.of, event.notes)],
                    )
                if time.monotonic() > self.abandoned_at:
                    self.stop()
        except UserError as error:
            self.entry.error = error.text
        self.entry.text, self.entry.reasoning = "".join(self.pieces[retracted:]), "".join(self.thoughts)

    def _add_strips(self) -> None:
        files = self._answer.request.attachments
        for shown in self.entry.reply.media if self.entry.reply else []:
            if shown.timestamps:
                with contextlib.suppress(Exception):  # the answer stands without it
                    home = self._folder / self._files[shown.index]
                    self.entry.strips.append(previews.strip(self.state.loader, files[shown.index], shown, home))

    def _save(self) -> bool:
        """While the database is locked or the disk is full, the answer stays on show and is tried again."""
        store = self.state.store(self.owner)
        while True:
            try:
                with store.history.change(None, self.conversation) as conversation:
                    conversation.add(self.entry)
                return True
            except GoneError:  # deleted meanwhile, perhaps while a strip was being made
                self.state.remove_derived(self.owner, self.conversation)
                return True
            except Exception as error:
                if not self.unsaved:
                    log.warning("An answer cannot be saved yet: %s", error)
                self.unsaved = two_sentences(Text("This answer is not saved yet."), unavailable(error).text)
            if self._closing.wait(SAVE_AGAIN_SECONDS):
                return False
