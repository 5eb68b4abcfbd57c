"""The options that tasks share: the part of the footage that is meant, and the options of one question."""

import datetime
from typing import Any

from pydantic import ConfigDict

from ..errors import UserError
from ..media.footage.time_range import Bound, TimeRange, read_bound
from ..selection import Crop, Selection
from ..settings import Options
from ..structured.schema import read_schema
from ..utils.pages import format_pages, parse_pages

SELECTION = ("start", "end", "pages", "crop", "clock")
FORM = ("prefix", "schema", "stop", "logprobs", "top_logprobs")
MOST_ALTERNATIVES = 20


class FootageOptions(Options):
    """The part of the footage that a scan or a search looks at."""

    model_config = ConfigDict(str_strip_whitespace=True)

    start: float | str | None = None  # as `read_bound` gives it
    end: float | str | None = None
    clock: str = ""  # the time of day of the first frame, as it was typed
    crop: Crop | None = None
    camera: tuple[str, ...] = ()  # the only cameras that are looked at


def pop_selection(values: dict[str, Any]) -> tuple[Selection, TimeRange]:
    """Takes out the options that choose a part of the files."""
    crop = Crop.parse(values.pop("crop")) if "crop" in values else None
    chosen = Selection(pages=_page_range(values.pop("pages", None)), crop=crop, clock=str(values.pop("clock", "")))
    return chosen, TimeRange(_time_bound(values.pop("start", None)), _time_bound(values.pop("end", None)))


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


def pop_form(values: dict[str, Any]) -> dict[str, Any]:
    """Takes out the options that are fields of a Request."""
    form = {name: values.pop(name) for name in FORM if name in values}
    if not isinstance(prefix := form.get("prefix", ""), str):
        raise UserError("`prefix` is text, not {kind}.", kind=type(prefix).__name__)
    if "schema" in form:
        form["schema"] = read_schema(form["schema"])
    if "stop" in form:
        form["stop"] = tuple(stop) if isinstance(stop := form["stop"], list | tuple) else (stop,)
        if not all(isinstance(text, str) and text for text in form["stop"]):
            raise UserError("`stop` is a text, or a list of texts.")
    if "logprobs" in form or "top_logprobs" in form:
        asked, count = form.pop("logprobs", True), form.pop("top_logprobs", 0)
        if not isinstance(asked, bool) or not isinstance(count, int) or not 0 <= count <= MOST_ALTERNATIVES:
            raise UserError(
                "`logprobs` is true or false, and `top_logprobs` is from 0 to {most}.", most=MOST_ALTERNATIVES
            )
        form["logprobs"] = count if asked else None
    return form
