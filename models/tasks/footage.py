"""Finds and opens the videos of a scan or a search, and lays them out as recordings, camera by camera."""

import functools
import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from ..conversation import Attachment
from ..errors import UserError
from ..index.catalogue import Catalogue
from ..media.footage import cameras, recordings
from ..media.footage.cameras import Placed
from ..media.footage.recordings import Recording
from ..media.footage.time_range import Bound, divide
from ..media.source import Media
from ..notes import Note, Text
from ..selection import Crop
from ..utils.cache import Cache, UserCache
from .inputs import is_our_clip, natural_order, say_passed_over
from .listing import Listing, Statuses, status_of
from .options import FootageOptions
from .pace import Pace, TaskProgress

Open = Callable[[int, Attachment], Media]
ADDRESS = re.compile(r"([^=/]+=)?[a-z][a-z\d]+:/", re.IGNORECASE)  # as a Path has it, with one slash
OPENED_TO_CHECK = 24  # more files than so many take too long to open while a user waits
NUMBERED_CAMERA = re.compile(r"(^|[ _/])\d\d?$")  # as a track is, or a camera that only its overlaps tell apart
REPORT_SECONDS = 0.1
NOTED_FILES = 20  # the most notes on single files, of which a night may have hundreds


@dataclass
class Videos:
    """What was asked for. In the place of a file that cannot be had stands the reason."""

    files: list[Attachment | UserError]
    notes: list[Note] = field(default_factory=list)
    statuses: Statuses = field(default_factory=dict)  # of those that were found in folders, by their absolute paths
    is_by_name: bool = False  # whether they are known to be in the order of their names

    def cropped(self, crop: Crop | None) -> "Videos":
        files = [file.select(crop=crop) if crop and isinstance(file, Attachment) else file for file in self.files]
        return replace(self, files=files)


@dataclass(frozen=True, eq=False)
class RecordingPart:
    """The part of one file that is to be watched. `start` and `end` are the file's own times."""

    media: Media
    recording: Recording
    start: float
    end: float

    def on_timeline(self, time: float) -> float:
        return round(self.recording.start + time, 3)

    @property
    def is_whole(self) -> bool:
        return not self.start and self.end >= self.recording.duration

    @property
    def in_range(self) -> Media:
        return replace(self.media, attachment=self.media.attachment.select(start=self.start, end=self.end))


@dataclass
class Footage:
    videos: list[Media]  # in the order of the timeline
    recordings: list[Recording]  # one for each of the videos
    notes: list[Note]
    left_out: list[UserError]  # why, for each file that cannot be used

    def parts(self, start: Bound, end: Bound) -> tuple[list[RecordingPart], list[Note]]:
        """What both a time range and the files' own selections hold, and how the range was read."""
        divided = divide(self.recordings, start, end)
        parts = []
        for media, recording, times in zip(self.videos, self.recordings, divided.parts, strict=True):
            if not times:
                continue
            own = media.attachment.selection
            length = recording.duration
            first = max(times[0] or 0.0, own.start or 0.0)
            last = min(times[1] or length, own.end or length, length)
            if round(last - first, 3) > 0:
                parts.append(RecordingPart(media, recording, first, last))
        if not parts:
            raise UserError("The time range holds nothing of the parts that were chosen.")
        return parts, divided.notes


def videos_in(
    paths: Sequence[Path],
    cache: UserCache | None = None,
    allows: Callable[[Path], bool] = lambda _: True,
    named_from: Path | None = None,
) -> Videos:
    """Files in the order given, and a folder's videos in the order of their names, without the clips made of them.

    While nothing has changed, a user's `cache` gives the same object again, and what was made of it still holds.
    """
    cache = cache or Cache().of("")
    catalogue = Catalogue.of(cache)
    catalogue.refresh()
    listings = {path: Listing(os.path.abspath(path), allows) for path in paths if path.is_dir()}
    found = [listings[path].read() if path in listings else {os.path.abspath(path): status_of(path)} for path in paths]
    notes = say_passed_over([path for listing in listings.values() for path in listing.passed_over])
    key = (paths, named_from, found, list(notes))
    if (held := cache.held.get("videos")) and held[0] == key:
        return cast(Videos, held[1])
    videos = Videos([], notes, is_by_name=len(paths) == 1)
    for path, statuses in zip(paths, found, strict=True):
        videos.statuses |= statuses
        if path in listings:
            videos.files += _in_folder(path, statuses, catalogue, named_from)
        elif path.exists():
            videos.files.append(Attachment(path, str(path.relative_to(named_from)) if named_from else path.name))
        elif ADDRESS.match(str(path)):
            raise UserError(
                "A scan or a search takes files and folders, and no address.[ `{@watch}` follows a stream.]"
            )
        else:
            cause = Text("there is no such file")
            videos.files.append(UserError("'{name}' cannot be used: {cause}.", name=path.name, cause=cause))
    if isinstance(videos.files[0], UserError) and all(isinstance(file, UserError) for file in videos.files):
        raise videos.files[0]
    if not cache.notes:
        cache.held["videos"] = key, videos
    videos.notes += cache.notes
    return videos


def _in_folder(folder: Path, statuses: Statuses, catalogue: Catalogue, named_from: Path | None) -> list[Attachment]:
    def is_clip(path: str) -> bool:
        record = catalogue.find(path, statuses[path])
        return bool(record.facts.get("is_clip")) if record else is_our_clip(Path(path))

    found = [path for path in statuses if not is_clip(path)] or list(statuses)
    if not found:
        raise UserError("There is no video in {folder}.", folder=folder)
    skipped = len(os.path.join(os.path.abspath(named_from or folder), ""))
    found.sort(key=lambda path: as_listed(path[skipped:]))
    return [Attachment(Path(path), path[skipped:] or folder.name) for path in found]


def open_footage(
    asked: Videos, open_video: Open, wanted: Sequence[str], clock: str, report: Callable[[TaskProgress], None]
) -> Footage:
    """Opens the videos of the `wanted` cameras, or of all. One bad file among several costs only its own part."""
    left_out = [file for file in asked.files if isinstance(file, UserError)]
    files = [(index, file) for index, file in enumerate(asked.files) if isinstance(file, Attachment)]
    is_by_name = asked.is_by_name or _is_by_name([cameras.path_of(file) for _, file in files])
    paths = cameras.Paths(files)
    placed = paths.arrange(is_by_name)[0] if wanted else [Placed(*file, "", "", "") for file in files]
    # Tracks, and cameras that only their overlaps tell apart, are not known until the files have been opened.
    is_known = all(any(_is_of(one, name) for one in placed) for name in wanted)
    chosen = _of_cameras(placed, wanted) if is_known else placed
    pace = Pace(Text("Opening the files"), len(chosen))
    tracks: dict[int, list[Media]] = {}
    report_at = 0.0
    for number, one in enumerate(chosen):
        if time.monotonic() >= report_at:
            report(pace.at(number) if len(chosen) > 1 else TaskProgress(pace.step))
            report_at = time.monotonic() + REPORT_SECONDS
        try:
            tracks[one.index] = _tracks(one, open_video)
        except UserError as error:
            left_out.append(error)
    if not tracks:
        raise left_out[-1]
    placed, notes = paths.arrange(is_by_name, {index: one[0].source.duration for index, one in tracks.items()})
    opened = _by_camera([pair for one in placed for pair in _each_track(one, tracks.get(one.index, []))])
    if not is_known:
        _check_cameras([*(one for one, _ in opened), *placed], wanted)
        opened = [(one, media) for one, media in opened if _of_cameras([one], wanted)]
    if not opened:
        raise left_out[-1]
    videos = [media for _, media in opened]
    laid_out = recordings.lay_out(videos, [(one.clock, one.camera) for one, _ in opened], clock)
    pairs = sorted(zip(videos, laid_out, strict=True), key=lambda pair: (pair[1].start, _own_start(pair[0])))
    clock_notes = recordings.clock_notes(recordings.distinct(laid_out))
    return Footage(
        [media for media, _ in pairs], [one for _, one in pairs], [*asked.notes, *clock_notes, *notes], left_out
    )


def check(asked: Videos, open_video: Open, options: FootageOptions) -> None:
    """Refuses a camera, a range or a crop that the footage lacks, as far as that is quick to tell."""
    if len(asked.files) > OPENED_TO_CHECK:
        files = [(index, file) for index, file in enumerate(asked.files) if isinstance(file, Attachment)]
        if named := [name for name in options.camera if not NUMBERED_CAMERA.search(name)]:
            _check_cameras(cameras.Paths(files).arrange(may_reorder=False)[0], named)
    elif options.camera or options.start or options.end or options.crop:
        footage = open_footage(asked.cropped(options.crop), open_video, options.camera, options.clock, lambda _: None)
        footage.parts(options.start, options.end)


def _own_start(media: Media) -> float:
    return media.attachment.selection.start or 0.0


def _is_by_name(paths: list[str]) -> bool:
    """Files in the order of their names are in no order of the user's."""
    return any(paths == sorted(paths, key=key) for key in (str, as_listed))


def as_listed(path: str) -> list[object]:
    return [*map(_place_of_name, path.split("/"))]


@functools.lru_cache(cameras.REMEMBERED_NAMES)
def _place_of_name(name: str) -> object:
    return natural_order(name), name


def _tracks(one: Placed, open_video: Open) -> list[Media]:
    main = open_video(one.index, one.file)
    others = main.source.original.other_tracks if one.file.selection.track is None else ()
    return [main, *(open_video(one.index, one.file.select(track=track)) for track in others)]


def _each_track(one: Placed, tracks: list[Media]) -> list[tuple[Placed, Media]]:
    """Each of a file's video tracks is a camera."""
    if len(tracks) == 1:
        return [(one, tracks[0])]
    names = ("/".join(filter(None, [one.camera, f"track {number + 1}"])) for number in range(len(tracks)))
    return [
        (replace(one, camera=name, label=f"{one.label}/{name}"), media)
        for name, media in zip(names, tracks, strict=True)
    ]


def _by_camera(opened: list[tuple[Placed, Media]]) -> list[tuple[Placed, Media]]:
    order = {camera: place for place, camera in enumerate(dict.fromkeys(one.camera for one, _ in opened))}
    return sorted(opened, key=lambda pair: order[pair[0].camera])


def _is_of(one: Placed, name: str) -> bool:
    """A camera is chosen by its whole name, or by a part between slashes."""
    return f"/{name.strip('/ ').casefold()}/" in f"/{one.label.casefold()}/"


def _of_cameras(videos: list[Placed], wanted: Sequence[str]) -> list[Placed]:
    return [one for one in videos if not wanted or any(_is_of(one, name) for name in wanted)]


def _check_cameras(videos: list[Placed], wanted: Sequence[str]) -> None:
    for name in wanted:
        if not any(_is_of(one, name) for one in videos):
            if not (names := ", ".join(dict.fromkeys(one.camera for one in videos if one.camera))):
                raise UserError("There is no camera '{name}'. The footage is all from one.", name=name)
            raise UserError("There is no camera '{name}'. The cameras are: {names}.", name=name, names=names[:500])


def limited(notes: Sequence[Note]) -> list[Note]:
    """Cuts short a list of notes on single files."""
    if len(notes) <= NOTED_FILES:
        return list(notes)
    return [*notes[:NOTED_FILES], Note("Further notes on single files are left out.", "notes_left_out")]
