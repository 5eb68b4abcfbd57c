"""Tells from their paths which camera recorded each video, and in which order."""

import itertools
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from ...conversation import Attachment
from ...utils.i18n import Text
from ...utils.time_of_day import DAY, from_iso, has_date
from . import start_time
from .start_time import Reading

# Folders and words that tell why a recording was kept, or where a memory card put it, and not by which camera.
NO_CAMERAS = (
    r"(recent|saved|sentry)clips|\d{3}[a-z_][a-z_\d]{4}|normal|events?|parking|motion|continuous|manual|alarm|ro"
)
IN_A_NAME = re.compile(
    r"\[[^\]]*\]|\(\d+\)|(?<!\d)\d\d?[-_.:]\d\d?[-_.:]\d{2,4}(?!\d)( ?[ap]m)?|(gmt|utc)[-+]?\d*"  # flags, ends
    r"|(?<![a-z\d])((?=[a-f]*\d)[a-f\d]{6,}|normal|event|motion|alarm)(?![a-z\d])"  # sizes and kinds
    r"|(?<!ch)(?<!cam)(?<!\d)\d{3,}|\d+[点點时時分秒]\d*",  # serial numbers
    re.IGNORECASE,
)
CHANNEL = re.compile(r"ch|cam|ipc|通道|摄像", re.IGNORECASE)
GOPRO = re.compile(r"(?:GOPR|G[HXPLS](?P<chapter>\d\d))(?P<video>\d{4})", re.IGNORECASE)
SEPARATORS = " -_.,+~"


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
    return os.path.abspath(file.path) if file.path.name == PurePosixPath(file.name).name else file.name


def gopro_chapter(name: str) -> tuple[int, int] | None:
    """The number of the video, and that of this chapter of it."""
    found = GOPRO.fullmatch(PurePosixPath(name).stem)
    return (int(found["video"]), int(found["chapter"] or 0)) if found else None


def arrange(files: Sequence[tuple[int, Attachment]], may_reorder: bool) -> tuple[list[Placed], list[str]]:
    """The numbered files, camera by camera, and the notes on how their names were read.

    With `may_reorder`, a camera's files are put in the order of recording, where their names tell that.
    """
    paths = [path_of(file) for _, file in files]
    readings = start_time.read_names(paths)
    folders, by_folder = _by_folder(paths, readings), defaultdict(list)
    for number, folder in enumerate(folders):
        by_folder[folder].append(number)
    cameras = list(folders)
    for folder, numbers in by_folder.items():
        names = _by_name([paths[number] for number in numbers], [readings[number] for number in numbers])
        for number, name in zip(numbers, names, strict=True):
            cameras[number] = "/".join(filter(None, [folder, name]))
    are_several, notes = len(set(cameras)) > 1, list(dict.fromkeys(one.note for one in readings if one.note))
    groups: dict[str, list[Placed]] = defaultdict(list)
    for (index, file), path, reading, camera in zip(files, paths, readings, cameras, strict=True):
        label = camera if are_several else "/".join([*PurePosixPath(path).parts[:-1], *_pieces(path, reading)])
        groups[camera].append(Placed(index, file, reading.clock, camera * are_several, label))
    if may_reorder:
        first = _first_of_the_night([one for group in groups.values() for one in group])
        if first:
            name = first.file.name
            notes.append(Text("The names have no date, so they were taken to begin with '{name}'.", name=name))
        groups = {camera: _in_order(group, first) for camera, group in groups.items()}
    return [one for group in groups.values() for one in group], notes


def _by_folder(paths: list[str], readings: list[Reading]) -> list[str]:
    """The folders below the one that holds all, without those that are named for a time or that all files have."""
    parents = [PurePosixPath(path).parts[:-1] for path in paths]
    shared = _shared([parts for parts in parents if parts])  # an upload has no folder
    columns: dict[int, list[tuple[str, Reading]]] = defaultdict(list)
    for parts, reading in zip(parents, readings, strict=True):
        for depth, name in enumerate(parts[shared:]):
            columns[depth].append((name, reading))
    kept = [depth for depth, column in columns.items() if _tells_cameras_apart(column, len(paths))]
    below = (parts[shared:] for parts in parents)
    return ["/".join(parts[at] for at in kept if at < len(parts) and not _is_no_camera(parts[at])) for parts in below]


def _shared(lists: Sequence[Sequence[str]]) -> int:
    """With how many items they all begin alike."""
    return sum(1 for _ in itertools.takewhile(lambda column: len(set(column)) == 1, zip(*lists, strict=False)))


def _is_no_camera(folder: str) -> bool:
    return bool(re.fullmatch(rf"{NO_CAMERAS}|20\d\d[-_.]?\d\d|20\d{{8}}|{start_time.DATE}\D?[\d\W_T]*", folder, re.I))


def _tells_cameras_apart(column: list[tuple[str, Reading]], files: int) -> bool:
    if len(column) == files and len({name for name, _ in column}) == 1:
        return False
    timed = [(name, reading.written) for name, reading in column if reading.written]
    return not timed or not any(
        all(name.isdecimal() and len(name) in (2, 4) and int(name) == getattr(moment, field) for name, moment in timed)
        for field in ("year", "month", "day", "hour")
    )


def _pieces(path: str, reading: Reading) -> list[str]:
    """What is left of a file's name without its time and its serial numbers."""
    name = " ".join(unicodedata.normalize("NFKC", PurePosixPath(path).name).split())
    stem, (start, end) = name[: len(name) - len(PurePosixPath(name).suffix)], reading.span
    rest = IN_A_NAME.sub("/", f"{stem[:start]}/{stem[end:]}" if reading.clock else re.sub(r"\d+$", "", stem))
    return [piece for piece in (one.strip(SEPARATORS) for one in rest.split("/")) if piece]


def _by_name(paths: list[str], readings: list[Reading]) -> list[str]:
    """What tells one folder's names apart. A mere number does so only for a channel, or for files of the same time."""
    pieces = [[] if gopro_chapter(path) else _pieces(path, one) for path, one in zip(paths, readings, strict=True)]
    common = set(pieces[0]).intersection(*pieces)
    labels = _without_shared_words(["_".join(one for one in own if one not in common) for own in pieces])
    counts, clocks = Counter(labels), [reading.clock for reading in readings]
    if len(counts) < 2 or not all(clocks):
        are_cameras = len(counts) > 1 and min(counts.values()) > 1 and all(labels)
    else:
        are_numbered = len({re.sub(r"\d+", "", label) for label in labels}) == 1
        are_cameras = not are_numbered or bool(CHANNEL.search(labels[0])) or len(set(clocks)) < len(clocks)
        are_cameras = are_cameras or min(counts.values()) > 1
    return labels if are_cameras else [""] * len(paths)


def _without_shared_words(labels: list[str]) -> list[str]:
    """`NVR_ch1_main` and `NVR_ch2_main` become `ch1` and `ch2`, while `cam_1` and `cam_2` stay."""
    words = [label.split("_") for label in labels]
    first, last = (_shared([one[::way] for one in words]) for way in (1, -1))
    shorter = ["_".join(one[first : len(one) - last]) for one in words]
    return shorter if all(re.search(r"[^\W\d]", label) for label in shorter) else labels


def _first_of_the_night(videos: list[Placed]) -> Placed | None:
    """Times without a date begin after their longest pause. None if that is the one across midnight."""
    if not all(one.clock and not has_date(from_iso(one.clock)) for one in videos):
        return None
    ordered = sorted(videos, key=lambda one: one.clock)
    pauses = [from_iso(later.clock) - from_iso(earlier.clock) for earlier, later in itertools.pairwise(ordered)]
    if not pauses or max(pauses) <= DAY - (from_iso(ordered[-1].clock) - from_iso(ordered[0].clock)):
        return None
    return ordered[pauses.index(max(pauses)) + 1]


def _in_order(videos: list[Placed], first: Placed | None) -> list[Placed]:
    if all(gopro_chapter(one.file.name) for one in videos):
        return sorted(videos, key=lambda one: gopro_chapter(one.file.name) or (0, 0))
    if not all(one.clock for one in videos) or len({has_date(from_iso(one.clock)) for one in videos}) > 1:
        return videos
    return sorted(videos, key=lambda one: (bool(first and one.clock < first.clock), one.clock))
