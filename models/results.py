"""What the program gives back. Each result is declared once, for `--json`, the API, the stores and Python alike."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, field_serializer
from pydantic_core import core_schema

from .notes import Note, missed_first
from .selection import Crop

Kind = Literal["image", "video"]
FinishReason = Literal["stop", "length", "cancelled"]


class Result(BaseModel):
    """The base of all results. The fields of one are the keys of its JSON, in their order."""

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True)


def optional(default: Any = None) -> Any:
    """Declares a field that is left out of the JSON while it has its default."""
    return Field(default, exclude_if=lambda value: value == default)


def internal(default: Any) -> Any:
    """Declares a field that the program keeps to itself."""
    return Field(default, exclude=True)


class Record(dict[str, Any]):
    """A dict whose keys are also attributes, so that `json.dumps` and a data frame take it as it is."""

    if not TYPE_CHECKING:  # so that a type checker still reports a misspelt field

        def __getattr__(self, name: str) -> Any:
            try:
                return self[name]
            except KeyError:
                raise AttributeError(f"{type(self).__name__} has no field '{name}'") from None

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self]

    @classmethod
    def __get_pydantic_core_schema__(cls, _: object, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
        return core_schema.no_info_after_validator_function(cls, handler(dict[str, Any]))


class Run(Record):
    """What made an answer. All but `version` and `time` are options, and any other that was changed is added."""

    model: str
    revision: str | None  # the commit, of a model from the hub
    dtype: str | None  # None where another server does not tell, as the next two are
    quantize: str | None
    context: int | None
    system: str
    temperature: float
    top_p: float
    seed: int  # the one that was used, also where none was given
    max_new_tokens: int
    version: str  # ShardChat's
    time: str


@dataclass(frozen=True)
class Origin:
    """The upright original of what a model was shown."""

    width: int
    height: int
    crop: Crop | None = None
    time: float | None = None  # of a video's frame that was shown as a picture

    @property
    def part(self) -> Crop:
        return self.crop or Crop(0, 0, self.width, self.height)


class Shown(Result):
    """What the model was shown of one file."""

    model_config = ConfigDict(frozen=True)

    index: int  # which of the conversation's files, from 0
    kind: Kind
    width: int  # of the upright picture that the model's processor got
    height: int
    timestamps: tuple[float, ...]  # of the frames, in seconds from the clip's first
    tokens: int
    page: int | None = None  # of a document, from 1
    origin: Origin | None = internal(None)  # not known where another ShardChat read the file


class Video(Result):
    """The place and the times of day of a video that the model was shown."""

    index: int
    file: str
    offset: float  # where it starts among its message's videos, in seconds
    clock: str  # the time of day of its first frame: "2026-12-25T08:20:00", "08:20:00", or "" if it is not known
    clock_source: str
    clocks: list[str]  # the time of day of each of its `Shown.timestamps`


class Spoken(Result):
    """Words of a video that the model was given, from its subtitles or from Whisper."""

    index: int
    start: float  # in seconds from the clip's first frame
    end: float
    text: str
    clock_start: str | None = optional()  # where the time of day is known
    clock_end: str | None = optional()


class Box(Result):
    """A box or a point in an answer, in the upright original's pixels."""

    model_config = ConfigDict(frozen=True)

    index: int
    label: str
    box: tuple[int, int, int, int] | None = None  # left, top, right, bottom
    point: tuple[int, int] | None = None
    quad: tuple[tuple[int, int], ...] | None = None  # four corners, which `box` encloses
    page: int | None = None
    time: float | None = None  # of a video's frame

    def is_on(self, shown: Shown) -> bool:
        return self.index == shown.index and self.page == shown.page


# These two are made and pickled with each token, which takes a dataclass half the time that it takes a model.
@dataclass(frozen=True)
class TokenLogprob:
    """One token of an answer, by the model's own distribution, before temperature and penalties."""

    token: str
    logprob: float
    # The likeliest tokens in its place, the likeliest first.
    top: Annotated[tuple["TokenLogprob", ...], Field(serialization_alias="top_logprobs")] = ()
    # A token may hold only a part of a character, which `token` cannot show.
    utf8: Annotated[bytes | None, Field(exclude=True)] = None

    @field_serializer("top")
    def _write_top(self, top: tuple["TokenLogprob", ...]) -> list[dict[str, Any]]:
        return [{"token": other.token, "logprob": other.logprob} for other in top]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object

    def to_json(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class Reply(Result):
    """An answer, with the fields of `ask --json`."""

    text: str = ""
    finish_reason: FinishReason = "stop"
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0  # of the prompt's tokens, those that were not computed again
    notes: list[Note] = []  # the automatic choices, and whatever the model was not shown
    media: list[Shown] = []
    first_token_seconds: float = 0.0
    tokens_per_second: float = 0.0
    drafted_tokens: int = 0  # those that were guessed, and checked by the model
    accepted_tokens: int = 0
    transcript: list[Spoken] = []
    run: Run = Run()
    reasoning: str = ""  # what the model thought before `text`
    boxes: list[Box] = []
    logprobs: list[TokenLogprob] = optional([])  # of `text`, if they were asked for and the backend gives them
    videos: list[Video] | None = optional()  # if a message had several videos, or a time of day is known

    prediction_tokens: tuple[int, int] = internal((0, 0))  # those of the prediction that were drafted, and accepted
    fingerprint: str = internal("")  # of the model that made it
    tool_calls: list[ToolCall] = internal([])
    marked_text: str = internal("")  # `text` with the special tokens around boxes and their labels, if it had any

    def with_model_notes(self, notes: list[Note]) -> Self:
        """Adds the notes about the model and its placement, which follow those on what was missed."""
        return self.model_copy(update={"notes": missed_first(notes + self.notes)})


class ShareSummary(Result):
    """One card's part in a plan, in bytes."""

    gpu: int | Literal["cpu"]
    free: int
    bandwidth: int | float | None  # in GB/s, if it is known
    weights: int
    kv_cache: int
    working: int
    reserve: int


class PlanSummary(Result):
    """Where a model goes, with the fields of `plan --json`."""

    fits: bool  # if not, the first note says what would
    model: str
    dtype: str
    quantize: str
    attention: str
    context: int
    chunk: int | None = optional()  # this and the next three are for the local backend, as `device_map` is
    max_batch: int | None = optional()
    graphs: bool | None = optional()  # whether CUDA graphs are planned for
    kernels: bool | None = optional()  # whether the Triton kernels are
    tokens_per_second: float | None  # an estimate for one user, if the cards' speeds are known
    first_token_seconds: float | None  # likewise, for a question about the video that `video` describes
    notes: list[Note]
    device_map: dict[str, int | Literal["cpu"]] | None = optional()  # as `from_pretrained` takes it
    cards: list[ShareSummary]
    host: ShareSummary | None  # for whatever runs on the CPU, and for offloaded experts
    vision_copies: list[dict[str, Any]]
    drafter: "PlanSummary | None" = optional()  # if `draft` names a smaller model
    tensor_parallel: int | None = optional()  # this and the rest are for vLLM
    pipeline_parallel: int | None = optional()
    stages: list[int] | None = optional()
    command: str | None = optional()
    commands: list[str] | None = optional()


class Suggestion(Result):
    """A listed model that fits, as in `plan --suggest --json`."""

    model: str
    best_at: list[Literal["quality", "speed", "length"]]  # empty for a further choice
    command: str  # that serves it in this way
    parameters: int
    dtype: str
    quantize: str
    offload: str
    draft: str
    context: int
    longest_context: int  # that would fit
    frames: int  # about how many frames of a long 720p video the context holds
    tokens_per_second: float | None  # an estimate for one user, if the cards' speeds are known
    tokens_per_second_with_drafts: float | None  # if it has a draft head, by the gains that are published for those
    first_token_seconds: float | None

    @property
    def precision(self) -> str:
        return self.dtype if self.quantize == "none" else self.quantize


class Suggestions(Result):
    suggestions: list[Suggestion]  # the best first
    notes: list[Note]  # where there is no suggestion, the only note says why
