"""Finds where in a file a request's frames or pages are best spent, once a backend says that not enough of them fit.

Only the backend knows how much its model can be shown. So a request goes to it first, and comes back once if need be.
"""

import logging
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from ..backends.base import Sink
from ..conversation import Event, Progress, Reply, Request, Submit
from ..errors import InterestWantedError, UserError, unavailable
from ..media.loader import CORES, MediaLoader, Report
from ..utils.slots import CancelledError, Slots

if TYPE_CHECKING:
    from ..index.index import Index

log = logging.getLogger("shardchat")


class InterestFinder:
    def __init__(self, loader: MediaLoader, index_for: Callable[[Request, threading.Event, Report], "Index"]) -> None:
        self._loader, self._index_for = loader, index_for
        self._passes, self._lock = Slots(CORES), threading.Lock()
        self._by_file: weakref.WeakValueDictionary[object, Slots] = weakref.WeakValueDictionary()

    def around(self, submit: Submit) -> Submit:
        return lambda request, sink: Round(self, submit, request, sink).begin()

    def find(
        self, request: Request, wanted: tuple[int, ...], cancelled: threading.Event, sink: Sink
    ) -> tuple[Request | None, list[str]]:
        """The request with an interest for each attachment whose number is `wanted`, and the notes on that.

        A prefetch ends here, and gives None, if its question will choose the frames or the pages.
        """
        from ..index.interest import InterestSearch, Timekeeper  # late, since it imports numpy

        files, notes = request.attachments, list[str]()
        index = self._index_for(request, cancelled, Timekeeper(sink, self._loader.settings.time_limit).report)
        asked = [one.text.strip() for one in reversed(request.messages) if one.role == "user"]
        search = InterestSearch(index, [*filter(None, asked)], request.generation.sampling == "question", notes)

        def waiting(place: int) -> None:
            sink(Progress("queue", place))

        needs_question = False
        for number in wanted:
            media = self._loader.open(number, files[number], cancelled, sink, request.cache_owner)
            with self._lock:  # many questions about one file wait for the first, whose work then serves them
                alone = self._by_file.setdefault((index.cache.user, media.pixels_key), Slots(1))
            with alone.take(cancelled, waiting):
                if search.is_quick(media):
                    interest = search.in_file(media)
                else:
                    with self._passes.take(cancelled, waiting, index.cache.user):
                        interest = search.in_file(media)
            files[number] = replace(files[number], interest=interest)
            needs_question |= search.goes_by_question(media)
        if needs_question and request.is_prefetch:
            return None, notes
        pending = iter(files)
        return replace(request, messages=tuple(one.with_attachments(pending) for one in request.messages)), notes


class Round:
    """One request's way to the backend, and if need be through the finder and to the backend again."""

    def __init__(self, finder: InterestFinder, submit: Submit, request: Request, sink: Sink) -> None:
        self._finder, self._submit, self._request, self._sink = finder, submit, request, sink
        self._cancelled, self._lock = threading.Event(), threading.RLock()
        self._stop: Callable[[], None] = lambda: None
        self._notes: list[str] = []

    def begin(self) -> Callable[[], None]:
        with self._lock:
            self._stop = self._submit(replace(self._request, offers_interest=True), self._receive)
        return self._cancel

    def _cancel(self) -> None:
        with self._lock:
            self._cancelled.set()
            stop = self._stop
        stop()

    def _receive(self, event: Event) -> None:
        if isinstance(event, InterestWantedError):
            threading.Thread(target=self._go_round, args=(event.numbers,), daemon=True).start()
            return
        if isinstance(event, Reply):
            event.notes = [*event.notes, *(note for note in self._notes if note not in event.notes)]
        self._sink(event)

    def _go_round(self, wanted: tuple[int, ...]) -> None:
        try:
            request, self._notes = self._finder.find(self._request, wanted, self._cancelled, self._sink)
            if request is None:
                self._sink(Reply())
                return
            stop = self._submit(replace(request, offers_interest=False), self._receive)
            with self._lock:
                self._stop = stop
            if self._cancelled.is_set():
                stop()
        except CancelledError:
            self._sink(Reply(finish_reason="cancelled"))
        except Exception as error:
            if not isinstance(error, UserError):
                log.exception("A file could not be searched for a request")
            self._sink(unavailable(error))
