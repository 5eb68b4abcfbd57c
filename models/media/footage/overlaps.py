"""Tells the cameras of one folder apart, by their names and by the rule that a camera records one file at a time."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from .names import TIME, Name

SLACK = 2.0  # seconds by which files that follow one another may seem to overlap, or to be apart
Pieces = tuple[str, ...]
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True, eq=False)
class Clip:
    name: Name
    start: float | None  # in seconds on one clock, where the name tells it
    length: float  # 0 while it is not known

    @property
    def end(self) -> float:
        return (self.start or 0.0) + self.length

    def overlaps(self, later: "Clip") -> bool:
        """Clips of motion begin a little early, so it takes half of the shorter one."""
        shared = self.end - (later.start or 0.0)
        return self.start == later.start or 2 * shared >= min(self.length, later.length) > 0


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def camera_names(clips: Sequence[Clip]) -> list[str]:
    """Gives each clip's camera. It is empty if there is only one, and for an odd file that tells of none."""
    found: dict[Clip, Pieces] = {}
    for alike in grouped(clips, lambda clip: clip.name.shape).values():
        found |= _told_apart(alike)
    cameras = grouped(clips, found.__getitem__)
    cameras = {pieces: own for pieces, own in cameras.items() if _is_camera(pieces, own)}
    if not any(clip.start is not None for clip in clips) and 3 * sum(map(len, cameras.values())) <= 2 * len(clips):
        cameras = {}
    for pieces, own in list(cameras.items()):
        if len(own) == 1 and (home := _whose_hole(own[0], cameras)) is not None:
            cameras[home] += cameras.pop(pieces)
    labels = _shortened(cameras) if len(cameras) > 1 else {}
    named = {clip: label for pieces, label in labels.items() for clip in cameras[pieces]}
    return [named.get(clip, "") for clip in clips]


def _is_camera(pieces: Pieces, clips: list[Clip]) -> bool:
    """Without a time, a name must recur to be a camera's, and not merely be the same file's in each folder."""
    if any(TIME in clip.name.shape for clip in clips):
        return True
    return bool(pieces) and len(clips) > 1


def _told_apart(clips: list[Clip]) -> dict[Clip, Pieces]:
    """Names of one shape differ only in their variables, of which a few may stand for the camera."""
    columns = range(max(len(clip.name.variables) for clip in clips))
    channels = [column for column in columns if _is_channel(clips, column)]
    found: dict[Clip, Pieces] = {}
    for pieces, own in grouped(clips, lambda clip: clip.name.pieces(channels)).items():
        lanes = _lanes(own)
        column = _explaining(own, columns)
        if column is None:
            found |= dict.fromkeys(own, pieces)
        elif len(_by_value(own, column)) < max(2 * len(lanes), len(own) // 2 + 1):
            found |= {clip: clip.name.pieces([*channels, column]) for clip in own}
        elif 4 * _overlapping(own) >= len(own):  # the cameras draw their serial numbers from one count
            found |= {clip: (*pieces, str(number)) for number, lane in enumerate(lanes, start=1) for clip in lane}
        else:
            found |= dict.fromkeys(own, pieces)
    return found


def _by_value(clips: list[Clip], column: int) -> dict[str, list[Clip]]:
    return grouped(clips, lambda clip: clip.name.variable(column))


def _is_channel(clips: list[Clip], column: int) -> bool:
    """A short number that recurs is a channel's, while one that counts up is a serial number."""
    numbers = [
        word.text for clip in clips for word in clip.name.variables[column : column + 1] if word.role == "number"
    ]
    counts = Counter(numbers)
    return 2 * len(numbers) > len(clips) and (len(counts) == 1 or 2 * len(counts) <= len(numbers))


def _lanes(clips: list[Clip]) -> list[list[Clip]]:
    """The clips in as few sequences as hold no overlap."""
    lanes: list[list[Clip]] = []
    for clip in sorted((clip for clip in clips if clip.start is not None), key=lambda clip: clip.start or 0.0):
        if lane := next((lane for lane in lanes if not lane[-1].overlaps(clip)), None):
            lane.append(clip)
        else:
            lanes.append([clip])
    return lanes


def _overlapping(clips: list[Clip]) -> int:
    return sum(map(len, _lanes(clips)[1:]))


def _explaining(clips: list[Clip], columns: range) -> int | None:
    """The column with the fewest values that accounts for most of the overlaps. A copy differs in no column."""
    if not (overlapping := _overlapping(clips)):
        return None
    splits = {column: _by_value(clips, column).values() for column in columns}
    good = [column for column, parts in splits.items() if 2 * sum(map(_overlapping, parts)) <= overlapping]
    return min(good, key=lambda column: len(splits[column]), default=None)


def _whose_hole(clip: Clip, cameras: dict[Pieces, list[Clip]]) -> Pieces | None:
    """The camera from whose run this clip is missing, as after it was renamed.

    The clip must meet the run at both of its ends, or at one if it still has that camera's name in its own.
    """
    if clip.start is None or clip.length <= SLACK:
        return None
    for pieces, own in cameras.items():
        starts = [one.start for one in own if one.start is not None]
        if len(starts) < 2 or any(one.start is not None and _is_during(clip, one) for one in own):
            continue
        meets = any(abs(one.end - clip.start) <= SLACK for one in own) + any(
            abs(at - clip.end) <= SLACK for at in starts
        )
        if meets + (set(own[0].name.shape) < set(clip.name.shape)) > 1:
            return pieces
    return None


def _is_during(clip: Clip, other: Clip) -> bool:
    return min(clip.end, other.end) - max(clip.start or 0.0, other.start or 0.0) > SLACK


def _shortened(cameras: dict[Pieces, list[Clip]]) -> dict[Pieces, str]:
    """`NVR_ch1_main` and `NVR_ch2_main` become `ch1` and `ch2`, while `cam_1` and `cam_2` stay."""
    usual = [pieces for pieces, own in cameras.items() if len(own) > 1]
    usual = usual if len(usual) > 1 else list(cameras)
    common = set(usual[0]).intersection(*usual)
    words = {pieces: "_".join(one for one in pieces if one not in common).split("_") for pieces in cameras}
    head = shared_start([words[pieces] for pieces in usual])
    tail = shared_start([words[pieces][::-1] for pieces in usual])[::-1]

    def trimmed(own: list[str]) -> str:
        is_alike = own[: len(head)] == head and own[len(own) - len(tail) :] == tail
        return "_".join(own[len(head) : len(own) - len(tail)] if is_alike else own)

    shorter = {pieces: trimmed(own) for pieces, own in words.items()}
    if all(re.search(r"[^\W\d]", label) for label in shorter.values()):
        return shorter
    return {pieces: "_".join(own) or "_".join(pieces) for pieces, own in words.items()}


def shared_start(lists: Sequence[Sequence[str]]) -> list[str]:
    start = []
    for column in zip(*lists, strict=False):
        if len(set(column)) > 1:
            break
        start.append(column[0])
    return start
