"""Splits a video's name into its time, the words that name a camera, and those that only may."""

import functools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, cast

from .start_time import Reading

# A `number` is short, as a channel's is. A `tag` is a serial number, a size, a kind of recording or someone's remark.
Role = Literal["time", "name", "number", "tag", "ignored"]
TIME = "\0"  # stands for the time while a name is split
WORDS = re.compile(
    rf"(?P<time>{TIME})"
    r"|(?P<address>(?<![\d.])(?:\d{1,3}\.){3}\d{1,3}(?!\d)|(?:192[-_]168|(?:10|172)[-_]\d{1,3})(?:[-_]\d{1,3}){2}(?!\d))"
    r"|(?P<ignored>\[[^\]\0]*\]|\(\d+\)|\bcopy\b|副本|(?:gmt|utc)[-+]?\d*|\d+[点點时時分秒]\d*"  # flags, ends
    r"|(?<!\d)\d\d?[-_.:]\d\d?[-_.:]\d{2,4}(?!\d)(?: ?[ap]m)?(?!.*\0))"
    r"|(?P<channel>(?:cam(?:era)?|ch(?:annel)?|ipc|通道|摄像[头机]?)[-_ ]?\d{1,4}(?!\d))"
    r"|(?P<tag>(?<![a-z\d])(?:(?=[a-f]*\d)[a-f\d]{6,}|normal|event|motion|alarm)(?![a-z\d])|\d{3,}"
    # Dashcams mark why a file was kept: before its time, or before the letter for front, rear or interior.
    rf"|(?-i:^(?:NO|EV|PA|LA|REC|EVT|MOT|PAK|MAN|SOS|FILE|EMER|PARK)(?=_?{TIME})|(?<![A-Za-z])[NEPMITBOXG](?=[FRI]$)))"
    r"|(?P<number>\d+)"
    r"|(?P<name>[^-_.,+~ \d\0]+)",
    re.IGNORECASE,
)
ROLES = {"address": "name", "channel": "name"}
RANDOM_ENDING = re.compile(r"(?<=[-_])[a-z\d]{6,}$")
GOPRO = re.compile(r"(?:GOPR|G[HXPLS](?P<chapter>\d\d))(?P<video>\d{4})", re.IGNORECASE)
Shape = tuple[str, ...]


@dataclass(frozen=True)
class Word:
    text: str
    role: Role
    before: str = ""  # what separates it from the word before


@dataclass(frozen=True)
class Name:
    words: tuple[Word, ...]

    @functools.cached_property
    def shape(self) -> Shape:
        """The words that all of one camera's files have alike."""
        return tuple(word.text for word in self.words if word.role in ("time", "name"))

    @functools.cached_property
    def variables(self) -> list[Word]:
        return [word for word in self.words if word.role in ("number", "tag")]

    def variable(self, column: int) -> str:
        return "".join(word.text for word in self.variables[column : column + 1])

    def pieces(self, columns: Sequence[int] = ()) -> tuple[str, ...]:
        """The runs of words that name the camera, with the variables of these columns among them."""
        kept = {id(word) for column, word in enumerate(self.variables) if column in columns}
        pieces = [""]
        for word in self.words:
            if word.role == "name" or id(word) in kept:
                pieces[-1] += word.before + word.text if pieces[-1] else word.text
            else:
                pieces.append("")
        return tuple(filter(None, pieces))


def gopro_chapter(name: str) -> tuple[int, int] | None:
    """The number of the video, and that of this chapter of it."""
    found = GOPRO.fullmatch(os.path.splitext(os.path.basename(name))[0])
    return (int(found["video"]), int(found["chapter"] or 0)) if found else None


def split(paths: Sequence[str], readings: Sequence[Reading]) -> list[Name]:
    """The names are split together, since only the others show what is random in one, or was added to it."""
    stems = [_stem(path, reading) for path, reading in zip(paths, readings, strict=True)]
    names = [
        _words(stem if TIME in stem else stem.rstrip("0123456789")) for stem in _without_random_endings(stems, readings)
    ]
    shapes = Counter(name.shape for name in names)
    return [_without_remark(name, shapes) for name in names]


def _stem(path: str, reading: Reading) -> str:
    if gopro_chapter(path):
        return "GoPro"
    name = " ".join(unicodedata.normalize("NFKC", os.path.basename(path)).split())
    stem, _ = os.path.splitext(name)
    start, end = reading.span
    return stem[:start] + TIME + stem[end:] if reading.clock else stem


def _without_random_endings(stems: list[str], readings: Sequence[Reading]) -> list[str]:
    """An ending that no other name has is random if it follows a whole time range, or if its like are plainly so."""
    endings = [RANDOM_ENDING.search(stem) for stem in stems]
    counts = Counter(ending[0] for ending in endings if ending)
    jumbled = {len(text) for text, count in counts.items() if count == 1 and re.search(r"[a-z]\d+[a-z]|^\d[a-z]", text)}

    def shortened(stem: str, ending: re.Match[str] | None, reading: Reading) -> str:
        if not ending or counts[ending[0]] > 1 or stem.startswith(TIME):
            return stem
        rest = stem[: ending.start() - 1]
        is_random = len(ending[0]) in jumbled or (reading.has_end and rest.endswith(TIME) and not ending[0].isdecimal())
        return rest if is_random else stem

    return list(map(shortened, stems, endings, readings))


@functools.lru_cache(1024)  # a camera's names differ only in their times
def _words(stem: str) -> Name:
    words, end = [], 0
    for match in WORDS.finditer(stem):
        role = cast(Role, ROLES.get(match.lastgroup or "", match.lastgroup))
        words.append(Word(match[0], role, stem[end : match.start()]))
        end = match.end()
    return Name(tuple(words))


def _without_remark(name: Name, shapes: Counter[Shape]) -> Name:
    """A rare name that is a commoner one with words added, such as `…-front_thief`, has those words as one tag."""
    shape, count = name.shape, shapes[name.shape]
    if TIME not in shape:
        return name
    places = [place for place, word in enumerate(name.words) if word.role in ("time", "name")]
    time = shape.index(TIME)
    for length in range(len(shape) - 1, time, -1):
        if shapes[shape[:length]] > count or shapes[shape[:length]] == count == 1:
            return _with_tag(name.words[: places[length]], name.words[places[length] :])
    if time and count == 1 and shapes[shape[time:]] > 1:
        return _with_tag(name.words[places[time] :], name.words[: places[time]])
    return name


def _with_tag(words: tuple[Word, ...], remark: tuple[Word, ...]) -> Name:
    text = remark[0].text + "".join(word.before + word.text for word in remark[1:])
    return Name((*words, replace(remark[0], text=text, role="tag", before=remark[0].before or "_")))
