"""Tells which camera recorded each video, and in which order.

A path only suggests a camera and a start. What most of the files have in common decides how it is read, so an odd
name changes nothing about the others. Files that overlap in time are different cameras, and order goes by instants.
"""

import functools
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import PurePosixPath

from ...conversation import Attachment
from ...notes import Note
from ...utils.time_of_day import DAY, as_clock, comparable, from_iso, has_date, instants, is_near_clock_change
from . import names, start_time
from .names import gopro_chapter
from .overlaps import SLACK, Clip, camera_names, grouped, shared_start
from .start_time import Reading

# Folders that tell why a recording was kept, or where a memory card put it, and not by which camera.
KINDS = re.compile(
    r"(recent|saved|sentry)clips|(?-i:\d{3}[A-Z_][A-Z_\d]{4})|normal|events?|motion|continuous|manual|alarm|ro"
    r"|emr|emergency|protected|(time)?lapse|(cont|evt|manual|motion|parking|sos)_rec",
    re.IGNORECASE,
)
PLACES = re.compile(r"parking|movie|videos?", re.IGNORECASE)  # a dashcam's kinds too, but a camera's name among others
TIMES = re.compile(
    rf"20\d\d[-_.]?\d\d|20\d{{8}}|1\d{{9}}(\d{{3}})?|20\d\dy\d\dm\d\dd\d\dh|{start_time.DATE}\D?[\d\W_T]*",
    re.IGNORECASE,
)
EVENT = re.compile(r"20\d\d-\d\d-\d\d_\d\d-\d\d-\d\d\D.*")  # the folder of a Tesla's event, with a remark added

REMEMBERED_NAMES = 2**17
OVERRUN = timedelta(seconds=15)  # by which clips of motion overlap, since each begins a little early


@dataclass(frozen=True)
class Placed:
    """A video, with what its path tells."""

    index: int  # among the files that were given
    file: Attachment
    clock: str
    camera: str  # "" where there is only one
    label: str  # what that one would be called among others


def path_of(file: Attachment) -> str:
    """An upload lies under a made-up name, so only its own name tells anything."""
    return os.path.abspath(file.path) if file.path.name == file.name.rpartition("/")[2] else file.name


class Paths:
    """What the paths of some numbered files tell. It is worked out once, and holds whatever their lengths are."""

    def __init__(self, files: Sequence[tuple[int, Attachment]]) -> None:
        self._files = files
        self._paths = paths = [path_of(file) for _, file in files]
        self._readings = readings = start_time.read_names(paths)
        self._starts = _in_seconds([reading.clock for reading in readings])
        self._folders = grouped(range(len(files)), _by_folder(paths, readings).__getitem__)
        self._names = {
            folder: names.split([paths[number] for number in numbers], [readings[number] for number in numbers])
            for folder, numbers in self._folders.items()
        }

    def arrange(self, may_reorder: bool, lengths: Mapping[int, float] | None = None) -> tuple[list[Placed], list[Note]]:
        """The files, camera by camera, and the notes on how their names were read.

        With `may_reorder`, a camera's files are put in the order of recording, where their names tell that. `lengths`
        has the seconds of those that have been opened, by their numbers.
        """
        files, readings = self._files, self._readings
        seconds = [(lengths or {}).get(index, 0.0) for index, _ in files]
        cameras, labels = self._cameras(seconds)
        groups = []
        for camera, numbers in grouped(range(len(files)), cameras.__getitem__).items():
            clocks = _across_clock_change([readings[n].clock for n in numbers], [seconds[n] for n in numbers])
            is_alone = len(numbers) == len(files)
            groups.append(
                [
                    Placed(*files[n], clock, "" if is_alone else camera, labels[n] if is_alone else camera)
                    for n, clock in zip(numbers, clocks, strict=True)
                ]
            )
        notes = list(dict.fromkeys(one.note for one in readings if one.note))
        if may_reorder:
            first = _first_of_the_night([one for group in groups for one in group])
            if first:
                note = Note(
                    "The names have no date, so they were taken to begin with '{name}'.",
                    "order_guessed",
                    name=first.file.name,
                )
                notes.append(note)
            groups = [_in_order(group, first) for group in groups]
        return [one for group in groups for one in group], notes

    def _cameras(self, seconds: list[float]) -> tuple[list[str], list[str]]:
        """Gives each file's camera, and what that would be called if it is the only one."""
        cameras, labels = [""] * len(seconds), [""] * len(seconds)
        for folder, numbers in self._folders.items():
            split = self._names[folder]
            clips = [
                Clip(name, self._starts[n], 0.0 if _is_ambiguous(self._readings[n].clock) else seconds[n])
                for n, name in zip(numbers, split, strict=True)
            ]
            for number, name, camera in zip(numbers, split, camera_names(clips), strict=True):
                cameras[number] = "/".join(filter(None, [folder, camera]))
                labels[number] = "/".join([self._paths[number].rpartition("/")[0], *name.pieces(), *name.pieces([0])])
        return cameras, labels


def name_when_alone(path: str) -> str:
    """Names a camera by its folders and its channel, where there is no other to compare it with."""
    *folders, name = path.split("/")
    kept = [one for one in folders if not (one.isdecimal() or any(no.fullmatch(one) for no in (KINDS, PLACES, TIMES)))]
    channels = [found[0] for found in names.WORDS.finditer(name) if found.lastgroup == "channel"]
    return "/".join(kept or channels[:1])


def _in_seconds(clocks: Sequence[str]) -> list[float | None]:
    """The clocks on one scale, on which those without a date lie long before the others."""
    moments = comparable([from_iso(clock) if clock else None for clock in clocks])
    return [one.replace(tzinfo=one.tzinfo or UTC).timestamp() if one else None for one in moments]


def _by_folder(paths: list[str], readings: list[Reading]) -> list[str]:
    """The folders below the one that holds all, without those that are named for a time or that all files have."""
    parents = [_folders_of(os.path.dirname(path)) for path in paths]
    shared = len(shared_start([parts for parts in parents if parts]))  # an upload has no folder
    below = [parts[shared:] for parts in parents]
    columns: dict[int, list[tuple[str, Reading]]] = defaultdict(list)
    for parts, reading in zip(below, readings, strict=True):
        for depth, name in enumerate(parts):
            columns[depth].append((name, reading))
    at_top = [reading for parts, reading in zip(below, readings, strict=True) if not parts]
    has_odd_one = len(at_top) == 1 and not at_top[0].clock and len(paths) > 3
    kept = {depth: _cameras_among(column, len(paths) - has_odd_one) for depth, column in columns.items()}
    return ["/".join(name for depth, name in enumerate(parts) if name in kept[depth]) for parts in below]


@functools.lru_cache(1024)
def _folders_of(parent: str) -> tuple[str, ...]:
    return PurePosixPath(parent).parts


def _cameras_among(column: list[tuple[str, Reading]], files: int) -> set[str]:
    """Which of the folders at one depth are cameras."""
    folders = {name for name, _ in column}
    if len(folders) == 1 and len(column) >= files:
        return set()
    timed = [(name, reading.written) for name, reading in column if reading.written]
    for field in ("year", "month", "day", "hour"):
        agreeing = sum(
            name.isdecimal() and len(name) in (2, 4) and int(name) == getattr(at, field) for name, at in timed
        )
        if timed and 4 * agreeing >= 3 * len(timed):
            folders = {name for name in folders if not name.isdecimal()}
    kinds = set(filter(KINDS.fullmatch, folders))
    cameras = {name for name in folders - kinds if not TIMES.fullmatch(name) and not EVENT.fullmatch(name)}
    if all(map(PLACES.fullmatch, cameras)) or (len(cameras) == 1 < len(folders) and not _coincides(column, *cameras)):
        return set()
    return cameras


def _coincides(column: list[tuple[str, Reading]], folder: str) -> bool:
    """Whether a folder has files of the same times as the others, or of no times. If not, it was merely renamed."""
    others = {reading.clock for name, reading in column if name != folder}
    own = [reading.clock for name, reading in column if name == folder and reading.clock]
    return 2 * sum(clock in others for clock in own) >= len(own)


def _first_of_the_night(videos: list[Placed]) -> Placed | None:
    """Times without a date begin after their longest pause. None if that is the one across midnight."""
    ordered = sorted((one for one in videos if _kind_of_time(one) == "undated"), key=lambda one: one.clock)
    if 2 * len(ordered) <= len(videos):
        return None
    pauses = [from_iso(later.clock) - from_iso(earlier.clock) for earlier, later in itertools.pairwise(ordered)]
    if not pauses or max(pauses) <= DAY - (from_iso(ordered[-1].clock) - from_iso(ordered[0].clock)):
        return None
    return ordered[pauses.index(max(pauses)) + 1]


def _kind_of_time(video: Placed) -> str:
    if not video.clock:
        return "chapter" if gopro_chapter(video.file.name) else ""
    return "dated" if has_date(from_iso(video.clock)) else "undated"


def _in_order(videos: list[Placed], first: Placed | None) -> list[Placed]:
    """The files with the usual kind of name are put in order, and the odd ones follow."""
    kind, usual = max(grouped(videos, _kind_of_time).items(), key=lambda pair: len(pair[1]))
    if not kind or 2 * len(usual) <= len(videos):
        return videos
    if kind == "chapter":
        usual.sort(key=lambda one: gopro_chapter(one.file.name) or (0, 0))
    elif kind == "undated":
        usual.sort(key=lambda one: (bool(first and one.clock < first.clock), one.clock))
    else:
        starts = dict(zip(map(id, usual), _in_seconds([one.clock for one in usual]), strict=True))
        usual.sort(key=lambda one: starts[id(one)] or 0.0)
    return usual + [one for one in videos if _kind_of_time(one) != kind]


def _is_ambiguous(clock: str) -> bool:
    """Whether a time of day falls in the hour that is repeated, with nothing to say in which pass."""
    return _is_unsettled(clock) and len(instants(from_iso(clock))) > 1


def _is_unsettled(clock: str) -> bool:
    moment = from_iso(clock) if clock else None
    return bool(moment and has_date(moment) and not moment.tzinfo and is_near_clock_change(moment))


def _across_clock_change(clocks: Sequence[str], lengths: Sequence[float]) -> list[str]:
    """Gives one camera's clocks as instants, if it followed a change to or from summer time.

    It did if it has no file in the hour that is skipped, or goes twice through the hour that is repeated.
    """
    result = list(clocks)
    moments = {number: from_iso(clock) for number, clock in enumerate(clocks) if _is_unsettled(clock)}
    nights = grouped(sorted(moments, key=moments.__getitem__), lambda n: (moments[n] + 2 * DAY).astimezone().tzinfo)
    for numbers in nights.values():
        starts = [moments[number] for number in numbers]
        second = _second_pass(starts, [lengths[number] for number in numbers])
        before, after = ((starts[0] + way * 2 * DAY).astimezone().utcoffset() or timedelta() for way in (-1, 1))
        if second if after < before else all(map(instants, starts)):
            for place, number in enumerate(numbers):
                result[number] = as_clock(instants(starts[place])[-1 if place in second else 0])
    return result


def _second_pass(starts: list[datetime], lengths: list[float]) -> set[int]:
    """Tells which of the files, in the order of their names, were recorded after the clocks went back.

    A run of files was, if it begins in the repeated hour, and does so during another run or just as that one ends.
    """
    ends = [start + timedelta(seconds=length) for start, length in zip(starts, lengths, strict=True)]
    slack = timedelta(seconds=SLACK)
    runs: list[list[int]] = []
    for place, start in enumerate(starts):
        if run := next((run for run in reversed(runs) if abs(ends[run[-1]] - start) <= slack), None):
            run.append(place)
        else:
            runs.append([place])
    second: set[int] = set()
    for run in runs:
        start = starts[run[0]]
        if len(passes := instants(start)) < 2:
            continue
        others = [other for other in runs if other is not run and other[0] not in second]
        is_during = any(starts[other[0]] < start < ends[other[-1]] - OVERRUN for other in others)
        if is_during or any(abs(ends[other[-1]] - (passes[1] - passes[0]) - start) <= slack for other in others):
            second.update(run)
    return second
