"""Reads OpenAI's messages, also as Qwen, ShareGPT and the Responses API write them.

Every field is accounted for. An unused one that holds a file is refused by name, since an answer without that file is
worthless. A note names any other.
"""

import contextlib
import json
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic_core
from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    FailFast,
    Field,
    PlainValidator,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from ..conversation import Attachment, Frame, Message, Role, Sampling
from ..errors import UserError
from ..notes import Note
from ..results import ToolCall
from ..selection import Crop, Selection
from ..settings import Seconds
from ..utils.pages import parse_pages
from .sampling import PartSampling, RequestSampling

# Makes an attachment of what a part gives for its file. The second argument names a file that has no name of its own.
Attach = Callable[[Any, str], Attachment]
ToolName = Annotated[str, StringConstraints(pattern=r"^[\w.:/ -]{1,128}$")]

ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response"), "tool"),
}
MEDIA_KEYS = ("image_url", "video_url", "file_url", "image", "video", "file", "file_data", "url", "path")
SOURCE_KEYS = ("file_data", "url", "bytes", "path")  # within the value of one of those
FOR_VIDEOS = ("start", "end", "fps", "min_frames", "max_frames", "num_frames", "total_pixels")
FRAMES_HEADER = re.compile(r"data:video/(?:jpe?g|png|webp);")  # of a URL whose frames are parted by commas
FILE_ID_SCHEME = "file_id"  # of the URL by which a server that stores files is given a part's id
LIST_FPS = 2.0  # of frames whose rate is not given, as Qwen takes them
PLACEHOLDER = Path()  # the path of a part that only marks the place for a file
LONGEST_NAME = 200
MOST_TOOLS = 128

# What clients send back with an earlier answer, and hints for a server's cache. None of it is meant for the model.
BOOKKEEPING = {"id", "uuid", "index", "status", "annotations", "logprobs", "parsed", "encrypted_content"}
BOOKKEEPING |= {"cache_control", "format", "mime_type"}
NAMES_A_FILE = re.compile(
    r"((^|_)(image|img|picture|photo|video|frame|audio|file|attachment|document|pdf|media)s?"
    r"(_?(url|uri|path|data|base64|b64|bytes|list)s?)?|^file_?ids?|^inline_?data)$",
    re.IGNORECASE,
)
DATA_URL = re.compile(r"data:[\w.+-]+/[\w.+-]+[;,]")
DEEPEST = 4  # of the lists and objects in which a file is looked for


def _without_nulls(given: Mapping[Any, Any]) -> dict[str, Any]:
    """A table gives every row all the keys of every other, as nulls."""
    return {str(name): value for name, value in given.items() if value is not None}


def _as_text(value: object) -> str:
    """A tool's arguments or its result may be given as data, which the model reads as JSON."""
    if isinstance(value, Mapping | list | tuple):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


class TextPart(BaseModel):
    model_config = ConfigDict(extra="allow")

    type: Literal["text"]
    text: Annotated[str, BeforeValidator(_as_text)] = ""

    def unread(self) -> list[str]:
        return unread_fields(self.model_extra or {}, (), "text", needs_all="text" not in self.model_fields_set)


class MediaPart(PartSampling):
    model_config = ConfigDict(extra="allow")

    type: Literal["image", "video", "file"]
    url: Any = None  # or a list of frames, or whatever else the caller's `attach` takes
    filename: str = ""
    file_id: str = ""
    start: Seconds | None = Field(None, validation_alias=AliasChoices("start", "video_start"))
    end: Seconds | None = Field(None, validation_alias=AliasChoices("end", "video_end"))
    pages: Annotated[str, BeforeValidator(lambda pages: parse_pages(str(pages)) if pages != "" else "")] = ""
    crop: Annotated[Crop | None, PlainValidator(lambda crop: Crop.parse(crop) if crop else None)] = None

    def unread(self) -> list[str]:
        given = self.model_extra or {}
        has_file = self.url is not None or self.file_id
        return unread_fields(given, (), self.type, needs_all=bool(given.get("text")) or not has_file)


def _plain_part(given: Any) -> Any:
    """A media part's options may stand beside its URL, as OpenAI has them, or beside its type, as Qwen has."""
    if isinstance(given, str):
        return {"type": "text", "text": given}
    if not isinstance(given, Mapping):
        return given
    part = _without_nulls(given)
    kind = str(part.get("type", "text")).removeprefix("input_").removeprefix("output_").removesuffix("_url")
    if kind == "refusal":
        return {"text": part.pop("refusal", "")} | part | {"type": "text"}
    if kind == "text":
        return part | {"type": kind}
    if kind not in ("image", "video", "file"):
        raise UserError("A message has a part of the type '{kind}', which the model cannot take.", kind=kind[:40])
    source = next((part.pop(key) for key in MEDIA_KEYS if key in part), None)
    if isinstance(source, Mapping):
        part |= {name: value for name, value in _without_nulls(source).items() if name not in SOURCE_KEYS}
        source = next((source[key] for key in SOURCE_KEYS if source.get(key)), None)
    return part | {"type": kind, "url": source}


def _listed_parts(content: object, role: Role) -> Sequence[Any]:
    if isinstance(content, Mapping) and "type" in content and role != "tool":
        return [content]
    if not isinstance(content, list | tuple):
        return [_as_text(content)]
    is_data = role in ("assistant", "tool") and not all(map(_may_be_part, content))
    return [_as_text(content)] if is_data else content


def _may_be_part(given: object) -> bool:
    return isinstance(given, str) or (isinstance(given, Mapping) and ("type" in given or "text" in given))


def _json_object(arguments: object) -> str:
    """A model's call may have been cut off, and a client sends it back with every later request. So it is mended."""
    text = _as_text(arguments).strip() or "{}"
    with contextlib.suppress(ValueError):
        if isinstance(pydantic_core.from_json(text), dict):
            return text
    with contextlib.suppress(ValueError):
        if isinstance(begun := pydantic_core.from_json(text, allow_partial="trailing-strings"), dict):
            return _as_text(begun)
    return _as_text({"arguments": text})


class CalledFunction(BaseModel):
    name: ToolName
    arguments: Annotated[str, BeforeValidator(_json_object)] = "{}"


class Call(BaseModel):
    id: str | None = Field(default=None, max_length=1024)
    function: CalledFunction


Part = Annotated[TextPart | MediaPart, Field(discriminator="type"), BeforeValidator(_plain_part)]


class Turn(BaseModel):
    """A message as it was given."""

    model_config = ConfigDict(extra="allow")

    role: Role
    content: Annotated[list[Part], FailFast()] = [TextPart(type="text", text="")]
    tool_calls: list[Call] = Field([], max_length=MOST_TOOLS)
    function_call: CalledFunction | None = None
    tool_call_id: str = Field("", max_length=1024)
    reasoning: str = ""

    @model_validator(mode="before")
    @classmethod
    def _in_openais_words(cls, given: Any) -> Any:
        """ShareGPT's `from` and `value` serve for `role` and `content`."""
        if not isinstance(given, Mapping):
            return given
        turn = _without_nulls(given)
        named = str(turn.pop("from", "") or "")
        named = str(turn.get("role") or named)
        if not (role := ROLES.get(named.lower())):
            raise UserError("A message has the role '{role}'. Give system, user, assistant or tool.", role=named[:40])
        if "content" in given or "value" in given:
            content = turn["content"] if "content" in turn else turn.pop("value", None)
            turn["content"] = _listed_parts(content, role)
        if reasoning := turn.pop("reasoning_content", None):
            turn["reasoning"] = reasoning
        return turn | {"role": role}

    def unread(self) -> list[str]:
        given = dict(self.model_extra or {})
        if self.role != "assistant":
            given |= {"tool_calls": self.tool_calls, "function_call": self.function_call, "reasoning": self.reasoning}
        is_silent = self.role == "user" and all(part.type == "text" and not part.text for part in self.content)
        used = ("name",) if self.role == "tool" else ()
        in_parts = [name for part in self.content for name in part.unread()]
        return unread_fields(given, used, "message", needs_all=is_silent) + in_parts

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        calls = self.tool_calls or ([Call(function=self.function_call)] if self.function_call else [])
        return tuple(ToolCall(call.id or "call", call.function.name, call.function.arguments) for call in calls)


_TURNS: TypeAdapter[list[Turn]] = TypeAdapter(Annotated[list[Turn], FailFast()])


@contextlib.contextmanager
def refusing_bad_values(*within: str) -> Iterator[None]:
    """Turns pydantic's error into one that names the field."""
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, (*within, *problem["loc"]))) or "the request"
        raise UserError("Bad or unsupported value for {field}: {reason}.", field=field, reason=problem["msg"]) from None


class MessageReader:
    """Reads the messages of one request, in order."""

    def __init__(
        self,
        attach: Attach,
        sampling: RequestSampling | None = None,
        placeholders: bool = False,
        has_files: bool = False,
    ) -> None:
        """`placeholders` lets a part lack its file. It then becomes an attachment that is named for its type.

        `has_files` is for a server that stores files under ids.
        """
        self._has_files = has_files
        self._attach = attach
        self._sampling = sampling or RequestSampling()
        self._placeholders = placeholders
        self._files = 0
        self._videos = 0

    def read(self, given: object) -> list[Message[Attachment]]:
        with refusing_bad_values("messages"):
            turns = _TURNS.validate_python(given)
        return [self._message(turn) for turn in turns]

    def _message(self, turn: Turn) -> Message[Attachment]:
        unread = tuple(turn.unread())
        if "content" not in turn.model_fields_set and not turn.calls:
            raise UserError("A message from the {role} has no content.", role=turn.role)
        parts = tuple(part.text if part.type == "text" else self._file(part, turn.role) for part in turn.content)
        if turn.role == "assistant":
            return Message(turn.role, parts, turn.calls, reasoning=turn.reasoning, unread=unread)
        if turn.role == "tool":
            return Message(turn.role, parts, tool_call_id=turn.tool_call_id or "call", unread=unread)
        return Message(turn.role, parts, unread=unread)

    def _file(self, part: MediaPart, role: Role) -> Attachment:
        self._files += 1
        given_name = part.filename.strip()[:LONGEST_NAME]
        name = given_name or default_name(self._files)
        if part.file_id and part.url is None and self._has_files:
            part = part.model_copy(update={"url": f"{FILE_ID_SCHEME}:{part.file_id}"})
        _check(part, role, name)
        if part.url is not None:
            file = self._attach(part.url, name)
        elif self._placeholders:
            file = Attachment(PLACEHOLDER, part.type)
        else:
            raise UserError("The part for {name} holds no file. Give its URL or its data.", name=name)
        sampling = self._sampling.sampling_of(part, self._videos if part.type == "video" else 0, bool(file.frames))
        if part.type == "video":
            self._videos += 1
        if given_name and file.path != PLACEHOLDER:
            file = replace(file, name=given_name)
        file = with_options(file, Selection(part.start, part.end, pages=part.pages, crop=part.crop), sampling)
        return self._at_indices(file) if file.frames else file

    def _at_indices(self, video: Attachment) -> Attachment:
        loading = self._sampling.loading
        if (indices := loading.frames_indices) is None:
            return video
        if len(indices) != len(video.frames) or indices != sorted(set(indices)):
            raise UserError("frames_indices must rise, with one number for each frame of {name}.", name=video.name)
        return at_rate(video, loading.fps or video.frame_rate, indices)


def _check(part: MediaPart, role: Role, name: str) -> None:
    if role not in ("user", "tool"):
        raise UserError(
            "Only a user's or a tool's message can hold media, and {name} is in one from the {role}.",
            name=name,
            role=role,
        )
    if part.file_id and part.url is None:
        raise UserError("No files are stored here, so a file_id means nothing. Send {name} as file_data.", name=name)
    for_videos = [field for field in FOR_VIDEOS if getattr(part, field) is not None]
    is_list = isinstance(part.url, list | tuple)
    if part.type == "image" and (for_videos or is_list):
        field = for_videos[0] if for_videos else "a list of frames"
        raise UserError("Only a video part can have {field}, and {name} is an image part.", field=field, name=name)
    if is_list and not part.url:
        raise UserError("The list of frames of {name} is empty.", name=name)


def default_name(number: int) -> str:
    return f"attachment {number}"


def with_options(file: Attachment, selection: Selection, sampling: Sampling) -> Attachment:
    """Gives a file a part's options. With a list of frames, `fps` is their rate, and drops none of them."""
    if file.frames:
        file = at_rate(file, sampling.fps)
        sampling = replace(sampling, fps=None)
    return replace(file, selection=selection, sampling=sampling)


def video_of(pictures: Sequence[Attachment]) -> Attachment:
    frames = tuple(Frame(picture.path, 0) for picture in pictures)
    return at_rate(replace(pictures[0], frames=frames), None)


def at_rate(video: Attachment, rate: float | None, indices: Sequence[int] = ()) -> Attachment:
    """Times the frames of a video that was given as pictures. `indices` are their places in the original."""
    placed = zip(video.frames, indices or range(len(video.frames)), strict=True)
    frames = tuple(Frame(frame.path, round(index / (rate or LIST_FPS), 6)) for frame, index in placed)
    return replace(video, frames=frames, frame_rate=rate)


def has_even_frames(file: Attachment) -> bool:
    """Whether the file's `frame_rate` tells the times of any frames that it is given as."""
    return not file.frames or file.frames == at_rate(file, file.frame_rate).frames


def unread_fields(
    given: Mapping[str, Any], used: Container[str], within: str = "", needs_all: bool = False
) -> list[str]:
    """The names of the fields that hold something and were not used, each after the name of what it is `within`.

    With `needs_all`, unused text is refused too, as in a message in which nothing else was found.
    """
    names = []
    for key, value in given.items():
        if key in used or key in BOOKKEEPING or _is_empty(value):
            continue
        name = f"{within}.{key}" if within else str(key)
        if _holds_a_file(str(key), value) or (needs_all and not isinstance(value, int | float)):
            raise UserError(
                "The model would not be given '{field}'. Put each text and each file in a part of its own in a "
                "message's content, with the type text, image_url, video_url or file.",
                field=name[:100],
            )
        names.append(name)
    return names


def say_unread(names: Iterable[str]) -> list[Note]:
    listed = ", ".join(dict.fromkeys(names))[:300]
    if not listed:
        return []
    return [Note("These fields are unknown here, and had no effect: {names}.", "unread_fields", names=listed)]


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | bytes | list | tuple | Mapping) and not value)


def _holds_a_file(key: str, value: object, depth: int = 0) -> bool:
    if _is_empty(value) or isinstance(value, int | float) or depth > DEEPEST:
        return False
    if NAMES_A_FILE.search(key) or isinstance(value, bytes):
        return True
    if isinstance(value, Mapping):
        return any(_holds_a_file(str(name), inner, depth + 1) for name, inner in value.items())
    if isinstance(value, list | tuple):
        return any(_holds_a_file("", item, depth + 1) for item in value)
    return isinstance(value, str) and bool(DATA_URL.match(value))
