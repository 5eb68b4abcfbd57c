"""All that this process reads from users' files: what they hold, their words, their scores and their index."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from ..conversation import Attachment, Progress, Request, Transcript
from ..errors import UserError, unavailable
from ..index.embedder import Embedder
from ..media.kinds import by_content
from ..media.loader import CORES, MediaLoader, Report
from ..media.source import Media
from ..notes import Note
from ..settings import Settings
from ..speech.transcriber import Transcriber
from ..utils.cache import Cache, UserCache
from ..utils.slots import KeyedLock, Slots

if TYPE_CHECKING:
    from ..index.index import Index

log = logging.getLogger("shardchat")


class MediaService:
    def __init__(self, settings: Settings, cache: Cache) -> None:
        self.loader, self.cache = MediaLoader(settings), cache
        self._transcriber, self.embedder = Transcriber(self.loader), Embedder()
        self._passes = Slots(CORES)  # each of which decodes a whole file
        self._scoring = KeyedLock()  # so that many questions about one file wait for the first, whose work serves them

    def index(self, cache: UserCache, cancelled: threading.Event, report: Report) -> "Index":
        from ..index.index import Index  # late, since it imports numpy

        return Index(self.embedder, self.loader, cache, cancelled, report)

    def _cache_for(self, request: Request) -> UserCache:
        sender = request.sender
        return self.cache.of(request.cache_owner, sender.draft or sender.scope or sender.user)

    def transcribe(
        self, video: Attachment, speech: str, cache: UserCache, cancelled: threading.Event, report: Report
    ) -> Transcript:
        """Finds the words in a video's time range, however long that takes, unless `cancelled` is set."""
        return self._transcriber.transcribe(video, speech, cache, False, cancelled, report)

    @staticmethod
    def has_files(request: Request) -> bool:
        return any(not file.frames for file in request.attachments)

    def prepare(self, request: Request, cancelled: threading.Event, report: Report) -> Request:
        """Gives the request with its files probed, with their words, and with the notes on where those came from.

        Someone is waiting, so `auto` listens only where that is quick.
        """
        cache = self._cache_for(request)
        notes: list[Note] = []

        def prepared(file: Attachment) -> list[Attachment]:
            file = self._probe(file, cancelled, report, request.cache_owner)
            if request.transcribed:
                return [file]
            transcript = self._transcriber.transcribe(file, request.generation.speech, cache, True, cancelled, report)
            notes.extend(transcript.notes)
            return [replace(file, cues=tuple(transcript.cues))]

        with _as_user_errors(cancelled):
            messages = tuple(message.convert(prepared) for message in request.messages)
        return replace(request, messages=messages, notes=(*request.notes, *notes))

    def _probe(self, file: Attachment, cancelled: threading.Event, report: Report, user: str) -> Attachment:
        """Leaves a picture that is new here to the backend, so that it needs no decoder in this process."""
        if file.frames or file.selection.omitted:
            return file
        try:
            if by_content(file.path) == "image" and not self.loader.has_probed(file):
                return file
            return self.loader.probe(file, cancelled, report, user)
        except UserError:
            if file.is_optional:
                return file
            raise

    def score(
        self, request: Request, files: dict[int, Attachment], cancelled: threading.Event, report: Report
    ) -> tuple[list[Media], list[Note]]:
        """Gives some of a request's files, by their indices, opened with their scores, and the notes on those."""
        from ..index.scoring import FileScorer, PassTimer  # late, since it imports numpy

        def waiting(place: int) -> None:
            report(Progress("queue", place))

        user = request.cache_owner
        timer = PassTimer(report, self.loader.settings.time_limit)
        scorer = FileScorer(self.index(self._cache_for(request), cancelled, timer.report), request)
        scored = []
        with _as_user_errors(cancelled):
            for index, file in files.items():
                media = self.loader.open(index, file, cancelled, report, user)
                with self._scoring.take((user, media.pixels_key), cancelled, waiting):
                    slots = Slots(1) if scorer.is_quick(media) else self._passes
                    with slots.take(cancelled, waiting, user):
                        scores = scorer.score(media)
                scored.append(
                    self.loader.open(index, replace(media.attachment, scores=scores), cancelled, report, user)
                )
        return scored, scorer.notes

    def close(self) -> None:
        self._transcriber.close()
        self.embedder.close()
        self.loader.close()


@contextlib.contextmanager
def _as_user_errors(cancelled: threading.Event) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, UserError) and not cancelled.is_set():
            log.exception("A request's files could not be read")
        raise unavailable(error) from None
