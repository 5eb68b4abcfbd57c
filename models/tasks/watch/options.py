"""What a watch is asked, and what it tells."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote, unquote

from pydantic import BeforeValidator, Field

from ...errors import UserError
from ...protocol.sampling import as_list
from ...results import Result, optional
from ...settings import Options, Seconds
from ..phrases import is_open_question

Texts = Annotated[tuple[str, ...], BeforeValidator(as_list)]
NAMED = re.compile(r"(?:(?P<name>[^=/:]+)=)?(?P<place>.*)", re.DOTALL)
# A password may hold any character, so the host follows the last @. A port and a path are no password.
STREAM = re.compile(
    r"(?P<scheme>\w+://)(?:(?P<user>[^/:?]*)(?::(?!\d*/[^@]*[?=])(?P<password>.*))?@)?(?P<rest>.*)", re.DOTALL
)
SCHEMES = ("rtsp://", "rtsps://", "http://", "https://")


@dataclass(frozen=True)
class Source:
    name: str
    identity: str  # which stays the same when a password is changed
    folder: Path | None = None
    url: str = field(default="", repr=False)
    is_named: bool = False

    @classmethod
    def parse(cls, text: str) -> "Source":
        named = NAMED.fullmatch(text.strip())
        assert named
        name, place = (None, text) if os.path.isdir(text) else (named["name"], named["place"])
        if not (stream := STREAM.fullmatch(place)):
            if not place or not os.path.isdir(folder := os.path.realpath(os.path.expanduser(place))):
                shown = "A source" if re.search("[@?]", place) else f"'{place}'"
                raise UserError("{name} is neither a folder nor a stream such as gate=rtsp://camera/live.", name=shown)
            return cls(name or os.path.basename(folder), folder, Path(folder), is_named=bool(name))
        name = name or re.split("[/?]", stream["rest"])[0].rpartition("@")[2]
        if (scheme := stream["scheme"].lower()) not in SCHEMES:
            raise UserError("The stream '{name}' must begin with rtsp:// or http://.", name=name)
        secrets = [quote(unquote(one), safe="") for one in (stream["user"], stream["password"]) if one is not None]
        url = scheme + (":".join(secrets) + "@" if secrets else "") + stream["rest"]
        return cls(name, f"{name} {re.split('[/?]', stream['rest'])[0]}", url=url)


class WatchOptions(Options):
    watch: Texts = Field((), repr=False)  # the sources
    find: Texts = ()
    notify: Texts = Field((), repr=False)
    cooldown: Seconds = 60
    clips: Path | None = None
    buffer: Seconds = Field(60, ge=10)

    @property
    def things(self) -> list[str]:
        return list(dict.fromkeys(filter(None, map(str.strip, self.find))))

    def sources(self) -> list[Source]:
        """Checks the options, and gives the sources."""
        sources = [*map(Source.parse, self.watch)]
        if not sources:
            raise UserError("Name a recorder's folder, or a stream such as gate=rtsp://camera/live.")
        if not self.things:
            raise UserError("Say what to watch for, with {@find}.")
        if any(map(is_open_question, self.things)):
            raise UserError("{@find} takes a thing, such as 'a car', or a question with a yes or a no for each frame.")
        names = [source.name for source in sources]
        if twice := next((name for name in names if names.count(name) > 1), ""):
            raise UserError("Two sources are called '{name}'. Give each its own name, as NAME=SOURCE.", name=twice)
        return sources


class Event(Result):
    """What a watch tells. From `offline` to `online`, and from a `behind` to its `until`, a camera was not watched."""

    event: Literal["match", "offline", "online", "behind"]
    camera: str
    find: str | None = optional()
    clock: str
    until: str | None = optional()
    score: float | None = optional()
    text: str
    clip: str | None = optional()
