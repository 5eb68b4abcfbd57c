"""How a request wants its media sampled, in the words of Qwen's examples and of vLLM."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from .. import limits
from ..conversation import Sampling
from ..errors import UserError

EVERY_FRAME = 1000.0  # as a rate
MOST_FRAMES = 1_000_000
MOST_PIXELS_ENLARGED = 4096 * 4096
LOW_DETAIL = 512 * 512
NOT_GIVEN = BeforeValidator(lambda value: None if value == -1 else value)  # as vLLM says it
Rate = Annotated[float, Field(ge=1e-6, le=EVERY_FRAME)]
Frames = Annotated[int, Field(ge=1, le=MOST_FRAMES)]
Side = Annotated[int, Field(ge=28, le=4096)]


def as_list(value: Any) -> Any:
    """Lets a field that takes a list also take one value, or null."""
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


class Strict(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, extra="forbid")


class Sizes(Strict):
    """The options that may be given both for one part and for a whole request."""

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
        """The options that were given, as fields of a Sampling."""
        values = self.model_dump(include=set(Sizes.model_fields), exclude_none=True)
        if count := values.pop("num_frames", None):
            values["min_frames"] = values["max_frames"] = min(count, self.max_frames or count)
            values["is_even"] = True
        if self.resized_width:
            values["size"] = values.pop("resized_width"), values.pop("resized_height")
        return values


class PartSampling(Sizes):
    detail: Literal["auto", "low", "high", "original"] | None = None
    fps: Rate | None = Field(None, validation_alias=AliasChoices("fps", "raw_fps", "sample_fps"))

    def given(self) -> dict[str, Any]:
        return ({"max_pixels": LOW_DETAIL} if self.detail == "low" else {}) | super().given()


class ProcessorOptions(Sizes):
    """vLLM's `mm_processor_kwargs`."""

    fps: Annotated[list[Rate], BeforeValidator(as_list)] = Field(default=[], fail_fast=True)
    do_sample_frames: bool | None = None

    def rate_of(self, video: int) -> float | None:
        """One rate is for every video. Several are for the videos in order, and `video` counts from 0."""
        if 1 < len(self.fps) <= video:
            raise UserError(
                "mm_processor_kwargs.fps has {count} rates, and there are more videos.", count=len(self.fps)
            )
        return self.fps[min(video, len(self.fps) - 1)] if self.fps else None


class VideoLoading(Strict):
    """vLLM's `media_io_kwargs.video`. With a list of frames, `fps` and `frames_indices` describe their video."""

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


class LoadingOptions(Strict):
    video: VideoLoading = VideoLoading()


class RequestSampling(BaseModel):
    """The fields of a request that hold for all of its media."""

    mm_processor_kwargs: ProcessorOptions | None = None
    media_io_kwargs: LoadingOptions | None = None

    @property
    def loading(self) -> VideoLoading:
        return (self.media_io_kwargs or LoadingOptions()).video

    def sampling_of(self, part: PartSampling, video: int, is_list: bool) -> Sampling:
        """A part's own options go before the processor's, and those before the loader's."""
        processor = self.mm_processor_kwargs or ProcessorOptions()
        loading = self.loading
        rate = processor.rate_of(video)
        rate = part.fps or rate or loading.fps
        wants_every_frame = False in (processor.do_sample_frames, loading.do_sample_frames)
        if not rate and not is_list and (wants_every_frame or (loading.num_frames or 0) > 0):
            rate = EVERY_FRAME
        return Sampling(rate, **loading.given() | processor.given() | part.given())
