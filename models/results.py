"""What the program gives back. Each result is declared once, for `--json`, the API, the stores and Python alike."""

from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, Field, GetCoreSchemaHandler
from pydantic_core import core_schema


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
