"""Reads an API request without holding its media in memory: each media part's base64 goes straight to a file."""

import binascii
import contextlib
import json
import re
import secrets
from collections.abc import AsyncIterator
from pathlib import Path

from models import limits
from models.errors import UserError
from models.protocol.reader import FRAMES_HEADER
from models.utils.scratch import Scratch
from models.utils.units import MIB, format_size
from webapp.http import bodies

LONGEST_JSON = 16 * MIB  # of everything but the media
STRUCTURE = re.compile(rb'["{}\[\],]')
IN_A_STRING = re.compile(rb'(?:[^"\\]++|\\u[0-9a-fA-F]{4}|\\[^u])*+')  # it stops before an escape that is cut short
LONGEST_ESCAPE, LONGEST_KEY, LONGEST_HEADER = 6, 200, 2000  # as they are written, with escapes
# Where a part may have media. `/*` stands for any item of a list, which there is a video's frames.
PART, PART_DEPTH = r"(?:messages|input)/\*/(?:content|output)/\*", 4
MEDIA = re.compile(rf"{PART}(/((image|video)(_url)?|file(_url)?))?(/url|/file_data|(?(1)|(?!)))(?P<frame>/\*)?")
HEADER = re.compile(r"data:[^,]{0,200};base64,")
BARE_BASE64 = re.compile(r"(?=[A-Za-z0-9+/]{8})")


def too_many_frames() -> UserError:
    return UserError("The request lists more than {limit:,} frames.", "too_large", limit=limits.LISTED_FRAMES)


class Spool:
    """After `read`, the JSON has a key of `files`, or of `frames`, wherever a part had base64."""

    def __init__(self, folder: Path, largest: int, most: int) -> None:
        self.folder, self.largest, self.most = folder, largest, most
        self.files: dict[str, Path] = {}
        self.frames: dict[str, list[Path]] = {}
        self._scratch: Scratch | None = None
        self._json = bytearray()
        self._attachments = self._listed_frames = 0
        self._size: int | None = None  # of the present part's media, which may be a list of frames

    async def read(self, chunks: AsyncIterator[bytes]) -> bytes:
        """It follows the JSON's structure only so far as to know where each string is. The parser judges the rest."""
        self._input, values = _Input(chunks), 0
        path: list[str | None] = []  # for each open list `*`, and for each open object its key, once that is read
        while mark := await self._copy_to_next_mark():
            if (values := values + (mark in b",[{")) > bodies.MOST_VALUES:
                raise bodies.too_many_values()
            if mark == b'"' and path[-1:] == [None]:
                path[-1] = await self._copy_key()
            elif mark == b'"':
                await self._take_string("/".join(map(str, path[:8])))
            elif mark in b"[{":
                self._size = None if len(path) == PART_DEPTH else self._size
                path.append("*" if mark == b"[" else None)
            elif mark in b"]}":
                del path[-1:]
            elif path and path[-1] != "*":
                path[-1] = None
        return bytes(self._json)

    def new_path(self) -> Path:
        """Gives the path for a file that lasts until `close`."""
        if self._scratch is None:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._scratch = Scratch(self.folder)
        return self._scratch.path / secrets.token_hex(16)

    def close(self) -> None:
        if self._scratch:
            self._scratch.close()

    def _copy(self, text: bytes) -> None:
        self._json += text
        if len(self._json) > LONGEST_JSON:
            raise UserError(f"Without its media, the request is over {format_size(LONGEST_JSON)}.", "too_large")

    async def _copy_to_next_mark(self) -> bytes:
        source = self._input
        while not (found := STRUCTURE.search(source.buffer, source.place)):
            self._copy(source.take(len(source.buffer)))
            if not await source.fill():
                return b""
        self._copy(source.take(found.end()))
        return found[0]

    async def _copy_string(self, start: bytes, rest: AsyncIterator[bytes]) -> None:
        self._copy(start)
        async for piece in rest:
            self._copy(piece)
        self._copy(b'"')

    async def _copy_key(self) -> str:
        await self._copy_string(start := await _start_of(pieces := self._input.string(), LONGEST_KEY), pieces)
        return "" if len(start) >= LONGEST_KEY else re.sub("[*/]", "_", _unescaped(start))

    async def _take_string(self, where: str) -> None:
        pieces = self._input.string()
        if not (media := MEDIA.fullmatch(where)):
            return await self._copy_string(b"", pieces)
        text = _unescaped(start := await _start_of(pieces, LONGEST_HEADER))
        if not (header := HEADER.match(text) or (where.endswith("file_data") and BARE_BASE64.match(text))):
            return await self._copy_string(start, pieces)
        is_list = bool(FRAMES_HEADER.match(text)) and not media["frame"]
        paths = await self._save(text[header.end() :], pieces, is_list, is_list or bool(media["frame"]))
        if is_list:
            self.frames[paths[0].name] = paths
        else:
            self.files[paths[0].name] = paths[0]
        return self._copy(f'{paths[0].name}"'.encode())

    async def _save(self, text: str, rest: AsyncIterator[bytes], is_list: bool, are_frames: bool) -> list[Path]:
        if self._size is None:
            if self._attachments == self.most:
                raise UserError(f"The conversation has more attachments than --max-attachments, {self.most}.")
            self._attachments, self._size = self._attachments + 1, 0
        paths, carried = [self._new_file(are_frames)], ""
        while True:
            *finished, last = (carried + text.replace("\n", "").replace("\r", "")).split(",", -is_list)
            for frame in finished:
                self._append(paths[-1], frame)
                paths.append(self._new_file(are_frames))
            if (piece := await anext(rest, None)) is None:
                self._append(paths[-1], last)
                return paths
            usable = max(0, len(last) - len(last) % 4 - 4)  # the last group may have padding, so it waits for the end
            self._append(paths[-1], last[:usable], is_last=False)
            text, carried = _unescaped(piece), last[usable:]

    def _new_file(self, is_frame: bool) -> Path:
        self._listed_frames += is_frame
        if self._listed_frames > limits.LISTED_FRAMES:
            raise too_many_frames()
        return self.new_path()

    def _append(self, path: Path, text: str, is_last: bool = True) -> None:
        number, padding = self._attachments, "=" * (-len(text) % 4)
        try:
            data = binascii.a2b_base64(text + padding if is_last else text.replace("=", "?"), strict_mode=True)
        except ValueError:
            raise UserError(f"Attachment {number} is not valid base64.") from None
        with path.open("ab") as file:
            self._size = (self._size or 0) + file.write(data)
        if self._size > self.largest:
            raise UserError(f"Attachment {number} is over --max-upload, {format_size(self.largest)}.", "too_large")


class _Input:
    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks, self.buffer, self.place = chunks, b"", 0

    async def fill(self) -> bool:
        """Returns False at the end of the body."""
        chunk = await anext(self._chunks, None)
        self.buffer, self.place = self.buffer[self.place :] + (chunk or b""), 0
        return chunk is not None

    def take(self, end: int) -> bytes:
        taken, self.place = self.buffer[self.place : end], end
        return taken

    async def string(self) -> AsyncIterator[bytes]:
        """What stands before the closing quote, in pieces that cut no escape in two."""
        while True:
            found = IN_A_STRING.match(self.buffer, self.place)
            assert found
            yield self.take(found.end())
            if self.buffer.startswith(b'"', self.place):
                self.place += 1
                return
            if len(self.buffer) - self.place >= LONGEST_ESCAPE or not await self.fill():
                raise UserError("The request is not JSON: a string has a bad escape, or does not end.")


async def _start_of(pieces: AsyncIterator[bytes], length: int) -> bytes:
    """At least so many bytes of a string, or all of it."""
    start = b""
    while len(start) < length and (piece := await anext(pieces, None)) is not None:
        start += piece
    return start


def _unescaped(piece: bytes) -> str:
    """Only ASCII matters here, so a character that is cut in two does no harm."""
    text = piece.decode("latin-1")
    with contextlib.suppress(ValueError):
        return str(json.loads(f'"{text}"')) if "\\" in text else text
    return text
