"""All that this process reads from users' files: their frames, their words, their index, and the cache of those."""

import logging
import threading
from dataclasses import replace
from typing import TYPE_CHECKING

from ..conversation import Attachment, Request, Transcript
from ..errors import UserError, unavailable
from ..index.embedder import Embedder
from ..media.kinds import by_content
from ..media.loader import MediaLoader, Report
from ..settings import Settings
from ..speech.transcriber import Transcriber
from ..utils.cache import Cache, UserCache
from .interest import InterestFinder

if TYPE_CHECKING:
    from ..index.index import Index

log = logging.getLogger("shardchat")


class MediaService:
    def __init__(self, settings: Settings, cache: Cache) -> None:
        self.loader, self.cache = MediaLoader(settings), cache
        self._transcriber, self._embedder = Transcriber(self.loader), Embedder()
        self.interests = InterestFinder(self.loader, self._index_for)

    def index(self, cache: UserCache, cancelled: threading.Event, report: Report) -> "Index":
        from ..index.index import Index  # late, since it imports numpy

        return Index(self._embedder, self.loader, cache, cancelled, report)

    def _index_for(self, request: Request, cancelled: threading.Event, report: Report) -> "Index":
        return self.index(self._cache_for(request), cancelled, report)

    def _cache_for(self, request: Request) -> UserCache:
        sender = request.sender
        return self.cache.of(request.cache_owner, sender.draft or sender.scope or sender.user)

    def transcribe(
        self, video: Attachment, speech: str, cache: UserCache, cancelled: threading.Event, report: Report
    ) -> Transcript:
        """The words in a video's time range, however long that takes. Raises CancelledError once `cancelled` is set."""
        return self._transcriber.transcribe(video, speech, cache, False, cancelled, report)

    @staticmethod
    def has_files(request: Request) -> bool:
        return any(not file.frames for file in request.attachments)

    def prepare(self, request: Request, cancelled: threading.Event, report: Report) -> tuple[Request, list[Transcript]]:
        """Gives the request with its files probed, and a transcript for each.

        Someone is waiting, so `auto` listens only where that is quick.
        """
        cache = self._cache_for(request)
        speech = request.generation.speech
        try:
            files = [self._probe(file, cancelled, report, request.cache_owner) for file in request.attachments]
            pending = iter(files)
            request = replace(request, messages=tuple(one.with_attachments(pending) for one in request.messages))
            if request.transcribed:
                return request, []
            return request, [
                self._transcriber.transcribe(file, speech, cache, True, cancelled, report) for file in files
            ]
        except Exception as error:
            if not isinstance(error, UserError) and not cancelled.is_set():
                log.exception("A request's files could not be read")
            raise unavailable(error) from None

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

    def close(self) -> None:
        self._transcriber.close()
        self._embedder.close()
        self.loader.close()
