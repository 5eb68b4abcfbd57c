"""The prefetches that are under way, and when their work in this process has to pause.

A prefetch goes the way of any request, through the speech, the change pass and the backend, so the request that follows
it finds all of that in the caches. The engine makes its own part give way.
"""

from collections.abc import Callable

from ..backends.base import Backend
from ..conversation import Progress
from .answer import Answer

POLL_SECONDS = 0.02
ON_THE_MODEL = {"encode", "prompt", None}  # the stages of a request. It has none while its text is coming
PAUSING = {"listen", "change", "index"}  # these run in a thread of the request's own, and keep cores busy
MAY_NEED_A_SLOT = PAUSING | {"queue", "whisper", "index_model"}


class Prefetches:
    def __init__(self, others: Callable[[], list[Answer]]) -> None:
        """`others` gives the requests that are running or waiting."""
        self.running: set[Answer] = set()
        self._others = others
        self._promoted: set[Answer] = set()

    def remove(self, prefetch: Answer) -> None:
        self.running.discard(prefetch)
        self._promoted.discard(prefetch)

    def cancel_all(self) -> None:
        for prefetch in list(self.running):
            prefetch.cancel()

    def join(self, question: Answer, prefetch: Answer, backend: Backend | None) -> None:
        """Has the prefetch run as a request does, and waits for its end. Its progress is shown as the question's."""
        if prefetch not in self.running or not backend:
            return
        self._promoted.add(prefetch)
        backend.promote(prefetch.request.sender.draft)
        shown = None
        while not prefetch.ended.wait(POLL_SECONDS) and not question.ended.is_set():
            if (progress := prefetch.progress) != shown and progress.stage != "queue":
                question.put(shown := progress)
        self._promoted.discard(prefetch)

    def give_way(self, prefetch: Answer) -> None:
        """Waits while the model works for someone, unless a request might be waiting for what the prefetch holds."""
        is_paused = False
        while not prefetch.ended.is_set() and prefetch not in self._promoted:
            stages = {one.stage for one in self._others()}
            if not stages & ON_THE_MODEL or stages & MAY_NEED_A_SLOT:
                return
            if not is_paused:
                prefetch.put(Progress("queue", 1))
                is_paused = True
            prefetch.ended.wait(POLL_SECONDS)

    def reporter(self, prefetch: Answer) -> Callable[[Progress], None]:
        """Gives the function by which a pass over a file reports its progress. It gives way each time."""

        def report(progress: Progress) -> None:
            if progress.stage in PAUSING:
                self.give_way(prefetch)
            prefetch.put(progress)

        return report
