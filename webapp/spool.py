"""Reads an API request without holding its media in memory: each base64 `data:` URL goes straight to a file."""

import binascii
import contextlib
import re
import secrets
from collections.abc import AsyncIterator
from pathlib import Path
from typing import BinaryIO

from models import limits
from models.errors import UserError
from models.utils.units import MIB, format_size

LONGEST_JSON = 16 * MIB  # of everything but the media
# Inside a JSON string every quote follows a backslash, so this matches only a real key, or a member of a real list.
MEDIA = re.compile(
    rb'(?<!\\)"(?:url|(?:image|video)(?:_url)?|file_data)"\s{0,16}:\s{0,16}"(data:[^",]{0,200};base64,)'
    rb'|(?<!\\)"file_data"\s{0,16}:\s{0,16}"()(?=[A-Za-z0-9+/\\]{8})'
    rb'|[\[,]\s{0,64}"(data:image[^",]{0,200};base64,)'
)
FRAMES_URL = re.compile(rb"data:video\\?/(?:jpe?g|png|webp);")  # its frames are parted by commas
LOOKBACK = 400
ESCAPES = {
    b"\\/": b"/",
    b"\\n": b"",
    b"\\r": b"",
    b"\\u002B": b"+",
    b"\\u002b": b"+",
    b"\\u003d": b"=",
    b"\\u003D": b"=",
}


def too_many_frames() -> UserError:
    return UserError("The request lists more than {limit:,} frames.", "too_large", limit=limits.LISTED_FRAMES)


class Spool:
    """After `read`, the JSON has a key of `files`, or of `frames`, wherever it had base64."""

    def __init__(self, folder: Path, largest: int, most: int) -> None:
        self.folder, self.largest, self.most = folder, largest, most
        self.files: dict[str, Path] = {}
        self.frames: dict[str, list[Path]] = {}
        self._paths: list[Path] = []
        self._json, self._searched = bytearray(), 0
        self._attachments = self._listed_frames = 0
        self._size = 0  # of the present attachment, which may be a list of frames
        self._file: BinaryIO | None = None
        self._list: list[Path] | None = None  # the frames so far, while a URL of frames is being read
        self._carry = b""

    async def read(self, chunks: AsyncIterator[bytes]) -> bytes:
        try:
            async for chunk in chunks:
                while chunk:
                    chunk = self._take_media(chunk, self._file) if self._file else self._take_json(chunk)
        finally:
            if self._file:
                self._file.close()
        return bytes(self._json)

    def new_path(self) -> Path:
        """For a file that lasts until `close`."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._paths.append(self.folder / secrets.token_hex(16))
        return self._paths[-1]

    def close(self) -> None:
        for path in self._paths:
            with contextlib.suppress(OSError):  # it could not be made
                path.unlink()

    def _take_json(self, chunk: bytes) -> bytes:
        self._json += chunk
        if not (found := MEDIA.search(self._json, self._searched)):
            if len(self._json) > LONGEST_JSON:
                raise UserError(f"Without its media, the request is over {format_size(LONGEST_JSON)}.", "too_large")
            self._searched = max(self._searched, len(self._json) - LOOKBACK)
            return b""
        (start, end), before = found.span(found.lastindex or 0), found[0][:1]
        is_list = bool(FRAMES_URL.match(found[1] or b""))
        if before != b",":  # else it is a later frame of a list
            self._begin_attachment()
        path = self._begin_file(is_frame=is_list or before != b'"')
        if is_list:
            self._list = self.frames[path.name] = [path]
        else:
            self._list, self.files[path.name] = None, path
        rest, self._json[start:] = bytes(self._json[end:]), path.name.encode()
        self._searched = len(self._json)
        return rest

    def _begin_attachment(self) -> None:
        if self._attachments == self.most:
            raise UserError(f"The conversation has more attachments than --max-attachments, {self.most}.")
        self._attachments, self._size = self._attachments + 1, 0

    def _begin_file(self, is_frame: bool) -> Path:
        self._listed_frames += is_frame
        if self._listed_frames > limits.LISTED_FRAMES:
            raise too_many_frames()
        self._file = (path := self.new_path()).open("wb")
        return path

    def _take_media(self, chunk: bytes, file: BinaryIO) -> bytes:
        text, end, rest = chunk.partition(b'"')
        if self._list and b"," in text:
            text, end, rest = chunk.partition(b",")
        text = self._carry + text
        for escape, meaning in ESCAPES.items() if b"\\" in text else ():
            text = text.replace(escape, meaning)
        usable = len(text) if (cut := text.find(b"\\", -6)) < 0 else cut  # a chunk may end inside an escape
        usable = len(text) if end else usable - usable % 4
        text, self._carry = text[:usable], text[usable:]
        number = max(1, self._attachments)
        try:
            self._size += file.write(binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True))
        except binascii.Error:
            raise UserError(f"Attachment {number} is not valid base64.") from None
        if self._size > self.largest:
            raise UserError(f"Attachment {number} is over --max-upload, {format_size(self.largest)}.", "too_large")
        if end:
            file.close()
            self._file = None
        if self._list and end == b",":
            self._list.append(self._begin_file(is_frame=True))
            return rest
        return end + rest
