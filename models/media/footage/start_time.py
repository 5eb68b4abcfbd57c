"""The time of day at which a video starts, from its file's name or its metadata."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime

from ...utils.time_of_day import MERIDIEM, PERIOD, as_iso, from_fields, plain

DATE = r"(?P<year>19[89]\d|20\d\d)[-_.年/]?(?P<month>\d\d|(?<=\D)\d(?=\D))[-_.月/]?(?P<day>\d\d|(?<=\D)\d(?=\D))日?"
BETWEEN = r"(?:[-_ .t/,]{1,3}|[ _](?:at|um|à|a las)[ _])"
PACKED = r"(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)"
SPACED = r"(?P<hour>\d\d?)[-_.:h/](?P<minute>\d\d)[-_.:m](?P<second>\d\d)"
CHINESE = (
    r"(?P<hour>\d\d?)[点點时時](?:(?P<minute>\d\d?)(?:分(?:(?P<second>\d\d?)秒?)?)?|(?P<half>半)|整|(?=[-~到至]\d))"
)
NAMES = [
    re.compile(rf"(?<!\d){pattern}(?!\d){MERIDIEM}(?P<zulu>z(?![a-z]))?")
    for pattern in (
        rf"{DATE}{BETWEEN}?{PACKED}(?:\d{{3}})?",  # 20261225_082000, perhaps with milliseconds
        rf"{DATE}(?:{BETWEEN}|(?<=日)){PERIOD} ?{SPACED}",  # 2026-12-25 08-20-00
        rf"(?:{DATE}{BETWEEN}?)?{PERIOD}{CHINESE}",  # 8点20
        rf"{DATE}{BETWEEN}(?P<hour>\d\d)[-.:h](?P<minute>\d\d)(?![-.:]\d)",  # 2026-12-25 08.20
        # With the year last, the day and the month come in either order, so only the time is taken.
        rf"[0-3]\d[-_.][0-3]\d[-_.]20\d\d{BETWEEN}{SPACED}",
        rf"(?P<short_year>[12]\d)(?P<month>\d\d)(?P<day>\d\d)[-_]{PACKED}",  # a dashcam's 261225-082000
        rf"{SPACED}(?=-\d\d[._:]\d\d[._:]\d\d|s(?![a-z]))",  # 08.20.00-08.25.00, 08h20m00s
    )
]
IN_UTC = ("pxl_", "gmt", "utc")  # what Pixel phones and Zoom put before a time in UTC
EARLIEST_YEAR = 1990  # a muxer that knows no time counts from 1904 or 1970


def in_name(name: str) -> str:
    """As `as_iso` writes it, or empty. A time may begin in a folder's name, but must end in the file's."""
    path = plain(name)[-300:]
    own = path.rpartition("/")[2]
    for text in dict.fromkeys([own, path]):
        for match in (match for pattern in NAMES for match in pattern.finditer(text)):
            fields = match.groupdict()
            if year := fields.get("short_year"):
                fields["year"] = f"20{year}"
            if match.end() > len(text) - len(own) and (moment := from_fields(fields)):
                is_utc = fields.get("year") and (fields["zulu"] or text[: match.start()].endswith(IN_UTC))
                return as_iso(_local(moment) if is_utc else moment)
    return ""


def in_metadata(tags: Mapping[str, str]) -> str:
    """An iPhone's own tag gives the time where it was. `creation_time` is UTC, and is put in this machine's zone."""
    tags = {name.lower(): value for name, value in tags.items()}
    for name in ("com.apple.quicktime.creationdate", "creation_time"):
        try:
            moment = datetime.fromisoformat(text := tags.get(name, "").strip())
        except ValueError:
            continue
        if EARLIEST_YEAR <= moment.year < 2100 and ":" in text:
            return as_iso(_local(moment) if name == "creation_time" else moment.replace(tzinfo=None))
    return ""


def _local(moment: datetime) -> datetime:
    return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone().replace(tzinfo=None)
