"""The time of day at which a video starts, from its file's name or its metadata."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone

from ...notes import Note
from ...utils.time_of_day import MERIDIEM, PERIOD, as_clock, from_fields, has_date, plain

DATE = r"(?P<year>19[89]\d|20\d\d)[-_.年/]?(?P<month>\d\d|(?<=\D)\d(?=\D))[-_.月/]?(?P<day>\d\d|(?<=\D)\d(?=\D))日?"
BETWEEN = r"(?:[-_ .t/,]{1,3}|[ _](?:at|um|à|a las)[ _])"
PACKED = r"(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)"
SPACED = r"(?P<hour>\d\d?)[-_.:h/](?P<minute>\d\d)[-_.:m](?P<second>\d\d)"
CHINESE = (
    r"(?P<hour>\d\d?)[点點时時](?:(?P<minute>\d\d?)(?:分(?:(?P<second>\d\d?)秒?)?)?|(?P<half>半)|整|(?=[-~到至]\d))"
)
YEAR_LAST = r"(?P<first>[0-3]?\d)[-_.](?P<other>[0-3]?\d)[-_.](?P<last_year>20\d\d)"
DAY_FOLDER = r"(?P<year>20\d\d)-?(?P<month>\d\d)-?(?P<day>\d\d)"
ZONE = (  # after a minus, only what cannot well be a serial number or the time of the end
    r"(?P<zone>z(?![a-z])| ?(?:gmt|utc)(?:[-+]\d\d?(?:[:_]?[03]0)?)?(?![a-z\d])|\+[01]\d[-:_]?(?:[03]0|45)(?!\d)"
    r"|(?:(?<=t\d\d\D\d\d\D\d\d)|(?<=\.\d\d\.\d\d)|(?<=t\d{6}))-(?:0[3-9]|10)[:_]?[03]0(?![-_.:]?\d))?"
)
NAMES = [
    re.compile(rf"(?<!\d){pattern}(?!\d){MERIDIEM}{ZONE}")
    for pattern in (
        # Frigate's day/hour/camera/minute.second, which is in UTC.
        rf"{DAY_FOLDER}/(?P<hour>\d\d)/(?P<frigate>[^/]+)/(?P<minute>\d\d)\.(?P<second>\d\d)(?=(?:[^\d./][^/]*)?\.mp4$)",
        rf"{DATE}{BETWEEN}?{PACKED}(?:\d{{3}})?",  # 20261225_082000, perhaps with milliseconds
        rf"{DATE}(?:{BETWEEN}|(?<=日)){PERIOD} ?{SPACED}",  # 2026-12-25 08-20-00
        rf"(?:{DATE}{BETWEEN}?)?{PERIOD}{CHINESE}",  # 8点20
        rf"{DATE}{BETWEEN}(?P<hour>\d\d)[-.:h](?P<minute>\d\d)(?![-.:]\d)",  # 2026-12-25 08.20
        rf"{DATE}_(?P<hour>\d\d)_(?P<minute>\d\d)(?=__|\.\w+$)",  # 2026_12_25_08_20__2026_12_25_08_30
        rf"{YEAR_LAST}{BETWEEN}{SPACED}",  # 3-4-2026, 9.05.30pm
        rf"(?P<short_year>[12]\d)(?P<month>\d\d)(?P<day>\d\d)[-_]{PACKED}",  # a dashcam's 261225-082000
        rf"{SPACED}(?=-\d\d[._:]\d\d[._:]\d\d|s(?![a-z]))",  # 08.20.00-08.25.00, 08h20m00s
        rf"{DAY_FOLDER}/?(?P<hour>\d\d)/(?P<minute>\d\d)(?:m(?P<second>\d\d)s|(?=\.\w+$))",  # Xiaomi's and Wyze's
        r"(?P<year>20\d\d)y(?P<month>\d\d)m(?P<day>\d\d)d(?P<hour>\d\d)h/"  # Yi's, which ends with its length
        r"(?:e\d)?(?P<minute>\d\d)m(?P<second>\d\d)s\d*",
    )
]
# These may as well be a date or a serial number, so they count only where a folder or the other names bear them out.
# GoPro's GX010041 is never one.
BARE = [
    re.compile(rf"(?<!\d|(?<=g)[hxpls])(?<!\d[-_.]){pattern}(?![-_.]?\d){MERIDIEM}") for pattern in (SPACED, PACKED)
]
UNIX = re.compile(r"(?<![a-z\d])(?P<unix>1[4-9]\d{8})(?:(?P<milli>\d{3})|(?P<fraction>\.\d+))?(?![a-z\d])")
UNTIL = re.compile(r"[-_ ~]*(?:to[-_ ]+)?")  # between the times of the start and the end
IN_FOLDER = re.compile(rf"(?<!\d){DATE}(?!\d)")
FOLDERS = 4  # above a file, in which its date is looked for
LEAST_APART = 5  # seconds between names of six digits, for those to be times and not serial numbers
IN_UTC = ("pxl_", "gmt", "utc")  # what Pixel phones and Zoom put before a time in UTC
EARLIEST_YEAR = 1990  # a muxer that knows no time counts from 1904 or 1970
AS_FRIGATE = Note(
    "The folders were read as Frigate's: day, hour, camera, then minute and second, all in UTC.", "names_read"
)
MONTH_FIRST = Note(
    "Dates such as 3-4-2026 were read with the month first.[ If that is wrong, correct it ({@clock}).]", "names_read"
)
DAY_FIRST = Note(
    "Dates such as 3-4-2026 were read with the day first.[ If that is wrong, correct it ({@clock}).]", "names_read"
)
AS_UNIX = Note("Numbers such as 1768461600 were read as Unix time.", "names_read")
AS_TIMES = Note("Names such as 08-20-00 were read as hour, minute and second.", "names_read")


@dataclass(frozen=True)
class Reading:
    """What a path tells of when its video starts."""

    clock: str = ""  # as `as_clock` writes it
    written: datetime | None = None  # as the path has it, which may be in UTC
    span: tuple[int, int] = (0, 0)  # of the time in the file's own name, once that is `plain`
    note: Note | None = None  # which reading was taken, where there are several
    has_end: bool = False  # whether the span goes on to the time of the end


def read_names(paths: Sequence[str]) -> list[Reading]:
    """The paths are read together, since one name may settle what another leaves open.

    A time may begin in a folder's name, but must end in the file's.
    """
    texts = [plain("/".join(path.split("/")[-FOLDERS - 1 :]))[-300:] for path in paths]
    matches = [_first_match(text, NAMES) for text in texts]
    bare = [None if match else _first_match(text, BARE) for text, match in zip(texts, matches, strict=True)]
    are_times = _are_times([match for match in bare if match])
    order = _order_of_dates([match for match in matches if match and match.groupdict().get("last_year")])
    readings = []
    for text, match, guess, unix in zip(texts, matches, bare, _unix_times(texts), strict=True):
        if guess and (are_times or (_folders_date(text) and guess.re is BARE[0])):
            readings.append(_reading(text, guess, None, None if _folders_date(text) else AS_TIMES))
        elif match:
            readings.append(_reading(text, match, *(order if match.groupdict().get("last_year") else (None, None))))
        else:
            readings.append(unix)
    return readings


def _unix_times(paths: list[str]) -> list[Reading]:
    """Numbers that count up one by one are serial numbers, and a lone one of 13 digits is an app's time of saving."""
    matches = [UNIX.search(path, path.rfind("/") + 1) for path in paths]
    seconds = sorted({int(match["unix"]) for match in matches if match})
    is_serial = len(seconds) > 1 and all(later - earlier == 1 for earlier, later in itertools.pairwise(seconds))
    is_alone = sum(map(bool, matches)) == 1

    def reading(match: re.Match[str]) -> Reading:
        span, has_end = _span(match)
        if not has_end and (is_serial or (is_alone and match["milli"])):
            return Reading()
        moment = datetime.fromtimestamp(float(match["unix"] + (match["fraction"] or f".{match['milli'] or 0}")), UTC)
        return Reading(as_clock(moment), moment, span, AS_UNIX, has_end)

    return [reading(match) if match else Reading() for match in matches]


def _span(match: re.Match[str]) -> tuple[tuple[int, int], bool]:
    """Where the file's own name has its time, and whether that of its end follows, which the span then takes in."""
    path, own = match.string, match.string.rfind("/") + 1
    until = UNTIL.match(path, match.end())
    end = match.re.match(path, until.end()) if until else None
    return (max(0, match.start() - own), (end or match).end() - own), bool(end)


def _first_match(path: str, patterns: Sequence[re.Pattern[str]]) -> re.Match[str] | None:
    own = path.rfind("/") + 1
    for start in dict.fromkeys([own, 0] if patterns is NAMES else [own]):
        for match in (match for pattern in patterns for match in pattern.finditer(path, start)):
            if match.end() > own and from_fields(_fields(match)):
                return match
    return None


def _fields(match: re.Match[str]) -> dict[str, str | None]:
    fields = match.groupdict()
    return fields | ({"year": f"20{year}"} if (year := fields.get("short_year")) else {})


def _folders_date(path: str) -> dict[str, str | None]:
    """Gives the date of the nearest folder that is named for a day."""
    dates = [match.groupdict() for match in IN_FOLDER.finditer(path.rpartition("/")[0])]
    return next((fields for fields in reversed(dates) if from_fields(fields)), {})


def _are_times(matches: list[re.Match[str]]) -> bool:
    numbers = sorted({tuple(int(match[name]) for name in ("hour", "minute", "second")) for match in matches})
    if any(match.re is BARE[1] for match in matches):
        seconds = [3600 * hour + 60 * minute + second for hour, minute, second in numbers]
        is_spaced = all(later - earlier >= LEAST_APART for earlier, later in itertools.pairwise(seconds))
        if not is_spaced or (len(numbers) < 2 and not _folders_date(matches[0].string)):
            return False
        if all(_folders_date(match.string) for match in matches):
            return True
    return len(numbers) > 1 and not all(_may_be_date(*three) for three in numbers)


def _may_be_date(first: int, second: int, third: int) -> bool:
    orders = ((second, third), (second, first), (first, second))  # the month and the day, wherever the year is
    return any(1 <= month <= 12 and 1 <= day <= 31 for month, day in orders)


def _order_of_dates(matches: list[re.Match[str]]) -> tuple[bool | None, Note | None]:
    """Whether the month comes first in dates that end with the year, or None if only their times are taken."""
    pairs = {(int(match["first"]), int(match["other"]), match["last_year"]) for match in matches}
    is_american = any(match["meridiem"] for match in matches)
    if len(pairs) < 2 and not is_american:
        return None, None
    if any(max(pair[:2]) > 12 for pair in pairs):
        return all(pair[0] <= 12 for pair in pairs), None
    return is_american, MONTH_FIRST if is_american else DAY_FIRST


def _reading(path: str, match: re.Match[str], is_month_first: bool | None, note: Note | None) -> Reading:
    fields = _fields(match)
    if fields.get("last_year") and is_month_first is not None:
        month, day = (match["first"], match["other"])[:: 1 if is_month_first else -1]
        dated = fields | {"year": match["last_year"], "month": month, "day": day}
    else:
        dated = fields if fields.get("year") else fields | _folders_date(path)
    moment = from_fields(dated) or from_fields(fields)
    assert moment
    is_frigate, zone = bool(fields.get("frigate")), fields.get("zone")
    is_instant = has_date(moment) and (is_frigate or zone or path[: match.start()].endswith(IN_UTC))
    clock = as_clock(moment.replace(tzinfo=_zone(zone or "")) if is_instant else moment)
    span, has_end = _span(match)
    return Reading(clock, moment, span, AS_FRIGATE if is_frigate else note, has_end)


def _zone(text: str) -> timezone:
    """The zone of `+0100`, `-08_00` or `gmt+1`, and UTC for a text with no offset."""
    if not (offset := re.search(r"([-+])(\d\d?)[-:_]?(\d\d)?$", text)) or int(offset[2]) > 14:
        return UTC
    return timezone(int(f"{offset[1]}1") * timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0)))


def in_metadata(tags: Mapping[str, str]) -> str:
    """An iPhone's own tag gives the time where it was. `creation_time` is UTC, and is put in this machine's zone."""
    tags = {name.lower(): value for name, value in tags.items()}
    for name in ("com.apple.quicktime.creationdate", "creation_time"):
        try:
            moment = datetime.fromisoformat(text := tags.get(name, "").strip())
        except ValueError:
            continue
        if EARLIEST_YEAR <= moment.year < 2100 and ":" in text:
            return as_clock(moment.replace(tzinfo=(moment.tzinfo or UTC) if name == "creation_time" else None))
    return ""
