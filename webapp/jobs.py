"""The page's background work: answers, scans and searches. Each job outlasts the request that began it."""

import contextlib
import logging
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from models.conversation import Progress
from models.errors import UserError, unavailable
from models.notes import Text
from models.tasks.pace import TaskProgress
from models.tasks.task import Task
from models.utils.slots import CancelledError, Slots
from webapp.state import AppState
from webapp.store.conversation import new_id
from webapp.store.history import GoneError

SAVE_AGAIN_SECONDS = 2  # between tries to store a result, while the database is locked or the disk is full
log = logging.getLogger("shardchat")


class Job(ABC):
    """A job works, and then finishes by storing what came of that. Tabs poll its attributes meanwhile."""

    def __init__(self, state: AppState, owner: str, conversation: str, job_id: str) -> None:
        """In a conversation, the job's id is that of the entry which it writes."""
        self.state = state
        self.owner = owner
        self.conversation = conversation
        self.id = job_id
        self.sender = state.access.sender(owner, job_id)
        self.asked_at = time.monotonic()
        self.place = 0  # in the queue of its kind, while it waits there
        self.progress: TaskProgress | None = None
        self.error: Text | None = None  # that ended its work
        self.unsaved: Text | None = None  # why its result is not stored yet
        self.abandoned_at = math.inf  # for a job that ends with its tab
        self.closed = threading.Event()
        self.ended = threading.Event()

    @abstractmethod
    def work(self) -> None:
        """Does the work. If it raises CancelledError, the job ends without finishing."""

    def finish(self) -> None:  # noqa: B027 - a search stores nothing
        """Stores the result, or the `error`."""

    def release(self) -> None:  # noqa: B027 - a search holds nothing
        """Frees what the job holds, however it has ended."""

    def close(self) -> None:
        """Ends the job early."""
        self.closed.set()

    @property
    def is_abandoned(self) -> bool:
        return time.monotonic() > self.abandoned_at

    def keep_trying(self, save: Callable[[], object]) -> None:
        """Saves again while the database is locked or the disk is full, until the job is closed."""
        while True:
            try:
                save()
                return
            except (GoneError, CancelledError):
                raise
            except Exception as error:
                if not self.unsaved:
                    log.warning("A result in conversation %s cannot be saved yet: %s", self.conversation, error)
                self.unsaved = unavailable(error).text
            if self.closed.wait(SAVE_AGAIN_SECONDS):
                raise CancelledError

    def run(self, slots: Slots | None) -> None:
        try:
            with contextlib.suppress(CancelledError):
                self._work_in_turn(slots)
                self.finish()
        except GoneError:  # whoever deleted the conversation could not know what has been written since
            self.state.models.forget({self.id})
            self.state.remove_derived(self.owner, self.conversation)
        finally:
            self.release()

    def _work_in_turn(self, slots: Slots | None) -> None:
        try:
            with slots.take(self.closed, self._show_place, self.owner) if slots else contextlib.nullcontext():
                self.place = 0
                self.work()
        except CancelledError:
            raise
        except Exception as error:
            if not isinstance(error, UserError):
                log.exception("A background job failed")
            self.error = unavailable(error).text

    def _show_place(self, place: int) -> None:
        self.place = place
        self.progress = TaskProgress(Progress("queue", place).text)


class TaskJob(Job):
    """Runs a scan or a search that is stored nowhere, and ends once nobody watches it."""

    def __init__(self, state: AppState, owner: str, task: Task[Any]) -> None:
        super().__init__(state, owner, "", new_id())
        self.task = task
        self.progress = TaskProgress(Text("Opening the files"))
        self.is_whole = False

    def work(self) -> None:
        with contextlib.closing(self.task.events()) as events:
            for event in events:
                if isinstance(event, TaskProgress):
                    self.progress = event
                if self.is_abandoned:
                    return
        self.is_whole = True

    def close(self) -> None:
        super().close()
        self.task.cancel()


J = TypeVar("J", bound=Job)


class Jobs(Generic[J]):
    """The jobs of one kind. Each is listed until it ends, or with `keeps_ended` until it is dropped."""

    def __init__(self, at_once: int | None = None, keeps_ended: bool = False) -> None:
        self.slots = Slots(at_once) if at_once else None
        self._keeps_ended = keeps_ended
        self._listed: dict[J, None] = {}  # the oldest first

    def start(self, job: J, slots: Slots | None = None) -> None:
        """With `slots`, the job takes its turn among those of another kind."""
        self._listed[job] = None
        threading.Thread(target=self._run, args=(job, slots or self.slots), daemon=True).start()

    def listed(self, conversation: str | None = None) -> list[J]:
        return [job for job in list(self._listed) if conversation in (None, job.conversation)]

    def find(self, asker: str, conversation: str, job_id: str | None = None) -> J | None:
        """Returns a job only to the user whose it is."""
        for job in reversed(self.listed(conversation)):
            if job_id in (None, job.id) and job.state.is_with(asker, job.owner, conversation):
                return job
        return None

    def drop(self, job: J) -> None:
        job.close()
        self._listed.pop(job, None)

    def close(self) -> None:
        for job in self.listed():
            job.close()

    def _run(self, job: J, slots: Slots | None) -> None:
        try:
            job.run(slots)
        finally:
            if not self._keeps_ended:
                self._listed.pop(job, None)
            job.ended.set()
