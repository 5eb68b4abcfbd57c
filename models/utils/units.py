"""Sizes and times, as people write and read them."""

import re
import unicodedata

from ..notes import Text

KIB, MIB, GIB = 2**10, 2**20, 2**30
LONGEST_TIME = 10**10  # seconds, or over 300 years
UNITS = {"": 1, "k": KIB, "m": MIB, "g": GIB, "t": 2**40}


def parse_size(text: str) -> int:
    """`24GB` and `24GiB` are the same, as they are on a card's box."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])(?:i?b)?|b)", text.strip().lower())
    if not match and text.strip() != "0":
        raise ValueError(f"'{text[:80]}' is not a size such as 512MiB or 24GiB")
    return int(float(match[1]) * UNITS[match[2] or ""]) if match else 0


def format_size(size: float) -> str:
    for name, unit in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if abs(size) >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size:.0f} B"


def ungroup(text: str) -> str:
    """`32,768` as `32768`. Anything but digits in groups of three is left for the caller to judge."""
    text = unicodedata.normalize("NFKC", text).strip()
    return re.sub(r"\D", "", text) if re.fullmatch(r"\d{1,3}([, ']\d{3})+", text) else text


def parse_time(text: str) -> float:
    """Seconds, from `90`, `1:30` or `0:01:30.5`."""
    if re.fullmatch(r"(\d+:){0,2}\d+(\.\d+)?", text.strip()):
        seconds = sum(float(part) * 60**place for place, part in enumerate(reversed(text.split(":"))))
        if seconds <= LONGEST_TIME:
            return seconds
    raise ValueError(Text("'{text}' is not a time such as 90 or 1:30", text=text[:80]))


def format_time(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{rest:02d}" if hours else f"{minutes}:{rest:02d}"
