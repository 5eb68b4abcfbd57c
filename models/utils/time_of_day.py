"""Times of day, as people write and read them. They may have no date.

A clock is such a time as text. Around a change of the clocks, one that is a known instant also has its offset from UTC,
which keeps order and lengths right, and is never shown.
"""

import re
import unicodedata
from collections.abc import Sequence
from datetime import date, datetime, timedelta

from ..notes import Text

NO_DATE = date(1000, 1, 1)  # a time without a date lies on this day, or near it once it has passed midnight
DAY = timedelta(days=1)
PERIOD = "(?P<period>凌晨|早上|上午|中午|下午|傍晚|晚上)?"
MERIDIEM = r"(?: ?(?P<meridiem>[ap])\.?m(?![a-z])\.?)?"
TYPED = re.compile(
    r"@? ?(?:(?P<year>\d{4})[-/.年](?P<month>\d\d?)[-/.月](?P<day>\d\d?)(?:日 ?|[ t]))?"
    + PERIOD
    + r" ?(?P<hour>\d\d?)(?:[点點时時](?P<half>半)?(?!\d)|(?= ?[ap])"
    r"|[:点點时時](?P<minute>\d\d|(?<!:)\d)(?:[:分](?P<second>\d\d?(?:\.\d+)?)秒?|分)?)" + MERIDIEM
)
HOURS = [
    *zip(("one", "two", "three", "four", "five", "six"), ("一", "二|两", "三", "四", "五", "六"), strict=True),
    *zip(("seven", "eight", "nine", "ten", "eleven", "twelve"), ("七", "八", "九", "十", "十一", "十二"), strict=True),
]
NAMED = re.compile(
    r"(?:\b(?P<lead>at|around|about|before|after|by|between|from|until) )?"
    + PERIOD
    + r"(?<![\d:-])(?P<hour>\d\d?)(?!\d)"
    r"(?:(?P<mark>[:点點])(?P<minute>\d\d)?(?::(?P<second>\d\d))?(?P<half>半)?)?(?P<o_clock> o.clock)?" + MERIDIEM
)


def parse_time_of_day(text: str) -> datetime:
    """Reads `8:20`, `08:20:00`, `8:20 pm`, `8点20` or `2026-12-25 08:20`."""
    if (match := TYPED.fullmatch(plain(text))) and (moment := from_fields(match.groupdict())):
        return moment
    raise ValueError(Text("'{text}' is not a time of day such as 8:20:00 or 2026-12-25 8:20", text=text[:80]))


def times_named(text: str) -> list[datetime]:
    """The times of day that a sentence may mean, with no date. "At three" gives both 3:00 and 15:00."""
    text = plain(text)
    for number, names in enumerate(HOURS, start=1):
        text = re.sub(rf"\b{names[0]}\b|(?<!十)(?:{names[1]})(?=[点點])", str(number), text)
    found = []
    for match in NAMED.finditer(re.sub(r"\bnoon", "12pm", text.replace("midnight", "12am"))):
        is_a_time = match["lead"] or match["mark"] or match["meridiem"] or match["o_clock"]
        if is_a_time and (moment := from_fields(match.groupdict())):
            is_open = not (match["meridiem"] or match["period"] or match["hour"][0] == "0") and moment.hour <= 12
            found.append(moment)
            if is_open:
                found.append(moment + DAY / 2)
    return found


def plain(text: str) -> str:
    """Gives the text in lower case, with ordinary digits, colons and spaces."""
    return " ".join(unicodedata.normalize("NFKC", text).lower().split())


def from_fields(fields: dict[str, str | None]) -> datetime | None:
    """Reads a pattern's named groups. Returns None unless there is such a date and such a time."""
    hour, minute, second = (float(fields.get(name) or 0) for name in ("hour", "minute", "second"))
    meridiem, period = fields.get("meridiem"), fields.get("period")
    if hour > (12 if meridiem else 24) or minute >= 60 or second >= 60 or (hour == 24 and minute + second):
        return None
    if meridiem == "a" or period == "凌晨":
        hour %= 12
    elif meridiem == "p" or period in ("下午", "傍晚"):
        hour = hour % 12 + 12
    elif (period == "晚上" and 4 < hour <= 12) or (period == "中午" and hour < 4):
        hour += 12
    try:
        day = date(*(int(fields[name] or 0) for name in ("year", "month", "day"))) if fields.get("year") else NO_DATE
    except ValueError:
        return None
    if day != NO_DATE and not 1900 <= day.year < 3000:
        return None
    if fields.get("half"):
        minute += 30
    return datetime(day.year, day.month, day.day) + timedelta(hours=hour, minutes=minute, seconds=second)


def has_date(moment: datetime) -> bool:
    return moment.year >= 1900


def nearest(moment: datetime, to: datetime) -> datetime:
    """The same time of day, on the day that brings it closest to another moment."""
    closest = moment + round((wall_time(to) - moment) / DAY) * DAY
    return min(instants(closest) or [closest.astimezone()], key=lambda one: abs(one - to)) if to.tzinfo else closest


def wall_time(moment: datetime) -> datetime:
    """What a clock on the wall shows, in this machine's time zone."""
    return moment.astimezone().replace(tzinfo=None) if moment.tzinfo else moment


def instants(wall: datetime) -> list[datetime]:
    """The instants at which a clock on the wall shows a time: none in an hour that is skipped, two in one repeated."""
    return sorted(one for one in {wall.replace(fold=fold).astimezone() for fold in (0, 1)} if wall_time(one) == wall)


def is_near_clock_change(moment: datetime) -> bool:
    return (moment - DAY).astimezone().utcoffset() != (moment + DAY).astimezone().utcoffset()


def comparable(moments: Sequence[datetime | None]) -> list[datetime | None]:
    """Once one of the moments is an instant, those with a date are all taken as instants."""
    if not any(moment and moment.tzinfo for moment in moments):
        return list(moments)
    return [moment.astimezone() if moment and has_date(moment) else moment for moment in moments]


def as_iso(moment: datetime) -> str:
    """Writes a moment for JSON: `2026-12-25T08:20:00.500`, or `08:20:00` where the date is not known."""
    text = wall_time(moment + timedelta(microseconds=500)).isoformat(timespec="milliseconds").removesuffix(".000")
    return text if has_date(moment) else text.partition("T")[2]


def as_clock(moment: datetime) -> str:
    """Writes a moment for storing: as `as_iso` does, and with its offset where that is needed."""
    if not moment.tzinfo or not is_near_clock_change(moment):
        return as_iso(moment)
    return as_iso(moment) + moment.astimezone().isoformat()[-6:]


def from_iso(text: str) -> datetime:
    return datetime.fromisoformat(text if "T" in text else f"{NO_DATE}T{text}")


def later(clock: str, seconds: float) -> str:
    """The time of day so many seconds after a clock, as `as_iso` writes it. An unknown one is empty, and stays so."""
    return clock and as_iso(from_iso(clock) + timedelta(seconds=seconds))


def advanced(clock: str, seconds: float) -> str:
    """The clock so many seconds on, for further reckoning."""
    return clock and as_clock(from_iso(clock) + timedelta(seconds=seconds))


def readable(clock: str, with_date: bool = False) -> str:
    """A clock, to the second."""
    day, _, time = clock.rpartition("T")
    return f"{day * with_date} {time[:8]}".strip()
