"""The keywords. Each is the flag of the same name, with `_` for `-`; docs/flags.md says what they mean."""

import datetime
import difflib
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, TypedDict

from .models.config import read_config
from .models.errors import UserError
from .models.settings import Serving, Settings, layered, with_device_map
from .models.utils.cache import Cache

StrPath = str | os.PathLike[str]
Pages = int | str | Sequence[int]
TimeOfDay = datetime.time | datetime.datetime
STORAGE = ("data_dir", "no_history")


class GenerationOptions(TypedDict, total=False):
    """Given to `load` or `chat`, these are defaults. Given with a question, they hold for that question."""

    system: str
    thinking: Literal["off", "on"] | bool
    temperature: float
    top_p: float
    top_k: int
    repetition_penalty: float | None
    presence_penalty: float
    frequency_penalty: float
    seed: int | None
    max_new_tokens: int
    max_frames: int | None
    fps: float | None
    max_pixels: int | None
    sampling: Literal["auto", "even", "question"]
    speech: Literal["auto", "on", "subtitles", "off"] | bool


class AnswerOptions(GenerationOptions, total=False):
    prefix: str | None  #: How the answer begins. The reply's text includes it.
    schema: dict[str, Any] | StrPath | type | None  #: A JSON Schema, its file, or a pydantic model.
    stop: str | list[str] | None  #: The answer ends before any of these.
    logprobs: bool | None  #: Whether the reply has each token's log probability.
    top_logprobs: int | None  #: With so many of the likeliest tokens in its place, up to 20.


class BatchOptions(AnswerOptions, total=False):
    start: float | str | TimeOfDay | None  #: As --from: seconds, a time such as "1:30", or a time of day.
    end: float | str | TimeOfDay | None  #: As --to.
    pages: Pages | None  #: As --pages: 5, "5-6", "1,3,7-" or a list of numbers, from 1.
    crop: tuple[int, int, int, int] | list[int] | str | None  #: As --crop: x, y, width and height.


class AskOptions(BatchOptions, total=False):
    clock: str | TimeOfDay | None  #: The time of day of the first frame, such as "8:20:00".


class Options(GenerationOptions, total=False):
    revision: str | None
    base_model: StrPath | None
    language_model: StrPath | None
    speech_model: StrPath | None
    index_model: StrPath
    model_dir: StrPath | None
    gpus: str | int | Sequence[int]
    placement: Literal["auto", "balanced", "fewest", "single", "manual", "accelerate"]
    device_map: dict[str, Any] | StrPath | None
    quantize: Literal["auto", "none", "8bit", "4bit"]
    dtype: Literal["auto", "bfloat16", "float16", "float32"]
    attention: Literal["auto", "flash", "sdpa"]
    context: int | None
    reserve: int | str
    max_memory: int | str | None
    transfer: Literal["auto", "direct", "host"]
    max_batch: int
    graphs: Literal["auto", "off"]
    kernels: Literal["auto", "off"]
    draft: StrPath
    backend: str
    backend_key: str | None
    vllm: StrPath | None
    vllm_args: str
    nodes: int
    master_addr: str
    video_reader: Literal["pyav", "decord"]
    trust_remote_code: bool
    time_limit: float | str
    hang_timeout: float | str
    idle_unload: float | None
    max_queue: int
    max_upload: int | str
    max_duration: float | str
    max_attachments: int
    data_dir: StrPath
    no_history: bool
    config: StrPath | None


def given(options: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The options that have a value. None stands for the default."""
    for name in options:
        if name in Settings.model_fields and name not in known:
            raise UserError(f"`{name}` is settled when the model is loaded. Give it to shardchat.load.")
        if name not in known:
            close = "".join(f" Did you mean `{match}`?" for match in difflib.get_close_matches(name, known, 1))
            raise UserError(f"There is no option `{name}` here.{close}")
    return {name: value for name, value in options.items() if value is not None}


def settings_of(model: StrPath | None, options: Mapping[str, Any]) -> Settings:
    """Keywords override SHARDCHAT_ variables, as flags do."""
    values = given({**options, "model": model}, [*Settings.model_fields, *STORAGE, "config"])
    configured = read_config(values.pop("config", None))
    configured = {name: value for name, value in configured.items() if name in Settings.model_fields}
    values = {name: value for name, value in values.items() if name not in STORAGE}
    return Settings.parse(with_device_map(layered(configured, Settings.from_environment(), values)))


def cache_of(options: Mapping[str, Any]) -> Cache:
    values = read_config(options.get("config")) | Serving.from_environment()
    values |= {name: value for name, value in options.items() if value is not None}
    return Serving.parse({name: values[name] for name in STORAGE if name in values}).open_cache()
