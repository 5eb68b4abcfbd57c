"""The parts of a message's content, and their translation into text and attachments."""

import itertools
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    FailFast,
    Field,
    PlainValidator,
    model_validator,
)

from models import limits
from models.conversation import Attachment, Frame, Sampling
from models.errors import UserError
from models.selection import Crop, Selection
from models.serving.unread import unread_fields
from models.settings import Generation, Seconds
from models.utils.pages import parse_pages
from webapp.api.media_options import EVERY_FRAME, LoadingOptions, ProcessorOptions, Rate, Sizes, within
from webapp.api.sources import Sources
from webapp.api.spool import too_many_frames

LIST_FPS = 2.0  # of frames whose rate is not given, as Qwen takes them
LOW_DETAIL = 512 * 512
LONGEST_NAME = 200
FOR_VIDEOS = ("start", "end", "fps", "min_frames", "max_frames", "num_frames", "total_pixels")


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value or ""}] if isinstance(value, str | None) else value


class Part(Sizes):
    """A media part's options may stand beside its URL, as OpenAI has them, or beside its type, as Qwen has."""

    model_config = ConfigDict(extra="allow")

    type: Literal["text", "image_url", "video_url", "image", "video", "file"]
    text: str = ""
    url: str | Annotated[list[str], Field(fail_fast=True)] = ""  # or a video's frames
    filename: str | None = None
    file_id: str | None = None
    pages: Annotated[str | None, BeforeValidator(lambda v: v if v is None else parse_pages(str(v)))] = None
    crop: Annotated[Crop | None, PlainValidator(lambda v: v if v is None else Crop.parse(v))] = None
    detail: Literal["auto", "low", "high", "original"] | None = None
    start: Seconds | None = Field(None, validation_alias=AliasChoices("start", "video_start"))
    end: Seconds | None = Field(None, validation_alias=AliasChoices("end", "video_end"))
    fps: Rate | None = Field(None, validation_alias=AliasChoices("fps", "raw_fps", "sample_fps"))

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, part: Any) -> Any:
        if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str) or kind == "text":
            return part
        part = dict(part)
        media = part.pop(kind if kind in part else f"{kind}_url", "")
        inner = dict(media) if isinstance(media, dict) else {"url": media}
        if data := inner.pop("file_data", None):
            inner["url"] = data
        return part | inner | {"type": kind}

    def unread(self) -> list[str]:
        if self.type == "text":
            given = {name: value for name, value in self if name in self.model_fields_set or name not in vars(self)}
            return unread_fields(given, ("type", "text"), "text", needs_all="text" not in self.model_fields_set)
        given = {"text": self.text} | (self.model_extra or {})
        return unread_fields(given, (), self.type, needs_all=bool(self.text) or not (self.url or self.file_id))


Content = Annotated[list[Part], FailFast(), BeforeValidator(_as_parts)]


class MediaRequest(BaseModel):
    """The fields of a request that hold for all of its media."""

    mm_processor_kwargs: ProcessorOptions | None = None
    media_io_kwargs: LoadingOptions | None = None


class PartReader:
    """Reads the parts of one request, in order. `ceiling` is what --lock-settings keeps them within."""

    def __init__(self, asked: MediaRequest, sources: Sources, ceiling: Generation | None) -> None:
        self._processor = asked.mm_processor_kwargs or ProcessorOptions()
        self._loading = (asked.media_io_kwargs or LoadingOptions()).video
        self._sources, self._ceiling = sources, ceiling
        self._numbers, self._videos, self._frames = itertools.count(1), itertools.count(), 0

    def read(self, part: Part, role: str) -> str | Attachment:
        if part.type == "text":
            return part.text
        number = next(self._numbers)
        name = (part.filename or "").strip()[:LONGEST_NAME] or f"attachment {number}"
        if role not in ("user", "tool"):
            raise UserError(f"Only a user's or a tool's message can hold media, and {name} is in one from the {role}.")
        if part.file_id and not part.url:
            raise UserError("This server stores no files, so it takes no file_id. Send {name} as file_data.", name=name)
        is_video = part.type in ("video", "video_url")
        for_videos = [field for field in FOR_VIDEOS if getattr(part, field) is not None]
        if part.type in ("image", "image_url") and (for_videos or isinstance(part.url, list)):
            field = for_videos[0] if for_videos else "a list of frames"
            raise UserError("Only a video part can have {field}, and {name} is an image part.", field=field, name=name)
        rate = self._processor.rate_of(next(self._videos)) if is_video else self._processor.rate_of(0)
        rate, frames = part.fps or rate or self._loading.fps, tuple[Frame, ...]()
        if paths := self._listed_frames(part.url, name, number):
            frames = tuple(map(Frame, paths, self._times(len(paths), part, rate or LIST_FPS, name)))
        path = frames[0].path if frames else self._sources.file(str(part.url), name, number)
        sampling = self._sampling(part, None if frames else rate, is_list=bool(frames))
        selection = Selection(part.start, part.end, pages=part.pages or "", crop=part.crop)
        return Attachment(path, name, selection, frames, sampling)

    def _listed_frames(self, url: str | list[str], name: str, number: int) -> list[Path] | None:
        if isinstance(url, str):
            return self._sources.frames(url)
        self._frames += len(url)
        if not url or self._frames > limits.LISTED_FRAMES:
            raise too_many_frames() if url else UserError("The list of frames of {name} is empty.", name=name)
        return [self._sources.file(frame, name, number) for frame in url]

    def _times(self, count: int, part: Part, rate: float, name: str) -> list[float]:
        if (numbers := self._loading.frames_indices) is None:
            return [round(number / rate, 6) for number in range(count)]
        if len(numbers) != count or numbers != sorted(set(numbers)):
            raise UserError("frames_indices must rise, with one number for each frame of {name}.", name=name)
        return [round(number / (self._loading.fps or rate), 6) for number in numbers]

    def _sampling(self, part: Part, rate: float | None, is_list: bool) -> Sampling:
        """A part's own options go before the processor's, and those before the loader's."""
        values = self._loading.given() | self._processor.given()
        values |= {"max_pixels": LOW_DETAIL} if part.detail == "low" else {}
        values |= part.given()
        is_sampled = False not in (self._processor.do_sample_frames, self._loading.do_sample_frames)
        if not (rate or is_list) and (not is_sampled or (self._loading.num_frames or 0) > 0):
            rate = EVERY_FRAME
        sampling = Sampling(rate, **values)
        return within(sampling, self._ceiling) if self._ceiling else sampling
