"""The scans of all conversations. Each goes on whether or not a tab is watching, and resumes after a restart."""

import contextlib
import logging
import shutil
import threading
import time
from collections.abc import Callable, Container

from models.errors import UserError
from models.notes import Text
from models.tasks.footage import Videos
from models.tasks.pace import TaskProgress
from models.tasks.scan.scanner import Scan
from models.tasks.scan.timeline import Match, Timeline, Window, WindowResult
from models.utils.cache import Cache
from models.utils.slots import CancelledError
from webapp.jobs import Job, Jobs
from webapp.scans.store import ScanStore, Snapshot
from webapp.state import AppState
from webapp.store.conversation import Conversation, Entry, StoredScan, new_id, stale

AT_ONCE = 2  # the others wait, so that scans leave room in the backend's queue for questions
CHECKPOINT_SECONDS = 5
log = logging.getLogger("shardchat")


class ScanJob(Job):
    def __init__(
        self, state: AppState, owner: str, conversation: str, entry: str, asked: StoredScan, is_resumed: bool
    ) -> None:
        """A scan that `is_resumed` as the server starts has nobody watching, so it waits for a model to load."""
        super().__init__(state, owner, conversation, entry)
        self.progress = TaskProgress(Text("Preparing the scan"))
        self._asked = asked
        self._is_resumed = is_resumed
        self._sender = state.access.sender(owner, entry)
        self._store = ScanStore(state.folder_of(owner, conversation), entry)
        self._answers = Cache(self._store.answers)  # in the conversation's folder, and so in its backups
        self._earlier = self._store.load()  # what a run before this one had found
        self._revision = new_id()
        self._scan: Scan | None = None
        self._windows: list[Window] = []  # those whose thumbnails are stored, in the order in which they came
        self._matches: list[Match] = []  # whose thumbnails are stored too
        self._lock = threading.Lock()  # held for each write, so that nothing is written once it is closed

    def snapshot(self) -> Snapshot:
        """A resumed scan shows what it had before, until it has caught up with that."""
        if self._scan is None or len(self._windows) < len(self._earlier.timeline.windows):
            return self._earlier
        shown = {"windows": self._windows[:], "matches": self._matches}
        return Snapshot(self._revision, self._scan.timeline.model_copy(update=shown))

    def work(self) -> None:
        asked = self._asked
        owner = self.state.owner_now(self.owner, self.conversation)
        files = [self.state.attachment_or_error(owner, self.conversation, file) for file in asked.files]
        scan = self._scan = Scan(
            self.state.models.get(asked.model).manager,
            Videos(files, list(asked.notes)),
            asked.options,
            asked.asked_generation,
            shares_backend=True,
            answers=self._answers.of(""),
            sender=self._sender,
        )
        scan.waits_for_model = self._is_resumed
        if self.closed.is_set():  # too early for `close` to have cancelled it
            raise CancelledError
        saved_at = time.monotonic()
        saved = 0
        for event in scan:
            if isinstance(event, WindowResult):
                self._write(self._store.keep_thumbnail, event.window, event.thumbnail)
                self._show_matches(scan)
                self._windows.append(event.window)
            else:
                self.progress = event
            if len(self._windows) > saved and time.monotonic() - saved_at > CHECKPOINT_SECONDS:
                self._write(self._store.save, self.snapshot().in_order())
                saved_at = time.monotonic()
                saved = len(self._windows)
        self._show_matches(scan)
        self._earlier = Snapshot("", Timeline())
        self._write(self._store.save, scan.timeline)

    def _show_matches(self, scan: Scan) -> None:
        matches = scan.timeline.matches
        if matches is self._matches:
            return
        pictured = {(match.best, match.file) for match in self._matches}
        for match in matches:
            if (match.best, match.file) not in pictured:
                self._write(self._store.keep_thumbnail, match, scan.thumbnail(match))
        self._matches = matches

    def finish(self) -> None:
        if self.error:
            with contextlib.suppress(OSError):
                self._write(self._store.save, self.snapshot().in_order())
        elif self._scan:
            self.error = self._scan.unfinished
        self.keep_trying(lambda: self._write(self._record_state))
        if not self.error:  # it will not be resumed
            shutil.rmtree(self._store.answers, ignore_errors=True)

    def _record_state(self) -> None:
        with self.state.store(self.owner).history.change(None, self.conversation) as stored:
            for entry in stored.entries:
                if entry.id == self.id and entry.scan:
                    entry.scan.state = "failed" if self.error else "finished"
                    entry.error = self.error
                    entry.text = self._store.load().timeline.summary

    def release(self) -> None:
        self._answers.close()

    def close(self) -> None:
        """Stops the scan, and stores what it has found. Its state in the conversation is left as it is."""
        with self._lock:
            if self.closed.is_set():
                return
            super().close()
            self._answers.close()
            if self._scan:
                self._scan.cancel()
            with contextlib.suppress(OSError):  # the last checkpoint stands
                self._store.save(self.snapshot().in_order())

    def _write(self, write: Callable[..., object], *arguments: object) -> None:
        with self._lock:
            if self.closed.is_set():
                raise CancelledError
            write(*arguments)


class Scans(Jobs[ScanJob]):
    """After `close`, the scans' stored state is still "running", so the next start resumes them."""

    def __init__(self, state: AppState) -> None:
        super().__init__(AT_ONCE)
        self.state = state
        self._lock = threading.RLock()  # makes a change of the stored state and of the running scans one step

    def store(self, owner: str, conversation: str, entry: str) -> ScanStore:
        return ScanStore(self.state.folder_of(owner, conversation), entry)

    def snapshot(self, owner: str, conversation: str, entry: str) -> Snapshot:
        job = self.find(owner, conversation, entry)
        return job.snapshot() if job else self.store(owner, conversation, entry).load()

    def begin(self, owner: str, conversation: str, entry: str, asked: StoredScan, is_resumed: bool = False) -> None:
        with self._lock:
            self.start(ScanJob(self.state, owner, conversation, entry, asked, is_resumed))

    def stop(self, owner: str, conversation: str, entry: str) -> None:
        with self._lock:
            with self.state.store(owner).history.change(owner, conversation) as stored:
                asked = scan_in(stored.entry(entry))
                if asked.state == "running":
                    asked.state = "stopped"
            self.end(conversation, {entry})

    def resume(self, owner: str, conversation: str, entry: str) -> None:
        with self._lock:
            with self.state.store(owner).history.change(owner, conversation) as stored:
                found = stored.entry(entry)
                asked = scan_in(found)
                if asked.state not in ("stopped", "failed"):
                    return
                asked.state = "running"
                found.error = None
            self.begin(owner, conversation, entry, asked)

    def resume_interrupted(self) -> None:
        """Starts the scans that were running when the server last ended."""
        history = self.state.saved.history
        for owner, conversation in history.with_running_scans():
            try:
                with self._lock:
                    stored = history.load(owner, conversation) or Conversation(owner=owner)
                    for entry in stored.entries:
                        if entry.scan and entry.scan.state == "running":
                            self.begin(owner, conversation, entry.id, entry.scan, is_resumed=True)
            except (UserError, ValueError, OSError) as error:  # one damaged conversation must not stop the server
                log.warning("A scan in conversation %s cannot be resumed: %s", conversation, error)

    def end(self, conversation: str, entries: Container[str] | None = None) -> None:
        """Ends some of a conversation's scans, or all. Once it returns, they write nothing more."""
        with self._lock:
            for job in self.listed(conversation):
                if entries is None or job.id in entries:
                    self.drop(job)


def scan_in(entry: Entry) -> StoredScan:
    if entry.scan is None:
        raise stale()
    return entry.scan
