"""The API's results and keywords, made from the models that declare them.

Editors and type checkers cannot follow that, so `make docs` writes them out for those, as _types.pyi.
"""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, TypedDict, Union, get_args, get_origin, get_type_hints

import pydantic
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

from .models import results
from .models.media.footage import recordings
from .models.notes import Note
from .models.results import Record
from .models.selection import Crop
from .models.settings import Generation, Serving, Settings, StrPath
from .models.tasks.options import AnswerOptions, SelectionOptions
from .models.tasks.scan import timeline
from .models.tasks.search import results as search
from .models.tasks.watch import options as watch

_RECORDS: dict[type, type[Record]] = {}  # for each model, the dict that stands for it
_PLAIN = {Note: str, Path: StrPath, Crop: Sequence[int]}


def release(kind: type[Record], fields: Mapping[str, Any]) -> Record:
    """Makes a result's JSON into dicts whose keys are also attributes."""

    def released(value: Any, inner: type[Record] | None) -> Any:
        if inner and isinstance(value, list):
            return [released(one, inner) for one in value]
        return release(inner, value) if inner and isinstance(value, dict) else value

    parts = _parts(kind)
    return kind({name: released(value, parts.get(name)) for name, value in fields.items()})


@functools.cache
def _parts(kind: type[Record]) -> dict[str, type[Record] | None]:
    """Tells which kind of record, if any, each field of a record holds."""

    def find(annotation: Any) -> type[Record] | None:
        if isinstance(annotation, type) and issubclass(annotation, Record):
            return annotation
        return next(filter(None, map(find, get_args(annotation))), None)

    return {name: find(annotation) for name, annotation in get_type_hints(kind).items()}


def _outside(annotation: Any) -> Any:
    """Gives the type that a program sees in place of one of ours, with whatever else an option accepts."""
    origin = get_origin(annotation)
    parts = get_args(annotation)
    if origin is Annotated:
        accepted = [one.json_schema_input_type for one in parts[1:] if isinstance(one, pydantic.BeforeValidator)]
        return Union[_outside(parts[0]), *(one for one in accepted if one is not PydanticUndefined)]
    if origin in (Union, UnionType):
        return Union[*map(_outside, parts)]
    if origin in (list, tuple):
        return list[_outside(parts[0])]
    return _RECORDS.get(annotation) or _PLAIN.get(annotation, annotation)


def _record(name: str, model: type, base: type[Record] = Record) -> type[Record]:
    """Makes the dict that stands for a model. The models among its fields must have theirs already."""
    record = type(name, (base,), {"__doc__": model.__doc__, "__module__": __name__})
    _RECORDS[model] = record
    declared = model if issubclass(model, pydantic.BaseModel) else pydantic.dataclasses.dataclass(model, frozen=True)
    for key, field in declared.__pydantic_fields__.items():
        annotation = _outside(field.annotation)
        if field.exclude_if and field.default is None:  # its key is left out, and so is never None
            annotation = Union[*(one for one in get_args(annotation) if one is not NoneType)]
        if not field.exclude:
            record.__annotations__[field.serialization_alias or key] = annotation
    for key, computed in declared.__pydantic_decorators__.computed_fields.items():
        record.__annotations__[key] = _outside(get_type_hints(computed.func)["return"])
    return record


class _Reply(Record):
    """Has the two fields of a reply that are attributes even where they are not keys."""

    @property
    def videos(self) -> list["Video"]:
        return self.get("videos", [])

    @property
    def logprobs(self) -> list["Logprob"] | None:
        return self.get("logprobs") or None

    def __str__(self) -> str:
        return self.text


Run = results.Run
Shown = _record("Shown", results.Shown)
Video = _record("Video", results.Video)
Spoken = _record("Spoken", results.Spoken)
Box = _record("Box", results.Box)
Logprob = _record("Logprob", results.TokenLogprob)
Reply = _record("Reply", results.Reply, _Reply)
Share = _record("Share", results.ShareSummary)
Plan = _record("Plan", results.PlanSummary)
Suggestion = _record("Suggestion", results.Suggestion)
Recording = _record("Recording", recordings.Recording)
Window = _record("Window", timeline.Window)
Match = _record("Match", timeline.Match)
Cue = _record("Cue", timeline.Speech)
Gap = _record("Gap", timeline.Gap)
Timeline = _record("Timeline", timeline.Timeline)
Result = _record("Result", search.SearchResult)
Findings = _record("Findings", search.Findings)
Event = _record("Event", watch.Event)


class Row(Reply):
    """One item's row: `file`, and either the fields of a Reply or `error`. Printing it prints the text or the error."""

    file: str  # the full path of its first file, or "". For a Pillow image, "image 1" and so on
    id: Any  # this and the next three are there where the item has them
    input: dict[str, Any]  # the item's other keys
    expected: Any
    correct: bool  # not in a row that has failed
    choice: str  # the option that the answer chose, or "", where the item has options
    page: int  # with `each_page`

    @property
    def error(self) -> str | None:
        return self.get("error")

    def __str__(self) -> str:
        return self.error or self.text


def _keywords(fields: Mapping[str, FieldInfo], without: str = "") -> dict[str, Any]:
    """Gives the type of each option's keyword. None stands for the default."""
    types = {field.alias or name: _outside(field.rebuild_annotation()) for name, field in fields.items()}
    return {name: Union[kind, None] for name, kind in types.items() if name != without}  # noqa: UP007


SERVING = ("data_dir", "no_history", "verbose")  # the only options of a server that a program has
_GENERATION = _keywords(Generation.model_fields)
_QUESTION = Generation.model_fields | AnswerOptions.model_fields | SelectionOptions.model_fields
_LOADING = _keywords(Settings.model_fields | {name: Serving.model_fields[name] for name in SERVING}, without="model")
_FILES = {"device_map": dict[str, Any] | StrPath | None, "config": StrPath | None}  # read before any model sees them

GenerationOptions = TypedDict("GenerationOptions", _GENERATION, total=False)
BatchOptions = TypedDict("BatchOptions", _keywords(_QUESTION, without="clock"), total=False)
AskOptions = TypedDict("AskOptions", _keywords(_QUESTION), total=False)
Options = TypedDict("Options", _LOADING | _FILES, total=False)
