"""The names under which files are downloaded."""

import re
from urllib.parse import quote

LONGEST_STEM = 200  # bytes; file systems allow 255 for the whole name


def named(name: str) -> dict[str, str]:
    """The header that gives a download its name. A client that knows only ASCII gets the plain form."""
    name = re.sub(r"[\x00-\x1f\x7f-\x9f/\\\ud800-\udfff]", "_", name).strip() or "file"
    plain = re.sub(r"[^A-Za-z0-9 ._()-]", "_", name)
    return {"content-disposition": f"attachment; filename=\"{plain}\"; filename*=UTF-8''{quote(name, safe='')}"}


def part_name(original: str, details: list[str], ending: str) -> str:
    """`door_0m12.4s.jpg`, from `door.mp4`."""
    stem = re.sub(r"(?<=.)\.\w{1,5}$", "", original).encode(errors="replace")[:LONGEST_STEM].decode(errors="ignore")
    return "_".join([stem, *details]) + ending


def moment(seconds: float) -> str:
    """Without colons, which Windows does not allow in a name."""
    minutes, hundredths = divmod(round(seconds * 100), 6000)
    rest = f"{hundredths / 100:05.2f}".rstrip("0").rstrip(".") + "s"
    return f"{minutes // 60}h{minutes % 60:02d}m{rest}" if minutes >= 60 else f"{minutes}m{rest}"
