"""A scan that is running. It belongs to its conversation, and goes on whether or not a tab is watching."""

import contextlib
import logging
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from models.conversation import Progress
from models.errors import UserError, unavailable
from models.notes import Text
from models.tasks.footage import Videos
from models.tasks.pace import TaskProgress
from models.tasks.scan.runner import WindowResult
from models.tasks.scan.scanner import Scan
from models.tasks.scan.timeline import Timeline, Window
from models.utils.cache import Cache
from models.utils.slots import CancelledError, Slots
from webapp.scans.store import ScanStore, Snapshot
from webapp.state import AppState
from webapp.store.conversation import StoredScan, new_id
from webapp.store.history import SAVE_AGAIN_SECONDS, GoneError

CHECKPOINT_SECONDS = 5
log = logging.getLogger("shardchat")


class ScanJob:
    def __init__(
        self, state: AppState, owner: str, conversation: str, entry: str, asked: StoredScan, is_resumed: bool
    ) -> None:
        """One that `is_resumed` as the server starts has nobody watching, so it waits for a model if there is none."""
        self._is_resumed = is_resumed
        self.state, self.owner, self.conversation, self.entry, self._asked = state, owner, conversation, entry, asked
        self._sender = state.access.sender(owner, entry)
        self.progress = TaskProgress(Text("Preparing the scan"))
        self._store = ScanStore(state.folder_of(owner, conversation), entry)
        self._answers = Cache(self._store.answers)  # in the conversation's folder, and so in its backups
        self._earlier = self._store.load()  # what a run before this one had found
        self._revision = new_id()
        self._scan: Scan | None = None
        self._windows: list[Window] = []  # those whose thumbnails are stored, in the order in which they came
        self._closed = threading.Event()
        self._lock = threading.Lock()  # held for each write, so that nothing is written once it is closed

    def start(self, slots: Slots, on_end: Callable[[], object]) -> None:
        threading.Thread(target=self._run, args=(slots, on_end), daemon=True).start()

    def snapshot(self) -> Snapshot:
        """A resumed scan shows what it had before, until it has caught up with that."""
        if self._scan is None or len(self._windows) < len(self._earlier.timeline.windows):
            return self._earlier
        return Snapshot(self._revision, replace(self._scan.timeline, windows=self._windows[:]))

    def close(self) -> None:
        """Stops it, and stores what it has found. The state in the conversation is left as it is."""
        with self._lock:
            if self._closed.is_set():
                return
            self._closed.set()
            self._answers.close()
            if self._scan:
                self._scan.cancel()
            with contextlib.suppress(OSError):  # the last checkpoint stands
                self._store.save(self.snapshot().in_order())

    def _write(self, write: Callable[..., object], *arguments: object) -> None:
        with self._lock:
            if self._closed.is_set():
                raise CancelledError
            write(*arguments)

    def _run(self, slots: Slots, on_end: Callable[[], object]) -> None:
        try:
            with contextlib.suppress(CancelledError):
                self._record(error := self._outcome(slots))
                if not error:  # it will not be resumed
                    shutil.rmtree(self._store.answers, ignore_errors=True)
        except GoneError:  # `users remove --purge` has deleted it, and cannot know what was written since
            self.state.manager.forget({self.entry})
            self.state.remove_derived(self.owner, self.conversation)
        finally:
            self._answers.close()
            on_end()

    def _outcome(self, slots: Slots) -> Text | None:
        """Runs the scan, and returns the error that ended it, if one did."""
        try:
            with slots.take(self._closed, self._note_place):
                self._watch()
        except CancelledError:
            raise
        except Exception as error:
            if not isinstance(error, UserError):
                log.exception("A scan failed")
            with contextlib.suppress(OSError):
                self._write(self._store.save, self.snapshot().in_order())
            return unavailable(error).text
        return self._scan.unfinished if self._scan else None

    def _note_place(self, place: int) -> None:
        self.progress = TaskProgress(Progress("queue", place).text)

    def _watch(self) -> None:
        asked = self._asked
        owner = self.state.owner_now(self.owner, self.conversation)
        files = [self.state.attachment_or_error(owner, self.conversation, file) for file in asked.files]
        scan = self._scan = Scan(
            self.state.manager,
            Videos(files, list(asked.notes)),
            asked.options,
            asked.asked_generation,
            shares_backend=True,
            answers=self._answers.of(""),
            sender=self._sender,
        )
        scan.waits_for_model = self._is_resumed
        if self._closed.is_set():  # too early for `close` to have cancelled it
            raise CancelledError
        saved_at, saved = time.monotonic(), 0
        for event in scan:
            if isinstance(event, WindowResult):
                self._write(self._store.keep_thumbnail, event.window, event.thumbnail)
                self._windows.append(event.window)
            else:
                self.progress = event
            if len(self._windows) > saved and time.monotonic() - saved_at > CHECKPOINT_SECONDS:
                self._write(self._store.save, self.snapshot().in_order())
                saved_at, saved = time.monotonic(), len(self._windows)
        self._earlier = Snapshot("", Timeline())
        self._write(self._store.save, scan.timeline)

    def _record(self, error: Text | None) -> None:
        """While the database is locked or the disk is full, it is tried again."""

        def change() -> None:
            with self.state.store(self.owner).history.change(None, self.conversation) as stored:
                for entry in stored.entries:
                    if entry.id == self.entry and entry.scan:
                        entry.scan.state, entry.error = "failed" if error else "finished", error
                        entry.text = self._store.load().timeline.summary

        while True:
            try:
                return self._write(change)
            except GoneError:
                raise
            except (UserError, OSError) as problem:
                self.progress = TaskProgress(unavailable(problem).text)
            self._closed.wait(SAVE_AGAIN_SECONDS)
