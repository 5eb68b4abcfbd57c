"""Opens attachments and reads their frames, through decoder processes that can be killed."""

import contextlib
import errno
import functools
import hashlib
import stat
import threading
from collections.abc import Callable, Generator, Hashable, Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from ..conversation import Attachment, Progress
from ..errors import UserError
from ..process import CORES, FailedError, HelperError, HelperPool, HungError
from ..settings import Settings
from ..utils.lru import Lru
from ..utils.slots import KeyedLock, Slots
from ..utils.units import format_size
from .selection import select
from .source import DecodedFrames, Media, Page, Source, UnreadableError, View
from .versions import OpenedFile, Version, check_unchanged

DECODER = "models.media.decode.decoder"
IDLE_DECODERS, IDLE_SECONDS = 2, 10.0  # more than so many are kept only so long, for the next of a run of files
MACHINE_ERRORS = {errno.EACCES, errno.EMFILE, errno.ENFILE, errno.ENOENT}  # these say nothing of a file's content
FRAMES_INDEXED, PAGES_INDEXED, CUES_REMEMBERED = 4_000_000, 100_000, 200_000
Report = Callable[[Progress], None]


class MediaLoader:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._decoders = HelperPool(DECODER, "Decoder", kept=IDLE_DECODERS, idle_seconds=IDLE_SECONDS)
        self._lock = threading.Lock()
        # A video's decoder is held for as long as its frames are being encoded, so quick tasks have their own slots.
        self._quick, self._streaming = Slots(CORES), Slots(CORES)
        self.fixed_folders: list[Path] = []  # whose files are moved and linked, but never written again
        self._reading = KeyedLock()  # by file
        self._files: Lru[tuple[Version, Source]] = Lru(FRAMES_INDEXED)  # each one's version, and what it holds
        self._sources: Lru[Source] = Lru(FRAMES_INDEXED)  # by content
        self._pages: Lru[tuple[Page, ...]] = Lru(PAGES_INDEXED)
        self._results: Lru[Any] = Lru(CUES_REMEMBERED)

    def warm(self) -> None:
        """Start a decoder ahead of the first file."""
        self._decoders.warm()

    def open(
        self,
        index: int,
        attachment: Attachment,
        cancelled: threading.Event,
        report: Report = lambda _: None,
        user: str = "",
    ) -> Media:
        """Gives the file with its selection applied."""
        if isinstance(attachment, DecodedFrames):
            return Media(index, attachment, attachment.digest, attachment.source)
        with _naming(attachment):
            if attachment.frames:
                return select(self._open_frames(index, attachment, cancelled, report, user), lambda _: ())
            file = self.probe(attachment, cancelled, report, user)
            assert file.source
            track = file.selection.track
            digest = file.version.digest if track is None else f"{file.version.digest} track {track}"
            media = Media(index, file, digest, file.source)
            owner = user or file.version.status
            return select(media, functools.partial(self._read_pages, media, owner, cancelled))

    def probe(
        self, file: Attachment, cancelled: threading.Event, report: Report = lambda _: None, user: str = ""
    ) -> OpenedFile:
        """Hashes and probes a file once, however many ask. The result spares any other loader that work too."""
        with _naming(file):
            if isinstance(file, OpenedFile) and file.source and file.source.track == file.selection.track:
                check_unchanged(file, cancelled)
                return file
            identity = self.identify(file)
            if (known := self._files.get(identity)) is None:
                with self._reading.take(identity, cancelled):
                    known = self._files.get(identity) or self._read(file, user or identity, cancelled, report)
                    self._files.put(identity, known, len(known[1].times) + 1000)
            check_unchanged(file, cancelled)
            return self._opened(file, *known)

    def has_probed(self, file: Attachment) -> bool:
        return self._files.get(self.identify(file)) is not None

    def _opened(self, file: Attachment, version: Version, source: Source | None = None) -> OpenedFile:
        return OpenedFile.of(file, version, source, self._is_fixed(file.path.absolute()))

    def _is_fixed(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self.fixed_folders))

    def identify(self, attachment: Attachment) -> Hashable:
        """Gives a key that changes whenever the file's content does, or the track that is meant."""
        with _naming(attachment):
            return self._status(attachment.path.absolute()), attachment.selection.track

    def _status(self, path: Path) -> Hashable:
        try:
            status = path.stat()
        except OSError as error:
            raise UnreadableError(str(error.strerror).lower()) from None
        if stat.S_ISDIR(status.st_mode):
            raise UnreadableError("it is a folder[. `{@scan}` and `{@search}` take a folder of videos]")
        if not stat.S_ISREG(status.st_mode):
            raise UnreadableError("it is not a file")
        if not status.st_size:
            raise UnreadableError("it is empty")
        # The default is for uploads, which are refused as they arrive. A night's footage on the disk may be larger.
        if self.settings.is_given("max_upload") and status.st_size > (limit := self.settings.max_upload):
            raise UnreadableError(
                "it is {size}, and {@max_upload} is {limit}", size=format_size(status.st_size), limit=format_size(limit)
            )
        return (
            status.st_dev,
            status.st_ino,
            status.st_size,
            status.st_mtime_ns,
            self._is_fixed(path) or (status.st_ctime_ns, str(path)),
        )

    def _read(
        self, attachment: Attachment, owner: Hashable, cancelled: threading.Event, report: Report
    ) -> tuple[Version, Source]:
        """What was found in one file serves its copies only for the same owner, since the time saved would show."""
        path, track = attachment.path.absolute(), attachment.selection.track
        with self._quick.take(cancelled, lambda place: report(Progress("queue", place))):
            report(Progress("decode"))
            try:
                version = Version.read(path, cancelled)
            except OSError as error:
                raise UnreadableError(str(error.strerror).lower()) from None
            if (source := self._sources.get(key := (owner, version.digest, track))) is None:
                arguments = (path, self.settings.max_duration, track)
                [source] = self._call("probe", self._opened(attachment, version), arguments, cancelled)
                self._sources.put(key, source, len(source.times) + 1000)
        return version, source

    def _read_pages(
        self, document: Media, owner: Hashable, cancelled: threading.Event, numbers: list[int]
    ) -> tuple[Page, ...]:
        if document.source.reader != "pdfium":
            return tuple(document.source.pages[number - 1] for number in numbers)
        if (pages := self._pages.get(key := (owner, document.digest, *numbers))) is None:
            pages = self.read("pdf_pages", document.attachment, cancelled, numbers)
            self._pages.put(key, pages, len(numbers))
        return tuple(pages)

    def _open_frames(
        self, index: int, video: Attachment, cancelled: threading.Event, report: Report, user: str
    ) -> Media:
        pictures = [self.open(index, Attachment(one.path, video.name), cancelled, report, user) for one in video.frames]
        times = [frame.time for frame in video.frames]
        first = pictures[0].source
        if any(picture.source.kind != "image" or picture.source.page_count for picture in pictures):
            raise UnreadableError("one of its frames is not a picture")
        source = Source.of_frames(first.width, first.height, times)
        digest = hashlib.sha256(repr([source.times, *(picture.digest for picture in pictures)]).encode()).hexdigest()
        return Media(index, video, digest, source)

    def read(self, task: str, attachment: Attachment, cancelled: threading.Event, *arguments: object) -> Any:
        """Gives the one result of one of the decoder's quick tasks."""
        with self._quick.take(cancelled):
            [result] = self.stream(task, attachment, arguments, cancelled)
        return result

    def remembered(self, task: str, attachment: Attachment, cancelled: threading.Event, *arguments: Hashable) -> Any:
        """Does what `read` does, and keeps the result while the file stays as it is."""
        key = (task, arguments, self.identify(attachment))
        if (result := self._results.get(key)) is None:
            result = self.read(task, attachment, cancelled, *arguments)
            self._results.put(key, result, 20 + len(getattr(result, "cues", ())))
        return result

    def check_is_media(self, attachment: Attachment) -> None:
        """Refuses a file that is no picture, video or PDF. It takes a moment, however large the file is."""
        self.remembered("check_is_media", attachment, threading.Event())

    def origin(self, attachment: Attachment) -> float:
        """Gives the time of a video's first frame on the file's own clock. It is quick, however large the file is."""
        return float(self.remembered("origin", attachment, threading.Event()))

    def frames(
        self, view: View, cancelled: threading.Event, report: Report = lambda _: None, is_background: bool = False
    ) -> Generator[Image.Image, None, None]:
        """Gives the view's frames, decoded only a little ahead of whoever takes them.

        A reader in the background may pause for any time, so it takes no slot that another could be waiting for.
        """
        media, size = view.media, (view.width, view.height)
        if isinstance(media.attachment, DecodedFrames):
            for frame in view.frames or [0]:
                picture = media.attachment.pictures[frame].resize(size, Image.Resampling.BICUBIC, reducing_gap=4)
                yield from [picture] * view.repeat
            return
        task = "frames"
        arguments: tuple[Any, ...] = (
            media.attachment.path.absolute(),
            media.source,
            list(view.frames),
            size,
            self.settings.video_reader,
        )
        if given := media.attachment.frames:
            task, arguments = "pictures", ([given[frame].path.absolute() for frame in view.frames], media.source, size)
        slots = self._streaming if len(view.frames) > 1 else self._quick
        slots = Slots(1) if is_background else slots
        with _naming(media.attachment), slots.take(cancelled, lambda place: report(Progress("queue", place))):
            report(Progress("decode"))
            with contextlib.closing(self._call(task, media.attachment, arguments, cancelled)) as pictures:
                yield from (picture for picture in pictures for _ in range(view.repeat))

    def stream(
        self, task: str, attachment: Attachment, arguments: tuple[Any, ...], cancelled: threading.Event
    ) -> Generator[Any, None, None]:
        """Runs one of the decoder's long tasks on a file. It takes no slot, so that it holds up no question."""
        with _naming(attachment):
            yield from self._call(task, attachment, (attachment.path.absolute(), *arguments), cancelled)

    def _call(
        self, task: str, file: Attachment, arguments: tuple[Any, ...], cancelled: threading.Event
    ) -> Generator[Any, None, None]:
        """Runs a decoder's task. Each result is given only if the file is still as it was opened."""
        results = self._decoders.stream(task, *arguments, timeout=self.settings.hang_timeout, cancelled=cancelled)
        try:
            with contextlib.closing(results):
                for result in results:
                    check_unchanged(file, cancelled)
                    yield result
        except (UnreadableError, HelperError) as error:
            check_unchanged(file, cancelled)
            raise _unreadable(error) from None

    def close(self) -> None:
        """Ends every decoder, also one that is at work."""
        self._decoders.close()


def _unreadable(error: UnreadableError | HelperError) -> UnreadableError:
    match error:
        case UnreadableError():
            return error
        case HungError():
            return UnreadableError("its decoder hung, and was stopped")
        case FailedError() if error.errno in MACHINE_ERRORS:
            return UnreadableError("it cannot be read ({cause})", cause=error.cause)
        case FailedError():  # whatever a library makes of a damaged file
            return UnreadableError("it is damaged ({cause})", cause=error.cause)
    return UnreadableError("its decoder crashed")


@contextlib.contextmanager
def _naming(attachment: Attachment) -> Iterator[None]:
    try:
        yield
    except UnreadableError as error:
        raise UserError("'{name}' cannot be used: {cause}.", name=attachment.name, cause=error) from None
