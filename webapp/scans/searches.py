"""The searches that tabs are watching. A search is kept nowhere: its index is, so asking again is quick."""

import contextlib
import logging
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from models.conversation import Progress
from models.errors import UserError, unavailable
from models.notes import Text
from models.tasks.footage import Videos
from models.tasks.inputs import say_passed_over
from models.tasks.pace import TaskProgress
from models.tasks.search.results import SearchOptions
from models.tasks.search.searcher import Search
from models.utils.slots import CancelledError, Slots
from webapp.media import picker
from webapp.media.attachments import Attacher
from webapp.media.drafts import DraftFile
from webapp.state import AppState
from webapp.store.conversation import File, new_id

AT_ONCE, KEPT_FOR_EACH = 2, 4  # searches that run, and that one owner may have
UNWATCHED_SECONDS = 150  # a hidden tab's timers may fire only once a minute
log = logging.getLogger("shardchat")


class SearchJob:
    def __init__(self, owner: str, files: list[File], search: Search) -> None:
        self.id, self.owner, self.files, self.search = new_id(), owner, files, search
        self.progress: TaskProgress | None = TaskProgress(Text("Opening the files"))  # None once it has ended
        self.error: Text | None = None
        self.watched_at, self._closed = time.monotonic(), threading.Event()

    def run(self, slots: Slots) -> None:
        try:
            with slots.take(self._closed, self._wait, self.owner), contextlib.closing(self.search.events()) as events:
                for event in events:
                    self.progress = event if isinstance(event, TaskProgress) else self.progress
                    if self.is_abandoned:
                        break
        except CancelledError:
            pass
        except Exception as error:
            if not isinstance(error, UserError):
                log.exception("A search failed")
            self.error = unavailable(error).text
        self.progress = None

    def _wait(self, place: int) -> None:
        self.progress = TaskProgress(Progress("queue", place).text)

    @property
    def is_abandoned(self) -> bool:
        return time.monotonic() - self.watched_at > UNWATCHED_SECONDS

    def close(self) -> None:
        self._closed.set()
        self.search.cancel()


class Searches:
    def __init__(self, state: AppState) -> None:
        self._state, self._slots, self._lock = state, Slots(AT_ONCE), threading.Lock()
        self._jobs: dict[str, SearchJob] = {}

    def start(self, owner: str, chosen: Sequence[DraftFile], text: str, like: DraftFile | None) -> SearchJob:
        state, options = self._state, SearchOptions.parse({"text": text})
        if not text.strip() and not like:
            raise UserError("Say what to look for.")
        picker.check_count(len(chosen))
        passed_over: list[Path] = []
        groups = picker.videos(state.media, chosen, passed_over)
        if not (files := [file for group in groups for file in group]):
            raise UserError("There is no video to search in what was chosen.")
        videos = Videos([state.attachment_or_error(owner, "", file) for file in files], say_passed_over(passed_over))
        example = like.as_attachment(Attacher(state, owner).content(like)) if like else None
        sender = state.access.sender(owner, owner)
        job = SearchJob(owner, files, Search(state.manager, videos, options, example, state.generation(), True, sender))
        with self._lock:
            earlier = [one for one in self._jobs.values() if one.owner == owner][: 1 - KEPT_FOR_EACH]
            for one in [*earlier, *(one for one in self._jobs.values() if one.is_abandoned)]:
                self._jobs.pop(one.id, one).close()
            self._jobs[job.id] = job
        threading.Thread(target=job.run, args=(self._slots,), daemon=True).start()
        return job

    def watch(self, owner: str, search: str) -> SearchJob | None:
        if (job := self._jobs.get(search)) is None or job.owner != owner:
            return None
        job.watched_at = time.monotonic()
        return job

    def close(self) -> None:
        for job in list(self._jobs.values()):
            job.close()
