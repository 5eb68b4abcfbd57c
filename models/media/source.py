"""What a file holds, and what of it a model is to be shown."""

import bisect
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from PIL import Image

from .. import limits
from ..conversation import Attachment, Cue
from ..errors import UserError
from ..results import Kind, Origin, Shown
from ..selection import Crop

SAMPLE_RATE = 16_000  # of sound, as Whisper and the speech detector take it


class UnreadableError(UserError):
    """Why a file cannot be used, as the end of a sentence that begins with its name."""


@dataclass(frozen=True)
class Page:
    frame: int  # its place in the file
    width: int
    height: int
    number: int = 1


@dataclass(frozen=True)
class Cutout:
    """What was chosen of a file: a part of each picture, one frame of a video, or both."""

    original: "Source"
    crop: Crop | None
    frame: int | None


@dataclass(frozen=True)
class Source:
    """What a file holds, as found without decoding it through. The size is upright and with square pixels."""

    width: int
    height: int
    reader: str  # "pillow", "pyav", "pdfium", or "frames" for a video that is given as pictures
    times: "array[float]" = field(default_factory=lambda: array("d"))  # of every frame, from 0; none for a still
    entries: "array[int]" = field(default_factory=lambda: array("q"))  # the packet to start at, to reach each frame
    origin: float = 0.0  # the first frame's time on the file's own clock
    duration: float = 0.0
    cut_off: bool = False
    breaks: int = 0  # in the file's own clock, which `times` leaves out
    pauses: tuple[int, ...] = ()  # the frames after which nothing was recorded for a long while
    is_srgb: bool = True  # a video's, which decord cannot convert if it is not
    pages: tuple[Page, ...] = ()  # of a format that can hold several pictures; once opened, those that were chosen
    page_count: int = 0  # of a document, which is a PDF or a file of several pictures
    embedded_files: int = 0
    cutout: Cutout | None = None  # the other fields then describe what was chosen
    created: str = ""  # the time of day that a video's metadata gives
    track: int | None = None  # the stream that was chosen, in place of the main video track
    other_tracks: tuple[int, ...] = ()  # the video streams beside the one that is read, as of a dashcam's rear camera
    is_preview: bool = False  # of a camera's raw file, whose own pixels are not read

    @classmethod
    def of_frames(cls, width: int, height: int, times: Sequence[float]) -> "Source":
        """Describes a video that is given as pictures, the last of which lasts as long as the others do."""
        step = (times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else 1
        return cls(width, height, "frames", array("d", times), duration=times[-1] + step)

    @property
    def kind(self) -> Kind:
        return "video" if self.times else "image"

    def group_of(self, frame: int) -> range:
        """The frames from the keyframe at which decoding starts to reach this one, up to the next keyframe."""
        entry = self.entries[frame]
        return range(bisect.bisect_left(self.entries, entry), bisect.bisect_right(self.entries, entry))

    @property
    def original(self) -> "Source":
        """The source before its cutout. For a file with pages, that is the first of the chosen pages."""
        if not self.cutout:
            return self
        whole = self.cutout.original
        page = next((page for page in whole.pages if page.frame == self.pages[0].frame), None)
        return replace(whole, width=page.width, height=page.height, pages=(page,)) if page else whole


@dataclass(frozen=True, kw_only=True)
class DecodedFrames(Attachment):
    """Frames of a video that travel with their request, so that nothing is hashed, probed or decoded again."""

    digest: str
    source: Source = field(compare=False)
    pictures: tuple[Image.Image, ...] = field(compare=False, repr=False)


CLIP_MARK = "A clip that ShardChat made"  # in the metadata of each, so that only those are replaced


@dataclass(frozen=True)
class Excerpt:
    """A time range of one file, as a part of a clip."""

    path: Path
    source: Source
    start: float
    end: float
    pixels: int = limits.EXCERPT_PIXELS  # the most that a frame of it has


@dataclass(frozen=True)
class Track:
    number: int  # among the file's tracks of its kind, from 0
    language: str = ""
    is_extra: bool = False  # a commentary or a description, or subtitles for only the lines in a foreign language

    def goes_with(self, other: "Track") -> bool:
        """A second microphone goes with the first, while a dub or a commentary is another version of the sound."""
        languages = {self.language, other.language} - {""}
        return not self.is_extra and len(languages) < 2


@dataclass(frozen=True)
class Tracks:
    """A video's tracks besides its frames. Those of each kind are in order of preference."""

    sound: tuple[Track, ...] = ()
    sound_end: float = 0.0  # as the header states it; sound may go on after the last frame
    subtitles: tuple[Track, ...] = ()  # as text


@dataclass(frozen=True)
class Subtitles:
    cues: list[Cue]
    guessed_encoding: str = ""  # of a file that is not Unicode
    is_telemetry: bool = False  # a drone's or a dashcam's readings, which nobody says


@dataclass(frozen=True)
class Media:
    """One attachment of a request, opened, or one page of it."""

    index: int
    attachment: Attachment
    digest: str  # of the content
    source: Source

    @property
    def origin(self) -> Origin:
        whole, chosen = self.source.original, self.source.cutout
        time = round(whole.times[chosen.frame], 3) if chosen and chosen.frame is not None else None
        return Origin(whole.width, whole.height, self.attachment.selection.crop, time)

    @property
    def pixels_key(self) -> str:
        """Equal keys mean equal pictures."""
        chosen = self.source.cutout
        return f"{self.digest} {chosen.crop} {chosen.frame}" if chosen else self.digest

    @property
    def key(self) -> tuple[int, int]:
        """The key tells a file or a page from the rest of a request's."""
        return self.index, self.source.pages[0].frame if self.source.pages else 0

    def page_by_page(self) -> list["Media"]:
        if not self.source.page_count:
            return [self]
        return [
            Media(
                self.index,
                self.attachment,
                f"{self.digest} {page.number}",
                replace(self.source, width=page.width, height=page.height, pages=(page,)),
            )
            for page in self.source.pages
        ]


@dataclass(frozen=True)
class View:
    """The frames of one attachment that a model gets, at what size, and the features that they become."""

    media: Media
    kind: Kind  # as the model takes it: one frame of a video is an image
    width: int
    height: int
    tokens: int
    frames: tuple[int, ...] = ()
    detail: str = ""  # whatever else the features depend on
    pages: tuple["View", ...] = ()  # a document's, which take its place in the prompt
    is_uneven: bool = False  # whether the attachment's scores chose the frames
    # How often each frame is given. A model that merges neighbouring frames must not merge distant ones.
    repeat: int = 1

    @property
    def length(self) -> int:
        """The number of frames that the model gets."""
        return len(self.frames) * self.repeat

    @property
    def timestamps(self) -> list[float]:
        return [self.media.source.times[frame] for frame in self.frames]

    @property
    def shown(self) -> Shown:
        source = self.media.source
        return Shown(
            index=self.media.index,
            kind=source.kind,
            width=self.width,
            height=self.height,
            timestamps=tuple(round(time, 3) for time in self.timestamps),
            tokens=self.tokens,
            page=source.pages[0].number if source.page_count else None,
            origin=self.media.origin,
        )

    @property
    def key(self) -> str:
        """Equal keys mean equal features."""
        size = f"{self.width}x{self.height}"
        return f"{self.media.pixels_key} {self.kind} {size} {self.tokens} {self.frames} {self.repeat} {self.detail}"


def shrink(width: int, height: int, pixels: int | None, edge: int | None = None) -> tuple[int, int]:
    """The same shape within so many pixels and so long an edge, and never enlarged."""
    scale = min(1, math.sqrt(pixels / (width * height)) if pixels else 1, edge / max(width, height) if edge else 1)
    return max(1, int(width * scale + 1e-6)), max(1, int(height * scale + 1e-6))
