"""Reads the arguments that a scan and a search share."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._options import AskOptions, given
from .models.errors import UserError
from .models.tasks.options import pop_selection

if TYPE_CHECKING:
    from .models.tasks.clips import ClipOptions
    from .models.tasks.footage import Videos


def sorted_options(
    task: str, asked: dict[str, Any], more: Mapping[str, Any]
) -> tuple[dict[str, Any], "ClipOptions", dict[str, Any]]:
    """The task's own options, those for its clips, and those for generation. One camera's name stands for a list."""
    generation = given(more, AskOptions.__annotations__)
    chosen, times = pop_selection(generation)
    if chosen.pages:
        raise UserError(f"A {task} takes videos, which have no pages.")
    from .models.tasks.clips import ClipOptions  # late, since it imports numpy

    named = asked | times._asdict() | {"clock": chosen.clock, "crop": chosen.crop}
    own = {name: value for name, value in named.items() if value is not None}
    if isinstance(own.get("camera"), str):
        own["camera"] = [own["camera"]]
    clips = ClipOptions.parse({name: own.pop(name) for name in ClipOptions.model_fields if name in own})
    return own, clips, generation


def videos_of(videos: Iterable[object]) -> "Videos":
    from .models.tasks.footage import videos_in  # late, since it imports numpy

    if paths := [as_path(one) for some in videos for one in (some if isinstance(some, list | tuple) else [some])]:
        return videos_in(paths)
    raise UserError("Name a video or a folder.")


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"A scan or a search takes paths, not {type(path).__name__}.")
    return Path(os.path.expanduser(path)).absolute()
