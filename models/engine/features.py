"""A view's features: the frames on their way to the vision tower, and what has come out of it."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..conversation import Sender
from ..families.base import Batch, Family
from ..media.loader import MediaLoader, Report
from ..media.source import View
from ..utils.slots import CancelledError
from .transfer import Pending

BATCHES_AHEAD = 2


@dataclass
class Features:
    """Kept on the host, so that a card's memory does not grow with the video, and any card can have made them."""

    pieces: list[Pending] = field(default_factory=list)  # each [tokens, width]
    sender: Sender = field(default_factory=Sender)  # of the latest request that used them
    overflowed: bool = False  # in float16, so that some were made again in float32

    @property
    def tokens(self) -> int:
        return sum(len(piece.tensor) for piece in self.pieces)

    @property
    def bytes(self) -> int:
        return sum(piece.tensor.nbytes for piece in self.pieces)

    def between(self, start: int, end: int) -> Iterator[Pending]:
        for piece in self.pieces:
            if start < len(piece.tensor) and end > 0:
                yield Pending(piece.tensor[max(start, 0) : end], piece.arrived)
            start, end = start - len(piece.tensor), end - len(piece.tensor)


class FrameReader:
    """Decodes and prepares views in a thread of its own, a little ahead of the cards."""

    def __init__(
        self,
        family: Family,
        loader: MediaLoader,
        views: list[View],
        tokens: int,
        wake: Callable[[], None],
        report: Report,
        is_background: bool,
    ) -> None:
        self._is_background = is_background
        self._batches: queue.Queue[Batch | Exception] = queue.Queue(BATCHES_AHEAD)
        self._closed, self._wake, self._report = threading.Event(), wake, report
        threading.Thread(target=self._fill, args=(family, loader, views, tokens), daemon=True).start()

    @property
    def ready(self) -> bool:
        return not self._batches.empty()

    def peek(self) -> Batch | Exception:
        """What comes next, which is an error if the file could not be read. It stays until `advance`."""
        batch: Batch | Exception = self._batches.queue[0]
        return batch

    def advance(self) -> None:
        self._batches.get_nowait()

    def close(self) -> None:
        self._closed.set()

    def _fill(self, family: Family, loader: MediaLoader, views: list[View], tokens: int) -> None:
        with contextlib.suppress(CancelledError):
            try:
                for view in views:
                    frames = loader.frames(view, self._closed, self._report, is_background=self._is_background)
                    with contextlib.closing(frames):
                        for batch in family.batches(view, frames, tokens):
                            self._offer(batch)
            except Exception as error:  # it belongs to the request, which finds it by `peek`
                self._offer(error)

    def _offer(self, item: Batch | Exception) -> None:
        while not self._closed.is_set():
            with contextlib.suppress(queue.Full):
                self._batches.put(item, timeout=0.1)
                return self._wake()
        raise CancelledError
