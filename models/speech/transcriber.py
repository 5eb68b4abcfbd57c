"""Finds the words in a video's time range, from its subtitles or else by listening, and says how that went."""

import contextlib
import math
import threading
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from ..conversation import Attachment, Cue, Progress, Transcript
from ..errors import UserError, unavailable
from ..media.loader import MediaLoader, Report
from ..media.selection import span
from ..media.source import Tracks
from ..settings import Settings
from ..utils.cache import UserCache
from ..utils.i18n import Text, two_sentences
from ..utils.slots import Slots
from ..utils.units import format_time
from . import files, pieces
from .listener import Listener, default_model
from .pieces import Job, Piece

QUICK_SECONDS = 120  # of a video's sound that is not transcribed yet; for a question, `auto` listens to no more
QUICK_PIECES = math.ceil((QUICK_SECONDS + 2 * pieces.MARGIN) / pieces.SECONDS) + 1
RETRY_SECONDS = 60  # after Whisper has failed, `auto` leaves it alone for so long
VERSION = 1  # of stored pieces
TOO_LONG = Text(
    "It is longer than {limit}: choose a shorter time range, or turn speech on (--speech on).",
    limit=format_time(QUICK_SECONDS),
)


class Transcriber:
    """What all requests share."""

    def __init__(self, loader: MediaLoader) -> None:
        self.loader, self.listener = loader, Listener()
        self.failures: dict[str, tuple[float, str]] = {}  # by model: when it last failed, and why
        # Each holder has a decoder process. Long listening has slots of its own, so that it holds up no question.
        self.quick, self.long = Slots(2), Slots(4)

    def transcribe(
        self,
        video: Attachment,
        speech: str,
        cache: UserCache,
        hurry: bool,
        cancelled: threading.Event,
        report: Report,
    ) -> Transcript:
        """In a `hurry`, `auto` listens only where that is quick. A file that is no video has no words."""
        if (
            video.frames
            or video.selection.omitted
            or video.selection.time is not None
            or not files.may_be_video(video.path)
        ):
            return Transcript()
        try:
            tracks = self.loader.remembered("tracks", video, cancelled)
        except UserError:  # whoever opens it for its frames says why
            return Transcript()
        return Transcription(self, video, tracks, self.loader.settings, cache, cancelled, report).run(speech, hurry)

    def close(self) -> None:
        self.listener.close()


@dataclass
class Transcription:
    """The work on one video."""

    shared: Transcriber
    video: Attachment
    tracks: Tracks
    settings: Settings
    cache: UserCache
    cancelled: threading.Event
    report: Report

    def __post_init__(self) -> None:
        chosen = self.video.selection
        self.start, self.end = chosen.start or 0.0, math.inf if chosen.end is None else chosen.end
        self.model = self.settings.speech_model or default_model()
        self.notes: list[str] = []

    def run(self, speech: str, hurry: bool) -> Transcript:
        cues = [] if speech == "off" else self._subtitles()
        if not cues and self.tracks.sound:
            cues = self._sound(speech, hurry)
        return Transcript([cue for cue in cues if cue.start < self.end and cue.end > self.start], self.notes)

    def _open(self) -> None:
        """Left until there may be words, since it reads the whole file."""
        media = self.shared.loader.open(0, self.video, self.cancelled, user=self.cache.user)
        span(media)  # refuses a range that holds nothing
        stated = 0.0 if media.source.breaks or media.source.cut_off else self.tracks.sound_end
        self.digest, self.length = media.digest, max(media.source.duration, min(stated, self.settings.max_duration))
        self.end = min(self.end, self.length)

    def _subtitles(self) -> list[Cue]:
        """The first that can be read and have any words."""
        name, path = self.video.name, self.video.path
        sources = [("subtitle_file", Attachment(file, self._name_of(file))) for file in files.sidecars(path)]
        for task, file in sources + [("subtitle_track", self.video)] * self.tracks.has_subtitles:
            self._open()
            if file.path.resolve().parent != path.resolve().parent and not path.is_symlink():  # as out of --media-dir
                self.notes.append(Text("'{name}' is a link to another folder, and was not read.", name=file.name))
                continue
            try:
                subtitles = self.shared.loader.remembered(task, file, self.cancelled)
            except UserError as error:
                self.notes.append(error.text)
                continue
            origin = Text("its subtitle track") if file is self.video else f"'{file.name}'"
            if subtitles.is_telemetry:
                note = Text("For '{name}', {origin} holds the camera's readings, not speech.", name=name, origin=origin)
                self.notes.append(note)
                continue
            if not any(cue.start < self.length for cue in subtitles.cues):
                self.notes.append(Text("No words for '{name}' were found in {origin}.", name=name, origin=origin))
                continue
            self.notes.append(Text("The words of '{name}' come from {origin}.", name=name, origin=origin))
            if subtitles.guessed_encoding:
                self.notes.append(
                    Text(
                        "'{name}' is not UTF-8, and was read as {encoding}. If its words look wrong, save it as UTF-8.",
                        name=file.name,
                        encoding=subtitles.guessed_encoding,
                    )
                )
            return subtitles.cues
        return []

    def _name_of(self, sidecar: Path) -> str:
        """A stored attachment has another name on the disk than its user gave it."""
        path, name = self.video.path, Path(self.video.name)
        return sidecar.name if path.name == name.name else name.stem + sidecar.name[len(path.stem) :]

    def _sound(self, speech: str, hurry: bool) -> list[Cue]:
        if listens := speech in ("auto", "on"):
            self._open()
        try:
            if not self.shared.loader.remembered("is_audible", self.video, self.cancelled, self.start, self.end):
                return []
            if not listens:
                return self._unheard(Text("The speech setting is '{speech}'.", speech=speech))
            numbers = pieces.covering(self.start, self.end, self.length)
            stored = {number: self._stored(number) for number in numbers}
            missing = [number for number in numbers if stored[number] is None]
            if hurry and speech == "auto" and min(self.end - self.start, len(missing) * pieces.SECONDS) > QUICK_SECONDS:
                return self._unheard(TOO_LONG)
            if missing:
                stored |= self._listen(missing, insist=speech == "on")
        except (UserError, OSError) as error:
            if speech == "on":
                raise UserError(self._say_unheard(unavailable(error).text), "unavailable") from None
            return self._unheard(unavailable(error).text)
        return self._heard([cue for piece in stored.values() if piece for cue in piece.cues])

    def _say_unheard(self, why: str) -> Text:
        return two_sentences(Text("'{name}' has sound that nobody listened to.", name=self.video.name), why)

    def _unheard(self, why: str) -> list[Cue]:
        self.notes.append(self._say_unheard(why))
        return []

    def _heard(self, cues: list[Cue]) -> list[Cue]:
        name = self.video.name
        if any(cue.start < self.end and cue.end > self.start for cue in cues):
            said = Text(
                "The words of '{name}' were transcribed by {model}, which may mishear.", name=name, model=self.model
            )
        else:
            said = Text("No speech was found in the sound of '{name}', and other sounds are not described.", name=name)
        self.notes.append(said)
        if (count := self.tracks.sound) > 1:
            self.notes.append(
                Text("'{name}' has {count} sound tracks, and only the main one was heard.", name=name, count=count)
            )
        return cues

    def _listen(self, numbers: list[int], insist: bool) -> dict[int, Piece]:
        shared, done = self.shared, {}
        slots = shared.quick if len(numbers) <= QUICK_PIECES else shared.long
        with slots.take(self.cancelled, lambda place: self.report(Progress("queue", place)), self.cache.user):
            sound = shared.loader.stream("sound", self.video, ([*map(pieces.span, numbers)],), self.cancelled)
            self.report(Progress("listen", 0, len(numbers)))
            with contextlib.closing(sound):
                for number, samples in zip(numbers, sound, strict=True):
                    with shared.listener.slot.take(self.cancelled, user=self.cache.user):
                        # Another request or process may have stored it meanwhile.
                        done[number] = self._stored(number) or self._transcribe(number, samples, insist)
                    self.report(Progress("listen", len(done), len(numbers)))
        return done

    def _transcribe(self, number: int, samples: bytes, insist: bool) -> Piece:
        shared, (start, end) = self.shared, pieces.span(number)
        before, after = self._stored(number - 1), self._stored(number + 1)
        if not samples:  # the neighbours may as well be cut on the grid
            piece = Piece(number * pieces.SECONDS, (number + 1) * pieces.SECONDS, [])
        else:
            failed_at, cause = shared.failures.get(self.model, (-math.inf, ""))
            if not insist and time.monotonic() < failed_at + RETRY_SECONDS:
                raise UserError(cause)
            first = start if number == 0 else before.end if before else None
            last = end if self.length <= end else after.start if after else None
            try:
                job = Job(self.model, number, samples, first, last, self.settings.model_dir)
                piece = shared.listener.transcribe(job, self.settings.hang_timeout, self.cancelled, self.report)
            except UserError as error:
                shared.failures[self.model] = time.monotonic(), error.text
                raise
        self.cache.put(asdict(piece), *self._key(number))
        return piece

    def _stored(self, number: int) -> Piece | None:
        found = self.cache.get(*self._key(number))
        return found and Piece(found["start"], found["end"], [Cue(**cue) for cue in found["cues"]])

    def _key(self, number: int) -> tuple[object, ...]:
        return "speech", VERSION, self.digest, self.model, number
