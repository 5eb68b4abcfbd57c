"""Reads what a program gives the API: its keywords, each the flag of the same name, and its files."""

import difflib
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from ._types import SERVING, AskOptions, Options
from .models.config import read_config
from .models.conversation import Attachment
from .models.errors import UserError
from .models.settings import Serving, Settings, StrPath, layered, with_device_map
from .models.tasks.options import pop_selection
from .models.tasks.sources import Sources

File = StrPath | Image.Image
Input = File | Mapping[str, Any]


def given(options: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Refuses an option that is not among those known, and gives those that have a value."""
    for name in options:
        if name in Settings.model_fields and name not in known:
            raise UserError(f"`{name}` is settled when the model is loaded. Give it to shardchat.load.")
        if name not in known:
            close = "".join(f" Did you mean `{match}`?" for match in difflib.get_close_matches(name, known, 1))
            raise UserError(f"There is no option `{name}` here.{close}")
    return with_values(options)


def with_values(options: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the options that are None, which stands for the default."""
    return {name: value for name, value in options.items() if value is not None}


def read_options(model: StrPath | None, options: Mapping[str, Any]) -> tuple[Settings, Serving]:
    """Keywords override SHARDCHAT_ variables, and those the file of `config`, as flags do."""
    keywords = given({**options, "model": model}, ["model", *Options.__annotations__])
    configured = read_config(keywords.pop("config", None))
    values = layered(configured, Settings.from_environment(), Serving.from_environment(), keywords)
    settings = with_device_map({name: value for name, value in values.items() if name in Settings.model_fields})
    return Settings.parse(settings), Serving.parse({name: values[name] for name in SERVING if name in values})


def read_footage_options(
    task: str, named: Mapping[str, Any], options: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Parts the keywords of a scan or a search into the task's own and those for generation."""
    generation = given(options, AskOptions.__annotations__)
    chosen, times = pop_selection(generation)
    if chosen.pages:
        raise UserError(f"A {task} takes videos, which have no pages.")
    own = {**named, **times._asdict(), "clock": chosen.clock, "crop": chosen.crop}
    if isinstance(own["camera"], str):
        own["camera"] = [own["camera"]]
    return with_values(own), generation


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"A path is needed here, not {type(path).__name__}.")
    return Path(os.path.expanduser(path)).absolute()


def video_paths(videos: Iterable[object]) -> list[Path]:
    paths = [as_path(one) for some in videos for one in (some if isinstance(some, list | tuple) else [some])]
    if not paths:
        raise UserError("Name a video or a folder.")
    return paths


def attach(file: File, sources: Sources) -> Attachment:
    if isinstance(file, Image.Image):
        return sources.attach(file)
    if not isinstance(file, str | os.PathLike):
        raise UserError(f"A file is a path or a Pillow image, not {type(file).__name__}. Give each as an argument.")
    path = as_path(file)
    return Attachment(path, path.name)


def batch_inputs(inputs: Any) -> Iterable[object]:
    if hasattr(inputs, "itertuples"):  # a data frame, which would give the names of its columns
        return list(inputs.to_dict("records"))
    is_many = isinstance(inputs, Iterable) or (hasattr(inputs, "__getitem__") and hasattr(inputs, "__len__"))
    return inputs if is_many and not isinstance(inputs, str | bytes | Mapping) else [inputs]
