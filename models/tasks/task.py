"""What a scan and a search share: they open footage, run in a thread of their own, and tell of their progress."""

import contextlib
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from typing import Generic, Protocol, TypeVar

from ..conversation import Attachment, Progress, Sender
from ..errors import unavailable
from ..media.source import Media
from ..notes import Note
from ..output import OutputFile
from ..serving.manager import Manager
from ..settings import Generation
from ..utils.cache import UserCache
from ..utils.slots import CancelledError
from . import footage
from .asker import Asker
from .clips import ClipOptions
from .footage import RecordingPart, Videos
from .opening import Opener
from .options import FootageOptions
from .pace import StagePaces, TaskProgress

Event = TypeVar("Event")


class Found(Protocol):
    notes: list[Note]


class Task(ABC, Generic[Event]):
    """A task is run once, by `run` or by a loop over its events."""

    def __init__(
        self,
        manager: Manager,
        found: Found,
        videos: Videos,
        generation: Generation,
        shares_backend: bool,
        sender: Sender | None,
    ) -> None:
        """`found` is the result that the task fills in. Other threads may read it at any time."""
        self.manager = manager
        self.sender = sender or Sender()
        self._found = found
        self._videos = videos
        self._generation = generation
        self._shares_backend = shares_backend
        self._cancelled = threading.Event()
        self._events: queue.SimpleQueue[TaskProgress | Event | BaseException | None] = queue.SimpleQueue()
        self._cache = manager.cache.of(self.sender.user, self.sender.scope)
        self._index = manager.media.index(self._cache, self._cancelled, self._report)
        self._opener = Opener(manager.loader, self._cache, self._cancelled, videos.statuses)
        self._paces = StagePaces()
        self._file_notes: list[Note] = []
        self._lock = threading.Lock()

    @abstractmethod
    def _run(self) -> None: ...

    @abstractmethod
    def _clip_spans(self) -> list[tuple[float, float]]:
        """The stretches of the timeline that are worth a clip."""

    def _keep(self, event: Event, file: OutputFile | None) -> None:
        """Keeps what `file` will need of an event."""

    def cancel(self) -> None:
        """Any thread may cancel the task, whose loop then raises CancelledError."""
        self._cancelled.set()

    def __iter__(self) -> Iterator[TaskProgress | Event]:
        return self.events()

    def events(self) -> Generator[TaskProgress | Event, None, None]:
        """Runs the task. Closing the generator stops it."""
        thread = threading.Thread(target=self._work, daemon=True)
        thread.start()
        try:
            while (event := self._events.get()) is not None:
                if isinstance(event, BaseException):
                    raise unavailable(event) if isinstance(event, OSError) else event
                yield event
        finally:
            self.cancel()
            thread.join()

    def run(self, report: Callable[[TaskProgress], None], clips: ClipOptions, file: OutputFile | None) -> None:
        """Runs the task to its end, and writes its clips. The caller saves `file`, whose failure need lose nothing."""
        with contextlib.closing(self.events()) as events:
            for event in events:
                if isinstance(event, TaskProgress):
                    report(event)
                else:
                    self._keep(event, file)
        self._found.notes = [*self.manager.notes, *self._found.notes]
        self._note(*self._cache.notes)
        self._note(*clips.write(self.manager.loader, self._footage, self._clip_spans(), report))
        if file:
            self._note(*file.notes)

    def _work(self) -> None:
        try:
            self._run()
            self._events.put(None)
        except BaseException as error:
            self._events.put(error)

    def _open(self, options: FootageOptions) -> list[RecordingPart]:
        """Lays the footage out, and gives the parts that are wanted. They may lack the times of their frames."""
        videos = self._videos.cropped(options.crop)
        try:
            self._footage = footage.open_footage(videos, self._outline, options.camera, options.clock, self._events.put)
        finally:
            self._opener.catalogue.save()
        parts, range_notes = self._footage.parts(options.start, options.end)
        self._note(*self._footage.notes, *range_notes)
        return parts

    def _outline(self, index: int, file: Attachment) -> Media:
        if self._cancelled.is_set():
            raise CancelledError
        return self._opener.outline(index, file)

    def _asker_when_ready(self, answers: UserCache, outwaits_failure: bool = False) -> Asker:
        """Waits for the model, whose answers are to be remembered in `answers`."""
        backend = self.manager.wait_until_ready(self._cancelled, self._report, outwaits_failure)
        return Asker(self.manager, backend, self._cancelled, self._shares_backend, answers, self.sender)

    def _note(self, *notes: Note) -> None:
        with self._lock:
            self._found.notes = list(dict.fromkeys([*self._found.notes, *notes]))

    def _note_on_file(self, *notes: Note) -> None:
        self._file_notes += notes
        self._note(*footage.limited(self._file_notes))

    def _report(self, progress: Progress) -> None:
        """Passes on the progress of a step such as listening, with the time that is left."""
        self._events.put(self._paces.at(progress))
