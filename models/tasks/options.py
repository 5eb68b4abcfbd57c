"""The options that tasks share: the part of the footage that is meant, and the options of one question."""

import datetime
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import ConfigDict, Field, ValidationError

from ..errors import UserError
from ..media.footage.time_range import Bound, TimeRange, read_bound
from ..selection import Crop, Selection
from ..settings import Options, StrPath, accepts
from ..structured.schema import read_schema
from ..utils.pages import format_pages, parse_pages

TimeOfDay = datetime.time | datetime.datetime
MOST_ALTERNATIVES = 20


class FootageOptions(Options):
    """The part of the footage that a scan or a search looks at."""

    model_config = ConfigDict(str_strip_whitespace=True)

    start: float | str | None = None  # as `read_bound` gives it
    end: float | str | None = None
    clock: str = ""  # the time of day of the first frame, as it was typed
    crop: Crop | None = None
    camera: tuple[str, ...] = ()  # the only cameras that are looked at


def _time_bound(time: object) -> Bound:
    """A `datetime.time` can only be a time of day."""
    text = f"{time:f}" if isinstance(time, float) else f"@{time}" if isinstance(time, datetime.time) else str(time)
    try:
        return None if time is None else read_bound(text)
    except ValueError as error:
        raise UserError("{cause}.", cause=error) from None


def _page_range(pages: object) -> str:
    if isinstance(pages, list | tuple | range) and all(isinstance(number, int) for number in pages):
        pages = format_pages(pages)
    try:  # a table with empty cells has floats for its whole numbers
        return "" if pages is None else parse_pages(str(pages).removesuffix(".0"))
    except ValueError as error:
        raise UserError("{cause}.", cause=error) from None


def _prefix(given: object) -> str:
    if not isinstance(given, str):
        raise UserError("`prefix` is text, not {kind}.", kind=type(given).__name__)
    return given


def _stop_strings(given: object) -> tuple[str, ...]:
    texts = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(isinstance(text, str) and text for text in texts):
        raise UserError("`stop` is a text, or a list of texts.")
    return texts


class SelectionOptions(Options):
    """The part of its files that a question is about."""

    start: Annotated[Bound, accepts(TimeOfDay, _time_bound)] = None
    end: Annotated[Bound, accepts(TimeOfDay, _time_bound)] = None
    pages: Annotated[str, accepts(int | Sequence[int], _page_range)] = ""
    crop: Annotated[Crop | None, accepts(str | Sequence[int], Crop.parse)] = None
    clock: Annotated[str, accepts(TimeOfDay, str)] = ""


class AnswerOptions(Options):
    """The form that the answer to a question takes."""

    prefix: Annotated[str, accepts(str, _prefix)] = ""
    json_schema: Annotated[dict[str, Any] | None, accepts(StrPath | type, read_schema)] = Field(None, alias="schema")
    stop: Annotated[tuple[str, ...], accepts(str | list[str], _stop_strings)] = ()
    logprobs: bool = Field(True, strict=True)  # the default is for where only `top_logprobs` is given
    top_logprobs: int = Field(0, strict=True, ge=0, le=MOST_ALTERNATIVES)


def keywords(*kinds: type[Options]) -> list[str]:
    return [field.alias or name for kind in kinds for name, field in kind.model_fields.items()]


SELECTION = keywords(SelectionOptions)
FORM = keywords(AnswerOptions)


def pop_selection(values: dict[str, Any]) -> tuple[Selection, TimeRange]:
    """Takes out the options that choose a part of the files."""
    given = SelectionOptions.model_validate({name: values.pop(name) for name in SELECTION if name in values})
    return Selection(pages=given.pages, crop=given.crop, clock=given.clock), TimeRange(given.start, given.end)


def pop_form(values: dict[str, Any]) -> dict[str, Any]:
    """Takes out the options that are fields of a Request, and gives those fields."""
    try:
        given = AnswerOptions.model_validate({name: values.pop(name) for name in FORM if name in values})
    except ValidationError:  # the other options raise errors of their own
        raise UserError(
            "`logprobs` is true or false, and `top_logprobs` is from 0 to {most}.", most=MOST_ALTERNATIVES
        ) from None
    form = given.model_dump(include={"prefix", "json_schema", "stop"}, exclude_unset=True, by_alias=True)
    if given.is_given("logprobs") or given.is_given("top_logprobs"):
        form["logprobs"] = given.top_logprobs if given.logprobs else None
    return form
