"""What the program gives back. Each result is declared once, for `--json`, the API, the stores and Python alike."""

from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, Field, GetCoreSchemaHandler
from pydantic_core import core_schema

from .notes import Note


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
    notes: list[Note]
    device_map: dict[str, int | Literal["cpu"]] | None = optional()  # as `from_pretrained` takes it
    cards: list[ShareSummary]
    host: ShareSummary | None  # for whatever runs on the CPU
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
    parameters: int
    dtype: str
    quantize: str
    context: int
    frames: int  # about how many frames of a long 720p video the context holds
    tokens_per_second: float | None  # an estimate for one user, if the cards' speeds are known

    @property
    def precision(self) -> str:
        return self.dtype if self.quantize == "none" else self.quantize


class Suggestions(Result):
    suggestions: list[Suggestion]  # the best first
    notes: list[Note]  # where there is no suggestion, the only note says why
