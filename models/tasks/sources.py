"""Turns what a list or a program gives for a picture, a video or a document into an attachment."""

import base64
import binascii
import functools
import hashlib
import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit

from PIL import Image

from ..conversation import Attachment
from ..errors import UserError, gist
from ..output import writing
from ..protocol.reader import DATA_URL, FRAMES_HEADER, default_name, video_of
from ..utils.scratch import Scratch

LONGEST_PATH = 4096
# A path as long would have a dot or a space. A JPEG, a PNG, a GIF or a WebP is also known by its beginning.
BARE_BASE64 = re.compile(r"(?:[A-Za-z0-9+/]{256,}|(?:/9j/|iVBORw0KGgo|R0lGOD|UklGR)[A-Za-z0-9+/]{32,})=*")
_real_folder = functools.lru_cache(1024)(os.path.realpath)


def encodable(text: str) -> str:
    """Escapes the bytes of a file's name that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def full_path(path: Path) -> str:
    """The same from any working folder. A link to a file keeps its own name, beside which its caption belongs."""
    return os.path.join(_real_folder(path.absolute().parent), path.name)


def is_data(text: str) -> bool:
    """Whether a text is a file's content, as a URL or in bare base64."""
    return bool(DATA_URL.match(text) or BARE_BASE64.fullmatch(text))


class Sources:
    """Content that has no file is kept in a temporary folder, for as long as this object lives."""

    def __init__(self) -> None:
        self._folder: Scratch | None = None
        self._count = 0
        _real_folder.cache_clear()

    def attach(self, source: object, name: str = "", base: Path = Path()) -> Attachment:
        """Takes a path, a URL of a file or of data, a Pillow image, Hugging Face's dict, or a list of frames.

        `name` is for data, which has none of its own.
        """
        if isinstance(source, Mapping):
            source = source.get("bytes") or source.get("path") or source.get("url")
        if isinstance(source, str) and FRAMES_HEADER.match(source):
            source = [_decoded(frame) for frame in source.split(",")[1:]]
        if isinstance(source, list | tuple) and source:
            return video_of([self.attach(one, name, base) for one in source])
        if isinstance(source, Image.Image):
            return self._keep(self._as_png(source), f"image {self._count + 1}", ".png")
        if isinstance(source, bytes):
            return self._keep(source, name)
        if not isinstance(source, str | os.PathLike) or not (text := os.fspath(source)).strip() or "\0" in text:
            raise UserError("A file is a path or a Pillow image, not {value}.", value=repr(source)[:60])
        is_too_long = len(text) > LONGEST_PATH and not text.startswith("http")
        if text.startswith("data:") or is_too_long or BARE_BASE64.fullmatch(text):
            return self._keep(_decoded(text), name)
        if text.lower().startswith(("http://", "https://")):
            raise UserError("'{url}' is not fetched. Download it, and give its path.", url=text[:200])
        return Attachment(path := Path(full_path(_located(text, base))), encodable(path.name))

    def is_kept(self, file: Attachment) -> bool:
        return bool(self._folder and file.path.parent == self._folder.path)

    def _as_png(self, image: Image.Image) -> bytes:
        from ..media.decode.metadata import upright_srgb  # late, since it imports numpy

        try:
            upright_srgb(image).save(data := io.BytesIO(), "PNG", compress_level=1)
        except Exception as error:  # Pillow reads a file late, and fails in many ways on one that is damaged or closed
            raise UserError(
                "'{name}' cannot be used: {cause}.", name=f"image {self._count + 1}", cause=gist(error)
            ) from None
        return data.getvalue()

    def _keep(self, data: bytes, name: str, ending: str = "") -> Attachment:
        """The file is named by its content, so that questions about one picture share a file."""
        try:
            self._folder = self._folder or Scratch()
        except OSError as error:
            raise UserError(
                "A Pillow image needs a temporary folder ({cause}). Set TMPDIR.", cause=gist(error)
            ) from None
        self._count += 1
        if not (path := self._folder.path / (hashlib.sha256(data).hexdigest()[:32] + ending)).exists():
            with writing(self._folder.path):
                path.write_bytes(data)
        return Attachment(path, name or default_name(self._count))


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.rpartition(",")[2].split()), validate=True)
    except (binascii.Error, ValueError):
        raise UserError("'{start}…' is neither a path nor data in base64.", start=text[:40]) from None


def _located(text: str, base: Path) -> Path:
    """A path that is not there as it is written may have Windows' backslashes, or a spreadsheet's stray spaces."""
    if text.startswith("file://"):
        return Path(os.fsdecode(unquote_to_bytes(urlsplit(text).path)))
    if os.path.lexists(path := base / os.path.expanduser(text)):
        return path
    return base / os.path.expanduser(text.strip().replace("\\", "/"))
