"""How a request wants its media sampled, in the words of Qwen's examples and of vLLM."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from models import limits
from models.conversation import Sampling
from models.errors import UserError
from models.settings import Generation

EVERY_FRAME, MOST_FRAMES = 1000.0, 1_000_000  # as a rate and as a count
MOST_PIXELS_ENLARGED = 4096 * 4096
NOT_GIVEN = BeforeValidator(lambda value: None if value == -1 else value)  # as vLLM says it
Rate = Annotated[float, Field(ge=1e-6, le=EVERY_FRAME)]
Frames = Annotated[int, Field(ge=1, le=MOST_FRAMES)]
Side = Annotated[int, Field(ge=28, le=4096)]


class Options(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, extra="forbid")


class Sizes(Options):
    """What may be said both of one part and of a whole request."""

    min_frames: Frames | None = None
    max_frames: Frames | None = None
    num_frames: Annotated[Frames | None, NOT_GIVEN] = Field(
        default=None, validation_alias=AliasChoices("num_frames", "nframes")
    )
    min_pixels: int | None = Field(default=None, ge=0, le=MOST_PIXELS_ENLARGED)
    max_pixels: int | None = Field(default=None, ge=28 * 28, le=2**48)
    total_pixels: int | None = Field(default=None, ge=28 * 28, le=2**48)
    resized_width: Side | None = None
    resized_height: Side | None = None

    @model_validator(mode="after")
    def _check_size(self) -> "Sizes":
        if (self.resized_width is None) != (self.resized_height is None):
            raise ValueError("resized_width and resized_height go together")
        return self

    def given(self) -> dict[str, Any]:
        values = self.model_dump(include=set(Sizes.model_fields), exclude_none=True)
        if count := values.pop("num_frames", None):
            values["min_frames"] = values["max_frames"] = min(count, self.max_frames or count)
            values["is_even"] = True
        if self.resized_width:
            values["size"] = values.pop("resized_width"), values.pop("resized_height")
        return values


class ProcessorOptions(Sizes):
    """`mm_processor_kwargs`."""

    fps: Annotated[list[Rate], BeforeValidator(lambda v: v if isinstance(v, list) else [] if v is None else [v])] = (
        Field(default=[], fail_fast=True)
    )
    do_sample_frames: bool | None = None

    def rate_of(self, video: int) -> float | None:
        """One rate is for every video. Several are for the videos in order, and `video` counts from 0."""
        if 1 < len(self.fps) <= video:
            raise UserError(
                "mm_processor_kwargs.fps has {count} rates, and there are more videos.", count=len(self.fps)
            )
        return self.fps[min(video, len(self.fps) - 1)] if self.fps else None


class VideoLoading(Options):
    """`media_io_kwargs.video`. For a list of frames, `fps` and `frames_indices` are those of the video it came from."""

    num_frames: Annotated[int, Field(ge=-1, le=MOST_FRAMES)] | None = None
    fps: Annotated[Rate | None, NOT_GIVEN] = None
    frames_indices: list[Annotated[int, Field(ge=0, le=2**32)]] | None = Field(
        default=None, max_length=limits.LISTED_FRAMES
    )
    do_sample_frames: bool | None = None
    # These change nothing that the model sees here.
    video_backend: str | None = None
    total_num_frames: int | None = None
    duration: float | None = None

    def given(self) -> dict[str, Any]:
        if not self.num_frames:
            return {}
        return {"max_frames": MOST_FRAMES if self.num_frames < 0 else self.num_frames, "is_even": True}


class LoadingOptions(Options):
    """`media_io_kwargs`."""

    video: VideoLoading = VideoLoading()


def within(asked: Sampling, ceiling: Generation) -> Sampling:
    """For --lock-settings: with nothing set above the ceiling's."""
    tops = {name: top for name in ("fps", "max_frames", "max_pixels") if (top := getattr(ceiling, name))}
    capped = {name: min(getattr(asked, name) or top, top) for name, top in tops.items()}
    return replace(asked, **capped, min_frames=None if ceiling.fps else asked.min_frames)
