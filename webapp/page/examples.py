"""The questions that an empty page offers, with files that come with Gradio."""

import functools
from pathlib import Path
from typing import NamedTuple

from gradio import media

from models.conversation import Attachment
from models.media.loader import MediaLoader
from models.notes import Text
from webapp.media import previews

PICTURE_EDGE = 480


class Example(NamedTuple):
    question: Text
    file: Path | None


EXAMPLES = [
    Example(Text("Describe this video."), Path(media.get_video("world.mp4"))),
    Example(Text("What animal is this?"), Path(media.get_image("cheetah1.jpg"))),
    Example(Text("What does a GPU do?"), None),
]


@functools.lru_cache(len(EXAMPLES))
def picture(loader: MediaLoader, file: Path) -> bytes:
    return previews.first(loader, Attachment(file, file.name), PICTURE_EDGE)
