"""Paths and Pillow images, as attachments."""

import datetime
import os
from pathlib import Path
from typing import Any

from PIL import Image

from ._options import StrPath
from .models.conversation import Attachment
from .models.errors import UserError, gist
from .models.media.footage.time_range import Bound, TimeRange, read_bound
from .models.selection import Crop, Selection
from .models.utils.pages import format_pages, parse_pages
from .models.utils.scratch import Scratch

File = StrPath | Image.Image


class Files:
    """One conversation's. Its Pillow images are kept in a temporary folder for as long as this object lives."""

    def __init__(self) -> None:
        self._folder: Scratch | None = None
        self._images = 0

    def attach(self, files: tuple[File, ...]) -> list[Attachment]:
        return [Attachment(path, path.name) for path in map(self._path, files)]

    def _path(self, file: File) -> Path:
        if isinstance(file, Image.Image):
            return self._save(file)
        if not isinstance(file, str | os.PathLike):
            raise UserError(f"A file is a path or a Pillow image, not {type(file).__name__}. Give each as an argument.")
        return Path(os.path.expanduser(file)).absolute()

    def _save(self, image: Image.Image) -> Path:
        from .models.media.decode.metadata import upright_srgb  # late, since it imports numpy

        if self._folder is None:
            try:
                self._folder = Scratch()
            except OSError as error:
                raise UserError(f"A Pillow image needs a temporary folder ({gist(error)}). Set TMPDIR.") from None
        self._images += 1
        path = self._folder.path / f"image {self._images}"
        try:
            upright_srgb(image).save(path, "PNG", compress_level=1)
        except Exception as error:  # Pillow reads a file late, and fails in many ways on one that is damaged or closed
            raise UserError(f"'{path.name}' cannot be used: {gist(error)}.") from None
        return path


def pop_selection(values: dict[str, Any]) -> tuple[Selection, TimeRange]:
    """Takes out the options that choose a part of the files."""
    crop = Crop.parse(values.pop("crop")) if "crop" in values else None
    chosen = Selection(pages=_page_range(values.pop("pages", None)), crop=crop, clock=str(values.pop("clock", "")))
    return chosen, TimeRange(_time_bound(values.pop("start", None)), _time_bound(values.pop("end", None)))


def _time_bound(time: object) -> Bound:
    """A `datetime.time` can only be a time of day."""
    text = f"{time:f}" if isinstance(time, float) else f"@{time}" if isinstance(time, datetime.time) else str(time)
    try:
        return None if time is None else read_bound(text)
    except ValueError as error:
        raise UserError(f"{error}.") from None


def _page_range(pages: object) -> str:
    if isinstance(pages, list | tuple | range) and all(isinstance(number, int) for number in pages):
        pages = format_pages(pages)
    try:
        return "" if pages is None else parse_pages(str(pages))
    except ValueError as error:
        raise UserError(f"{error}.") from None
