"""Paths and Pillow images, as attachments."""

import os
from pathlib import Path

from PIL import Image

from ._options import StrPath
from .models.conversation import Attachment
from .models.errors import UserError
from .models.tasks.sources import Sources

File = StrPath | Image.Image


def attach(file: File, sources: Sources) -> Attachment:
    if isinstance(file, Image.Image):
        return sources.attach(file)
    if not isinstance(file, str | os.PathLike):
        raise UserError(f"A file is a path or a Pillow image, not {type(file).__name__}. Give each as an argument.")
    return Attachment(path := Path(os.path.expanduser(file)).absolute(), path.name)
