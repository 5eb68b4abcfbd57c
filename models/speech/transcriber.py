"""Finds the words in a video's time range, from its subtitles or else by listening, and says how that went."""

import contextlib
import math
import threading
import time
from collections.abc import Container
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from ..conversation import Attachment, Cue, Progress, Transcript
from ..errors import UserError, unavailable
from ..media.loader import MediaLoader, Report
from ..media.selection import span
from ..media.source import Track, Tracks
from ..notes import Note, Text, two_sentences
from ..process import CORES, SmallModel
from ..settings import Settings
from ..utils.cache import UserCache
from ..utils.slots import Slots
from ..utils.units import GIB, format_time
from . import files, pieces
from .pieces import Piece, Sound

QUICK_SECONDS = 120  # of a video's sound that is not transcribed yet; for a question, `auto` listens to no more
QUICK_PIECES = math.ceil((QUICK_SECONDS + 2 * pieces.MARGIN) / pieces.SECONDS) + 1
RETRY_SECONDS = 60  # after Whisper has failed, `auto` leaves it alone for so long
VERSION = 1  # of stored pieces
TOO_LONG = Text(
    "It is longer than {limit}: choose a shorter time range[, or turn speech on ({@speech:on})].",
    limit=format_time(QUICK_SECONDS),
)


def default_model() -> str:
    memory = psutil.virtual_memory().total
    size = "small" if CORES >= 8 and memory >= 15 * GIB else "base" if CORES >= 2 and memory >= 3 * GIB else "tiny"
    return f"openai/whisper-{size}"


class Transcriber:
    """What all requests share."""

    def __init__(self, loader: MediaLoader) -> None:
        self.loader = loader
        self.whisper = SmallModel("models.speech.whisper", "Whisper")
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
        self.whisper.close()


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
        self.notes: list[Note] = []

    def run(self, speech: str, hurry: bool) -> Transcript:
        """Forced subtitles are no account of what is said, so they only add to what is heard."""
        cues = [] if speech == "off" else self._subtitles(forced=False)
        if not cues:
            forced = [] if speech == "off" else self._subtitles(forced=True)
            cues = sorted([*self._sound(speech, hurry), *forced], key=lambda cue: cue.start)
        return Transcript(self._in_range(cues), self.notes)

    def _in_range(self, cues: list[Cue]) -> list[Cue]:
        return [cue for cue in cues if cue.start < self.end and cue.end > self.start]

    def _open(self) -> None:
        """Left until there may be words, since it reads the whole file."""
        media = self.shared.loader.open(0, self.video, self.cancelled, user=self.cache.user)
        span(media)  # refuses a range that holds nothing
        stated = 0.0 if media.source.breaks or media.source.cut_off else self.tracks.sound_end
        self.opened = media.attachment  # through which no other content is heard than the digest's
        self.digest, self.length = media.digest, max(media.source.duration, min(stated, self.settings.max_duration))
        self.end = min(self.end, self.length)

    def _subtitles(self, forced: bool) -> list[Cue]:
        """The first that can be read and have any words."""
        name, path = self.video.name, self.video.path
        sidecars = [file for file in files.sidecars(path) if files.is_forced(self._name_of(file)) == forced]
        sources: list[tuple[str, Attachment, tuple[int, ...]]] = [
            *(("subtitle_file", Attachment(file, self._name_of(file)), ()) for file in sidecars),
            *(("subtitle_track", self.video, (one.number,)) for one in self.tracks.subtitles if one.is_extra == forced),
        ]
        for task, file, arguments in sources:
            self._open()
            if file.path.resolve().parent != path.resolve().parent and not path.is_symlink():  # as out of --media-dir
                self.notes.append(
                    Note(
                        "'{name}' is a link to another folder, and was not read.",
                        "subtitles_unread",
                        "missed",
                        name=file.name,
                    )
                )
                continue
            try:
                subtitles = self.shared.loader.remembered(task, file, self.cancelled, *arguments)
            except UserError as error:
                self.notes.append(Note(error.text, "subtitles_unread", "missed"))
                continue
            origin = Text("its subtitle track") if file is self.video else f"'{file.name}'"
            if subtitles.is_telemetry:
                note = Note(
                    "For '{name}', {origin} holds the camera's readings, not speech.",
                    "not_subtitles",
                    name=name,
                    origin=origin,
                )
                self.notes.append(note)
                continue
            if not any(cue.start < self.length for cue in subtitles.cues):
                self.notes.append(
                    Note("No words for '{name}' were found in {origin}.", "no_words", name=name, origin=origin)
                )
                continue
            if forced:
                note = Note(
                    "For '{name}', {origin} has only some of the lines.",
                    "some_words",
                    "missed",
                    name=name,
                    origin=origin,
                )
            else:
                note = Note(
                    "The words of '{name}' come from {origin}.", "subtitles", "routine", name=name, origin=origin
                )
            self.notes.append(note)
            if subtitles.guessed_encoding:
                self.notes.append(
                    Note(
                        "'{name}' is not UTF-8, and was read as {encoding}. If its words look wrong, save it as UTF-8.",
                        "encoding",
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
        """Each track is heard in the pieces where those before it have no words, so the voice may be on any."""
        if self.tracks.sound and speech in ("auto", "on"):
            self._open()
        words: dict[int, list[Cue]] = {}  # by piece
        heard: list[Track] = []
        spoken: list[Track] = []
        failure = ""
        for track in self.tracks.sound:
            if spoken and not track.goes_with(spoken[0]):
                continue
            try:
                listened = self._track(track, speech, hurry, words.keys())
            except (UserError, OSError) as error:
                failure = failure or unavailable(error).text
                continue
            if listened is not None:
                heard.append(track)
                found = {number: piece.cues for number, piece in listened.items() if self._in_range(piece.cues)}
                words |= found
                if found:
                    spoken.append(track)
        if failure and speech == "on" and not spoken:
            raise UserError(self._say_unheard(failure), "unavailable")
        if spoken or (heard and not failure):
            self._note_heard(spoken)
        if failure:
            self.notes.append(self._say_unheard(failure))
        return [cue for cues in words.values() for cue in cues]

    def _track(self, track: Track, speech: str, hurry: bool, done: Container[int]) -> dict[int, Piece] | None:
        """The track's pieces in the range, but for those that are `done`. None if it is silent."""
        loader = self.shared.loader
        if not loader.remembered("is_audible", self.video, self.cancelled, track.number, self.start, self.end):
            return None
        if speech not in ("auto", "on"):
            raise UserError("The speech setting is '{speech}'.", speech=speech)
        numbers = [number for number in pieces.covering(self.start, self.end, self.length) if number not in done]
        stored = {number: piece for number in numbers if (piece := self._stored(track, number))}
        missing = [number for number in numbers if number not in stored]
        if hurry and speech == "auto" and min(self.end - self.start, len(missing) * pieces.SECONDS) > QUICK_SECONDS:
            raise UserError(TOO_LONG)
        return stored | self._listen(track, missing, insist=speech == "on") if missing else stored

    def _say_unheard(self, why: str) -> Note:
        unheard = Text("'{name}' has sound that nobody listened to.", name=self.video.name)
        return Note(two_sentences(unheard, why), "sound_unheard", "missed")

    def _note_heard(self, spoken: list[Track]) -> None:
        name = self.video.name
        if spoken:
            said = Note(
                "The words of '{name}' were transcribed by {model}, which may mishear.",
                "transcribed",
                "routine",
                name=name,
                model=self.model,
            )
        else:
            said = Note(
                "No speech was found in the sound of '{name}', and other sounds are not described.",
                "no_words",
                name=name,
            )
        self.notes.append(said)
        if spoken and (count := len(self.tracks.sound)) > 1:
            note = Note(
                "'{name}' has {count} sound tracks, and the words are from track {numbers}. "
                "What another track says at the same time was not heard.",
                "other_sound_tracks",
                "missed",
                name=name,
                count=count,
                numbers=", ".join(str(track.number + 1) for track in spoken),
            )
            self.notes.append(note)

    def _listen(self, track: Track, numbers: list[int], insist: bool) -> dict[int, Piece]:
        shared, done = self.shared, {}
        slots = shared.quick if len(numbers) <= QUICK_PIECES else shared.long
        with slots.take(self.cancelled, lambda place: self.report(Progress("queue", place)), self.cache.user):
            spans = [*map(pieces.span, numbers)]
            sound = shared.loader.stream("sound", self.opened, (track.number, spans), self.cancelled)
            self.report(Progress("listen", 0, len(numbers)))
            with contextlib.closing(sound):
                for number, samples in zip(numbers, sound, strict=True):
                    with shared.whisper.slot.take(self.cancelled, user=self.cache.user):
                        # Another request or process may have stored it meanwhile.
                        done[number] = self._stored(track, number) or self._transcribe(track, number, samples, insist)
                    self.report(Progress("listen", len(done), len(numbers)))
        return done

    def _transcribe(self, track: Track, number: int, samples: bytes, insist: bool) -> Piece:
        shared, (start, end) = self.shared, pieces.span(number)
        before, after = self._stored(track, number - 1), self._stored(track, number + 1)
        if not samples:  # the neighbours may as well be cut on the grid
            piece = Piece(number * pieces.SECONDS, (number + 1) * pieces.SECONDS, [])
        else:
            failed_at, cause = shared.failures.get(self.model, (-math.inf, ""))
            if not insist and time.monotonic() < failed_at + RETRY_SECONDS:
                raise UserError(cause)
            first = start if number == 0 else before.end if before else None
            last = end if self.length <= end else after.start if after else None
            try:
                piece = shared.whisper.call(
                    "transcribe",
                    self.model,
                    self.settings.model_dir,
                    Sound(number, samples, first, last),
                    hang_timeout=self.settings.hang_timeout,
                    cancelled=self.cancelled,
                    on_report=self.report,
                )
            except UserError as error:
                shared.failures[self.model] = time.monotonic(), error.text
                raise
        self.cache.put(asdict(piece), *self._key(track, number))
        return piece

    def _stored(self, track: Track, number: int) -> Piece | None:
        found = self.cache.get(*self._key(track, number))
        return found and Piece(found["start"], found["end"], [Cue(**cue) for cue in found["cues"]])

    def _key(self, track: Track, number: int) -> tuple[object, ...]:
        sound = self.digest if len(self.tracks.sound) == 1 else f"{self.digest} sound {track.number}"
        return "speech", VERSION, sound, self.model, number
