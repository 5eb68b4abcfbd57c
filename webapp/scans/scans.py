"""The scans of all conversations: starts, stops and resumes them, and gives what each has found."""

import logging
import threading
from collections.abc import Container

from models.errors import UserError
from models.utils.slots import Slots
from webapp.scans.job import ScanJob
from webapp.scans.store import ScanStore, Snapshot
from webapp.state import AppState
from webapp.store.conversation import Conversation, Entry, StoredScan, stale

AT_ONCE = 2  # the others wait, so that scans leave room in the backend's queue for questions
log = logging.getLogger("shardchat")


class Scans:
    def __init__(self, state: AppState) -> None:
        self.state = state
        self._running: dict[tuple[str, str], ScanJob] = {}  # by conversation and entry
        self._slots = Slots(AT_ONCE)
        self._lock = threading.RLock()  # makes a change of the stored state and of `_running` one step

    def running(self, owner: str, conversation: str, entry: str) -> ScanJob | None:
        job = self._running.get((conversation, entry))
        return job if job and self.state.is_with(owner, job.owner, conversation) else None

    def any_in(self, conversation: str) -> bool:
        return any(key[0] == conversation for key in list(self._running))

    def store(self, owner: str, conversation: str, entry: str) -> ScanStore:
        return ScanStore(self.state.folder_of(owner, conversation), entry)

    def snapshot(self, owner: str, conversation: str, entry: str) -> Snapshot:
        job = self.running(owner, conversation, entry)
        return job.snapshot() if job else self.store(owner, conversation, entry).load()

    def start(self, owner: str, conversation: str, entry: str, asked: StoredScan, is_resumed: bool = False) -> None:
        key = (conversation, entry)

        def forget() -> None:
            with self._lock:
                if self._running.get(key) is job:
                    del self._running[key]

        with self._lock:
            job = self._running[key] = ScanJob(self.state, owner, *key, asked, is_resumed)
            job.start(self._slots, forget)

    def stop(self, owner: str, conversation: str, entry: str) -> None:
        with self._lock:
            with self.state.store(owner).history.change(owner, conversation) as stored:
                if (asked := scan_in(stored.entry(entry))).state == "running":
                    asked.state = "stopped"
            self.end(conversation, {entry})

    def resume(self, owner: str, conversation: str, entry: str) -> None:
        with self._lock:
            with self.state.store(owner).history.change(owner, conversation) as stored:
                found = stored.entry(entry)
                if (asked := scan_in(found)).state not in ("stopped", "failed"):
                    return
                asked.state, found.error = "running", None
            self.start(owner, conversation, entry, asked)

    def resume_interrupted(self) -> None:
        """Starts the scans that were running when the server last ended."""
        history = self.state.saved.history
        for owner, conversation in history.with_running_scans():
            try:
                with self._lock:
                    stored = history.load(owner, conversation) or Conversation(owner=owner)
                    for entry in stored.entries:
                        if entry.scan and entry.scan.state == "running":
                            self.start(owner, conversation, entry.id, entry.scan, is_resumed=True)
            except (UserError, ValueError, OSError) as error:  # one damaged conversation must not stop the server
                log.warning("A scan in conversation %s cannot be resumed: %s", conversation, error)

    def end(self, conversation: str, entries: Container[str] | None = None) -> None:
        """Ends some of a conversation's scans, or all. Once it returns, they write nothing more."""
        with self._lock:
            for key in list(self._running):
                if key[0] == conversation and (entries is None or key[1] in entries):
                    self._running[key].close()
                    del self._running[key]

    def close(self) -> None:
        """Their stored state stays "running", so the next start resumes them."""
        for job in list(self._running.values()):
            job.close()


def scan_in(entry: Entry) -> StoredScan:
    if entry.scan is None:
        raise stale()
    return entry.scan
